"""One grey scale for a whole set: what each scan's values show, what follows for the set, and the greys themselves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.read.depth import UnreadableImage, finite_range, in_strips, to_bytes
from datamodules.read.frames import Stated
from datamodules.read.uptake import is_suv, peak_of, tissue_level, uptake_curve

CT, CT_OFFSET, FIXED, PERCENTILES, PET = "ct", "ct_offset", "fixed", "percentiles", "pet"
OFFSET = 1024  # Some CT is stored with this added, so that no value is negative.
# Lung, soft tissue and bone in one picture. Soft tissue gets the most grey levels.
_HOUNSFIELD, _GREY = (-1000, -160, 240, 1000), (0, 60, 215, 255)
CT_WINDOWS = (0, 80), (-1000, 1000)  # These are green and blue beside that curve, so that soft tissue stays grey.
_MOST_LABELS = 16
_VALUES_FOR_A_PERCENTILE = 2**22
_VALUES_AS_EVIDENCE = 2**16
_BLACK_BELOW = 0.01  # of a fixed range
_WIDEST_CROP = 180  # millimetres
_FEW = 0.05  # of a set's pictures

# These say how far a scan's values agree with Hounsfield units.
NOT_CT, MAY_BE_CT, LIKE_SOFT_TISSUE, LIKE_OFFSET_CT, SURELY_OFFSET_CT, SURELY_CT = range(6)


class Values(NamedTuple):
    """What a scan's header and the bulk of its values show. No single voxel decides any of it."""

    units: int
    low: float  # This and `high` leave out a thousandth at each end.
    high: float
    middle: float  # the median, without the background
    is_bytes: bool  # All its values are whole numbers from 0 to 255.
    modality: str = ""
    window: Sequence[float] = ()
    tissue: float = 0  # This is the usual value in the body, or zero if the values are no amounts.
    peak: float = 0  # of its brightest spot
    to_suv: float = 0

    @property
    def to_uptake(self) -> float:
        """This factor gives the SUV or, where that is not known, the ratio to the scan's own tissue."""
        factors = (factor for factor in (self.to_suv, 1) if is_suv(factor * self.tissue))
        return next(factors, 1 / (self.tissue or 1))

    @property
    def has_hot_spots(self) -> bool:
        """Its percentiles would turn spots of very different uptake equally white."""
        if self.modality or not self.tissue:
            return self.modality == "PT"
        if is_suv(self.tissue):
            return self.peak > 5 * self.tissue or self.peak > max(2 * self.tissue, 1.5 * self.high)
        return self.peak > max(10 * self.tissue, 2 * self.high)

    @property
    def is_blank(self) -> bool:
        return self.low == self.high


class GreyScale(NamedTuple):
    name: str
    range: Sequence[float] = ()  # The values that are black and white. CT without them gets the usual curve.
    # For PET they are the uptake of ordinary tissue, and white.


def _some(values: np.ndarray, count: int) -> np.ndarray:
    """Returns about `count` of the finite values, evenly spread and sorted."""
    axes = min(3, values.ndim)
    step = int(np.ceil((values.size / count) ** (1 / axes)))
    some = values[(slice(None, None, step),) * axes].astype(np.float32).ravel()
    return np.sort(some[np.isfinite(some)])


def _at(ordered: np.ndarray, share: float) -> float:
    return float(ordered[round(share * (len(ordered) - 1))])


def _share(ordered: np.ndarray, low: float, high: float) -> float:
    start, stop = ordered.searchsorted(np.array([low, high], ordered.dtype))
    return float(stop - start) / len(ordered)


def _rises_from_zero(ordered: np.ndarray, bright: float) -> bool:
    """MRI and PET have a floor or a background at 0. CT passes through 0, between fat and muscle."""
    has_floor = ordered[0] > -1 and _share(ordered, -1, max(5, 0.005 * bright)) >= 0.01
    near_zero = _share(ordered, -max(8, 0.005 * bright), max(8, 0.005 * bright))
    return bool(has_floor or (near_zero >= max(0.1, _share(ordered, 15, 110) / 2) and _at(ordered, 0.75) > 100))


