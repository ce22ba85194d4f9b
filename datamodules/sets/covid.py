"""The COVID-19 Radiography Database (Chowdhury et al., 2020; Rahman et al., 2021)."""

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from datamodules.discover.decoding import decode_files
from datamodules.discover.listing import FileRow
from datamodules.earlier.readers import reader_for
from datamodules.manifest import Manifest
from datamodules.options import Augmentation, DataOptions
from datamodules.read.archives import open_zip, unpacked
from datamodules.read.files import entries, find_images, subfolders
from datamodules.sets import register_set
from datamodules.sets.download import download, fetch_kaggle

log = logging.getLogger(__name__)

PUBLISHED = {"COVID": 3616, "Lung_Opacity": 6012, "Normal": 10192, "Viral Pneumonia": 1345}


def _key(name: str) -> str:
    return re.sub(r"[ _-]", "", name).casefold()


def _class_folders(folder: Path, depth: int = 3) -> dict[str, Path] | None:
    """The four class folders, wherever they lie together."""
    try:
        below = {_key(child.name): child for child in subfolders(folder)}
    except OSError:
        return None
    if all(_key(name) in below for name in PUBLISHED):
        return {name: below[_key(name)] for name in PUBLISHED}
    found = (_class_folders(child, depth - 1) for child in below.values() if depth)
    return next((folders for folders in found if folders), None)


def _members(path: Path) -> int:
    """How many files the archive has, if it is this set."""
    try:
        with open_zip(path) as archive:
            names = archive.namelist()
    except ValueError:
        if re.search("covid|archive", path.name, re.IGNORECASE):
            raise
        return 0
    folders = {_key(part) for name in names for part in re.split(r"[/\\]", name)[:-1]}
    return len(names) if all(_key(name) in folders for name in PUBLISHED) else 0


def _archive(root: Path) -> Path | None:
    files = entries(root) if root.is_dir() else [root]
    sizes = {file: _members(file) for file in files if file.suffix.casefold() == ".zip" and file.is_file()}
    return max((file for file in sizes if sizes[file]), key=sizes.__getitem__, default=None)


@register_set("covid", augment=Augmentation(shift=1, blur=0.6, sharpen=0.5, resolution=0.1, gamma=0.1))
def covid(options: DataOptions) -> Manifest:
    root = options.folder
    download(
        options,
        root,
        partial(fetch_kaggle, options.kaggle_dataset, options.download_timeout),
        lambda: _class_folders(root) or _archive(root),
        f"the zip from https://www.kaggle.com/datasets/{options.kaggle_dataset}, or its four class folders,",
    )
    folders = _class_folders(root)
    if folders is None and (archive := _archive(root)):
        folders = _class_folders(unpacked(archive, options))
    if folders is None:
        raise ValueError(f"The archive in {root} lacks the folders {', '.join(PUBLISHED)}. Check data.kaggle_dataset.")
    labels = {
        path: name
        for name, folder in folders.items()
        for path in find_images(folder)
        if path.parent.name.casefold() != "masks"
    }
    counts = Counter(labels.values())
    if counts != PUBLISHED:
        comparison = ", ".join(f"{name} {counts[name]:,} of {count:,}" for name, count in PUBLISHED.items())
        log.warning(f"These are not the published class counts ({comparison}): do not compare with the paper's scores.")
    grey = replace(options, channels=options.channels or 1)
    rows = [FileRow(path, name) for path, name in labels.items()]
    return replace(decode_files(rows, grey, reader_for(options)), val_fraction=0.095)
