"""The one way from any input to a manifest, and from that to a split."""

from dataclasses import replace
from typing import Any

from datamodules.discover.covariates import with_covariates
from datamodules.discover.decoding import decode_files, defer_files
from datamodules.discover.files import labelled_files
from datamodules.discover.groups.finding import describe_groups, with_groups
from datamodules.discover.inputs import Arrays, Files, Precedent, new_input
from datamodules.discover.new_files import new_files
from datamodules.discover.samples import with_samples
from datamodules.discover.series import join_series
from datamodules.earlier.readers import reader_for
from datamodules.earlier.splits import split_as_stored
from datamodules.labels import Labels
from datamodules.manifest import Manifest
from datamodules.options import ARRAYS, DataOptions
from datamodules.read.pictures import Pictures
from datamodules.remarks import Remarks, some
from datamodules.sets import load_set
from datamodules.sets.arrays import read_arrays
from datamodules.split.copies import with_copies


def _of_files(files: Files, options: DataOptions, precedent: Precedent | None) -> Manifest:
    remarks = Remarks(is_quiet=precedent is not None)
    rows = new_files(files, options, precedent) if precedent else labelled_files(files, options, remarks)
    rows = join_series(rows, options)
    if precedent:
        manifest = defer_files(rows, options, precedent.reader, remarks)
    else:
        manifest = decode_files(rows, options, reader_for(options), remarks)
    return with_groups(manifest, files.root, precedent)


def _of_arrays(arrays: Arrays, options: DataOptions, precedent: Precedent | None) -> Manifest:
    if precedent is None:
        return read_arrays(options, *arrays).as_manifest(options)
    pictures, labels = Pictures.unidentified(None, len(arrays.data), arrays.data), Labels.blank(len(arrays.data))
    options = replace(options, sample=None)  # Each image in memory is a sample.
    return Manifest(options=options, reader=precedent.reader, pictures=pictures, labels=labels, is_labelled=False)


def build_manifest(options: DataOptions, data: Any = None, precedent: Precedent | None = None) -> Manifest:
    """Finds the files, samples, patients and labels of an input.

    Args:
        options: How to understand it. For training they also say where its files are.
        data: For training, `Arrays` or nothing. With a precedent, anything that `Predictor.predict` takes.
        precedent: How a model's training images were understood. With it, no label is needed and no pixel is cached.
    """
    given = new_input(data, options) if precedent else data or load_set(options)
    if isinstance(given, Files):
        manifest = _of_files(given, options, precedent)
    else:
        manifest = _of_arrays(given, options, precedent) if isinstance(given, Arrays) else given
    if precedent is None:
        manifest.remarks.note(describe_groups(manifest, with_example=True))
    manifest = with_samples(manifest, bool(precedent and precedent.takes_frames))
    manifest = with_covariates(manifest, options.covariates)
    if isinstance(given, Files) and (
        unused := [title for title in manifest.columns if title not in manifest.covariate_titles.values()]
    ):
        manifest.remarks.note(f"Columns not used for training: {some(unused, most=40)}.")
    if precedent:
        return manifest
    is_users = bool(manifest.paths and not manifest.public) or options.name == ARRAYS
    manifest = replace(manifest, is_ordered_by_content=is_users)
    return with_copies(manifest)


def build_split_manifest(options: DataOptions) -> Manifest:
    return split_as_stored(build_manifest(options))
