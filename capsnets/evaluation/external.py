"""Another site's labelled images: to validate a model on, or to calibrate it anew."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.result import TestSet
from capsnets.provenance import find_training_data
from datamodules.batches import Split
from datamodules.copies import copies_of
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


def _seen_in_training(predictor: "Predictor", data: "ImageDataModule") -> tuple[np.ndarray, str]:
    """Which images the model has met, and what could not be checked."""
    digests = predictor.origin.get("seen_images")
    seen = np.isin(data.source.digests.view(np.int64), [] if digests is None else digests.numpy())
    own = find_training_data(predictor, {"download": False, "cache_dir": data.options.cache_dir})
    if own is None:
        unchecked = "copies of them" if digests is None else "rescaled or recompressed copies of them"
        return seen, f"The training images are not at hand, so {unchecked} among these could not be looked for."
    return seen | copies_of(data.source, own.source, own.fitted_rows), ""


def open_external(predictor: "Predictor", data: "ImageDataModule", class_map: Mapping[Any, Any] | None) -> TestSet:
    """All labelled images of `data`, under the model's names for their classes."""
    ours = predictor.classes
    manifest = data.listing[~data.listing["label"].isin(data.options.exclude_classes)]
    if manifest.empty:
        raise ValueError(f"{data.title} has no labelled image to score. Check input= and data.exclude_classes.")
    names = _class_names(list(manifest["label"].unique()), ours, class_map or {})
    seen, unchecked = _seen_in_training(predictor, data)
    manifest = manifest.assign(label=manifest["label"].map(names), split="test", seen_in_training=seen[manifest.index])
    labels = torch.from_numpy(pd.Index(ours).get_indexer(manifest["label"])).long()
    warnings = [unchecked] if unchecked else []
    if count := int(manifest["seen_in_training"].sum()):
        warnings.append(
            f"{count:,} of these {len(manifest):,} images, or near copies of them, were used in training, so this is "
            "no external test. The column seen_in_training marks them."
        )
    if unseen := sorted(set(manifest["label"]) - set(ours)):
        warnings.append(f"The model knows no class {', '.join(unseen)}. Those images count as unseen, not as errors.")
    if lacking := [own for own in ours if own not in set(manifest["label"])]:
        warnings.append(f"{data.title} has no images of {', '.join(lacking)}. Means over classes leave those out.")
    for warning in warnings:
        log.warning(warning)
    images = Split(data.source.images, manifest.index.to_numpy(), labels)
    return TestSet(data, manifest, images, [*data.warnings, *warnings], is_external=True)


def recalibrate(predictor: "Predictor", site: TestSet, **settings: Any) -> pd.DataFrame:
    """Half of the patients fit the temperature, and half the prediction sets. Returns the manifest, with that split."""
    images, source = site.labelled, site.data.source
    halves = divide(images.labels.numpy(), site.data.units[images.rows], shuffled(source, 0)[images.rows], [0.5])
    val, held_out = (images.select(np.flatnonzero(halves == half)) for half in (0, 1))
    if not (val.size and held_out.size):
        raise ValueError("Calibrating needs labelled images of at least two patients or groups. Add some to input.")
    predictor.calibrate(None, val, held_out, **settings)
    digests = torch.from_numpy(source.digests[images.rows].view(np.int64))
    predictor.origin["seen_images"] = torch.cat([predictor.origin.get("seen_images", digests), digests]).unique()
    manifest = site.manifest.assign(split="unused")
    manifest.loc[val.rows, "split"] = "val"
    manifest.loc[held_out.rows, "split"] = "calibration"
    return manifest
