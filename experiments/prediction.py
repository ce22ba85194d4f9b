"""From image files to rows of predictions, a batch at a time."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from capsnets.uncertainty import Predictor
from datamodules import UnreadableImage, read_image
from datamodules.reading.files import find_images
from experiments.console import describe_error
from experiments.settings import as_path
from experiments.subject import Subject

log = logging.getLogger(__name__)

Row = dict[str, Any]
_BATCH = 64


def input_files(inputs: Iterable[object]) -> Iterator[Path]:
    """Checks every input at once, and then lists lazily."""
    sources: list[Iterable[Path]] = []
    for path in map(as_path, inputs):
        if not path.exists():
            raise ValueError(f"There is no file or folder {path}. Correct input=.")
        if path.is_dir() and next(find_images(path), None) is None:
            raise ValueError(f"{path} holds no images. Give a folder of PNG, JPEG, TIFF, BMP, WebP or DICOM files.")
        sources.append(find_images(path) if path.is_dir() else [path])
    return itertools.chain.from_iterable(sources)


def columns(classes: Sequence[str]) -> list[str]:
    measures = ["aleatoric", "epistemic", "ood_score", "ood", "prediction_set", "refer", "error"]
    return ["path", "prediction", "confidence", *(f"p_{name}" for name in classes), *measures]


def format_set(names: Sequence[str]) -> str:
    """Names joined by `|`; one that holds a `|` or a quote is written as a JSON string."""
    return "|".join(json.dumps(name, ensure_ascii=False) if {"|", '"'} & set(name) else name for name in names)


def calibrate_if_possible(subject: Subject) -> None:
    if subject.predictor.is_calibrated:
        subject.predictor.warn_of_thin_calibration()
        return
    subject.config["data"]["download"] = False  # a prediction should not fetch a data set
    try:
        subject.ensure_calibrated()
    except (ValueError, OSError) as error:
        log.warning(
            "This model has no calibration, and none could be fitted, so every image is referred and none is "
            f"flagged as OOD. Use a finished run's best.ckpt. ({describe_error(error)})"
        )


def _describe(predictor: Predictor, images: list[torch.Tensor]) -> Iterator[Row]:
    if not images:
        return
    prediction, names = predictor(torch.stack(images) / 255), predictor.classes
    for index, probabilities in enumerate(prediction.probabilities.tolist()):
        yield {
            "prediction": names[prediction.classes[index]],
            "confidence": max(probabilities),
            **{f"p_{name}": value for name, value in zip(names, probabilities, strict=True)},
            "aleatoric": float(prediction.uncertainty.aleatoric[index]),
            "epistemic": float(prediction.uncertainty.epistemic[index]),
            "ood_score": float(prediction.ood_scores["default"][index]) if predictor.is_calibrated else None,
            "ood": bool(prediction.ood[index]),
            "prediction_set": list(itertools.compress(names, prediction.prediction_set[index].tolist())),
            "refer": bool(prediction.refer[index]),
        }


def predict_files(subject: Subject, files: Iterator[Path]) -> Iterator[Row]:
    """A row for each file, in order. One that cannot be read has its `error`, and is referred."""
    (channels, size), empty = subject.model.input, dict.fromkeys(columns(subject.model.classes))
    while batch := list(itertools.islice(files, _BATCH)):
        images, errors = [], {}
        for index, path in enumerate(batch):
            try:
                images.append(read_image(path, size, channels, subject.bit_depth))
            except UnreadableImage as error:
                errors[index] = {"error": str(error), "refer": True}
        results = _describe(subject.predictor, images)
        for index, path in enumerate(batch):
            yield empty | {"path": str(path)} | (errors.get(index) or next(results))
