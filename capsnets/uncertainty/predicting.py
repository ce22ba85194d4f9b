"""New samples through a Predictor, a batch at a time, so that no image is held beyond its batch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import Tensor

from capsnets.predictions.table import answer_columns, own_column
from capsnets.uncertainty.shift import ShiftTest
from capsnets.uncertainty.tabulate import tabulate, tabulate_frames, with_unreadable
from datamodules.columns import SAMPLE
from datamodules.load.stream import ReadSample, read_batches
from datamodules.options import Columns, DataOptions
from datamodules.progress import progress

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor


class Answered(NamedTuple):
    table: pd.DataFrame  # a row for each sample
    frames: pd.DataFrame | None  # where a sample may have several


def list_samples(predictor: "Predictor", data: Any) -> Iterable[InputSample]:
    """Put together as the training samples were, but for `predictor.input_options`. Files come as a list."""
    given, origin, form = predictor.input_options, predictor.origin, predictor.form
    options = DataOptions(**{"sample": predictor.usual_sample, "covariates": list(form.covariates), **given})
    if options.joins_files and not form.is_pooled:
        raise ValueError("This model takes single images, so leave data.sample out. Patients get an answer anyway.")
    if set(options.covariates) != set(form.covariates):
        raise ValueError("A model keeps the covariates that it was trained with. Leave data.covariates out.")
    listing = Listing(options, predictor.classes, origin.get("group_rule", {}), "sample" not in given)
    stored = origin.get("data", {}).get("columns") or {}
    usual = Columns(path=stored.get("path"), group=stored.get("group"))
    if usual.choices() and not options.columns.choices():
        with suppress(ValueError):  # another table may have other titles
            return list_input_samples(data, replace(listing, options=replace(options, columns=usual)), form.is_pooled)
    return list_input_samples(data, listing, form.is_pooled)


def answer_batch(predictor: "Predictor", read: Sequence[ReadSample], shift: ShiftTest | None = None) -> Answered:
    """With `path` and the answers. Raises at a sample that could not be read."""
    draws = predictor.draw(as_inputs(read, predictor.form))
    prediction = predictor.interpret(draws)
    if shift:
        shift.add(prediction)
    paths = pd.Series([own.sample.path for own in read], dtype=object)
    table = tabulate(predictor, draws, prediction).assign(path=paths)[prediction_columns(predictor)]
    if draws.shares is None:
        return Answered(table, None)
    names, places = [own.sample.name for own in read], [own.places for own in read]
    return Answered(table, tabulate_frames(predictor.target, table, draws.shares, names, places))


def answer_images(predictor: "Predictor", images: Tensor, paths: Sequence[str]) -> pd.DataFrame:
    table = tabulate(predictor, predictor.draw(images)).assign(path=pd.Series(paths, dtype=object))
    return table[prediction_columns(predictor)]


def prediction_columns(predictor: "Predictor") -> list[str]:
    has_one_threshold = predictor.thresholds.operating_point and not predictor.target.are_findings
    return answer_columns(predictor.target) + ["threshold"] * bool(has_one_threshold)


def _with_ids(table: pd.DataFrame, samples: Sequence[InputSample], is_pooled: bool, has_groups: bool) -> pd.DataFrame:
    columns = {SAMPLE: [own.name for own in samples]} if is_pooled else {}
    columns |= {"group": [own.group for own in samples]} if has_groups else {}
    for title in samples[0].cells:
        name = own_column(title)
        while name in table or name in columns or name == "group":
            name = f"table_{name}"
        columns[name] = [own.cells[title] for own in samples]
    return pd.concat([table, pd.DataFrame(columns, table.index, dtype=object)], axis=1)


def predict_batches(predictor: "Predictor", samples: Iterable[InputSample], shift: ShiftTest) -> Iterator[Answered]:
    """The tables of predictions.csv and frames.csv, in parts."""
    has_groups = isinstance(samples, list) and any(sample.group for sample in samples)
    for batch in read_batches(progress(samples, "Predicting", unit=predictor.unit), predictor.form):
        errors = {at: own.error for at, own in enumerate(batch) if own.error}
        places = [at for at in range(len(batch)) if at not in errors]
        table, frames = pd.DataFrame(columns=prediction_columns(predictor)), None
        if places:
            table, frames = answer_batch(predictor, [batch[at] for at in places], shift)
        table = with_unreadable(table.set_axis(places), [own.sample.path for own in batch], errors)
        yield Answered(_with_ids(table, [own.sample for own in batch], predictor.form.is_pooled, has_groups), frames)
