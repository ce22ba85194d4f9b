"""Where DICOM slices lie: which of them form the scan, and in what order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from datamodules.read.depth import UnreadableImage
from datamodules.read.dicom_display import holder
from datamodules.read.frames import FROM_DICOM_AXES

DUPLICATE, ODD = "duplicate", "odd picture"
SAME_PLACE = 0.01  # millimetres
_EVEN = 0.05  # of a step
_GAP = 1.75  # steps
_SAME_DIRECTION = 0.01  # in each cosine
_ANGLED = np.cos(np.radians(45))  # Slices further from the series' direction than this are in another plane.


class Slice(NamedTuple):
    position: np.ndarray
    orientation: np.ndarray  # along a row, and then down a column
    spacing: np.ndarray  # between rows, and between columns
    shape: tuple[int, ...]
    kind: str  # its SOP class and ImageType

    @classmethod
    def of(cls, data: Dataset, frame: int = 0) -> "Slice":
        return cls(
            np.array(holder(data, "PlanePositionSequence", frame).get("ImagePositionPatient") or [], float),
            np.array(holder(data, "PlaneOrientationSequence", frame).get("ImageOrientationPatient") or [], float),
            np.array(holder(data, "PixelMeasuresSequence", frame).get("PixelSpacing") or [1, 1], float),
            (data.get("Rows", 0), data.get("Columns", 0), data.get("SamplesPerPixel") or 1),
            f"{data.get('SOPClassUID')} {data.get('ImageType')}",
        )

    @property
    def normal(self) -> np.ndarray:
        return np.cross(self.orientation[:3], self.orientation[3:])

    def is_parallel_to(self, other: "Slice") -> bool:
        return np.allclose(self.orientation, other.orientation, atol=_SAME_DIRECTION)


class Arrangement(NamedTuple):
    order: list[int]  # the slices that form the scan
    affine: np.ndarray
    positions: np.ndarray | None  # where they are unevenly spaced
    is_parallel: bool
    left_out: dict[int, str]  # the other slices, and what each is


def _require_no_repeat(positions: np.ndarray) -> None:
    if repeats := np.count_nonzero(np.diff(positions) < SAME_PLACE):
        raise UnreadableImage(
            f"{repeats:,} of its slices repeat the position of another with other pixels, so it is 4-D; keep the "
            "files of one time point or echo"
        )


def require_whole(positions: np.ndarray) -> None:
    """A scanner may change its step within a series. One long step among equal ones is a missing slice."""
    _require_no_repeat(positions)
    steps = np.diff(positions)
    for at, step in enumerate(steps):
        around = np.concatenate([steps[max(0, at - 1) : at], steps[at + 1 : at + 2]])
        common = np.median(steps) if len(steps) > 2 else steps.min()
        is_multiple = step >= _GAP * common and abs(step / common - round(step / common)) < 2 * _EVEN
        is_in_thicker_part = len(around) and np.abs(around / step - 1).min() < _EVEN
        if is_multiple and not is_in_thicker_part:
            raise UnreadableImage(
                f"a slice is missing: after slice {at + 1} of {len(positions)} there is a step of {step:.3g} mm, "
                f"where {common:.3g} mm is usual; copy the series again"
            )


def grid_of(first: Slice, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the affine of slices at these heights, and the heights if they are uneven."""
    steps = np.diff(positions) if len(positions) > 1 else np.ones(1)
    along, down = first.orientation.reshape(2, 3)
    affine = np.eye(4)
    affine[:3, :3] = np.stack([along * first.spacing[1], down * first.spacing[0], first.normal * steps.mean()], 1)
    return FROM_DICOM_AXES @ affine, positions if np.ptp(steps) > _EVEN * steps.mean() else None


