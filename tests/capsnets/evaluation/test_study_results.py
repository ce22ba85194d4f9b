"""What a study gives: its final ensemble, its operating points, and methods that say what ran."""

import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml

import capsnets
import experiments
from capsnets.evaluation import read_predictions
from capsnets.evaluation.out_of_fold import cross_calibrate
from capsnets.uncertainty.ensemble import combine
from datamodules import DataOptions, ImageDataModule, read_image
from datamodules.tables import row_table
from tests.experiments.tasks.test_study import write_scans
from tests.experiments.tasks.test_tasks import page_text
from tests.helpers import TINY_BACKBONE, capsnets_cli, patch_picture, read_csv, write_classes

POINT = {"positive": "malignant", "sensitivity": 0.8}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    write_scans(root := tmp_path_factory.mktemp("results") / "scans")
    return root


@pytest.fixture(scope="module")
def study(scans):
    model = capsnets.create_model("cnn", num_classes=2, widths=[8, 8, 8, 8])
    data = ImageDataModule(DataOptions(val_fraction=0.3, batch_size=8), data=scans)
    return capsnets.cross_validate(model, data, folds=3, max_steps=30, samples=2, calibration=POINT)


@pytest.fixture(scope="module")
def folder(study, scans):
    return experiments.report(study, scans.parent / "study").parent


@pytest.fixture(scope="module")
def inbox(scans):
    return write_classes(scans.parent / "inbox", {"benign": 12, "malignant": 12}, seed=4)


def test_a_folds_threshold_comes_from_the_other_folds_and_is_shown(study, folder):
    table = study.predictions
    for place, (fold, own) in enumerate(table.groupby("fold")):
        known = study.results["cnn", place].predictor.calibration.operating
        assert known.labels.tolist() == (table["label"][table["fold"] != fold] == "malignant").tolist()
        (threshold,) = set(own["threshold"])
        assert threshold in set((others := known.probabilities[known.labels == 1, 1]).tolist())
        assert (others >= threshold).float().mean() >= 0.8
        assert ((own["prediction"] == "malignant") == (own["p_malignant"] >= threshold)).all()
    assert list(read_csv(folder / "tables/folds.csv")[0])[-3:] == ["Threshold", "Sensitivity", "Specificity"]
    assert (folder / "tables.md").read_text().count("from a threshold of its fold") >= 5
    assert "threshold" in (folder / "figures/roc.svg").read_text()
    assert len(study.predictor.calibration.operating.groups.unique()) == 48


def test_a_folds_own_labels_change_the_other_folds_answers_and_not_its_own(study):
    predictors, folds = zip(*(copy.deepcopy(fit[:2]) for fit in study.results.values()), strict=True)
    swapped = folds[0].table["label"].map({"benign": "malignant", "malignant": "benign"})
    changed = replace(folds[0], table=folds[0].table.assign(label=swapped))
    before, after = (
        [fold.table.drop(columns="label") for fold in cross_calibrate(predictors, tested, study.options)]
        for tested in (folds, [changed, *folds[1:]])
    )
    pd.testing.assert_frame_equal(before[0], after[0])
    assert before[0]["p_benign"].tolist() == study.predictions.query("fold == '1'")["p_benign"].tolist()
    assert (before[1]["p_benign"] - after[1]["p_benign"]).abs().mean() > 0.1


def test_a_patient_of_two_sites_does_not_calibrate_their_own_answers(study):
    predictors, folds = zip(*(copy.deepcopy(fit[:2]) for fit in study.results.values()), strict=True)
    groups = folds[1].table["group"]
    moved = folds[1].table.assign(group=groups.replace(groups.iloc[0], folds[0].table["group"].iloc[0]))
    cross_calibrate(predictors, [folds[0], replace(folds[1], table=moved), folds[2]], study.options)
    assert len(predictors[0].calibration.known.labels) == 96 - len(folds[0]) - 2