def _units(ordered: np.ndarray, inner: np.ndarray, is_wide: bool) -> int:
    """CT has air near -1000, fat near -100 and other soft tissue near 40. Only a crop can be without air."""
    air, bright = _share(ordered, -1100, -700), _at(inner, 0.99)
    is_air_a_peak = air > max(_share(ordered, -700, -300), 1.5 * _share(inner, -1500, -1100))
    if air >= 0.02 and is_air_a_peak and _at(ordered, 0.75) < 1500 and _at(ordered, 0.98) < 4000:
        return SURELY_CT
    tissue = _share(inner, 400, np.inf)
    is_soft_tissue_a_peak = _share(inner, 880, 1140) > max(0.4 * tissue, 2 * _share(inner, 400, 800))
    if tissue >= 0.02 and is_soft_tissue_a_peak and _at(inner, 0.01) > -150 and bright < 4200:
        may_be_bone = _share(inner, 880, 1140) < 3 * (_share(inner, 600, 860) + _share(inner, 1160, 1420))
        return LIKE_OFFSET_CT if may_be_bone else SURELY_OFFSET_CT
    is_too_bright = _at(inner, 0.75) > 2000 or (_at(inner, 0.5) > 700 and _at(inner, 0.05) > 200)
    if is_too_bright or bright - _at(inner, 0.01) < 15 or _at(inner, 0.5) < -1100:
        return NOT_CT
    if _share(ordered, -1100, -max(20, 0.15 * _at(inner, 0.9))) >= 0.02:
        is_difference = abs(_at(inner, 0.5)) < 10 and abs(_at(inner, 0.25) + _at(inner, 0.75)) < 20
        has_fat = _share(inner, -250, 400) > 0.7 and _at(ordered, 0.01) < -50 and not is_difference
        return LIKE_SOFT_TISSUE if has_fat else MAY_BE_CT
    return NOT_CT if is_wide or _rises_from_zero(ordered, bright) else MAY_BE_CT


def measure(values: np.ndarray, stated: Stated, width: float = 0) -> Values:
    """`width` is that of the scanned field in millimetres, if it is known."""
    least, greatest = finite_range(values)
    ordered = _some(values, _VALUES_AS_EVIDENCE)
    if not len(ordered) or _at(ordered, 0.001) == _at(ordered, 0.999):  # Its object is too small for the sample.
        ordered = np.array([least, greatest], np.float32)
    inner = ordered[ordered > ordered[0]] if least < greatest else ordered  # The least value may be padding.
    units = _units(ordered, inner, width > _WIDEST_CROP)
    if stated.modality == "CT":
        units = SURELY_CT if stated.is_hounsfield else units
    elif stated.modality:
        units = NOT_CT
    is_bytes = least >= 0 and greatest <= 255 and bool((ordered == np.rint(ordered)).all())
    low, high = (least, greatest) if is_bytes else (_at(ordered, 0.001), _at(ordered, 0.999))
    tissue = tissue_level(ordered)
    may_be_pet = tissue and stated.modality in ("", "PT", "NM") and (stated.modality or values.dtype.kind == "f")
    uptake = tissue, peak_of(values, high) if may_be_pet else high, stated.to_suv
    return Values(units, low, high, _at(inner, 0.5), is_bytes, stated.modality, list(stated.window), *uptake)


def mixed_units(scans: Sequence[Values], are_pictures: bool = False) -> tuple[list[int], list[int]] | None:
    """Returns the positions of the CT scans and of those that cannot be CT, if the set has both."""
    ct = [at for at, scan in enumerate(scans) if scan.units == SURELY_CT and not scan.is_blank]
    others = [at for at, scan in enumerate(scans) if scan.units in (NOT_CT, LIKE_OFFSET_CT) and not scan.is_blank]
    # One slice says less than a volume does, so a few that differ are no evidence.
    return (ct, others) if min(len(ct), len(others)) > are_pictures * _FEW * len(scans) else None


def _common_window(scans: Sequence[Values]) -> Sequence[float]:
    windows = np.array([scan.window for scan in scans if scan.window])
    if not len(windows):
        return ()
    distinct, counts = np.unique(windows, axis=0, return_counts=True)
    return list(distinct[counts.argmax()].tolist()) if counts.max() >= 0.9 * len(scans) else ()


def _fixed_range(scans: Sequence[Values]) -> Sequence[float]:
    """Returns the range of bytes, of a few labels, of values from 0 to 1, or of CT crops from inside one organ."""
    low, high, dimmest = min(s.low for s in scans), max(s.high for s in scans), min(s.high for s in scans)
    if all(scan.is_bytes for scan in scans):
        white = high if high < _MOST_LABELS else 255
    elif low > -0.05 and 0.25 < high < 1.05:
        white = 1
    elif -250 < low < 0 and high < 400 and all(s.units != NOT_CT and 10 < s.middle < 110 for s in scans):
        return [low, high]
    else:
        return ()
    return [0.0, float(white)] if dimmest >= _BLACK_BELOW * white else ()


def _uptake_range(scans: Sequence[Values]) -> Sequence[float]:
    tissue = float(np.median([scan.tissue * scan.to_uptake or 1 for scan in scans]))
    peak = max(scan.peak * scan.to_uptake for scan in scans)
    return [float(f"{value:.2g}") for value in (tissue, np.clip(1.25 * peak, 3 * tissue, 100 * tissue))]


