"""What lies under a root: images, tables, and files that are no samples."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.discover.masks import find_masks
from datamodules.discover.non_samples import MASK, NO_IMAGE, count_non_samples, find_non_samples
from datamodules.read.files import entries, is_sample, subfolders, walk
from datamodules.read.sheets import JSON_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, format_of

log = logging.getLogger(__name__)

MARKUP_SUFFIXES = ".xml", ".yaml", ".yml", ".arff"  # not read as tables, but they can be searched for images' names
BINARY_SUFFIXES = ".parquet", ".feather", ".arrow", ".sav", ".dta", ".sas7bdat", ".rds", ".rdata", ".numbers", ".xlsb"
_PLAIN_SUFFIXES = *TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".jsonl"
_MOST_TABLES = 30  # in one folder; more are a file for each image


class Contents(NamedTuple):
    root: Path
    images: list[Path]  # with the scout views and screenshots, which may be a class
    non_samples: dict[Path, str]  # and what each is
    tables: list[Path]
    masks: Mapping[Path, Sequence[Path]] = {}  # the label maps of each scan that has any


def _may_be_table(path: Path) -> bool:
    is_prose = re.match(r"readme|licen[cs]e|attribution|citation|requirements|(md5|sha\d*)sums?|~\$", path.name, re.I)
    return format_of(path) in (*_PLAIN_SUFFIXES, *JSON_SUFFIXES, *MARKUP_SUFFIXES, *BINARY_SUFFIXES) and not is_prose


def survey(root: Path) -> Contents:
    files = list(walk(root))
    runs = {file.parent for file in files if file.name == "run.json" and file.with_name("config.yaml").exists()}
    if runs := runs - {root}:  # our own figures and tables
        files = [file for file in files if runs.isdisjoint(file.parents)]
    tables = [file for file in files if _may_be_table(file) and file.is_file()]
    pictures = [file for file in files if not _may_be_table(file) and is_sample(file)]
    non_samples = find_non_samples(pictures)
    masks = find_masks(root, [path for path in pictures if path not in non_samples])
    non_samples |= {path: MASK for path in pictures if path in masks.files}
    stems = {picture.stem for picture in pictures}
    if sum(table.stem in stems for table in tables) > 2:
        tables = [table for table in tables if table.stem not in stems]
    crowds = Counter(table.parent for table in tables)
    return Contents(
        root,
        [picture for picture in pictures if non_samples.get(picture) not in (MASK, NO_IMAGE)],
        non_samples,
        [table for table in tables if crowds[table.parent] <= _MOST_TABLES or table.parent == root],
        masks.of_scan,
    )


def list_samples(contents: Contents) -> list[Path]:
    """Returns the images without masks, DICOM reports, scout views and screenshots. The log says how many those are."""
    samples = [path for path in contents.images if path not in contents.non_samples] or contents.images
    kept = set(samples)
    if left_out := {path: kind for path, kind in contents.non_samples.items() if path not in kept}:
        log.info(count_non_samples(left_out))
    return samples


def unwrap(folder: Path) -> Path:
    """An archive's content, without the folders that only wrap it."""

    def has_table(place: Path) -> bool:
        return any(_may_be_table(entry) and format_of(entry) in _PLAIN_SUFFIXES for entry in entries(place))

    while len(below := subfolders(folder)) == 1 and not has_table(folder):
        if not (subfolders(below[0]) or has_table(below[0])):
            break
        folder = below[0]
    return folder


def may_be_needed(path: Path) -> bool:
    """Whether a file of an archive that is no image may label the images, or mark a folder as a run's."""
    return _may_be_table(path) or path.name == "config.yaml"
