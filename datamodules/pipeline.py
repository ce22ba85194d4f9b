"""The one way from any input to a manifest, and from that to a split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.discover.covariates import with_covariates
from datamodules.discover.decoding import decode_files, defer_files
from datamodules.discover.files import labelled_files
from datamodules.discover.groups.finding import describe_groups, with_groups
from datamodules.discover.inputs import Arrays, Files, Precedent, new_input
from datamodules.discover.listing import FileRow
from datamodules.discover.measurements import with_measurements
from datamodules.discover.new_files import new_files
from datamodules.discover.picture_stacks import with_stacks
from datamodules.discover.samples import with_samples
from datamodules.discover.sequences import with_sequences
from datamodules.discover.series import are_volumes, join_series, with_headers, with_series_names
from datamodules.earlier.labels import labelled_as_stored
from datamodules.earlier.readers import reader_for
from datamodules.earlier.samples import finds_volumes, sampled_as_stored
from datamodules.earlier.splits import split_as_stored
from datamodules.labels import Labels
from datamodules.manifest import Manifest
from datamodules.options import ARRAYS, MEASURE, NO_COLUMN, DataOptions
from datamodules.read.pictures import Pictures
from datamodules.remarks import Remarks, some
from datamodules.sequence_names import usual_name
from datamodules.sets import load_set
from datamodules.sets.arrays import read_arrays
from datamodules.split.copies import with_copies


def _as_scans(
    rows: list[FileRow], root: Path, options: DataOptions, remarks: Remarks, precedent: Precedent | None
) -> list[FileRow]:
    """Joins the slices of each DICOM series, and then the sequences of each exam."""
    if not finds_volumes(options):
        return join_series(rows, options)
    if options.sample != NO_COLUMN or options.sequences:
        rows = with_headers(rows)
    by_default = options.sample is None and (precedent.takes_frames if precedent else are_volumes(rows, remarks))
    is_stored = precedent is not None or options.settled
    rows = with_sequences(join_series(rows, options, by_default), root, options, remarks, is_stored)
    return with_series_names(rows) if by_default else rows


def _require_used(manifest: Manifest) -> None:
    """A named set, a run's table and images in memory come with their samples, so these options could be idle."""
    options = manifest.options
    wanted = {*options.sequences} if options.settled else {*map(usual_name, options.sequences)}
    if wanted and wanted != {*manifest.sequences} and not (options.settled and len(wanted) == 1):
        cure = "Give the files of each, with its name." if options.settled else "Leave data.sequences out."
        raise ValueError(
            f"The sequences {some(sorted(wanted))} are wanted, and the input has {some(manifest.sequences) or 'none'}. "
            + cure
        )
    if options.masks not in (None, NO_COLUMN) and not (manifest.masks or manifest.boxes):
        raise ValueError(
            f"data.masks={options.masks} needs masks, and none was found. Put each beside its scan as NAME_mask, or "
            "give a table with the columns x_min, y_min, x_max and y_max."
        )


def _of_files(files: Files, options: DataOptions, precedent: Precedent | None) -> Manifest:
    remarks = Remarks(is_quiet=precedent is not None)
    rows = new_files(files, options, precedent) if precedent else labelled_files(files, options, remarks)
    rows = _as_scans(rows, files.root, options, remarks, precedent)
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
    options = sampled_as_stored(labelled_as_stored(options))
    given = new_input(data, options) if precedent else data or load_set(options)
    if isinstance(given, Files):
        manifest = _of_files(given, options, precedent)
    else:
        manifest = _of_arrays(given, options, precedent) if isinstance(given, Arrays) else given
    if precedent is None:
        manifest.remarks.note(describe_groups(manifest, with_example=True))
    _require_used(manifest)
    if options.sample != NO_COLUMN:
        is_joined = manifest.samples and len(manifest.sequences) < 2
        may_join = isinstance(given, Files) and options.sample is None and not is_joined
        manifest = with_stacks(manifest, may_join, precedent.classes if precedent else ())
    manifest = with_samples(manifest, bool(precedent and precedent.takes_frames))
    manifest, measured = with_measurements(manifest) if options.masks == MEASURE else (manifest, [])
    manifest = with_covariates(
        manifest, [*options.covariates, *(name for name in measured if name not in options.covariates)]
    )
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
