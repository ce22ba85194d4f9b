"""How a set's scans are shown to a model. It is decided once, from the evidence of all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import Frame, Stack, Stated, Upright, Volume, cut, frames_of_pages
from datamodules.read.greys import (
    CT,
    CT_OFFSET,
    FIXED,
    OFFSET,
    GreyScale,
    Values,
    check_fit,
    choose_grey_scale,
    grey_levels,
    measure,
    mixed_units,
)
from datamodules.read.planes import (
    ACQUIRED,
    Geometry,
    are_small_cubes,
    axis_to_cut,
    choose_plane,
    geometry_of_stack,
    geometry_of_volume,
)


class Evidence(NamedTuple):
    """What one scan contributes to the decisions for its set."""

    values: Values | None = None  # None where its file says which grey each value has
    geometry: Geometry | None = None  # None for a picture or a clip
    is_picture: bool = False


def voters(evidence: Sequence[Evidence]) -> tuple[dict[int, Values], bool]:
    """Returns the values that decide the grey scale, by their position, and whether they are those of pictures."""
    measured = {at: scan.values for at, scan in enumerate(evidence) if scan.values}
    of_volumes = {at: values for at, values in measured.items() if not evidence[at].is_picture}
    return of_volumes or measured, not of_volumes


@dataclass(frozen=True, kw_only=True)
class Showing:
    """The fields are options of `DataOptions`. What is still open, a scan decides as a set of one."""

    window: Sequence[float] = ()
    grey_scale: str | None = None
    grey_range: Sequence[float] = ()
    planes: int | None = None
    plane: str | None = None
    centred: bool | None = None
    settled: bool = False

    def decided(self, evidence: Sequence[Evidence]) -> Self:
        """Returns a copy in which the evidence has filled in what was open."""
        showing = self
        values, are_pictures = voters(evidence)
        is_open = not self.grey_scale or (self.grey_scale == FIXED and not self.grey_range)
        if values and is_open and not self.window:
            name, limits = choose_grey_scale(list(values.values()), self.grey_scale)
            # Pictures follow their bit depth, unless they are CT.
            if self.grey_scale or not are_pictures or (name == CT and not self.settled):
                showing = replace(showing, grey_scale=name, grey_range=limits)
        if volumes := [scan.geometry for scan in evidence if scan.geometry]:
            are_crops = are_small_cubes([volume.is_small_cube for volume in volumes])
            planes = self.planes or (3 if are_crops and not self.plane else 1)
            if planes == 3:
                return replace(showing, planes=3, centred=are_crops if self.centred is None else self.centred)
            return replace(showing, planes=1, plane=self.plane or choose_plane(volumes))
        return showing

    def conflict(self, evidence: Sequence[Evidence]) -> tuple[list[int], list[int]] | None:
        """Returns the positions of the CT scans and of the others, if a scale is still to be chosen for both."""
        values, are_pictures = voters(evidence)
        if self.grey_scale or self.window or (self.settled and are_pictures):
            return None
        positions, mixed = list(values), mixed_units(list(values.values()), are_pictures)
        return mixed and ([positions[at] for at in mixed[0]], [positions[at] for at in mixed[1]])

    def unused(self, evidence: Sequence[Evidence], has_deep_pictures: bool) -> dict[str, str]:
        """Returns each option that a user gave in vain, with the reason. A stored model's may meet any images."""
        has_values = any(scan.values for scan in evidence)
        volumes = [scan.geometry for scan in evidence if scan.geometry]
        faults = [
            ("window", not (has_values or has_deep_pictures), "the set has no volume and no image of over 8 bits"),
            ("grey_scale", self.window, "data.window sets black and white already"),
            ("grey_scale", not has_values, "the set has no volume; data.window also applies to deep pictures"),
            ("planes", not volumes, "the set has no volume"),
            ("plane", self.planes == 3, "data.planes=3 cuts every plane"),
            ("plane", all(volume.plane is None for volume in volumes), "no scan is a volume with an orientation"),
        ]
        return {name: why for name, is_idle, why in faults if is_idle and getattr(self, name) and not self.settled}

    def _greys(self, values: np.ndarray, measured: Values, is_inverse: bool = False) -> np.ndarray:
        if self.window:
            return grey_levels(values, measured, GreyScale(FIXED, self.window), is_inverse)
        scale = GreyScale(str(self.grey_scale), self.grey_range)
        check_fit(measured, scale)
        return grey_levels(values, measured, scale, is_inverse)

    def greys_of_picture(self, values: np.ndarray) -> tuple[np.ndarray | None, Evidence]:
        """Shows signed or fractional values. It returns no greys if the picture's bit depth is to decide them."""
        evidence = Evidence(measured := measure(values, Stated()), is_picture=True)
        showing = self.decided([evidence])
        return showing._greys(values, measured) if showing.grey_scale else None, evidence

    def _of_volume(self, upright: Upright, geometry: Geometry) -> tuple[list[Frame], Evidence]:
        stated = upright.volume.stated
        width = float(np.median(upright.spacing * upright.voxels.shape)) if geometry.plane is not None else 0
        evidence = Evidence(measured := measure(upright.voxels, stated, width), geometry)
        showing = self.decided([evidence])
        if showing.planes == 3 and not upright.volume.is_parallel:
            raise UnreadableImage("its slices are not parallel, so it has no three planes; train with data.planes=1")
        axes = range(3) if showing.planes == 3 else [axis_to_cut(upright, geometry, str(showing.plane))]
        greys = showing._greys(upright.voxels, measured, stated.is_inverse)
        return cut(upright, greys, axes, bool(showing.centred)), evidence

    def frames(self, scan: Volume | Stack) -> tuple[list[Frame], Evidence]:
        if isinstance(scan, Volume):
            upright = Upright.of(scan)
            return self._of_volume(upright, geometry_of_volume(upright))
        geometry = geometry_of_stack(scan)
        if geometry and self.decided([Evidence(None, geometry)]).planes == 3:
            return self._of_volume(Upright.of(scan.as_volume()), geometry)
        if not geometry and scan.pages.dtype == np.uint8 and not self.window:
            return frames_of_pages(scan.pages, scan.aspect), Evidence()
        evidence = Evidence(measured := measure(scan.pages, scan.stated), geometry)
        greys = self.decided([evidence])._greys(scan.pages, measured, scan.stated.is_inverse)
        return frames_of_pages(greys, scan.aspect), evidence

    def _grey_sentence(self) -> str:
        limits = "from {:g} (black) to {:g} (white)"
        if self.window:
            return f"Values were shown {limits.format(*self.window)}."
        if self.grey_scale in (CT, CT_OFFSET):
            stored = f", stored with an offset of {OFFSET:,}," if self.grey_scale == CT_OFFSET else ""
            shown = "on one curve from -1,000 to 1,000, with most grey levels between -160 and 240"
            if self.grey_range:
                shown = f"in the window that the scans state, {limits.format(*self.grey_range)}"
            return f"Hounsfield units{stored} were shown {shown}."
        if self.grey_scale == FIXED and self.grey_range:
            return f"All scans were shown on one scale, {limits.format(*self.grey_range)}."
        return "Each scan was shown between its percentiles 0.1 and 99.9." if self.grey_scale else ""

    def _plane_sentence(self) -> str:
        if self.planes == 3:
            return "Volumes were cut in three planes, with three slabs as the colours of each frame."
        if self.plane == ACQUIRED:
            return "Each volume was cut in the plane that it was scanned in."
        if self.plane:
            return f"Volumes were cut in the {self.plane} plane."
        return "Each stored slice was a frame." if self.planes else ""

    @property
    def description(self) -> str:
        """This says how the scans were shown, for a paper's methods. It is empty for ordinary pictures."""
        return f"{self._plane_sentence()} {self._grey_sentence()}".strip()
