"""Every layout that a test here reads for training is also read for prediction, and the two must agree."""

import logging
from dataclasses import asdict, replace

import pytest

from datamodules.discover.groups.given import rule_of_groups
from datamodules.discover.inputs import Precedent
from datamodules.load import module
from datamodules.options import DataOptions
from datamodules.pipeline import build_manifest
from datamodules.read.image import ImageReader
from datamodules.sampling import sampling_as_stored, sampling_of


def partners(manifest, keys, paths):
    """For each of the paths, the first of them that shares its key."""
    key_of = dict(zip(manifest.paths, keys or [None] * len(manifest), strict=True))
    first = {}
    return [first.setdefault(key_of[path] or path, path) for path in paths]


def sequences_by_path(manifest, paths):
    rows = zip(manifest.paths, manifest.row_sequences if manifest.sequences else (), strict=False)
    return {(path, place) for path, place in rows if path in paths}


def assert_prediction_agrees(training):
    options = training.options
    precedent = Precedent(training.reader, training.has_frames, training.classes, rule_of_groups(training))
    stored = asdict(options) | sampling_of(training)
    alike = sampling_as_stored(stored, DataOptions(), training.has_frames) | {"covariates": [], "settled": True}
    new = build_manifest(replace(options, **alike), options.folder, precedent)
    paths = [path for path in training.paths if path.is_relative_to(options.folder)]
    assert set(paths) <= set(new.paths)
    masks = {file.path for file in training.remarks.left_out if file.reason == "mask"}
    assert not masks & set(map(str, new.paths))
    assert partners(new, new.samples, paths) == partners(training, training.samples, paths)
    assert sequences_by_path(new, paths) == sequences_by_path(training, paths)
    assert partners(new, new.groups, paths) == partners(training, training.groups, paths)


@pytest.fixture(autouse=True)
def prediction_agrees_with_training(monkeypatch):
    def build_and_compare(options, arrays=None):
        training = build_manifest(options, arrays)
        if (
            training.paths
            and options.name == "folder"
            and options.folder.is_dir()
            and not training.from_run
            and callable(ImageReader.scan)
        ):
            logging.disable()
            try:
                assert_prediction_agrees(training)
            finally:
                logging.disable(logging.NOTSET)
        return training

    monkeypatch.setattr(module, "build_manifest", build_and_compare)
