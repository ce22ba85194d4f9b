"""Finding the file that a table's cell means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from datamodules.discover.header_patients import HeaderPatients
from datamodules.read.files import has_image_suffix

_ID = re.compile(r"\d|^[a-f]{8,}$")  # A hash may lack digits by chance.
_FEW_WORDS = 6  # So many sequences or views may stand before an id.
_LONG_NUMBER = 5  # So many digits do not match by chance.
_UPLOAD_PREFIX = re.compile(r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4}|[0-9a-f]{6,})[-_](.+)")


def parts_of(written: str) -> list[str]:
    """A path's parts, alike for any system's slashes, case and encoding of accents."""
    if not written.isascii():  # a run's tables write undecodable names with escapes
        written = unicodedata.normalize("NFC", written.encode(errors="backslashreplace").decode())
    return [part for part in map(str.strip, written.casefold().replace("\\", "/").split("/")) if part not in ("", ".")]


def _without_url(written: str) -> str:
    """The path in a link. Label Studio puts it in the query, as `?d=`."""
    if "://" not in written and "?d=" not in written:
        return written
    try:
        link = urlsplit(written)
    except ValueError:
        return written
    return parse_qs(link.query).get("d", [unquote(link.path)])[0]


def _bare(name: str) -> str:
    """Uploading drops brackets and replaces spaces, and converting changes the extension."""
    return re.sub(r"[()\[\]]", "", _stem(name)).replace(" ", "_")


def _stem(name: str) -> str:
    return os.path.splitext(name.removesuffix(".gz"))[0].strip()


def _number(name: str) -> str:
    """A spreadsheet drops an id's leading zeros, and may add a decimal point."""
    match = name[:1].isdigit() and re.fullmatch(r"0*([0-9]+)([.,]0+)?", name)
    return match[1] if match else name


def _unpadded(name: str) -> str:
    """`P-007`, `p_07` and `P7` are one id."""
    return re.sub(r"[ _-]", "_", re.sub(r"(?<![\d.])0+(?=\d)|(?<=[^\W\d_])[ _-](?=\d)", "", name))


def _starts(name: str) -> list[str]:
    return [start for end in re.finditer("[ _-]|$", name) if _ID.search(start := name[: end.start()])]


