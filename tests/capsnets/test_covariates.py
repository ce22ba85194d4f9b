"""A covariate is read as it was in training, or else the run stops before it answers."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import capsnets
from datamodules import DataOptions, ImageDataModule
from datamodules.discover.covariate_cells import category_of, number_in, without_separators
from tests.capsnets.formats.test_stored_format5 import STORED, write_findings
from tests.helpers import refusal


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("covariates"), np.random.default_rng(0)
    is_ill = np.arange(80) % 2
    files = [str(root / f"{rng.bytes(6).hex()}.png") for _ in is_ill]
    for file in files:
        Image.fromarray(rng.integers(256, size=(16, 16), dtype=np.uint8)).save(file)
    columns = {"file": files, "label": np.where(is_ill, "ill", "well"), "age": rng.normal(50 + 10 * is_ill, 9).round()}
    columns["sex"] = np.where(rng.random(80) < 0.3 + 0.4 * is_ill, "Male", "Female")
    columns["marker"] = rng.lognormal(7 + is_ill / 2, 1).astype(int)
    return pd.DataFrame(columns | {"smoker": (rng.random(80) < 0.2 + 0.3 * is_ill).astype(int)})


def fit(table, covariates=("age", "sex", "marker", "smoker")):
    return capsnets.fit("covariates", table, label="label", covariates=list(covariates), max_steps=1)


@pytest.fixture(scope="module")
def predictor(table):
    return fit(table)


def with_value(table, title, value):
    return table.assign(**{title: [value, *table[title][1:]]})


SAME = {
    "initials": lambda table: table.assign(sex=table["sex"].str[0]),
    "mixed spellings": lambda table: with_value(table, "sex", table["sex"][0][0].lower()),
    "commas": lambda table: table.assign(marker=table["marker"].map("{:,}".format)),
    "spaces": lambda table: table.assign(marker=[f"{value:,}".replace(",", "\u202f") for value in table["marker"]]),
    "German": lambda table: table.assign(marker=[f"{value:,}".replace(",", ".") + ",0" for value in table["marker"]]),
    "a longer title": lambda table: table.rename(columns={"age": "Patient Age (years)"}),
    "a decoy": lambda table: table.rename(columns={"age": "patient_age"}).assign(age_at_menarche=13),
}
REFUSED = {
    "nearest column is 'age_at_menarche'": lambda table: table.rename(columns={"age": "age_at_menarche"}),
    r"nearest column is 'age \(months\)'": lambda table: table.rename(columns={"age": "age (months)"}),
    "its median is 6": lambda table: table.assign(age=table["age"] * 12),
    "its median is 0.5": lambda table: table.assign(age=table["age"] / 100),
    "values here are others: [12]": lambda table: table.assign(sex=(table["sex"] == "Male") + 1),
    "values here are others: w": lambda table: table.assign(sex=table["sex"].map({"Male": "m", "Female": "w"})),
    "'smoker' as 0, 1": lambda table: table.assign(smoker=table["smoker"] + 1),
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_what_is_unambiguous_gives_the_same_answers(table, predictor, change):
    np.testing.assert_allclose(predictor.predict(change(table))["p_ill"], predictor.predict(table)["p_ill"], atol=1e-6)


def test_a_fit_reads_other_spellings_as_the_clean_table(table, predictor):
    other = fit(SAME["a longer title"](SAME["commas"](SAME["mixed spellings"](table))))
    np.testing.assert_allclose(other.predict(table)["p_ill"], predictor.predict(table)["p_ill"], atol=1e-5)


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_answers_stops_a_prediction(table, predictor, message):
    with pytest.raises(ValueError, match=message):
        predictor.predict(REFUSED[message](table))


def test_a_far_value_stops_and_its_cure_changes_no_answer(table, predictor):
    with pytest.raises(ValueError, match=r"Here it is 650\. .* write 1\d\d") as stop:
        predictor.predict(with_value(table, "age", 650).head(1))
    capped = float(str(stop.value).split("write ")[1].split()[0])
    answers = [predictor.predict(with_value(table, "age", age).head(1))["p_ill"][0] for age in (capped, capped + 9)]
    assert answers[0] == answers[1]


def test_rare_values_and_other_populations_are_answered(table, predictor, caplog):
    rare = with_value(with_value(with_value(table, "sex", "other"), "marker", 40_000), "age", 18)
    assert len(predictor.predict(rare.assign(age=rare["age"] + 15))) == 80
    assert "1 of the 80 values here are others: other. They count as missing." in caplog.text


def test_every_task_stops_before_it_writes_an_answer(table, predictor, tmp_path):
    changed = table.assign(age=table["age"] * 12)
    data = ImageDataModule(DataOptions(covariates=predictor.covariates), data=changed)
    data = data.with_options(image_size=predictor.input.size)
    for call in (
        lambda: predictor.explain(changed),
        lambda: predictor.predict(data),
        lambda: capsnets.evaluate(predictor, changed),
        lambda: capsnets.evaluate(predictor, data),
        lambda: predictor.calibrate(None, data.val_dataloader(), data.test_dataloader()),
    ):
        with pytest.raises(ValueError, match="its median is"):
            call()
    predictor.save(tmp_path / "model.ckpt")
    changed.to_csv(path := tmp_path / "new.csv", index=False)
    for task in "predict", "eval", "explain", "calibrate":
        command = f"task={task}", f"ckpt={tmp_path}/model.ckpt", f"input={path}", f"out={tmp_path}/{task}"
        assert "its median is" in refusal(*command)
        assert not [*(tmp_path / task).rglob("*.csv"), *(tmp_path / task).rglob("*.ckpt")]


def test_rows_that_differ_for_one_image_stop_and_rows_that_agree_do_not(table, predictor):
    differing = pd.concat([table, with_value(table, "age", 85).head(1)])
    for call in fit, lambda rows: capsnets.evaluate(predictor, rows):
        with pytest.raises(ValueError, match=r"several values for one image: .*85"):
            call(differing)
    agreeing = pd.concat([table, SAME["initials"](table).head(1)])
    np.testing.assert_allclose(fit(agreeing).predict(table)["p_ill"], predictor.predict(table)["p_ill"], atol=1e-5)
    assert len(predictor.predict(differing)) == 81  # A model of single images answers each row.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.rename(columns={"age": "age_at_menarche"}), "name it by that whole title"),
        (lambda table: with_value(table, "age", 999), "mostly between .* and also 999"),
        (lambda table: with_value(table, "age", "90+"), r"holds numbers, and also '90\+'"),
        (lambda table: table.assign(age=table["age"].where(table["label"] == "ill")), "40 of 40 cases of 'ill'"),
        (lambda table: table.assign(age=table["age"].where((table.index % 2 == 0) | (table.index > 32))), "label away"),
        (lambda table: table.assign(sex=table["sex"].where(table["label"] == "well", "unknown")), "label away"),
    ],
)
def test_a_misleading_covariate_stops_a_fit_and_a_study_and_shows_in_an_inspection(table, change, message):
    settings = {"label": "label", "covariates": ["age", "sex"]}
    for run in capsnets.fit, capsnets.cross_validate:
        with pytest.raises(ValueError, match=message):
            run("cnn", change(table), **settings)
    assert capsnets.inspect(change(table), **settings).refusal


def test_values_that_are_missing_at_random_stop_nothing(table):
    for seed in range(5):
        is_known = np.random.default_rng(seed).random(80) < 0.2 + 0.15 * seed
        assert not capsnets.inspect(table.assign(age=table["age"].where(is_known)), covariates="age").refusal


def test_a_checkpoint_holds_no_value_of_one_patient_with_two_images(table):
    pairs = table.assign(patient=table.index // 4 * 2 + table.index % 2)
    jobs = pairs["patient"].map(lambda patient: f"job of {'abcdefgh'[patient]}" if patient < 8 else "retired")
    terms = fit(pairs.assign(job=jobs), ["job"]).models[0].sample_head.covariates
    assert terms.schema == {"job": ["retired"]}
    is_trained_on = capsnets.inspect(table, label="label").manifest.set_index("path")["split"] == "train"
    sites = np.where(table["file"].map(is_trained_on), "here", "only in tests")
    assert fit(table.assign(site=sites), ["site"]).models[0].sample_head.covariates.schema == {"site": ["here"]}
    with pytest.raises(ValueError, match="fewer than two training patients"):
        fit(pairs.assign(age=np.where(pairs["patient"] == 5, 61, np.nan)), ["age"])


def test_a_stored_model_is_checked_too(tmp_path):
    predictor = capsnets.Predictor.load(STORED / "v5-findings/run/checkpoints/best.ckpt")
    path = write_findings(tmp_path / "scans") / "patients.csv"
    rows = pd.read_csv(path).head(8)

    def predict(rows):
        rows.to_csv(path, index=False)
        return predictor.predict(path)["p_spot"].tolist()

    spelled = rows.assign(sex=rows["sex"].map({"F": "Female", "M": "Male"}))
    assert predict(spelled.rename(columns={"Patient Age": "age at scan"})) == predict(rows)
    with pytest.raises(ValueError, match="its median is 13"):
        predict(rows.drop(columns="Patient Age").assign(age_at_menarche=13))
    with pytest.raises(ValueError, match="several values for one image"):
        predict(pd.concat([rows, with_value(rows, "Patient Age", 25).head(1)]))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["250,000", "1,312,000"], [250_000, 1_312_000]),
        (["250,000", "312,000"], [250_000, 312_000]),
        (["1,234", "12.5"], [1234, 12.5]),
        (["1,234", "0,875"], [1.234, 0.875]),
        (["1,234", "2"], [1.234, 2]),
        (["1.234", "1.234.567"], [1234, 1_234_567]),
        (["1.234", "7,5"], [1234, 7.5]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1.234", "850.5"], [1.234, 850.5]),
        (["1'234.5", "-1 234,5"], [1234.5, -1234.5]),
    ],
)
def test_a_column_settles_what_its_separators_mean(cells, numbers):
    assert list(map(number_in, without_separators("x", cells))) == numbers


@pytest.mark.parametrize("cells", [["1.234", "850"], ["1,234", "35"], ["1,234", "1,5", "1,234,567"]])
def test_a_separator_with_two_readings_stops(cells):
    with pytest.raises(ValueError, match="thousands or decimals"):
        without_separators("x", cells)


def test_categories_that_differ_in_a_sign_or_a_digit_stay_apart():
    assert category_of("Ex smoker", ["ex-smoker", "never"]) == "ex-smoker"
    assert category_of("m", ["m", "male"]) == "m"
    for cell, categories in ("HER2-", ["her2+"]), ("I", ["ii"]), ("1-2", ["12"]), ("f", ["former", "false"]):
        assert category_of(cell, categories) is None


def test_a_study_may_leave_out_the_site_that_is_a_covariate(table):
    sites = table.assign(site=np.where(table.index < 44, "north", "south"), marker=[*table["marker"][:-1], 30_000])
    study = capsnets.cross_validate("covariates", sites, covariates=["site", "marker"], leave_out="site", max_steps=1)
    assert study.metrics["test/images"] == 80
