"""The pipeline as three calls: `fit`, `evaluate` and `cross_validate`."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from lightning import Callback

from capsnets.checks import require_choice
from capsnets.evaluation.external import open_external
from capsnets.evaluation.result import Evaluation, TestSet, require_scorable, score_test_set
from capsnets.evaluation.study import FoldResult, Study, first_models_folds
from capsnets.formats.checkpoint import read_checkpoint
from capsnets.models import Classifier, covariates
from capsnets.provenance import find_training_data
from capsnets.recipe import Recipe
from capsnets.targets import target_of_data
from capsnets.training.display import ProgressDisplay
from capsnets.training.fitting import Procedure, Training
from capsnets.training.search_space import SearchOptions, SearchSpace
from capsnets.training.transfer import network_of
from capsnets.uncertainty.calibration import require_operating_point
from capsnets.uncertainty.ensemble import combine
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from datamodules.discover.inputs import is_files, is_path
from datamodules.load.module import ImageDataModule
from datamodules.options import DataOptions
from datamodules.progress import showing_messages
from datamodules.settings import as_list
from datamodules.split.folds import plan_folds

log = logging.getLogger(__name__)

Model = str | Classifier
_OF_ARRAYS = DataOptions(val_fraction=0.2, test_fraction=0)  # who has arrays keeps their own test images


def _open(data: Any, batch_size: int | None, **arguments: Any) -> ImageDataModule:
    if not isinstance(data, ImageDataModule):
        data = ImageDataModule(None if is_files(data) else _OF_ARRAYS, data=data, **arguments)
    elif any(arguments.get(name) is not None for name in ("val", "groups")):
        raise ValueError("A datamodule brings its own split and groups. Leave val and groups out.")
    return data if batch_size is None else data.with_options(batch_size=batch_size)


def _procedure(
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
) -> Procedure:
    spec: dict[str, Any] = {"name": model} if isinstance(model, str) else dict(model.spec)
    recipe = recipe or Recipe.for_model(spec.get("name"))
    recipe = replace(recipe, monitor=monitor or recipe.monitor)
    if not isinstance(model, str):
        if pooling:
            raise ValueError("A model that is created already has its pooling. Give pooling to create_model.")
        if {data.options.image_size, model.input.size} - {None} != {model.input.size}:
            raise ValueError(f"The model takes {model.input.size} pixels. Leave the data's image_size out.")
        recipe = replace(recipe, image_size=model.input.size, thumbnail_size=None, volume_size=None)
    elif init is not None and (initial := read_checkpoint(init)["model"]).get("name") == model:
        spec = network_of(initial)
        recipe = replace(recipe, image_size=initial["image_size"], thumbnail_size=None, volume_size=None)
    return Procedure(
        model=spec | ({"pooling": pooling} if pooling else {}),
        recipe=recipe.completed(spec.get("name"), data.options, data.holds_small_volumes),
        seed=data.seed if seed is None else seed,
        init=init,
        calibration=CalibrationOptions(**{"samples": samples, **(calibration or {})}),
        trainer=trainer,
        search=None if search is None else SearchOptions(**search),
    )


def _run(model: Model, procedure: Procedure, data: ImageDataModule, callbacks: Sequence[Callback]) -> Training:
    given = None if isinstance(model, str) else model
    training = Training(procedure, data.with_options(channels=given.input.channels) if given else data, given)
    shown = [] if "enable_progress_bar" in procedure.trainer else [ProgressDisplay(training.tracked)]
    training.run([*shown, *callbacks])
    return training


def _train(model: Model, procedure: Procedure, data: ImageDataModule, callbacks: Sequence[Callback]) -> Training:
    if procedure.search is None:
        return _run(model, procedure, data, callbacks)
    from capsnets.training.search import Search, Values, as_overrides

    space = SearchSpace(procedure.search, procedure.recipe.lr)
    if not isinstance(model, str) and any(key.startswith(("model.", "data.image_size")) for key in space.specs):
        raise ValueError("To search a model's own options or its image size, give the model by its name.")
    trainings = {}

    def train(values: Values, pruning: Callback) -> None:
        batches = {
            name: values[f"data.{name}"] for name in ("batch_size", "class_weighting") if f"data.{name}" in values
        }
        own_model, own = copy.deepcopy((model, callbacks))
        trial = _run(own_model, procedure.with_values(values), data.with_options(**batches), [*own, pruning])
        trainings[as_overrides(values)] = trial

    best, trials = Search(space, procedure.seed).run(train, str(procedure.recipe.monitor))
    training = trainings[as_overrides(best)]
    training.origin["tuned"] = best
    training.metrics["search/trials"] = len(trials)
    return training


@showing_messages()
def fit(
    model: Model,
    data: Any,
    *,
    val: Any = None,
    groups: Any = None,
    batch_size: int | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Predictor:
    """Train a model by its own recipe, and calibrate it. The same seed gives the command line's weights.

    Args:
        model: A name from `list_models()`, or a model from `create_model`, which is trained in place.
        data: A folder, a table, a DataFrame, a pair (images, labels), a Dataset or an `ImageDataModule`. Files are
            split as on the command line, so a fifth is kept for testing. A pair or a Dataset gets no test split.
        val: Validation images for a pair or a Dataset. By default, a fifth is held out.
        groups: The column of patients in a table. For a pair or a Dataset, each image's patient; of `val` if given.
        batch_size: Images in a batch; 32 by default.
        callbacks: Lightning callbacks.
        **settings: `seed` is by default the datamodule's, or 0. `recipe` is a `Recipe`, and `monitor` the validation
            score that picks the best weights. `init` is a checkpoint to start from. `samples` is the number of weight
            draws in a prediction. `calibration` is a dict of the options that `--help` lists under `uncertainty`.
            `search` is a dict of those under `search`, such as `{"trials": 10}`, to tune on validation images.
            `pooling` says how a sample's frames are combined.
            The rest, such as `max_epochs`, `max_steps` and `accelerator`, goes to Lightning's Trainer.

    Returns:
        The calibrated model. `evaluate(predictor, data)` scores it on the test images.
    """
    data = _open(data, batch_size, val=val, groups=groups, classes=() if isinstance(model, str) else model.classes)
    procedure = _procedure(model, data, **settings)
    log.info((data := procedure.prepare(data)).describe())
    training = _train(model, procedure.for_data(data), data, callbacks)
    predictor = training.finish()
    if training.data.splits["test"].size:
        result = score_test_set(predictor, TestSet.of(training.data))
        predictor.keep_test(result.metrics, result.predictions)
    return predictor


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
    if is_path(data) and not external and groups is None:
        root = predictor.provenance.place.get("root")
        is_own = root is not None and Path(root) == Path(data).expanduser().absolute()
        data = (find_training_data(predictor, {}) if is_own else None) or data
    if external is None:
        external = not isinstance(data, ImageDataModule)
    data = predictor.read_alike(_open(data, None, groups=groups, classes=predictor.classes))
    data = data if same_patients is None else data.with_options(same_patients=same_patients)
    if class_map and not external:
        raise ValueError("class_map is for images from elsewhere. Pass external=True, or leave it out.")
    test = (
        open_external(predictor, data, class_map)
        if external
        else TestSet.of(data, predictor.classes).unseen_by(predictor)
    )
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
    batch_size: int | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Study:
    """Cross-validate and compare models on the same folds, as `task=study` does.

    Args:
        models: Names or untrained models, the main one first. A dict gives them titles.
        data: Anything that `fit` takes. A split that comes with it is not used.
        folds: The number of folds. They are stratified, and keep each patient and each image's copies together.
        repeats: How often to repeat it, with other folds.
        leave_out: A column, such as a site. Each of its values is then a fold.
        final: What the study's `predictor` is: the `ensemble` of the first model's folds, or a `refit` of it.
        by: As in `evaluate`.
        order: As in `evaluate`.
        groups: As in `fit`.
        batch_size: As in `fit`.
        callbacks: As in `fit`. Each fit gets copies.
        **settings: As in `fit`, such as `seed`, `max_epochs` and `max_steps`. A `search` runs within each fold.

    Returns:
        The study, with its `metrics`, `predictions`, `comparisons` and `predictor`. `experiments.report` writes it up.
    """
    require_choice("final", final, ("ensemble", "refit"))
    if not isinstance(models, Mapping):
        listed = as_list(models)
        models = {model if isinstance(model, str) else model.spec.get("name", "model"): model for model in listed}
        if not 0 < len(models) == len(listed):
            raise ValueError("Name at least one model, and each once. To compare variants, give a dict of titles.")
    data = _open(data, batch_size, groups=groups)
    procedures = {name: _procedure(model, data, **settings) for name, model in models.items()}
    if data.options.covariates and covariates.NAME not in models:
        models = {**models, covariates.NAME: covariates.NAME}
        shared = {name: settings[name] for name in ("seed", "calibration", "accelerator") if name in settings}
        procedures[covariates.NAME] = _procedure(covariates.NAME, data, **shared)
    prepared = {name: procedure.prepare(data) for name, procedure in procedures.items()}
    first = next(iter(models))
    plan = plan_folds(prepared[first], folds, repeats, leave_out)
    procedures = {name: procedure.for_data(prepared[name]) for name, procedure in procedures.items()}
    require_scorable(target_of_data(plan.data), plan.data.listing, as_list(by), order)
    require_operating_point(procedures[first].calibration, target_of_data(plan.data))

    def train(name: str, split: Any) -> FoldResult:
        model, own_callbacks = copy.deepcopy((models[name], callbacks))
        procedure = procedures[name].without_operating_point()
        training = _train(model, procedure, prepared[name].with_split(split), own_callbacks)
        predictor = training.finish()
        if not training.data.splits["test"].size:
            return FoldResult(predictor, pd.DataFrame(), training.metrics)
        tested = score_test_set(predictor, TestSet.of(training.data))
        return FoldResult(predictor, tested.predictions, training.metrics | tested.metrics, tested.frames)

    results = {}
    for place, fold in enumerate(plan.folds):
        for name in models:
            log.info(f"Fold {place + 1} of {len(plan.folds)}: {name}")
            results[name, place] = train(name, fold.split)
    last = train(first, plan.final) if final == "refit" else FoldResult(combine(first_models_folds(results, plan)))
    return Study(plan, procedures, results, last, as_list(by), order)
