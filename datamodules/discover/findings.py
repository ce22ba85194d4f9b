"""From the rows about each image to its marks, where several findings are predicted together."""

from collections import Counter
from collections.abc import Mapping, Sequence

from datamodules.discover.label_columns import Mark, Marks
from datamodules.discover.words import label_key, squeezed
from datamodules.options import DataOptions
from datamodules.read.files import natural_order
from datamodules.remarks import Remarks, some

_NOTHING = "nofinding", "nofindings", "none"  # in a list of findings, these say that there is none


def names_of(rows: Sequence[Marks], spellings: Mapping[str, str]) -> list[str]:
    """The findings that these rows of one image mark as present."""
    return list(dict.fromkeys(spellings[name] for marks in rows for name, own in marks.items() if own == Mark.PRESENT))


def offer(images: Sequence[Sequence[Marks]], spellings: Mapping[str, str]) -> str:
    counts = Counter(name for rows in images for name in names_of(rows, spellings))
    names = sorted(set(spellings.values()), key=lambda name: (-counts[name], name))
    return f"one of: {some((f'{name} ({counts[name]:,})' for name in names), most=40)}"


def mark_of(rows: Sequence[Marks], names: Sequence[str]) -> Mark:
    """For one finding, which has these spellings."""
    of_rows = (max((marks[name] for name in names if name in marks), default=Mark.ABSENT) for marks in rows)
    return max(of_rows, default=Mark.MISSING)


def all_findings(spellings: Mapping[str, str], are_columns: bool) -> list[str]:
    names = list(dict.fromkeys(spellings.values()))
    return names if are_columns else sorted((own for own in names if squeezed(own) not in _NOTHING), key=natural_order)


def mark_findings(
    images: Sequence[Sequence[Marks]],
    findings: Sequence[str],
    spellings: Mapping[str, str],
    options: DataOptions,
    remarks: Remarks,
) -> list[dict[str, int]]:
    """For each image and finding: 1 for present, 0 for absent, or -1 for no label."""
    written = {}
    for finding in findings:
        if not (names := [name for name in spellings if label_key(name) == label_key(finding)]):
            raise ValueError(f"There is no finding {finding!r}. Each of data.findings is {offer(images, spellings)}.")
        written[spellings[names[0]]] = names
    if len(written) < len(findings):
        raise ValueError("data.findings names a finding twice. Name each once.")
    marks = [{finding: mark_of(rows, names) for finding, names in written.items()} for rows in images]
    uncertain = {"positive": 1, "negative": 0}.get(options.uncertain or "skip", -1)
    values = {Mark.PRESENT: 1, Mark.ABSENT: 0, Mark.MISSING: -1, Mark.UNCERTAIN: uncertain}
    counts = Counter(mark for own in marks for mark in own.values())
    remarks.note(f"These findings are predicted together: {some(written, most=40)}. data.findings= chooses others.")
    if masked := sum(count for mark, count in counts.items() if values[mark] < 0):
        remarks.note(f"{masked:,} missing or uncertain marks are in no loss and no score. Their images are kept.")
    return [{finding: values[mark] for finding, mark in own.items()} for own in marks]
