"""A manifest's samples read from their files, a bounded number of frames at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.load.batch import Batch
from datamodules.manifest import Manifest, Place, known_positions
from datamodules.read.depth import check_size
from datamodules.read.frames import MOST_FRAMES
from datamodules.read.image import UnreadableImage, fit_channels, picture_of
from datamodules.read.pictures import facts_of
from datamodules.read.reporting import warn_of_stretching
from datamodules.read.unread import UnreadScan

_FRAMES_IN_A_BATCH = 64


class ReadSample(NamedTuple):
    manifest: Manifest
    lead: int
    pixels: np.ndarray  # uint8 [frames, channels, size, size]; empty if there is an error
    places: Sequence[Place] = ()
    origins: Sequence[tuple[int, int]] = ()  # each frame's row, and its place in that row's scan
    error: str | None = None
    positions: Sequence[float] = ()  # along each frame's stack, or NaN

    @property
    def name(self) -> str:
        return self.manifest.sample_name(self.lead)

    def frame(self, place: int) -> UnreadScan:
        """Returns one frame, to be shown at its full size."""
        row, within = self.origins[place]
        scan = self.manifest.scan_at(row)
        frames = scan.read(self.manifest.reader).frames if self.places[place]["plane"] or self.origins[1:] else ()
        return UnreadScan(str(self.places[place]["path"]), picture_of(frames[within])) if frames else scan


def _read_row(
    manifest: Manifest, row: int, channels: int, size: int
) -> tuple[list[np.ndarray], list[Place], Sequence[float]]:
    """Returns a row's frames, and the place and position of each."""
    pictures = manifest.pictures
    if manifest.is_labelled and pictures.images.shape[1:] == (channels, size, size):  # Training has cached them.
        ids = pictures.frame_ids(np.array([row]))
        places = manifest.frame_places(row, pictures.frame_facts(row))
        return list(pictures.pixels(ids)), places, manifest.positions_of(ids).tolist()
    unread = manifest.scan_at(row)
    scan = (unread if unread.crop else unread._replace(masks=())).read(manifest.reader)
    check_size(1, 1, 1 if manifest.has_frames else len(scan.frames))
    warn_of_stretching(manifest.reader, [scan.picture.size], manifest.remarks)
    frames = [fit_channels(frame, channels) for frame in manifest.reader.squares(scan, size)]
    return (
        frames,
        manifest.frame_places(row, facts_of(scan)),
        scan.positions or manifest.positions_of(np.array([row])).tolist(),
    )


def read_sample(manifest: Manifest, lead: int, channels: int, size: int) -> ReadSample:
    pixels: list[np.ndarray] = []
    places: list[Place] = []
    origins: list[tuple[int, int]] = []
    positions: list[float] = []
    rows = manifest.members[lead].tolist()
    if manifest.row_sequences is None and manifest.row_positions is None:
        rows.sort()
    for row in rows:
        try:
            frames, of_frames, along = _read_row(manifest, row, channels, size)
            if len(pixels) + len(frames) > MOST_FRAMES:
                raise UnreadableImage(f"the sample is over the limit of {MOST_FRAMES:,} frames; divide it")
        except UnreadableImage as error:
            which = f"{manifest.name_of(row)}: " if len(rows) > 1 else ""
            return ReadSample(manifest, lead, np.zeros(0), error=f"{which}{error}")
        pixels += frames
        places += of_frames
        positions += along
        origins += [(row, within) for within in range(len(frames))]
    return ReadSample(manifest, lead, np.stack(pixels), places, origins, positions=positions)


def describe_frame(row: Mapping[str, Any]) -> str:
    """Says which frame of a sample is shown, from its place, its `share` and the number of `frames`."""
    if row.get("frames", 1) == 1:
        return ""
    numbered = f"Frame {row['frame']}" if row["frame"] else "This frame"
    which = f"{row['plane'].capitalize()} slice {row['frame']}" if row["plane"] else numbered
    return f"{which} has the largest share ({row['share']:.0%}) of {row['frames']:,} frames"


def read_batches(
    manifest: Manifest, leads: Iterable[int], channels: int, size: int, frames: int = _FRAMES_IN_A_BATCH
) -> Iterator[list[ReadSample]]:
    batch: list[ReadSample] = []
    for lead in leads:
        batch.append(read_sample(manifest, int(lead), channels, size))
        if sum(max(1, len(sample.pixels)) for sample in batch) >= frames:
            yield batch
            batch = []
    if batch:
        yield batch


def as_batch(samples: Sequence[ReadSample]) -> Batch:
    """Raises at a sample that could not be read."""
    for sample in samples:
        if sample.error:
            raise UnreadableImage(f"{sample.name} cannot be read: {sample.error}.")
    manifest = samples[0].manifest
    return Batch.of_frames(
        [sample.pixels for sample in samples],
        manifest.covariates([sample.lead for sample in samples]),
        sequences=manifest.sequences_of(np.array([row for sample in samples for row, _ in sample.origins])),
        positions=known_positions(np.concatenate([sample.positions for sample in samples])),
    )
