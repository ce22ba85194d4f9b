"""What a DICOM file says of itself, without reading its pixels."""

from pathlib import Path
from typing import NamedTuple

from datamodules.read.opening import quiet_decoders, sniff

_TAGS = ["SOPClassUID", "ImageType", "SeriesDescription", "StudyInstanceUID", "ImageLaterality", "Laterality"]
_TAGS += ["PatientID", "SeriesInstanceUID", "ImagePositionPatient", "ImageOrientationPatient", "NumberOfFrames"]
_NEVER_DICOM = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"  # so that a large set of these is not opened twice


class Header(NamedTuple):
    storage: str  # the name of its SOP class, such as `CT Image Storage`
    description: str  # its ImageType and SeriesDescription
    study: str
    side: str
    ids: tuple[str, ...]  # of its patient, study and series; they must reach no output
    is_slice: bool  # one frame, with a position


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
            )
    except Exception:  # pydicom raises all kinds on a damaged header
        return None
