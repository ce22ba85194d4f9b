"""task=calibrate: a new checkpoint with the same weights, calibrated on a new site's images or on its own."""

import logging
from dataclasses import replace
from typing import Any

from capsnets.evaluation.external import recalibrate
from capsnets.formats.tables import write_table
from capsnets.training.calibrating import calibrate_on
from capsnets.uncertainty.options import FIXED_BY_FITTING
from datamodules.tables import splits_table
from experiments.runs.run import Run
from experiments.runs.trained import TrainedModel, load_trained

log = logging.getLogger(__name__)

_ANEW = {"fitted_as": None, "awaits_folds": False}  # What is fitted now is fitted in the way of this release.


def _options(trained: TrainedModel) -> dict[str, Any]:
    """Those that were given, and else the checkpoint's. One of format 1 gains today's way with unfamiliar images."""
    config, predictor = trained.config, trained.predictor
    asked = vars(config.uncertainty)
    if not predictor.is_calibrated:
        return asked | {"samples": predictor.samples}
    renewed = [key for key in FIXED_BY_FITTING if f"uncertainty.{key}" in config.given]
    if not len(predictor.calibration.known.labels):
        renewed += ["flatten"] if config.input else FIXED_BY_FITTING
    return vars(predictor.calibration.options) | {key: asked[key] for key in renewed} | {"samples": predictor.samples}


def perform(run: Run) -> None:
    config = run.config
    trained = load_trained(config)
    predictor, options = trained.predictor, _options(trained)
    before = predictor.calibration
    manifest = None
    if config.input is not None:
        site = trained.open_external()
        trained.ensure_calibrated()  # the density stays that of the training images
        manifest = recalibrate(predictor, site, **options | _ANEW)
        log.info(
            f"Calibrated on {site.labelled.size:,} {manifest.unit} of {manifest.title}. Test on others from there."
        )
    elif (before.out_of_fold or trained.is_mixed) and (options, predictor.seed) == (vars(before.options), before.seed):
        log.info("The out-of-fold scores are kept, and the new options are applied to them.")
        predictor.calibration = replace(before, operating=before.out_of_fold or before.operating)
        predictor.warn_of_thin_calibration()
    else:
        calibrate_on(predictor, trained.require_training_data(), **options | _ANEW)
    trained.require_supported_risk()
    trained.start(run)
    if manifest is not None:
        write_table(run.folder / "splits.csv", splits_table(manifest))
    run.add_metrics(predictor.facts())
    path = predictor.save_in_run(run.folder)
    run.tracker.checkpoint(path)
    log.info(f"Temperature: {run.metrics['temperature']:.2f}, from {before.temperature:.2f}.")
    log.info(predictor.decision_rule)
    log.info(predictor.referral_rule)
    log.info(f"Checkpoint: {path}")
