"""task=explain: its figures against the model's own answers, its masks, and its stream."""

import shutil
import weakref

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import capsnets
import experiments
from capsnets.explain import relevance_path
from capsnets.explain import stream as explanation_stream
from capsnets.explain.drawn import _strengths, title_of
from capsnets.explain.methods import METHODS
from capsnets.formats.upgrade import upgrade_config
from capsnets.targets import Findings
from datamodules import DataOptions, ImageDataModule
from datamodules.load.stream import read_batches
from datamodules.read.image import read_image
from experiments.config.identity import differences, identity
from tests.capsnets.formats.test_formats import STORED
from tests.experiments.config.test_config import composed
from tests.helpers import QUICK, SMALL_VMG, capsnets_cli, load_folder, read_json


@pytest.fixture
def best(trained):
    return trained / "checkpoints/best.ckpt"


def test_explain_on_test_images(best, pictures, tmp_path):
    options = "explain.images=4", "explain.examples=1", "explain.target=left", "explain.steps=2", "explain.patches=2"
    capsnets_cli("task=explain", f"ckpt={best}", *options, "explain.baseline=black", f"out={tmp_path}")
    metrics = read_json(tmp_path / "metrics.json")
    arrays = np.load(tmp_path / "explanations.npz")
    assert arrays["heatmaps"].sum((1, 2)) == pytest.approx(np.ones(4), abs=1e-4)
    assert arrays["classes"][arrays["targets"]].tolist() == ["left"] * 4
    assert metrics["explain/border_area"] == 0.4375
    assert "Signs that fit together" in (tmp_path / "report.html").read_text()

    model = capsnets.load(best).requires_grad_(False)
    images = load_folder(pictures, val_fraction=0.3).subset("test").sample(4).take(slice(None))[0]
    classes = model(images).argmax(1)

    def area_if_half_goes(goes):
        whole, half, none = (
            model(x).softmax(1)[range(4), classes] for x in (images, images * ~goes[:, None], 0 * images)
        )
        return pytest.approx(float((whole + 2 * half + none).mean() / 4), abs=1e-3)

    stored = np.load(tmp_path / "faithfulness.npz")
    for method in METHODS:
        maps = torch.from_numpy(stored[f"{method}_maps"])
        goes = maps > maps.flatten(1).median(1).values[:, None, None]
        if method == "random" or 2 * goes.sum() == goes.numel():  # The others may tie at their median.
            assert metrics[f"explain/{method}/deletion_auc"] == area_if_half_goes(goes)
        quarters = maps.view(4, 2, 16, 2, 16).mean((2, 4))
        goes = quarters > quarters.flatten(1).median(1).values[:, None, None]
        if goes.sum() == 8:
            goes = goes.repeat_interleave(16, 1).repeat_interleave(16, 2)
            assert metrics[f"explain/{method}/patch_deletion_auc"] == area_if_half_goes(goes)
    assert metrics["explain/relevance_path/patch_deletion_auc"] < metrics["explain/relevance_path/patch_insertion_auc"]


