"""Another site's labelled images: to validate a model on, or to calibrate it anew."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from capsnets.evaluation.result import TestSet
from capsnets.provenance import SeenImages, digests_of, merged_digests
from capsnets.targets import target_for
from capsnets.training.calibrating import halves_of
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import CALIBRATION, EXCLUDED, TEST, UNUSED, VAL
from datamodules.discover.inputs import Arrays
from datamodules.discover.number_labels import BadNumber, UnclearLabel
from datamodules.labels import FindingLabels
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.pipeline import build_manifest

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
        alike = [known for known in ours if _spelling(known) == _spelling(name) and not set("+-<>") & set(known + name)]
        if name not in ours and name not in mapping and len(alike) == 1:
            mapping[name] = alike[0]
            log.info(f"The class {name!r} of input is taken for the model's {alike[0]!r}.")
    names = {name: mapping.get(name, name) for name in theirs}
    if names and not set(names.values()) & set(ours):
        raise ValueError(
            f"None of the classes of input ({', '.join(theirs)}) is one of the model's ({', '.join(ours)}). Say "
            f"which is which, as in 'eval.class_map={{{theirs[0]}:{ours[0]}}}', or use task=predict."
        )
    return names


def _read_for(predictor: Predictor, options: DataOptions, arrays: Arrays | None) -> Manifest:
    """A table that gives another kind of labels than the model's is read again, for the model's findings."""
    finding, form = predictor.origin.get("data", {}).get("finding"), predictor.target.label_kind
    if predictor.target.data_options and options.columns.label is None and arrays is None:
        try:  # The model knows the title of its own column, which another site may share.
            return build_manifest(replace(options, columns=replace(options.columns, label=predictor.classes[0])))
        except BadNumber:
            raise
        except ValueError:
            log.info(f"No table has the column {predictor.classes[0]!r}, so the labels are looked for.")
    try:
        manifest = build_manifest(options, arrays)
    except UnclearLabel:
        if options.names_findings or options.target:
            raise
        manifest = build_manifest(replace(options, target=form if finding is None else "findings"), arrays)
    if manifest.labels.form == form:
        return manifest
    if manifest.labels.form != FindingLabels.form:
        changes: dict[str, Any] = {"findings": predictor.classes, "finding": None}
        return build_manifest(replace(options, **changes if form == FindingLabels.form else {"target": form}), arrays)
    if finding is None or options.findings:
        raise ValueError(
            f"{manifest.title} has findings, and the model has classes. Choose one with data.finding=NAME."
        )
    return build_manifest(replace(options, finding=finding), arrays)


def open_external(
    predictor: Predictor, options: DataOptions, arrays: Arrays | None, class_map: Mapping[Any, Any] | None
) -> TestSet:
    """Takes all labelled samples of an input for a test, under the model's names for their classes or findings."""
    manifest = _read_for(predictor, predictor.options_alike(options), arrays)
    ours, words, title = predictor.classes, predictor.target.wording, manifest.title
    is_used = ~np.isin(np.array(manifest.labels.texts(), object), list(options.exclude_classes))
    if not is_used.any():
        raise ValueError(f"{title} has no labelled image to score. Check input= and data.exclude_classes.")
    theirs = manifest.labels.labelled_names(is_used)
    names = _class_names(theirs, ours, class_map or {})
    if not theirs and manifest.paths and (column := target_for(manifest).names[0]) != ours[0]:
        manifest.remarks.warn(
            f"The column {column!r} is taken for the model's {ours[0]!r}. It must have the same unit."
        )
    labels = manifest.labels.renamed(names, ours)
    manifest = replace(manifest, labels=labels, parts=np.where(is_used, TEST, UNUSED), reasons=None)
    if unseen := sorted(set(names.values()) - set(ours)):
        manifest.remarks.warn(f"The model knows no {words.noun} {', '.join(unseen)}. {words.unknown}")
    if lacking := [name for name in ours if names and name not in names.values()]:
        manifest.remarks.warn(
            f"{title} has no {words.lacking} {', '.join(lacking)}. Means over {words.plural} leave those out."
        )
    leads = manifest.leads[is_used[manifest.leads]]
    images = Subset.labelled(manifest, leads, labels.numbered(ours))
    return TestSet(images, is_external=True).unseen_by(predictor)


def recalibrate(predictor: Predictor, site: TestSet, **settings: Any) -> Manifest:
    """Half of the patients fit the temperature, and half the prediction sets. Returns the manifest with that split."""
    images, manifest = site.labelled, site.manifest
    val, held_out = halves_of(images)
    if not (val.size and held_out.size):
        raise ValueError("Calibrating needs labelled images of at least two patients or groups. Add some to input.")
    predictor.calibrate(None, val, held_out, **settings)
    parts = np.where(manifest.is_leak, EXCLUDED, UNUSED)
    parts[manifest.rows_of(val.leads)], parts[manifest.rows_of(held_out.leads)] = VAL, CALIBRATION
    manifest = replace(manifest, parts=parts)
    met = {"seen_images": digests_of(manifest, images.leads), "trained_images": digests_of(manifest, images.leads[:0])}
    predictor.origin |= merged_digests(predictor.origin, met)
    predictor.origin.pop("answers", None)  # They were under the other temperature.
    predictor.provenance = predictor.provenance.with_seen(SeenImages.in_manifest(manifest))
    return manifest
