"""Something that several images share, and that may be a patient's id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd

FEW = 5  # fewer values than this are seldom ids
MANY = 10  # this many groups are enough to split by, so grouping by mistake costs little
PLENTY = 30  # so many values are seldom sites, readers or types
_PIECE = re.compile(r"[^\W\d_]+|\d+")


def plain_id(key: str) -> str:
    """Returns one text for `P-001`, `p_01` and `P1`."""
    pieces = (piece.lstrip("0") or "0" for piece in _PIECE.findall(key.casefold()))
    return re.sub(r"(?<=[^\d ]) (?=\D)", "", " ".join(pieces)) or key


def in_one_spelling(keys: Sequence[str]) -> list[str]:
    """Each id gets the longest of its spellings, whatever the order of the images."""
    plain = {key: plain_id(key) for key in set(keys)}
    longest = {plain[key]: key for key in sorted(plain, key=lambda key: (len(key), key))}
    return [longest[plain[key]] for key in keys]


class Claim(IntEnum):
    """What the form of the values says by itself, before the labels and the pictures are asked."""

    PICTURES = 0  # an id only if the pictures say so
    EVIDENCE = 1  # an id if the labels or the pictures say so
    DOUBT = 2  # the same, and the run stops if they do not
    FORM = 3  # it is written as ids are
    NAMED = 4  # it is called a case, a lesion or a clip
    PATIENT = 5  # it is called a patient


@dataclass(eq=False)
class Candidate:
    keys: list[str]  # for each image; empty where it has none
    what: str  # as in "grouped by ...", with no id in it
    claim: Claim
    title: str = ""  # of its column, if it is one
    is_number: bool = True  # words may as well be subtypes
    across_splits: list[str] | None = None  # the keys without their split, where each split numbers from 1
    may_widen: bool = True  # whether it may replace a finer id, as a patient does a study
    is_measure: bool = False  # a size or a place shows in the pictures, so only the labels speak for it

    @property
    def is_column(self) -> bool:
        return bool(self.title)

    @cached_property
    def codes(self) -> np.ndarray:
        """A number for each key, or -1. Case does not matter."""
        return pd.factorize(np.array([key.casefold() or None for key in self.keys], object))[0]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def is_handful(self) -> bool:
        """Sites, years and readers are few, and each has many images."""
        return len(self.sizes) < MANY and self.sizes.sum() > MANY * len(self.sizes)

    @cached_property
    def digits(self) -> float:
        """How many a key usually has."""
        return float(np.median([sum(map(str.isdigit, key)) for key in set(self.keys) - {""}]))

    def contains(self, other: "Candidate") -> bool:
        """Whether the other's groups lie within these, for the images that have both. A few may be mistyped."""
        both = (self.codes >= 0) & (other.codes >= 0)
        pairs = np.unique(np.stack([other.codes[both], self.codes[both]]), axis=1)
        return pairs.shape[1] <= 1.05 * len(np.unique(pairs[0]))
