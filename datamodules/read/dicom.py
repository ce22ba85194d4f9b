"""DICOM files. Only pixel data, display attributes and the ids of the patient, study and series are read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom
from pydicom import pixels, uid

import datamodules.read.dicom_codecs  # noqa: F401  (it registers its decoders)
from datamodules.read.depth import Scaler, UnreadableImage, check_size, least_depth, to_bytes
from datamodules.read.dicom_display import display

Display = Callable[[pydicom.Dataset, np.ndarray, int | None, Scaler], np.ndarray]
_IDS = "PatientID", "StudyInstanceUID", "SeriesInstanceUID"


def ids_of(data: pydicom.Dataset) -> tuple[str, ...]:
    return tuple(str(data.get(tag) or "").strip() for tag in _IDS)


def decoding_plugins(data: pydicom.Dataset) -> tuple[str, ...]:
    if "TransferSyntaxUID" not in data.file_meta:  # old files have no header
        data.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if data.original_encoding[0] else uid.ExplicitVRLittleEndian
        )
    syntax = data.file_meta.TransferSyntaxUID
    try:
        return pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        name = syntax.name if syntax.name != syntax else "private"
        raise UnreadableImage(f"its encoding ({name}) is not supported; export it uncompressed") from None


def stored_values(data: pydicom.Dataset) -> np.ndarray:
    decoding_plugins(data)  # It says why an encoding cannot be read.
    return data.pixel_array


def samples_of(data: pydicom.Dataset, scale: Scaler, show: Display = display) -> np.ndarray:
    """Returns uint8 [height, width, samples]."""
    stored = stored_values(data)
    scale.by_values = None  # The header knows better.
    if data.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, data)[..., :3]
        return colours if colours.dtype == np.uint8 else to_bytes(colours, 0, 2 ** least_depth(colours.max()) - 1)
    bits = scale.bits = data.get("BitsStored", 32)
    stated = bits - (data.get("PixelRepresentation") == 1) if bits < 16 else None  # 16 often names just the container
    if stored.itemsize == 1:
        scale.override = None
    if stored.ndim == 3:
        return scale(stored, stated)
    return show(data, stored, stated, scale)[..., None]


def open_single_frame(path: Path) -> pydicom.Dataset:
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if not any(keyword in data for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("the DICOM file holds no image, or is cut short; remove it or export it again")
    check_size(data.Columns, data.Rows, int(data.get("NumberOfFrames") or 1))
    return data
