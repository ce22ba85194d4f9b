"""The one label and the one split that the files of a sample share."""

from collections.abc import Collection, Sequence

import numpy as np

from datamodules.options import DataOptions
from datamodules.remarks import some
from datamodules.source import SPLIT_NAMES


def shared_label(labels: Collection[str], name: str, options: DataOptions) -> str:
    if len(labels) > 1 and options.finding is None:
        raise ValueError(
            f"{name} has files with different labels: {some(sorted(labels))}. Give them one label, or choose another "
            "data.sample. With a table, data.finding=NAME makes a sample positive if any of its files is."
        )
    return max(labels)  # a finding's `present` comes after its `absent`


def shared_marks(marks: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    """A finding is present if any file has it, and absent only if all are known to lack it."""
    marks = np.asarray(marks, np.int8)
    return np.where(marks.max(0) > 0, 1, marks.min(0))


def require_one_split(splits: Collection[int], name: str) -> None:
    if len(splits) > 1:
        raise ValueError(
            f"{name} has files in the splits {some(SPLIT_NAMES[part] for part in sorted(splits))}. Put them in one, "
            "or pass data.columns.split=none for a new split."
        )
