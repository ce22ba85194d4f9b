"""What people mean by the words in their tables and folders' names."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from datamodules.columns import CALIBRATION, EXCLUDED, TEST, TRAIN, UNUSED, VAL

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing", "holdout"], TEST),
}
_CELL_SPLITS = {**SPLIT_WORDS, "calibration": CALIBRATION, "excluded": EXCLUDED, "unused": UNUSED}
PATIENT_WORDS = {"patient", "pat", "subject", "subj", "sub", "participant", "person"}
ID_WORDS = "id", "uid", "no", "nr", "num", "number", "code", "name", "key"
STORAGE_WORDS = {  # A number after one of these counts files, and not people.
    *("images", "imgs", "scans", "files", "data", "dataset", "input", "dicom", "png", "jpg", "jpeg", "slice", "view"),
    *("part", "batch", "chunk", "shard", "disk", "folder", "fold", "archive"),
}
_SIDES = {**dict.fromkeys(["l", "left", "os"], "L"), **dict.fromkeys(["r", "right", "od"], "R")}
_FILLER = "set|data|dataset|split|images?|imgs?"
_MISSING = {"", "na", "n/a", "<na>", "nan", "null", "?", "#n/a", "#ref!", "#value!", "#name?"}


@lru_cache(maxsize=2**14)
def spelling(value: str) -> str:
    """One key for values that differ only in case, spacing, width, a last full stop or a number's format."""
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
    if re.fullmatch(r"-?[0-9]+([.,]0+|[.,][0-9]+e\+[0-9]{1,2})", key):
        return f"{Decimal(key.replace(',', '.')).normalize():f}"
    return key


def label_key(value: str) -> str:
    """As `spelling`, also for the full stop of Chinese and Japanese, and for a space before a full stop."""
    return spelling(spelling(value).rstrip(" .\u3002"))


def first_spellings(values: Iterable[str]) -> dict[str, str]:
    """For each value, the way in which it was first spelled."""
    first: dict[str, str] = {}
    return {
        value: first.setdefault(label_key(value), unicodedata.normalize("NFC", value).strip())
        for value in dict.fromkeys(values)
    }


def is_missing(cell: str) -> bool:
    return spelling(cell) in _MISSING


def means_unlabelled(name: str) -> bool:
    """Annotation tools put such a folder or column beside the classes."""
    return bool(re.fullmatch("no(t)?label+(s|ed)?|un(label+ed|annotated|tagged|sorted)", squeezed(name)))


def side_in(text: str) -> str | None:
    """`L` or `R`, if the text mentions one side of the body."""
    sides = {_SIDES[word] for word in words_of(text) if word in _SIDES}
    return sides.pop() if len(sides) == 1 else None


def squeezed(title: str) -> str:
    return re.sub(r"[\W_]", "", spelling(title))


def name_without_suffix(name: str) -> str:
    return re.sub(r"(\.[^\W\d_]\w{0,4})?(\.gz)?$", "", name, count=1, flags=re.IGNORECASE)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def split_in_cell(cell: str) -> int | None:
    """The split that a whole cell or name stands for, as `Training set` does."""
    word = squeezed(cell)
    return _CELL_SPLITS.get(word, _CELL_SPLITS.get(re.sub(f"({_FILLER})$", "", word)))


@lru_cache(maxsize=2**14)
def split_in_name(name: str) -> int | None:
    """The split that a folder's or a table's name mentions, as `stage_2_train_labels` does."""
    found = {split for split in map(split_in_cell, words_of(name)) if split in (TRAIN, VAL, TEST)}
    if found == {TRAIN, VAL}:  # `train_val_list`
        return TRAIN
    return found.pop() if len(found) == 1 else None
