"""From a grey DICOM image's stored values to what a viewer shows (PS3.3 C.11)."""

from collections.abc import Callable, Sequence

import numpy as np
from pydicom import Dataset, pixels, uid
from pydicom.multival import MultiValue
from pydicom.valuerep import TM

from datamodules.read.depth import Scaler, in_strips, least_depth, to_bytes
from datamodules.read.frames import Stated
from datamodules.read.uptake import SUV_RANGE, uptake_curve

_HOUNSFIELD = -1024, 3071  # what 12 bits hold on every scanner
_CT = uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage
_MODALITIES = "CT", "MR", "PT", "NM", "US", "OPT", "XA", "MG"  # Others, such as OT, say nothing of the values.
_ANGIOGRAPHY = uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage


def _first(data: Dataset, keyword: str) -> float | None:
    value = data.get(keyword)
    value = value[0] if isinstance(value, MultiValue) and value else value
    return None if value in (None, "") else float(value)


def rescale_of(data: Dataset) -> tuple[float, float]:
    return _first(data, "RescaleSlope") or 1.0, _first(data, "RescaleIntercept") or 0.0


def window_of(data: Dataset) -> Callable[[np.ndarray], np.ndarray] | None:
    centre, width = _first(data, "WindowCenter"), _first(data, "WindowWidth")
    if centre is None or width is None or not width > 0:
        return None
    function = data.get("VOILUTFunction", "LINEAR")
    if function == "SIGMOID":
        return lambda values: to_bytes(np.tanh(2 * (values - centre) / width), -1, 1)
    is_exact = function == "LINEAR_EXACT" or width <= 1
    return lambda values: to_bytes(values, centre - width / 2, centre + width / 2 - (0 if is_exact else 1))


def _entries(table: Dataset) -> np.ndarray:
    content = table.LUTData
    if not isinstance(content, bytes):
        return np.atleast_1d(np.array(content))
    count = table.LUTDescriptor[0] or 2**16
    if len(content) < 2 * count:  # entries of 8 bits may be packed two to a word
        return np.frombuffer(content, np.uint8)[:count]
    return np.frombuffer(content, ">u2" if table.original_encoding[1] is False else "<u2")[:count]


def _through_table(values: np.ndarray, table: Dataset, greatest: float) -> np.ndarray:
    entries = _entries(table)
    _, start, bits = table.LUTDescriptor
    if start >= 2**15 and greatest < start:  # a negative start, written as unsigned
        start -= 2**16
    shown = entries[np.rint(values - start).astype(np.int64).clip(0, len(entries) - 1)]
    return to_bytes(shown, 0, 2 ** (bits if entries.max() < 2**bits else least_depth(entries.max())) - 1)


