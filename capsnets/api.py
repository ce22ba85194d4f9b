"""The pipeline as three calls: `fit`, `evaluate` and `cross_validate`."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback
from torch import nn
from torchmetrics import Metric

from capsnets.checks import require_choice
from capsnets.evaluation.external import open_external
from capsnets.evaluation.result import Evaluation, TestSet, score_test_set
from capsnets.evaluation.study import FoldResult, Study
from capsnets.evaluation.study_loop import FoldJob, finish_and_test, run_study
from capsnets.formats.checkpoint import read_checkpoint
from capsnets.keywords import KEYWORDS, option_changes, usual_options
from capsnets.models import Classifier, covariates
from capsnets.models.base import Input
from capsnets.models.registry import as_classifier, registered_name
from capsnets.models.wrapped import channels_taken
from capsnets.training.display import ProgressDisplay
from capsnets.training.fitting import Training
from capsnets.training.metrics import MoreMetrics
from capsnets.training.recipe import Recipe
from capsnets.training.search_space import SearchOptions, SearchSpace
from capsnets.training.seeding import seeded
from capsnets.training.spec import Choices, FitSpec
from capsnets.training.transfer import network_of
from capsnets.training_data import find_training_data
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from datamodules.discover.inputs import is_path
from datamodules.earlier.splits import folds_as_stored
from datamodules.load.module import ImageDataModule
from datamodules.manifest import Manifest
from datamodules.progress import only_bar, showing_messages
from datamodules.settings import as_list

log = logging.getLogger(__name__)

Model = str | nn.Module


def _name_of(model: Model) -> str:
    if not isinstance(model, str | nn.Module):
        raise ValueError(f"A model is a name from list_models(), or a torch.nn.Module that is created, not {model!r}.")
    if isinstance(model, Classifier) and "name" in model.spec:
        return str(model.spec["name"])
    return model if isinstance(model, str) else type(model).__name__


def _open(data: Any, settings: dict[str, Any], **arguments: Any) -> ImageDataModule:
    """Takes the settings that are of the data out of `settings`."""
    if not isinstance(data, ImageDataModule):
        data = ImageDataModule(usual_options(data), data=data, **arguments)
    elif any(arguments.get(name) is not None for name in ("val", "groups")):
        raise ValueError("A datamodule brings its own split and groups. Leave val and groups out.")
    keywords = {name: settings.pop(name, None) for name in (*KEYWORDS, "batch_size")}
    changes = option_changes(data.options, keywords)
    return data.with_options(**changes) if changes else data


def _choices(
    model: Model,
    data: ImageDataModule,
    recipe: Recipe | None = None,
    seed: int | None = None,
    monitor: Any = None,
    init: str | Path | None = None,
    samples: int | None = None,
    calibration: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
    pooling: str | None = None,
    **trainer: Any,
) -> Choices:
    name = _name_of(model)
    spec: dict[str, Any] = {"name": name} if isinstance(model, str) else {}
    if isinstance(model, Classifier) and registered_name(model):
        spec = dict(model.spec)
    recipe = recipe or Recipe.for_model(spec.get("name"))
    recipe = replace(recipe, monitor=monitor or recipe.monitor)
    if isinstance(model, Classifier):
        if pooling:
            raise ValueError("A model that is created already has its pooling. Give pooling to create_model.")
        if {data.options.image_size, model.input.size} - {None} != {model.input.size}:
            raise ValueError(f"The model takes {model.input.size} pixels. Leave the data's image_size out.")
        recipe = replace(recipe, image_size=model.input.size, thumbnail_size=None, volume_size=None)
    elif spec and init is not None and (initial := read_checkpoint(init)["model"]).get("name") == name:
        spec = network_of(initial)
        recipe = replace(recipe, image_size=initial["image_size"], thumbnail_size=None, volume_size=None)
    return Choices(
        model=spec | ({"pooling": pooling} if pooling else {}),
        recipe=recipe.completed(spec.get("name"), data.options, data.holds_small_volumes),
        seed=data.seed if seed is None else seed,
        init=init,
        calibration=CalibrationOptions(**{"samples": samples, **(calibration or {})}),
        trainer=trainer,
        search=None if search is None else SearchOptions(**search),
    )


def _prepare(model: Model, choices: Choices, data: ImageDataModule) -> ImageDataModule:
    channels = None
    if isinstance(model, Classifier):
        channels = model.input.channels
    elif isinstance(model, nn.Module):
        channels = data.options.channels or channels_taken(model)
    return choices.prepare(data.with_options(channels=channels) if channels else data)


def _training(network: nn.Module | None, choices: Choices, manifest: Manifest) -> Training:
    """A module that was not made by `create_model` takes its class's name, under which a checkpoint can find it."""
    if network is None or (isinstance(network, Classifier) and network.spec):
        return Training(choices, manifest, network)
    spec = FitSpec.resolve(choices, manifest)
    description = {"name": _name_of(network), "region": "all"}
    input, num_classes = Input(spec.channels, manifest.options.side), len(spec.target.names)
    if isinstance(network, Classifier):
        input, num_classes = network.input, network.num_classes
    with seeded(choices.seed):
        return Training(choices, manifest, as_classifier(network, input, num_classes, description, spec.model_options))


