"""Several trained models as one Predictor."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

from capsnets.models import Classifier
from capsnets.provenance import Provenance, SeenImages, merged_digests
from capsnets.questions.scaling import Scales
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.options import DEFAULT_SAMPLES, CalibrationOptions
from capsnets.uncertainty.predictor import Predictor


def _have_one_stem(first: Classifier, other: Classifier) -> bool:
    ours, theirs = first.stem.state_dict(), other.stem.state_dict()
    return first.spec == other.spec and all(torch.equal(ours[name], theirs[name]) for name in ours)


def _stand_in(calibrations: Sequence[Calibration]) -> Calibration:
    """No image is held out from all members, so their own calibrations stand in. Each keeps its density.

    Their held-out patients overlap, and must count once, so the guarantees rest on the first member's.
    """
    first, ramps = calibrations[0], [own.novelty.ramp for own in calibrations if own.novelty.ramp]
    ramp = (statistics.mean(start for start, _ in ramps), statistics.mean(end for _, end in ramps)) if ramps else None
    novelty = replace(
        first.novelty,
        density=[part for own in calibrations for part in own.novelty.density],
        neighbours=[part for own in calibrations for part in own.novelty.neighbours],
        ramp=ramp,
    )
    temperature = statistics.geometric_mean(own.temperature for own in calibrations)
    each = zip(*(vars(own.scales).values() for own in calibrations if own.scales), strict=True)
    scales = first.scales and Scales(*(torch.stack(part).mean(0) for part in each))
    weights = [own.class_weights for own in calibrations if own.class_weights is not None]
    mean_weights = torch.stack(weights).mean(0) if weights else None
    return replace(first, temperature=temperature, scales=scales, novelty=novelty, class_weights=mean_weights)


def _provenance(members: Sequence[Predictor]) -> Provenance:
    """The folds of one data set become one table."""
    first = members[0].provenance
    folds = [
        own.provenance.seen[0]
        for own in members
        if own.provenance.seen and own.provenance.place.get("root") == first.place.get("root")
    ]
    others = {
        tuple(seen.table["path"]): seen
        for own in members
        for seen in own.provenance.seen
        if not any(seen is fold for fold in folds)
    }
    if not folds:
        return replace(first, seen=list(others.values()))
    table = pd.concat([fold.table for fold in folds])
    table = table.sort_values("split", key=lambda split: split != "train", kind="stable").drop_duplicates("path")
    return replace(first, seen=[SeenImages(table, folds[0].manifest), *others.values()])


def combine(members: Sequence[Predictor]) -> Predictor:
    """Members with one frozen backbone share it. Those that held out the same images are left uncalibrated."""
    first, *others = models = [model for member in members for model in member.models]
    for model in others:
        if _have_one_stem(first, model):
            model.stem = first.stem
    predictor = Predictor(models, members[0].calibration.options.samples or DEFAULT_SAMPLES)
    predictor.provenance = _provenance(members)
    predictor.origin = {"data": dict(members[0].origin.get("data", {}))} | merged_digests(
        *(own.origin for own in members)
    )
    predictor.origin["group_rule"] = members[0].origin.get("group_rule", {})
    before = members[0].calibration
    options = CalibrationOptions(fitted_as=before.options.fitted_as)
    predictor.calibration = Calibration(options=options, class_weights=before.class_weights)
    if is_mixed := len({own.origin.get("data", {}).get("fingerprint") for own in members}) > 1:
        predictor.origin["data"].pop("fingerprint", None)  # no split is its own
    if is_mixed or all(own.calibration.out_of_fold for own in members):
        kinds = {(own.calibration.options.layers, bool(own.calibration.novelty.neighbours)) for own in members}
        if len(kinds) == 1 and all(own.is_calibrated for own in members):
            predictor.calibration = _stand_in([own.calibration for own in members])
            predictor.seed = members[0].seed
    return predictor
