"""Another site's labelled images: to validate a model on, or to calibrate it anew."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from capsnets.evaluation.result import TestSet
from capsnets.provenance import SeenImages, digests_of, merged_digests
from datamodules.columns import REASON
from datamodules.labels import shared_marks
from datamodules.split.parts import divide, shuffled

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.load.module import ImageDataModule

log = logging.getLogger(__name__)

Labelled = tuple[pd.DataFrame, np.ndarray, list[str]]  # the listing, its labels as numbers, and warnings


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


def _with_models_target(predictor: "Predictor", data: "ImageDataModule") -> "ImageDataModule":
    """A table of findings is read for those of the model."""
    finding = predictor.origin.get("data", {}).get("finding")
    if predictor.target.are_findings and not data.has_findings:
        return data.with_options(findings=predictor.classes, finding=None)
    if predictor.target.are_findings or not data.has_findings:
        return data
    if finding is None or data.options.findings:
        raise ValueError(f"{data.title} has findings, and the model has classes. Choose one with data.finding=NAME.")
    return data.with_options(finding=finding)


def _with_findings(data: "ImageDataModule", ours: Sequence[str], class_map: Mapping[Any, Any]) -> Labelled:
    names, marks = _class_names(data.classes, ours, class_map), np.asarray(data.source.marks)
    of_ours = [[at for at, name in enumerate(data.classes) if names[name] == own] for own in ours]
    labels = np.stack([shared_marks(marks[:, own].T) if own else np.full(len(marks), -1) for own in of_ours], 1)
    manifest = list_images(data.source.with_findings(ours, labels), data.copies)
    warnings = []
    if unseen := [name for name in data.classes if names[name] not in ours]:
        warnings.append(f"The model knows no finding {', '.join(unseen)}, so those labels are not used.")
    if lacking := [own for own, places in zip(ours, of_ours, strict=True) if not places]:
        warnings.append(f"{data.title} has no labels for {', '.join(lacking)}. Means over findings leave those out.")
    return manifest, labels, warnings


def _with_classes(data: "ImageDataModule", ours: Sequence[str], class_map: Mapping[Any, Any]) -> Labelled:
    manifest = data.listing[~data.listing["label"].isin(data.options.exclude_classes)]
    if manifest.empty:
        raise ValueError(f"{data.title} has no labelled image to score. Check input= and data.exclude_classes.")
    manifest = manifest.assign(
        label=manifest["label"].map(_class_names(list(manifest["label"].unique()), ours, class_map))
    )
    warnings = []
    if unseen := sorted(set(manifest["label"]) - set(ours)):
        warnings.append(f"The model knows no class {', '.join(unseen)}. Those images count as unseen, not as errors.")
    if lacking := [own for own in ours if own not in set(manifest["label"])]:
        warnings.append(f"{data.title} has no images of {', '.join(lacking)}. Means over classes leave those out.")
    return manifest, pd.Index(ours).get_indexer(manifest["label"]), warnings


def open_external(predictor: "Predictor", data: "ImageDataModule", class_map: Mapping[Any, Any] | None) -> TestSet:
    """All labelled samples of `data`, under the model's names for their classes or findings."""
    data = _with_models_target(predictor, data)
    read = _with_findings if data.has_findings else _with_classes
    manifest, labels, warnings = read(data, predictor.classes, class_map or {})
    manifest = with_splits(manifest, np.full(len(manifest), "test", object)).drop(columns=REASON, errors="ignore")
    for warning in warnings:
        log.warning(warning)
    is_lead = np.isin(manifest.index, data.samples.leads)
    images = data.split_of(manifest.index[is_lead].to_numpy(), labels[is_lead])
    return TestSet(data, manifest, images, [*data.warnings, *warnings], is_external=True).unseen_by(predictor)


def recalibrate(predictor: "Predictor", site: TestSet, **settings: Any) -> pd.DataFrame:
    """Half of the patients fit the temperature, and half the prediction sets. Returns the manifest, with that split."""
    images, source = site.labelled, site.data.source
    strata = source.labels[images.rows] if site.data.has_findings else images.labels.numpy()
    rows_of = site.data.samples.rows_of
    halves = divide(strata, site.data.units[images.rows], shuffled(source, 0)[images.rows], [0.5])
    val, held_out = (images.select(np.flatnonzero(halves == half)) for half in (0, 1))
    if not (val.size and held_out.size):
        raise ValueError("Calibrating needs labelled images of at least two patients or groups. Add some to input.")
    predictor.calibrate(None, val, held_out, **settings)
    manifest = site.manifest.replace({"split": {"test": "unused"}})
    manifest.loc[rows_of(val.rows), "split"] = "val"
    manifest.loc[rows_of(held_out.rows), "split"] = "calibration"
    met = {
        "seen_images": digests_of(source, rows_of(images.rows)),
        "trained_images": digests_of(source, images.rows[:0]),
    }
    predictor.origin |= merged_digests(predictor.origin, met)
    predictor.origin.pop("answers", None)  # they were under the other temperature
    predictor.provenance = predictor.provenance.with_seen(SeenImages.of(manifest, source))
    return manifest
