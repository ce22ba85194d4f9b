"""task=search: tune on validation images, and test the winner once."""

import logging

from lightning import Callback

from capsnets.evaluation.search import as_overrides, tune
from capsnets.formats.tables import write_table
from capsnets.training.search_space import SearchSpace
from capsnets.training.spec import Choices, Values
from datamodules import ImageDataModule
from datamodules.manifest import Manifest
from datamodules.pipeline import build_split_manifest
from experiments.config.identity import fingerprint
from experiments.config.schema import Config
from experiments.config.tree import to_config, to_tree, with_values
from experiments.console import print_table
from experiments.reports.headings import page_about
from experiments.reports.search import trial_table
from experiments.runs.files import write_yaml
from experiments.runs.processes import LocalProcesses
from experiments.runs.run import Run
from experiments.runs.training import RunTraining, choices_of, data_of_run
from experiments.tasks.train import conclude, plan_test, require_no_checkpoint, require_same_data

__all__ = ["perform", "require_same_data"]
log = logging.getLogger(__name__)


def check_space(config: Config, manifest: Manifest) -> None:
    """Each setting is tried at its extremes before any training."""
    if config.trainer.processes > 1:
        raise ValueError("A search trains each trial in one process. Leave trainer.devices and trainer.num_nodes out.")
    space = SearchSpace(config.search, config.recipe.lr)
    for values in space.ends():
        extreme = to_config(with_values(to_tree(config), values), config.given)
        choices_of(extreme).create_model(manifest.channels, manifest.classes, blank=True)


def perform(run: Run) -> None:
    config = run.config
    require_no_checkpoint(config)
    manifest = data_of_run(config, run.folder) if run.resume else build_split_manifest(config.data)
    check_space(config, manifest)
    untuned = RunTraining(config, run.folder / "trials", manifest=manifest)
    plan_test(untuned)
    log.info((manifest := untuned.manifest).describe())
    run.start(tags=[config.model.name, config.data.name], data=manifest.fingerprint, classes=manifest.classes)
    untuned.write_data(run.folder)

    def open_trial(choices: Choices, sized: Manifest, values: Values) -> RunTraining:
        """A trial's folder is named after its settings, so one that was stopped goes on from its checkpoint."""
        training = RunTraining(config, run.folder / "trials" / fingerprint(values), run.record["id"], sized, choices)
        training.checkpoints.read_last()
        training.provenance = untuned.provenance
        return training

    def run_trial(training: RunTraining, pruning: Callback) -> None:
        training.fit(LocalProcesses(), callbacks=[pruning], resume=run.to_resume)

    data = ImageDataModule.of(manifest)
    training, trials = tune(choices_of(config), data, open_trial, run_trial, run.folder / "optuna.log")
    best = training.origin["tuned"]
    write_table(run.folder / "trials.csv", trials)
    write_yaml(run.folder / "best.yaml", with_values({}, best))
    table = trial_table(trials)
    print_table(table.header, table.rows)
    log.info(f"Best on validation images: {as_overrides(best)}")

    training.write_history(run.folder)
    facts = f"The best of {len(trials)} trials on validation images is {as_overrides(best)}, and it alone was tested."
    page = page_about(f"Search: {config.model.name}", facts, training.manifest)
    page.add("Trials", table)
    conclude(run, page, training, plan_test(training))
