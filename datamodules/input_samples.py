"""New images as samples, with the ids and the columns of any table that lies with them. No label is needed."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from datamodules.discover.contents import survey
from datamodules.discover.discovery import Tables
from datamodules.discover.files import join_tables
from datamodules.discover.groups.finding import with_groups
from datamodules.discover.inputs import InputImage, file_column, is_path, is_table, list_inputs
from datamodules.discover.listing import ROW, Sample, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.series import join_series
from datamodules.load.covariates import find_covariates
from datamodules.options import BY_GROUP, BY_SERIES, NO_COLUMN, DataOptions
from datamodules.read.decoded import digests_of_ids
from datamodules.read.files import find_images
from datamodules.read.headers import read_header
from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.read.sheets import Record, Sheet
from datamodules.remarks import Remarks
from datamodules.samples import SampleIndex, joined, require_one_series
from datamodules.source import Source, patient_keys

log = logging.getLogger(__name__)

_EVIDENCE_SIDE = 16


class InputSample(NamedTuple):
    name: str
    scans: Sequence[InputImage]
    group: str = ""
    cells: Mapping[str, str] = {}  # the user's columns

    @classmethod
    def of(cls, index: SampleIndex, lead: int, group: str = "") -> "InputSample":
        source = index.source
        rows = [lead] if source.samples is None else sorted(index.rows[lead])
        cells = {title: own[0] for title, own in index.cells(source.columns, [lead]).items()}
        return cls(index.name_of(lead), [InputImage.of(source, row) for row in rows], group, cells)

    @property
    def path(self) -> str:
        return self.scans[0].name


@dataclass(frozen=True)
class Listing:
    """How a model's inputs are put together."""

    options: DataOptions  # `sample`, `covariates`, and what the user says of columns and groups
    classes: Collection[str] = ()  # a folder of such a name is no patient's
    usual_rule: Mapping[str, Any] = field(default_factory=dict)  # what finds the training patients in their paths
    usual_sample: bool = False  # whether `sample` is the training's, which new images need not have a column for


class _Thumbnails:
    """Stands in for a set's images. Only the few that the search for patients asks for are read."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            return ImageReader().fit(ImageReader().scan(self.samples[row].path).picture, _EVIDENCE_SIDE, 1).numpy()
        except UnreadableImage:
            return np.zeros((1, _EVIDENCE_SIDE, _EVIDENCE_SIDE), np.uint8)


def _sheet_of(frame: pd.DataFrame, root: Path) -> Sheet:
    frame = frame.copy() if frame.index.name is None else frame.reset_index()
    title = file_column(frame)
    frame[title] = frame[title].map(lambda cell: str(Path(cell).expanduser().absolute()), na_action="ignore")
    cells = frame.astype(object).where(frame.notna(), "").map(str)
    rows = [list(map(str, frame.columns)), *cells.to_numpy().tolist()]
    return Sheet(root / "the DataFrame", [Record(line, row) for line, row in enumerate(rows, 1)])


def _tables_with(data: Any, root: Path, files: Sequence[Path], options: DataOptions, remarks: Remarks) -> Tables:
    is_named = is_path(data) and is_table(Path(data).expanduser())
    tables = Tables(Locator(root, lambda: list(find_images(root)) if is_named else files), [], options, remarks)
    if isinstance(data, pd.DataFrame):
        tables.add(_sheet_of(data, root), is_named=True)
    elif is_named:
        tables.read(Path(data).expanduser().absolute(), is_named=True)
    elif options.csv is not None:
        tables.read(options.table(root), is_named=True)
    elif is_path(data) and Path(data).expanduser().is_dir() and options.use_tables:
        for path in survey(root).tables:
            tables.read(path)
    return tables


def _listed(data: Any, inputs: Sequence[InputImage], options: DataOptions) -> tuple[Path, list[Sample]]:
    """The folder that they share, and each file with what the tables say of it."""
    paths = [Path(image.name) for image in inputs]
    files = [path.absolute() for path in paths]
    given = Path(data).expanduser().absolute() if is_path(data) else None
    root = Path(os.path.commonpath([file.parent for file in files]))
    root = root if given is None else given if given.is_dir() else given.parent
    reading = replace(options, columns=replace(options.columns, label=NO_COLUMN, split=NO_COLUMN))
    try:
        tables = _tables_with(data, root, files, reading, remarks := Remarks())
        about = [roles for roles in tables.about_images if any(roles.files)]
    except ValueError as error:
        if options.covariates or options.csv or options.columns.choices():
            raise
        log.warning(f"The columns of a table are not kept: {error}")
        about = []
    if not (given and given.is_dir()):  # a table's rows may name several files each
        known = set(map(file_key, files))
        more = (path for roles in about for row in roles.files for path in row if file_key(path) not in known)
        paths += dict.fromkeys(more)
    samples = {file_key(path.absolute()): Sample(path.absolute(), "") for path in paths}
    if about:
        join_tables(list(samples.values()), about, reading, remarks)
    return root, [replace(samples[file_key(path.absolute())], path=path) for path in paths]


def _groups(samples: Sequence[Sample], root: Path, listing: Listing) -> list[str]:
    """Found as in training. Where the evidence is too thin without labels, the training's own rule is tried."""
    options = listing.options
    paths = [sample.path.absolute() for sample in samples]
    folders = [next((part for part in path.parent.parts[::-1] if part in listing.classes), "") for path in paths]
    labels, classes = pd.factorize(np.array(folders, object))
    ids = np.array([digests_of_ids(own.ids if (own := read_header(path)) else ["", "", ""]) for path in paths], "u8")
    titles = dict.fromkeys(title for sample in samples for title in sample.cells)
    source = Source(
        images=_Thumbnails(samples),  # type: ignore[arg-type]
        digests=np.arange(len(paths), dtype=np.uint64),
        labels=labels,
        classes=[name or "(none)" for name in classes],
        groups=[sample.group for sample in samples],
        paths=paths,
        patients=patient_keys(ids) if options.dicom_groups and options.find_groups else None,
        columns={title: [sample.cells.get(title, "") for sample in samples] for title in titles},
    )
    is_named = options.group_level or options.group_pattern or options.columns.group not in (None, NO_COLUMN)
    attempts = [(options, root)]
    if listing.usual_rule and options.find_groups and not is_named:
        attempts.append((replace(options, **listing.usual_rule), root.parent))
    for rule, below in attempts:
        try:
            if any(groups := with_groups(source, rule, below).groups or ()):
                return [group or "" for group in groups]
        except ValueError as error:
            if is_named:
                raise
            log.debug(error)
    return [""] * len(samples)


