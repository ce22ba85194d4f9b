"""Which rows of a manifest form each sample, and the one label and split that they share."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from datamodules.columns import SPLIT_NAMES
from datamodules.discover.words import spelling
from datamodules.manifest import Manifest
from datamodules.options import BY_GROUP, BY_SERIES
from datamodules.read.frames import MOST_FRAMES
from datamodules.remarks import some


def require_one_split(parts: Collection[int], sample: str) -> None:
    if len(parts) > 1:
        raise ValueError(
            f"{sample} has files in the splits {some(SPLIT_NAMES[part] for part in sorted(parts))}. Put them in one, "
            "or pass data.columns.split=none for a new split."
        )


def _require_one_series(count: int, sample: str) -> None:
    if count > 1:
        raise ValueError(
            f"{sample} holds {count} DICOM series that are not told apart as sequences. Choose by their descriptions "
            "with data.sequences, or pass data.sample=series to classify each. A patient then also gets one answer."
        )


def _sample_keys(manifest: Manifest) -> Sequence[str | None] | None:
    wanted = manifest.options.sample
    if manifest.samples is not None or not manifest.options.joins_files or wanted == BY_SERIES:
        return manifest.samples
    if wanted == BY_GROUP and any(manifest.groups or ()):
        return manifest.groups
    for title, cells in manifest.columns.items():
        if wanted != BY_GROUP and spelling(title) == spelling(str(wanted)):
            return cells
    if len(manifest) == 1:
        return None
    if wanted == BY_GROUP:
        raise ValueError(
            "data.sample=group needs patients, and no patients were found. Name them with data.columns.group, "
            "data.group_level or data.group_pattern, or pass data.sample=none."
        )
    raise ValueError(
        f"There is no column {wanted!r}, so it is not clear which files belong together as a sample. Give a table "
        f"that has it, or set data.sample to one of: {some([BY_GROUP, BY_SERIES, *manifest.columns, 'none'])}."
    )


def _with_shared_labels(manifest: Manifest) -> Manifest:
    values = manifest.labels.values.copy()
    for lead, rows in manifest.members.items():
        sample = f"The sample {manifest.sample_name(lead)}"
        if (frames := manifest.frame_counts[lead]) > MOST_FRAMES and manifest.is_labelled:
            raise ValueError(f"{sample} has {frames:,} frames, and the limit is {MOST_FRAMES:,}. Divide it.")
        if len(rows) > 1 and manifest.paths:
            of_series = Counter(manifest.sequence_name(row) for row in rows if manifest.paths[row] in manifest.series)
            _require_one_series(max(of_series.values(), default=0), sample)
        if len(rows) > 1 and manifest.is_labelled:
            require_one_split(() if manifest.given_parts is None else set(manifest.given_parts[rows].tolist()), sample)
            values[rows] = manifest.labels.shared(rows, sample, manifest.options)
    return replace(manifest, labels=replace(manifest.labels, values=values))


def with_samples(manifest: Manifest, may_have_frames: bool = False) -> Manifest:
    """Names each row's sample, unless all are single pictures. Unread files `may_have_frames`."""
    keys = _sample_keys(manifest) if len(manifest) else None
    if manifest.pictures.frames is None and not any(keys or ()) and not may_have_frames:
        return replace(manifest, samples=None)
    names = [key or manifest.name_of(row) for row, key in enumerate(keys or [None] * len(manifest))]
    manifest = _with_shared_labels(replace(manifest, samples=names))
    counts = manifest.frame_counts[manifest.leads]
    frames = f"{counts.min():,} to {counts.max():,}" if counts.min() < counts.max() else f"{counts.max():,}"
    if manifest.is_labelled:
        manifest.remarks.note(f"There are {len(counts):,} samples, of {frames} frames each.")
    return manifest
