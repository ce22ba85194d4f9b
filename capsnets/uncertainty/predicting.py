"""New samples through a model, a batch at a time, so that no image is held beyond its batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from capsnets.predictions import Predictions, answer_columns
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.columns import UNREADABLE
from capsnets.uncertainty.shift import ShiftTest
from capsnets.uncertainty.tabulate import tabulate, tabulate_frames
from datamodules.load.stream import ReadSample, as_batch, read_batches
from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.tables import sample_table


class Answered(NamedTuple):
    leads: Sequence[int]
    predictions: Predictions
    frames: pd.DataFrame | None  # where a sample may have several


def brief_columns(model: CalibratedModel) -> list[str]:
    """New images are not scored, so their table leaves out the details that only scores need."""
    has_threshold = model.thresholds.operating_point and len(model.questions) == 1
    return answer_columns(model.target) + ["threshold"] * bool(has_threshold)


def answer_samples(
    model: CalibratedModel, samples: Sequence[ReadSample], shift: ShiftTest | None = None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Returns the tables of the samples and of their frames. Raises at a sample that could not be read."""
    draws = model.draw(as_batch(samples))
    prediction = model.interpret(draws)
    if shift:
        shift.add(prediction)
    paths = pd.Series([sample.manifest.name_of(sample.lead) for sample in samples], dtype=object)
    table = tabulate(model, draws, prediction).assign(path=paths)[brief_columns(model)]
    if draws.shares is None:
        return table, None
    names, frame_places = [sample.name for sample in samples], [sample.places for sample in samples]
    return table, tabulate_frames(model.target, table, draws.shares, names, frame_places)


def predict_batches(
    model: CalibratedModel, manifest: Manifest, leads: np.ndarray, shift: ShiftTest
) -> Iterator[Answered]:
    """Yields the tables of predictions.csv and frames.csv in parts. A sample that cannot be read is referred."""
    rows, columns = sample_table(manifest), brief_columns(model)
    for batch in read_batches(manifest, progress(leads, "Predicting", unit=model.unit), *model.input):
        readable = [place for place, sample in enumerate(batch) if not sample.error]
        table, frames = pd.DataFrame(columns=columns), None
        if readable:
            table, frames = answer_samples(model, [batch[place] for place in readable], shift)
        table = table.drop(columns="path").set_axis(readable).reindex(range(len(batch)))
        table["error"] = pd.Series([sample.error for sample in batch], dtype=object)
        table["refer"] = table["refer"].ne(False)
        table["reason"] = table["reason"].astype(object).mask(table["error"].notna(), UNREADABLE)
        of_batch = [sample.lead for sample in batch]
        joined = Predictions.joined(model.target, table, rows.loc[of_batch]).table
        yield Answered(of_batch, Predictions(model.target, joined[[*columns, *joined.columns.drop(columns)]]), frames)
