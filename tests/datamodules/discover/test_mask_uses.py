"""What `data.masks` does with label maps and boxes."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import capsnets
from capsnets.formats.tables import write_table
from datamodules.load.module import ImageDataModule
from datamodules.load.subset import Subset
from datamodules.options import DataOptions
from datamodules.pipeline import build_split_manifest
from datamodules.read import image
from datamodules.read.label_maps import read_labels
from datamodules.tables import splits_table
from tests.datamodules.read.scans import head, nifti

SHAPE = 24, 24, 4


def lesion(side):
    labels = np.zeros(SHAPE, np.uint8)
    labels[6 : 6 + side, 6 : 6 + side, 1:3] = 1
    return labels


def write_phases(root, count=20):
    """Only the size of the second phase's mask shows the class."""
    for patient in range(count):
        for at, (phase, side) in enumerate([("ED", 8 + patient % 3), ("ES", 3 + 4 * (patient % 2) + patient % 3)]):
            start = root / ["well", "ill"][patient % 2] / f"P{patient:02}" / f"P{patient:02}_{phase}"
            nifti(start.with_suffix(".nii.gz"), 500 * head(2 * patient + at, SHAPE))
            nifti(start.with_name(f"{start.name}_seg.nii.gz"), lesion(side))
    return root


def split(root, **options):
    return build_split_manifest(DataOptions(name="folder", root=root, image_size=24, **options))


def whole(manifest, part):
    return Subset.of(manifest, part).take(slice(None))


def test_only_training_masks_can_be_read_and_no_other_changes_anything(tmp_path):
    before = split(write_phases(tmp_path), masks="guide")
    train, test = whole(before, "train"), whole(before, "test")
    train_masks, test_pixels = train.masks, test.pixels
    assert train_masks.shape == (len(train.ids), 24, 24)
    assert set(train_masks.sum((1, 2)).tolist()) <= {0, *(side**2 for side in range(3, 11))}
    assert train_masks.any()
    assert all(whole(before, part).masks.isnan().all() for part in ("val", "calibration", "test"))
    assert whole(split(tmp_path, masks="none"), "train").masks is None

    first, second, *others = (before.masks[before.paths[row]][0] for row in before.rows_of(before.leads_in("test")))
    first.unlink()
    second.write_bytes(b"damaged")
    for path in others:
        nifti(path, lesion(14))
    after = split(tmp_path)
    assert after.fingerprint == before.fingerprint
    assert torch.equal(whole(after, "train").masks, train_masks)
    assert torch.equal(whole(after, "test").pixels, test_pixels)


def test_a_study_of_measurements_adds_their_own_model_and_predicts_with_masks(tmp_path):
    root = write_phases(tmp_path / "scans")
    measured = split(root, masks="measure")
    lead = measured.samples.index(str(root / "ill/P01"))
    sizes = {name: round(np.expm1(float(cell))) for name, (cell,) in measured.covariates([lead]).items()}
    assert sizes == {"log size of label 1 in ed (mm3)": 9 * 9 * 8, "log size of label 1 in es (mm3)": 8 * 8 * 8}
    assert whole(measured, "train").masks.nansum() > 0
    assert whole(measured, "test").masks.isnan().all()

    data = ImageDataModule(DataOptions(image_size=16), data=root)
    study = capsnets.cross_validate("cnn", data, folds=2, masks="measure", max_steps=1)
    assert study.metrics["models/covariates/test/macro_auroc"] > 0.95
    study.predictor.save(tmp_path / "model.ckpt")
    predictor, folder = capsnets.Predictor.load(tmp_path / "model.ckpt"), root / "ill/P01"
    (answer,) = predictor.predict(folder)["p_ill"]
    assert predictor.predict(sorted(folder.iterdir()))["p_ill"].tolist() == [answer]
    assert predictor.predict([folder, root / "well/P02"])["p_ill"][0] == pytest.approx(answer, abs=1e-5)
    nifti(folder / "P01_ES_seg.nii.gz", lesion(4))
    assert predictor.predict(folder)["p_ill"][0] < answer
    (folder / "P01_ES_seg.nii.gz").unlink()
    with pytest.raises(ValueError, match=r"in es, has no mask, and data.masks=measure needs one"):
        predictor.predict(folder)


def test_a_model_of_crops_sees_nothing_far_from_the_mask_and_needs_one(tmp_path):
    root = write_phases(tmp_path)
    predictor = capsnets.fit("cnn", ImageDataModule(DataOptions(image_size=16), data=root), masks="crop", max_steps=1)
    folder = root / "ill/P01"
    manifest, _ = predictor.find_samples(folder)
    assert max(manifest.scan_at(0).read(manifest.reader).picture.size) < 24
    tested = capsnets.evaluate(predictor, root).predictions.iloc[0]
    assert predictor.predict(tested["sample"])["p_ill"][0] == pytest.approx(tested["p_ill"], abs=1e-5)
    for mask in folder.glob("*_seg.nii.gz"):
        mask.unlink()
    assert predictor.predict(root / "ill")["error"].dropna().str.contains("no mask").tolist() == [True]
    with pytest.raises(ValueError, match=r"data.masks=crop needs masks"):
        predictor.predict(folder)


@pytest.mark.parametrize("use", ["crop", "measure"])
def test_masks_that_only_one_class_has_may_guide_and_no_more(tmp_path, use):
    for mask in write_phases(tmp_path).glob("well/*/*_seg.nii.gz"):
        nifti(mask, lesion(0))
    with pytest.raises(ValueError, match="Having a mask that is not empty gives the label away"):
        split(tmp_path, masks=use)
    assert split(tmp_path, masks="guide").offers_masks


@pytest.mark.parametrize(
    ("titles", "boxes"),
    [
        (["x_min", "y_min", "x_max", "y_max"], [(2, 4, 6, 7), (10, 12, 12, 15)]),
        (["x", "y", "width", "height"], [(2, 4, 4, 3), (10, 12, 2, 3)]),
    ],
)
def test_the_boxes_of_a_table_are_masks(tmp_path, titles, boxes):
    (root := tmp_path / "scans").mkdir()
    rows = []
    for number in range(20):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(24, 24), dtype=np.uint8)).save(
            root / f"{number}.png"
        )
        rows += [[f"{number}.png", number % 2, *box] for box in (boxes if number % 2 else [[None] * 4])]
    pd.DataFrame(rows, columns=["file", "label", *titles]).to_csv(root / "labels.csv", index=False)
    expected = torch.zeros(24, 24)
    expected[4:7, 2:6] = expected[12:15, 10:12] = 1
    write_table(tmp_path / "splits.csv", splits_table(first := split(root)))
    for manifest in first, split(root, csv=tmp_path / "splits.csv"):
        batch = whole(manifest, "train")
        assert (batch.masks[batch.labels == 1] == expected).all()
        assert batch.masks[batch.labels == 0].isnan().all()


def test_masks_are_decoded_only_for_a_model_that_asks_and_then_once(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(image, "read_labels", lambda masks, scan: read.append(masks) or read_labels(masks, scan))
    nifti(write_phases(tmp_path) / "ill/P01/P01_ES_seg.nii.gz", lesion(4)[:, :12, :2], (9, 9, 90))
    capsnets.fit("cnn", ImageDataModule(DataOptions(image_size=24), data=tmp_path), max_steps=1)
    assert not read
    for _ in range(2):
        assert whole(manifest := split(tmp_path), "train").masks.nan_to_num().any()
        assert len(read) == 40
        assert "The masks of 1 scans do not fit" in manifest.remarks.warnings[-1]
