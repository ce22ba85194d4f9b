"""The methods of a paper, from the networks that were really used and the splits that they really had."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import capsnets
from capsnets.evaluation.methods import statistics_text
from capsnets.evaluation.result import Evaluation, rare_findings_note
from capsnets.layers.stochastic import Dropout, Matrices
from capsnets.models import covariates
from capsnets.models.base import Classifier
from capsnets.samples import covariates_of
from capsnets.targets.base import Wording
from capsnets.uncertainty.predictor import Predictor
from datamodules.discover.groups.finding import describe_groups
from datamodules.labels import NumberLabels
from datamodules.manifest import Manifest
from experiments.reports.flow import Flow, left_out_files, span
from experiments.reports.networks import describe_network, listed
from experiments.reports.page import quantity

if TYPE_CHECKING:  # They import Lightning, which an evaluation does not need.
    from capsnets.evaluation.study import FoldResult, Study
    from capsnets.training.recipe import Recipe
    from capsnets.training.spec import FitSpec

_SETS = {"marginal": "over all images", "per_class": "in each class", "both": "over all images and in each class"}
_MONITORS = {"nll": "the lowest negative log-likelihood", "auroc": "the highest AUROC"}
_AUGMENTATIONS = {
    "shift": "shifts of up to {} pixels",
    "rotate": "rotations of up to {} degrees",
    "scale": "zooms by a fraction of up to {}",
    "flip": "left-right mirroring",
    "blur": "Gaussian blur with a standard deviation of up to {} pixels",
    "sharpen": "unsharp masking with a strength of up to {}",
    "resolution": "loss of resolution by up to {} of the side",
    "gamma": "gamma changes by a factor of up to 1 + {}",
    "contrast": "contrast changes by a fraction of up to {}",
    "noise": "Gaussian noise with a standard deviation of up to {} of the grey scale",
}
_GUIDED = (
    "A further loss drew a quarter of the heads of attention to the masks of the training images. Predictions used no "
    "mask."
)
_MASKS = {
    "crop": "Each scan was cut to the region of its mask",
    "measure": "The logarithm of each label's size in the masks was a covariate",
}
_LOSSES = {"spread": "spread loss", "margin": "margin loss"}


def _range(values: Iterable[float]) -> str:
    """A search may have chosen differently in each fold."""
    return span(list(values), "g")


def _outcome(manifest: Manifest) -> str:
    if not isinstance(labels := manifest.labels, NumberLabels):
        return ""
    median, low, high = map(quantity, np.quantile(labels.values[manifest.leads], [0.5, 0.25, 0.75]))
    return f" The outcome was {labels.title}, with a median of {median} (quartiles {low} to {high})."


def _frames(manifest: Manifest) -> str:
    counts = manifest.frame_counts[manifest.leads]
    text = f" A sample had {span(counts.tolist())} frames (images, slices or slabs of slices)." * manifest.has_frames
    if len(sequences := list(manifest.sequences)) > 1:
        text += f" The sequences {listed(sequences)} of each exam were one sample."
    elif sequences:
        text += f" Only the sequence {sequences[0]} was used."
    if manifest.series or manifest.row_positions is not None:
        text += " The slices of each scan were one sample."
    if use := _MASKS.get(str(manifest.options.masks)):
        text += f" {use}, in training and in testing, so a prediction needs a mask."
    return text


def _files(counts: Mapping[str, int]) -> list[str]:
    return [f"{count:,} file{'s' * (count > 1)} ({reason})" for reason, count in counts.items()]


def _pixels(predictor: Predictor, sizes: Sequence[int]) -> str:
    resized = "padded with black to a square and resized" if predictor.reader.resize == "pad" else "stretched"
    colour = "colour" if predictor.input.channels == 3 else "grey"
    text = f"Images were {resized} to {span(sizes)} pixels a side by bilinear interpolation, in {colour}."
    if detail := predictor.reader.detail:
        text += " Larger images were first reduced to fit {} by {} pixels with a Lanczos filter.".format(*detail)
    return text


def _of_groups(metrics: Mapping[str, float], wording: Wording) -> list[str]:
    return [wording.pooling] * ("group/answers" in metrics)


def _patients_rule(metrics: Mapping[str, float], model: "Study | Predictor") -> list[str]:
    return [f"For the patients' answers: {model.group_decision_rule}"] if "group/answers" in metrics else []


def _images(study: "Study", flow: Flow) -> str:
    manifest = study.plan.manifest
    classes = listed([f"{count:,} {flow.wording.having} {label}" for label, count in flow.classes.items()])
    reasons = listed([f"{count:,} ({reason})" for reason, count in flow.excluded.items()])
    found = f"Of {flow.found:,} {flow.unit} found in {manifest.title}, we excluded {reasons}, which left"
    opening = found if reasons else f"The data set {manifest.title} has"
    text = f"{opening} {flow.included:,} {flow.unit}: {classes}.{_outcome(manifest)}{_frames(manifest)}"
    if flow.files:
        text += f" Before files were joined into samples, we left out {listed(_files(flow.files))}."
    if flow.groups:
        text += f" {describe_groups(manifest, with_example=False)} Each group stayed on one side of every split."
    if flow.ungrouped:
        which = f"{flow.ungrouped:,} {flow.unit}" if flow.groups else "the images"
        text += f" No patient identifier was found for {which}, so a patient's images may lie on both sides of a split."
    if flow.copies:
        text += f" Copies of one picture ({flow.copies:,} {flow.unit} have one) stayed on one side of every split."
    if flow.units < flow.groups and not flow.ungrouped:
        text += f" Some patients share one, so the {flow.groups:,} patients count as {flow.units:,} independent groups."
    return text


def _folds(study: "Study", flow: Flow) -> str:
    plan = study.plan
    if plan.leave_out is not None:
        design = f"Each of the {flow.folds} values of {plan.leave_out} was left out in turn"
    else:
        repeated = f", repeated {plan.repeats} times" if plan.repeats > 1 else ""
        design = f"We used stratified {flow.folds // plan.repeats}-fold cross-validation{repeated}"
    text = (
        f"{design}{', with the same folds for all models' * (len(study.specs) > 1)}. Each fold had "
        f"{flow.parts['Training']} {flow.unit} for training and {flow.parts['Validation']} for validation."
    )
    if "Calibration" in flow.parts:
        text += f" Another {flow.parts['Calibration']} were kept for calibration."
    if flow.leaks:
        text += (
            f" {flow.leaks:,} images were left out of the scores, because the initial checkpoint had been fitted on "
            "them, on a copy or on their patient."
        )
    return text


def _loss(recipes: Sequence["Recipe"], model: Classifier, is_weighted: bool, spec: "FitSpec") -> str:
    terms = {"nll": spec.target.wording.loss, **_LOSSES}
    if model.decoder is not None:
        terms["reconstruction"] = "squared reconstruction error"
    if any(isinstance(layer, Matrices) and layer.varies for layer in model.modules()):
        terms["kl"] = "the weight posterior's KL divergence per training image"
    weights = {title: [getattr(recipe, name) for recipe in recipes] for name, title in terms.items()}
    used = [f"{title} (weight {_range(values)})" for title, values in weights.items() if any(values)]
    text = f"The loss was {listed(used)}."
    if not is_weighted:
        return text
    imbalance = _range(recipe.imbalance for recipe in recipes)
    return f"{text} {spec.target.describe_weights(imbalance, spec.weights_by_frequency)}"


def _views(fits: Sequence["FoldResult"]) -> str:
    if not (counts := [fit.metrics["views"] for fit in fits if "views" in fit.metrics]):
        return "without augmentation."
    return (
        f"with {span(counts)} fixed view{'s' * (max(counts) > 1)} of each image, changed in zoom, rotation, gamma, "
        "contrast, resolution and noise"
        + f", in the {len(counts)} fits where left-out training patients showed no harm" * (len(counts) < len(fits))
        + "."
    )


def _model(study: "Study", name: str) -> dict[str, list[str]]:
    """Returns the sentences on the network and on its training, by their headings."""
    spec = study.specs[name]
    fits = [result for (model, _), result in study.results.items() if model == name]
    recipes = [spec.choices.with_values(fit.predictor.origin.get("tuned", {})).recipe for fit in fits]
    recipe, model = spec.recipe, fits[0].predictor.models[0]
    if model.spec["name"] == covariates.NAME:
        regression = spec.target.wording.regression
        text = f"The model {name} is a {regression} on {listed(covariates_of(model))} alone, with a ridge penalty."
        return {f"Model: {name}": [text]}
    amounts = {kind: [getattr(used.augment, kind) for used in recipes] for kind in _AUGMENTATIONS}
    changes = [_AUGMENTATIONS[kind].format(_range(values)) for kind, values in amounts.items() if any(values)]
    best = _MONITORS.get(str(recipe.monitor), f"the highest {str(recipe.monitor).replace('_', ' ')}")
    weighted = [fit.metrics.get("class_weight_ratio", 1) > 1 for fit in fits]
    network = describe_network(model, max(fit.metrics.get("finetuned_share", 0) for fit in fits))
    described = [
        f"The model {name} ({span([fit.metrics['params'] for fit in fits])} parameters) is {network}.",
        _pixels(fits[0].predictor, [fit.predictor.input.size for fit in fits]),
    ]
    sentences = [
        f"The model was trained{' from an earlier checkpoint' * bool(spec.choices.init)} on "
        f"{span([fit.metrics['images_seen'] for fit in fits])} {fits[0].predictor.unit} presentations in batches of "
        f"{span([fit.metrics.get('batch_size', spec.batch_size) for fit in fits])}, by AdamW"
        f"{' and Muon' * any(used.muon or used.matrix_muon for used in recipes)} "
        f"(peak learning rate {_range(used.lr for used in recipes)}, "
        f"{listed(sorted({used.schedule for used in recipes}))} schedule, weight decay "
        f"{_range(used.weight_decay for used in recipes)}), "
        + (f"with random {listed(changes)}." if changes else _views(fits)),
        _loss(recipes, model, any(weighted), spec),
        *[_GUIDED] * any("guided" in fit.metrics for fit in fits),
        f"The {'last weights' if recipe.monitor == 'last' else f'weights with {best} on validation images'} were kept.",
    ]
    if spec.choices.search:
        sentences.append(
            f"In each fold, {listed(list(fits[0].predictor.origin['tuned']))} were tuned on that fold's validation "
            f"images alone, in {span([fit.metrics['search/trials'] for fit in fits])} trials of Optuna's TPE sampler."
        )
    draws = fits[0].predictor.samples
    kinds = {Matrices: "its weight posterior", Dropout: "its dropout masks"}
    if drawn := [
        text for kind, text in kinds.items() if any(isinstance(m, kind) and m.varies for m in model.modules())
    ]:
        described.append(
            f"The model's {spec.target.wording.answers} average {draws} draw{'s' * (draws > 1)} of {listed(drawn)}."
        )
    return {f"Model: {name}": described, f"Training of {name}": sentences}


def _calibration(study: "Study") -> str:
    options = study.predictor.calibration.options
    wording = study.target.wording
    text = (
        f"{wording.scaling} fitted on the validation images. Conformal prediction sets for "
        f"{options.coverage:.0%} coverage {_SETS[options.sets]} were fitted on the calibration images."
    )
    if not options.is_earlier:
        text = (
            f"Each fold was calibrated on the predictions of the other folds. {wording.scaling} fitted on them, with a "
            "correction for the prevalences and any class weights. So were conformal prediction sets for "
            f"{options.coverage:.0%} coverage {_SETS[options.sets]} and the threshold for unfamiliar images."
        )
    text = wording.calibration.format(options.coverage) or text
    if options.flatten and study.target.has_probabilities:
        use = "Probabilities were" if options.is_earlier else "For the confidence and referral only, probabilities were"
        text += (
            f" {use} mixed with the {wording.flattened_to} by a "
            "weight that grows with the distance of an image's hidden features from those of the training images."
        )
    text += wording.further_calibration
    if options.risk is not None:
        text += (
            f" Images were referred below a confidence chosen, by a fixed sequence of tests on held-out "
            f"patients, to keep the error rate among the others within {100 * options.risk:g}% with "
            f"{100 * options.risk_confidence:g}% confidence."
        )
    return " ".join([text, study.decision_rule, *_of_groups(study.metrics, wording), *study.fold_cautions])


def _final(study: "Study", flow: Flow) -> str:
    predictor, counts = study.predictor, study.final_counts
    name = next(iter(study.specs))
    text = f"The final model averages the {len(predictor.models)} networks of {name} from the folds."
    if len(predictor.models) == 1:
        text = (
            f"The final model is {name}, trained anew on {counts['train']:,} of the {flow.included:,} {flow.unit}, "
            f"with {counts['val'] + counts['calibration']:,} held out."
        )
    what = "Its prediction sets were" if study.options.is_earlier else "It was"
    sets = study.target.wording.sets
    text += f" {what} calibrated on the out-of-fold predictions, so the guarantee of its {sets} is approximate."
    if (point := predictor.thresholds.operating_point) and len(predictor.questions) == 1:
        text += f" Its threshold, {point[1]:.3g}, was chosen on all out-of-fold predictions."
    return " ".join([text, *predictor.cautions(advice=False)])


def _software() -> str:
    return (
        f"We used capsnets {capsnets.__version__} with PyTorch {version('torch')} and Lightning {version('lightning')}"
    )


def _units(count: int, table: pd.DataFrame, unit: str) -> str:
    if (table["group"] != "").all():
        return "patients" if count == table["group"].nunique() else "groups of patients"
    return unit if count == table["path"].nunique() else "groups of tied images"


def _paragraphs(sentences: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {heading: " ".join(filter(None, parts)) for heading, parts in sentences.items()}


def study_methods(study: "Study", flow: Flow, hardware: str) -> dict[str, str]:
    """Returns the paragraphs by their headings."""
    count, compared, subgroups = (
        int(study.metrics["test/groups"]),
        study.comparisons is not None,
        study.subgroups is not None,
    )
    units = _units(count, study.predictions, flow.unit)
    seed = next(iter(study.specs.values())).choices.seed
    sentences = {
        "Data": [_images(study, flow), study.plan.manifest.reader.description],
        "Cross-validation": [_folds(study, flow)],
        **{heading: parts for name in study.specs for heading, parts in _model(study, name).items()},
        "Calibration and decisions": [_calibration(study), *_patients_rule(study.metrics, study)],
        "Statistical analysis": [
            "Scores were computed from the out-of-fold predictions of all folds together.",
            statistics_text(study.target.wording, count, units, compared, subgroups),
            *rare_findings_note(study.metrics),
        ],
        "The final model": [_final(study, flow)],
        "Software": [f"{_software()}, seed {seed}, on {hardware}."],
    }
    return _paragraphs(sentences)


def external_methods(result: Evaluation) -> dict[str, str]:
    predictor, test, metrics, table = result.predictor, result.test, result.metrics, result.by_sample.scorable
    manifest, count, model = test.manifest, int(metrics["test/groups"]), predictor.models[0]
    having = predictor.target.wording.having
    counts, names = (
        manifest.labels.counts(test.images.leads),
        predictor.classes if table.contrasts else manifest.classes,
    )
    cases = listed([f"{counts.get(name, 0):,} {having} {name}" for name in names])
    excluded = _files(left_out_files(manifest))
    excluded += [f"{manifest.leaks:,} {manifest.unit} that the model had met, as images, copies or patients"] * bool(
        manifest.leaks
    )
    unseen = len(result.predictions) - len(table)
    excluded += [f"{unseen:,} {manifest.unit} without a label that the model knows"] * bool(unseen)
    members = f"averages {len(predictor.models)} networks. The first" if len(predictor.models) > 1 else ""
    units = _units(count, table.table, manifest.unit)
    sentences = {
        "Data": [
            f"We validated the model {predictor.name} on {len(table):,} {manifest.unit} of {manifest.title}: {cases}."
            + _outcome(manifest)
            + _frames(manifest),
            *[f"We left out {listed(excluded)}."] * bool(excluded),
            describe_groups(manifest, with_example=False),
            manifest.reader.description,
            *test.warnings,
        ],
        "Model": [
            f"The model {members} is {describe_network(model, 0)}.".replace("  ", " "),
            _pixels(predictor, [predictor.input.size]),
        ],
        "Calibration and decisions": [
            "The weights and the calibration were fixed before the validation, and nothing was fitted on these data.",
            predictor.decision_rule,
            *_of_groups(metrics, predictor.target.wording),
            *_patients_rule(metrics, predictor),
        ],
        "Statistical analysis": [
            statistics_text(predictor.target.wording, count, units, False, result.subgroups is not None),
            *rare_findings_note(metrics),
        ],
        "Software": [f"{_software()}."],
    }
    return _paragraphs(sentences)