def with_uptake(scale: GreyScale, scans: Sequence[Values]) -> GreyScale:
    """Returns the scale for PET in place of percentiles, if the scans are PET."""
    scans = [scan for scan in scans if not scan.is_blank]
    is_pet = scans and 5 * sum(scan.has_hot_spots for scan in scans) >= len(scans) and all(s.tissue for s in scans)
    return GreyScale(PET, _uptake_range(scans)) if is_pet and scale.name == PERCENTILES else scale


def choose_grey_scale(scans: Sequence[Values], name: str | None = None) -> GreyScale:
    """Returns the scale that suits all of the scans, or completes the one of this `name`."""
    scans = [scan for scan in scans if not scan.is_blank]
    if name == FIXED and scans:
        return GreyScale(FIXED, [min(scan.low for scan in scans), max(scan.high for scan in scans)])
    if name == PET and scans:
        return GreyScale(PET, _uptake_range(scans))
    if name or not scans:
        return GreyScale(name or PERCENTILES)
    not_ct, _, soft, *offset, surely = np.bincount([scan.units for scan in scans], minlength=SURELY_CT + 1)
    if surely > not_ct or (soft >= len(scans) / 4 and not not_ct):
        return GreyScale(CT, _common_window(scans))
    if sum(offset) >= 0.75 * len(scans) and not_ct <= 0.1 * len(scans):
        return GreyScale(CT_OFFSET)
    return GreyScale(FIXED, fixed) if (fixed := _fixed_range(scans)) else GreyScale(PERCENTILES)


def check_fit(scan: Values, scale: GreyScale) -> None:
    """Refuses a scan that the scale would turn all white, all black or all grey."""
    if scan.is_blank:
        return
    if scale.name in (CT, CT_OFFSET):
        is_other_modality = scan.modality not in ("", "CT")
        is_flat = scan.high - scan.low < 15 and not scan.is_bytes
        is_too_bright = scan.middle > 1500 or scan.high > 4500
        fits = scan.units != NOT_CT or not (is_other_modality or is_flat or is_too_bright)
        wanted = "CT in Hounsfield units"
    elif scale.name == PET:
        fits, wanted = bool(scan.tissue) and scan.modality not in ("CT", "MR"), "PET"
    elif scale.name == FIXED and scale.range:
        black, white = scale.range
        fits = black - 0.05 * (white - black) <= scan.middle <= white + 0.05 * (white - black)
        if not black and white in (1, 255):  # Such a set was scaled before we saw it, and a new scan must be too.
            fits = fits and _BLACK_BELOW * white <= scan.high <= 1.5 * white
        wanted = f"values from {black:g} to {white:g}"
    else:
        return
    if not fits:
        what = f"it is {scan.modality}, with" if scan.modality else "it has"
        raise UnreadableImage(
            f"{what} values from {scan.low:,.5g} to {scan.high:,.5g}, and the grey scale is for {wanted}; give it in "
            "those units, or pass data.grey_scale=percentiles"
        )


def _percentiles(values: np.ndarray) -> tuple[float, float]:
    ordered = _some(values, _VALUES_FOR_A_PERCENTILE)
    black, white = np.quantile(ordered, [0.001, 0.999]).tolist() if len(ordered) else (0, 0)
    if white <= black:
        return finite_range(values)
    is_undershoot = -0.25 * white < black < 0 and _share(ordered, -np.inf, -0.02 * white) < 0.05
    return 0 if is_undershoot else black, white


def ct_curve(values: np.ndarray, offset: float = 0) -> np.ndarray:
    knots = np.add(_HOUNSFIELD, offset)
    if values.dtype == np.int16 and values.size > 2**16:  # A table is several times as fast.
        table = ct_curve(np.arange(2**16, dtype=np.uint16).view(np.int16), offset)
        return in_strips(lambda strip: table.take(strip.view(np.uint16)), values)
    return in_strips(lambda strip: np.rint(np.interp(strip, knots, _GREY)), values)


def grey_levels(values: np.ndarray, scan: Values, scale: GreyScale, is_inverse: bool = False) -> np.ndarray:
    """Returns uint8. What is not a finite number lies outside the scan, and is black."""
    # How a CT is stored is no choice of scale: the same tissue gets the same grey either way.
    is_offset = scan.units != SURELY_CT if scale.name == CT_OFFSET else scan.units == SURELY_OFFSET_CT
    offset = OFFSET * (is_offset and scale.name in (CT, CT_OFFSET))
    with np.errstate(invalid="ignore"):
        if scale.name == PERCENTILES or (scale.name in (FIXED, PET) and not scale.range):
            greys = to_bytes(values, *_percentiles(values))
        elif scale.name == PET:
            greys = uptake_curve(values, *(limit / scan.to_uptake for limit in scale.range))
        elif scale.range:
            greys = to_bytes(values, scale.range[0] + offset, scale.range[1] + offset)
        else:
            greys = ct_curve(values, offset)
    if is_inverse:
        np.subtract(255, greys, out=greys)
    if values.dtype.kind == "f":
        greys[~np.isfinite(values)] = 0
    return greys
