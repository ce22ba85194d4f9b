"""One answer for each patient, and the report that is written for a paper."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit

import capsnets
from capsnets.evaluation import decision_curve, read_predictions, score
from capsnets.predictions import Predictions
from capsnets.targets.classes import Classes
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut, Novelty
from capsnets.uncertainty.group_pooling import for_groups
from capsnets.uncertainty.questions import questions_of
from experiments.reports.leading import disease_of
from tests.helpers import capsnets_cli, patch_picture, read_csv, read_json

CNN = "model=cnn", "model.widths=[8,8,8,16]", "data.batch_size=16"


def write_clinic(root, count=60, seed=0, has_one_label=True):
    """Three images a patient. A fifth of them look like the other class."""
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(parents=True, exist_ok=True)
    for patient in range(count):
        facts = {
            "patient": f"site{seed}-{patient}",
            "sex": "fm"[patient // 2 % 2],
            "age": 30 + patient if patient % 10 else "",
        }
        for view in range(3):
            label = (patient + view * (not has_one_label)) % 2
            Image.fromarray(patch_picture(rng, label ^ (rng.random() < 0.2))).save(
                root / (name := f"{rng.bytes(6).hex()}.png")
            )
            rows.append({"file": name, "label": ["normal", "pneumonia"][label], **facts})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = write_clinic(tmp_path_factory.mktemp("clinic") / "data")
    point = "uncertainty.positive=pneumonia", "uncertainty.sensitivity=0.8"
    settings = "study.models=[cnn,vmg_plus]", "study.folds=2", "trainer.max_steps=25", "eval.by=[sex]", *point
    capsnets_cli(
        "task=study", "data=folder", f"data.root={root}", *settings, "uncertainty.samples=2", f"out={root.parent}/study"
    )
    return root.parent / "study"


def held_out(patients, views, shared, seed):
    """Calibrated answers for single images, whose noise a patient's images share by this fraction."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.rand(patients, 1, generator=generator) < 0.3
    own, common = (torch.randn(patients, count, generator=generator) for count in (views, 1))
    evidence = labels + shared**0.5 * common + (1 - shared) ** 0.5 * own
    p = (evidence - 0.5 + np.log(0.3 / 0.7)).sigmoid().flatten()
    groups = torch.arange(patients).repeat_interleave(views)
    return HeldOut(
        torch.stack([1 - p, p], 1), labels.long().repeat_interleave(views), groups, torch.zeros(len(p), dtype=bool)
    )


@pytest.mark.parametrize(("shared", "power"), [(0.0, 1.0), (1.0, 0.0)])
def test_patients_answers_are_calibrated_however_alike_their_images_are(shared, power):
    known, new = held_out(1500, 4, shared, 0), held_out(4000, 4, shared, 1)
    parts = {"known": known, "operating": known, "out_of_fold": known, "conformal": ConformalScores.of(known)}
    calibration = Calibration(**parts, novelty=Novelty()).with_options(positive="ill", sensitivity=0.9)
    pooling, question = for_groups(questions_of(calibration, Classes(["well", "ill"]))[0])
    assert pooling.power == pytest.approx(power, abs=0.11)
    patients = pooling.of_held_out(new)
    classes, members, _ = question.thresholds.judge(patients.probabilities, calibration.options, patients.probabilities)
    assert float(classes[patients.labels == 1].float().mean()) == pytest.approx(0.9, abs=0.03)
    assert float(members.gather(1, patients.labels[:, None]).float().mean()) == pytest.approx(0.9, abs=0.025)
    table = pd.DataFrame(patients.probabilities.numpy(), columns=["p_0", "p_1"]).assign(label=patients.labels.numpy())
    assert score(table, with_intervals=False)["test/calibration_slope/1"] == pytest.approx(1, abs=0.15)


def test_a_study_scores_and_compares_patients(study):
    metrics, groups = read_json(study / "metrics.json"), read_predictions(study / "group_predictions.csv")
    assert groups.groupby("model")["group"].nunique().tolist() == [60, 60]
    assert len(groups) == 120
    own = score(groups[groups["model"] == "cnn"])
    assert all(metrics[f"group/{key}"] == pytest.approx(own[f"test/{key}"]) for key in ("accuracy", "macro_auroc_low"))
    assert metrics["group/macro_auroc"] > metrics["test/macro_auroc"]
    assert "difference/cnn/vmg_plus/group/macro_auroc_p" in metrics
    assert ((groups["p_pneumonia"] >= groups["threshold"]) == (groups["prediction"] == "pneumonia")).all()
    assert set(groups["threshold"]) != set(read_predictions(study / "predictions.csv")["threshold"])


def test_predict_keeps_the_table_and_answers_for_patients(study, tmp_path):
    site = write_clinic(tmp_path / "new", 8, seed=1)
    table = pd.read_csv(site / "labels.csv", dtype=str).drop(columns="label").assign(confidence="high")
    table.to_csv(site / "labels.csv", index=False)
    capsnets_cli("task=predict", f"ckpt={study}/checkpoints/best.ckpt", f"input={site}", f"out={tmp_path}/out")
    rows, groups = (
        pd.DataFrame(read_csv(tmp_path / f"out/{name}.csv")) for name in ("predictions", "group_predictions")
    )
    joined = rows.assign(file=rows["path"].str[-16:]).merge(table, on="file")
    assert (joined["group"] == joined["patient_y"]).all()
    assert (joined["sex_x"] == joined["sex_y"]).all()
    assert set(rows["table_confidence"]) == {"high"}
    assert sorted(groups["group"]) == sorted(set(table["patient"]))
    assert set(groups["samples"]) == {"3"}
    from_python = capsnets.Predictor.load(study / "checkpoints/best.ckpt").predict(site, per="group")
    np.testing.assert_allclose(from_python["p_pneumonia"], groups["p_pneumonia"].astype(float), atol=1e-6)


