"""The ids that the names of files and folders may hold."""

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.columns import SPLIT_NAMES, TRAIN
from datamodules.discover.groups.candidate import FEW, MANY, PLENTY, Candidate, Claim, in_one_spelling, plain_id
from datamodules.discover.groups.evidence import label_agreement
from datamodules.discover.groups.fields import (
    NAME,
    SEPARATORS,
    YEAR,
    Field,
    cut_names,
    hide_dates,
    shape_of,
    without_words,
)
from datamodules.discover.groups.hints import UNIT_WORDS, suggests_attribute
from datamodules.discover.words import PATIENT_WORDS, STORAGE_WORDS, split_in_name
from datamodules.manifest import Manifest
from datamodules.options import NO_COLUMN

_EXPORTED = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-zA-Z]{16,}", re.IGNORECASE)
_MANY_WORDS = 12  # fewer may be subtypes


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return name if suffix[1:].isdecimal() else stem  # a DICOM file may be named by its UID alone


def exported_from(paths: Sequence[Path]) -> Candidate:
    """Roboflow names each augmented copy after its source picture."""
    keys = [match[1] if (match := _EXPORTED.match(path.name)) else "" for path in paths]
    return Candidate(keys, "the source picture's name, before .rf.", Claim.NAMED)


def _paddings(text: str) -> list[str]:
    """`P1` may be known as `P001`. A bare number is too common to be taken for another."""
    match = re.fullmatch(r"(.*[^\W\d_][ _-]?)0*(\d+)", text)
    return [text, *(match[1] + match[2].zfill(width) for width in range(1, 9) if match)]


def known_id(path: Path, root: Path, known: Collection[str]) -> str | None:
    """The first of the `known` ids in a path below `root`. It serves images that are too few to give evidence."""
    *folders, name = path.parts[len(root.parts) :]
    for part in *folders, _stem(name):
        edges = [match.start() for match in re.finditer(r"\b|(?<=_)|(?=_)|(?<=\d)(?=\D)|(?<=\))", part)]
        for start, stop in itertools.combinations(edges, 2):
            # A bare number may as well count slices or files, unless it comes first and more follows.
            is_leading = not re.search(r"\d", part[:start]) and (part in folders or stop < len(part))
            if is_leading or not part[start:stop].isdecimal():
                for spelled in _paddings(part[start:stop]):
                    if spelled in known:
                        return spelled
    return None


def _is_counter(values: Collection[str]) -> bool:
    """Whether the numbers fill much of their range, in any even step."""
    numbers = sorted({int(value) for value in values if value.isdecimal()})
    step = math.gcd(*(number - numbers[0] for number in numbers)) or 1
    return 2 * len(numbers) > len(values) and 5 * len(numbers) * step >= numbers[-1] - numbers[0]


def _share_numbers(sequences: Collection[set[str]]) -> bool:
    """Two sources that each count their own files have neither the same numbers nor gaps in them."""
    *others, fullest = sorted(sequences, key=len)
    in_order = sorted(fullest, key=lambda value: (len(value), value))
    return all(
        len(values & fullest) >= 0.8 * len(values)
        and (len(values) >= 0.8 * len(fullest) or not values.issuperset(in_order[: len(values)]))
        for values in others
    )


def _shared_text(fields: Sequence[Field]) -> str:
    """Returns the longest text that fields of one value have in common, in whatever spelling."""
    choices = {field.head for field in fields}, {field.own for field in fields}, {field.written for field in fields}
    texts = next((texts for texts in choices if len(texts) == 1 or len(set(map(plain_id, texts))) == 1), choices[-1])
    return max(texts, key=lambda text: (len(text), text))


def _is_attribute(fields: Collection[Field]) -> bool:
    """Years and numbered sites or readers are written as ids are."""
    values, word = {field.written for field in fields}, Counter(field.word for field in fields).most_common(1)[0][0]
    if len(word) in (1, 2) or (len(values) >= PLENTY and len(fields) <= MANY * len(values)):
        return False
    return suggests_attribute(word) or all(re.fullmatch(YEAR, value) for value in values)


