"""No score includes an image whose patient or copy the model has met, and checkpoints hold no paths or ids."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import capsnets
from capsnets import leaks
from datamodules import DataOptions, ImageDataModule
from datamodules.tables import row_table
from tests.experiments.tasks.test_tasks import page_text
from tests.helpers import TINY_BACKBONE, capsnets_cli, load_folder, read_json, refusal

TINY = "model=cnn", "model.widths=[2,2,2,2]", "trainer.max_steps=1", "uncertainty.samples=1", "data.val_fraction=0.3"
LIGHT = "ood=[]", "eval.robustness_images=0"


def write_patients(root, ids, views=range(3), people=0, likeness=1.0, split=None):
    """The same `people` and id give one person: a texture that their views share, and a diagnosis."""
    root.mkdir(parents=True, exist_ok=True)
    rows = []
    for patient in ids:
        person = np.random.default_rng([people, patient])
        texture, label = person.normal(size=(48, 48)), ["ill", "well"][person.integers(2)]
        for view in views:
            own = np.random.default_rng([people, patient, view + 1]).normal(size=(48, 48))
            pixels = 128 + 120 * gaussian_filter(likeness * texture + own, 1.2)
            name = f"{np.random.default_rng([people, patient, view, 9]).integers(2**60):x}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name)
            rows.append([name, label, f"Secret{patient:03}", *([split(patient, view)] if split else [])])
    table = pd.DataFrame(rows, columns=["file", "label", "patient", *(["split"] if split else [])])
    table.to_csv(root / "labels.csv", index=False)
    return root


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("leaks") / "private-folder", range(1, 41))


@pytest.fixture(scope="module")
def run(scans):
    capsnets_cli(*TINY, "data=folder", f"data.root={scans}", f"out={scans.parent}/run")
    return scans.parent / "run"


@pytest.fixture
def predictor(run):
    return capsnets.Predictor.load(run / "checkpoints/best.ckpt")


def patients(folder, *splits):
    table = pd.read_csv(folder / "splits.csv")
    return set(table["group"][table["split"].isin(splits)])


def test_a_given_split_loses_its_crossing_rows_and_says_so(tmp_path):
    def split(patient, view):
        usual = ["train", "train", "val", "test"][patient % 4]
        return {(0, 2): "test", (1, 2): "val", (2, 2): "test"}.get((patient, view), usual)

    root = write_patients(tmp_path / "scans", range(40), split=split)
    capsnets_cli(*TINY[:-1], "data=folder", f"data.root={root}", f"out={tmp_path}/run")
    table = pd.read_csv(tmp_path / "run/splits.csv")
    excluded = table[table["split"] == "excluded"]
    assert [group[-3:] for group in excluded["group"]] == ["000", "001", "002"]
    assert excluded["reason"].iloc[0] == "its patient is in the train split"
    assert table[table["split"] != "excluded"].groupby("group")["split"].nunique().max() == 1
    metrics = read_json(tmp_path / "run/metrics.json")
    assert (metrics["test/images"], metrics["excluded_as_leaks"]) == (30, 3)
    assert "excluded as leaks" in page_text(tmp_path / "run")
    again = load_folder(root, csv=tmp_path / "run/splits.csv")
    assert (again.split().fingerprint, again.split().leaks) == (read_json(tmp_path / "run/run.json")["data"], 3)


def test_a_given_split_that_leaks_throughout_is_refused(tmp_path):
    root = write_patients(tmp_path, range(20), split=lambda patient, view: "test" if view == 2 else "train")
    with pytest.raises(ValueError, match="Every test image of the given split"):
        load_folder(root)


def test_another_split_seed_scores_only_patients_that_were_never_met(run, tmp_path):
    capsnets_cli("task=eval", f"ckpt={run}/checkpoints/best.ckpt", "data.split_seed=3", *LIGHT, f"out={tmp_path}")
    scored = set(pd.read_csv(tmp_path / "predictions.csv")["group"])
    assert scored == patients(tmp_path, "test") <= patients(run, "test")
    assert read_json(tmp_path / "metrics.json")["excluded_as_leaks"] == 3 * len(patients(tmp_path, "excluded")) > 0


def test_later_images_of_the_same_patients_are_left_out(predictor, run, tmp_path):
    result = capsnets.evaluate(predictor, write_patients(tmp_path, range(1, 51), views=[7]))
    met = patients(run, "train", "val", "calibration")
    assert set(row_table(result.test.manifest)["group"]) - set(result.predictions["group"]) == met
    assert set(row_table(result.test.manifest)["reason"]) == {"", leaks.SAME_PATIENT}


def test_another_hospital_that_numbers_its_patients_alike_is_scored_whole(predictor, tmp_path):
    result = capsnets.evaluate(predictor, write_patients(tmp_path, range(1, 41), views=[0], people=1))
    assert (result.metrics["test/images"], result.metrics["excluded_as_leaks"]) == (40, 0)


def test_ids_that_no_second_numbering_explains_are_the_same_patients(predictor, run, tmp_path):
    result = capsnets.evaluate(predictor, write_patients(tmp_path, range(30, 60), views=[7], likeness=0))
    assert not set(result.predictions["group"]) & patients(run, "train", "val", "calibration")
    assert result.metrics["excluded_as_leaks"] > 0


def test_one_new_image_of_each_patient_is_known_by_its_name(tmp_path):
    for folder, ids, views in ("first", range(1, 31), range(3)), ("later", range(20, 50), [5]):
        table = pd.read_csv(write_patients(tmp_path / folder, ids, views) / "labels.csv")
        (tmp_path / folder / "labels.csv").unlink()
        for view, row in zip([*views] * 30, table.itertuples(), strict=True):
            (tmp_path / folder / row.label).mkdir(exist_ok=True)
            (tmp_path / folder / row.file).rename(tmp_path / folder / row.label / f"P{row.patient[-3:]}_{view}.png")
    predictor = capsnets.fit("cnn", tmp_path / "first", max_steps=1, samples=1)
    met = set(predictor.provenance.seen[0].table["group"])
    scored = {path[-10:-6] for path in capsnets.evaluate(predictor, tmp_path / "later").predictions["path"]}
    assert scored == {f"P{number:03}" for number in range(20, 50)} - met
    assert len(scored) < 30


def test_where_the_evidence_is_unclear_the_user_decides(tmp_path):
    first, later = (write_patients(tmp_path / str(view), range(1, 41), [view], likeness=0) for view in (0, 1))
    predictor = capsnets.fit("cnn", first, max_steps=1, samples=1)
    with pytest.raises(ValueError, match=r"data\.same_patients=true"):
        capsnets.evaluate(predictor, later)
    counts = [capsnets.evaluate(predictor, later, same_patients=same).metrics["test/images"] for same in (True, False)]
    assert counts == [8, 40]


def test_a_copy_takes_its_patient_with_it_even_for_a_checkpoint_alone(run, scans, tmp_path):
    other = write_patients(tmp_path / "other", range(100, 110), people=2)
    table = pd.read_csv(run / "splits.csv")
    shutil.copy(table["path"][table["split"] == "train"].iloc[0], other / pd.read_csv(other / "labels.csv")["file"][0])
    alone = capsnets.Predictor.load(shutil.copy(run / "checkpoints/best.ckpt", tmp_path))
    result = capsnets.evaluate(alone, other)
    assert list(row_table(result.test.manifest)["reason"][:4]) == [leaks.SAME_IMAGE, *[leaks.SAME_PATIENT] * 2, ""]
    assert "could not be looked for" in repr(result)


def test_init_keeps_what_it_has_met_out_of_the_scores(run, scans, tmp_path):
    command = *TINY, "data=folder", f"data.root={scans}", f"init={run}/checkpoints/best.ckpt"
    capsnets_cli(*command, f"out={tmp_path}/same")
    assert read_json(tmp_path / "same/metrics.json")["excluded_as_leaks"] == 0
    capsnets_cli("task=study", *command, "study.folds=2", f"out={tmp_path}/study")
    assert set(pd.read_csv(tmp_path / "study/predictions.csv")["group"]) == patients(run, "test")
    assert not patients(tmp_path / "study/folds/cnn-fold1", "val", "calibration") & patients(run, "train")
    assert (
        f"{120 - 3 * len(patients(run, 'test'))} images were left out of the scores"
        in (tmp_path / "study/methods.txt").read_text()
    )
    whole = f"init={tmp_path}/study/checkpoints/best.ckpt"
    assert "init was fitted on every" in refusal(*command[:-1], whole, f"out={tmp_path}/no")


def test_a_benchmark_keeps_the_copies_in_its_published_split(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    labels = np.arange(40)[:, None] % 2
    parts = {"train": slice(30), "val": slice(30, 36), "test": [0, 1, 36, 37, 38, 39]}
    arrays = {
        f"{part}_{name}": own[rows]
        for part, rows in parts.items()
        for name, own in (("images", images), ("labels", labels))
    }
    np.savez(tmp_path / "breastmnist.npz", **arrays)
    data = ImageDataModule(DataOptions(name="breastmnist", root=tmp_path))
    predictor = capsnets.fit("cnn", data, max_steps=1, samples=1)
    assert capsnets.evaluate(predictor, data).metrics["test/images"] == 6


def test_no_checkpoint_holds_a_path_or_a_patient_id(run, scans, tmp_path):
    import timm
    from safetensors.torch import save_file

    weights = timm.create_model(TINY_BACKBONE["backbone"]).state_dict()
    save_file(weights, scans.parent / "private-weights.safetensors")
    own = "model=pretrained", "model.backbone=test_resnet", f"model.weights={scans.parent}/private-weights.safetensors"
    capsnets_cli(*own, *TINY[2:], "data=folder", f"data.root={scans}", "data.image_size=32", f"out={tmp_path}/run")
    files = [*run.glob("checkpoints/*"), *tmp_path.glob("run/checkpoints/*")]
    assert len(files) == 4
    for file in files:
        assert not [
            word for word in (b"private", b"Secret", b"secret", bytes(tmp_path.parent)) if word in file.read_bytes()
        ]
    alone = "task=eval", f"ckpt={shutil.copy(run / 'checkpoints/best.ckpt', tmp_path)}", *LIGHT
    assert "data.root=" in refusal(*alone, f"out={tmp_path}/no")
    capsnets_cli(*alone, f"data.root={scans}", f"out={tmp_path}/eval")
    assert read_json(tmp_path / "eval/metrics.json")["test/nll"] == read_json(run / "metrics.json")["test/nll"]
