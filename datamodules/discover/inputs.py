"""What a user passes from Python or as `input=`: paths, DataFrames and images in memory."""

import hashlib
import itertools
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from datamodules.discover.label_maps import LABEL_LOOKS, Look, see
from datamodules.options import ARRAYS, DataOptions
from datamodules.read.cache import cache_folder
from datamodules.read.image import ImageReader
from datamodules.read.sheets import JSON_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, Record, Sheet, format_of

_FILES_SEEN = 5


class Files(NamedTuple):
    """The files of an input, before any is opened."""

    root: Path
    table: Path | Sheet | None = None  # Without one that is named, all that lie with the images are read.
    named: Sequence[Path] | None = None  # These stand in for the files under the root.
    follows_table: bool = False  # whether each row of the table is a row of the manifest, in its order
    as_written: Path | None = None  # the root as the user wrote it


class Arrays(NamedTuple):
    """Images in memory, with the arguments of `ImageDataModule` that belong to them."""

    data: Any
    val: Any = None
    groups: Any = None
    classes: Sequence[str] = ()


@dataclass(frozen=True)
class Precedent:
    """How a model's training images were understood. New images are understood alike, and need no labels."""

    reader: ImageReader
    takes_frames: bool = False
    classes: Collection[str] = ()  # A folder of such a name is no patient's.
    group_rule: Mapping[str, Any] = field(default_factory=dict)  # the option that finds its patients in paths
    columns: Mapping[str, Any] = field(default_factory=dict)  # the columns that the user named in training


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_files(data: Any) -> bool:
    return is_path(data) or isinstance(data, pd.DataFrame)


def is_pair(data: Any) -> bool:
    """(images, labels), and not a list of two images or of two samples."""
    is_two = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple)
    if not is_two or np.ndim(data[1]) == 0:
        return False
    are_marks = np.ndim(data[1]) == 2 and len(data[0]) == len(data[1]) and np.ndim(data[0][0]) > 1
    return are_marks or math.prod(np.shape(data[1])) == len(data[1])


def existing(path: Any) -> Path:
    if not (path := Path(path).expanduser()).exists():
        raise ValueError(f"There is no file or folder {path}. Correct the path.")
    return path


def is_table(path: Path) -> bool:
    return path.is_file() and format_of(path) in (*TEXT_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)


def file_column(frame: pd.DataFrame) -> Any:
    """Returns the title of the first column of files. A column of masks gives way to one of scans."""
    paths = ((title, [cell for cell in cells.head(100) if is_path(cell)]) for title, cells in frame.items())
    files = {title: list(filter(os.path.isfile, map(os.path.expanduser, cells))) for title, cells in paths}
    if not (titles := [title for title in files if files[title]]):
        raise ValueError(
            "No column of the DataFrame has paths of files. Give them in full, or from the working folder."
        )

    def holds_masks(title: Any) -> bool:
        return all(see(Path(file)).look in (Look.BLANK, *LABEL_LOOKS) for file in files[title][:_FILES_SEEN])

    return titles[0] if len(titles) == 1 else next(itertools.filterfalse(holds_masks, titles), titles[0])


def _with_absolute_paths(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Returns the frame with its named index as a column, and its column of files as that was written."""
    frame = frame.copy() if frame.index.name is None else frame.reset_index()
    written = frame[title := file_column(frame)]
    frame[title] = written.map(lambda cell: str(Path(cell).expanduser().absolute()), na_action="ignore")
    return frame, written


def common_folder(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.absolute().parent for path in paths]))


def _options_for_files(data: Any, options: DataOptions) -> DataOptions:
    """A DataFrame is saved in the cache, so that a model can find its training data again."""
    if isinstance(data, pd.DataFrame):
        frame, root = data if data.index.name is None else data.reset_index(), options.root
        if root is None:
            frame, written = _with_absolute_paths(data)
            root = common_folder([Path(cell).expanduser() for cell in written.dropna()])
        content = frame.to_csv(index=False).encode()
        table = cache_folder(options) / f"DataFrame-{hashlib.sha256(content).hexdigest()[:12]}.csv"
        if not table.exists() or table.read_bytes() != content:
            table.write_bytes(content)
        return replace(options, name="folder", root=root, csv=table)
    path = existing(data).absolute()
    if path.is_file() and path.suffix.casefold() not in (".zip", ".npz"):
        return replace(options, name="folder", root=options.root or path.parent, csv=path)
    if options.root is not None:
        raise ValueError("Both data.root and the input name a folder of images. Leave data.root out.")
    return replace(options, name="folder", root=path)


def labelled_input(
    options: DataOptions, data: Any, val: Any = None, groups: Any = None, classes: Sequence[str] = ()
) -> tuple[DataOptions, Arrays | None]:
    """Returns the options that read `data`, and the images themselves if they are in memory."""
    if is_files(data):
        if val is not None or not isinstance(groups, str | None):
            raise ValueError("For files, groups is the title of a column, and a column `split` replaces val.")
        columns = replace(options.columns, group=groups or options.columns.group)
        return _options_for_files(data, replace(options, columns=columns)), None
    if data is not None:
        return replace(options, name=ARRAYS), Arrays(data, val, groups, classes)
    if val is not None or groups is not None:
        raise ValueError("val and groups belong to your own images. Pass those as data.")
    return options, None


def _files_of_frame(data: pd.DataFrame) -> Files:
    frame, written = _with_absolute_paths(data)
    named = [Path(cell).expanduser() for cell in written.dropna()]
    cells = frame.astype(object).where(frame.notna(), "").map(str)
    rows = [list(map(str, frame.columns)), *cells.to_numpy().tolist()]
    root = common_folder(named)
    sheet = Sheet(root / "the DataFrame", [Record(line, row) for line, row in enumerate(rows, 1)])
    return Files(root, sheet, named, follows_table=True)


def new_input(data: Any, options: DataOptions) -> Files | Arrays:
    """Sorts anything that `predict` takes into files or images in memory."""
    if isinstance(data, pd.DataFrame):
        return _files_of_frame(data)
    is_one_image = getattr(data, "ndim", 0) == 2 or (getattr(data, "ndim", 0) == 3 and data.shape[-1] in (1, 3))
    if is_path(data) or isinstance(data, Image.Image) or is_one_image:
        data = [data]
    items = data[0] if is_pair(data) else data
    if isinstance(items, Iterator | pd.Series):  # such as the result of `glob`
        items = list(items)
    if not len(items):
        raise ValueError("The input holds no images.")
    if not is_path(items[0]):
        return Arrays(items)
    first, *others = paths = list(map(existing, items))
    if is_table(first) and not others:
        return Files(first.absolute().parent, first.absolute(), follows_table=True, as_written=first.parent)
    is_folder = first.is_dir() and not others
    root = first.absolute() if is_folder else common_folder([path / "_" if path.is_dir() else path for path in paths])
    table = None if options.csv is None else options.table(root)
    return Files(root, table, as_written=first) if is_folder else Files(root, table, paths)
