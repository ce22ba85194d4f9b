"""Training, prediction, inspection and the tasks understand an input alike."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import capsnets
from capsnets.formats.tables import read_table
from capsnets.training.spec import Choices, FitSpec
from datamodules import DataOptions, ImageDataModule
from experiments.config.schema import Task
from experiments.config.tree import defaults, settings, to_config, with_values
from experiments.config.usage import unused_settings
from tests.helpers import capsnets_cli, patch_picture, read_json

QUICK = {"max_steps": 2, "samples": 1}


def write_visits(root, patients=40, visits=2, views=2, seed=0):
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(exist_ok=True)
    for patient, visit, view in np.ndindex(patients, visits, views):
        name = f"P{patient:03}_{visit}_{view}.png"
        Image.fromarray(patch_picture(rng, patient % 2)).save(root / name)
        rows.append(
            [name, f"P{patient:03}", f"{patient}-{visit}", 30 + patient, "ab"[patient % 2], "xy"[patient // 2 % 2]]
        )
    table = pd.DataFrame(rows, columns=["file", "patient", "visit", "age", "outcome", "arm"])
    table.to_csv(root / "labels.csv", index=False)
    return table.assign(file=[str(root / name) for name in table["file"]])


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    write_visits(root := tmp_path_factory.mktemp("visits"))
    return root


@pytest.fixture(scope="module")
def predictor(scans):
    return capsnets.fit("cnn", scans, label="outcome", sample="visit", covariates=["age"], **QUICK)


def test_every_way_in_gives_the_same_rows(scans, predictor, tmp_path):
    found = capsnets.inspect(scans, label="outcome", sample="visit", covariates="age")
    options = "data=folder", f"data.root={scans}", "data.columns.label=outcome", "data.sample=visit"
    capsnets_cli("task=inspect", *options, f"out={tmp_path}/inspect")
    capsnets_cli("model=cnn", "trainer.max_steps=1", *options, f"out={tmp_path}/train")
    columns = ["path", "sample", "label", "group", "split"]
    rows = found.manifest[columns].to_numpy().tolist()
    for task in "inspect", "train":
        assert read_table(tmp_path / task / "splits.csv")[columns].to_numpy().tolist() == rows
    assert predictor.training_data.fingerprint == read_json(tmp_path / "train/run.json")["data"]
    samples = found.manifest.drop_duplicates("sample")[["path", "sample", "group"]]
    assert predictor.predict(scans)[list(samples)].to_numpy().tolist() == samples.to_numpy().tolist()
    assert set(found.manifest["role"]) == {"sample"}
    assert "<table" in found._repr_html_()


def test_the_keywords_choose_the_columns(scans, predictor):
    assert (predictor.classes, predictor.covariates, predictor.is_pooled) == (["a", "b"], ["age"], True)
    study = capsnets.cross_validate("cnn", scans, label="arm", covariates="age", folds=2, **QUICK)
    assert study.predictor.classes == ["x", "y"]
    assert list(study.pooled) == ["cnn", "covariates"]


def test_an_input_without_the_column_of_samples_is_refused(predictor, tmp_path):
    write_visits(tmp_path, patients=12).drop(columns="visit").to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(ValueError, match="no column 'visit'"):
        predictor.predict(tmp_path)


@pytest.mark.parametrize("as_frame", [False, True])
def test_paths_from_the_predictions_are_explained_as_their_samples(predictor, tmp_path, as_frame):
    frame = write_visits(tmp_path, patients=4, seed=1)
    table = predictor.predict(frame if as_frame else tmp_path)
    maps = predictor.explain(table["path"][:3])
    assert maps.predictions["sample"].tolist() == table["sample"][:3].tolist()
    np.testing.assert_allclose(maps.predictions["p_a"], table["p_a"][:3], atol=1e-5)


def test_a_study_ignores_a_given_split_whose_test_patients_are_in_training(tmp_path):
    table = write_visits(tmp_path / "scans", views=1).drop(columns=["arm", "age"])
    table["split"] = ["train", "test"] * 40
    table.to_csv(tmp_path / "scans/labels.csv", index=False)
    with pytest.raises(ValueError, match="none can be scored"):
        capsnets.fit("cnn", tmp_path / "scans", label="outcome")
    tiny = "model=vmg_pretrained", "model.backbone=test_resnet", "model.weights=random", "data.image_size=32"
    options = "data=folder", f"data.root={tmp_path}/scans", "data.columns.label=outcome", "uncertainty.samples=1"
    capsnets_cli("task=study", *tiny, *options, "study.folds=2", "trainer.max_steps=1", f"out={tmp_path}/study")
    assert read_json(tmp_path / "study/metrics.json")["test/images"] == 80


@pytest.mark.parametrize(("given", "expected"), [(None, 13), (31, 31), (32, 32), (33, 33)])
def test_a_batch_size_that_is_given_is_used(given, expected):
    clips = np.random.default_rng(0).integers(256, size=(60, 10, 32, 32), dtype=np.uint8)
    data = ImageDataModule(DataOptions(batch_size=given, planes=1, near_copies=False), data=(clips, np.arange(60) % 2))
    spec = FitSpec.resolve(Choices(model={"name": "cnn"}, recipe=capsnets.Recipe()), data.split())
    assert spec.batch_size == next(iter(data.train_dataloader())).size == expected


def test_no_setting_is_reported_as_ignored_by_every_task():
    keys = {key for key, field in settings().items() if "." not in key and field.description}
    ignored = [
        set(unused_settings(to_config(with_values(defaults(), {"task": task}), keys))) for task in get_args(Task)
    ]
    assert set.intersection(*ignored) == set()
    assert "as_published" not in ignored[get_args(Task).index("train")]
