"""One way to cut all the volumes of a set: what each one's header shows, and what follows for the set."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.read.frames import PLANES, Stack, Upright, is_small_cube

ACQUIRED = "acquired"  # Each volume is cut along its own slices.
_AXIAL = PLANES[3]
_CUTS = *PLANES[1:], ACQUIRED
_FLAT = 3  # A volume with so many times fewer slices than rows has no other plane worth seeing.
_NEARLY_ALONG = 0.5  # the cosine between a thick slice's normal and a plane's


class Geometry(NamedTuple):
    is_small_cube: bool
    plane: str | None = None  # The one that it was scanned in, or '' where nothing shows that. A stack has none.
    needs_its_plane: bool = False  # Its slices are so thick or so few that any other plane would be a blur.
    is_oriented: bool = True
    widths: Sequence[float] = ()  # of its frames in millimetres, when it is cut in each of `_CUTS`


def _coarse_axis(upright: Upright) -> int | None:
    shape = upright.voxels.shape
    if not upright.volume.is_parallel:
        return upright.stored_axis.tolist().index(2)
    if upright.has_thick_slices and min(shape) > 1:
        return int(upright.spacing.argmax())
    return int(np.argmin(shape)) if _FLAT * min(shape) <= np.median(shape) else None


def geometry_of_volume(upright: Upright) -> Geometry:
    volume, axis = upright.volume, _coarse_axis(upright)
    is_coarse = axis is not None
    if axis is None and volume.slice_axis is not None:
        axis = upright.stored_axis.tolist().index(volume.slice_axis)
    plane = "" if axis is None else PLANES[axis + 1]
    return Geometry(upright.is_small_cube and volume.is_parallel, plane, is_coarse, volume.is_oriented)


def geometry_of_stack(stack: Stack) -> Geometry | None:
    """Returns None for pages that cannot form a volume."""
    return None if stack.is_clip or stack.pages.ndim > 3 else Geometry(is_small_cube(stack.pages.shape))


def are_small_cubes(is_small: Sequence[bool]) -> bool:
    return bool(is_small) and 2 * sum(is_small) >= len(is_small)


def choose_plane(volumes: Sequence[Geometry]) -> str | None:
    """Returns None for a set of nothing but stacks."""
    if not (placed := [volume for volume in volumes if volume.plane is not None]):
        return None
    if needed := {volume.plane for volume in placed if volume.needs_its_plane}:
        return needed.pop() if len(needed) == 1 else ACQUIRED
    votes = Counter(volume.plane for volume in placed if volume.plane)
    return max(PLANES[:0:-1], key=votes.__getitem__)  # A tie goes to the axial plane.


def with_widths(geometry: Geometry, upright: Upright, shape: Sequence[int]) -> Geometry:
    """Adds the size of a volume, or of its part of this shape. A stack has no size."""
    if geometry.plane is None:
        return geometry
    across = (np.delete(upright.spacing * shape, axis_to_cut(upright, geometry, plane)) for plane in _CUTS)
    return geometry._replace(widths=[float(f"{sides.max():.4g}") for sides in across])


def frame_widths(volumes: Sequence[Geometry], plane: str | None) -> list[float]:
    """Returns the millimetres across each volume that has a size, when it is cut in this plane or in all three."""
    return [volume.widths[_CUTS.index(plane)] if plane else max(volume.widths) for volume in volumes if volume.widths]


def axis_to_cut(upright: Upright, geometry: Geometry, plane: str) -> int:
    scanned = PLANES.index(geometry.plane or _AXIAL) - 1
    if plane == ACQUIRED or not upright.volume.is_parallel or min(upright.voxels.shape) == 1:
        return scanned
    axis = PLANES.index(plane) - 1
    # Oblique slices, as of the heart, may lie a little nearer to one plane or to another.
    normal = upright.volume.affine[:3, upright.stored_axis[scanned]]
    is_nearly_along = abs(normal[axis]) > _NEARLY_ALONG * np.linalg.norm(normal)
    return scanned if geometry.needs_its_plane and is_nearly_along else axis
