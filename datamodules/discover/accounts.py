"""The notes that say what each column and each row of a table is used for, and why."""

from collections.abc import Sequence

from datamodules.discover.cells import (
    could_be_labels,
    holds_attribute,
    holds_files,
    holds_marks,
    holds_measurements,
    mark_in,
    say_the_same,
    value_counts,
)
from datamodules.discover.label_columns import Form, Reading
from datamodules.discover.listing import ROW
from datamodules.discover.path_column import holds_masks
from datamodules.discover.roles import Roles
from datamodules.discover.table import override
from datamodules.discover.titles import label_rank, names_split, suggests_attribute
from datamodules.options import DataOptions
from datamodules.remarks import Remarks, some


def _repeats_label(roles: Roles, title: str) -> bool:
    columns = roles.table.columns
    return bool(roles.labels and not roles.labels.are_marks) and any(
        say_the_same(columns[title], columns[label]) for label in (roles.labels.titles if roles.labels else ())
    )


def _content(roles: Roles, title: str) -> str:
    """Says what a column without a role holds."""
    cells = roles.table.columns[title]
    if (count := len(value_counts(cells))) < 2:
        return "one value" if count else "empty"
    if holds_files(cells):
        return "names of masks" if holds_masks(roles.table, title, roles.locator) else "names of other files"
    if _repeats_label(roles, title):
        return "the same as the label"
    if holds_measurements(cells):
        return "numbers"
    if suggests_attribute(title) or holds_attribute(cells):
        return "about the patient or the scan"
    return "could be a label too" if could_be_labels(cells) or holds_marks(cells) else "many different values"


def _note_columns(roles: Roles, options: DataOptions, remarks: Remarks) -> None:
    table, named, keys = roles.table, "you named it", roles.rows.keys
    what = "ids of patients or studies" if roles.rows.are_ids else "names of the images"
    reading = roles.labels.reading if roles.labels else Reading(Form.COLUMN, [])
    used: list[tuple[str, Sequence[str | None], str]] = [
        ("path", [roles.path], named if options.columns.path else f"it has the {what}"),
        ("further keys", keys, "they tell the files of one id apart"),
        ("label", reading.titles, reading.reason),
        ("reader", [roles.reader], "it says who wrote each of an image's rows"),
        ("split", [roles.split], named if options.columns.split else "it names the splits"),
        ("group", [roles.group], named),
        ("sample", [roles.sample] * (roles.sample != ROW), named),
    ]
    taken = (f"{role} from {some(map(repr, titles), most=40)} ({why})" for role, titles, why in used if any(titles))
    remarks.note(f"{table}: {'; '.join(taken)}.")
    kinds: dict[str, list[str]] = {}
    for title in roles.others:
        if title not in (ROW, roles.sample, *keys):
            kinds.setdefault(_content(roles, title), []).append(repr(title))
    if kinds:
        described = "; ".join(f"{some(titles, most=40)} ({kind})" for kind, titles in kinds.items())
        remarks.note(f"Its other columns are kept beside the images: {described}.")
    if table.joined:
        remarks.note(f"These tables label the same images, and each gives one column: {some(table.joined)}.")
    if roles.rows.views:
        remarks.note(f"Each id has a file in {some(roles.rows.views)}, and its row is about all of them.")


def _note_rows(roles: Roles, remarks: Remarks) -> None:
    lines = roles.table.lines
    idle = list(dict.fromkeys(line for line, files in zip(lines, roles.files, strict=True) if not files))
    images = {path for files in roles.files for path in files}
    rest = f" The other {len(idle):,} name no file: line {some(idle, most=10)}." if idle else ""
    remarks.note(f"{len(set(lines)) - len(idle):,} of its rows name {len(images):,} files.{rest}")
    if idle and roles.labels and roles.has_rows_of_patients:
        remarks.warn(f"{len(idle):,} rows of a table name no image, and are not used.", [roles.table])


def _warn_of_strays(roles: Roles, remarks: Remarks) -> None:
    labels = roles.labels
    if labels is None or not labels.are_marks:
        return
    for title in labels.titles[labels.reading.form == Form.LONG :]:
        cells = roles.table.columns[title]
        if strays := {cell for cell in set(cells) if mark_in(cell) is None}:
            where = [f"{roles.table.where(row)}: {cell!r}" for row, cell in enumerate(cells) if cell in strays]
            remarks.note(f"These cells of {title!r} count as missing: {some(where, most=5)}.")
            remarks.warn(f"{len(where):,} cells of {title!r} say neither yes nor no, and count as missing.", where)


def _warn_of_idle_columns(roles: Roles, options: DataOptions, remarks: Remarks) -> None:
    is_label_open = roles.labels and options.columns.label is None and not options.names_findings
    for title in roles.others:
        if len(value_counts(roles.table.columns[title])) < 2:
            continue
        if names_split(title) and not (roles.split or options.columns.split):
            remarks.warn(f"The column {title!r} is not used. If it is the split, write train, val or test in it.")
        elif is_label_open and label_rank(title) is not None and not _repeats_label(roles, title):
            cure = override("columns.label", title)
            remarks.warn(f"The column {title!r} is not used. If it is the label, pass {cure}.")


def account_for_table(roles: Roles, options: DataOptions, remarks: Remarks) -> None:
    if remarks.is_quiet:
        return
    _note_columns(roles, options, remarks)
    _note_rows(roles, remarks)
    _warn_of_strays(roles, remarks)
    _warn_of_idle_columns(roles, options, remarks)
