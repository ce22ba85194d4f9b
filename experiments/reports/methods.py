"""A methods paragraph, from the networks that a study really trained and the splits that they really had."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version

import capsnets
from capsnets.evaluation.methods import describe_statistics
from capsnets.evaluation.study import Study
from capsnets.layers.stochastic import Dropout, Matrices
from capsnets.models.base import Classifier
from capsnets.recipe import Recipe
from capsnets.uncertainty.cautions import cautions
from experiments.reports.flow import Flow, span
from experiments.reports.networks import describe_network, listed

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
_LOSSES = {"nll": "cross-entropy", "spread": "spread loss", "margin": "margin loss"}


def _range(values: Iterable[float]) -> str:
    """A search may have chosen differently in each fold."""
    return span(list(values), "g")


def _images(study: Study, flow: Flow) -> str:
    data = study.plan.data
    classes = listed([f"{count:,} of class {label}" for label, count in flow.classes.items()])
    reasons = listed([f"{count:,} ({reason})" for reason, count in flow.excluded.items()])
    found = f"Of {flow.found:,} images found in {data.title}, we excluded {reasons}, which left"
    text = f"{found if reasons else f'{data.title} has'} {flow.included:,} images: {classes}."
    if flow.groups:
        text += f" {data.anonymous_grouping} Each group stayed on one side of every split."
    if flow.ungrouped:
        which = f"{flow.ungrouped:,} images" if flow.groups else "the images"
        text += f" No patient identifier was found for {which}, so a patient's images may lie on both sides of a split."
    if flow.copies:
        text += f" Copies of one picture ({flow.copies:,} images have one) stayed on one side of every split."
    return text


def _folds(study: Study, flow: Flow) -> str:
    plan = study.plan
    if plan.leave_out is not None:
        design = f"Each of the {flow.folds} values of {plan.leave_out} was left out in turn"
    else:
        repeated = f", repeated {plan.repeats} times" if plan.repeats > 1 else ""
        design = f"We used stratified {flow.folds // plan.repeats}-fold cross-validation{repeated}"
    text = (
        f"{design}, with the same folds for all models. Each fold had {flow.parts['Training']} images for training, "
        f"{flow.parts['Validation']} for validation and {flow.parts['Calibration']} for calibration."
    )
    if flow.leaks:
        text += (
            f" {flow.leaks:,} images were left out of the scores, because the initial checkpoint had been fitted on "
            "them, on a copy or on their patient."
        )
    return text


def _loss(recipes: Sequence[Recipe], model: Classifier, is_weighted: bool, by_frequency: bool) -> str:
    terms = dict(_LOSSES)
    if model.decoder is not None:
        terms["reconstruction"] = "squared reconstruction error"
    if any(isinstance(layer, Matrices) and layer.varies for layer in model.modules()):
        terms["kl"] = "the weight posterior's KL divergence per training image"
    weights = {title: [getattr(recipe, name) for recipe in recipes] for name, title in terms.items()}
    text = f"The loss was {listed([f'{title} (weight {_range(own)})' for title, own in weights.items() if any(own)])}."
    if not is_weighted:
        return text
    rare = f"Rare classes were weighted up to 1/{_range(recipe.imbalance for recipe in recipes)} of the commonest."
    return f"{text} {'Classes were weighted by inverse frequency.' if by_frequency else rare}"


def _model(study: Study, name: str) -> str:
    procedure, options = study.procedures[name], study.plan.data.options
    fits = [result for (model, _), result in study.results.items() if model == name]
    recipes = [Recipe(**fit.predictor.origin["recipe"]).completed(None, options) for fit in fits]
    if not procedure.search:  # checkpoints of format 2 hold only a part of their recipe
        recipes = [procedure.recipe]
    recipe, model = recipes[0], fits[0].predictor.models[0]
    amounts = {kind: [getattr(own.augment, kind) for own in recipes] for kind in _AUGMENTATIONS}
    changes = [_AUGMENTATIONS[kind].format(_range(own)) for kind, own in amounts.items() if any(own)]
    best = _MONITORS.get(str(recipe.monitor), f"the highest {str(recipe.monitor).replace('_', ' ')}")
    resized = "padded with black to a square and resized" if fits[0].predictor.reader.resize == "pad" else "stretched"
    weighted = [fit.metrics.get("class_weight_ratio", 1) > 1 for fit in fits]
    network = describe_network(model, max(fit.metrics.get("finetuned_share", 0) for fit in fits))
    sentences = [
        f"The model {name} ({span([fit.metrics['params'] for fit in fits])} parameters) is {network}.",
        f"Images were {resized} to {span([fit.predictor.input.size for fit in fits])} pixels a side by bilinear "
        f"interpolation, in {'colour' if model.input.channels == 3 else 'grey'}.",
        f"It was trained{' from an earlier checkpoint' * bool(procedure.init)} on "
        f"{span([fit.metrics['images_seen'] for fit in fits])} image presentations in batches of "
        f"{span([fit.metrics.get('batch_size', options.batch_size) for fit in fits])}, by AdamW"
        f"{' and Muon' * any(own.muon for own in recipes)} (peak learning rate {_range(own.lr for own in recipes)}, "
        f"{listed(sorted({own.schedule for own in recipes}))} schedule, weight decay "
        f"{_range(own.weight_decay for own in recipes)}), "
        + (f"with random {listed(changes)}." if changes else "without augmentation."),
        _loss(recipes, model, any(weighted), options.class_weighting),
        f"The {'last weights' if recipe.monitor == 'last' else f'weights with {best} on validation images'} were kept.",
    ]
    if procedure.search:
        sentences.append(
            f"In each fold, {listed(list(fits[0].predictor.origin['tuned']))} were tuned on that fold's validation "
            f"images alone, in {span([fit.metrics['search/trials'] for fit in fits])} trials of Optuna's TPE sampler."
        )
    draws = fits[0].predictor.samples
    kinds = {Matrices: "its weight posterior", Dropout: "its dropout masks"}
    if drawn := [
        text for kind, text in kinds.items() if any(isinstance(m, kind) and m.varies for m in model.modules())
    ]:
        sentences.append(f"Its probabilities average {draws} draw{'s' * (draws > 1)} of {listed(drawn)}.")
    return " ".join(sentences)


def _calibration(study: Study) -> str:
    options = study.predictor.calibration.options
    text = (
        "A temperature was fitted on the validation images. Conformal prediction sets for "
        f"{options.coverage:.0%} coverage {_SETS[options.sets]} were fitted on the calibration images."
    )
    if options.flatten:
        text += (
            " Probabilities were mixed with the uniform distribution by a weight that grows with the distance of an "
            "image's hidden features from those of the training images."
        )
    if options.risk is not None:
        text += (
            f" Images were referred below a confidence chosen, by a fixed sequence of tests on the calibration "
            f"patients, to keep the error rate among the others within {100 * options.risk:g}% with "
            f"{100 * options.risk_confidence:g}% confidence."
        )
    return " ".join([text, study.decision_rule, *study.fold_cautions])


def _final(study: Study, flow: Flow) -> str:
    predictor, counts = study.predictor, study.final_counts
    name = next(iter(study.procedures))
    text = f"The final model averages the {len(predictor.models)} networks of {name} from the folds."
    if len(predictor.models) == 1:
        text = (
            f"The final model is {name}, trained anew on {counts['train']:,} of the {flow.included:,} images, with "
            f"{counts['val'] + counts['calibration']:,} for validation and calibration."
        )
    text += " Its prediction sets were calibrated on the out-of-fold predictions, so their guarantee is approximate."
    if point := predictor.thresholds.operating_point:
        text += f" Its threshold, {point[1]:.3g}, was chosen on all out-of-fold predictions."
    return " ".join([text, *cautions(predictor.calibration, predictor.classes, advice=False)])


def methods_text(study: Study, flow: Flow, hardware: str) -> str:
    units = "images" if flow.units == flow.included else "patients" if not flow.ungrouped else "groups of tied images"
    compared, subgroups = study.comparisons is not None, study.subgroups is not None
    software = f"capsnets {capsnets.__version__} with PyTorch {version('torch')} and Lightning {version('lightning')}"
    parts = [_images(study, flow), _folds(study, flow), *(_model(study, name) for name in study.procedures)]
    parts += [_calibration(study), "Scores were computed from the out-of-fold predictions of all folds together."]
    parts += [describe_statistics(int(study.metrics["test/groups"]), units, compared, subgroups), _final(study, flow)]
    return " ".join([*parts, f"We used {software}, seed {next(iter(study.procedures.values())).seed}, on {hardware}."])
