"""The options of a data set. This module imports nothing heavy, so that a typing mistake is reported at once."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import FiniteFloat, StrictInt

from datamodules.settings import Count, Flag, Name, Number, OneOrMore, Whole, as_list, options, setting

NO_COLUMN = "none"
ARRAYS = "arrays"  # the `name` of images in memory
DEFAULT_IMAGE_SIZE = 32
DEFAULT_BATCH_SIZE = 32
BY_GROUP, BY_SERIES = "group", "series"  # what `sample` may be, beside a column
GUIDE, CROP, MEASURE = "guide", "crop", "measure"  # what `masks` may be, beside none
TABLE_SETTINGS = "columns", "finding", "findings", "uncertain", "blank", "skip_unlabelled"
FOLDER_SETTINGS = "use_tables", "class_level", "find_groups", "group_level", "group_pattern"
# A model needs new images read alike.
READING_SETTINGS = (
    *("bit_depth", "guessed_depth", "resize", "window", "grey_scale", "grey_range"),
    *("planes", "plane", "centred", "settled", "read_as"),
    *("detail", "field_of_view", "ct_colours", "sequence_scales", "guessed_resize"),
)
_TEXT = ("text",)
_TEXTS = "text", "list"
_INCIDENTAL = ("incidental",)


@options("data.augment.")
class Augmentation:
    """The largest random change of each kind that a training image gets. All are off by default."""

    shift: Whole = setting(0, "The largest random shift, in pixels")
    rotate: Number = setting(0.0, "The largest random rotation, in degrees", le=180)
    scale: Number = setting(0.0, "The largest random zoom, as a fraction", le=0.9)
    flip: Flag = setting(False, "Mirror half of the images left to right")
    blur: Number = setting(0.0, "The widest random Gaussian blur, as its standard deviation in pixels", le=32)
    sharpen: Number = setting(0.0, "The strongest random sharpening; 1 doubles the finest detail", le=10)
    resolution: Number = setting(0.0, "The largest random loss of resolution, as a fraction of the side", le=0.9)
    gamma: Number = setting(0.0, "The largest random change of gamma; 0.5 gives powers from 1/1.5 to 1.5", le=4)
    contrast: Number = setting(0.0, "The largest random change of contrast, as a fraction", le=0.9)
    noise: Number = setting(0.0, "The strongest random noise, as its standard deviation; white is 1", le=1)


@options("data.columns.")
class Columns:
    """A table's columns, by title or by number from 1. A column that is not given is recognised."""

    path: str | StrictInt | list[str | StrictInt] | None = setting(
        None, "The table's column that names the images; with several, a row's files are one sample", facts=_TEXTS
    )
    label: str | StrictInt | None = setting(None, "The column of labels; none takes the folders", facts=_TEXT)
    group: str | StrictInt | None = setting(None, "The column of patients, lesions or cases; or none", facts=_TEXT)
    split: str | StrictInt | None = setting(None, "The column that says train, val or test; or none", facts=_TEXT)

    def choices(self) -> list[tuple[str, str | int]]:
        """Each column that is named, with its role."""
        return [(role, own) for role, named in vars(self).items() for own in as_list(named) if own != NO_COLUMN]


