"""Properties of every split, and splits.csv given back."""

import os
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capsnets.formats.tables import write_table
from datamodules import DataOptions, ImageDataModule, Source
from datamodules.columns import FITTED
from datamodules.sets.covid import PUBLISHED
from datamodules.split.copies import with_copies
from datamodules.tables import row_table
from tests.helpers import load_folder, write_classes

SEEDED = settings(max_examples=100, derandomize=True, database=None, deadline=None)
IMAGE = st.tuples(
    st.integers(0, 2), st.integers(0, 300), st.none() | st.integers(0, 60), st.none() | st.integers(0, 60)
)


def given_back(data, folder, **changes):
    write_table(folder / "splits.csv", row_table(data.split()))
    return ImageDataModule(replace(data.options, csv=folder / "splits.csv", **changes))


def module_of(images, **options):
    """`images` are (label, picture, group, patient). Each class also gets enough images that nothing ties."""
    images = [*images, *((label, 1000 + 10 * label + index, None, None) for label in range(3) for index in range(4))]
    labels, pictures, groups, patients = zip(*images, strict=True)
    source = Source(
        images=np.tile(np.eye(8, dtype=np.uint8), (len(images), 1, 1, 1)),
        digests=np.array(pictures, np.uint64),
        labels=np.array(labels),
        classes=["a", "b", "c"],
        groups=[None if group is None else f"g{group}" for group in groups],
    )
    manifest = source.as_manifest(DataOptions(near_copies=False, **options))
    manifest = replace(manifest, patients=[None if patient is None else f"p{patient}" for patient in patients])
    return ImageDataModule.of(with_copies(manifest)), images


@SEEDED
@given(st.lists(IMAGE, min_size=10, max_size=80), st.integers(0, 9), st.sampled_from([0.05, 0.2, 0.5]))
def test_no_group_or_copy_crosses_and_each_row_is_in_one_split(images, seed, share):
    data, images = module_of(images, split_seed=seed, test_fraction=share)
    sides = row_table(data.split())["split"]
    for tie in 1, 2, 3:
        assert (sides.groupby(np.array([image[tie] for image in images], float)).nunique() <= 1).all()
    subsets = {name: data.subset(name) for name in (*FITTED, "test")}
    assert sorted(row for subset in subsets.values() for row in subset.leads) == list(range(len(images)))
    for name, subset in subsets.items():
        assert sorted(subset.leads) == np.flatnonzero(sides == name).tolist()
        assert subset.labels.tolist() == [images[row][0] for row in subset.leads]
    assert all(len(subsets[part].labels.unique()) == 3 for part in ("train", "test"))


@SEEDED
@given(st.lists(IMAGE, max_size=60), st.sampled_from([(), ("b",)]), st.sampled_from([None, 2]))
def test_any_manifest_gives_its_split_again(tmp_path_factory, images, excluded, size):
    data, _ = module_of(images, exclude_classes=excluded, train_size=size)
    with mock.patch.dict("datamodules.sets._LOADERS", digits=lambda options: data.read()):
        again = given_back(data, tmp_path_factory.getbasetemp(), split_seed=7)
        assert row_table(again.split()).equals(row_table(data.split()))


def test_a_folders_manifest_survives_awkward_names_and_a_move(tmp_path):
    root = write_classes(tmp_path / "set", {"=top": 12, "NA": 12, "a|b": 12, "aside": 6})
    for index, name in enumerate(["car\riage", "new\nline", 'a, "b"', "back\\slash", os.fsdecode(b"caf\xe9")]):
        (root / f"NA/patient-{index}.png").rename(root / f"NA/{name}.png")
    data = load_folder(root, exclude_classes=["aside"], train_size=10)
    assert set(row_table(data.split())["split"]) == {"train", "val", "calibration", "test", "excluded", "unused"}
    again = given_back(data, tmp_path, exclude_classes=(), train_size=None, split_seed=3)
    assert row_table(again.split()).equals(row_table(data.split()))
    assert (again.classes, again.split().fingerprint) == (["=top", "a|b", "NA"], data.split().fingerprint)
    assert (
        given_back(data, tmp_path, root=root.rename(tmp_path / "moved")).split().fingerprint == data.split().fingerprint
    )


def test_a_named_set_takes_its_manifest_and_no_other(tmp_path):
    root = write_classes(tmp_path / "here", {f"{name}/images": 15 for name in PUBLISHED})
    xrays = ImageDataModule(DataOptions(name="covid", root=root))
    moved = shutil.copytree(root, tmp_path / "there")
    assert given_back(xrays, tmp_path, root=moved, split_seed=1).split().fingerprint == xrays.split().fingerprint
    digits = ImageDataModule(DataOptions(name="digits"))
    assert given_back(digits, tmp_path, split_seed=1).split().fingerprint == digits.split().fingerprint
    with pytest.raises(ValueError, match=r"line 2: the set covid has no 'image 0'.*data\.csv"):
        _ = given_back(digits, tmp_path, name="covid", root=root).split()


def test_a_table_with_calibration_rows_is_complete_without_test_rows(tmp_path):
    data = ImageDataModule(DataOptions(name="digits"))
    fold = row_table(data.split()).replace({"split": {"test": "train"}})
    write_table(tmp_path / "fold.csv", fold)
    again = ImageDataModule(DataOptions(name="digits", csv=tmp_path / "fold.csv"))
    assert row_table(again.split())["split"].equals(fold["split"])
    assert again.subset("test").size == 0


def test_an_excluded_class_may_have_one_image(tmp_path):
    root = write_classes(tmp_path, {"a": 9, "b": 9, "rare": 1})
    with pytest.raises(ValueError, match=r"data\.exclude_classes=\[rare\]"):
        load_folder(root)
    assert load_folder(root, exclude_classes=["rare"]).classes == ["a", "b"]


def test_a_class_that_a_split_lacks_is_warned_of(tmp_path):
    write_classes(tmp_path / "train", {"a": 20, "b": 20, "c": 20})
    write_classes(tmp_path / "test", {"a": 3, "b": 3}, seed=1)
    assert load_folder(tmp_path).split().remarks.warnings == [
        "The test split has no images of c, so the scores say nothing of them."
    ]


def test_renaming_files_leaves_every_batch_as_it_was(tmp_path):
    root = write_classes(tmp_path, {"a": 20, "b": 20})
    before = [images.numpy() for images, _ in load_folder(root, batch_size=4).train_dataloader()]
    for index, path in enumerate(sorted(root.rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"{index}.png"))
    assert np.array_equal(before, [images.numpy() for images, _ in load_folder(root, batch_size=4).train_dataloader()])
