"""Another site's labelled images: to validate a model on, or to calibrate it anew."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.result import TestSet
from capsnets.provenance import SeenImages, digests_of, merged_digests
from datamodules.batches import Split
from datamodules.source import REASON
from datamodules.splits import divide, shuffled

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.module import ImageDataModule

log = logging.getLogger(__name__)


def _spelling(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _class_names(theirs: Sequence[str], ours: Sequence[str], class_map: Mapping[Any, Any]) -> dict[str, str]:
    """A name that differs only in case or punctuation is the same class."""
    mapping = {str(old): str(new) for old, new in class_map.items()}
    for old, new in mapping.items():
        if old not in theirs:
            raise ValueError(f"eval.class_map names {old!r}, but the classes of input are {', '.join(theirs)}.")
        if new not in ours:
            raise ValueError(f"eval.class_map leads to {new!r}, but the model's classes are {', '.join(ours)}.")
    for name in theirs:
        alike = [own for own in ours if _spelling(own) == _spelling(name) and not set("+-<>") & set(own + name)]
        if name not in ours and name not in mapping and len(alike) == 1:
            mapping[name] = alike[0]
            log.info(f"The class {name!r} of input is taken for the model's {alike[0]!r}.")
    names = {name: mapping.get(name, name) for name in theirs}
    if not set(names.values()) & set(ours):
        raise ValueError(
            f"None of the classes of input ({', '.join(theirs)}) is one of the model's ({', '.join(ours)}). Say "
            f"which is which, as in 'eval.class_map={{{theirs[0]}:{ours[0]}}}', or use task=predict."
        )
    return names


def open_external(predictor: "Predictor", data: "ImageDataModule", class_map: Mapping[Any, Any] | None) -> TestSet:
    """All labelled images of `data`, under the model's names for their classes."""
    ours = predictor.classes
    manifest = data.listing[~data.listing["label"].isin(data.options.exclude_classes)]
    if manifest.empty:
        raise ValueError(f"{data.title} has no labelled image to score. Check input= and data.exclude_classes.")
    names = _class_names(list(manifest["label"].unique()), ours, class_map or {})
    manifest = manifest.assign(label=manifest["label"].map(names), split="test").drop(columns=REASON, errors="ignore")
    labels = torch.from_numpy(pd.Index(ours).get_indexer(manifest["label"])).long()
    warnings = []
    if unseen := sorted(set(manifest["label"]) - set(ours)):
        warnings.append(f"The model knows no class {', '.join(unseen)}. Those images count as unseen, not as errors.")
    if lacking := [own for own in ours if own not in set(manifest["label"])]:
        warnings.append(f"{data.title} has no images of {', '.join(lacking)}. Means over classes leave those out.")
    for warning in warnings:
        log.warning(warning)
    images = Split(data.source.images, manifest.index.to_numpy(), labels, data.units)
    return TestSet(data, manifest, images, [*data.warnings, *warnings], is_external=True).unseen_by(predictor)


def recalibrate(predictor: "Predictor", site: TestSet, **settings: Any) -> pd.DataFrame:
    """Half of the patients fit the temperature, and half the prediction sets. Returns the manifest, with that split."""
    images, source = site.labelled, site.data.source
    halves = divide(images.labels.numpy(), site.data.units[images.rows], shuffled(source, 0)[images.rows], [0.5])
    val, held_out = (images.select(np.flatnonzero(halves == half)) for half in (0, 1))
    if not (val.size and held_out.size):
        raise ValueError("Calibrating needs labelled images of at least two patients or groups. Add some to input.")
    predictor.calibrate(None, val, held_out, **settings)
    manifest = site.manifest.replace({"split": {"test": "unused"}})
    manifest.loc[val.rows, "split"] = "val"
    manifest.loc[held_out.rows, "split"] = "calibration"
    met = {"seen_images": digests_of(source, images.rows), "trained_images": digests_of(source, images.rows[:0])}
    predictor.origin |= merged_digests(predictor.origin, met)
    predictor.origin.pop("answers", None)  # they were under the other temperature
    predictor.provenance = predictor.provenance.with_seen(SeenImages.of(manifest, source))
    return manifest
