"""How a set's scans are shown to a model. It is decided once, from the evidence of all of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from datamodules.read.cutting import Slabbing, cut, cut_pages, frames_of_pages
from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import Frame, Region, Stack, Stated, Upright, Volume
from datamodules.read.greys import (
    CT,
    CT_OFFSET,
    CT_WINDOWS,
    FIXED,
    OFFSET,
    PET,
    GreyScale,
    Values,
    check_fit,
    choose_grey_scale,
    grey_levels,
    measure,
    mixed_units,
    with_uptake,
)
from datamodules.read.planes import (
    ACQUIRED,
    Geometry,
    are_small_cubes,
    axis_to_cut,
    choose_plane,
    frame_widths,
    geometry_of_stack,
    geometry_of_volume,
    with_widths,
)
from datamodules.read.squares import largest_usual


class Evidence(NamedTuple):
    """What one scan contributes to the decisions for its set."""

    values: Values | None = None  # None where its file says which grey each value has
    geometry: Geometry | None = None  # None for a picture or a clip
    is_picture: bool = False
    sequence: str = ""


def voters(evidence: Sequence[Evidence]) -> dict[str, tuple[dict[int, Values], bool]]:
    """Returns the values that decide each sequence's grey scale, by their position, and if they are of pictures."""
    votes = {}
    for name in sorted({scan.sequence for scan in evidence}):
        measured = {at: scan.values for at, scan in enumerate(evidence) if scan.values and scan.sequence == name}
        of_volumes = {at: values for at, values in measured.items() if not evidence[at].is_picture}
        votes[name] = of_volumes or measured, not of_volumes
    return votes


