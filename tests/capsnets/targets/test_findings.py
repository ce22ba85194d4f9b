"""Several findings at once."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import capsnets
from capsnets.evaluation import compare_models, read_predictions, score
from capsnets.questions.scaling import fit_finding_scales
from capsnets.targets import Findings
from datamodules.load.batch import Batch
from datamodules.split.folds import plan_folds
from datamodules.tables import row_table
from tests.helpers import IMAGE_MODELS, capsnets_cli, load_folder, read_csv, read_json, refusal, small_options

NAMES = ["left", "right", "top"]
PLACES = {"left": (16, 4), "right": (16, 26), "top": (3, 15)}
CNN = "model=cnn", "model.widths=[8,8,8,16]", "data.batch_size=16"


def write_findings(root, count=200, seed=0):
    """A square for each finding that is present. `rare` has two cases, and some marks are uncertain or missing."""
    rng = np.random.default_rng(seed)
    root.mkdir(parents=True, exist_ok=True)
    marks = pd.DataFrame((rng.random((count, 3)) < [0.5, 0.3, 0.2]).astype(int), columns=NAMES)
    for row, own in marks.iterrows():
        pixels = rng.integers(20, 90, (40, 40), dtype=np.uint8)
        for top, left in (PLACES[name] for name in NAMES if own[name]):
            pixels[top : top + 9, left : left + 9] = rng.integers(200, 256, (9, 9))
        marks.loc[row, "file"] = name = f"{rng.bytes(6).hex()}.png"
        Image.fromarray(pixels).save(root / name)
    table = marks.assign(rare=(marks.index < 2).astype(int), sex=rng.choice(["f", "m"], count))
    written = table.astype({"left": object})
    written.loc[5:9, "left"], written.loc[10:14, "left"] = -1, ""
    written.to_csv(root / "labels.csv", index=False)
    return table


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_findings(folder := tmp_path_factory.mktemp("findings") / "data")
    return folder


@pytest.fixture(scope="module")
def run(root):
    more = "trainer.max_steps=120", "then=[eval,explain,export]", "eval.robustness_images=8", "eval.by=[sex]"
    explain = "explain.images=2", "explain.examples=1", "explain.methods=[integrated_gradients]"
    capsnets_cli("data=folder", f"data.root={root}", *CNN, *more, *explain, f"out={root.parent}/run")
    return root.parent / "run"


def simulated(count=400, seed=0, signal=1.5):
    rng = np.random.default_rng(seed)
    prevalences = np.array([0.5, 0.1, 0.05, 0.0])
    labels = (rng.random((count, 4)) < prevalences).astype(int)
    labels[:2, 3] = 1
    noise = np.random.default_rng([seed, int(10 * signal)]).normal(size=labels.shape)
    p = 1 / (1 + np.exp(-(signal * (labels + noise / 1.5) + np.log(prevalences + 0.01))))
    columns = {f"p_{name}": own for name, own in zip("abcd", p.T, strict=True)}
    columns |= {f"label_{name}": own for name, own in zip("abcd", labels.T, strict=True)}
    return pd.DataFrame(columns | {"path": np.arange(count).astype(str)})


def test_the_three_forms_give_the_same_marks(tmp_path):
    table = write_findings(tmp_path, 40)
    (tmp_path / "labels.csv").unlink()
    listed = table[NAMES].apply(lambda row: [name for name in NAMES if row[name]] or ["No Finding"], axis=1)
    forms = [
        table[["file", *NAMES]],
        table[["file"]].assign(labels=listed.str.join("|")),
        table[["file"]].assign(label=listed).explode("label"),
    ]
    for form in forms:
        form.to_csv(tmp_path / "table.csv", index=False)
        data = load_folder(tmp_path)
        marks = (
            row_table(data.read()).assign(file=lambda own: own["path"].str[-16:]).set_index("file").loc[table["file"]]
        )
        assert data.classes == NAMES
        np.testing.assert_array_equal(marks[[f"label_{name}" for name in NAMES]].astype(int), table[NAMES])
    assert load_folder(tmp_path, finding="top").classes == ["top absent", "top present"]


def test_a_missing_label_keeps_its_image_and_has_no_gradient(root):
    data = load_folder(root)
    assert (len(row_table(data.read())), (row_table(data.read())["label_left"] == "").sum()) == (200, 10)
    logits, labels = torch.zeros(2, 2, requires_grad=True), torch.tensor([[1, -1], [-1, 0]])
    Findings(["a", "b"]).losses({"nll": 1}, logits, logits, labels, 0).sum().backward()
    assert logits.grad.sign().tolist() == [[-1, 0], [0, 1]]


def test_folds_are_stratified_over_findings(root):
    data = load_folder(root)
    counts = np.array(
        [(data.read().labels.values[fold.split == "test"] > 0).sum(0) for fold in plan_folds(data.read(), 4).folds]
    )
    assert (np.ptp(counts, axis=0) <= np.maximum(1, 0.25 * counts.mean(0))).all()


def test_scores_are_of_each_finding_and_never_flattened():
    table = simulated()
    table.loc[50:99, "label_a"] = -1
    metrics = score(table)
    for name in "abc":
        rows = table[table[f"label_{name}"] >= 0]
        pair = rows[f"label_{name}"], rows[f"p_{name}"]
        assert metrics[f"test/auroc/{name}"] == pytest.approx(roc_auc_score(*pair), abs=1e-5)
        assert metrics[f"test/aupr/{name}"] == pytest.approx(average_precision_score(*pair), abs=1e-5)
    for kind in "auroc", "aupr":
        assert metrics[f"test/macro_{kind}"] == pytest.approx(
            np.mean([metrics[f"test/{kind}/{name}"] for name in "abc"])
        )
        assert metrics[f"test/macro_{kind}_low"] < metrics[f"test/macro_{kind}"] < metrics[f"test/macro_{kind}_high"]
    assert np.isnan(metrics["test/auroc/d"])
    assert (metrics["test/too_rare/d"], metrics["test/scored_findings"]) == (1, 3)
    assert "test/accuracy" not in metrics
    assert score(simulated(signal=0))["test/macro_auroc"] == 0.5  # prevalence alone


def test_models_of_findings_are_compared():
    good, blind = simulated(), simulated().assign(**{f"p_{name}": simulated(seed=1)[f"p_{name}"] for name in "abcd"})
    table = compare_models(pd.concat([good.assign(model="good"), blind.assign(model="blind")])).set_index("score")
    assert table.loc["macro_auroc", "difference"] == pytest.approx(
        score(good)["test/macro_auroc"] - score(blind)["test/macro_auroc"]
    )
    assert (table["p"] < 0.01).all()
    assert table.loc["macro_auroc", "low"] > 0.15


def test_each_finding_has_its_own_calibration():
    true = torch.randn(4000, 2) * 1.5 - torch.tensor([0, 2.0])
    labels = (torch.rand(4000, 2) < true.sigmoid()).long()
    logits = true * torch.tensor([2, 0.7]) + torch.tensor([0, 0.7])
    temperatures, offsets, _ = vars(fit_finding_scales(logits[None], labels, labels.float().mean(0))).values()
    assert temperatures.tolist() == pytest.approx([2, 0.7], rel=0.12)
    assert offsets.tolist() == pytest.approx([0, -1], abs=0.2)


def test_findings_do_not_compete_for_parts():
    def logits(changed, **options):
        torch.manual_seed(0)
        model = capsnets.create_model("vmg_plus", num_classes=3, init_scale=1.0, **options).eval()
        with torch.no_grad():
            model.head.matrices.mean[:, 0] *= changed
            return model(torch.rand(4, 1, 32, 32))

    first, second = (logits(changed, findings=True) for changed in (1, 3))
    assert not torch.allclose(first[:, 0], second[:, 0])
    torch.testing.assert_close(first[:, 1:], second[:, 1:])
    assert not torch.allclose(logits(1)[:, 1:], logits(3)[:, 1:])
    with pytest.raises(ValueError, match="iterations has no effect"):
        logits(1, findings=True, iterations=5)


def test_a_run_learns_each_finding_and_names_the_rare_one(run):
    metrics, table = read_json(run / "metrics.json"), read_predictions(run / "predictions.csv")
    assert min(metrics[f"test/auroc/{name}"] for name in NAMES) > 0.95
    assert {f"{kind}_{name}" for kind in ("p", "prediction", "label", "refer", "threshold") for name in NAMES} <= set(
        table
    )
    assert (table["prediction_top"] == (table["p_top"] >= table["threshold_top"])).all()
    assert 0.15 < metrics["operating_point/threshold/top"] < 0.25 < metrics["operating_point/threshold/left"]
    assert score(table)["test/macro_auroc"] == pytest.approx(metrics["test/macro_auroc"])
    assert "Too rare to score, and in no mean: rare." in (run / "report.html").read_text()
    assert metrics["export/predictor_difference"] < 1e-3


def test_each_finding_has_its_own_heat_map(run, root):
    table = pd.read_csv(root / "labels.csv")
    both = root / table["file"][(table["right"] == 1) & (table["top"] == 1)].iloc[0]
    predictor = capsnets.Predictor.load(run / "checkpoints/best.ckpt")
    for name in "right", "top":
        heatmap = predictor.explain(both, name, "integrated_gradients_blur").heatmaps[0]
        peak = np.array(divmod(int(heatmap.argmax()), 32)) * 40 / 32
        assert np.abs(peak - 4 - PLACES[name]).max() < 7


def test_noise_falls_to_the_prevalences_and_is_referred(run):
    predictor = capsnets.Predictor.load(run / "checkpoints/best.ckpt")
    prediction = predictor(torch.rand(2, 1, 32, 32))
    assert prediction.refer.all()
    flattened = prediction.uncertainty.probabilities[0]
    assert torch.equal(prediction.probabilities, prediction.paper.probabilities)
    torch.testing.assert_close(flattened, predictor.calibration.scales.prevalences, atol=0.01, rtol=0)


def test_predict_takes_an_operating_point_and_survives_a_broken_file(run, root, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"no image")
    files = f"input=[{next(root.glob('*.png'))},{tmp_path}/broken.png]"
    point = "uncertainty.positive=top", "uncertainty.specificity=0.8"
    assert "could not be read" in refusal(
        "task=predict", f"ckpt={run}/checkpoints/best.ckpt", files, *point, f"out={tmp_path}/out"
    )
    good, broken = read_csv(tmp_path / "out/predictions.csv")
    usual = read_json(run / "metrics.json")
    assert float(good["threshold_top"]) != pytest.approx(usual["operating_point/threshold/top"])
    assert float(good["threshold_left"]) == pytest.approx(usual["operating_point/threshold/left"])
    assert good["prediction_top"] in ("0", "1")
    assert (broken["refer"], broken["p_top"]) == ("true", "")


def test_another_site_may_label_fewer_findings(run, tmp_path):
    table = write_findings(tmp_path / "site", 60, seed=1)
    table[["file", "right", "left"]].rename(columns=str.upper).to_csv(tmp_path / "site/labels.csv", index=False)
    ckpt = f"ckpt={run}/checkpoints/best.ckpt"
    capsnets_cli("task=eval", ckpt, f"input={tmp_path}/site", "eval.robustness_images=0", f"out={tmp_path}/out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["test/scored_findings"], metrics["test/auroc/top"]) == (2, None)
    assert metrics["test/auroc/right"] > 0.95
    assert "has no labels for top, rare" in (tmp_path / "out/methods.txt").read_text()
    capsnets_cli("task=calibrate", ckpt, f"input={tmp_path}/site", f"out={tmp_path}/calibrated")
    before, after = (read_json(own / "metrics.json") for own in (run, tmp_path / "calibrated"))
    assert after["operating_point/threshold/top"] == before["operating_point/threshold/top"]


def test_a_study_chooses_each_findings_threshold_on_other_folds(root, tmp_path):
    settings = "study.folds=2", "trainer.max_steps=40", "uncertainty.sensitivity=0.9"
    capsnets_cli("task=study", "data=folder", f"data.root={root}", *CNN, *settings, f"out={tmp_path}")
    table = read_predictions(tmp_path / "predictions.csv")
    first, second = (rows for _, rows in table.groupby("fold"))
    cases = second["p_right"][second["label_right"] == "1"]
    assert 0.9 <= (cases >= first["threshold_right"].iloc[0]).mean() < 0.97
    assert set(pd.read_csv(tmp_path / "tables/classes.csv")["Finding"]) == {*NAMES, "rare"}
    assert len(capsnets.Predictor.load(tmp_path / "checkpoints/best.ckpt").predict(root)) == 200


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_every_model_takes_a_step_on_findings(name):
    model = capsnets.create_model(name, 1, 3, findings=True, image_size=32, **small_options(name))
    module = capsnets.ClassifierModule(model, train_size=4)
    marks = torch.tensor([[1, 1, 0], [0, 0, 0], [1, -1, 1], [0, 1, 0]])
    loss, logits = module.loss(Batch.of((torch.rand(4, 1, 32, 32), marks)), 0.5)
    loss.backward()
    assert logits.shape == (4, 3)
    assert all(own.grad.isfinite().all() for own in model.parameters() if own.grad is not None)
    assert model.sample_head.bias.grad.abs().min() > 0
