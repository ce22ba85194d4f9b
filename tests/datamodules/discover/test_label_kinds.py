"""Labels that are written as numbers: classes, grades or a number."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import DataOptions, ImageDataModule
from datamodules.discover.label_kinds import kind_of_numbers
from datamodules.pipeline import build_manifest, build_split_manifest
from datamodules.split.folds import plan_folds
from datamodules.tables import splits_table

COUNT = 60
VALUES = np.round(np.random.default_rng(0).uniform(40, 1400, COUNT), 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    for image in range(COUNT):
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(root / f"s{image}.png")
    return root


def options_for(root, columns, sep=",", **settings):
    files = columns.pop("file", [f"s{image}.png" for image in range(COUNT)])
    pd.DataFrame({"file": files, **columns}).to_csv(root / "table.csv", index=False, sep=sep)
    return DataOptions(name="folder", root=root, find_groups=False, near_copies=False, **settings)


def labels_of(root, columns, sep=",", **settings):
    return build_manifest(options_for(root, columns, sep, **settings)).labels


@pytest.mark.parametrize(
    ("values", "times", "kind"),
    [
        ([0, 1], 30, "classes"),
        (range(5), 30, "grades"),
        ([0, 0.5, 1, 1.5], 30, "grades"),
        ([10, 20, 99], 30, "classes"),
        (range(10), 30, "classes"),
        (range(15), 30, None),
        (range(100), 30, None),
        ([int(1.4**step) + 100 * step for step in range(30)], 30, None),
        (range(40, 70), 30, "number"),
        (range(2500, 4000, 10), 5, "number"),
        (range(15), 1, "number"),
        (np.arange(12) / 10, 30, "number"),
    ],
)
def test_the_values_say_which_kind_they_are(values, times, kind):
    assert kind_of_numbers(dict.fromkeys(map(float, values), times)) == kind


@pytest.mark.parametrize(
    ("sep", "write"),
    [
        (",", str),
        (";", lambda value: str(value).replace(".", ",")),
        (",", "{:,.1f}".format),
        (";", lambda value: f"{value:,.1f}".translate(str.maketrans(",.", ".,"))),
        (",", "{} ml".format),
        (",", "{:.4E}".format),
    ],
    ids=["plain", "decimal comma", "thousands", "both marks swapped", "unit", "exponent"],
)
def test_a_column_of_measurements_is_a_number_however_it_is_written(root, sep, write):
    labels = labels_of(root, {"Volume (ml)": list(map(write, VALUES))}, sep)
    assert (labels.kind, labels.title) == ("number", "Volume (ml)")
    assert labels.values.tolist() == VALUES.tolist()


def test_images_with_a_missing_value_are_left_out_and_named(root):
    manifest = build_manifest(options_for(root, {"volume": ["", "NA", "-", *-VALUES[3:]]}))
    assert manifest.labels.values.tolist() == (-VALUES[3:]).tolist()
    assert [file.reason for file in manifest.remarks.left_out] == ["unlabelled"] * 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*VALUES[:-1], "<5"], r"line 61.*'<5', which is no number"),
        ([*VALUES[:-1], 9999], "line 61.*missing value"),
        ([*VALUES[:-1] / 100 + 40, -1], "line 61.*missing value"),
        ([f"1,{100 + 7 * image}" for image in range(COUNT)], "thousands or decimals"),
    ],
)
def test_a_cell_that_would_be_misread_stops_the_run(root, cells, message):
    with pytest.raises(ValueError, match=message):
        labels_of(root, {"volume": cells})


def test_whole_numbers_that_could_be_anything_are_asked_about(root):
    scores = np.arange(COUNT) % 12
    with pytest.raises(ValueError, match="Pass one of") as error:
        labels_of(root, {"score": scores})
    for kind in "number", "grades", "classes":
        assert f"data.target={kind}" in str(error.value)
        assert labels_of(root, {"score": scores}, target=kind).kind == kind
    assert labels_of(root, {"class": scores}).kind == "classes"


def test_a_covariate_or_an_id_is_no_rival_to_the_number(root):
    columns = {"row": range(COUNT), "pixel size": VALUES[::-1] / 997, "girth": VALUES}
    with pytest.raises(ValueError, match=r"label=girth  # numbers from"):
        labels_of(root, dict(columns))
    assert labels_of(root, columns, covariates=["pixel size"]).title == "girth"


def test_readers_of_a_number_are_averaged(root):
    files = [f"s{image}.png" for image in range(COUNT)] * 2
    columns = {"file": files, "reader": ["A"] * COUNT + ["B"] * COUNT, "outcome": [*VALUES, *VALUES + 1]}
    assert labels_of(root, columns).values == pytest.approx(VALUES + 0.5)


def test_an_order_makes_grades_and_leaves_the_split_alone(root):
    columns, order = {"label": ["none", "mild", "severe"] * 20}, ["none", "mild", "severe"]
    plain, ordered = (build_split_manifest(options_for(root, dict(columns), order=given)) for given in ([], order))
    assert (plain.labels.kind, ordered.labels.kind, ordered.classes) == ("classes", "grades", order)
    assert ordered.numbered_labels[:3].tolist() == [0, 1, 2]
    assert (plain.parts == ordered.parts).all()
    with pytest.raises(ValueError, match="name each class once"):
        labels_of(root, dict(columns), order=order[:2])
    with pytest.raises(ValueError, match=r"eval\.order"):
        labels_of(root, columns, target="grades")


def test_negative_grades_are_in_the_order_of_their_values(root):
    assert build_manifest(options_for(root, {"grade": [-2, -1, 0, 1, 2] * 12})).classes == ["-2", "-1", "0", "1", "2"]


def test_folds_are_stratified_by_the_value_and_a_runs_table_gives_it_back(root, tmp_path):
    manifest = build_split_manifest(options_for(root, {"volume (ml)": VALUES}))
    for fold in plan_folds(manifest, 5).folds:
        assert set(np.bincount(VALUES.argsort().argsort()[fold.split == "test"] // 12, minlength=5)) <= {2, 3}
    splits_table(manifest).to_csv(tmp_path / "splits.csv", index=False)
    again = build_split_manifest(manifest.options.with_splits_file(tmp_path / "splits.csv"))
    assert (again.fingerprint, again.labels.title, again.classes) == (
        manifest.fingerprint,
        "volume (ml)",
        manifest.classes,
    )


def test_arrays_of_measurements_are_a_number():
    images = np.random.default_rng(0).integers(256, size=(COUNT, 8, 8), dtype=np.uint8)
    assert ImageDataModule(data=(images, VALUES)).read().labels.values.tolist() == VALUES.tolist()
