"""Cutting paths into fields: the numbers and codes in the names of folders and files, with the words before them."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from datamodules.discover.groups.candidate import FEW
from datamodules.discover.words import SPLIT_WORDS

NAME = -1  # the place of a file's name; folders count from 0
_GAP = "\ue00f"  # where the name of a class or a split stood
SEPARATORS = " _-.,()[]" + _GAP

YEAR = r"(?:19[6-9]|20[0-3])\d"
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(
    rf"(?<![\da-f]{{2}})(?<!\d)(?:(?P<day>{_YEAR}[-_./]?{_MONTH}[-_./]?{_DAY}|\d\d[-_.]\d\d[-_.]{_YEAR}|{_YEAR}[-/]{_MONTH}(?=/))"
    r"(?P<time>(?:[-_ T]| at )?[0-2]?\d(?:[-_.:]?[0-5]\d){2}(?:\.?\d{3,6})?)?|(?P<epoch>1[3-9]\d{8}(?:\d{3})?))(?!\d)"
)
_TOKEN = re.compile(r"[\da-fA-F]{8}(?:-[\da-fA-F]{4,12}){4}|[12](?:\.\d+){5,}|[^\W_]+")  # a UUID or a UID is one token
_HIDE = str.maketrans("0123456789T", "".join(chr(0xE000 + index) for index in range(11)))
_SHOW = {hidden: digit for digit, hidden in _HIDE.items()}
_DIGITS = re.compile(r"\d+")


class Field(NamedTuple):
    """In `left_sub-012_slice-3`, the first field has the value `12`, the word `sub` and the tail `_slice-3`."""

    value: str  # a number has no padding here
    written: str
    word: str
    own: str  # from the end of the field before it
    head: str  # from the start of the name
    tail: str  # to the end of the path


class Cut(NamedTuple):
    """The name of a folder or a file."""

    words: str  # before the first field
    fields: list[Field]


def shape_of(text: str) -> str:
    return _DIGITS.sub("#", text)


def _clock_of(match: re.Match[str]) -> str:
    """Returns the time, if it is written as one number, as an id is."""
    return clock if (clock := match["epoch"] or (match["time"] or "").lstrip("-_ ")).isdecimal() else ""


def _ids_among(clocks: Sequence[str]) -> set[str]:
    """Numbers that could be times are ids if they recur, unless they follow each other as a clock's seconds do."""
    numbers = sorted(set(map(int, clocks)))
    ticks = sum(later - earlier == 1 for earlier, later in itertools.pairwise(numbers))
    return set(clocks) if 2 * ticks < len(numbers) else set()


def hide_dates(paths: Sequence[str]) -> tuple[list[str], list[re.Match[str] | None]]:
    """The paths with their dates made unreadable, and each one's first date. An id may look like a date by chance."""
    found = [list(_DATE.finditer(path)) for path in paths]
    shapes = [shape_of(path) for path in paths]
    totals, dated = Counter(shapes), Counter(shape for shape, dates in zip(shapes, found, strict=True) if dates)
    found = [dates if dated[shape] >= 0.9 * totals[shape] else [] for shape, dates in zip(shapes, found, strict=True)]
    moments = [moment for dates in found for moment in {(date["day"], _clock_of(date)) for date in dates} if moment[1]]
    ids = _ids_among([clock for _, clock in moments]) if len(set(moments)) < 0.9 * len(moments) else set()

    def hide(date: re.Match[str]) -> str:
        kept = clock if (clock := _clock_of(date)) in ids else ""
        return date[0].removesuffix(kept).translate(_HIDE) + kept

    hidden = [_DATE.sub(hide, path) if dates else path for path, dates in zip(paths, found, strict=True)]
    return hidden, [next((date for date in dates if date["epoch"] not in ids), None) for dates in found]


def without_words(paths: Sequence[str], classes: Collection[str]) -> list[str]:
    """Without the names of classes and splits, so that a patient has one id under any of them."""
    words = sorted((name for name in {*classes, *SPLIT_WORDS} if re.search(r"[^\W\d_](\D|..)", name)), key=len)
    spelled = "|".join(re.sub(r"\\[ -]|_", "[ _-]", re.escape(word)) for word in reversed(words))
    pattern = re.compile(rf"(?<![^\W\d_])(?:{spelled})(?![^\W\d_])(?!(?<=\d)\d)", re.IGNORECASE)
    strip = cache(lambda name: pattern.sub(_GAP, name))
    return ["/".join(map(strip, path.split("/"))) for path in paths]


def _is_code(tokens: set[str]) -> bool:
    """Whether these tokens, all from one position, are of one length and mix letters and digits freely."""
    if len(tokens) < 3 or len(set(map(len, tokens))) > 1:
        return False
    digits = Counter(sum(map(str.isdigit, token)) for token in tokens)
    return len(digits) > 1 and digits[0] <= 0.75 * len(tokens)


