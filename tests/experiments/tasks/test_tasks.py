"""The tasks, through the command line."""

import itertools
import re
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
import yaml

import capsnets
import experiments
from capsnets import benchmark
from datamodules import read_image
from datamodules.read.image import ImageReader
from tests.datamodules.read.test_images import GREY_FORMS
from tests.helpers import QUICK, SMALL_VMG, capsnets_cli, read_csv, read_json, refusal, write_classes

LIGHT = "uncertainty.samples=4", "eval.robustness_images=8"


def page_text(folder):
    """The report's text, once it is seen to be self-contained and to have no tag from a class's name."""

    class Reader(HTMLParser):
        text = ""

        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "link")
            assert all(value.startswith(("data:", "#")) for key, value in attributes if key in ("src", "href"))

        def handle_data(self, data):
            self.text += data

    reader = Reader()
    reader.feed((folder / "report.html").read_text())
    return reader.text


@pytest.fixture
def ckpt(trained):
    return f"ckpt={trained}/checkpoints/best.ckpt"


def test_training_leaves_a_whole_run_folder(trained):
    metrics, config = read_json(trained / "metrics.json"), yaml.safe_load((trained / "config.yaml").read_text())
    assert metrics["test/accuracy"] > 0.9
    assert metrics["params"] == capsnets.load(trained / "checkpoints/last.ckpt").count_parameters()
    assert {"val/accuracy", "test/balanced_accuracy", "test/nll", "test/ece", "conformal/coverage"} <= metrics.keys()
    assert config["model"]["backend"] == "auto"
    history = read_csv(trained / "metrics.csv")
    assert [int(row["step"]) for row in history] == list(range(5, 101, 5))
    assert all(float(row["train/kl"]) > 0 for row in history)
    best = max(history, key=lambda row: (float(row["val/accuracy"]), -float(row["val/nll"])))
    assert metrics["best_step"] == int(best["step"])
    assert (trained / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "right <b>&" in page_text(trained)
    assert not (trained / "wandb").exists()


def test_a_seed_decides_the_weights_and_max_steps_the_length(tmp_path, capsys):
    weights = []
    for name, seed in ("a", 1), ("é (b), c=[1]", 1), ("d", 2):
        capsnets_cli(*QUICK, "data.epochs=1", "trainer.max_steps=4", f"seed={seed}", f"out={tmp_path / name}")
        weights.append(capsnets.load(tmp_path / name / "checkpoints/last.ckpt").head.matrices.mean)
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert [row["step"] for row in read_csv(tmp_path / "a/metrics.csv")] == ["3", "4"]
    output = capsys.readouterr().out
    assert output.count("fused numba kernel") == 3
    assert re.search(r"Epoch 1/2: .* left", output)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["trainer.max_epoch=3"], "Did you mean trainer.max_epochs"),
        (["model=vgm"], "Choose from cnn"),
        (["task=evaluate"], "Did you mean eval?"),
        (["+data.batchsize=3"], "Did you mean batch_size"),
        (
            ["model=cnn", "model.iterations=2"],
            "the model cnn must be one of widths, stem_kernel, dropout, whiten, noise, not 'iterations'",
        ),
        (["model.iterations=0"], "at least 1"),
        (["trainer.max_epochs=-2"], "trainer.max_epochs must be"),
        (["data.batch_size=1.5"], "data.batch_size must be a whole number"),
        (["data.download=flase"], "true or false"),
        (["recipe.lr=0"], "recipe.lr must be greater than 0"),
        (["uncertainty.coverage=90"], "less than 1"),
        (["seed=1,2"], "Add -m"),
        (["ood=[é]"], "quote a value"),
        (["ood=[mnsit]"], "not a folder of images"),
        (["task=predict", "input=."], "needs ckpt="),
        (["task=eval", "ckpt=nowhere.ckpt"], "no checkpoint file"),
        (["ckpt=best.ckpt"], "Add task=eval"),
        (["data=covid", "data.download=false"], "kaggle.com/datasets"),
        (["task=dashboard"], "wandb login"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(tmp_path, monkeypatch, overrides, said):
    monkeypatch.chdir(write_classes(tmp_path, {"a": 1}))
    message = refusal(*overrides, "out=run")
    assert said in message
    assert "\n" not in message
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_a_run_is_left_alone(trained):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    assert "already holds a run" in refusal(*QUICK, f"out={trained}")
    assert "keeps its stored settings" in refusal(f"resume={trained}", "recipe.lr=0.1")
    capsnets_cli(f"resume={trained}")
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before


def test_eval_finds_its_own_data_and_repeats_trainings_scores(trained, ckpt, tmp_path):
    strange = write_classes(tmp_path, {"a": 0, "b": 0, "c": 0, "bottom": 12}) / "bottom"
    compare = f"eval.compare={trained}/checkpoints/last.ckpt"
    capsnets_cli("task=eval", ckpt, f"ood=[noise,digits,{strange}]", *LIGHT, compare, f"out={tmp_path}/out")
    metrics, before = read_json(tmp_path / "out/metrics.json"), read_json(trained / "metrics.json")
    for key in "test/accuracy", "test/nll", "test/ece", "conformal/coverage":
        assert metrics[key] == pytest.approx(before[key], abs=1e-6)
    for name in "noise", "digits", "bottom":
        assert metrics[f"ood/{name}/default/auroc"] == metrics[f"ood/{name}/neighbours/auroc"] > 0.95
    predictor = capsnets.Predictor.load(ckpt[5:])
    doubt = predictor(torch.stack([read_image(file) for file in strange.iterdir()]) / 255).uncertainty.epistemic
    assert metrics["ood/bottom/epistemic_ratio"] == pytest.approx(
        float(doubt.mean()) / metrics["test/epistemic"], rel=1e-3
    )
    assert read_csv(tmp_path / "out/predictions.csv") == read_csv(trained / "predictions.csv")
    assert metrics["robustness/rotation/90/accuracy"] < metrics["robustness/rotation/0/accuracy"]
    assert "Out-of-distribution images" in page_text(tmp_path / "out")


def test_eval_of_an_ensemble_against_a_class_left_out(tmp_path):
    for seed in 0, 1:
        options = "model=cnn", *QUICK[1:], "data.exclude_classes=[9]", "trainer.max_steps=3"
        capsnets_cli(*options, f"seed={seed}", f"out={tmp_path}/{seed}")
    members = ",".join(f"{tmp_path}/{seed}/checkpoints/best.ckpt" for seed in (0, 1))
    capsnets_cli("task=eval", f"ckpt=[{members}]", *LIGHT, f"out={tmp_path}/out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["params"] == 2 * read_json(tmp_path / "0/metrics.json")["params"]
    assert metrics["temperature"] != 1
    assert "ood/excluded/default/auroc" in metrics


def test_eval_refuses_other_classes(ckpt, tmp_path):
    assert "for other classes" in refusal("task=eval", ckpt, "data=digits", f"out={tmp_path}/out")


@pytest.fixture
def inbox(tmp_path, pictures):
    folder = tmp_path / "in box"
    (folder / "later").mkdir(parents=True)
    shutil.copy(pictures / "left/patient-0.png", folder / "1 é.PNG")
    shutil.copy(pictures / "=top/patient-0.png", folder / "later/2.png")
    GREY_FORMS["IM0001"](folder / "IM0001")
    (folder / "broken.jpg").write_text("no")
    (folder / "notes.txt").write_text("no")
    return folder


def test_predict_does_the_rest_when_one_file_is_unreadable(trained, inbox, tmp_path, capsys):
    moved = shutil.copy(trained / "checkpoints/best.ckpt", tmp_path / "model.ckpt")
    assert "1 of the images" in refusal("task=predict", f"ckpt={moved}", f"input={inbox}", f"out={tmp_path}/out")
    rows = left, broken, strange, top = read_csv(tmp_path / "out/predictions.csv")
    assert list(left) == [
        *("path", "prediction", "confidence", "p_=top", "p_left", "p_right <b>&"),
        *("aleatoric", "epistemic", "ood_score", "ood", "prediction_set", "refer", "error"),
        *("reason", "familiarity", "paper_confidence", "paper_aleatoric", "paper_epistemic"),
    ]
    assert (left["path"], left["prediction"], top["prediction"]) == (str(inbox / "1 é.PNG"), "left", "'=top")
    assert (strange["ood"], strange["refer"], left["ood"]) == ("true", "true", "false")
    assert [bool(row["error"]) for row in rows] == [False, True, False, False]
    assert (broken["prediction"], broken["refer"]) == ("", "true")
    assert (broken["reason"], strange["reason"]) == ("unreadable file", "unfamiliar image")
    assert (tmp_path / "out/report.html").read_text().count("<img") == 3
    assert "refer: unfamiliar image" in capsys.readouterr().out
    assert not any(b"Zebulon" in path.read_bytes() for path in (tmp_path / "out").iterdir())

    (alone,) = experiments.predict(moved, inbox / "1 é.PNG")
    assert alone["confidence"] == pytest.approx(float(left["confidence"]), abs=1e-5)
    assert alone["refer"] == (alone["ood"] or len(alone["prediction_set"]) != 1)


def test_predict_reads_one_batch_at_a_time(trained, pictures, monkeypatch):
    from capsnets.uncertainty.predicting import predict_batches
    from capsnets.uncertainty.shift import ShiftTest

    read = []
    original = ImageReader.scan
    monkeypatch.setattr(ImageReader, "scan", lambda *given, **more: read.append(1) or original(*given, **more))
    predictor = capsnets.Predictor.load(trained / "checkpoints/best.ckpt")
    samples = predictor.find_samples(pictures)
    read.clear()  # the search for patients looks at some thumbnails
    next(predict_batches(predictor, *samples, ShiftTest(predictor.calibration)))
    assert len(read) == 64


@pytest.mark.parametrize("is_absolute", [True, False])
def test_a_list_of_paths_with_spaces_may_point_out_of_its_folder(trained, tmp_path, is_absolute):
    files = sorted(write_classes(tmp_path / "my new scans", {"viral pneumonia": 3}).rglob("*.png"))
    (table := tmp_path / "lists/new.csv").parent.mkdir()
    names = [str(file) if is_absolute else f"../{file.relative_to(tmp_path)}" for file in files]
    table.write_text("\n".join(["path", *names]))
    answers = capsnets.Predictor.load(trained / "checkpoints/best.ckpt").predict(table)
    assert answers["prediction"].notna().tolist() == [True] * 3


def test_predict_refers_everything_without_a_calibration(tmp_path, inbox, caplog):
    capsnets.save(capsnets.create_model("cnn"), tmp_path / "bare.ckpt")
    (row,) = experiments.predict(tmp_path / "bare.ckpt", inbox / "IM0001", samples=2)
    assert (row["refer"], row["ood_score"]) == (True, None)
    assert "no calibration" in caplog.text


def test_export(pictures, tmp_path):
    """With one iteration, since tracing is slow. `test_models.py` exports the others."""
    data = "data=folder", f"data.root={pictures}", "data.batch_size=16"
    length = "trainer.max_epochs=20", "trainer.monitor=last"  # a barely trained network's norms magnify rounding
    capsnets_cli(*data, "model=vmg", *SMALL_VMG, "model.iterations=1", *length, f"out={tmp_path}/run")
    ckpt = f"ckpt={tmp_path}/run/checkpoints/best.ckpt"
    tmp_path /= "export"
    capsnets_cli("task=export", ckpt, f"out={tmp_path}")
    image = read_image(pictures / "left/patient-0.png")[None] / 255
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), capsnets.load(ckpt[5:])(image), atol=1e-3, rtol=1e-3)
    session = onnxruntime.InferenceSession(tmp_path / "predictor.onnx")
    probabilities, ood = session.run(["probabilities", "ood"], {"images": image.numpy()})
    expected = capsnets.Predictor.load(ckpt[5:])(image)
    torch.testing.assert_close(torch.from_numpy(probabilities), expected.probabilities, atol=1e-3, rtol=0)
    assert ood.tolist() == expected.ood.tolist()
    plain = onnx.load(tmp_path / "model.onnx").graph
    assert [output.name for output in plain.output] == ["logits"]
    assert not {"Scan", "TopK", "CastLike"} & {node.op_type for node in plain.node}
    assert (tmp_path / "model.onnx").stat().st_size < (tmp_path / "predictor.onnx").stat().st_size / 2


def test_benchmark_reports_the_model_that_was_asked_for(tmp_path):
    options = "model=vmg", "benchmark.backends=[kernel]", "benchmark.seconds=0.01", "data.batch_size=8"
    capsnets_cli("task=benchmark", *QUICK, *options, f"out={tmp_path}")
    metrics = read_json(tmp_path / "metrics.json")
    parameters = capsnets.create_model("vmg", widths=[8, 2, 4, 4]).count_parameters()
    assert metrics["benchmark/vmg/kernel/params"] == parameters
    assert {key.split("/")[2] for key in metrics} == {"kernel", "lightning_share"}
    assert f"{metrics['benchmark/vmg/kernel/train_images_per_second']:,.0f}" in page_text(tmp_path)


def test_a_rate_is_the_batch_over_the_time_of_a_call(monkeypatch):
    ticks = itertools.count(step=0.25)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    result = benchmark.measure({"name": "cnn"}, "reference", torch.device("cpu"), batch=2, seconds=1)
    assert (result["train_images_per_second"], result["inference_images_per_second"]) == (8, 8)
    assert (result["sampled_images_per_second"], result["latency_ms"]) == (8, 250)
