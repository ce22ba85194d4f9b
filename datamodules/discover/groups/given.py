"""The groups that the user names: a column, a level of folders or a pattern."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.discover.folders import folders_of
from datamodules.discover.groups.candidate import Candidate, Claim
from datamodules.discover.groups.columns import keys_in
from datamodules.discover.words import spelling, split_in_name
from datamodules.manifest import Manifest
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.remarks import some

_MOST_PARTS = 8  # of a path or a name
_MOST_PATHS_FOR_A_RULE = 2000


def _by_level(manifest: Manifest, root: Path, level: int) -> list[str]:
    """The folders down to that level, without classes and splits, so that a patient is one group under any of them."""
    keys = []
    for path, label in zip(manifest.paths or (), manifest.strata.tolist(), strict=True):
        folders = folders_of(path, root)
        depth = level if level > 0 else len(folders) + level + 1
        above = folders[:depth] if 0 < depth <= len(folders) else ()
        own = spelling(manifest.labels.stratum_names[label])
        keys.append("/".join(name for name in above if spelling(name) != own and split_in_name(name) is None))
    names = [key.rpartition("/")[2] for key in keys]
    return names if len(set(names)) == len(set(keys)) else keys


def _by_pattern(manifest: Manifest, pattern: str) -> list[str]:
    matches = (re.search(pattern, path.name) for path in manifest.paths or ())
    return [("-".join(filter(None, match.groups())) or match[0]) if match else "" for match in matches]


def _rules(levels: Iterable[int]) -> Iterator[dict[str, Any]]:
    yield from ({"group_level": level} for level in levels)
    yield {"group_pattern": r"^\D+"}
    for skipped in range(_MOST_PARTS):
        yield {"group_pattern": "^" + r"\D*\d+\D" * skipped + r"\D*(\d+)"}
        yield {"group_pattern": "^" + "[^-_ ]*[-_ ]" * skipped + "([^-_. ]+)"}


def rule_for(candidate: Candidate, manifest: Manifest, root: Path, levels: Iterable[int]) -> dict[str, Any]:
    """The option, among these levels and some patterns, that groups the images as the candidate does. Or none."""
    for rule in _rules(levels):
        level, pattern = rule.get("group_level"), rule.get("group_pattern", "")
        other = Candidate(_by_level(manifest, root, level) if level else _by_pattern(manifest, pattern), "", Claim.FORM)
        if (other.codes[candidate.codes >= 0] >= 0).all() and other.contains(candidate) and candidate.contains(other):
            return rule
    return {}


def rule_of_groups(manifest: Manifest) -> dict[str, Any]:
    """Returns the option that finds these groups in the paths, also in a folder with no level of classes. Or none."""
    few = slice(_MOST_PATHS_FOR_A_RULE)
    if not (manifest.paths and manifest.groups and any(groups := manifest.groups[few])):
        return {}
    first = replace(manifest, paths=manifest.paths[few], labels=manifest.labels.take(few))
    return rule_for(Candidate(keys_in(groups), "", Claim.PATIENT), first, manifest.options.folder, (-1, -2, -3))


def override_for(candidate: Candidate, manifest: Manifest, root: Path) -> str | None:
    """A setting that groups the images as the candidate does, if there is one."""
    if candidate.is_column:
        return shlex.quote(f"data.columns.group={candidate.title}")
    rule = rule_for(candidate, manifest, root, range(1, _MOST_PARTS))
    return next((shlex.quote(f"data.{name}={value}") for name, value in rule.items()), None)


def given_groups(manifest: Manifest, root: Path, options: DataOptions) -> Candidate | None:
    """None if neither the options nor the set name any."""
    title = None if options.columns.group in (None, NO_COLUMN) else str(options.columns.group)
    if options.group_level or options.group_pattern:
        setting = "data.group_level" if options.group_level else "data.group_pattern"
        level, pattern = options.group_level, options.group_pattern or ""
        keys = _by_level(manifest, root, level) if level else _by_pattern(manifest, pattern)
        lacking = [manifest.name_of(row) for row, key in enumerate(keys) if not key]
        if len(lacking) == len(keys):
            raise ValueError(f"{setting} finds no group for any image, such as {lacking[0]}. Correct it.")
        if lacking:
            manifest.remarks.warn(
                f"{setting} finds no group for {len(lacking):,} images, so each stands alone.", lacking
            )
        what = f"the folders at level {level}" if level else "a pattern in the file names"
        return Candidate(keys_in(keys), what, Claim.PATIENT)
    if manifest.groups is not None and any(manifest.groups):
        what = f"the column {title!r}" if title else "the groups that come with the images"
        return Candidate(keys_in(manifest.groups), what, Claim.PATIENT)
    if title is None:
        return None
    for name, cells in manifest.columns.items():
        if spelling(name) == spelling(title) and any(keys := keys_in(cells)):
            return Candidate(keys, f"the column {name!r}", Claim.PATIENT, title=name)
    raise ValueError(
        f"The column {title!r} is absent or empty. Set data.columns.group to one of: {some(manifest.columns)}."
    )