def _train(model: Model, choices: Choices, data: ImageDataModule, callbacks: Sequence[Callback]) -> Training:
    given = None if isinstance(model, str) else model
    data = _prepare(model, choices, data)

    def run(training: Training, *more: Callback) -> Training:
        shown = [] if "enable_progress_bar" in choices.trainer else [ProgressDisplay(training.tracked)]
        training.run([*shown, *more])
        return training

    if choices.search is None:
        return run(_training(given, choices, data.split()), *callbacks)
    from capsnets.evaluation.search import tune

    searched = SearchSpace(choices.search, choices.recipe.lr).specs
    if given is not None and any(key.startswith(("model.", "data.image_size")) for key in searched):
        raise ValueError("To search a model's own options or its image size, give the model by its name.")
    return tune(
        choices,
        data,
        lambda trial, manifest, _: _training(copy.deepcopy(given), trial, manifest),
        lambda training, pruning: run(training, *copy.deepcopy(callbacks), pruning),
    )[0]


@showing_messages()
def fit(
    model: Model,
    data: Any,
    *,
    val: Any = None,
    groups: Any = None,
    callbacks: Sequence[Callback] = (),
    metrics: Mapping[str, Metric] | None = None,
    **settings: Any,
) -> Predictor:
    """Train a model by its own recipe, and calibrate it. The same seed gives the command line's weights.

    Args:
        model: A name from `list_models()`, or a module, which is trained in place. That is a model from
            `create_model`, or any `torch.nn.Module` from images in [0, 1] to a logit for each class.
        data: A folder, a table, a DataFrame, a pair (images, labels), a Dataset or an `ImageDataModule`. Files are
            split as on the command line, so a fifth is kept for testing. A pair or a Dataset gets no test split.
        val: Validation images for a pair or a Dataset. By default, a fifth is held out.
        groups: The column of patients in a table. For a pair or a Dataset, each image's patient; of `val` if given.
        callbacks: Lightning callbacks.
        metrics: Metrics of torchmetrics by name. Each validation logs them as `val/NAME`, for a logger or a callback.
        **settings: `label` is the column of labels, `findings` names one or more findings, and `target` the kind of
            target. `covariates` are columns that the model sees, and `sample` is the column that joins files.
            `sequences` names the sequences to use, and `masks` is `guide`, `crop`, `measure` or `none`.
            `order` lists the grades from the lowest to the highest.
            `batch_size` is 32 by default, or about 128 frames in all.
            `seed` is by default the datamodule's, or 0. `recipe` is a `Recipe`, and `monitor` the validation
            score that picks the best weights. `init` is a checkpoint to start from. `samples` is the number of weight
            draws in a prediction. `calibration` is a dict of the options that `--help all` lists under `uncertainty`.
            `search` is a dict of those under `search`, such as `{"trials": 10}`, to tune on validation images.
            `pooling` says how a sample's frames are combined.
            The rest, such as `max_epochs`, `max_steps` and `accelerator`, goes to Lightning's Trainer.

    Returns:
        The calibrated model. `evaluate(predictor, data)` scores it on the test images.
    """
    classes = model.classes if isinstance(model, Classifier) else ()
    data = _open(data, settings, val=val, groups=groups, classes=classes)
    choices = _choices(model, data, **settings)
    log.info((data := _prepare(model, choices, data)).describe())
    callbacks = [MoreMetrics(metrics), *callbacks] if metrics else callbacks
    return finish_and_test(_train(model, choices, data, callbacks)).predictor