def _keys(samples: Sequence[Sample], groups: Sequence[str], listing: Listing) -> Sequence[str | None]:
    options = listing.options
    keys: Sequence[str | None] = [sample.sample for sample in samples]
    if any(keys) or not options.joins_files or options.sample == BY_SERIES:
        return keys
    if (options.sample == BY_GROUP or (listing.usual_sample and listing.usual_rule)) and any(groups):
        return groups
    if len(samples) > 1:
        what = "no patients were found" if options.sample == BY_GROUP else f"it has no column {options.sample!r}"
        raise ValueError(
            "The model answers for samples of several files, and it is not clear which ones belong together: "
            f"{what}. Give a table that says so, name another column with data.sample=, or pass data.sample=none."
        )
    return keys


def _of_files(data: Any, inputs: Sequence[InputImage], listing: Listing, is_pooled: bool) -> list[InputSample]:
    root, samples = _listed(data, inputs, listing.options)
    if is_pooled:
        samples = join_series(list({sample.path: sample for sample in samples}.values()), listing.options)
    is_alone = len(samples) == 1 and not samples[0].cells
    groups = [""] if is_alone else _groups(samples, root, listing)
    members: dict[str | int, list[int]] = defaultdict(list)
    for place, named in enumerate(_keys(samples, groups, listing) if is_pooled else [None] * len(samples)):
        members[named or place].append(place)
    titles = dict.fromkeys(title for sample in samples for title in sample.cells if title != ROW)
    found = []
    for key, places in members.items():
        own = [samples[place] for place in places]
        name = key if isinstance(key, str) else str(own[0].path)
        require_one_series(sum(bool(sample.series) for sample in own), f"The sample {name}")
        values = {title: {sample.cells.get(title, "") for sample in own} for title in titles}
        cells = {title: cell.pop() if len(cell) == 1 else joined(cell) for title, cell in values.items()}
        scans = [InputImage(str(sample.path), sample.path, sample.series) for sample in own]
        found.append(InputSample(name, scans, groups[places[0]], cells))
    return found


def list_input_samples(data: Any, listing: Listing, is_pooled: bool) -> Iterable[InputSample]:
    """For anything that `list_inputs` takes. Files are joined only for a model that `is_pooled`."""
    if hasattr(type(data), "splits"):  # an ImageDataModule, whose import would bring in Lightning
        groups = data.listing["group"]
        samples = [InputSample.of(data.samples, lead, groups[lead]) for lead in np.sort(data.splits["test"].rows)]
    else:
        data = data[0] if isinstance(data, list | tuple) and len(data) == 1 and is_path(data[0]) else data
        inputs = list_inputs(data)
        if (first := next(inputs)).path is None:
            find_covariates(listing.options.covariates, [])
            return (InputSample(image.name, [image]) for part in ([first], inputs) for image in part)
        samples = _of_files(data, [first, *inputs], listing, is_pooled)
    find_covariates(listing.options.covariates, samples[0].cells if samples else ())
    return samples
