"""Repairing a split that leaves a class out of a part, where moving whole groups would mend that."""

from collections.abc import Collection, Sequence

import numpy as np

_MOST_MOVES = 3  # One repair may take from a part that must then be repaired in turn.


class _Board:
    """The part of each unit, and how many images of each class every part has."""

    def __init__(self, parts: np.ndarray, labels: np.ndarray, units: np.ndarray, donors: Sequence[int]) -> None:
        _, first, self.unit_of_row = np.unique(units, return_index=True, return_inverse=True)
        self.part_of_unit, self.donors = parts[first], donors
        self.content = np.zeros((len(first), labels.max() + 1), int)
        np.add.at(self.content, (self.unit_of_row, labels), 1)
        self.counts = {part: self.content[self.part_of_unit == part].sum(0) for part in donors}

    def move(self, unit: int, part: int) -> None:
        self.counts[int(self.part_of_unit[unit])] -= self.content[unit]
        self.counts[part] += self.content[unit]
        self.part_of_unit[unit] = part

    def offers(self, label: int, part: int) -> list[int]:
        """Returns units that have the class: one for each donor and mix of classes, the least missed first."""
        units = np.flatnonzero((self.content[:, label] > 0) & (self.part_of_unit != part))

        def cost(unit: int) -> tuple[bool, int, int]:
            donor = int(self.part_of_unit[unit])
            is_last = ((self.counts[donor] == self.content[unit]) & (self.content[unit] > 0)).any()
            return bool(is_last), self.donors.index(donor), int(self.content[unit].sum())

        kinds: dict[tuple[int, bytes], int] = {}
        for unit in sorted(units.tolist(), key=cost):
            kinds.setdefault((self.part_of_unit[unit], (self.content[unit] > 0).tobytes()), unit)
        return list(kinds.values())[:12]


def with_every_class(
    parts: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray,
    classes: Collection[int],
    needy: Sequence[int],
    donors: Sequence[int],
) -> np.ndarray:
    """Moves as few units as it can, so that each `needy` part has each of the `classes`. A sound split stays as it is.

    Args:
        parts: Each image's part. The order of the images decides among equal units.
        labels: Each image's class.
        units: A number that the images share which must stay together.
        classes: The classes that matter.
        needy: The parts that need every class. None of them loses a class.
        donors: The parts that may change, with the needy ones. The first gives first, and none is emptied.
    """
    rows = np.flatnonzero(np.isin(parts, donors))
    classes = np.intersect1d(list(classes), labels[rows]).astype(int).tolist()
    if all(np.isin(classes, labels[parts == part]).all() for part in needy):
        return parts
    in_order = np.unique(units[rows], return_index=True, return_inverse=True)
    board = _Board(parts[rows], labels[rows], in_order[1][in_order[2]], donors)
    filled = [part for part in donors if board.counts[part].any()]

    def gaps() -> set[tuple[int, int]]:
        return {(part, label) for part in needy for label in classes if not board.counts[part][label]}

    def close(tolerated: set[tuple[int, int]], moves: int) -> bool:
        if not (open_gaps := gaps() - tolerated):
            return all(board.counts[part].any() for part in filled)
        part, label = min(open_gaps)
        for unit in board.offers(label, part) if moves else ():
            donor = int(board.part_of_unit[unit])
            board.move(unit, part)
            if close(tolerated, moves - 1):
                return True
            board.move(unit, donor)
        return False

    for part in needy:
        for label in classes:
            if (part, label) in gaps() and np.count_nonzero(board.content[:, label]) > sum(
                board.counts[other][label] > 0 for other in needy
            ):
                any(close(gaps() - {(part, label)}, moves) for moves in range(1, _MOST_MOVES + 1))
    repaired = parts.copy()
    repaired[rows] = board.part_of_unit[board.unit_of_row]
    return repaired