def test_no_patient_is_kept_from_training_only_to_calibrate(study):
    assert study.folds["calibration/images"].tolist() == [0] * 3
    assert study.folds[["train/images", "val/images", "test/images"]].sum(axis=1).tolist() == [96] * 3
    assert study.metrics["test/referred"] < 0.3


def test_the_final_ensemble_averages_its_folds_and_works_in_every_task(study, folder, inbox, tmp_path):
    best = f"ckpt={folder}/checkpoints/best.ckpt"
    capsnets_cli("task=predict", best, f"input={inbox}", f"out={tmp_path}/predict")
    table = read_predictions(tmp_path / "predict/predictions.csv")
    assert table["p_benign"].tolist() == pytest.approx(study.predictor.predict(inbox)["p_benign"].tolist(), abs=1e-6)
    assert len(study.predictor.models) == 3
    assert table["refer"].mean() < 0.5
    assert (table["prediction"][table["path"].str.contains("malignant")] == "malignant").mean() >= 0.8
    capsnets_cli("task=calibrate", best, f"input={inbox}", "uncertainty.coverage=0.7", f"out={tmp_path}/site")
    assert len(capsnets.Predictor.load(tmp_path / "site/checkpoints/best.ckpt").calibration.known.labels) == 24

    file = inbox / "benign/patient-0.png"
    capsnets_cli("task=explain", best, f"input={file}", f"out={tmp_path}/explain")
    expected = study.predictor.explain(file).heatmaps[0]
    assert np.load(tmp_path / "explain/explanations.npz")["heatmaps"][0] == pytest.approx(expected.numpy(), abs=1e-5)

    capsnets_cli("task=export", best, f"out={tmp_path}/onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/predictor.onnx")
    (probabilities,) = session.run(["probabilities"], {"images": (read_image(file)[None] / 255).numpy()})
    assert probabilities[0, 0] == pytest.approx(table["p_benign"][0], abs=1e-4)


def test_folds_given_as_a_list_are_calibrated(study, inbox, tmp_path):
    for place in range(3):
        study.results["cnn", place].predictor.save(tmp_path / f"{place}.ckpt")
    folds = f"ckpt=[{','.join(map(str, sorted(tmp_path.glob('*.ckpt'))))}]"
    capsnets_cli("task=calibrate", folds, "uncertainty.coverage=0.6", f"out={tmp_path}/run")
    table = capsnets.Predictor.load(tmp_path / "run/checkpoints/best.ckpt").predict(inbox)
    assert table["refer"].mean() < 0.5


def test_an_ensemble_stores_and_runs_a_frozen_backbone_once(tmp_path):
    first, second = (
        capsnets.create_model("pretrained", image_size=32, frozen="all", **TINY_BACKBONE) for _ in range(2)
    )
    second.stem.load_state_dict(first.stem.state_dict())
    images = torch.rand(2, 1, 32, 32)
    expected = capsnets.Predictor([first, second], samples=2)(images).probabilities
    combine([capsnets.Predictor(model) for model in (first, second)]).save(tmp_path / "both.ckpt")
    stored = torch.load(tmp_path / "both.ckpt")
    ours, theirs = stored["state_dict"], stored["other_members"][0]["state_dict"]
    assert {ours[key].data_ptr() == theirs[key].data_ptr() for key in ours if ".stem." in key} == {True}
    again = capsnets.Predictor.load(tmp_path / "both.ckpt", samples=2)
    calls = []
    again.models[1].stem.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(again(images).probabilities, expected)
    assert len(calls) == 1


def test_an_ensemble_on_one_backbone_is_exported(tmp_path):
    models = [capsnets.create_model("pretrained", 1, 2, image_size=32, **TINY_BACKBONE) for _ in range(2)]
    models[1].stem = models[0].stem
    predictor = capsnets.Predictor(models, samples=2)
    predictor.calibrate(*([(torch.rand(24, 1, 32, 32), torch.arange(24) % 2)] for _ in range(3)))
    predictor.save(tmp_path / "both.ckpt")
    capsnets_cli("task=export", f"ckpt={tmp_path}/both.ckpt", f"out={tmp_path}/onnx")
    images = torch.rand(3, 1, 32, 32)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/predictor.onnx")
    (probabilities,) = session.run(["probabilities"], {"images": images.numpy()})
    assert probabilities == pytest.approx(predictor(images).probabilities.numpy(), abs=1e-4)


