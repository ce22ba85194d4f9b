"""The table of a set's images that a user can open."""

from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.samples import SampleIndex
from datamodules.source import MANIFEST_COLUMNS, MARK, REASON, SAMPLE, Source


def _copy_keys(source: Source, copies: np.ndarray) -> list[str]:
    """A key comes from the pictures, so it survives renaming."""
    least = np.full(len(copies), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, copies, source.digests.astype(np.uint64))
    sizes = np.bincount(copies)
    return [f"copy-{least[family]:016x}" if sizes[family] > 1 else "" for family in copies.tolist()]


def users_titles(table: pd.DataFrame) -> list[str]:
    """They follow `copies`. That is how a stored manifest tells our `sample` from a user's column of that name."""
    return list(table.columns[table.columns.get_loc("copies") + 1 :])


def list_images(source: Source, copies: np.ndarray) -> pd.DataFrame:
    """The manifest without `split`. Every cell is text."""
    count = len(source.labels)
    groups = [None] * count if source.groups is None else source.groups
    patients = source.patients or [None] * count
    columns = {"path": [source.name_of(row) for row in range(count)]}
    if source.samples is not None:
        columns[SAMPLE] = list(map(str, source.samples))
    columns["label"] = [source.label_of(row) for row in range(count)]
    if source.marks is not None:
        texts = np.array(["0", "1", ""], object)[source.marks]
        columns |= {MARK + name: list(own) for name, own in zip(source.findings, texts.T, strict=True)}
    columns["group"] = [str(group or patient or "") for group, patient in zip(groups, patients, strict=True)]
    columns["copies"] = _copy_keys(source, copies)
    for title, cells in source.columns.items():
        if title == SAMPLE and list(cells) == columns.get(SAMPLE):
            continue
        while title in columns or title in MANIFEST_COLUMNS or (title == REASON and not source.from_run):
            title = f"table_{title}"
        columns[title] = list(cells)
    # Arrow's strings cannot hold a file name that is not valid Unicode.
    return pd.DataFrame(columns, dtype=object)


def with_splits(listing: pd.DataFrame, names: np.ndarray) -> pd.DataFrame:
    table = listing.copy()
    table.insert(table.columns.get_loc("copies"), "split", names)
    return table


def by_sample(table: pd.DataFrame, index: SampleIndex, units: np.ndarray) -> pd.DataFrame:
    """A row for each sample of a manifest, indexed by its lead."""
    if len(index.leads) == len(index.lead):
        return table
    leads = index.leads[np.isin(index.leads, table.index)]
    cells = index.cells({title: table[title].to_dict() for title in ["group", *users_titles(table)]}, leads)
    # Samples that are tied through any of their files must share one key.
    copied = table["copies"][table["copies"] != ""]
    least = copied.groupby(units[copied.index]).min()
    has_copy = np.isin(leads, index.lead[copied.index])
    cells["copies"] = [least[units[lead]] if own else "" for lead, own in zip(leads, has_copy, strict=True)]
    rows = table.loc[leads].copy()
    for title, own in cells.items():
        rows[title] = pd.Series(own, leads, object)
    return rows


def by_file(table: pd.DataFrame, source: Source) -> pd.DataFrame:
    """As splits.csv has it: with a row for each file of a DICOM series."""
    if not source.series:
        return table
    files = table["path"].map(lambda path: [str(file) for file in source.series.get(Path(path), [path])])
    return table.assign(path=files).explode("path")
