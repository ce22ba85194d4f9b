"""What a DICOM file says of itself, without reading its pixels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.read.frames import PLANES
from datamodules.read.opening import quiet_decoders, sniff

_TAGS = ["SOPClassUID", "ImageType", "SeriesDescription", "StudyInstanceUID", "ImageLaterality", "Laterality"]
_TAGS += ["PatientID", "SeriesInstanceUID", "ImagePositionPatient", "ImageOrientationPatient", "NumberOfFrames"]
_TAGS += ["Modality", "SeriesNumber", "ViewPosition", "ContrastBolusAgent"]
_NEVER_DICOM = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"  # so that a large set of these is not opened twice


class Header(NamedTuple):
    storage: str  # the name of its SOP class, such as `CT Image Storage`
    description: str  # its ImageType and SeriesDescription
    study: str
    side: str
    ids: tuple[str, ...]  # of its patient, study and series; they must reach no output
    is_slice: bool  # one frame, with a position
    series_description: str
    series_number: int
    modality: str
    view: str  # of a radiograph, such as PA or MLO
    frames: int
    plane: str  # the nearest to a slice's own
    depth: float  # a slice's position across that plane, in millimetres
    has_agent: bool  # whether it names a contrast agent


def _place(data: Any) -> tuple[str, float]:
    try:
        axis = int(np.abs(np.cross(*np.array(data.ImageOrientationPatient, float).reshape(2, 3))).argmax())
        return PLANES[axis + 1], float(data.ImagePositionPatient[axis])
    except (AttributeError, TypeError, ValueError, IndexError):
        return "", 0.0


def read_header(path: Path) -> Header | None:
    """None for another format, and for a file that cannot be read: decoding it will say why."""
    try:
        if path.suffix.casefold() in _NEVER_DICOM or sniff(path) != "dicom":
            return None
        import pydicom

        from datamodules.read.dicom import ids_of

        with quiet_decoders():
            data = pydicom.dcmread(path, force=True, stop_before_pixels=True, specific_tags=[*_TAGS])
            storage = data.get("SOPClassUID") or data.file_meta.get("MediaStorageSOPClassUID")
            is_placed = data.get("ImagePositionPatient") and data.get("ImageOrientationPatient")
            return Header(
                storage.name if storage else "",
                f"{data.get('ImageType') or ''} {data.get('SeriesDescription') or ''}".replace("_", " "),
                str(data.get("StudyInstanceUID") or ""),
                str(data.get("ImageLaterality") or data.get("Laterality") or ""),
                ids_of(data),
                bool(is_placed) and int(data.get("NumberOfFrames") or 1) == 1,
                str(data.get("SeriesDescription") or ""),
                number if isinstance(number := data.get("SeriesNumber"), int) else 0,
                str(data.get("Modality") or ""),
                str(data.get("ViewPosition") or ""),
                int(data.get("NumberOfFrames") or 1),
                *_place(data),
                str(data.get("ContrastBolusAgent") or "").strip().casefold() not in ("", "no", "none"),
            )
    except Exception:  # pydicom raises all kinds on a damaged header
        return None
