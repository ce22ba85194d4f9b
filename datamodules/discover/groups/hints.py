"""What a title or a word suggests. A hint settles only what the values leave open."""

import re

from datamodules.discover.words import squeezed, words_of

PATIENT_WORDS = {"patient", "pat", "subject", "subj", "sub", "participant", "person"}
UNIT_WORDS = {"p", "pt", "case", "clip", "video", "vid"}
STORAGE_WORDS = {  # A number after one of these counts files, and not people.
    *("images", "imgs", "scans", "files", "data", "dataset", "input", "dicom", "png", "jpg", "jpeg", "slice", "view"),
    *("part", "batch", "chunk", "shard", "disk", "folder", "fold", "archive"),
}
_GROUPS = "patient|pat|mrn|pid", "subject|subj|participant|person", "case", "lesion", "study|exam|slide", "group"
_NUMBERED = "id|uid|no|nr|num|number|code|name|key"
_ATTRIBUTE = re.compile(
    "site|hospital|cent(er|re)|clinic|institution|scanner|device|reader|rater|rad(iologist)?|annotator|arm"
    "|age|year|date|time|size|width|height|weight|rows|columns|slice|[xy](min|max)?|label|class|type|diagnosis"
)


def group_rank(title: str) -> int | None:
    """It is lower for the wider group: a patient has lesions."""
    name = squeezed(title)
    return next((rank for rank, kind in enumerate(_GROUPS) if re.fullmatch(f"({kind})({_NUMBERED})?", name)), None)


def suggests_id(title: str) -> bool:
    return any(re.fullmatch(_NUMBERED, word) for word in words_of(title)) or squeezed(title).endswith("id")


def suggests_attribute(title: str) -> bool:
    return any(map(_ATTRIBUTE.fullmatch, words_of(title)))
