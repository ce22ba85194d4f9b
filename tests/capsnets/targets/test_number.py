"""A number as the outcome."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn
from torchmetrics import MeanAbsoluteError

import capsnets
from capsnets import evaluation
from capsnets.questions.evidence import Evidence
from capsnets.questions.number_scaling import prefers_logarithm
from capsnets.targets import target_of
from capsnets.targets.number import Number
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold
from capsnets.uncertainty.calibration import Calibration, Gaussian, Novelty
from capsnets.uncertainty.export import predictor_to_onnx
from capsnets.uncertainty.intervals import IntervalJudge
from capsnets.uncertainty.options import CalibrationOptions
from datamodules import DataOptions, ImageDataModule
from tests.capsnets.targets.outcomes import TITLE, bar, saved, write_bars
from tests.helpers import TINY_BACKBONE, capsnets_cli, read_json, refusal

QUICK = {"samples": 2, "enable_progress_bar": False}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    root = tmp_path_factory.mktemp("bars")
    return saved(root, write_bars(root, 110, views=2), "patient", "pixel size", TITLE, "site")


@pytest.fixture(scope="module")
def study(tmp_path_factory, bars):
    out = tmp_path_factory.mktemp("study")
    data = "data=folder", f"data.root={bars}", "data.covariates=[pixel size]", "eval.by=[site]"
    capsnets_cli(
        "task=study",
        "model=cnn",
        "study.folds=2",
        "trainer.max_epochs=12",
        "uncertainty.samples=2",
        *data,
        f"out={out}",
    )
    return out


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    lengths = rng.uniform(6, 28, 260)
    return np.stack([bar(rng, length) for length in lengths]), 1000 - 50 * lengths


def test_a_study_scores_a_number_that_its_covariate_multiplies(study):
    found, table = read_json(study / "metrics.json"), evaluation.read_predictions(study / "predictions.csv")
    table = table[table["model"] == "cnn"].astype({"label": float})
    true, predicted = table["label"], table["prediction"]
    assert found["test/mae"] == pytest.approx(metrics.mean_absolute_error(true, predicted), rel=1e-4)
    assert found["test/rmse"] == pytest.approx(metrics.root_mean_squared_error(true, predicted), rel=1e-4)
    assert found["test/r2"] == pytest.approx(metrics.r2_score(true, predicted), rel=1e-4)
    is_covered = true.between(table["prediction_low"], table["prediction_high"])
    assert found["conformal/coverage"] == pytest.approx(is_covered.mean())
    assert found["test/mae_low"] < found["test/mae"] < found["test/mae_high"]

    # No sum of a term for the image and one for the covariate could do as well, even with the true lengths.
    size = table["pixel size"].astype(float)
    terms = np.column_stack([np.ones(len(true)), true / size, size])
    assert found["test/mae"] < 0.8 * np.abs(terms @ np.linalg.lstsq(terms, true)[0] - true).mean()
    assert found["test/baseline_mae"] == pytest.approx((true - true.mean()).abs().mean(), rel=0.1)
    assert found["difference/cnn/covariates/mae_high"] < 0
    assert found["group/answers"] == 110
    assert found["by/site/A/groups"] + found["by/site/B/groups"] == 110
    assert found["by/site/A/mae"] == pytest.approx((true - predicted).abs()[table["site"] == "A"].mean(), rel=1e-4)


def test_its_report_and_methods_speak_of_a_number(study):
    page, methods = (study / "report.html").read_text(), (study / "methods.txt").read_text()
    for wanted in "estimate “length (mm)”", "Always predicting the mean", "The largest errors", "clearly better than":
        assert wanted in page
    assert {"agreement.pdf", "bland_altman.pdf"} <= {path.name for path in (study / "figures").iterdir()}
    assert "logarithm of the outcome" in methods
    assert not [word for word in ("AUROC", "cross-entropy", "Classes", "probabilit") if word in methods]
    assert pd.read_csv(study / "mistakes.csv")["absolute_error"].is_monotonic_decreasing


def test_another_site_is_scored_predicted_and_recalibrated(study, tmp_path):
    site, checkpoint = tmp_path / "site", f"ckpt={study}/checkpoints/best.ckpt"
    table = write_bars(site, 60, seed=1)
    table[TITLE] += 10  # It measures otherwise.
    saved(site, table, "patient", "pixel size", TITLE, "pixels")
    capsnets_cli("task=eval", checkpoint, f"input={site}", "eval.robustness_images=4", f"out={tmp_path}/eval")
    before = read_json(tmp_path / "eval/metrics.json")
    assert before["test/bias"] == pytest.approx(-10, abs=1.5)
    assert before["internal/mae"] == read_json(study / "metrics.json")["test/mae"]

    capsnets_cli("task=calibrate", checkpoint, f"input={site}", f"out={tmp_path}/new")
    capsnets_cli(
        "task=predict", f"ckpt={tmp_path}/new/checkpoints/best.ckpt", f"input={site}", f"out={tmp_path}/predict"
    )
    answers = pd.read_csv(tmp_path / "predict/predictions.csv")
    assert (answers["prediction"] - answers[TITLE]).abs().mean() < before["test/mae"] / 3
    assert "uncertainty.risk has no meaning" in refusal(
        "task=predict", checkpoint, f"input={site}", "uncertainty.risk=0.1", f"out={tmp_path}/risk"
    )


def test_the_onnx_graph_of_an_ensemble_gives_the_same_intervals(study, bars):
    predictor = capsnets.Predictor.load(study / "checkpoints/best.ckpt")
    assert len({target_of(model).centre for model in predictor.models}) == 2
    data = ImageDataModule(DataOptions(covariates=["pixel size"]), data=bars)
    batch = data.subset("test").take(slice(5))
    given = {"images": batch.pixels.numpy(), "covariates": np.array([batch.covariates["pixel size"]], np.float32).T}
    session = onnxruntime.InferenceSession(predictor_to_onnx(predictor))
    found, expected = session.run(["prediction", "prediction_low", "prediction_high"], given), predictor(batch)
    np.testing.assert_allclose(
        np.stack(found, 1), torch.column_stack([expected.classes, expected.prediction_set]), rtol=1e-3
    )


@pytest.mark.parametrize("name", ["vmg", "vmg_pretrained", "pretrained", "own"])
def test_every_kind_of_model_learns_it(arrays, name, tmp_path):
    images, values = arrays
    options = {"widths": (8, 2, 4, 4)} if name == "vmg" else TINY_BACKBONE | {"image_size": 32}
    own = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 1))
    model = own if name == "own" else capsnets.create_model(name, num_classes=2, **options)
    data, val = (images[:160], values[:160]), (images[160:200], values[160:200])
    predictor = capsnets.fit(model, data, val=val, max_epochs=12, metrics={"error": MeanAbsoluteError()}, **QUICK)
    found = capsnets.evaluate(predictor, (images[200:], values[200:])).metrics
    assert found["test/mae"] < found["test/baseline_mae"] / 2
    assert predictor.predict(np.full((1, 32, 32), 255, np.uint8))["refer"].all()


def test_settings_for_classes_are_refused(arrays):
    with pytest.raises(ValueError, match="decoder"):
        capsnets.fit("dynamic", arrays)
    with pytest.raises(ValueError, match=r"uncertainty\.sensitivity has no meaning"):
        capsnets.fit("cnn", arrays, calibration={"sensitivity": 0.9})
    with pytest.raises(ValueError, match="takes no order"):
        capsnets.fit("cnn", arrays, target="number", order=["1", "2", "3"])


def test_samples_of_several_frames_get_one_number(bars):
    predictor = capsnets.fit("cnn", bars, sample="patient", covariates=["pixel size"], max_epochs=12, **QUICK)
    result = capsnets.evaluate(predictor, bars)
    assert len(result.frames) == 2 * len(result.predictions)
    assert result.metrics["test/r2"] > 0.8


def test_a_sweep_is_ranked_by_the_error(bars, tmp_path):
    data = "data=folder", f"data.root={bars}", f"data.columns.label={TITLE}", "uncertainty.samples=2"
    capsnets_cli("-m", "model=cnn", "recipe.lr=1e-7,0.01", "trainer.max_steps=30", *data, f"out={tmp_path}")
    cells = pd.read_csv(tmp_path / "tables.csv")
    errors = cells[cells["measure"] == "Validation MAE"]
    assert len(errors) == 2
    assert errors["mean"].is_monotonic_increasing
    assert cells[cells["table"] == "paired"]["measure"].str.startswith("mae").tolist() == [True]


def test_a_search_ranks_its_trials_by_the_error(bars, tmp_path):
    data = "data=folder", f"data.root={bars}", f"data.columns.label={TITLE}", "uncertainty.samples=2"
    capsnets_cli("task=search", "search.trials=2", "model=cnn", "trainer.max_steps=4", *data, f"out={tmp_path}")
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert [title for title in trials if title.startswith("val/")] == ["val/nll"]
    assert trials["val/nll"].is_monotonic_increasing


def simulated(rng, patients, views):
    """The model knows which patients are hard, but is three times too sure. A patient's images share their error."""
    spread = np.exp(rng.normal(0, 0.7, patients))
    values = rng.normal(100, 20, patients)
    labels = values + spread * rng.standard_t(4, patients)
    groups = np.repeat(np.arange(patients), views)
    logits = torch.tensor(np.stack([values, np.log(spread / 3)], 1)[None, groups]).float()
    distances = torch.zeros(1, len(groups))
    evidence = Evidence(logits, distances, distances, distances, distances[:0])
    return Labelled(evidence, torch.tensor(labels[groups]).float(), torch.tensor(groups))


