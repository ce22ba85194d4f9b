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
    first, ramps = calibrations[0], [member.novelty.ramp for member in calibrations if member.novelty.ramp]
    ramp = (statistics.mean(start for start, _ in ramps), statistics.mean(end for _, end in ramps)) if ramps else None
    novelty = replace(
        first.novelty,
        density=[part for member in calibrations for part in member.novelty.density],
        neighbours=[part for member in calibrations for part in member.novelty.neighbours],
        ramp=ramp,
    )
    temperature = statistics.geometric_mean(member.temperature for member in calibrations)
    each = zip(*(vars(member.scales).values() for member in calibrations if member.scales), strict=True)
    scales = first.scales and Scales(*(torch.stack(part).mean(0) for part in each))
    weights = [member.class_weights for member in calibrations if member.class_weights is not None]
    mean_weights = torch.stack(weights).mean(0) if weights else None
    return replace(first, temperature=temperature, scales=scales, novelty=novelty, class_weights=mean_weights)


def _provenance(members: Sequence[Predictor]) -> Provenance:
    """The folds of one data set become one table."""
    first = members[0].provenance
    folds = [
        member.provenance.seen[0]
        for member in members
        if member.provenance.seen and member.provenance.place.get("root") == first.place.get("root")
    ]
    others = {
        tuple(seen.table["path"]): seen
        for member in members
        for seen in member.provenance.seen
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
        *(member.origin for member in members)
    )
    predictor.origin["group_rule"] = members[0].origin.get("group_rule", {})
    before = members[0].calibration
    options = CalibrationOptions(fitted_as=before.options.fitted_as)
    predictor.calibration = Calibration(options=options, class_weights=before.class_weights)
    if is_mixed := len({member.origin.get("data", {}).get("fingerprint") for member in members}) > 1:
        predictor.origin["data"].pop("fingerprint", None)  # no split is its own
    if is_mixed or all(member.calibration.out_of_fold for member in members):
        kinds = {(member.calibration.options.layers, bool(member.calibration.novelty.neighbours)) for member in members}
        if len(kinds) == 1 and all(member.is_calibrated for member in members):
            predictor.calibration = _stand_in([member.calibration for member in members])
            predictor.seed = members[0].seed
    return predictor
