"""What a column is for, as far as its title says."""

import re

from datamodules.discover.words import ID_WORDS, squeezed, words_of

_PATH = re.compile(r"(image|img|file|scan|picture|photo|dicom)+(path|name|id|index)?|(rel|relative|full)?path|fname")
_LABELS = (  # in order of preference
    *("label", "labels", "class", "classname", "classlabel", "diagnosis", "dx", "findinglabels", "findinglabel"),
    *(
        "finding",
        "findings",
        "target",
        "groundtruth",
        "category",
        "pathology",
        "classification",
        "disease",
        "classid",
        "labelid",
    ),
    *("grade", "level", "outcome", "diagnose", "diagnostic", "diagnostico", "diagnóstico", "klasse", "classe", "clase"),
)
_GROUPS = "patient|pat|mrn|pid", "subject|subj|participant|person", "case", "lesion", "study|exam|slide", "group"
_READER = re.compile("reader|rater|grader|annotator|label+er|observer|reviewer|expert|doctor|rad|[a-z]+ologist")
_NUMBERED = f"({'|'.join(ID_WORDS)})?"
_SPLITS = {"split", "subset", "set", "partition", "fold", "kfold", "istest", "istrain", "isvalid", "isval"}
_FILLERS = {"patient", "image", "scan", "study", "is", "of", "at", "name", "id", "number"}
_CIRCUMSTANCES = {
    *("age", "sex", "gender", "male", "female", "race", "ethnicity", "weight", "bmi", "date", "time", "year", "arm"),
    *("site", "hospital", "center", "centre", "clinic", "institution", "country", "source", "dataset", "url"),
    *("scanner", "manufacturer", "modality", "view", "position", "side", "laterality", "eye", "lateral"),
    *("localization", "location", "format", "size", "width", "height", "rows", "columns", "spacing", "slice"),
    *("x", "y", "xmin", "xmax", "ymin", "ymax", "notes", "note", "comment", "comments", "license", "magnification"),
}


def names_path(title: str) -> bool:
    return bool(_PATH.fullmatch(squeezed(title)))


def names_id(title: str) -> bool:
    return bool({"id", "uid", "name", "code"} & set(words_of(title))) or squeezed(title).endswith("id")


def names_mask(title: str) -> bool:
    return bool(re.search("mask|segm", squeezed(title)))


def label_rank(title: str) -> int | None:
    return _LABELS.index(squeezed(title)) if squeezed(title) in _LABELS else None


def last_word_rank(title: str) -> int | None:
    """As `label_rank`, but also for `Final diagnosis (2021)`. `dx_type` is about a label, and is none."""
    words = [word for word in words_of(re.sub(r"\(.*\)", "", title)) if word.isalpha()]
    return label_rank(title) if label_rank(title) is not None or not words else label_rank(words[-1])


def names_reader(title: str) -> bool:
    return any(map(_READER.fullmatch, words_of(title)))


def names_visit(title: str) -> bool:
    return bool({"visit", "session", "timepoint", "study", "exam", "scan", "series", "slice"} & set(words_of(title)))


def group_rank(title: str) -> int | None:
    """Lower for the wider group: a patient has lesions. A bare `group` may well be the arm of a trial."""
    name = squeezed(title)
    return next((rank for rank, kind in enumerate(_GROUPS) if re.fullmatch(f"({kind}){_NUMBERED}", name)), None)


def names_split(title: str) -> bool:
    return squeezed(title) in _SPLITS


def suggests_attribute(title: str) -> bool:
    """Tells whether the whole title describes a patient or a scan. `Patient Age` does, and `Dry eye` does not."""
    words = {word for word in words_of(title) if word.isalpha()} - _FILLERS
    return names_split(title) or (bool(words) and words <= {*_CIRCUMSTANCES, "frontal", "ap", "pa"})


def names_role(title: str) -> bool:
    return names_path(title) or names_split(title) or label_rank(title) is not None or group_rank(title) is not None
