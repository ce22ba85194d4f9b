"""A run of format 6 whose labels are 0 to 4 keeps its classes, its split and its answers."""

import shutil

import pandas as pd
from PIL import Image

import capsnets
from tests.capsnets.formats.test_stored_format5 import assert_same_answers, hashed
from tests.helpers import ROOT, capsnets_cli, read_json

STORED = ROOT / "tests/stored/v6-numbered"


def write_numbered(root):
    root.mkdir(parents=True)
    for image in range(60):
        pixels = hashed(f"numbered {image}", 24, 24) // 3
        pixels[4:12, : 4 + 4 * (image % 5)] += 150
        Image.fromarray(pixels).save(root / f"{hashed(f'name {image}', 4).tobytes().hex()}.png")
    rows = [(f"{hashed(f'name {image}', 4).tobytes().hex()}.png", image % 5) for image in range(60)]
    pd.DataFrame(rows, columns=["file", "grade"]).to_csv(root / "labels.csv", index=False)
    return root


def test_numbered_classes_stay_classes_with_their_split(tmp_path):
    root = write_numbered(tmp_path / "numbered")
    checkpoint = shutil.copy(STORED / "best.ckpt", tmp_path)
    assert capsnets.Predictor.load(checkpoint).target.kind == "classes"
    assert capsnets.inspect(root).rows.labels.kind == "grades"

    out = tmp_path / "eval"
    capsnets_cli(
        "task=eval", f"ckpt={checkpoint}", f"data.root={root}", "ood=[]", "eval.robustness_images=0", f"out={out}"
    )
    assert_same_answers(out / "predictions.csv", STORED / "predictions.csv")
    assert "test/grade_error" not in read_json(out / "metrics.json")
