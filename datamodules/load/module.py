"""Any input as a LightningDataModule."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule

from datamodules.discover.arrays import ARRAYS, is_pair, read_arrays
from datamodules.discover.groups.finding import describe_groups
from datamodules.discover.groups.given import rule_of_groups
from datamodules.discover.inputs import is_files, options_for_files
from datamodules.load.batches import Split, TrainingBatches
from datamodules.load.covariates import Cells, find_covariates
from datamodules.manifest import by_file, by_sample, list_images, users_titles, with_splits
from datamodules.options import FOLDER_SETTINGS, READING_SETTINGS, TABLE_SETTINGS, Augmentation, DataOptions
from datamodules.read.frames import is_small_cube
from datamodules.remarks import LeftOut
from datamodules.samples import SampleIndex, with_samples
from datamodules.sets import load_source
from datamodules.source import (
    CALIBRATION,
    EXCLUDED,
    REASON,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    UNUSED,
    VAL,
    Source,
)
from datamodules.split.audit import (
    audit_classes,
    audit_findings,
    audit_shares,
    audit_ties,
    crossing_rows,
    describe_leaks,
)
from datamodules.split.copies import find_copies
from datamodules.split.parts import find_units, label_keys, make_splits, subsample

# What a checkpoint keeps of the options: enough to read images alike, and to find the same split again.
STORED_OPTIONS = (
    *("name", "keep_leaks", "skip_unreadable", "exclude_classes", "train_size", "dicom_groups", "near_copies"),
    *("val_fraction", "test_fraction", "calibration_fraction", "split_seed", "format1_listing", "sample", "covariates"),
    *READING_SETTINGS,
    *TABLE_SETTINGS,
    *FOLDER_SETTINGS,
)
_NOT_OF_THE_SPLIT = {"same_patients", "augment", "batch_size", "class_weighting"}
_MOST_PATHS_FOR_A_RULE = 2000


def _load_with(load: Callable[[DataOptions], Source], changes: dict[str, Any], options: DataOptions) -> Source:
    return replace(load(options), **changes)


class ImageDataModule(LightningDataModule):
    """Labelled images of any kind, grouped, split and batched.

    Args:
        options: Which data set to use, and how to read and split it.
        seed: Orders and augments the batches. The split depends only on the images and `options.split_seed`.
        data: Your own images, in place of a named data set: a folder, a table, a DataFrame with a column of paths,
            a pair (images, labels), or a torch Dataset of (image, label).
        val: Validation images for a pair or a Dataset. By default they are held out of `data`.
        groups: The column of patients in a table. For a pair or a Dataset, each image's patient; of `val` if given.
        classes: For a pair or a Dataset whose labels are numbers, the names that these stand for.
    """

    def __init__(
        self,
        options: DataOptions | None = None,
        seed: int = 0,
        *,
        data: Any = None,
        val: Any = None,
        groups: Any = None,
        classes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(options, DataOptions | None):
            raise ValueError("The first argument is a DataOptions. Pass images as in ImageDataModule(data='scans').")
        self.options = options or DataOptions()
        self.seed = seed
        self._load: Callable[[DataOptions], Source] = load_source
        self.holds_small_volumes = is_pair(data) and is_small_cube(np.shape(data[0][0]))  # files say so themselves
        if is_files(data):
            if val is not None or not isinstance(groups, str | None):
                raise ValueError("For files, groups is the title of a column, and a column `split` replaces val.")
            columns = replace(self.options.columns, group=groups or self.options.columns.group)
            self.options = options_for_files(data, replace(self.options, columns=columns))
        elif data is not None:
            self.options = replace(self.options, name=ARRAYS)
            self._load = partial(read_arrays, data=data, val=val, groups=groups, names=classes)
        elif val is not None or groups is not None:
            raise ValueError("val and groups belong to your own images. Pass those as data.")

    def _without(self, *kept: str) -> Self:
        """A copy that has forgotten what it worked out, except for these properties."""
        other = copy.copy(self)
        for name in set(vars(self)) - set(kept):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        return other

    def with_options(self, **changes: Any) -> Self:
        """A copy with other options. It reads the images again only if it must."""
        options = replace(self.options, **changes)
        changed = {name for name in changes if getattr(options, name) != getattr(self.options, name)}
        if options.side == self.options.side:
            changed.discard("image_size")
        if "source" in vars(self) and options.channels == self.channels:
            changed.discard("channels")
        other = copy.copy(self) if changed <= _NOT_OF_THE_SPLIT else self._without()
        other.options = options
        return other

    def with_split(self, names: Sequence[str] | np.ndarray, reasons: np.ndarray | None = None) -> Self:
        """A copy in which each image is in the split of this name, as if a run's splits.csv were given."""
        columns = self.listing[users_titles(self.listing)].to_dict("list")
        columns |= {} if reasons is None else {REASON: list(reasons)}
        changes: dict[str, Any] = {"splits": pd.Index(SPLIT_NAMES).get_indexer(names), "from_run": True}
        changes["columns"] = columns
        other = self._without("copies", "units")
        other.source = replace(self.source, **changes)
        other._load = partial(_load_with, self._load, changes)
        return other

    def excluding(self, reasons: np.ndarray) -> Self:
        """A copy without the images that have a reason."""
        names = np.where(reasons != "", SPLIT_NAMES[EXCLUDED], self.manifest["split"])
        return self.with_split(names, np.where(reasons != "", reasons, self._division[1])) if any(reasons) else self

    @cached_property
    def source(self) -> Source:
        source = self._load(self.options)
        source.remarks.note(describe_groups(source, self.options, with_example=True))
        return with_samples(source, self.options) if len(source.labels) else source

    @cached_property
    def samples(self) -> SampleIndex:
        return SampleIndex(self.source)

    @property
    def has_frames(self) -> bool:
        """Whether a sample may have several."""
        return self.source.samples is not None

    @property
    def has_findings(self) -> bool:
        return self.source.marks is not None

    @property
    def unit(self) -> str:
        """What gets an answer, in the plural."""
        return "samples" if self.has_frames else "images"

    @cached_property
    def covariates(self) -> Cells:
        """For each row."""
        titles = find_covariates(self.options.covariates, self.source.columns)
        return {name: self.source.columns[title] for name, title in titles.items()}

    @property
    def grouping(self) -> str:
        """One line that says what the images were grouped by, with an example, or that no patients were found."""
        return describe_groups(self.source, self.options, with_example=True)

    @property
    def anonymous_grouping(self) -> str:
        """The same line without any id or file name, for the methods and for uploads."""
        return describe_groups(self.source, self.options, with_example=False)

    @cached_property
    def classes(self) -> list[str]:
        """The names of the classes, or of the findings."""
        source = self.source
        if self.has_findings:
            self.options.refuse(["exclude_classes"], "the data set has findings. Choose them with data.findings.")
            return list(source.findings)
        excluded = list(self.options.exclude_classes)
        for name in excluded:
            if name not in source.classes:
                known = ", ".join(source.classes)
                raise ValueError(f"data.exclude_classes names {name!r}, but the classes are {known}.")
        if source.splits is not None:  # a run's splits.csv may set whole classes aside
            aside = np.asarray(source.splits) >= EXCLUDED
            excluded += [source.classes[label] for label in np.setdiff1d(source.labels[aside], source.labels[~aside])]
        classes = [name for name in source.classes if name not in excluded]
        if len(classes) < 2:
            raise ValueError(
                f"A classifier needs at least two classes, and there is only one class or none: {classes}. "
                "Set data.root to the folder that holds a folder for each class, or name a table with data.csv."
            )
        return classes

    @property
    def kept_labels(self) -> list[int]:
        """Those of `source.labels` that are in use."""
        source = self.source
        names = source.classes if self.has_findings else self.classes
        return [at for at, name in enumerate(source.classes) if name in names]

    @property
    def finds_near_copies(self) -> bool:
        return not self.source.public if self.options.near_copies is None else self.options.near_copies

    @cached_property
    def copies(self) -> np.ndarray:
        """An int for each image, equal for copies of one picture."""
        return self.samples.tie_copies(find_copies(self.source, self.finds_near_copies, self.options))

    @cached_property
    def units(self) -> np.ndarray:
        """An int for each image, equal for images that groups or copies tie together."""
        return find_units(self.source, self.copies)

    @cached_property
    def _division(self) -> tuple[np.ndarray, np.ndarray]:
        """For each image, its index in `SPLIT_NAMES`, and why it is excluded as a leak, if it is."""
        source, options = self.source, self.options
        kept = self.kept_labels
        if not len(source.labels):
            raise ValueError(f"No image under {options.folder} can be read. Check data.root.")
        as_published = source.public and not options.near_copies and options.csv is None
        leads, of_leads = self.samples.leads, self.samples.of_leads()
        parts = np.zeros(len(source.labels), int)
        needed = [] if self.has_findings else kept  # a rare finding is named, and stops nothing
        parts[leads] = make_splits(of_leads, leads if as_published else self.units[leads], options, needed)
        parts = parts[self.samples.lead]
        is_kept = np.isin(source.labels, kept)
        parts[~is_kept] = np.where(np.isin(parts[~is_kept], [TEST, EXCLUDED]), EXCLUDED, UNUSED)
        stored = self.listing.get(REASON, "") if source.from_run else ""
        reasons = np.where(is_kept & (parts == EXCLUDED), stored, "").astype(object)
        parts[is_kept & (parts == EXCLUDED) & (reasons == "")] = UNUSED
        is_complete = source.has_complete_split
        if options.train_size:
            train = np.flatnonzero(parts[leads] == TRAIN)
            # A sample is rounded up for rare classes, and a run's splits.csv has been sampled already.
            is_sampled = source.from_run and 0 <= len(train) - options.train_size < len(kept)
            sample = (
                train
                if is_sampled and is_complete
                else subsample(of_leads, train, options.train_size, options.split_seed)
            )
            parts[self.samples.rows_of(leads[np.setdiff1d(train, sample)])] = UNUSED
        if source.splits is not None and not (options.keep_leaks or (source.public and not options.near_copies)):
            crossing = crossing_rows(self.copies, self.units, parts)
            lost = set(parts[crossing != ""]) - set(parts[crossing == ""])
            for part in lost & {VAL, TEST}:
                raise ValueError(
                    f"Every {SPLIT_NAMES[part]} image of the given split has its patient or a copy in an earlier part, "
                    "so none can be scored. Pass data.columns.split=none for a new split, or use task=study."
                )
            reasons[crossing != ""], parts[crossing != ""] = crossing[crossing != ""], EXCLUDED
        if any(reasons):
            source.remarks.warn(describe_leaks(reasons))
        for part in [VAL] if is_complete or not options.test_fraction else [VAL, TEST]:
            if part not in parts:
                name = SPLIT_NAMES[part]
                raise ValueError(f"No {name} image is left. Add {name} images, or shorten data.exclude_classes.")
        if not source.public or options.near_copies:
            audit_ties(source, self.copies, self.units, parts)
        audit_findings(source, parts) if self.has_findings else audit_classes(source, parts, kept)
        audit_shares(source, options)
        return parts, reasons

    @cached_property
    def splits(self) -> dict[str, Split]:
        """`train`, `val`, `calibration` and `test`, and the test images of any excluded class as `excluded`."""
        source = self.source
        order = self.samples.leads
        is_own = (source.paths and not source.public) or self.options.name == ARRAYS
        if is_own and not self.options.format1_listing:  # so that renaming files leaves every batch as it was
            order = order[np.lexsort([source.labels[order], self.samples.digests[order]])]
        labels = source.marks
        if labels is None:
            labels = pd.Index(self.classes).get_indexer(source.classes)[source.labels]
        splits = {}
        parts, reasons = self._division
        for part in TRAIN, VAL, CALIBRATION, TEST, EXCLUDED:
            rows = order[(parts[order] == part) & (reasons[order] == "")]
            splits[SPLIT_NAMES[part]] = self.split_of(rows, labels[rows])
        return splits

    def split_of(self, leads: np.ndarray, labels: np.ndarray) -> Split:
        samples = self.samples if self.has_frames or self.covariates else None
        return Split(self.source.images, leads, torch.tensor(labels).long(), self.units, samples, self.covariates)

    @property
    def channels(self) -> int:
        return int(self.source.images.shape[1])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any picture, label or split, but not with where the files lie."""
        digest = hashlib.sha256()
        for split in self.splits.values():
            digest.update(np.sort(self.samples.digests[split.rows] + label_keys(split.labels.numpy())).tobytes())
            digest.update(b"|")
        return digest.hexdigest()[:16]

    @cached_property
    def listing(self) -> pd.DataFrame:
        """The manifest without `split`. It needs no split, so it serves any number of images and classes."""
        return list_images(self.source, self.copies)

    @cached_property
    def manifest(self) -> pd.DataFrame:
        """A row for each file or DICOM series, indexed by its row in `source.images`. The user's columns are last."""
        table = with_splits(self.listing, np.array(SPLIT_NAMES, object)[self._division[0]])
        return table.assign(**{REASON: self._division[1]}) if any(self._division[1]) else table

    def by_sample(self, table: pd.DataFrame) -> pd.DataFrame:
        """The listing or a manifest with a row for each sample, indexed by its first row."""
        return by_sample(table, self.samples, self.units)

    def by_file(self, table: pd.DataFrame) -> pd.DataFrame:
        """A manifest as splits.csv has it."""
        return by_file(table, self.source)

    @property
    def left_out(self) -> pd.DataFrame:
        """The files that were found and are not in the manifest: `path`, `reason` and `detail`."""
        return pd.DataFrame(self.source.remarks.left_out, columns=list(LeftOut._fields), dtype=object)

    @property
    def notes(self) -> list[str]:
        """What has been understood so far, such as the columns that are used. It may name files."""
        return list(self.source.remarks.notes)

    @property
    def warnings(self) -> list[str]:
        """What has been warned of so far, naming no file. Splitting adds to it."""
        return list(self.source.remarks.warnings)

    def origin(self) -> dict[str, Any]:
        """What a checkpoint records of its data, as plain types and with no path."""
        options = asdict(self.options) | {"guessed_depth": self.source.guessed_depth}
        return {name: options[name] for name in STORED_OPTIONS} | {"fingerprint": self.fingerprint}

    def rule_of_groups(self) -> dict[str, Any]:
        """The option that finds these groups in the paths, if one does."""
        source, few = self.source, slice(_MOST_PATHS_FOR_A_RULE)
        if not (source.paths and source.groups and any(source.groups[few])):
            return {}
        some = replace(source, paths=source.paths[few], groups=source.groups[few], labels=source.labels[few])
        return rule_of_groups(some, self.options.folder)

    def place(self) -> dict[str, Any]:
        """`root` and `csv`, in a form that holds from any working folder."""
        root, csv = self.options.folder, self.options.csv
        is_in_root = csv is None or (root / Path(csv).expanduser()).is_file()
        return {"root": str(root), "csv": csv and str(csv if is_in_root else Path(csv).expanduser().absolute())}

    @property
    def title(self) -> str:
        return self.options.folder.name if self.options.name == "folder" else self.options.name

    @property
    def leaks(self) -> int:
        """How many samples are excluded as leaks."""
        return int(np.count_nonzero(self._division[1][self.samples.leads] != ""))

    @property
    def fitted_rows(self) -> np.ndarray:
        """Those that training or calibration use."""
        return self.samples.rows_of(np.concatenate([self.splits[own].rows for own in ("train", "val", "calibration")]))

    def class_counts(self, split: str) -> torch.Tensor:
        """The samples of each class, or with each finding."""
        labels = self.splits[split].labels
        return (labels > 0).sum(0) if self.has_findings else labels.bincount(minlength=len(self.classes))

    def describe(self) -> str:
        names = "train", "val", "calibration", "test"
        sizes = ", ".join(f"{self.splits[name].size:,} {name}" for name in names)
        totals = torch.stack([self.class_counts(name) for name in names]).sum(0).tolist()
        counts = ", ".join(f"{name} ({count:,})" for name, count in zip(self.classes, totals, strict=True))
        return f"{self.title}: {sizes} {self.unit}. {'Findings' if self.has_findings else 'Classes'}: {counts}."

    def train_dataloader(self) -> TrainingBatches:
        batches = self.splits["train"], self.options.batch_size, self.options.augment or Augmentation(), self.seed
        if self.trainer is None:
            return TrainingBatches(*batches, torch.device("cpu"))
        trainer = self.trainer
        return TrainingBatches(*batches, trainer.strategy.root_device, trainer.global_rank, trainer.world_size)

    def val_dataloader(self) -> Split:
        """Every process sees all of it: sharing it out would pad it with repeats."""
        return self.splits["val"]

    def test_dataloader(self) -> Split:
        return self.splits["test"]
