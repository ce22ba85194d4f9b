"""The check that follows the search for patients: no key that it passed over may tie the groups together.

It asks every column and every piece of a path, whatever their titles and forms.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datamodules.discover.groups.candidate import FEW, MANY, Candidate, Claim
from datamodules.discover.groups.columns import keys_in
from datamodules.discover.groups.evidence import Likeness, label_agreement
from datamodules.discover.groups.given import override_for, rule_of_groups
from datamodules.discover.groups.hints import suggests_attribute, suggests_id
from datamodules.discover.inputs import common_folder
from datamodules.manifest import Manifest
from datamodules.remarks import some

_PIECE = re.compile(r"[^\W_]+")
_PURE, _ALL_BUT_PURE = 0.5, 0.9  # of label_agreement


def _keys(manifest: Manifest) -> Iterator[Candidate]:
    for title, cells in manifest.columns.items():
        yield Candidate(keys_in(cells), f"the column {title!r}", Claim.PICTURES, title)
    places: dict[tuple[str, int], list[str]] = defaultdict(lambda: [""] * len(manifest))
    for row, path in enumerate(manifest.paths or ()):
        pieces = _PIECE.findall(path.name)[:-1]
        for position, piece in enumerate(pieces):
            places["file", position][row] = places["file", position - len(pieces)][row] = piece
        for depth, folder in enumerate(path.parts[-2:-5:-1]):
            places["folder", depth][row] = folder
    for (kind, _), keys in {place: keys for place, keys in places.items() if FEW <= len(set(keys)) < len(keys)}.items():
        yield Candidate(keys, f"a part of the {kind} names", Claim.PICTURES)


def _is_kind_of_case(key: Candidate) -> bool:
    """A handful of words or days are subtypes or sessions. They go with the label and the picture, and rightly so."""
    is_numbered = sum(any(map(str.isdigit, value)) for value in set(key.keys)) > len(key.sizes) / 2
    is_titled_attribute = suggests_attribute(key.title) and not suggests_id(key.title)
    return (len(key.sizes) < 2 * MANY and not is_numbered) or (is_titled_attribute and len(key.sizes) < MANY)


def _leaking_key(manifest: Manifest) -> Candidate | None:
    """A key leaks if separate groups that share it have like labels and like pictures."""
    units, classes = manifest.units, len(np.unique(manifest.strata))
    pictures = Likeness(manifest, np.arange(len(manifest)))
    for key in _keys(manifest):
        if len(key.sizes) < max(FEW, 2 * classes) or _is_kind_of_case(key):
            continue
        rows = np.unique(units * (len(key.sizes) + 1) + key.codes + 1, return_index=True)[1]
        needed = _PURE if len(key.sizes) >= MANY else _ALL_BUT_PURE
        if label_agreement(key.codes[rows], manifest.strata[rows]) >= needed and pictures.agreement(key.codes, units):
            return key
    return None


def _override_that_keeps(manifest: Manifest, key: Candidate) -> str:
    """Returns a setting that states the groups as they are."""
    for what in manifest.grouped_by:
        if title := re.fullmatch("the column ['\"](.*)['\"]", what):
            return shlex.quote(f"data.columns.group={title[1]}")
    for name, value in rule_of_groups(manifest).items():
        return shlex.quote(f"data.{name}={value}")
    return "data.columns.group=none" if manifest.columns else "data.group_level=0"


def require_no_leaking_key(manifest: Manifest) -> None:
    """Groups that the user chose stand, with a warning."""
    options = manifest.options
    if not (manifest.paths and options.find_groups) or (key := _leaking_key(manifest)) is None:
        return
    problem = f"Images that share {key.what} have like pictures and labels, and yet are in different groups."
    if options.columns.group is not None or options.group_level is not None or options.group_pattern:
        manifest.remarks.warn(f"{problem} If it stands for patients, the test scores are too high.")
        return
    override = override_for(key, manifest, options.folder if options.folder.is_dir() else common_folder(manifest.paths))
    cure = f"pass {override}" if override else "list them in a table's column called patient"
    raise ValueError(
        f"{problem} It has values such as {some(dict.fromkeys(filter(None, key.keys)), most=3)}. If they stand for "
        f"patients, {cure}. If they do not, pass {_override_that_keeps(manifest, key)}."
    )
