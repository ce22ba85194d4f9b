"""Finding the scans that a file is named after, whatever words and folders set it apart from them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

Parts = tuple[str, ...]  # The folders below the root, and then the name without its suffixes.
_Token = tuple[str, str]  # Where it stands, and its text.
_PIECE = re.compile(r"[^\W\d_]+|\d+")
_CAMEL = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
MOST_SCANS = 12  # One mask may serve the sequences or phases of a study, and no more.


def pieces_of(name: str) -> list[str]:
    """Returns the words, and the numbers without their padding."""
    return [piece.lstrip("0") or "0" for piece in _PIECE.findall(_CAMEL.sub(" ", name).casefold())]


def _name_tokens(pieces: Sequence[str]) -> list[_Token]:
    """Numbers keep their order, so that slice 7 of patient 3 is not slice 3 of patient 7."""
    tokens, numbers = [], 0
    for piece in pieces:
        tokens.append((f"number {numbers}" if piece.isdecimal() else "word", piece))
        numbers += piece.isdecimal()
    return tokens


def _numbered(folders: Sequence[str]) -> list[_Token]:
    """Folders that are bare numbers keep their order too, so that class 1 is not patient 1."""
    numbers = (folder.lstrip("0") for folder in folders if folder.isdecimal())
    return [(f"numbered folder {place}", number) for place, number in enumerate(numbers)]


class Namesakes:
    def __init__(self, scans: Sequence[Parts]) -> None:
        self.scans = scans
        self._folder_pieces = cache(pieces_of)
        self._with_token: dict[_Token, set[int]] = defaultdict(set)
        for number, (*folders, name) in enumerate(scans):
            for token in *_name_tokens(pieces_of(name)), *map(self._folder_token, folders), *_numbered(folders):
                self._with_token[token].add(number)
        self._words = {text for _, text in self._with_token}
        for folder in {folder for parts in scans for folder in parts[:-1]}:
            self._words.update(self._folder_pieces(folder))
        self._narrowed: dict[tuple[_Token, ...], set[int]] = {(): set(range(len(scans)))}

    def _folder_token(self, folder: str) -> _Token:
        return "folder", " ".join(self._folder_pieces(folder))

    def _shared_pieces(self, name: str) -> list[str]:
        """Drops the words that no scan has, and a reader's or a lesion's number after one, as in `rater2_017`."""
        pieces = pieces_of(name)
        is_foreign = [not piece.isdecimal() and piece not in self._words for piece in pieces]
        if sum(map(str.isdecimal, pieces)) > 1 and len(pieces) > 2 and is_foreign[0]:
            is_foreign[1] |= (
                bool(re.match(r"[^\W\d_]+\d(?!\d)", name)) and ("number 1", pieces[-1]) not in self._with_token
            )
        return [piece for piece, foreign in zip(pieces, is_foreign, strict=True) if not foreign]

    def _narrow(self, used: tuple[_Token, ...], token: _Token) -> tuple[_Token, ...]:
        """Adds the token, unless none of the remaining scans has it."""
        longer = (*used, token)
        if longer not in self._narrowed:
            self._narrowed[longer] = self._narrowed[used] & self._with_token.get(token, set())
        return longer if self._narrowed[longer] else used

    def of(self, parts: Parts) -> list[int]:
        """Returns the scans that share most of the path. There are none if its own id is no scan's."""
        used: tuple[_Token, ...] = ()
        unknown_folders = []
        numbered = iter(_numbered(parts[:-1]))
        for folder in parts[:-1]:
            shared = "folder", " ".join(self._shared_pieces(folder))
            before, used = used, self._narrow(used, next(numbered)) if folder.isdecimal() else used
            used = self._narrow(self._narrow(used, self._folder_token(folder)), shared)
            unknown_folders += [folder] * (used == before)
        in_folder = self._narrowed[used]
        tokens = _name_tokens(self._shared_pieces(parts[-1]))
        if not any(place == "number 0" for place, _ in tokens):  # The id may be the folder's name: `017/mask`.
            tokens = _name_tokens(
                [piece for part in (*unknown_folders, parts[-1]) for piece in self._shared_pieces(part)]
            )
        is_own_folder = bool(used) and len(in_folder) <= MOST_SCANS and len(in_folder) < len(self.scans)
        for token in tokens:
            before, used = used, self._narrow(used, token)
            if used == before and token[0] == "number 0" and not (is_own_folder and self._are_unnumbered(in_folder)):
                return []
        found = self._narrowed[used]
        if len(found) > MOST_SCANS:
            return sorted(found) if self._are_one_series(found) else []
        if not used and len({self.scans[number][:-1] for number in found}) > 1:
            return []
        # The mask of `010` is not that of `010_2` too.
        exact = [at for at in found if len(found) > 1 and set(_name_tokens(pieces_of(self.scans[at][-1]))) <= set(used)]
        return sorted(exact or found)

    def _are_unnumbered(self, scans: set[int]) -> bool:
        """As `t1` and `flair` are, unlike `img_1` and `img_2`."""
        return len(scans) == 1 or not all(re.search(r"(?<![^\W_])\d|\d\d", self.scans[at][-1]) for at in scans)

    def _are_one_series(self, scans: set[int]) -> bool:
        return len(scans) < len(self.scans) / 2 and len({self.scans[at][:-1] for at in scans}) <= MOST_SCANS
