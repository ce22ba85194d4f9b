"""Files from every released format still open, and other files are refused."""

import json
import os
import shutil

import pytest
import torch

import capsnets
from capsnets.formats.checkpoint import FORMAT_VERSION
from datamodules.load.batch import Batch
from experiments.runs.records import read_config
from tests.helpers import ROOT, capsnets_cli, read_csv, read_json, refusal

STORED = ROOT / "tests" / "stored"
RAMP = torch.linspace(0, 1, 32 * 32).view(1, 1, 32, 32)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_gives_its_stored_answers(version):
    path, expected = STORED / f"v{version}/checkpoints/best.ckpt", read_json(STORED / f"v{version}.json")
    assert capsnets.load(path)(RAMP)[0].tolist() == pytest.approx(expected["logits"], abs=1e-3)
    prediction = capsnets.Predictor.load(path)(RAMP)
    assert prediction.probabilities[0].tolist() == pytest.approx(expected["probabilities"], abs=0.01)
    assert prediction.ood_scores["default"].item() == pytest.approx(expected["ood_score"], abs=1e-2)


def answer_for_two_ramps(predictor):
    frames = (255 * torch.cat([RAMP, RAMP.mT])).byte().numpy()
    prediction = predictor(Batch.of_frames([frames], {"age": ["61"], "sex": ["f"]}))
    return [*prediction.paper.probabilities[0].tolist(), *prediction.probabilities[0].tolist()]


def test_a_stored_model_of_frames_findings_and_covariates_gives_its_stored_answers():
    answers = answer_for_two_ramps(capsnets.Predictor.load(STORED / "v4-samples.ckpt"))
    assert answers == pytest.approx(read_json(STORED / "v4-samples.json"), abs=2e-3)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_folder_reports_and_resumes(version, tmp_path):
    run = shutil.copytree(STORED / f"v{version}", tmp_path / "run")
    capsnets_cli("task=report", f"input={run}", f"out={tmp_path}/report")
    accuracy = read_json(run / "metrics.json")["test/accuracy"]
    assert float(read_csv(tmp_path / "report/runs.csv")[0]["test_accuracy"]) == accuracy

    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"status": "interrupted"}))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("max_steps: 6", "max_steps: 8"))
    capsnets_cli(f"resume={run}")
    assert read_csv(run / "metrics.csv")[-1]["step"] == "8"


@pytest.mark.parametrize("name", ["v6-pretrained", "v7-parts"])
def test_a_stored_model_on_a_backbone_gives_its_stored_answers(name):
    prediction, expected = capsnets.Predictor.load(STORED / f"{name}.ckpt")(RAMP), read_json(STORED / f"{name}.json")
    assert prediction.probabilities[0].tolist() == pytest.approx(expected["probabilities"], abs=2e-3)
    assert prediction.ood_scores["default"].item() == pytest.approx(expected["ood_score"], abs=1e-2)


def test_a_run_that_the_first_release_left_stopped_ends_as_it_would_have(tmp_path):
    run = shutil.copytree(STORED / "v1-stopped", tmp_path / "run")
    capsnets_cli(f"resume={run}")
    weights = torch.load(run / "checkpoints/last.ckpt")["state_dict"]
    # To the bit on the kind of CPU that wrote it; others round differently.
    torch.testing.assert_close(weights, torch.load(STORED / "v1-unbroken.pt"), atol=2e-3, rtol=2e-3)
    for row, unbroken in zip(read_csv(run / "metrics.csv"), read_csv(STORED / "v1-unbroken.csv"), strict=True):
        assert float(row["train/loss"]) == pytest.approx(float(unbroken["train/loss"]), rel=2e-3)
    assert "started_in: 1" in (run / "config.yaml").read_text()


def test_a_sweep_of_the_first_release_goes_on_by_its_own_command(tmp_path):
    sweep = shutil.copytree(STORED / "v1-sweep", tmp_path / "sweep")
    finished, stopped = sorted(sweep.glob("cnn-*"))
    before = read_json(stopped / "metrics.json")
    (stopped / "run.json").write_text(json.dumps(read_json(stopped / "run.json") | {"status": "interrupted"}))
    sizes = "data.train_size=48", "data.test_fraction=0.05", "data.val_fraction=0.05", "data.batch_size=8"
    command = "-m", *sizes, "uncertainty.samples=2", "model=cnn", "model.widths=[2,2,2,2]", "trainer.max_steps=3"
    for _ in range(2):
        capsnets_cli(*command, "seed=0,1,2", f"out={sweep}")
    assert len(list(sweep.glob("cnn-*"))) == 3
    assert not (finished / "predictions.csv").exists()
    assert read_json(stopped / "metrics.json")["test/nll"] == pytest.approx(before["test/nll"], abs=1e-3)
    released = read_csv(STORED / "v1-sweep/runs.csv")
    assert [row["settings"] for row in read_csv(sweep / "runs.csv")][:2] == [row["settings"] for row in released]
    assert [row["seeds"] for row in read_csv(sweep / "tables.csv") if row["table"] == "accuracy"] == ["3"]
    assert "flatten: false" in next(sweep.glob("cnn-*-seed2-*/config.yaml")).read_text()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_configuration_is_known_by_its_format(version):
    config = read_config(STORED / f"v{version}")
    assert (config.get("started_in") or FORMAT_VERSION) == version
    assert config["data"].get("read_as", FORMAT_VERSION) == version


def test_a_newer_run_folder_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert "Upgrade capsnets" in refusal(f"resume={tmp_path}")


def test_other_files_are_refused_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, stored = tmp_path / "model.ckpt", STORED / "v1/checkpoints/best.ckpt"
    good = torch.load(stored)
    for content, said in (
        (good | {"format_version": FORMAT_VERSION + 1}, "newer format"),
        (good | {"extra": Trap()}, "more than tensors"),
        (good | {"model": {"name": "cnn"}}, "do not fit"),
        (good["state_dict"], "not a capsnets checkpoint"),
    ):
        torch.save(content, path)
        with pytest.raises(ValueError, match=said):
            capsnets.load(path)
    assert not (tmp_path / "ran").exists()
    whole = stored.read_bytes()
    path.write_bytes(whole[:20_000] + bytes(512) + whole[20_512:])
    with pytest.raises(ValueError, match="damaged"):
        capsnets.load(path)
    for length in 0, 100, stored.stat().st_size - 30:
        path.write_bytes(stored.read_bytes()[:length])
        with pytest.raises(ValueError, match="cut short"):
            capsnets.load(path)