def _splits_of(manifest: Manifest, root: Path) -> np.ndarray:
    """New images have no split, but their folders must be read as they were in training."""
    if manifest.is_labelled or manifest.options.columns.split == NO_COLUMN:
        return np.full(len(manifest), TRAIN) if manifest.given_parts is None else np.asarray(manifest.given_parts)
    folders = (path.parts[len(root.parts) : -1] for path in manifest.paths or ())
    splits = ((split_in_name(name) for name in names if name not in manifest.labels.names) for names in folders)
    return np.array([next((split for split in found if split is not None), TRAIN) for found in splits])


class Names:
    """The paths of a manifest below `root`."""

    def __init__(self, manifest: Manifest, root: Path) -> None:
        assert manifest.paths
        self.labels = manifest.strata
        self.classes = len(np.unique(manifest.strata))
        self.class_names = set(manifest.labels.stratum_names)
        self.splits = _splits_of(manifest, root)
        written = [
            "/".join([*path.parts[len(root.parts) : -1], source_name or _stem(path.name)])
            for path, source_name in zip(manifest.paths, exported_from(manifest.paths).keys, strict=True)
        ]
        self.written = written
        hidden, self.dates = hide_dates(written)
        self.parts = [path.split("/") for path in without_words(hidden, manifest.labels.stratum_names)]

    def candidates(self) -> Iterator[Candidate]:
        """In the order of the path."""
        for place in *range(max(map(len, self.parts)) - 1), NAME:
            names = {row: parts[place] for row, parts in enumerate(self.parts) if place < len(parts) - 1}
            if place != NAME and self._are_shards(place, names):
                continue
            cuts = cut_names(Counter(names.values()), len(self.parts))
            words = {row: cuts[name].words for row, name in names.items() if place == NAME or not cuts[name].fields}
            if place == NAME:  # `smith_left` has no number, and its last word tells it from `smith_right`
                words |= {r: re.sub(r"[\W_]+[^\W_]+$", "", words[r]) for r in words if not cuts[names[r]].fields}
            yield from self._from_words(place, words)
            for position in range(max((len(cut.fields) for cut in cuts.values()), default=0)):
                fields = {
                    row: cuts[name].fields[position] for row, name in names.items() if cuts[name].fields[position:]
                }
                yield from self._from_fields(place, position, fields)
        yield from self._from_dates()

    def _candidate(self, keys: dict[int, str], place: int, claim: Claim) -> Candidate:
        kind = "the patient id" if claim == Claim.PATIENT else "the id"
        return Candidate(
            in_one_spelling([keys.get(row, "") for row in range(len(self.parts))]),
            f"{kind} in the {'file' if place == NAME else 'folder'} names",
            claim,
        )

    def _from_dates(self) -> Iterator[Candidate]:
        days = [(date["day"] or date["epoch"]) if date else "" for date in self.dates]
        if MANY < (count := len(set(days))) < len(days):
            # A day on which many pictures were taken or sent often has one class, so its labels prove nothing.
            is_batch = any(date and date["time"] for date in self.dates) or count < PLENTY or len(days) > 6 * count
            is_id_like = any(date and date["epoch"] for date in self.dates)
            claim = Claim.PICTURES if is_batch and not is_id_like else Claim.EVIDENCE
            yield Candidate(days, f"the {'id' if is_id_like else 'date'} in the names", claim, may_widen=False)

    def _from_words(self, place: int, words: dict[int, str]) -> Iterator[Candidate]:
        words = {row: word for row, word in words.items() if word and word.casefold() not in STORAGE_WORDS}
        sizes = Counter(words.values())
        if len(sizes) < max(FEW, 2 * self.classes) or 2 * len(sizes) > 1.5 * len(words):
            return
        is_even = max(sizes.values()) <= 3 * len(words) / len(sizes)
        if place == NAME and len(sizes) < (3 if is_even else 10) * self.classes:  # such as a prefix for each manifest
            return
        is_many = len(sizes) >= max(_MANY_WORDS, 5 * self.classes if place == NAME else 0)
        claim = Claim.DOUBT if not is_many else Claim.EVIDENCE if place == NAME else Claim.FORM
        candidate = self._candidate(words, place, claim)
        candidate.is_number, candidate.may_widen = False, is_many
        if is_many or label_agreement(candidate.codes, self.labels) > 0.9:
            yield candidate

    def _keys(self, place: int, fields: dict[int, Field], is_patient: bool) -> dict[int, str]:
        """Each id as it is written, with as much of the text before it as all its images share."""
        texts: dict[str, list[Field]] = defaultdict(list)
        for field in fields.values():
            texts[field.value].append(field)
        heads = {(field.value, plain_id(field.head), int(self.labels[row])) for row, field in fields.items()}
        values, _, labels = zip(*sorted(heads), strict=True)
        # Where `P001` is always ill and `C001` always well, the letter is part of the id.
        is_one_label = len({head for _, head, _ in heads}) == len(heads)
        repeated = len(values) - len(set(values))
        agreeing = len(values) - len(set(zip(values, labels, strict=True)))
        if is_one_label and repeated and 4 * agreeing <= repeated and not is_patient and self._starts_tell(fields):
            return dict(zip(fields, in_one_spelling([field.head for field in fields.values()]), strict=True))
        shared = {value: _shared_text(namesakes) for value, namesakes in texts.items()}
        return {row: shared[field.value] for row, field in fields.items()}

    def _starts_tell(self, fields: dict[int, Field]) -> bool:
        """Whether the text before the values tells the label. `T1` and `FLAIR` do not, however labels differ."""
        labels_of: dict[str, Counter[int]] = defaultdict(Counter)
        for row, field in fields.items():
            labels_of[plain_id(field.head.rpartition(field.written)[0])][self.labels[row]] += 1
        return sum(max(counts.values()) for counts in labels_of.values()) >= 0.85 * len(fields)

    def _starts_again(self, fields: dict[int, Field], keys: dict[int, str]) -> bool:
        """Whether each split counts from 0 or 1, so that the very same paths are in several."""
        trained = [row for row in fields if self.splits[row] == TRAIN]
        held = [row for row in fields if self.splits[row] != TRAIN]
        numbers = {int(fields[row].value) for row in held if fields[row].value.isdecimal()}
        if not numbers or max(numbers) > 1.2 * len(numbers):
            return False
        ids, paths = {keys[row] for row in trained}, {tuple(self.parts[row]) for row in trained}
        return 3 * sum(tuple(self.parts[row]) in paths for row in held) > sum(keys[row] in ids for row in held)

    def _names_its_split(self, place: int, row: int) -> bool:
        """`train_7` and `valid_7` are written as two ids, so they leave no doubt."""
        return bool(split_in_name(self.written[row].split("/")[place]) == self.splits[row])

    def _are_shards(self, place: int, rows: Collection[int]) -> bool:
        """As `p10` is in `p10/p10000032`, and `0f` in `0f/0f3a9c`."""
        inner = ((self.parts[row][place], self.parts[row][place + 1]) for row in rows)
        shards = (name != "" and below.startswith(name) and below[len(name) :][:1].isalnum() for name, below in inner)
        return sum(shards) >= 0.9 * len(rows)

    def _from_fields(self, place: int, position: int, fields: dict[int, Field]) -> Iterator[Candidate]:
        fields = {row: field for row, field in fields.items() if field.word not in STORAGE_WORDS}
        if not fields:
            return
        is_patient = sum(field.word in PATIENT_WORDS for field in fields.values()) >= 0.8 * len(fields)
        is_unit = sum(field.word in UNIT_WORDS | PATIENT_WORDS for field in fields.values()) >= 0.8 * len(fields)
        written = self._keys(place, fields, is_patient)
        held = [row for row in fields if self.splits[row] != TRAIN] if self._starts_again(fields, written) else []
        keys = written | {row: f"{SPLIT_NAMES[self.splits[row]]}/{written[row]}" for row in held}
        sizes = Counter(keys.values())
        # An id is followed by something that tells its images apart. A running number is not.
        tails: dict[str, set[str]] = defaultdict(set)
        for row, field in fields.items():
            rest = "" if place == NAME else "/".join(self.parts[row][place + 1 :])
            tails[keys[row]].add(f"{field.tail.strip(SEPARATORS)}/{rest}")
        branching = {key for key, found in tails.items() if len(found) > 1}
        is_followed = place != NAME or 2 * sum(bool(f.tail.strip(SEPARATORS)) for f in fields.values()) > len(fields)
        values = {field.value for field in fields.values()}
        if len(sizes) < 3:
            return
        if is_patient and (is_followed or self._recurs_in_class(fields, keys)):
            claim = Claim.PATIENT
        elif is_unit and len(sizes) > 3 and (branching or self._recurs_in_class(fields, keys)):
            claim = Claim.NAMED
        elif len(sizes) < 1.5 * self.classes and len({(keys[r], self.labels[r]) for r in keys}) == len(
            sizes
        ):  # it stands for the class
            return
        elif branching:
            found = self._claim_of_branching(place, fields, keys, branching)
            if found is None:
                return
            claim = found
            if 5 * sum(sizes[key] for key in branching) < len(keys):
                keys = {row: key for row, key in keys.items() if key in branching}
        elif len(sizes) < MANY or max(sizes.values()) == 1:
            return
        else:
            sizes = Counter(key for key, *_ in {(key, self.labels[row], *self.parts[row]) for row, key in keys.items()})
            is_paired = 2 * sum(size for size in sizes.values() if size > 1) > sizes.total()
            is_id = is_paired and ((not _is_counter(values) and not position) or self._is_in_each_sequence(fields))
            claim = Claim.FORM if is_id else Claim.EVIDENCE
        if claim < Claim.NAMED and _is_attribute(fields.values()):
            if len(values) < MANY:
                return
            claim = Claim.EVIDENCE if len(keys) <= MANY * len(values) else Claim.PICTURES
        candidate = self._candidate(keys, place, claim)
        candidate.may_widen = claim >= Claim.NAMED or not _is_attribute(fields.values())
        if held and not all(self._names_its_split(place, row) for row in fields):
            candidate.across_splits = [key and written[row] for row, key in enumerate(candidate.keys)]
        yield candidate

    def _is_in_each_sequence(self, fields: dict[int, Field]) -> bool:
        """Whether a few forms of name or path that recur in the classes, as `T1_#` and `FLAIR_#` do, share numbers."""
        for start in NAME, 0:
            values_of: dict[str, set[str]] = defaultdict(set)
            labels_of: dict[str, set[int]] = defaultdict(set)
            for row, field in fields.items():
                *folders, name = self.parts[row][start:]
                path = "/".join([*(folder for folder in folders if folder not in self.class_names), name])
                before, number, after = path.rpartition(field.written)
                is_last_number = number and not any(map(str.isdecimal, before[-1:] + after))
                form = f"{before}#{after}" if is_last_number else path
                values_of[form].add(field.value)
                labels_of[form].add(self.labels[row])
            # A rare sequence may be in one class by chance.
            is_in_classes = sum(len(labels) >= min(2, self.classes) for labels in labels_of.values()) > 1
            if 1 < len(values_of) <= FEW and is_in_classes and _share_numbers(values_of.values()):
                return True
        return False

    def _recurs_in_class(self, fields: dict[int, Field], keys: dict[int, str]) -> bool:
        cells = pd.DataFrame([(keys[row], self.labels[row], self.splits[row]) for row in fields])
        return bool(cells.duplicated().mean() > 0.2)

    def _claim_of_branching(
        self, place: int, fields: dict[int, Field], keys: dict[int, str], branching: set[str]
    ) -> Claim | None:
        sizes = Counter(keys.values())
        shapes = Counter(map(shape_of, sizes))
        if len(branching) >= MANY:
            return Claim.FORM
        if all(shapes[shape_of(key)] >= MANY and sizes[key] <= MANY for key in branching):  # most have one image
            return Claim.FORM
        values = {fields[row].written for row, key in keys.items() if key in branching}
        is_whole = all(not fields[row].tail.strip(SEPARATORS) for row in fields)
        if len(branching) >= FEW:
            return Claim.FORM if min(map(len, values)) >= 3 and (place == NAME or is_whole) else Claim.DOUBT
        is_bare = place != NAME and is_whole and all(len(field.word) <= 1 for field in fields.values())
        in_classes = {(key, self.labels[row]) for row, key in keys.items() if key in branching}
        is_pure = len(in_classes) == len(branching) >= 2 * self.classes > 2
        return Claim.DOUBT if len(branching) > 2 and (is_pure or is_bare) else None