def _has_few_shapes(tokens: set[str]) -> bool:
    """As `P01S03` has. Other tokens are hashes."""
    counts = Counter(map(shape_of, tokens)).values()
    return sum(count for count in counts if count >= max(2, len(tokens) / 50)) >= 0.8 * len(tokens)


def _spans(names: Collection[str]) -> dict[str, list[tuple[int, int]]]:
    """Where each name's fields are. A field is a number, or the whole of a code or a hash."""
    tokens = {name: list(_TOKEN.finditer(name)) for name in names}
    aligned: dict[tuple[int, int], set[str]] = defaultdict(set)
    numbered: dict[int, set[str]] = defaultdict(set)
    for found in tokens.values():
        for position, token in enumerate(found):
            aligned[len(found), position].add(token[0])
        for ordinal, text in enumerate(token[0] for token in found if _DIGITS.search(token[0])):
            numbered[ordinal].add(text)
    codes = {position for position, texts in aligned.items() if _is_code(texts)}
    regular = {ordinal for ordinal, texts in numbered.items() if _has_few_shapes(texts)}

    def fields(name: str) -> Iterator[tuple[int, int]]:
        ordinal = 0
        for position, token in enumerate(tokens[name]):
            has_digits = bool(_DIGITS.search(token[0]))
            if (len(tokens[name]), position) in codes or (
                has_digits and not (ordinal in regular and token[0].isalnum())
            ):
                yield token.span()
            else:
                yield from (number.span() for number in _DIGITS.finditer(name, *token.span()))
            ordinal += has_digits

    return {name: list(fields(name)) for name in names}


def _without_sequences(spans: dict[str, list[tuple[int, int]]]) -> dict[str, list[tuple[int, int]]]:
    """The 1 of `T1_001` is part of a word, since `FLAIR_001` does without it. It would shift the fields after it."""
    fewest = min(map(len, spans.values()), default=0)
    if not fewest or all(len(found) == fewest for found in spans.values()):
        return spans

    def word_at(name: str, start: int, stop: int) -> str:
        before, after = re.findall(r"[^\W\d_]+$", name[:start]), re.findall(r"^[^\W\d_]+", name[stop:])
        return "".join([*before, shape_of(name[start:stop]), *after])

    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for name, found in spans.items():
        for start, stop in found[:-1] if len(found) > fewest else found:
            uses[word_at(name, start, stop)][name[start:stop] if len(found) > fewest else ""] += 1
    words = {
        word
        for word, numbers in uses.items()
        if word != "#" and "" not in numbers and len(numbers) < FEW and numbers.total() >= max(FEW, len(spans) / 20)
    }
    shorter = {name: [span for span in found if word_at(name, *span) not in words] for name, found in spans.items()}
    return {name: found if len(found) >= fewest else spans[name] for name, found in shorter.items()} if words else spans


def _tidy(text: str) -> str:
    text = text.rpartition(_GAP)[2].translate(_SHOW).lstrip(SEPARATORS)
    return text + ")" * (text.count("(") - text.count(")"))


def cut_names(names: Counter[str], total: int) -> dict[str, Cut]:
    """`names` are those of one place, each with its count among the `total` images. A tail ends with its name."""
    spans = _without_sequences(_spans(names))
    while True:  # a number that always follows its word, as in `covid19`, is part of the word
        following: dict[str, Counter[str]] = defaultdict(Counter)
        for name, found in spans.items():
            for start, stop in found[:1]:
                following[name[:start]][name[start:stop]] += names[name]
        fixed = {word for word, numbers in following.items() if len(numbers) == 1 and numbers.total() >= total / 10}
        if not fixed:
            break
        spans = {name: found[1:] if found and name[: found[0][0]] in fixed else found for name, found in spans.items()}
    cuts = {}
    for name, found in spans.items():
        fields = []
        for (_, before), (start, stop) in zip([(0, 0), *found], found, strict=False):
            word = re.search(r"([^\W\d_]*?)(?:[ _-]?(?:id|no|nr))?[\W_]*$", name[before:start].casefold())
            own, head = _tidy(name[before:stop]), _tidy(name[:stop])
            value = name[start:stop]
            value = value.lstrip("0") or "0" if value.isdecimal() else value
            fields.append(Field(value, name[start:stop], word[1] if word else "", own, head, name[stop:]))
        words = (name[: found[0][0]] if found else name).translate(dict.fromkeys([*_SHOW, ord(_GAP)]))
        cuts[name] = Cut(words.strip(SEPARATORS) if re.search(r"[^\W_]", words) else "", fields)
    return cuts
