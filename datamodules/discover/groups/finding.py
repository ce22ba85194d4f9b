"""From a decoded set to one group key for each image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.discover.covariates import is_title_of
from datamodules.discover.groups.candidate import Candidate, Claim
from datamodules.discover.groups.choice import choose, is_attribute_of
from datamodules.discover.groups.columns import column_candidates, keys_in
from datamodules.discover.groups.given import given_groups, override_for
from datamodules.discover.groups.names import Names, exported_from
from datamodules.discover.inputs import Precedent
from datamodules.discover.listing import ROW
from datamodules.manifest import Manifest
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.remarks import some
from datamodules.ties import tie_rows


def _dicom_ids(manifest: Manifest) -> list[Candidate]:
    keys = [key or "" for key in manifest.patients or ()]
    kinds = {"PatientID": "dicom-patient", "StudyInstanceUID": "dicom-study", "SeriesInstanceUID": "dicom-series"}
    used = [name for name, start in kinds.items() if any(key.startswith(start) for key in keys)]
    claim = Claim.PATIENT if used == ["PatientID"] else Claim.NAMED
    return [Candidate(keys, f"DICOM's {' or '.join(used)}", claim)] if used else []


def _one_of_each(manifest: Manifest, exported: Candidate) -> np.ndarray:
    """Copies agree in everything, so they would make any key look like an id."""
    rows = np.sort(np.unique(manifest.pictures.digests, return_index=True)[1])
    if not any(exported.keys):
        return rows
    codes = exported.codes[rows]
    return np.union1d(rows[codes < 0], rows[np.unique(codes, return_index=True)[1]])


def _names_patients(tie: Candidate) -> bool:
    """An id that no two images share may be an anonymiser's, and says nothing."""
    return tie.claim == Claim.PATIENT and all(tie.keys) and len(tie.sizes) < len(tie.keys)


def _fits(found: Candidate, tie: Candidate) -> bool:
    """Whether an id can be joined with what is certain, without chaining all images together."""
    if found.claim == Claim.PATIENT or (found.claim == Claim.NAMED and found.is_column) or tie.contains(found):
        return True
    is_attribute = is_attribute_of(found, tie) or (found.claim < Claim.FORM and not found.may_widen)
    return found.contains(tie) and not (_names_patients(tie) and is_attribute)


def _unclear(doubt: Candidate, manifest: Manifest, root: Path) -> ValueError:
    values = list(dict.fromkeys(filter(None, doubt.keys)))
    override = override_for(doubt, manifest, root)
    cure = f"pass {override}" if override else "list them in a table's column called patient"
    without = "data.columns.group=none" if doubt.is_column else "data.group_level=0"
    return ValueError(
        f"It is not clear whether {doubt.what} ({some(values, most=3)}) stands for patients, whose images must stay on "
        f"one side of the split. If it does, {cure}. If it does not, pass {without}, or name the patients with "
        "data.columns.group, data.group_level or data.group_pattern."
    )


def _settled(found: Candidate, options: DataOptions) -> Candidate:
    if found.across_splits is None or options.same_patients is False:
        return found
    if options.same_patients is None:
        raise ValueError(
            f"Each split has the same numbers for {found.what}, so it is not clear whether it has the same patients. "
            "Pass data.same_patients=true if it does, or data.same_patients=false if they are other people."
        )
    return replace(found, keys=found.across_splits)


def _detect(manifest: Manifest, root: Path, options: DataOptions) -> list[Candidate]:
    no_ids = {ROW, *(title for title in manifest.columns for name in options.covariates if is_title_of(name, title))}
    columns = {title: cells for title, cells in manifest.columns.items() if title not in no_ids}
    classes = len(np.unique(manifest.strata))
    candidates = [] if options.columns.group == NO_COLUMN else list(column_candidates(columns, classes))
    rows = keys_in(manifest.columns.get(ROW, ())) if options.columns.group != NO_COLUMN else []
    ties = [*([Candidate(rows, "the rows of the table", Claim.PATIENT)] if any(rows) else []), *_dicom_ids(manifest)]
    uses_paths = bool(manifest.paths) and options.group_level != 0
    exported = exported_from(manifest.paths if manifest.paths and uses_paths else ())
    candidates += Names(manifest, root).candidates() if uses_paths else ()
    chosen, doubts = choose(candidates, manifest, _one_of_each(manifest, exported))
    if doubts and not any(map(_names_patients, ties)):
        raise _unclear(doubts[0], manifest, root)
    chosen = [_settled(found, options) for found in chosen if all(_fits(found, tie) for tie in ties)]
    return [*chosen, *ties, *([exported] if any(exported.keys) else [])]