@options("data.")
class DataOptions:
    """Which images to use, and how to read, split and batch them. `capsnets --help all` explains each."""

    name: str = setting("digits", "A registered data set; choose it with data=")
    root: str | Path | None = setting(None, "Where the images are; by default $CAPSNETS_DATA or ./data", facts=_TEXT)
    download: Flag = setting(True, "Download a named data set that is absent", facts=_INCIDENTAL)
    download_timeout: Number = setting(60.0, "Seconds of silence that end a download", facts=_INCIDENTAL, ge=0.1)
    kaggle_dataset: str = setting("tawsifurrahman/covid19-radiography-database", "Where data=covid is downloaded from")
    cache_dir: str | Path | None = setting(
        None, "Where decoded images are kept; $CAPSNETS_CACHE or ~/.cache/capsnets", facts=(*_TEXT, *_INCIDENTAL)
    )
    cache_gb: Number = setting(10.0, "The most that the cache may hold, in GB", facts=_INCIDENTAL)
    csv: str | Path | None = setting(None, "The table of labels, or a run's splits.csv", facts=_TEXT)
    columns: Columns = setting(Columns, "The table's columns, where they are not recognised")
    target: str | None = setting(None, "Where the labels do not settle it: classes, findings, grades or number")
    order: OneOrMore[Name] = setting(list, None, facts=_INCIDENTAL)  # of the grades, as `eval.order` gives it
    finding: str | StrictInt | None = setting(None, "In a table of findings, the one to predict", facts=_TEXT)
    findings: OneOrMore[Name] = setting(list, "The findings to predict together; by default all", facts=_TEXTS)
    uncertain: Literal["positive", "negative", "skip"] | None = setting(
        None, "What a finding's uncertain mark means: positive, negative, or skip for no label"
    )
    blank: Literal["absent", "missing"] | None = setting(None, "What a blank cell of findings means: absent or missing")
    sample: str | StrictInt | None = setting(
        None, "The files that share this column's value are one sample; or group, series, none", facts=_TEXT
    )
    sequences: OneOrMore[Name] = setting(
        list, "The sequences to use, by a part of their names; by default those that most samples share", facts=_TEXTS
    )
    masks: Literal["guide", "crop", "measure", "none"] | None = setting(
        None, "Masks guide the training, crop each scan, or measure each label's size; with none they are not used"
    )
    covariates: OneOrMore[Name] = setting(list, "Columns that the model sees beside the images", facts=_TEXTS)
    skip_unlabelled: Flag = setting(False, "Go on without the table's rows that have no label")
    use_tables: Flag = setting(True, "If false, the folders are the classes, whatever tables are beside them")
    class_level: StrictInt | None = setting(
        None, "The folders this far below data.root are the classes; -1 is an image's own", ge=-99, le=99
    )
    find_groups: Flag = setting(True, "Look for patient ids in paths, columns and DICOM; false makes no groups")
    group_level: StrictInt | None = setting(
        None, "Each folder this far below data.root is a group; -1 is an image's own, 0 ignores paths", ge=-99, le=99
    )
    group_pattern: str | None = setting(None, "A regular expression that finds the group in a file name", facts=_TEXT)
    dicom_groups: Flag = setting(True, "Keep the images of one DICOM PatientID on one side of the split")
    near_copies: Flag | None = setting(None, "Keep near copies on one side; by default, in all but public data sets")
    same_patients: Flag | None = setting(
        None, "Whether ids shared with a checkpoint's training data name the same people; by default, the evidence says"
    )
    image_size: Count | None = setting(None, "The side, in pixels, that images are resized to", ge=8, le=2048)
    resize: Literal["pad", "stretch"] | None = setting(
        None, "How an oblong image becomes square: pad with black, or stretch; pad, unless the set has no margins"
    )
    channels: Literal[1, 3] | None = setting(None, "1 or 3; the default is colour only if the images have it")
    bit_depth: Count | None = setting(None, "The bits that deep images use, whatever their files say", le=32)
    guessed_depth: Count | None = setting(None, "The bits of files that state none; found by default", le=64)
    window: OneOrMore[FiniteFloat] = setting(list, "The values that are black and white in volumes and deep images")
    grey_scale: Literal["ct", "ct_offset", "fixed", "percentiles", "pet"] | None = setting(
        None, "How volumes' values become greys: ct, ct_offset, pet, fixed or percentiles; found by default"
    )
    planes: Literal[1, 3] | None = setting(None, "Volumes are cut in 1 plane, or in 3; by default 3 for small cubes")
    plane: Literal["axial", "coronal", "sagittal", "acquired"] | None = setting(
        None, "The one plane to cut: axial, coronal, sagittal, or each volume's acquired one; found by default"
    )
    skip_unreadable: Flag = setting(False, "Go on without the files that cannot be read")
    val_fraction: Number | None = setting(None, "The share of validation images; by default the data set's", ge=0.001)
    test_fraction: Number = setting(0.2, "The share of test images, where the data set has none of its own", le=0.9)
    calibration_fraction: Number = setting(
        0.5, "The share of the validation images that is kept for prediction sets", ge=0.01, le=0.99
    )
    split_seed: Whole = setting(0, "Decides the split, which seed= does not")
    train_size: Count | None = setting(None, "Train on a stratified sample of this many images", ge=2)
    exclude_classes: OneOrMore[Name] = setting(list, "Classes to leave out, for ood=[excluded]")
    batch_size: Count | None = setting(None, "Samples in a batch, for each process: 32, or about 128 frames in all")
    class_weighting: Flag = setting(False, "Weight each class's loss by its inverse frequency")
    augment: Augmentation | None = setting(None, "Random changes to the training images")
    # Reading a set decides these, and a model keeps them. See `datamodules.read.showing`.
    grey_range: OneOrMore[FiniteFloat] = setting(list, None)
    stacked: Flag | None = setting(None, None)  # whether numbered pictures are the slices of a scan
    longest_stack: Count | None = setting(None, None)
    channel_names: OneOrMore[Name] = setting(list, None)  # by number, as nnU-Net's dataset.json gave them
    centred: Flag | None = setting(None, None)
    detail: OneOrMore[Count] = setting(list, None)
    guessed_resize: Flag = setting(False, None)
    field_of_view: Number | None = setting(None, None)
    ct_colours: Flag = setting(False, None)
    sequence_scales: dict[str, list[str | float]] = setting(dict, None)
    settled: Flag = setting(False, None)  # The reading options come from other images, and may be idle for these.
    only_classes: Flag = setting(False, None)  # Labels that are written as numbers are no grades and no number.
    # A stored run's pixels and split are those of its format. Only `datamodules.earlier` looks at these two.
    read_as: Count | None = setting(None, None)
    split_as: Count | None = setting(None, None)

    def __post_init__(self) -> None:
        if (self.val_fraction or 0) + self.test_fraction > 0.99:
            raise ValueError("data.val_fraction and data.test_fraction leave no training images. Lower one of them.")
        if self.class_level == 0:
            raise ValueError("data.class_level counts from 1 below data.root, or from -1 above the images. Correct it.")
        if self.findings and self.finding is not None:
            raise ValueError("Give only one of data.finding and data.findings.")
        if len(self.findings) == 1:
            raise ValueError(f"data.findings needs two or more. For one, pass data.finding={self.findings[0]}.")
        if self.window and not (len(self.window) == 2 and self.window[0] < self.window[1]):
            raise ValueError("data.window is the value for black and then a higher one for white, as in [-160,240].")
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise ValueError(f"data.group_pattern is not a regular expression: {error}.") from None
        if bool(self.group_level) + bool(self.group_pattern) + (self.columns.group not in (None, NO_COLUMN)) > 1:
            raise ValueError("Give only one of data.group_level, data.group_pattern and data.columns.group.")

    @property
    def side(self) -> int:
        return self.image_size or DEFAULT_IMAGE_SIZE

    @property
    def names_findings(self) -> bool:
        return self.finding is not None or bool(self.findings)

    @property
    def joins_files(self) -> bool:
        """Whether `sample` asks for samples of several files."""
        return self.sample not in (None, NO_COLUMN)

    @property
    def predicts_with_masks(self) -> bool:
        return self.masks in (CROP, MEASURE)

    @property
    def has_covariates(self) -> bool:
        return bool(self.covariates) or self.masks == MEASURE

    @property
    def folder(self) -> Path:
        root = self.root if self.root is not None else os.environ.get("CAPSNETS_DATA") or "data"
        return Path(root).expanduser().absolute()

    def changed(self, names: Sequence[str], default: "DataOptions | None" = None) -> list[str]:
        """Those of these settings that differ from their defaults, as overrides name them."""
        default = default or DataOptions()
        return [f"data.{name}" for name in names if getattr(self, name) != getattr(default, name)]

    def refuse(self, names: Sequence[str], reason: str) -> None:
        if changed := self.changed(names):
            raise ValueError(f"Leave out {' and '.join(changed)}: {reason}")

    def table(self, root: Path | None = None) -> Path:
        """The file that `csv` names, in the root or from the working folder."""
        root = root or self.folder
        named = Path(str(self.csv)).expanduser()
        path = root / named if (root / named).is_file() else named.absolute()
        if not path.is_file():
            raise ValueError(f"There is no file {self.csv} here or in {root}. Correct data.csv.")
        return path

    def with_splits_file(self, path: Path) -> "DataOptions":
        names_table = self.folder.is_file() and self.folder.suffix.casefold() not in (".zip", ".npz")
        return replace(self, csv=path, root=self.folder.parent if names_table else self.root)

    def for_other_images(self, **changes: Any) -> "DataOptions":
        """Options that read pixels as these do, with nothing of this set's own layout or split."""
        kept = "download", "download_timeout", "cache_dir", "cache_gb", "skip_unreadable", "batch_size"
        alike = DataOptions(
            **{name: getattr(self, name) for name in (*kept, "image_size", "channels", *READING_SETTINGS)}
        )
        return replace(alike, settled=True, **changes)
