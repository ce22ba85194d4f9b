"""The table of a set's images that a user can open."""

import numpy as np
import pandas as pd

from datamodules.source import MANIFEST_COLUMNS, REASON, Source


def _copy_keys(source: Source, copies: np.ndarray) -> list[str]:
    """A key comes from the pictures, so it survives renaming."""
    least = np.full(len(copies), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, copies, source.digests.astype(np.uint64))
    sizes = np.bincount(copies)
    return [f"copy-{least[family]:016x}" if sizes[family] > 1 else "" for family in copies.tolist()]


def list_images(source: Source, copies: np.ndarray) -> pd.DataFrame:
    """The manifest without `split`. Every cell is text."""
    count = len(source.labels)
    groups = [None] * count if source.groups is None else source.groups
    patients = source.patients or [None] * count
    columns = {
        "path": [source.name_of(row) for row in range(count)],
        "label": [source.classes[label] for label in source.labels.tolist()],
        "group": [str(group or patient or "") for group, patient in zip(groups, patients, strict=True)],
        "copies": _copy_keys(source, copies),
    }
    for title, cells in source.columns.items():
        while title in columns or title in MANIFEST_COLUMNS or (title == REASON and not source.from_run):
            title = f"table_{title}"
        columns[title] = list(cells)
    # Arrow's strings cannot hold a file name that is not valid Unicode.
    return pd.DataFrame(columns, dtype=object)