class Locator:
    """Finds images under `root` by a path from another machine, a link, a bare name, or an id with no extension."""

    def __init__(
        self, root: Path, list_images: Callable[[], Sequence[Path]], list_masks: Callable[[], Collection[Path]] = set
    ) -> None:
        self.root = root
        self._list_images, self._list_masks = list_images, list_masks

    @cached_property
    def _masks(self) -> set[Path]:
        return set(self._list_masks())

    @cached_property
    def _with_masks(self) -> "Locator":
        return Locator(self.root, lambda: list({*self.images, *self._masks}))

    @cached_property
    def patients(self) -> HeaderPatients:
        return HeaderPatients(self.images)

    def find_any(self, written: str, beside: Path) -> list[Path]:
        """Unlike `find`, this also finds the files that are known to be masks."""
        return (self._with_masks if self._masks else self).find(written, beside)

    def is_mask(self, written: str, beside: Path) -> bool:
        found = self.find_any(written, beside) if self._masks else []
        return bool(found) and self._masks.issuperset(found)

    @cached_property
    def images(self) -> Sequence[Path]:
        return self._list_images()

    @cached_property
    def _parts(self) -> list[list[str]]:
        start = len(str(self.root))
        return [parts_of(str(image)[start:]) for image in self.images]

    @cached_property
    def _by_tail(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for position, (*folders, name) in enumerate(self._parts):
            names = {name, _stem(name), _number(_stem(name))}
            for start in range(len(folders) + 1):
                above = "".join(f"{folder}/" for folder in folders[start:])
                for ending in names:
                    index[above + ending].append(position)
        return dict(index)

    @cached_property
    def _by_folder(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for position, parts in enumerate(self._parts):
            spans = ((start, stop) for stop in range(1, len(parts)) for start in range(stop))
            for span in {"/".join(parts[start:stop]) for start, stop in spans}:
                index[span].append(position)
        return dict(index)

    @cached_property
    def _by_bare_name(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for position, parts in enumerate(self._parts):
            index[_bare(parts[-1])].append(position)
        return dict(index)

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        """Indexes the number of a folder such as `s50414267`, and that at the start of a name such as `10_left`."""
        kinds: dict[tuple[int, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        parents = defaultdict(set)
        for position, parts in enumerate(self._parts):
            for depth, part in enumerate(parts, 1):
                if match := re.match(r"()(\d+)[ _-]" if depth == len(parts) else r"([a-z_ -]*)(\d+)$", part):
                    kinds[depth, match[1]][_number(match[2])].append(position)
                    parents[depth, match[1]].add(tuple(parts[: depth - 1]))
        # A few numbers that recur in many folders count visits or slices. Of the rest, the most varied are the ids.
        ids = [numbers for kind, numbers in kinds.items() if len(numbers) >= len(parents[kind]) / 2]
        index: dict[str, list[int]] = {}
        for size in sorted(set(map(len, ids))):
            alike: dict[str, list[int]] = defaultdict(list)
            for number, positions in (item for numbers in ids if len(numbers) == size for item in numbers.items()):
                alike[number] += positions
            index |= {number: sorted(set(positions)) for number, positions in alike.items()}
        return index

    @cached_property
    def _by_start(self) -> dict[str, list[int]]:
        """Indexes each start of a name such as `P01_left`."""
        index = defaultdict(list)
        for position, (*_, name) in enumerate(self._parts):
            for match in re.finditer(r"(?<=\d)[ _-]", name):
                index[name[: match.start()]].append(position)
        return dict(index)

    @cached_property
    def _by_unpadded_tail(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for position, (*folders, name) in enumerate(self._parts):
            parts = _unpadded("/".join([*folders, _stem(name)])).split("/")
            for start in range(len(parts)):
                index["/".join(parts[start:])].append(position)
        return dict(index)

    @cached_property
    def _by_unpadded_id(self) -> dict[str, list[int]]:
        """Indexes each start of a folder's or a file's name that has a digit in it."""
        index = defaultdict(list)
        for position, (*folders, name) in enumerate(self._parts):
            for key in {key for part in (*folders, _stem(name)) for key in map(_unpadded, _starts(part))}:
                index[key].append(position)
        return dict(index)

    @cached_property
    def _from_id(self) -> list[str]:
        """Returns the names without the first words, where those have few values, as in `scan_P7_v1` and `T1_P7`."""
        names = [_stem(parts[-1]) for parts in self._parts]
        while all(cuts := [re.fullmatch(r"([^\W\d_][^\W_]*)[ _-]+(.+)", name) for name in names]) and names:
            if len({cut[1] for cut in cuts if cut}) > _FEW_WORDS:
                break
            names = [cut[2] for cut in cuts if cut]
        return names

    @cached_property
    def _by_inner_id(self) -> dict[str, list[int]]:
        """Indexes the id that follows such words, with and without any of them, and its bare number."""
        index = defaultdict(list)
        for position, (parts, rest) in enumerate(zip(self._parts, self._from_id, strict=True)):
            if before := _stem(parts[-1]).removesuffix(rest):
                prefixes = {"", *(before[word.start() :] for word in re.finditer(r"[^\W_]+", before))}
                keys = {prefix + start for prefix in prefixes for start in _starts(rest)}
                for key in {*map(_unpadded, keys), *re.findall(r"^[^\W\d_]+0*(\d+)(?![^\W_])", rest)}:
                    index[key].append(position)
        return dict(index)

    @cached_property
    def _by_bare_number(self) -> dict[str, list[int]]:
        """A bare 7 may mean `case007.png`, but only where all the files are called so."""
        matches = [re.match(r"([^\W\d_]+)(\d+)(_|$)", _unpadded(_stem(parts[-1]))) for parts in self._parts]
        index = defaultdict(list)
        for position, match in enumerate(matches if len({match and match[1] for match in matches}) == 1 else ()):
            if match:
                index[match[2]].append(position)
        return dict(index)

    def _repadded(self, folders: list[str], name: str) -> list[int]:
        """Returns the images whose path differs from this one only in its leading zeros."""
        stem = _stem(name) if has_image_suffix(name) else name
        return self._by_unpadded_tail.get(_unpadded("/".join([*folders, stem])), [])

    def _renamed(self, name: str) -> list[int]:
        """The images whose name a tool has changed into this one."""
        if not has_image_suffix(name):
            return []
        uploaded = _UPLOAD_PREFIX.fullmatch(name)
        return self._by_bare_name.get(_bare(name)) or self._by_bare_name.get(_bare(uploaded[1]) if uploaded else "", [])

    def _moved(self, folders: list[str], name: str) -> list[int]:
        """For a path with stale folders: its namesakes, or the only image below one of its folders that exists."""
        if folders and folders[-1] in self._by_folder:  # `a/1.png` is not `b/1.png`
            return [position for position in self._renamed(name) if self._parts[position][-2:-1] == folders[-1:]]
        below = next((self._by_folder[folder] for folder in reversed(folders) if folder in self._by_folder), [])
        namesakes = self._renamed(name)
        if len(namesakes) == 1 and not below:
            return namesakes
        if not below:
            return [] if folders else namesakes
        return sorted(set(namesakes).intersection(below)) or (
            below if len(below) == 1 and has_image_suffix(name) else []
        )

    def knows(self, written: str) -> bool:
        """Whether some image has this name or id, in whatever folder."""
        *folders, name = parts_of(_without_url(written)) or [""]
        is_known = name in self._by_tail or _number(name) in self._by_tail
        return is_known or bool(self._moved(folders, name) or self._repadded(folders, name))

    def find(self, written: str, beside: Path) -> list[Path]:
        """The images that fit. `beside` is the folder of the table."""
        for base in self.root, beside:
            if os.path.isfile(os.path.join(base, written)):
                return [base / written]
        *folders, name = parts_of(_without_url(written)) or [""]
        above_table = len(parts_of(str(beside.relative_to(self.root)))) if beside.is_relative_to(self.root) else 0
        for start in range(len(folders) + 1):
            above = "".join(f"{folder}/" for folder in folders[start:])
            found = self._by_tail.get(above + name) or self._by_tail.get(above + _number(name)) or []
            if start:  # only folders above the root may differ
                depth = len(folders) - start + 1
                found = [position for position in found if len(self._parts[position]) in (depth, depth + above_table)]
            if found:
                break
        found = found or self._moved(folders, name)
        if not found and name not in self._by_folder and name not in self._by_start:
            found = self._repadded(folders, name)
            if not has_image_suffix(name) and len(self._by_unpadded_id.get(_unpadded(name), ())) > len(found):
                return []  # The id has other files too.
        return [self.images[position] for position in found]

    def find_by_number_in_name(self, written: str) -> list[Path]:
        """Returns the images whose id is this number after some letters, as `case007_left.png` is for 7."""
        number = _number(written.strip())
        if not number.isdecimal():
            return []
        # The first number is the id, unless it has as few values as `T1` and `T2` have.
        index = self._by_bare_number if len(self._by_bare_number) > 3 else self._by_inner_id or self._by_bare_number
        return [self.images[position] for position in index.get(number, [])]

    def find_several(self, written: str, by_bare_number: bool = True) -> list[Path]:
        """The images of a patient or a study: in the folders of this name, or with names that start with it."""
        parts = parts_of(written)
        if len(parts) == 1 and (number := _number(parts[0])).isdecimal():
            found = self._by_number.get(number, [])
            if not found and (by_bare_number or len(number) >= _LONG_NUMBER):
                return self.find_by_number_in_name(written)
            exact = self._by_folder.get(parts[0])
            found = exact if exact and set(found).issuperset(exact) else found  # A set may have both `1` and `01`.
        else:
            tails = ("/".join(parts[start:]) for start in range(max(1, len(parts) - 1)))
            found = next((self._by_folder[tail] for tail in tails if tail in self._by_folder), [])
            if not found and len(parts) == 1:
                key = _unpadded(parts[0])
                found = self._by_unpadded_id.get(key) or self._by_start.get(parts[0]) or self._by_inner_id.get(key, [])
        return [self.images[position] for position in found]
