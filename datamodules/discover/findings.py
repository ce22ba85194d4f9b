"""From the rows about each image to its marks, where findings are predicted."""

from collections import Counter
from collections.abc import Mapping, Sequence

from datamodules.discover.cells import Mark, means_no_finding
from datamodules.discover.several_rows import Entry
from datamodules.discover.words import label_key
from datamodules.options import DataOptions
from datamodules.read.files import natural_order
from datamodules.remarks import Remarks, some


def offer(entries: Sequence[Entry], spellings: Mapping[str, str]) -> str:
    counts = Counter(name for entry in entries for name in set(entry.names(spellings)))
    names = sorted(set(spellings.values()), key=lambda name: (-counts[name], name))
    return f"one of: {some((f'{name} ({counts[name]:,})' for name in names), most=40)}"


def all_findings(spellings: Mapping[str, str], are_marks: bool) -> list[str]:
    names = list(dict.fromkeys(spellings.values()))
    return names if are_marks else sorted((name for name in names if not means_no_finding(name)), key=natural_order)


def _marks_of(entries: Sequence[Entry], names: Sequence[str], remarks: Remarks) -> list[Mark]:
    marks = [entry.mark(names) for entry in entries]
    several = (entry for entry in entries if len(entry.opinions) > 1)
    if disputed := sum(len(set(entry.marks_by_reader(names))) > 1 for entry in several):
        remarks.note(
            f"Readers disagree about {names[0]} in {disputed:,} images. The majority decides, and a tie is uncertain."
        )
    return marks


def mark_findings(
    entries: Sequence[Entry],
    findings: Sequence[str],
    spellings: Mapping[str, str],
    options: DataOptions,
    remarks: Remarks,
) -> list[dict[str, int]]:
    """For each image and finding: 1 for present, 0 for absent, or -1 for no label."""
    written = {}
    for finding in findings:
        if not (names := [name for name in spellings if label_key(name) == label_key(finding)]):
            raise ValueError(f"There is no finding {finding!r}. Each of data.findings is {offer(entries, spellings)}.")
        written[spellings[names[0]]] = names
    if len(written) < len(findings):
        raise ValueError("data.findings names a finding twice. Name each once.")
    remarks.note(f"These findings are predicted together: {some(written, most=40)}. data.findings= chooses others.")
    uncertain = {"positive": 1, "negative": 0}.get(options.uncertain or "skip", -1)
    values = {Mark.PRESENT: 1, Mark.ABSENT: 0, Mark.MISSING: -1, Mark.UNCERTAIN: uncertain}
    columns = [[values[mark] for mark in _marks_of(entries, names, remarks)] for names in written.values()]
    if masked := sum(column.count(-1) for column in columns):
        remarks.note(f"{masked:,} missing or uncertain marks are in no loss and no score. Their images are kept.")
    return [dict(zip(written, marks, strict=True)) for marks in zip(*columns, strict=True)]


def label_by_finding(
    entries: Sequence[Entry], finding: str, spellings: Mapping[str, str], options: DataOptions, remarks: Remarks
) -> list[str | Mark]:
    """Returns each image's class for one finding, or the mark that says why it has none."""
    names = [name for name in spellings if label_key(name) == label_key(finding)]
    if not names:
        raise ValueError(f"There is no finding {finding!r}. Pass data.finding= {offer(entries, spellings)}.")
    finding, marks = spellings[names[0]], _marks_of(entries, names, remarks)
    if Mark.UNCERTAIN in marks and options.uncertain is None:
        raise ValueError(
            f"{finding} is marked as uncertain in {marks.count(Mark.UNCERTAIN):,} images. Say what that means with "
            "data.uncertain=positive, negative or skip."
        )
    # The names sort in this order too, so that the finding is class 1.
    labels = {Mark.ABSENT: f"{finding} absent", Mark.PRESENT: f"{finding} present"}
    if options.uncertain in ("positive", "negative"):
        labels[Mark.UNCERTAIN] = labels[Mark.PRESENT if options.uncertain == "positive" else Mark.ABSENT]
    return [labels.get(mark, mark) for mark in marks]