@dataclass(frozen=True, kw_only=True)
class Showing:
    """The fields are options of `DataOptions`. What is still open, a scan decides as a set of one."""

    window: Sequence[float] = ()
    grey_scale: str | None = None
    grey_range: Sequence[float] = ()
    sequence_scales: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # a grey scale and then its range
    ct_colours: bool = False
    planes: int | None = None
    plane: str | None = None
    centred: bool | None = None
    field_of_view: float | None = None  # the millimetres across a frame
    settled: bool = False

    @property
    def _slabbing(self) -> Slabbing:
        return Slabbing()

    @property
    def _keeps_sizes(self) -> bool:
        return True

    def for_sequence(self, name: str) -> Self:
        """Returns how the scans of one sequence are shown."""
        if not self.sequence_scales:
            return self
        scale, *limits = self.sequence_scales.get(name) or [None]
        if not scale or self.grey_scale not in (None, scale):  # A user may overrule what a model has stored.
            scale, limits = self.grey_scale, list(self.grey_range)
        is_ct = scale in (CT, CT_OFFSET) and not limits
        return replace(
            self, grey_scale=scale, grey_range=limits, sequence_scales={}, ct_colours=self.ct_colours and is_ct
        )

    def shows_alike(self, other: Self, sequence: str) -> bool:
        one, two = self.for_sequence(sequence), other.for_sequence(sequence)
        return replace(one, grey_range=list(one.grey_range)) == replace(two, grey_range=list(two.grey_range))

    def _with_scale(self, values: Sequence[Values], are_pictures: bool) -> Self:
        is_open = not self.grey_scale or (self.grey_scale in (FIXED, PET) and not self.grey_range)
        if not values or not is_open or self.window:
            return self
        name, limits = choose_grey_scale(values, self.grey_scale)
        if not (self.grey_scale or are_pictures):
            return self._with_scale_of_volumes(GreyScale(name, limits), values)
        # Pictures follow their bit depth, unless they are CT.
        is_chosen = self.grey_scale or (name == CT and not self.settled)
        return replace(self, grey_scale=name, grey_range=limits) if is_chosen else self

    def _with_scale_of_volumes(self, scale: GreyScale, values: Sequence[Values]) -> Self:
        name, limits = with_uptake(scale, values)
        # A model that has settled on other images has seen no such colours.
        in_colour = name in (CT, CT_OFFSET) and not limits and not self.settled
        return replace(self, grey_scale=name, grey_range=limits, ct_colours=in_colour)

    def _with_scales(self, evidence: Sequence[Evidence]) -> Self:
        each = {
            name: self.for_sequence(name)._with_scale(list(values.values()), are_pictures)
            for name, (values, are_pictures) in voters(evidence).items()
        }
        if len(each) <= 1 and not self.sequence_scales:
            return next(iter(each.values()), self)
        scales = {name: [one.grey_scale, *one.grey_range] for name, one in each.items() if one.grey_scale}
        in_colour = self.ct_colours or any(one.ct_colours for one in each.values())
        return replace(self, sequence_scales={**self.sequence_scales, **scales}, ct_colours=in_colour)

    def decided(self, evidence: Sequence[Evidence]) -> Self:
        """Returns a copy in which the evidence has filled in what was open."""
        showing = self._with_scales(evidence)
        if not (volumes := [scan.geometry for scan in evidence if scan.geometry]):
            return showing
        are_crops = are_small_cubes([volume.is_small_cube for volume in volumes])
        if (self.planes or (3 if are_crops and not self.plane else 1)) == 3:
            centred = are_crops if self.centred is None else self.centred
            showing = replace(showing, planes=3, centred=centred, ct_colours=False)
        else:
            showing = replace(showing, planes=1, plane=self.plane or choose_plane(volumes))
        widths = frame_widths(volumes, showing.plane)
        is_open = self._keeps_sizes and not (self.field_of_view or self.settled)
        return replace(showing, field_of_view=largest_usual(widths)) if widths and is_open else showing

    def conflict(self, evidence: Sequence[Evidence]) -> tuple[list[int], list[int]] | None:
        """Returns the positions of the CT scans and of the others, if a scale is still to be chosen for both."""
        for name, (values, are_pictures) in voters(evidence).items():
            if self.for_sequence(name).grey_scale or self.window or (self.settled and are_pictures):
                continue
            if mixed := mixed_units(list(values.values()), are_pictures):
                positions = list(values)
                return [positions[at] for at in mixed[0]], [positions[at] for at in mixed[1]]
        return None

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

    def _colours(self, values: np.ndarray, measured: Values, is_inverse: bool) -> list[Callable[[], np.ndarray]]:
        is_ct = self.grey_scale in (CT, CT_OFFSET) and not self.window
        windows = CT_WINDOWS if self.ct_colours and is_ct and values.ndim == 3 else ()
        scales = (GreyScale(str(self.grey_scale), window) for window in windows)
        others = (partial(grey_levels, values, measured, scale, is_inverse) for scale in scales)
        return [partial(self._greys, values, measured, is_inverse), *others]

    def _cut(self, upright: Upright, geometry: Geometry, region: Region | None = None) -> list[Frame]:
        if self.planes == 3 and not upright.volume.is_parallel:
            raise UnreadableImage("its slices are not parallel, so it has no three planes; train with data.planes=1")
        axes = range(3) if self.planes == 3 else [axis_to_cut(upright, geometry, str(self.plane))]
        across = self.field_of_view if geometry.widths else None
        return cut(upright, axes, bool(self.centred), self._slabbing, across, region)

    def _of_volume(self, upright: Upright, geometry: Geometry) -> tuple[list[Frame], Evidence]:
        stated, geometry = upright.volume.stated, with_widths(geometry, upright, upright.voxels.shape)
        width = float(np.median(upright.spacing * upright.voxels.shape)) if geometry.plane is not None else 0
        evidence = Evidence(measured := measure(upright.voxels, stated, width), geometry)
        showing = self.decided([evidence])
        colours = showing._colours(upright.voxels, measured, stated.is_inverse)
        upright = upright._replace(colours=colours) if colours[1:] else upright.with_greys(colours[0]())
        return showing._cut(upright, geometry), evidence

    def frames_within(self, upright: Upright, region: Region, evidence: Evidence) -> tuple[list[Frame], Evidence]:
        """Cuts a part of a scan that has been shown whole."""
        if not (geometry := evidence.geometry) or (geometry.plane is None and self.decided([evidence]).planes != 3):
            return cut_pages(upright, region), evidence
        geometry = with_widths(geometry, upright, upright.voxels[region].shape)
        evidence = evidence._replace(geometry=geometry)
        return self.decided([evidence])._cut(upright, geometry, region), evidence

    def frames(self, scan: Volume | Stack) -> tuple[list[Frame], Evidence]:
        if isinstance(scan, Volume):
            upright = Upright.of(scan)
            return self._of_volume(upright, geometry_of_volume(upright))
        geometry = geometry_of_stack(scan)
        if geometry and self.decided([Evidence(None, geometry)]).planes == 3:
            return self._of_volume(Upright.of(scan.as_volume()), geometry)
        if not geometry and scan.pages.dtype == np.uint8 and not self.window:
            return frames_of_pages(scan, scan.pages), Evidence()
        evidence = Evidence(measured := measure(scan.pages, scan.stated), geometry)
        greys = [colour() for colour in self.decided([evidence])._colours(scan.pages, measured, scan.stated.is_inverse)]
        return frames_of_pages(scan, np.stack(greys, -1) if len(greys) > 1 else greys[0]), evidence

    def _grey_sentence(self) -> str:
        limits = "from {:g} (black) to {:g} (white)"
        if self.window:
            return f"Values were shown {limits.format(*self.window)}."
        if self.sequence_scales:
            names: dict[str, list[str]] = {}
            for name in self.sequence_scales:
                names.setdefault(self.for_sequence(name)._grey_sentence(), []).append(name)
            return " ".join(f"{sentence[:-1]} (in {' and '.join(alike)})." for sentence, alike in names.items())
        if self.grey_scale == PET and self.grey_range:
            return (
                "Uptake was shown on one logarithmic scale for all scans, with ordinary tissue at {:g} and white at "
                "{:g}: as SUV where that was known, and else as the ratio to the scan's own tissue."
            ).format(*self.grey_range)
        if self.grey_scale in (CT, CT_OFFSET):
            stored = f", stored with an offset of {OFFSET:,}," if self.grey_scale == CT_OFFSET else ""
            shown = "on one curve from -1,000 to 1,000, with most grey levels between -160 and 240"
            if self.grey_range:
                shown = f"in the window that the scans state, {limits.format(*self.grey_range)}"
            elif self.ct_colours:
                shown = "in three colours: {}, from {} to {}, and from {:,} to {:,}".format(
                    shown, *np.ravel(CT_WINDOWS)
                )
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
        size = f"Every frame spanned {self.field_of_view:g} mm." if self.field_of_view else ""
        return " ".join(filter(None, [self._plane_sentence(), size, self._grey_sentence()]))
