"""DICOM files. Only pixel data, display attributes and the ids of the patient, study and series are read."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import pixels, uid

from datamodules.read.depth import Scaler, UnreadableImage, check_size
from datamodules.read.dicom_codecs import PLUGIN
from datamodules.read.dicom_display import display, display_as_format1

_IDS = "PatientID", "StudyInstanceUID", "SeriesInstanceUID"


def ids_of(data: pydicom.Dataset) -> tuple[str, ...]:
    return tuple(str(data.get(tag) or "").strip() for tag in _IDS)


def stored_values(data: pydicom.Dataset, format1: bool = False) -> np.ndarray:
    if "TransferSyntaxUID" not in data.file_meta:  # old files have no header
        data.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if data.original_encoding[0] else uid.ExplicitVRLittleEndian
        )
    syntax = data.file_meta.TransferSyntaxUID
    try:
        plugins = pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        name = syntax.name if syntax.name != syntax else "private"
        raise UnreadableImage(f"its encoding ({name}) is not supported; export it uncompressed") from None
    if format1 and syntax in uid.JPEG2000TransferSyntaxes:  # a file that an older run skipped stays out of it
        others = [plugin for plugin in plugins if plugin != PLUGIN]
        if not others:
            raise UnreadableImage(f"its encoding ({syntax.name}) was not read when this model was trained; train anew")
        data.pixel_array_options(decoding_plugin=others[0])
    return data.pixel_array


def _samples(data: pydicom.Dataset, stored: np.ndarray, scale: Scaler, format1: bool) -> np.ndarray:
    if data.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, data)[..., :3]
        return colours if colours.dtype == np.uint8 else Scaler()(colours)
    bits = scale.bits = data.get("BitsStored", 32)
    stated = bits - (data.get("PixelRepresentation") == 1) if bits < 16 else None  # 16 often names just the container
    if stored.itemsize == 1:
        scale.override = None
    if stored.ndim == 3:
        return scale(stored, stated)
    return (display_as_format1 if format1 else display)(data, stored, stated, scale)[..., None]


def read_dicom(path: Path, scale: Scaler, format1: bool) -> tuple[np.ndarray, tuple[str, ...]]:
    """uint8 [height, width, samples], and the ids of its patient, study and series."""
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if not any(keyword in data for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("the DICOM file holds no image, or is cut short; remove it or export it again")
    check_size(data.Columns, data.Rows, int(data.get("NumberOfFrames") or 1))
    samples = _samples(data, stored_values(data, format1), scale, format1)
    return samples, ids_of(data)
