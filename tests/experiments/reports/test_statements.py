"""What a report says of the samples, the patients and the thresholds is true."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import capsnets
from capsnets.evaluation import score, score_subgroups
from experiments.reports.flow import flow_of
from experiments.reports.headings import conflict_warnings
from experiments.reports.markup import to_text
from experiments.reports.methods import external_methods, study_methods
from experiments.reports.networks import describe_network
from experiments.reports.page import with_interval
from tests.helpers import capsnets_cli


def write_scans(root, count, views=1):
    rng, rows = np.random.default_rng(count), []
    root.mkdir()
    for number in range(count):
        facts = {"patient": f"P{number:03}", "label": ["normal", "bleed"][number % 2]}
        facts["age"] = round(rng.normal(50 + 15 * (number % 2), 8))
        for _ in range(views):
            path = root / f"{rng.bytes(6).hex()}.png"
            Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(path)
            rows.append({"file": str(path)} | facts)
    return pd.DataFrame(rows)


def study_of(data, **settings):
    study = capsnets.cross_validate("covariates", data, covariates="age", folds=2, max_steps=1, **settings)
    return study, to_text(study_methods(study, flow_of(study), "a CPU"))


def test_files_that_a_named_table_omits_are_no_samples_and_patients_who_share_a_picture_stay_two(tmp_path):
    table = write_scans(tmp_path / "scans", 60, views=2).head(100)
    shutil.copy(table["file"][0], table["file"][4])
    study, methods = study_of(table, sample="patient", groups="patient")
    assert (flow_of(study).found, flow_of(study).excluded) == (50, {})
    assert "scans has 50 samples" in methods
    assert "not used" not in repr(study)
    assert "the 50 patients count as 49 independent groups" in methods
    assert "49 patients" not in methods


def test_a_samples_own_files_are_no_copies_and_copies_with_two_labels_are_reported(tmp_path):
    table = write_scans(tmp_path / "scans", 50, views=2)
    for source, copy in (10, 11), (0, 2):  # The first are of one patient, and the others have different labels.
        shutil.copy(table["file"][source], table["file"][copy])
    study, methods = study_of(table, sample="patient", groups="patient")
    assert "(2 samples have one)" in methods
    assert conflict_warnings(study.plan.manifest)[0].startswith("In 1 case, copies of one picture have different")


@pytest.mark.parametrize(
    ("sample", "said"),
    [("none", "Of 100 images found in scans, we excluded 2 (unlisted)"), ("patient", "we left out 2 files (unlisted)")],
)
def test_files_are_counted_as_samples_only_where_each_is_one(tmp_path, sample, said):
    write_scans(tmp_path / "scans", 50, views=2).head(98).to_csv(tmp_path / "scans/labels.csv", index=False)
    study, methods = study_of(tmp_path / "scans", sample=sample)
    assert said in methods
    assert flow_of(study).found == (100 if sample == "none" else 49)


def test_masks_are_no_samples_and_the_methods_give_the_grey_scale(tmp_path):
    def write_volumes(root, seed):
        rng, mask = np.random.default_rng(seed), np.pad(np.ones((8, 8, 3), np.uint8), [(6, 6), (6, 6), (0, 0)])
        root.mkdir()
        names = [f"{rng.bytes(5).hex()}x" for _ in range(44)]
        for name in names:
            for suffix, voxels in ("", rng.integers(900, size=mask.shape, dtype=np.int16)), ("_seg", mask):
                nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, 5, 1])), root / f"{name}{suffix}.nii.gz")
        columns = {"file": [f"{name}.nii.gz" for name in names], "label": ["a", "b"] * 22}
        pd.DataFrame(columns | {"age": rng.integers(30, 80, 44)}).to_csv(root / "labels.csv", index=False)
        return root

    study, methods = study_of(write_volumes(tmp_path / "here", 0))
    assert [file.reason for file in study.plan.manifest.remarks.left_out] == ["mask"] * 44
    assert "here has 44 samples" in methods
    external = to_text(external_methods(capsnets.evaluate(study.predictor, write_volumes(tmp_path / "there", 1))))
    assert "mask" not in methods + external
    assert "percentile" in (scale := study.plan.manifest.reader.description)
    assert scale in methods
    assert scale in external


@pytest.mark.parametrize("is_rare", [False, True])
def test_a_threshold_stands_beside_the_probability_of_its_own_class(is_rare, tmp_path):
    table = write_scans(tmp_path / "scans", 160 if is_rare else 60)
    point = {} if is_rare else {"positive": "bleed", "sensitivity": 0.7}
    if is_rare:
        table = table.drop(table.query("label == 'bleed'").index[20:])
    capsnets.fit("covariates", table, covariates="age", max_steps=1, calibration=point).save(tmp_path / "model.ckpt")
    table.sort_values("age").iloc[[0, -1]].to_csv(tmp_path / "new.csv", index=False)
    capsnets_cli("task=predict", f"ckpt={tmp_path}/model.ckpt", f"input={tmp_path}/new.csv", f"out={tmp_path}/out")
    rows, page = pd.read_csv(tmp_path / "out/predictions.csv"), (tmp_path / "out/report.html").read_text()
    assert list(rows["prediction"]) == ["normal", "bleed"]
    for row in rows.to_dict("records"):
        assert f"Probability of bleed {row['p_bleed']:.1%}, threshold in use {row['threshold']:.1%}" in page
    assert page.count("threshold in use") == 2


@pytest.mark.parametrize("other", ["A_low", "A_high"])
def test_a_name_that_looks_like_the_end_of_an_interval_keeps_its_scores(other):
    rng = np.random.default_rng(0)
    marks = rng.integers(2, size=(3, 60))
    columns = {"site": np.where(marks[0] == 0, "x", "y")}

    def table(names):
        p = np.random.default_rng(1).random((3, 60)) * 0.7 + marks * [[0.3], [0.1], [0.2]]
        each = [{f"p_{name}": p[k], f"label_{name}": marks[k]} for k, name in enumerate(names)]
        return pd.DataFrame(columns | each[0] | each[1] | each[2])

    plain, colliding = score(table(["A", "B", "C"])), score(table(["A", other, "C"]))
    assert len(plain) == len(colliding)
    assert colliding["test/auroc/C_low"] == plain["test/auroc/C_low"]
    assert colliding["test/auroc/A/ci_low"] == plain["test/auroc/A_low"]
    for kind in "auroc", "sensitivity", "calibration_slope":
        for name, plain_name in ("A", "A"), (other, "B"):
            assert with_interval(colliding, f"test/{kind}/{name}") == with_interval(plain, f"test/{kind}/{plain_name}")
    without_a = score_subgroups(table(["A", other, "C"]), "site").iloc[0]
    assert np.isnan(without_a["auroc/A"])
    assert without_a[f"auroc/{other}"] == score_subgroups(table(["A", "B", "C"]), "site")["auroc/B"][0]


def test_a_review_takes_the_least_certain_first_and_shares_ties():
    p = np.array([0.55, 0.6, *[0.7] * 6, *[0.9] * 12])
    is_right = np.array([0, 0, 0, 0, 0, 1, 1, 1, 0, *[1] * 11], bool)
    metrics = score(pd.DataFrame({"p_a": p, "p_b": 1 - p, "label": np.where(is_right, "a", "b")}))
    found = [metrics[f"test/accuracy_after_review_{percent}"] for percent in (10, 25, 50)]
    assert found == pytest.approx([14 / 18, 12.5 / 15, 11 / 12])


def test_the_printed_result_and_the_terminal_say_what_a_review_buys(tmp_path, capsys):
    table = write_scans(tmp_path / "scans", 60)
    table.to_csv(tmp_path / "scans/labels.csv", index=False)
    study, _ = study_of(table)
    values = [study.metrics[f"test/accuracy_after_review_{percent}"] for percent in (10, 25, 50)]
    assert "{:.3f}, {:.3f}, {:.3f}".format(*values) in repr(study)
    data = "data=folder", f"data.root={tmp_path}/scans", "data.covariates=[age]"
    capsnets_cli(*data, "model=covariates", "trainer.max_steps=1", f"out={tmp_path}/run")
    assert "If a person reviews the least certain tenth, quarter or half" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("name", "said"), [("vmg", "1 convolutional layer "), ("vmg_plus", "6 conv"), ("cnn", "4 conv")]
)
def test_the_methods_count_the_convolutions_as_the_manual_does(name, said):
    assert f"a network of {said}" in describe_network(capsnets.create_model(name, image_size=32), 0)


def test_the_methods_say_where_the_network_departs_from_the_paper():
    ours, papers = (
        describe_network(capsnets.create_model("vmg", image_size=32, **options), 0)
        for options in ({}, {"balanced": False, "noise": 0})
    )
    for departure in "tempered", "pixel noise with a standard deviation of up to 0.04":
        assert (departure in ours, departure in papers) == (True, False)
