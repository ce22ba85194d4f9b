"""Reading new samples, a bounded number of frames at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from datamodules.discover.inputs import InputImage
from datamodules.frames import resized_frames
from datamodules.input_samples import InputSample
from datamodules.load.batch import Inputs, SampleBatch
from datamodules.load.covariates import find_covariates
from datamodules.read.depth import check_size
from datamodules.read.frames import MOST_FRAMES
from datamodules.read.image import ImageReader, UnreadableImage, fit_channels, picture_of, resize
from datamodules.samples import frame_place

_FRAMES_IN_A_BATCH = 64


class Form(NamedTuple):
    """What a model takes."""

    reader: ImageReader
    channels: int
    size: int
    is_pooled: bool = False
    covariates: Sequence[str] = ()


class ReadSample(NamedTuple):
    sample: InputSample
    pixels: np.ndarray  # uint8 [frames, channels, size, size]; empty if there is an error
    places: Sequence[dict[str, object]] = ()  # where each frame comes from, as in frames.csv
    origins: Sequence[tuple[int, int]] = ()  # each frame's scan, and its place in that
    error: str | None = None

    def frame(self, place: int, reader: ImageReader) -> InputImage:
        """One frame, to be shown at its full size."""
        scan, within = self.origins[place]
        image = self.sample.scans[scan]
        frames = image.scan(reader).frames if self.places[place]["plane"] or len(self.origins) > 1 else ()
        return InputImage(str(self.places[place]["path"]), picture_of(frames[within])) if frames else image


def read_sample(sample: InputSample, form: Form) -> ReadSample:
    pixels: list[np.ndarray] = []
    places: list[dict[str, object]] = []
    origins: list[tuple[int, int]] = []
    for number, image in enumerate(sample.scans):
        try:
            scan = image.scan(form.reader)
            check_size(1, 1, 1 if form.is_pooled else len(scan.frames))
            if len(pixels) + max(1, len(scan.frames)) > MOST_FRAMES:
                raise UnreadableImage(f"the sample is over the limit of {MOST_FRAMES:,} frames; divide it")
            mode = form.reader.resize
            own = resized_frames(scan, form.size, mode) if scan.frames else [resize(scan.picture, form.size, mode)]
            pixels += (fit_channels(frame, form.channels) for frame in own)
        except UnreadableImage as error:
            return ReadSample(sample, np.zeros(0), error=f"{image.name}: {error}" if sample.scans[1:] else str(error))
        files = [str(image.series[frame.file]) if image.series else image.name for frame in scan.frames]
        of_frames = [frame_place(file, *frame[1:4]) for file, frame in zip(files, scan.frames, strict=True)]
        places += of_frames or [frame_place(image.name)]
        origins += [(number, within) for within in range(len(places) - len(origins))]
    return ReadSample(sample, np.stack(pixels), places, origins)


def read_batches(
    samples: Iterable[InputSample], form: Form, frames: int = _FRAMES_IN_A_BATCH
) -> Iterator[list[ReadSample]]:
    batch: list[ReadSample] = []
    for sample in samples:
        batch.append(read_sample(sample, form))
        if sum(max(1, len(own.pixels)) for own in batch) >= frames:
            yield batch
            batch = []
    if batch:
        yield batch


def as_inputs(read: Sequence[ReadSample], form: Form) -> Inputs:
    """For a model. Raises at a sample that could not be read."""
    for own in read:
        if own.error:
            raise UnreadableImage(f"{own.sample.name} cannot be read: {own.error}.")
    if not (form.is_pooled or form.covariates):
        return torch.from_numpy(np.concatenate([own.pixels for own in read])) / 255
    titles = find_covariates(form.covariates, read[0].sample.cells)
    cells = {name: [own.sample.cells[title] for own in read] for name, title in titles.items()}
    return SampleBatch.of([own.pixels for own in read], cells)