def holder(data: Dataset, sequence: str, frame: int = 0) -> Dataset:
    """Enhanced images keep a frame's attributes in functional groups."""
    for groups, item in ("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0):
        if data.get(groups) and (items := data[groups][item].get(sequence)):
            return items[0]
    return data


def _padding(data: Dataset, stored: np.ndarray) -> np.ndarray:
    """Where the image lies outside the scanned field."""
    limits = [data.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    numbers = [int.from_bytes(n, "little") if isinstance(n, bytes) else n for n in limits if n is not None]
    if not numbers:
        return np.zeros(stored.shape, bool)
    # Writers mix up signed and unsigned here.
    bounds = np.array(numbers).astype(stored.dtype) if stored.itemsize == 2 else np.array(numbers)
    return (stored >= bounds.min()) & (stored <= bounds.max())


def _modality_table(data: Dataset, modality: Dataset) -> Sequence[Dataset] | None:
    is_angiogram = data.get("SOPClassUID") in _ANGIOGRAPHY or data.get("Modality") == "XA"
    return None if is_angiogram else modality.get("ModalityLUTSequence")  # an angiogram's is for measuring


def _is_ct(data: Dataset) -> bool:
    return data.get("SOPClassUID") in _CT or data.get("Modality") == "CT"


def _is_hounsfield(data: Dataset, modality: Dataset) -> bool:
    return _is_ct(data) and "RescaleIntercept" in modality and modality.get("RescaleType") in (None, "", "HU")


def _is_inverse(data: Dataset) -> bool:
    return data.PhotometricInterpretation == "MONOCHROME1" or data.get("PresentationLUTShape") == "INVERSE"


def _to_suv(data: Dataset) -> float:
    """Returns the factor from becquerels per millilitre to the SUV by body weight, or zero if it is not known."""
    if data.get("Units") != "BQML" or not data.get("RadiopharmaceuticalInformationSequence"):
        return 0
    tracer, correction = data.RadiopharmaceuticalInformationSequence[0], data.get("DecayCorrection")
    try:
        dose = float(tracer.RadionuclideTotalDose)
        if correction == "START":
            times = TM(str(tracer.RadiopharmaceuticalStartTime)), TM(str(data.SeriesTime))
            injected, scanned = (3600 * time.hour + 60 * time.minute + time.second for time in times)
            dose *= 0.5 ** ((scanned - injected) % 86400 / float(tracer.RadionuclideHalfLife))
        return 1000 * float(data.PatientWeight) / dose if correction in ("START", "ADMIN") else 0
    except (AttributeError, TypeError, ValueError, ZeroDivisionError):  # Anonymisers remove or blank these.
        return 0


def _brightness(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler, frame: int) -> np.ndarray:
    modality = holder(data, "PixelValueTransformationSequence", frame)
    view = holder(data, "FrameVOILUTSequence", frame)
    slope, intercept = rescale_of(modality)
    table = _modality_table(data, modality)

    def values(rows: np.ndarray) -> np.ndarray:
        return pixels.apply_modality_lut(rows, modality) if table else rows * slope + intercept

    if scale.window and stored.itemsize > 1:
        scale.bits = 8 * stored.itemsize
        return in_strips(lambda rows: to_bytes(values(rows), *scale.window), stored)
    if window := window_of(view):
        return in_strips(lambda rows: window(values(rows)), stored)
    if view.get("VOILUTSequence"):
        greatest = max(values(row).max() for row in stored)
        voi = view.VOILUTSequence[0]
        return in_strips(lambda rows: _through_table(values(rows).astype(np.float64), voi, greatest), stored)
    if table:
        white = 2 ** least_depth(_entries(table[0]).max()) - 1
        return in_strips(lambda rows: to_bytes(values(rows), 0, white), stored)
    if not scale.override and stored.itemsize > 1:
        if _is_hounsfield(data, modality):
            return in_strips(lambda rows: to_bytes(values(rows), *_HOUNSFIELD), stored)
        if scale.in_suv and (factor := _to_suv(data)):
            return uptake_curve(factor * values(stored), *SUV_RANGE)
        if data.get("Modality") in ("NM", "PT"):  # counts have no full scale
            return to_bytes(stored, 0, float(stored.max()))
    # With no window the whole stored range is shown, and a rescale can only reverse it.
    shown = scale(stored, stated)
    return shown if slope > 0 else 255 - shown


def display(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler, frame: int = 0) -> np.ndarray:
    outside = _padding(data, stored)
    if outside.any() and not outside.all():
        stored = np.where(outside, stored[~outside].min(), stored)
    grey = _brightness(data, stored, stated, scale, frame)
    if _is_inverse(data):
        grey = 255 - grey
    grey[outside] = 0
    return grey


def has_display_rule(data: Dataset) -> bool:
    view = holder(data, "FrameVOILUTSequence")
    return bool(window_of(view) or view.get("VOILUTSequence"))


def real_values(data: Dataset, stored: np.ndarray, frame: int = 0) -> np.ndarray:
    """Returns a frame in the scanner's units as float32, with NaN for its padding."""
    modality = holder(data, "PixelValueTransformationSequence", frame)
    slope, intercept = rescale_of(modality)
    has_table = _modality_table(data, modality)
    values = (pixels.apply_modality_lut(stored, modality) if has_table else stored * slope + intercept).astype("f4")
    values[_padding(data, stored)] = np.nan
    return values


def stated_of(data: Dataset, frame: int = 0) -> Stated:
    modality, view = (holder(data, name, frame) for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"))
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    window = (centre - width / 2, centre + width / 2 - 1) if centre is not None and width and width > 1 else ()
    name = "CT" if _is_ct(data) else data.get("Modality")
    name = name if name in _MODALITIES else ""
    return Stated(name, _is_hounsfield(data, modality), window, _is_inverse(data), _to_suv(data))


def _sides(data: Dataset, *others: str) -> MultiValue[float] | None:
    measures = holder(data, "PixelMeasuresSequence")
    for keyword in "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", *others:
        sides = measures.get(keyword) or data.get(keyword)
        if isinstance(sides, MultiValue) and len(sides) == 2 and all(side and 0 < side < np.inf for side in sides):
            return sides
    return None


def aspect_of(data: Dataset) -> float:
    """Returns a pixel's height over its width."""
    return round(float(sides[0] / sides[1]), 3) if (sides := _sides(data, "PixelAspectRatio")) else 1


def pixel_area_of(data: Dataset) -> float | None:
    """Returns square millimetres."""
    return float(sides[0] * sides[1]) if (sides := _sides(data)) else None