def test_patients_with_several_labels_get_no_answer(tmp_path):
    root = write_clinic(tmp_path / "data", 40, has_one_label=False)
    capsnets_cli("data=folder", f"data.root={root}", *CNN, "trainer.max_steps=2", f"out={tmp_path}/run")
    capsnets_cli("task=predict", f"ckpt={tmp_path}/run/checkpoints/best.ckpt", f"input={root}", f"out={tmp_path}/new")
    assert not list(tmp_path.glob("*/group_predictions.csv"))
    assert not any(key.startswith("group/") for key in read_json(tmp_path / "run/metrics.json"))


def test_the_report_opens_plainly_and_leads_with_the_disease(study):
    page, metrics = (study / "report.html").read_text(), read_json(study / "metrics.json")
    opening = page[: page.index("<nav>")]
    assert "180 images of 60 patients" in opening
    assert f"It found {metrics['test/sensitivity/pneumonia']:.1%}" in opening
    assert [row["Class"] for row in read_csv(study / "tables/classes.csv")][:2] == ["pneumonia", "normal"]
    assert "NLL (negative log-likelihood)" in page
    assert "ECE (expected calibration error)" in (study / "tables.tex").read_text()
    assert all(word in (study / "checklist.md").read_text() for word in ("Reference standard", "TRIPOD+AI", "CLAIM"))


@pytest.mark.parametrize(
    ("healthy", "disease"),
    [
        ("normal", "pneumonia"),
        ("NORMAL", "abnormal"),
        ("no_tumor", "tumor"),
        ("D absent", "D present"),
        ("0", "1"),
        ("benign", "adenoma"),
        ("notumor", "nodule"),
    ],
)
def test_the_disease_is_told_by_its_name_even_where_it_is_commoner(healthy, disease):
    table = pd.DataFrame(
        {f"p_{name}": 0.5 for name in sorted([healthy, disease])} | {"label": [healthy, disease, disease]}
    )
    assert disease_of(Predictions.of(table)) == disease


def test_the_patients_table_counts_patients_and_missing_values(study):
    by_class = {row[""]: row for row in read_csv(study / "tables/patients.csv")}
    assert (by_class["Patients"]["normal"], by_class["Images"]["normal"]) == ("30", "90")
    assert (by_class["age: missing"]["normal"], by_class["age: missing"]["pneumonia"]) == ("6 (20%)", "0 (0%)")
    assert by_class["age, median (quartiles)"]["pneumonia"] == "60 (45.5 to 74.5)"
    assert by_class["sex: f"]["All of them"] == "30 (50%)"
    assert list(read_csv(study / "tables/patients_by_split.csv")[0].values()) == ["Patients", "30", "30"]


def test_subgroups_have_sensitivity_and_specificity(study):
    table = read_predictions(study / "predictions.csv").query("model == 'cnn' and sex == 'f' and label == 'pneumonia'")
    sensitivity = (table["prediction"] == "pneumonia").mean()
    assert read_json(study / "metrics.json")["by/sex/f/sensitivity/pneumonia"] == pytest.approx(sensitivity)
    assert read_csv(study / "tables/subgroup_rates.csv")[0]["Sensitivity"].startswith(f"{sensitivity:.1%}")


def test_an_external_validation_has_the_files_for_a_paper(study, tmp_path):
    site = write_clinic(tmp_path / "site", 20, seed=2)
    shutil.copy(next((study.parent / "data").glob("*.png")), site / read_csv(site / "labels.csv")[0]["file"])
    settings = f"ckpt={study}/checkpoints/best.ckpt", f"input={site}", "eval.robustness_images=0"
    capsnets_cli("task=eval", *settings, f"out={tmp_path}/out")
    methods = (tmp_path / "out/methods.txt").read_text()
    assert "on 57 images of site" in methods
    assert "We left out 3 images that the model had met" in methods
    assert "Sensitivity for pneumonia" in (tmp_path / "out/tables.tex").read_text()
    assert {"roc.pdf", "decision_curve.svg", "calibration_curve.pdf"} <= {
        own.name for own in (tmp_path / "out/figures").iterdir()
    }
    assert read_json(tmp_path / "out/metrics.json")["group/answers"] == 19


def test_the_calibration_line_finds_a_known_fault_and_counts_patients():
    rng = np.random.default_rng(0)
    true = rng.normal(-1, 1.5, 3000)
    labels = (rng.random(3000) < expit(true)).astype(int)

    def scored(logits, copies=1):
        table = pd.DataFrame({"p_0": expit(-logits), "p_1": expit(logits), "label": labels, "group": range(3000)})
        return score(pd.concat([table] * copies))

    extreme, low, repeated = scored(2 * true), scored(true - 0.7), scored(2 * true, 3)
    assert extreme["test/calibration_slope/1_low"] < 0.5 < extreme["test/calibration_slope/1_high"] < 0.6
    assert 0.5 < low["test/calibration_intercept/1_low"] < 0.7 < low["test/calibration_intercept/1_high"]
    assert repeated["test/calibration_slope/1_low"] == pytest.approx(extreme["test/calibration_slope/1_low"], abs=1e-4)


def test_net_benefit():
    p = np.array([0.9, 0.3, 0.25, 0.1, 0.15])
    curve = decision_curve(
        pd.DataFrame({"p_well": 1 - p, "p_ill": p, "label": ["ill", "ill", "well", "well", "ill"]}), "ill"
    )
    at_a_fifth = curve.set_index("threshold").loc[0.2]
    assert at_a_fifth.tolist() == pytest.approx([2 / 5 - 1 / 5 / 4, 3 / 5 - 2 / 5 / 4])