@showing_messages()
def evaluate(
    predictor: Predictor,
    data: Any,
    *,
    groups: Any = None,
    by: str | Sequence[str] = (),
    order: Sequence[object] | None = None,
    class_map: Mapping[str, str] | None = None,
    external: bool | None = None,
    same_patients: bool | None = None,
) -> Evaluation:
    """Score a model on labelled images, with 95% intervals. Patients and copies that it has met are left out.

    Args:
        predictor: From `fit`, `Predictor.load` or a study.
        data: Anything that `fit` takes.
        groups: As in `fit`. The intervals count patients.
        by: Columns of the table. Each value gets scores of its own.
        order: The classes from the lowest grade to the highest, for the quadratic kappa.
        class_map: The model's name for each class that `data` names otherwise.
        external: Score all images, and not only a test split. That is the default, except for an `ImageDataModule`
            and for the folder that the model was trained on.
        same_patients: Whether ids shared with the training data name the same people. By default, the evidence says.

    Returns:
        `metrics`, with the keys of metrics.json, and the tables `predictions`, `subgroups`, `group_predictions` and
        `frames`.
    """
    training = None
    if is_path(data) and not external and groups is None:
        root = predictor.provenance.place.get("root")
        if root is not None and Path(root) == Path(data).expanduser().absolute():
            training = find_training_data(predictor, {})
    if external is None:
        external = training is None and not isinstance(data, ImageDataModule)
    if class_map and not external:
        raise ValueError("class_map is for images from elsewhere. Pass external=True, or leave it out.")
    data = _open(data, {}, groups=groups, classes=predictor.classes)
    options = data.options if same_patients is None else replace(data.options, same_patients=same_patients)
    if external:
        test = open_external(predictor, options, data.arrays, class_map)
    else:
        manifest = training or data.with_options(**vars(predictor.options_alike(options))).split()
        test = TestSet.of(manifest, predictor.classes).unseen_by(predictor)
    return score_test_set(predictor, test, as_list(by), order)


@showing_messages()
def cross_validate(
    models: Model | Sequence[Model] | Mapping[str, Model],
    data: Any,
    *,
    folds: int = 5,
    repeats: int = 1,
    leave_out: str | None = None,
    final: str = "ensemble",
    by: str | Sequence[str] = (),
    order: Sequence[object] | None = None,
    groups: Any = None,
    callbacks: Sequence[Callback] = (),
    metrics: Mapping[str, Metric] | None = None,
    **settings: Any,
) -> Study:
    """Cross-validate and compare models on the same folds, as `task=study` does.

    Args:
        models: Names or untrained modules, the main one first. A dict gives them titles.
        data: Anything that `fit` takes. A split that comes with it is not used.
        folds: The number of folds. They are stratified, and keep each patient and each image's copies together.
        repeats: How often to repeat it, with other folds.
        leave_out: A column, such as a site. Each of its values is then a fold.
        final: What the study's `predictor` is: the `ensemble` of the first model's folds, or a `refit` of it.
        by: As in `evaluate`.
        order: The classes from the lowest grade to the highest. They are then trained and scored as grades.
        groups: As in `fit`.
        callbacks: As in `fit`. Each fit gets copies.
        metrics: As in `fit`.
        **settings: As in `fit`, such as `seed`, `max_epochs` and `max_steps`. A `search` runs within each fold.

    Returns:
        The study, with its `metrics`, `predictions`, `comparisons` and `predictor`. `experiments.report` writes it up.
    """
    require_choice("final", final, ("ensemble", "refit"))
    if not isinstance(models, Mapping):
        listed = as_list(models)
        models = {_name_of(model): model for model in listed}
        if not 0 < len(models) == len(listed):
            raise ValueError("Name at least one model, and each once. To compare variants, give a dict of titles.")
    settings["order"] = order and list(map(str, order))
    data = _open(data, settings, groups=groups)
    choices = {name: _choices(model, data, **settings) for name, model in models.items()}
    if data.options.has_covariates and covariates.NAME not in models:
        models = {**models, covariates.NAME: covariates.NAME}
        shared = {name: settings[name] for name in ("seed", "calibration", "accelerator") if name in settings}
        choices[covariates.NAME] = _choices(covariates.NAME, data, **shared)
    prepared = {name: _prepare(model, choices[name], data) for name, model in models.items()}
    callbacks = [MoreMetrics(metrics), *callbacks] if metrics else callbacks

    def run_jobs(jobs: Sequence[FoldJob]) -> list[FoldResult]:
        results = []
        with only_bar("Study", len(jobs), "fit", disable=settings.get("enable_progress_bar") is False) as bar:
            for job in jobs:
                model, copied = copy.deepcopy((models[job.model], callbacks))
                training = _train(model, job.choices, prepared[job.model].with_split(job.split), copied)
                results.append(finish_and_test(training))
                bar.update()
        return results

    plan = folds_as_stored(next(iter(prepared.values())).read(), folds, repeats, leave_out)
    return run_study(plan, choices, run_jobs, final, as_list(by), order)
