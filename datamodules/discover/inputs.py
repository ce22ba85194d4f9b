"""What a user passes from Python or as `input=`: paths, DataFrames and images in memory."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from datamodules.discover.arrays import as_scan, is_pair
from datamodules.discover.contents import list_samples
from datamodules.discover.locator import Locator
from datamodules.options import DataOptions
from datamodules.read.cache import cache_folder
from datamodules.read.depth import check_size
from datamodules.read.files import find_images
from datamodules.read.frames import Cutting, Frame
from datamodules.read.image import ImageReader, Scan
from datamodules.read.sheets import JSON_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, format_of, read_sheets
from datamodules.source import Source


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_files(data: Any) -> bool:
    return is_path(data) or isinstance(data, pd.DataFrame)


def _existing(path: Any) -> Path:
    if not (path := Path(path).expanduser()).exists():
        raise ValueError(f"There is no file or folder {path}. Correct the path.")
    return path


def is_table(path: Path) -> bool:
    return path.is_file() and format_of(path) in (*TEXT_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)


def file_column(frame: pd.DataFrame) -> Any:
    for title, cells in frame.items():
        if any(is_path(cell) and os.path.isfile(os.path.expanduser(cell)) for cell in cells.head(100)):
            return title
    raise ValueError("No column of the DataFrame has paths of files. Give them in full, or from the working folder.")


def options_for_files(data: Any, options: DataOptions) -> DataOptions:
    """The options that read a folder, a table or a DataFrame. A DataFrame is saved in the cache, as any other table."""
    if isinstance(data, pd.DataFrame):
        frame = data if data.index.name is None else data.reset_index()
        root = options.root
        if root is None:
            title = file_column(frame)
            frame = frame.copy()
            frame[title] = frame[title].map(lambda cell: str(Path(cell).expanduser().absolute()), na_action="ignore")
            root = os.path.commonpath(list(map(os.path.dirname, frame[title].dropna())))
        content = frame.to_csv(index=False).encode()
        table = cache_folder(options) / f"DataFrame-{hashlib.sha256(content).hexdigest()[:12]}.csv"
        if not table.exists() or table.read_bytes() != content:
            table.write_bytes(content)
        return replace(options, name="folder", root=root, csv=table)
    path = _existing(data).absolute()
    if path.is_file() and path.suffix.casefold() not in (".zip", ".npz"):
        return replace(options, name="folder", root=options.root or path.parent, csv=path)
    if options.root is not None:
        raise ValueError("Both data.root and the input name a folder of images. Leave data.root out.")
    return replace(options, name="folder", root=path)


class InputImage(NamedTuple):
    """An image that needs no label, and has not been read yet."""

    name: str
    content: Any  # a Path, a Scan, or an image in memory
    series: Sequence[Path] = ()  # the DICOM files that the path stands for

    @classmethod
    def of(cls, source: Source, row: int) -> "InputImage":
        if source.paths:
            return cls(source.name_of(row), source.paths[row], source.series.get(source.paths[row], ()))
        if (store := source.frames) is None or not (ids := range(store.starts[row], store.starts[row + 1])):
            return cls(source.name_of(row), source.images[row])
        pictures = (store.pixels[at].transpose(1, 2, 0).squeeze() for at in ids)
        frames = [Frame(own, *store.facts[at].tolist()[:3]) for at, own in zip(ids, pictures, strict=True)]
        return cls(source.name_of(row), Scan.of(frames))

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    def scan(self, reader: ImageReader) -> Scan:
        if self.path:
            return reader.scan(self.path, self.series)
        return self.content if isinstance(self.content, Scan) else as_scan(self.content, Cutting.of(reader))

    def picture(self, reader: ImageReader) -> Image.Image:
        scan = self.scan(reader)
        check_size(1, 1, len(scan.frames))
        return scan.picture


def _files_in_table(table: Path) -> list[Path]:
    """The cells of the column that names the most images. One that names none is kept, and reported as unreadable."""
    locator = Locator(table.parent, lambda: list(find_images(table.parent)))
    rows = [record.cells for sheet in read_sheets(table, locator.knows)[:1] for record in sheet.records]
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    found = [[locator.find(cell, table.parent) if cell else [] for cell in column] for column in columns]
    merits = [len({files[0] for files in column if len(files) == 1}) for column in found]
    if not any(merits):
        raise ValueError(f"No column of {table} names images. Give their paths in full, or from the table's folder.")
    best = int(np.argmax(merits))
    cells = itertools.dropwhile(lambda pair: not pair[1], zip(columns[best], found[best], strict=True))  # the header
    return [files[0] if len(files) == 1 else table.parent / cell for cell, files in cells if cell]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return _files_in_table(path) if is_table(path) else [path]
    if not (files := list_samples(path)):
        raise ValueError(f"{path} holds no images. Give a folder of PNG, JPEG, TIFF, BMP, WebP, DICOM or NIfTI files.")
    return files


def list_inputs(data: Any) -> Iterator[InputImage]:
    """The images of any input, with or without labels. A folder's masks, scout views and the like are left out."""
    if isinstance(data, pd.DataFrame):
        paths = (Path(cell).expanduser() for cell in data[file_column(data)].fillna("(no path)"))
        return (InputImage(str(path), path) for path in paths)
    is_one_image = getattr(data, "ndim", 0) == 2 or (getattr(data, "ndim", 0) == 3 and data.shape[-1] in (1, 3))
    if is_path(data) or isinstance(data, Image.Image) or is_one_image:
        data = [data]
    items = data[0] if is_pair(data) else data
    if isinstance(items, Iterator | pd.Series):  # such as the result of `glob`
        items = list(items)
    if not len(items):
        raise ValueError("The input holds no images.")
    if is_path(items[0]):
        files = itertools.chain(*[_files(_existing(path)) for path in items])
        return (InputImage(str(path), path) for path in files)
    samples = map(items.__getitem__, range(len(items)))
    return (InputImage(f"image {row}", own[0] if isinstance(own, tuple) else own) for row, own in enumerate(samples))
