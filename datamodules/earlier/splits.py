"""Splitting as the release that started a stored run did."""

from dataclasses import replace

from datamodules.discover.absences import require_no_telling_absence
from datamodules.manifest import Manifest
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.split.audit import audited
from datamodules.split.checks import require_fair
from datamodules.split.copies import repeated_blanks, with_copies
from datamodules.split.folds import FoldPlan, plan_folds
from datamodules.split.parts import assign_parts, split_manifest


def keeps_leaks(options: DataOptions) -> bool:
    """Formats 1 and 2 scored test images whose patient or copy was in training, and their runs keep those scores."""
    return options.split_as in (1, 2)


def lists_as_format1(options: DataOptions) -> bool:
    return options.split_as == 1


def keeps_files_apart(options: DataOptions) -> bool:
    """Before format 5, the samples of a run's splits.csv were joined even under `data.sample=none`."""
    return options.sample == NO_COLUMN and (options.split_as or 5) >= 5


def _is_before_format6(options: DataOptions) -> bool:
    """Such a run met no check for masks or keys, tied blank pictures but no shared slices, and repaired no split."""
    return options.split_as is not None and options.split_as < 6


def _tied_as_stored(manifest: Manifest) -> Manifest:
    if _is_before_format6(manifest.options) and (manifest.pictures.frames is not None or repeated_blanks(manifest)):
        return with_copies(manifest, by_slices=False, ties_blanks=True)
    return manifest


def folds_as_stored(manifest: Manifest, count: int, repeats: int = 1, leave_out: str | None = None) -> FoldPlan:
    require_no_telling_absence(manifest)
    return plan_folds(_tied_as_stored(manifest), count, repeats, leave_out, not _is_before_format6(manifest.options))


def split_as_stored(manifest: Manifest) -> Manifest:
    manifest = _tied_as_stored(manifest)
    if lists_as_format1(manifest.options):
        return audited(assign_parts(replace(manifest, is_ordered_by_content=False), tie_seed=0, repairs=False))
    if keeps_leaks(manifest.options):
        return audited(assign_parts(manifest, repairs=False))
    if _is_before_format6(manifest.options):
        return split_manifest(manifest, repairs=False)
    require_fair(manifest)
    require_no_telling_absence(manifest)
    return split_manifest(manifest)
