"""From a grey DICOM image's stored values to what a viewer shows (PS3.3 C.11)."""

from collections.abc import Callable

import numpy as np
from pydicom import Dataset, pixels, uid
from pydicom.multival import MultiValue

from datamodules.read.depth import Scaler, in_strips, least_depth, to_bytes

_HOUNSFIELD = -1024, 3071  # what 12 bits hold on every scanner
_CT = uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage
_ANGIOGRAPHY = uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage


def _first(data: Dataset, keyword: str) -> float | None:
    value = data.get(keyword)
    value = value[0] if isinstance(value, MultiValue) and value else value
    return None if value in (None, "") else float(value)


def _rescale(data: Dataset) -> tuple[float, float]:
    return _first(data, "RescaleSlope") or 1.0, _first(data, "RescaleIntercept") or 0.0


def _window(data: Dataset) -> Callable[[np.ndarray], np.ndarray] | None:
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


def _holder(data: Dataset, sequence: str) -> Dataset:
    """Enhanced images keep their display attributes in functional groups."""
    for groups in "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence":
        if data.get(groups) and (items := data[groups][0].get(sequence)):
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


def _brightness(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler) -> np.ndarray:
    modality = _holder(data, "PixelValueTransformationSequence")
    view = _holder(data, "FrameVOILUTSequence")
    slope, intercept = _rescale(modality)
    is_angiogram = data.get("SOPClassUID") in _ANGIOGRAPHY or data.get("Modality") == "XA"
    table = None if is_angiogram else modality.get("ModalityLUTSequence")  # an angiogram's is for measuring

    def values(rows: np.ndarray) -> np.ndarray:
        return pixels.apply_modality_lut(rows, modality) if table else rows * slope + intercept

    if window := _window(view):
        return in_strips(lambda rows: window(values(rows)), stored)
    if view.get("VOILUTSequence"):
        greatest = max(values(row).max() for row in stored)
        voi = view.VOILUTSequence[0]
        return in_strips(lambda rows: _through_table(values(rows).astype(np.float64), voi, greatest), stored)
    if table:
        white = 2 ** least_depth(_entries(table[0]).max()) - 1
        return in_strips(lambda rows: to_bytes(values(rows), 0, white), stored)
    if not scale.override and stored.itemsize > 1:
        is_ct = data.get("SOPClassUID") in _CT or data.get("Modality") == "CT"
        if is_ct and "RescaleIntercept" in modality and modality.get("RescaleType") in (None, "", "HU"):
            return in_strips(lambda rows: to_bytes(values(rows), *_HOUNSFIELD), stored)
        if data.get("Modality") in ("NM", "PT"):  # counts have no full scale
            return to_bytes(stored, 0, float(stored.max()))
    # With no window the whole stored range is shown, and a rescale can only reverse it.
    shown = scale(stored, stated)
    return shown if slope > 0 else 255 - shown


def display(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler) -> np.ndarray:
    outside = _padding(data, stored)
    if outside.any() and not outside.all():
        stored = np.where(outside, stored[~outside].min(), stored)
    grey = _brightness(data, stored, stated, scale)
    if data.PhotometricInterpretation == "MONOCHROME1" or data.get("PresentationLUTShape") == "INVERSE":
        grey = 255 - grey
    grey[outside] = 0
    return grey


def display_as_format1(data: Dataset, stored: np.ndarray, stated: int | None, scale: Scaler) -> np.ndarray:
    """The pixels that models of format 1 were trained on, and that their splits follow from."""
    slope, intercept = _rescale(data)
    has_table = bool(data.get("ModalityLUTSequence"))
    values = pixels.apply_modality_lut(stored, data) if has_table else stored * slope + intercept
    if window := _window(data):
        grey = window(values)
    elif data.get("VOILUTSequence"):
        bits = data.VOILUTSequence[0].LUTDescriptor[2]
        grey = Scaler()(pixels.apply_voi(np.rint(values).astype(np.int32), data), bits if bits < 16 else None)
    elif has_table:
        grey = Scaler()(values)
    else:
        grey = scale(stored, stated) if slope > 0 else 255 - scale(stored, stated)
    return 255 - grey if data.PhotometricInterpretation == "MONOCHROME1" else grey
