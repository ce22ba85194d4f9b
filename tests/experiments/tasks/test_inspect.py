"""task=inspect, and the search for shortcuts."""

import shutil

import numpy as np
from PIL import Image

from datamodules import Source
from datamodules.options import DataOptions
from datamodules.read.pictures import Pictures
from datamodules.split.shortcuts import find_shortcuts
from tests.helpers import capsnets_cli, read_csv, read_json, refusal, write_classes


def test_only_what_predicts_the_label_is_a_shortcut():
    rng = np.random.default_rng(0)
    patients = np.arange(400) // 4
    labels = (patients % 5 == 0).astype(int)
    columns = {
        "site": np.where(labels, "north", rng.choice(["south", "west"], 400)),
        "age": (rng.normal(40, 8, 100)[patients] + 25 * labels).round().astype(str),
        "sex": rng.choice(["f", "m"], 100)[patients],
        "patient": patients.astype(str).astype(object) + "x",
    }
    stored_as = np.rec.fromarrays([300 + 700 * labels, 300 + 700 * labels, np.full(400, 8)], names="width,height,bits")
    images = rng.integers(100, size=(400, 1, 8, 8), dtype=np.uint8)
    source = Source(
        images=images, digests=patients, labels=labels, classes=["a", "b"], columns=columns, groups=patients
    )

    def predictors():
        return {
            found.feature
            for found in find_shortcuts(source.as_manifest(DataOptions()), np.arange(400))
            if found.predicts
        }

    assert predictors() == {"The column 'site'", "The column 'age'"}
    source.decoded = Pictures(images, patients, stored_as=stored_as)
    images[labels == 1] += 20
    assert predictors() == {"The column 'site'", "The column 'age'", "Image size", "Brightness"}


def test_inspect_shows_what_was_understood_and_trains_nothing(tmp_path):
    root = write_classes(tmp_path / "set", {"part_1": 40})
    shutil.copy(root / "part_1/patient-0.png", root / "part_1/patient-1.png")
    Image.new("L", (40, 40)).save(root / "part_1/patient-2_mask.png")
    (root / "part_1/patient-39.png").write_bytes(b"")
    rows = [f"patient-{i},{['<b>ill', 'well'][i % 2]},{'NS'[i % 2]},P{i}" for i in range(40)]
    (root / "table.csv").write_text("\n".join(["id,Résultat (final),site,patient", *rows]), encoding="utf-8")
    out = tmp_path / "out"
    capsnets_cli(
        "task=inspect", "data=folder", f"data.root={root}", "data.columns.label=Résultat (final)", f"out={out}"
    )
    assert [row["group"] for row in read_csv(out / "splits.csv")] == [f"P{i}" for i in range(39)]
    assert sorted(row["reason"] for row in read_csv(out / "left_out.csv")) == ["mask", "unreadable"]
    facts = {"data/images": 39, "data/classes": 2, "data/groups": 39, "data/copies": 2, "data/left_out": 2}
    assert read_json(out / "metrics.json") == facts | {"data/samples": 39}
    page = (out / "report.html").read_text(encoding="utf-8")
    for words in (
        "The column &#39;site&#39; predicts the label by itself, with a balanced accuracy of 100%",
        "identical images have different labels",
        "Training stops at the unreadable files",
        "40 x 40 (100%)",
        "&lt;b&gt;ill",
    ):
        assert words in page
    assert not (out / "checkpoints").exists()


def test_a_set_that_cannot_be_split_is_shown_and_then_refused(tmp_path):
    root = write_classes(tmp_path / "set", {"a": 9, "b": 1})
    assert "too small to split" in refusal("task=inspect", "data=folder", f"data.root={root}", f"out={tmp_path}/out")
    assert "too small to split" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
