"""A manifest's samples read from their files, a bounded number of frames at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.load.batch import Batch
from datamodules.manifest import Manifest, Place
from datamodules.read.depth import check_size
from datamodules.read.frames import MOST_FRAMES
from datamodules.read.image import UnreadableImage, fit_channels, picture_of, resize
from datamodules.read.pictures import facts_of, resized_frames
from datamodules.read.unread import UnreadScan

_FRAMES_IN_A_BATCH = 64


class ReadSample(NamedTuple):
    manifest: Manifest
    lead: int
    pixels: np.ndarray  # uint8 [frames, channels, size, size]; empty if there is an error
    places: Sequence[Place] = ()
    origins: Sequence[tuple[int, int]] = ()  # each frame's row, and its place in that row's scan
    error: str | None = None

    @property
    def name(self) -> str:
        return self.manifest.sample_name(self.lead)

    def frame(self, place: int) -> UnreadScan:
        """Returns one frame, to be shown at its full size."""
        row, within = self.origins[place]
        scan = self.manifest.scan_at(row)
        frames = scan.read(self.manifest.reader).frames if self.places[place]["plane"] or self.origins[1:] else ()
        return UnreadScan(str(self.places[place]["path"]), picture_of(frames[within])) if frames else scan


def read_sample(manifest: Manifest, lead: int, channels: int, size: int) -> ReadSample:
    pixels: list[np.ndarray] = []
    places: list[Place] = []
    origins: list[tuple[int, int]] = []
    rows, mode = sorted(manifest.members[lead].tolist()), manifest.reader.resize
    for row in rows:
        try:
            scan = manifest.scan_at(row).read(manifest.reader)
            check_size(1, 1, 1 if manifest.has_frames else len(scan.frames))
            if len(pixels) + max(1, len(scan.frames)) > MOST_FRAMES:
                raise UnreadableImage(f"the sample is over the limit of {MOST_FRAMES:,} frames; divide it")
            frames = resized_frames(scan, size, mode) if scan.frames else [resize(scan.picture, size, mode)]
            pixels += (fit_channels(frame, channels) for frame in frames)
        except UnreadableImage as error:
            return ReadSample(
                manifest, lead, np.zeros(0), error=f"{manifest.name_of(row)}: " * (len(rows) > 1) + str(error)
            )
        places += manifest.frame_places(row, facts_of(scan))
        origins += [(row, within) for within in range(len(places) - len(origins))]
    return ReadSample(manifest, lead, np.stack(pixels), places, origins)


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
    covariates = samples[0].manifest.covariates([sample.lead for sample in samples])
    return Batch.of_frames([sample.pixels for sample in samples], covariates)