def methods_of(tmp_path, model, counts, **settings):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], counts)
    images = [patch_picture(rng, label) for label in labels]
    study = capsnets.cross_validate(model, (images, labels), folds=2, max_steps=1, **settings)
    experiments.report(study, tmp_path)
    return study, (tmp_path / "methods.txt").read_text()


def test_the_methods_claim_nothing_that_did_not_happen(tmp_path):
    model = capsnets.create_model("cnn", num_classes=2, widths=[2, 2, 2, 2], dropout=0)
    recipe = capsnets.Recipe(imbalance=5, augment={"rotate": 7})
    study, text = methods_of(tmp_path, model, [30, 20], recipe=recipe, final="refit")
    assert not [claim for claim in ("draws", "weighted", "mirror", "independent", "capsule") if claim in text]
    trained = len(study.predictor.training_data.leads_in("train"))
    said = f"trained anew on {trained} of the 50 images", "rotations of up to 7 degrees", "cross-entropy (weight 1)"
    said += "32 pixels a side", "No patient identifier was found", "calibrated on the predictions of the other folds"
    assert not [fact for fact in said if fact not in text]


def test_the_methods_describe_the_network_that_ran(tmp_path):
    model = capsnets.create_model(
        "vmg_pretrained", 1, 2, image_size=32, stage=2, frozen=1, mirror=True, **TINY_BACKBONE
    )
    _, text = methods_of(tmp_path, model, [70, 10], samples=3)
    said = (
        "untrained test_resnet",
        "first 3 stages",
        "the first 1 frozen",
        "mirror image",
        "3 draws of its weight posterior",
    )
    said += "3 iterations of variational mixture of Gaussians routing", "KL divergence", "Rare classes were weighted"
    assert not [fact for fact in (*said, "averages the 2 networks") if fact not in text]


def test_what_qualifies_the_operating_point_is_in_the_report_and_the_methods(tmp_path):
    _, text = methods_of(tmp_path, "cnn", [30, 10], samples=1, calibration={"positive": "1", "sensitivity": 0.95})
    assert all("can promise 91% and not 95%" in own for own in (text, page_text(tmp_path)))


def test_a_search_from_python_stays_within_each_fold(tmp_path):
    search = {"trials": 2, "space": {"model.dropout": ["choice", 0.2, 0.4], "data.augment.shift": ["int", 1, 2]}}
    study, text = methods_of(tmp_path, "cnn", [20, 20], samples=1, search=search)
    for fit in study.results.values():
        tuned = fit.predictor.origin["tuned"]
        assert fit.predictor.models[0].spec["dropout"] == tuned["model.dropout"]
        assert fit.predictor.origin["recipe"]["augment"]["shift"] == tuned["data.augment.shift"]
    assert "model.dropout and data.augment.shift were tuned" in text


def test_calibration_counts_patients(scans):
    predictor = capsnets.fit("cnn", scans, max_steps=1, samples=1)
    manifest = row_table(predictor.training_data)
    patients = manifest["group"][manifest["split"] == "calibration"]
    assert len(predictor.calibration.conformal.groups.unique()) == patients.nunique() < len(patients)


def test_a_folder_gets_the_recommended_model_unmirrored_and_a_named_set_the_papers(capsys):
    for data, model in ("folder", "vmg_pretrained"), ("covid", "vmg"):
        capsnets_cli(f"data={data}", "--cfg", "job")
        tree = yaml.safe_load(capsys.readouterr().out)
        assert tree["model"]["name"] == model
        assert not any([tree["data"]["augment"]["flip"], tree["model"].get("mirror")])
