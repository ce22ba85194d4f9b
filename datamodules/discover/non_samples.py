"""The DICOM files of an export that are not scans: reports, scout views and screenshots."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from datamodules.read.headers import Header, read_header

MASK, NO_IMAGE, SCOUT, SCREENSHOT = "mask", "not an image", "scout view", "screenshot"
DETAILS = {
    MASK: "by its values and the scan that it fits, or by its DICOM class",
    NO_IMAGE: "a DICOM report, presentation state or other object",
    SCOUT: "by DICOM's ImageType or SeriesDescription",
    SCREENSHOT: "by DICOM's ImageType, or as a secondary capture among scans",
}
_PLURALS = {
    MASK: "masks",
    NO_IMAGE: "DICOM objects that are not images",
    SCOUT: "scout views",
    SCREENSHOT: "screenshots",
}


def _kind(header: Header, studies_with_scans: set[str]) -> str | None:
    if "Segmentation" in header.storage:
        return MASK
    if "Storage" in header.storage and not re.search("Image|Volume|Map", header.storage):
        return NO_IMAGE
    if re.search(r"locali[sz]er|\bscout|topogram|surview|scanogram", header.description, re.IGNORECASE):
        return SCOUT
    if re.search(r"screen ?(save|shot|capture)|dose.?(info|report|record)|patient protocol", header.description, re.I):
        return SCREENSHOT
    # Public sets often store all their scans as secondary captures.
    return SCREENSHOT if "Secondary Capture" in header.storage and header.study in studies_with_scans else None


def find_non_samples(paths: Sequence[Path]) -> dict[Path, str]:
    """What each such file is, by its header."""
    headers = {path: header for path in paths if (header := read_header(path))}
    scans = (
        h for h in headers.values() if "Image" in h.storage and "Secondary" not in h.storage and not _kind(h, set())
    )
    studies = {header.study for header in scans} - {""}
    return {path: kind for path, header in headers.items() if (kind := _kind(header, studies))}


def count_non_samples(kinds: Mapping[Path, str]) -> str:
    counts = ", ".join(f"{count:,} {_PLURALS[kind]}" for kind, count in Counter(kinds.values()).items())
    return f"These files are not samples, and are left out: {counts}. One is {next(iter(kinds))}."
