"""Each composed input is read rightly, or stops with its cause. CONTRIBUTING.md says how to try many more."""

import os
import re
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import yaml

from datamodules.options import DataOptions
from datamodules.pipeline import build_split_manifest
from tests.datamodules.discover.composed import compose

FIRST_SEED, CASES = int(os.environ.get("COMPOSED_SEED", 0)), int(os.environ.get("COMPOSED_CASES", 60))


def partition(paths, keys):
    return {frozenset(path for path, other in zip(paths, keys, strict=True) if other == key) for key in keys}


def labels_of(manifest):
    if manifest.labels.values.ndim == 1:
        return manifest.labels.texts()
    names = manifest.labels.names
    return [frozenset(name for name, mark in zip(names, row, strict=True) if mark) for row in manifest.labels.values]


def fault_in(manifest, truth):
    """Returns what is wrong, or nothing."""
    paths, scans = list(manifest.paths), {scan.path: scan for scan in truth.scans}
    if sequences := truth.sequences:
        scans = {path: scan for path, scan in scans.items() if scan.sequence in sequences}
    samples = [scan.patient if len(sequences) > 1 else path for path, scan in scans.items()]
    if sorted(paths) != sorted(scans) or partition(paths, manifest.lead_of_row) != partition(scans, samples):
        return f"There are {len(manifest.leads)} samples for {len(scans)} scans."
    if sequences and list(map(manifest.sequence_name, range(len(paths)))) != [scans[path].sequence for path in paths]:
        return f"The sequences are {manifest.sequences}."
    if labels_of(manifest) != [scans[path].label for path in paths]:
        return f"The labels are {manifest.classes}."
    if truth.findings and (sorted(manifest.classes) != sorted(truth.findings) or (manifest.labels.values < 0).any()):
        return f"The findings are {manifest.classes}."
    masks = {path: list(found) for path, found in manifest.masks.items() if found}
    if masks != {path: [scan.mask] for path, scan in scans.items() if scan.mask}:
        return "Scans lack their masks, or have those of others."
    groups = [group or path for group, path in zip(manifest.groups, paths, strict=True)]
    if partition(paths, groups) != partition(paths, [scans[path].patient for path in paths]):
        return f"There are {len(set(groups))} groups, by {manifest.grouped_by}."
    return None


def advice_in(message, truth):
    """Returns the settings that a user who knows the truth takes from a question. They are as a shell passes them."""
    if about_patients := re.search(r"whether (.*?) \(.* If it does, pass (.+?)\. If it does not, pass (.+?),", message):
        key, if_so, if_not = about_patients.groups()
        is_id = "column" not in key or key == f"the column {truth.choices['id title']!r}"
        return shlex.split(if_so if is_id else if_not)
    title = "none" if truth.choices["table"] == "class folders" else truth.choices["label title"]
    wanted = {f"data.columns.label={title}", *["data.target=findings"] * bool(truth.findings)}
    lines = message.splitlines()[1:] if "It is not clear which column" in message else []
    return next(filter(wanted.intersection, (shlex.split(line.partition("  # ")[0]) for line in lines)), [])


def following(settings, options):
    for name, _, value in (setting.removeprefix("data.").partition("=") for setting in settings):
        if name.startswith("columns."):
            options = replace(options, columns=replace(options.columns, **{name.removeprefix("columns."): value}))
        else:
            options = replace(options, **{name: value if name == "group_pattern" else yaml.safe_load(value)})
    return options


def outcome_of(options, truth):
    """Returns `right`, `stopped` or `wrong`, and why. A question is wrong if its advice leads to a wrong result."""
    try:
        manifest = build_split_manifest(options)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        if not isinstance(error, ValueError):
            return "wrong", message
        if (advised := following(advice_in(message, truth), options)) != options:
            outcome, reason = outcome_of(advised, truth)
            return ("wrong", f"After the advice: {reason}") if outcome == "wrong" else ("stopped", message)
        lacks_files = truth.choices["table"] == "row per patient" and "add a column of the files' names" in message
        lacks_sequence = len(truth.sequences) > 1 and "Having the sequence" in message
        return "stopped" if lacks_files or lacks_sequence else "wrong", message
    fault = fault_in(manifest, truth)
    return ("wrong", fault) if fault else ("right", "")


def try_seed(folder, seed):
    truth = compose(folder / "input", seed)
    options = DataOptions(name="folder", root=folder / "input", cache_dir=folder / "cache", image_size=16)
    return *outcome_of(options, truth), truth.choices


@pytest.mark.parametrize(
    "seed",
    [900590, 901677, 901900, 1201535],
    ids=["ages agree with the labels", "file names are also PatientIDs", "a sequence is in one class", "few digits"],
)
def test_a_coincidence_does_not_mislead(seed, tmp_path):
    assert try_seed(tmp_path, seed)[:2] == ("right", "")


@pytest.mark.parametrize(
    "seed",
    [4200084, 4200137, 4200161, 4200275, 4200338],
    ids=["padding varies", "padding varies in pictures", "sub with a word", "sub with a number", "sequence before id"],
)
def test_only_a_patients_own_sequences_are_joined(seed, tmp_path):
    assert try_seed(tmp_path, seed)[:2] == ("right", "")


def test_composed_inputs_are_read_rightly_or_stop_with_their_cause(tmp_path):
    counts, faults = Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        outcome, reason, choices = try_seed(tmp_path / str(seed), seed)
        counts[outcome] += 1
        if outcome == "wrong":
            faults.append(f"Seed {seed}: {reason} {choices}")
        else:
            shutil.rmtree(tmp_path / str(seed))
    print(", ".join(f"{counts[name]:,} {name} ({counts[name] / CASES:.1%})" for name in ("right", "stopped", "wrong")))
    assert not faults, "\n".join(faults)
    assert counts["stopped"] <= CASES / 10
