"""A run may be resumed after its files are renamed, but not after its classes are."""

import json
import shutil

import torch

from tests.helpers import capsnets_cli, read_json, refusal, write_classes


def test_renamed_files_resume_exactly_and_renamed_classes_are_refused(tmp_path):
    root = write_classes(tmp_path / "set", {"a": 20, "b": 20})
    run = tmp_path / "run"
    data = "data=folder", f"data.root={root}", "data.batch_size=4"
    capsnets_cli("model=cnn", *data, "uncertainty.samples=2", "trainer.max_steps=2", f"out={run}")
    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"status": "interrupted"}))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("max_steps: 2", "max_steps: 5"))
    twin = shutil.copytree(run, tmp_path / "twin")
    capsnets_cli(f"resume={run}")

    (root / "b").rename(root / "c")
    assert "classes a, b" in refusal(f"resume={twin}")
    (root / "c").rename(root / "b")
    for index, path in enumerate(sorted(root.rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"{index}\r.png"))
    capsnets_cli(f"resume={twin}")
    first, second = (torch.load(folder / "checkpoints/last.ckpt") for folder in (run, twin))
    assert first["global_step"] == 5
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
