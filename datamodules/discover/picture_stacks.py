"""Numbered pictures that are the slices of one scan, as when a volume was exported as PNG or TIFF files."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.discover.words import name_without_suffix, spelling, split_in_name
from datamodules.manifest import Manifest
from datamodules.read.volumes import is_volume_file

_LAST_NUMBER = re.compile(r"(.*?)[ _.(-]*(\d+)\)?(\D*)")
_FEWEST_SLICES = 8
_NEARER = 0.8  # A slice differs from its neighbour by at most this share of its difference from a far one.
_MOST_COMPARED = 50
_MOST_READ = 5  # New pictures are not cached, so comparing them reads them a second time.
_LONGER = 1.5

Stack = Mapping[int, int]  # each row's number, by the row
Stacks = Mapping[tuple[str, str | None], Sequence[Stack]]  # by name and group: a stack for each sequence


def _stacks(manifest: Manifest) -> Stacks:
    """Sequences may have been joined slice by slice, so a row's sample stands in for its path."""
    assert manifest.paths
    rows: dict[tuple[str, str | None], dict[int, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    is_by_slice = len(manifest.sequences) > 1 and not (manifest.from_run or manifest.options.joins_files)
    for row, path in enumerate(manifest.paths):
        if path in manifest.series or manifest.pictures.frame_facts(row) or is_volume_file(path):
            continue
        path = Path(manifest.sample_name(row)) if is_by_slice else path.with_name(name_without_suffix(path.name))
        if found := _LAST_NUMBER.fullmatch(path.name):
            rest = found[1] + found[3]
            name = path.parent if rest in ("", path.parent.name) else path.parent / rest
            sequence = 0 if manifest.row_sequences is None else int(manifest.row_sequences[row])
            rows[str(name), manifest.groups[row] if manifest.groups else None][sequence][row] = int(found[2])
    return {key: list(of_sequence.values()) for key, of_sequence in rows.items()}


def _in_order(stack: Stack) -> list[int]:
    return sorted(stack, key=stack.__getitem__)


def _is_continuous(thumbnails: np.ndarray) -> bool:
    """Neighbouring tiles of a slide share their shade, so only the shapes count."""
    pictures = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    pictures -= pictures.mean(1, keepdims=True)
    pictures /= np.linalg.norm(pictures, axis=1, keepdims=True).clip(min=1)
    steps = 1, max(3, len(pictures) // 3)
    near, distant = (np.median(np.linalg.norm(pictures[step:] - pictures[:-step], axis=1)) for step in steps)
    return bool(near < _NEARER * distant)


def _are_slices(manifest: Manifest, stacks: Stacks) -> bool:
    """The names only suggest a stack. It is one if it is a patient's, and its neighbours look alike."""
    of_patients = [stack for (_, group), of_name in stacks.items() if group for stack in of_name]
    long = [rows for rows in map(_in_order, of_patients) if len(rows) >= _FEWEST_SLICES]
    if (thumbnails := manifest.pictures.thumbnails) is None or 2 * sum(map(len, long)) <= len(manifest):
        return False
    digests = manifest.pictures.digests
    compared = sorted(long, key=lambda rows: digests[rows].min())[:_MOST_COMPARED]
    return sum(_is_continuous(thumbnails[rows]) for rows in compared) >= 0.8 * len(compared)


def _rows(of_name: Iterable[Stack]) -> list[int]:
    return [row for stack in of_name for row in stack]


def _states_patients(manifest: Manifest) -> bool:
    return any("column" in what or "DICOM" in what for what in manifest.grouped_by)


def _folder_of(name: Path) -> Path:
    """A stack has its folder's name if its files have nothing but numbers."""
    return name if name.is_dir() else name.parent


def _of_patients(manifest: Manifest, stacks: Stacks, classes: Collection[str]) -> Stacks:
    """Returns the stacks that something ties to one patient. A camera's numbers run on from patient to patient."""
    is_grouped = manifest.is_labelled or _states_patients(manifest)
    no_ids = set(map(spelling, (*classes, *manifest.labels.names)))
    in_parent = Counter(folder.parent for folder in {_folder_of(Path(name).absolute()) for name, _ in stacks})

    def names_patient(name: Path) -> bool:
        if (folder := _folder_of(name)) != name and re.search(r"\d", name.name):
            return True
        is_id = spelling(folder.name) not in no_ids and split_in_name(folder.name) is None
        return is_id and bool(re.search(r"\d", folder.name) or in_parent[folder.parent] > 1)

    return {
        (name, group): of_name
        for (name, group), of_name in stacks.items()
        if (group and is_grouped) or (manifest.options.stacked and names_patient(Path(name).absolute()))
    }


def _doubt_of_new(manifest: Manifest, stacks: Stacks, of_patients: Stacks) -> str | None:
    """Says why the pictures for a trained model may be those of several patients under one name."""
    nameless = [stack for key in stacks.keys() - of_patients.keys() for stack in stacks[key] if len(stack) > 1]
    if 2 * len(_rows(nameless)) > len(manifest):
        return "neither their names nor their folder holds a patient's id"
    ordered = [_in_order(stack) for of_name in of_patients.values() for stack in of_name]
    if _states_patients(manifest) or (manifest.is_labelled and any(manifest.groups or ())):
        return None
    longest = manifest.options.longest_stack
    if longest and 2 * sum(len(rows) > _LONGER * longest for rows in ordered) > len(ordered):
        return f"there are up to {max(map(len, ordered)):,} of one name, and no training scan had more than {longest:,}"
    compared = [rows for rows in ordered if len(rows) >= _FEWEST_SLICES][:_MOST_READ]
    thumbnails = (np.stack([manifest.pictures.images[row] for row in rows]) for rows in compared)
    return "neighbours do not look alike" if compared and not any(map(_is_continuous, thumbnails)) else None


def _have_one_label(manifest: Manifest, stacks: Stacks) -> bool:
    parts = np.zeros(len(manifest)) if manifest.given_parts is None else manifest.given_parts
    facts = np.column_stack([manifest.labels.values, parts])
    return all(len(np.unique(facts[rows].astype(str), axis=0)) == 1 for rows in map(_rows, stacks.values()))


def _sample_names(manifest: Manifest, stacks: Stacks) -> list[str | None]:
    names = list(manifest.samples or [None] * len(manifest))
    groups_of = defaultdict(list)
    for name, group in stacks:
        groups_of[name].append(group)
    for (name, group), of_name in stacks.items():
        for row in _rows(of_name):
            names[row] = f"{name} ({group})" if len(groups_of[name]) > 1 else name
    return names


def with_stacks(manifest: Manifest, may_join: bool, classes: Collection[str] = ()) -> Manifest:
    """Gives slices their positions. Where the label belongs to the stack, it `may_join` them as one sample.

    A folder that is called as one of a model's `classes` is no patient's.
    """
    options = manifest.options
    if not manifest.paths or options.stacked is False or not (may_join or manifest.samples or options.joins_files):
        return manifest
    if options.stacked is None and (options.settled or not manifest.is_labelled or not any(manifest.groups or ())):
        return manifest
    stacks = _stacks(manifest)
    if options.stacked and may_join and not _states_patients(manifest) and len(dict(stacks.keys())) < len(stacks):
        # Among a few patients, the slices' numbers look like ids.
        stacks = _stacks(manifest := replace(manifest, groups=None, grouped_by=()))
    if not (options.stacked or _are_slices(manifest, stacks)):
        return manifest
    if may_join:
        of_patients = _of_patients(manifest, stacks, classes)
        if options.stacked and (doubt := _doubt_of_new(manifest, stacks, of_patients)):
            raise ValueError(
                f"The model takes the numbered slices of one scan as a sample. Pictures such as {manifest.name_of(0)} "
                f"may be of several patients: {doubt}. Put each patient's in a folder with an id, such as P001, or add "
                "a table with the columns file and patient. For an answer for each picture, pass data.sample=none."
            )
        stacks = of_patients
        if not (options.stacked or _have_one_label(manifest, stacks)):
            manifest.remarks.note("The slices of a stack differ in label or split, so each slice is a sample.")
            return manifest
        manifest = replace(manifest, samples=_sample_names(manifest, stacks))
        manifest.remarks.note(
            f"The numbered pictures are the slices of {len(stacks):,} scans, and each scan is one sample. With "
            "data.sample=none, each slice is a sample."
        )
    positions = np.full(len(manifest), np.nan)
    for stack in (stack for of_name in stacks.values() for stack in of_name):
        positions[_in_order(stack)] = (np.arange(len(stack)) + 0.5) / len(stack)
    return replace(manifest, row_positions=positions)
