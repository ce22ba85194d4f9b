"""task=planted: plant lesions in real scans, teach a model to see them, and test whether its heat maps find them."""

import logging

from capsnets.explain.lesions import KINDS, Lesions
from capsnets.explain.localisation import measure_localisation
from capsnets.formats.checkpoint import save
from capsnets.models import Classifier
from capsnets.training.planting import teach_lesions
from datamodules import ImageDataModule
from experiments.config.schema import Config
from experiments.console import print_table
from experiments.reports import planted as report
from experiments.reports.page import Page
from experiments.runs.run import Run
from experiments.runs.trained import TrainedModel, load_trained
from experiments.runs.training import choices_of

log = logging.getLogger(__name__)

_SCANS = 100
_SCANS_ON_A_BACKBONE = 10


def _taught_before(config: Config) -> TrainedModel:
    trained = load_trained(config)
    if tuple(trained.predictor.classes) != KINDS or len(trained.predictor.models) > 1:
        raise ValueError(
            "task=planted needs a model that knows the planted lesions. "
            "Leave ckpt= out to train one, or give the checkpoints/planted.ckpt of such a run."
        )
    if "data" not in config.given:
        raise ValueError("Name the scans to plant lesions in, with data=.")
    return trained


def _scans_for(model: Classifier, config: Config) -> ImageDataModule:
    channels, size = model.input
    return ImageDataModule(config.data, config.seed).with_options(channels=channels, image_size=size)


def perform(run: Run) -> None:
    config = run.config
    settings = config.planted
    trained = None if config.ckpt is None else _taught_before(config)
    data = _scans_for(trained.predictor.models[0], config) if trained else ImageDataModule(config.data, config.seed)
    model = trained.predictor.models[0] if trained else choices_of(config).create_model(data.channels, KINDS)
    scans = data.subset(settings.split).sample(settings.images or (_SCANS_ON_A_BACKBONE if model.has_grid else _SCANS))
    if not scans.size:
        raise ValueError("This set has no test images. Use planted.split=val.")
    lesions = Lesions(settings.radius, settings.contrast)
    planted = lesions.plant_each_kind(scans.pictures(slice(None)), config.seed)
    if trained:
        trained.start(run, data.split())
    else:
        run.start(tags=[config.model.name])
        teach_lesions(model, data, lesions, config.recipe, settings.steps, config.trainer.accelerator)
        save(model, run.folder / "checkpoints" / "planted.ckpt")

    found = measure_localisation(model, planted, settings.methods, config.explain.rule, config.seed)
    run.add_metrics({f"planted/accuracy/{kind}": share for kind, share in found.accuracy.items()})
    run.add_metrics({f"planted/{method}/{k}": v for method, scores in found.metrics.items() for k, v in scores.items()})
    facts = f"{scans.size:,} {settings.split} scans of {data.options.name}, each with every kind of lesion."
    page = Page(f"Planted lesions: {model.spec['name']}", facts, report.warnings(found))
    page.opening = [
        "Artificial lesions were put into real scans, and a model learned to see them. Their places are known, so this "
        "page can show whether its heat maps point at them. Real lesions may be harder."
    ]
    report.add_localisation(page, found, private=not data.read().public)
    page.publish(run.folder, run.tracker)
    print_table(report.HEADER, report.rows(found))
    for warning in page.warnings:
        log.warning(warning)
    log.info(f"Report: {run.folder / 'report.html'}")