def test_intervals_cover_new_patients_and_follow_the_doubt():
    rng, target, coverages = np.random.default_rng(0), Number.titled(), []
    blank = Calibration(options=CalibrationOptions(ood_score="density"), novelty=Novelty([Gaussian()]))
    new = simulated(rng, 4000, 1)
    for _ in range(30):  # Counting these 200 images as independent would cover 87%.
        judge = IntervalJudge(fit_out_of_fold(blank, target, simulated(rng, 20, 10)), target)
        low, high = judge.interpret(new.evidence).prediction_set.unbind(1)
        coverages.append(float(((low <= new.labels) & (new.labels <= high)).double().mean()))
    assert 0.885 < np.mean(coverages) < 0.93
    assert np.corrcoef((high - low).log(), new.evidence.logits[0, :, 1])[0, 1] > 0.99


def test_the_training_values_choose_the_scale():
    rng = np.random.default_rng(0)
    seen, size, noise = rng.uniform(10, 30, 500), np.exp(rng.uniform(-1, 1, 500)), rng.uniform(1, 2, 500)
    assert prefers_logarithm(seen * size, [size])
    assert prefers_logarithm(np.exp(seen / 5), [])
    assert not prefers_logarithm(seen, [noise])
    assert not prefers_logarithm(seen - 9 + 20 * size, [size])
    assert not prefers_logarithm(seen * size - 10, [size])


def test_a_users_table_of_numbers_is_scored_and_compared_in_any_unit():
    rng = np.random.default_rng(0)
    true = rng.normal(size=80)
    table = pd.concat(
        pd.DataFrame({"path": range(80), "model": name, "label": true, "prediction": true + rng.normal(0, error, 80)})
        for name, error in (("good", 0.2), ("poor", 0.6))
    )
    scaled = table.assign(label=table["label"] / 1000, prediction=table["prediction"] / 1000)
    plain, small = (evaluation.compare_models(rows, ["mae"]).iloc[0] for rows in (table, scaled))
    assert plain["high"] < 0
    assert 1000 * small[["low", "high"]].to_numpy(float) == pytest.approx(
        plain[["low", "high"]].to_numpy(float), rel=1e-3
    )
    assert evaluation.score(table[:80])["test/r2"] == pytest.approx(metrics.r2_score(true, table["prediction"][:80]))
