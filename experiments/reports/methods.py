"""A methods paragraph, filled in from what a study really ran."""

from collections.abc import Sequence
from importlib.metadata import version

import pandas as pd

import capsnets
from capsnets.evaluation.bootstrap import RESAMPLES
from capsnets.evaluation.metrics import CALIBRATION_BINS
from capsnets.evaluation.study import Study
from capsnets.fitting import Procedure
from capsnets.models.registry import default_options
from capsnets.uncertainty.options import DEFAULT_SAMPLES
from datamodules.folds import FoldPlan
from datamodules.options import DataOptions
from experiments.reports.flow import Flow, span

_SETS = {"marginal": "over all images", "per_class": "in each class", "both": "over all images and in each class"}
_MONITORS = {"nll": "the lowest negative log-likelihood", "auroc": "the highest AUROC"}


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _images(flow: Flow, name: str) -> str:
    classes = _listed([f"{count:,} of class {label}" for label, count in flow.classes.items()])
    reasons = _listed([f"{count:,} ({reason})" for reason, count in flow.excluded.items()])
    text = f"Of {flow.found:,} images found in {name}, we excluded {reasons}, which left" if reasons else f"{name} has"
    text += f" {flow.included:,} images: {classes}."
    ties = [f"each of the {flow.groups:,} patients or groups"] if flow.groups else []
    ties += [f"each set of exact or near copies ({flow.copies:,} images have one)"] if flow.copies else []
    if ties:
        text += f" The images of {_listed(ties)} stayed on one side of every split."
    return text if flow.groups else f"{text} No patient identifiers were available."


def _folds(study: FoldPlan, flow: Flow) -> str:
    if study.leave_out is not None:
        design = f"Each of the {flow.folds} values of {study.leave_out} was left out in turn"
    else:
        repeated = f", repeated {study.repeats} times" if study.repeats > 1 else ""
        design = f"We used stratified {flow.folds // study.repeats}-fold cross-validation{repeated}"
    subset = (
        f" Each fold trained on a sample of {study.data.options.train_size:,}." if study.data.options.train_size else ""
    )
    return (
        f"{design}, with the same folds for all models. Within each fold's training part, {flow.parts['Validation']} "
        f"images were held out for validation and {flow.parts['Calibration']} for calibration.{subset}"
    )


def _augmentation(config: Procedure) -> str:
    amounts = {kind: amount for kind, amount in vars(config.recipe.augment).items() if amount}
    changes = [kind if amount is True else f"{kind} {amount}" for kind, amount in amounts.items()]
    return f"with random augmentation ({', '.join(changes)})" if changes else "without augmentation"


def _weighting(config: Procedure, data: DataOptions) -> str:
    if data.class_weighting:
        return " Classes were weighted by inverse frequency."
    limit = config.recipe.imbalance
    return f" Rare classes were weighted up to at least 1/{limit:g} of the commonest." if limit else ""


def _model(name: str, config: Procedure, data: DataOptions, folds: pd.DataFrame) -> str:
    recipe = config.recipe
    options = {**default_options(config.model["name"]), **config.model} if config.model else {}
    start = "from random weights"
    if config.init:
        start = "from an earlier checkpoint"
    elif "backbone" in options:
        start = f"on the {'untrained' if options.get('weights') == 'random' else 'pretrained'} {options['backbone']}"
    monitor = str(recipe.monitor)
    best = _MONITORS.get(monitor, f"the highest {monitor.replace('_', ' ')}")
    kept = "last weights" if monitor == "last" else f"weights with {best} on validation images"
    return (
        f"The model {name} ({folds['params'].iloc[0]:,} parameters) was trained {start} at {recipe.image_size} "
        f"pixels, on {span(folds['images_seen'])} image presentations in batches of {data.batch_size}, by "
        f"AdamW{' and Muon' * bool(recipe.muon)} (peak learning rate {recipe.lr:g}, {recipe.schedule} schedule, weight "
        f"decay {recipe.weight_decay:g}), {_augmentation(config)}.{_weighting(config, data)} The {kept} were kept."
    )


def _calibration(config: Procedure) -> str:
    settings = config.calibration
    text = (
        f"Probabilities average {settings.samples or DEFAULT_SAMPLES} draws of a model's weight posterior or dropout, "
        f"after a temperature fitted on the validation images. Conformal prediction sets for {settings.coverage:.0%} "
        f"coverage {_SETS[settings.sets]} were fitted on the calibration images."
    )
    if settings.flatten:
        text += (
            " Probabilities were mixed with the uniform distribution by a weight that grows with the Mahalanobis "
            "distance of an image's hidden features from those of the training images."
        )
    if settings.risk is not None:
        text += (
            f" Images were referred below a confidence chosen, by a fixed sequence of binomial tests on the "
            f"calibration images, to keep the error rate among the others within {100 * settings.risk:g}% with "
            f"{100 * settings.risk_confidence:g}% confidence."
        )
    if settings.positive is None:
        return text
    kind = "sensitivity" if settings.sensitivity else "specificity"
    return (
        f"{text} In each fold, the threshold for {settings.positive} was chosen on the held-out images for a {kind} of "
        f"{getattr(settings, kind):.1%}."
    )


def _statistics(results: Study) -> str:
    groups = results.main.metrics["test/groups"]
    text = (
        "Scores were computed from the out-of-fold predictions of all folds together; AUROC is each class against the "
        f"rest, and ECE has {CALIBRATION_BINS} bins. 95% intervals come from {RESAMPLES:,} bootstrap resamples of the "
        f"{groups:,} independent groups: Wilson's interval at the bootstrap's effective sample size for rates and "
        "AUROC, a bound on the bins' noise for ECE, and percentiles otherwise. "
        "They reflect the choice of test images, and not the variation between "
        "trainings."
    )
    if results.comparisons is None:
        return text
    return (
        f"{text} Models were compared by two-sided t-tests on paired differences, with standard errors from the same "
        "resamples and Holm's correction over the pairs of models for each score."
    )


def methods_text(results: Study, flow: Flow, hardware: str) -> str:
    data, folds, config = results.plan.data, results.folds, next(iter(results.procedures.values()))
    parts = [_images(flow, data.title), _folds(results.plan, flow)]
    parts += [
        _model(name, own, data.options, folds[folds["model"] == name]) for name, own in results.procedures.items()
    ]
    software = f"capsnets {capsnets.__version__} with PyTorch {version('torch')} and Lightning {version('lightning')}"
    parts += [_calibration(config), _statistics(results), f"We used {software}, seed {config.seed}, on {hardware}."]
    return " ".join(parts)
