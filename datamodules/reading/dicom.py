"""DICOM images as a viewer shows them. Only pixel data and display attributes are read."""

from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels, uid
from pydicom.multival import MultiValue

from datamodules.reading.depth import UnreadableImage, check_size, scale_by_depth, to_bytes

# pydicom's plug-in protocol, for the JPEG variants that Pillow lacks.
DECODER_DEPENDENCIES = dict.fromkeys(
    [uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes], ("imagecodecs",)
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(frame: bytes, runner: Any) -> bytes:
    import imagecodecs

    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(frame)
    else:  # naming one colour space twice turns conversion off; pydicom does that itself
        space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    return bytes(samples.astype(f"<u{runner.bits_allocated // 8}").tobytes())


for _syntax in DECODER_DEPENDENCIES:
    if "capsnets" not in pixels.get_decoder(_syntax).available_plugins:
        pixels.get_decoder(_syntax).add_plugin("capsnets", (__name__, "decode_frame"))


def _first(data: pydicom.Dataset, keyword: str) -> float | None:
    value = data.get(keyword)
    value = value[0] if isinstance(value, MultiValue) and value else value
    return None if value in (None, "") else float(value)


def _window(values: np.ndarray, centre: float, width: float, function: str) -> np.ndarray:
    """PS3.3 C.11.2.1."""
    if function == "SIGMOID":
        return to_bytes(np.tanh(2 * (values - centre) / width), -1, 1)
    if function == "LINEAR_EXACT" or width <= 1:
        return to_bytes(values, centre - width / 2, centre + width / 2)
    return to_bytes(values, centre - width / 2, centre + width / 2 - 1)


def _grey(data: pydicom.Dataset, stored: np.ndarray, stated: int | None, bit_depth: int | None) -> np.ndarray:
    slope, intercept = _first(data, "RescaleSlope") or 1.0, _first(data, "RescaleIntercept") or 0.0
    has_table = bool(data.get("ModalityLUTSequence"))
    values = pixels.apply_modality_lut(stored, data) if has_table else stored * slope + intercept
    centre, width = _first(data, "WindowCenter"), _first(data, "WindowWidth")
    if centre is not None and width is not None and width > 0:
        return _window(values, centre, width, data.get("VOILUTFunction", "LINEAR"))
    if data.get("VOILUTSequence"):
        shown = pixels.apply_voi(np.rint(values).astype(np.int32), data)
        bits = data.VOILUTSequence[0].LUTDescriptor[2]
        return scale_by_depth(shown, bits if bits < 16 else None, None)
    if has_table:
        return scale_by_depth(values, None, None)
    # With no window the whole stored range is shown, and a rescale can only reverse it.
    shown = scale_by_depth(stored, stated, bit_depth)
    return shown if slope > 0 else 255 - shown


def read_dicom(path: Path, bit_depth: int | None) -> np.ndarray:
    """uint8 [height, width, samples]."""
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if not any(keyword in data for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("the DICOM file holds no image, or is cut short; remove it or export it again")
    check_size(data.Columns, data.Rows, int(data.get("NumberOfFrames") or 1))
    if "TransferSyntaxUID" not in data.file_meta:  # old files have no header
        data.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if data.original_encoding[0] else uid.ExplicitVRLittleEndian
        )
    stored, photometric = data.pixel_array, data.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, data)[..., :3]
        return colours if colours.dtype == np.uint8 else scale_by_depth(colours, None, None)
    bits = data.get("BitsStored", 32)
    stated = bits - (data.get("PixelRepresentation") == 1) if bits < 16 else None  # 16 often names just the container
    bit_depth = bit_depth if stored.dtype.itemsize > 1 else None
    if stored.ndim == 3:
        return scale_by_depth(stored, stated, bit_depth)
    grey = _grey(data, stored, stated, bit_depth)[..., None]
    return 255 - grey if photometric == "MONOCHROME1" else grey
