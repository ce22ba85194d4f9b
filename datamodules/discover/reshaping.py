"""Tables that must be taken apart or put together before their columns have roles."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from datamodules.discover.cells import holds_marks, mark_in
from datamodules.discover.locator import Locator
from datamodules.discover.table import Table
from datamodules.discover.words import split_in_name

_MOST_FINDINGS = 100


def _image_and_rest(cell: str, locator: Locator) -> tuple[str, str] | None:
    for joint in reversed(list(re.finditer(r"[ _:|/-]+", cell))):
        if locator.knows(image := cell[: joint.start()]) or locator.find_several(image):
            return image, cell[joint.end() :]
    return None


def with_findings_apart(table: Table, locator: Locator) -> tuple[Table, str] | None:
    """Divides a column whose cells join an image and a finding, as `ID7_mass` does. Its title is returned too."""
    for title, cells in table.columns.items() if "finding" not in table.columns else ():
        if not cells or 2 * sum(_image_and_rest(cell, locator) is None for cell in cells[:20]) > len(cells[:20]):
            continue
        pairs = [_image_and_rest(cell, locator) for cell in cells]
        names = {pair[1] for pair in pairs if pair}
        if not (2 <= len(names) <= min(_MOST_FINDINGS, len(cells) // 2) and all(name[:1].isalpha() for name in names)):
            continue
        ending = re.compile(rf"(.*?)[ _:|/-]+({'|'.join(map(re.escape, names))})")  # for images that are not here
        whole = [
            pair or (match.groups() if (match := ending.fullmatch(cell)) else (cell, ""))
            for pair, cell in zip(pairs, cells, strict=True)
        ]
        images, findings = map(list, zip(*whole, strict=True))
        return replace(table, columns=table.columns | {title: images, "finding": findings}), title
    return None


def _finding_names(tables: Sequence[Table], titles: Sequence[str]) -> list[str]:
    if len(set(titles)) == len(titles):
        return list(titles)
    names = [re.split(r"[ _.-]+", table.sheet.tab or table.sheet.path.stem) for table in tables]
    shared = set(names[0]).intersection(*names)
    return ["_".join(word for word in words if word not in shared) for words in names]


def _side_by_side(parts: Sequence[tuple[Table, str]]) -> Table | None:
    tables = [table for table, _ in parts]
    titles = [next(title for title in table.columns if title != path) for table, path in parts]
    names, (first, path) = _finding_names(tables, titles), parts[0]
    marks = [
        dict(zip(table.columns[key], table.columns[title], strict=True))
        for (table, key), title in zip(parts, titles, strict=True)
    ]
    columns = [[of_table[image] for image in first.columns[path]] for of_table in marks]
    # Versions and folds of one table are numbered, or they nearly agree.
    are_versions = len({re.sub(r"\d", "", name) for name in names} - {"", path}) < len(names) or all(
        sum(mark_in(a) == mark_in(b) for a, b in zip(*pair, strict=True)) > 0.9 * len(first.lines)
        for pair in itertools.combinations(columns, 2)
    )
    if are_versions:
        return None
    joined = {path: first.columns[path], **dict(zip(names, columns, strict=True))}
    return replace(first, columns=joined, untitled=first.untitled & {path}, joined=[table.sheet for table in tables])


def with_findings_together(tables: Sequence[tuple[Table, str]]) -> list[tuple[Table, str]]:
    """Joins tables that each mark the same images for one finding. A table comes with its column of paths."""
    alike: dict[object, list[tuple[Table, str]]] = defaultdict(list)
    for table, path in tables:
        images, others = table.columns[path], [cells for title, cells in table.columns.items() if title != path]
        is_part = len(others) == 1 and holds_marks(others[0]) and len(set(images)) == len(images)
        key = table.sheet.path.parent, split_in_name(table.sheet.tab or table.sheet.path.stem), frozenset(images)
        alike[key if is_part and not table.overlong_line else table].append((table, path))
    result = []
    for parts in alike.values():
        joined = _side_by_side(parts) if len(parts) > 1 else None
        result += [(joined, parts[0][1])] if joined else parts
    return result