def _join(ids: Sequence[Candidate], count: int) -> tuple[list[str | None], list[Candidate]]:
    """A key for each image, which all that any of the `ids` connects share; and the ids that gave those keys."""
    members = defaultdict(list)
    for row, group in enumerate(tie_rows(count, [[key.casefold() for key in found.keys] for found in ids]).tolist()):
        members[group].append(row)
    keys: list[str | None] = [None] * count
    first_keys = set(ids[0].keys) if ids else set()
    used = set()
    for rows in members.values():
        present = [found for found in ids if any(found.keys[row] for row in rows)]
        whole = [found for found in present if len({found.codes[row] for row in rows}) == 1][:1]
        used.update(whole or present)
        for found in (whole or present)[:1]:
            key = min(filter(None, (found.keys[row] for row in rows)))
            # Lesion 7 is not patient 7, but one id may be written in two places.
            key = f"{found.title} {key}" if found.title and found is not ids[0] and key in first_keys else key
            for row in rows:
                keys[row] = key
    return keys, [found for found in ids if found in used]


def _grouped(manifest: Manifest, options: DataOptions, root: Path) -> Manifest:
    if not len(manifest):
        return manifest
    if given := given_groups(manifest, root, options):
        ids = [given, *_dicom_ids(manifest)]
    else:
        ids = _detect(manifest, root, options) if options.find_groups else []
    keys, used = _join(ids, len(manifest))
    spent = {ROW, *(found.title for found in used[:1] if found.keys == [key or "" for key in keys])}
    columns = {title: cells for title, cells in manifest.columns.items() if title not in spent}
    return replace(manifest, groups=keys, columns=columns, grouped_by=list(dict.fromkeys(found.what for found in used)))


def with_groups(manifest: Manifest, root: Path, precedent: Precedent | None = None) -> Manifest:
    """Fills in `groups` and `grouped_by` from the paths below `root`, the columns and DICOM's ids.

    New images need no patients. Where the evidence is too thin without labels, the training's own rule is tried.
    """
    options = manifest.options
    if precedent is None:
        return _grouped(manifest, options, root)
    located = replace(manifest, paths=[path.absolute() for path in manifest.paths or ()])
    columns = {title: cells for title, cells in manifest.columns.items() if title != ROW}
    is_named = options.group_level or options.group_pattern or options.columns.group not in (None, NO_COLUMN)
    attempts = [(options, root)] if len(manifest) > 1 or manifest.columns else []
    if attempts and precedent.group_rule and options.find_groups and not is_named:
        attempts.append((replace(options, **precedent.group_rule), root.parent))
    for rule, below in attempts:
        try:
            if any((grouped := _grouped(located, rule, below)).groups or ()):
                return replace(manifest, groups=grouped.groups, grouped_by=grouped.grouped_by, columns=columns)
        except ValueError:
            if is_named:
                raise
    return replace(manifest, groups=None, patients=None, columns=columns)


def describe_groups(manifest: Manifest, with_example: bool) -> str:
    """One line that says what the images were grouped by. Without the example, it names no id and no file."""
    options, keys = manifest.options, list(manifest.groups or ())
    if not any(keys):
        is_off = not options.find_groups or options.group_level == 0 or options.columns.group == NO_COLUMN
        return f"No patient ids were {'used' if is_off else 'found'}, so the images are not grouped by patient."
    row = next(row for row, key in enumerate(keys) if key)
    given = "the groups of an earlier run" if manifest.from_run else "the groups that come with the images"
    what = " and by ".join(manifest.grouped_by or [given])
    key, parts = str(keys[row]), Path(manifest.name_of(row)).parts
    in_folders = "folder" in what and "column" not in what
    start = max((n for n, part in enumerate(parts[:-1]) if in_folders and key in part), default=len(parts) - 1)
    example = f" ({key} for {'/'.join(parts[start:])})" if with_example else ""
    alone = sum(not key for key in keys)
    rest = f", and {alone:,} images that have none" if alone else ""
    return f"The images are grouped by {what}{example}: {len(set(filter(None, keys))):,} groups{rest}."