def test_masks_are_scored_and_not_explained(best, pictures, tmp_path):
    left_half = np.repeat([[255] * 20 + [0] * 20], 40, 0).astype(np.uint8)
    masks = {"masks/a.png": left_half, "b_mask.png": (255 - left_half) // 255, "c_mask.png": 0 * left_half}
    folder = tmp_path / "scans"
    for kind in "images", "masks":
        (folder / kind).mkdir(parents=True)
    for name in "images/a.png", "b.png", "c.png":
        shutil.copy(pictures / "left/patient-0.png", folder / name)
    for name, mask in masks.items():
        Image.fromarray(mask).save(folder / name)
    report = experiments.explain(best, folder, out=tmp_path / "out", examples=1, methods=["intensity"], steps=1)
    metrics = read_json(tmp_path / "out/metrics.json")
    assert len(np.load(tmp_path / "out/explanations.npz")["heatmaps"]) == 3
    assert metrics["explain/mask_share"] == pytest.approx(1 / 3, abs=0.02)  # two halves of one map, and nothing
    assert metrics["explain/mask_pointing"] == metrics["explain/intensity/pointing"] == 0.5
    assert "Predicted: left" in report.read_text()


def test_the_peak_is_in_the_mask_of_the_deciding_square(best, pictures, tmp_path):
    square = np.zeros((40, 40), np.uint8)
    square[16:25, 4:13] = 255
    shutil.copy(pictures / "left/patient-0.png", tmp_path / "a.png")
    Image.fromarray(square).save(tmp_path / "a_mask.png")
    experiments.explain(best, tmp_path / "a.png", out=tmp_path / "out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["explain/mask_pointing"] == 1
    assert metrics["explain/mask_share"] > 5 * metrics["explain/mask_area"]
    assert metrics["explain/mask_chance"] == pytest.approx(square.mean() / 255, rel=0.2)


def test_an_unlikely_class_gets_no_map_and_the_details_are_folded(best, pictures, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "experiments.reports.explanation_plots.heatmaps", lambda _, maps, *__: drawn.extend(maps) or b""
    )
    page = experiments.explain(best, pictures / "left/patient-0.png", out=tmp_path).read_text()
    assert np.sort(np.load(tmp_path / "explanations.npz")["probabilities"][0])[1] < 0.1
    assert [title.split(":")[0] for title in drawn] == ["left"]
    assert page.index("case1/heatmaps") < page.index("<details>") < page.index("case1/features")


def test_a_rare_finding_that_is_predicted_is_drawn_before_common_ones_that_are_not():
    found = {"usual": (0.4, 0), "common": (0.2, 0), "other": (0.15, 0), "rare": (0.06, 1), "rarer": (0.04, 1)}
    row = {f"{column}_{name}": called for name, (_, called) in found.items() for column in ("prediction", "refer")}
    probabilities = torch.tensor([p for p, _ in found.values()])
    strengths = _strengths(Findings(tuple(found)), row, probabilities, 1)
    assert list(strengths.items()) == [(3, 0.5), (4, 0.5), (0, 1), (1, 1)]


def test_a_sample_of_two_eyes_is_not_called_after_one(tmp_path):
    rows = ["left,right,label"]
    for patient in range(12):
        for side in "left", "right":
            pixels = np.random.default_rng([patient, len(side)]).integers(256, size=(16, 16), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{patient}_{side}.png")
        rows.append(f"{patient}_left.png,{patient}_right.png,{'ab'[patient % 2]}")
    (tmp_path / "eyes.csv").write_text("\n".join(rows))
    manifest = ImageDataModule(DataOptions(image_size=16), data=tmp_path).read()
    ((sample,),) = read_batches(manifest, manifest.leads[:1], 1, 16, 8)
    assert title_of(sample) == "0_left.png and 1 more file"


@pytest.fixture
def folder(pictures, tmp_path):
    shutil.copytree(pictures / "left", tmp_path / "scans")
    return tmp_path / "scans"


def test_a_folder_is_streamed_with_progress(best, folder, tmp_path, monkeypatch, capsys):
    (folder / "patient-20.png").write_bytes(b"not a picture")
    batches = []
    alive = []

    def watched(*arguments, explain=explanation_stream.explain_batch):
        arrays = explain(*arguments)
        alive.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref(arrays["heatmaps"]))
        return arrays

    monkeypatch.setattr(explanation_stream, "explain_batch", watched)
    monkeypatch.setattr("datamodules.progress._SECONDS_BETWEEN_LOGGED_BARS", 0)
    with pytest.raises(ValueError, match=r"patient-20\.png cannot be"):
        experiments.explain(best, folder, out=tmp_path / "out", examples=1)
    assert alive == [0, 0, 0, 0]
    assert "33/60" in capsys.readouterr().err
    arrays = np.load(tmp_path / "out/explanations.npz")
    assert arrays["names"].tolist() == [str(folder / f"patient-{n}.png") for n in range(60) if n != 20]
    last = relevance_path(capsnets.load(best), read_image(folder / "patient-59.png")[None] / 255)
    assert arrays["heatmaps"][-1] == pytest.approx(last.heatmap[0].numpy(), abs=1e-4)


def test_a_stopped_run_keeps_what_it_explained(best, folder, tmp_path, monkeypatch):
    def stopped(images, batches=explanation_stream.InputImages.__iter__):
        yield next(batches(images))
        raise KeyboardInterrupt

    monkeypatch.setattr(explanation_stream.InputImages, "__iter__", stopped)
    with pytest.raises(KeyboardInterrupt):
        experiments.explain(best, folder, out=tmp_path / "out", examples=1)
    assert [path.name for path in (tmp_path / "out").glob("*.npz*")] == ["explanations.partial.npz"]
    arrays = np.load(tmp_path / "out/explanations.partial.npz")
    assert len(arrays["names"]) == len(arrays["heatmaps"]) == 16


@pytest.mark.parametrize(
    "model",
    [
        ["experiment=relevance_path", "data=digits", "model.widths=[8,2]"],
        ["model.decoder=true", SMALL_VMG[0], "then=[explain]"],
    ],
)
def test_a_decoder_adds_the_relevance_papers_figures(tmp_path, model):
    options = "trainer.max_steps=2", "explain.images=0", "explain.examples=1"
    capsnets_cli(*model, *QUICK[1:], *options, f"out={tmp_path}")
    page = (tmp_path / "report.html").read_text()
    assert all(f'alt="{key}"' in page for key in ("dimensions", "capsules", "mistakes"))
    trained = capsnets.load(tmp_path / "checkpoints/best.ckpt")
    data = ImageDataModule(DataOptions(image_size=trained.input.size, test_fraction=0.05, val_fraction=0.05))
    images, labels = data.subset("test").take(slice(None))
    places = (trained(images).argsort(1, descending=True) == labels[:, None]).int().argmax(1)
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["explain/mistakes"] == (places > 0).sum()
    assert metrics["explain/true_class_second"] == pytest.approx(float((places == 1).sum() / (places > 0).sum()))


def test_the_new_default_rule_still_finds_the_first_releases_jobs():
    stored = upgrade_config(yaml.safe_load((STORED / "v1-stopped/config.yaml").read_text()))
    now = composed()
    assert "explain.rule" not in differences(stored, now, [])
    assert "explain.rule" in differences(stored, now, ["explain.rule"])
    assert differences(composed("explain.rule=contribution"), now, []) == ["explain.rule"]
    rules = "weights", "contribution", "coupling"
    assert len({identity(composed(f"explain.rule={rule}")) for rule in rules}) == 3


def test_a_mask_that_cannot_be_read_costs_only_its_own_comparison(best, pictures, tmp_path, caplog):
    shutil.copy(pictures / "left/patient-0.png", tmp_path / "a.png")
    (tmp_path / "a_mask.png").write_bytes(b"no picture")
    experiments.explain(best, tmp_path / "a.png", out=tmp_path / "out")
    assert "No heat map is compared with the mask of" in caplog.text
    assert "explain/mask_pointing" not in read_json(tmp_path / "out/metrics.json")
