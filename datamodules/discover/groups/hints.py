"""What a title or a word suggests. A hint settles only what the values leave open."""

import re

from datamodules.discover.words import ID_WORDS, squeezed, words_of

UNIT_WORDS = {"p", "pt", "case", "clip", "video", "vid"}
_ATTRIBUTE = re.compile(
    "site|hospital|cent(er|re)|clinic|institution|scanner|device|reader|rater|rad(iologist)?|annotator|arm"
    "|age|year|date|time|size|width|height|weight|rows|columns|slice|[xy](min|max)?|label|class|type|diagnosis"
)


def suggests_id(title: str) -> bool:
    return any(word in ID_WORDS for word in words_of(title)) or squeezed(title).endswith("id")


def suggests_attribute(title: str) -> bool:
    return any(map(_ATTRIBUTE.fullmatch, words_of(title)))