def placement_of(slices: Sequence[Slice], affine: np.ndarray) -> np.ndarray:
    """Returns the affine that leads from the first of these ordered slices to the last, also with a tilted gantry."""
    placement = FROM_DICOM_AXES @ affine
    placement[:3, 3] = slices[0].position
    if len(slices) > 1:
        placement[:3, 2] = (slices[-1].position - slices[0].position) / (len(slices) - 1)
    return FROM_DICOM_AXES @ placement


def _duplicates(slices: Sequence[Slice], read: Callable[[int], np.ndarray]) -> list[int]:
    at_position = defaultdict(list)
    for index, one in enumerate(slices):
        at_position[one.position.round(2).tobytes(), one.orientation.round(2).tobytes()].append(index)
    duplicates = []
    for first, *others in at_position.values():
        for index in others:
            if not np.array_equal(read(first), read(index), equal_nan=True):
                break
            duplicates.append(index)
    return duplicates


def _derived_pictures(slices: Sequence[Slice]) -> list[int]:
    """A projection or an annotated copy may take the position of a slice. Its header tells it from all the others."""
    kinds = Counter(one.kind for one in slices)
    positions = Counter(one.position.round(2).tobytes() for one in slices)
    is_lone = [kinds[one.kind] == 1 and positions[one.position.round(2).tobytes()] > 1 for one in slices]
    return np.flatnonzero(is_lone).tolist() if max(kinds.values()) >= 3 else []


def _blocks(slices: Sequence[Slice], indices: Sequence[int]) -> list[list[int]]:
    """Returns the groups of slices that have one size and one direction, with the largest first."""
    blocks: list[list[int]] = []
    for index in indices:
        one = slices[index]
        alike = (b for b in blocks if slices[b[0]].shape == one.shape and slices[b[0]].is_parallel_to(one))
        if (block := next(alike, None)) is None:
            blocks.append(block := [])
        block.append(index)
    return sorted(blocks, key=len, reverse=True)


def arrange(slices: Sequence[Slice], read: Callable[[int], np.ndarray]) -> Arrangement:
    """Orders slices along their normal. A tilted gantry's slices are taken as they are."""
    left_out = dict.fromkeys(_duplicates(slices, read), DUPLICATE)
    distinct = [index for index in range(len(slices)) if index not in left_out]
    left_out |= {distinct[at]: ODD for at in _derived_pictures([slices[index] for index in distinct])}
    blocks = _blocks(slices, [index for index in distinct if index not in left_out])

    def goes_with(block: list[int], other: list[int]) -> bool:
        one, two = slices[block[0]], slices[other[0]]
        cosines = (one.orientation * two.orientation).reshape(2, 3).sum(1)
        return one.shape == two.shape and cosines.min() > _ANGLED

    main = max(blocks, key=lambda block: sum(len(other) for other in blocks if goes_with(block, other)))
    odd = [block for block in blocks if not goes_with(main, block)]
    blocks = [block for block in blocks if goes_with(main, block)]
    # A reference picture comes alone. Several slices of another kind are another scan.
    if odd and (len(odd[0]) > 1 or 3 * len(odd) > sum(map(len, blocks))):
        if slices[odd[0][0]].shape != slices[main[0]].shape:
            raise UnreadableImage("its slices differ in size, so they form no volume; keep those of one size")
        raise UnreadableImage("its slices lie in several planes, so they form no volume; keep those of one plane")
    left_out |= {block[0]: ODD for block in odd}

    first, order, steps = slices[main[0]], [], []
    for block in sorted(blocks, key=lambda block: np.mean([slices[at].position @ first.normal for at in block])):
        heights = np.array([slices[index].position for index in block]) @ slices[block[0]].normal
        order += [block[at] for at in heights.argsort()]
        heights.sort()
        # Angled blocks, as through the discs of a spine, have gaps on purpose.
        (require_whole if len(blocks) == 1 else _require_no_repeat)(heights)
        steps += np.diff(heights).tolist()
    if len(blocks) > 1:
        heights = np.arange(len(order)) * np.median(steps or [1])
    return Arrangement(order, *grid_of(first, heights), len(blocks) == 1, left_out)
