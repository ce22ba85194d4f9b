"""task=search: tune on validation images, and test the winner once."""

import logging
from functools import cache

from lightning import Callback

from capsnets.formats.tables import write_table
from capsnets.training.search import Search, Values, as_overrides
from capsnets.training.search_space import SearchSpace
from datamodules import ImageDataModule
from experiments.config.identity import fingerprint
from experiments.config.schema import Config
from experiments.config.tree import to_config, to_tree, with_values
from experiments.console import print_table
from experiments.reports.headings import page_about
from experiments.reports.search import trial_table
from experiments.runs.files import write_yaml
from experiments.runs.processes import LocalProcesses
from experiments.runs.run import Run
from experiments.runs.training import RunTraining, data_of_run, procedure_of
from experiments.tasks.train import conclude, plan_test, require_no_checkpoint, require_same_data

__all__ = ["perform", "require_same_data"]
log = logging.getLogger(__name__)


def _with(config: Config, values: Values) -> Config:
    return to_config(with_values(to_tree(config), values), config.given)


def checked_space(config: Config, data: ImageDataModule) -> SearchSpace:
    """Each setting is tried at its extremes before any training."""
    if config.trainer.processes > 1:
        raise ValueError("A search trains each trial in one process. Leave trainer.devices and trainer.num_nodes out.")
    space = SearchSpace(config.search, config.recipe.lr)
    for values in space.ends():
        procedure_of(_with(config, values)).create_model(data.channels, data.classes, blank=True)
    return space


def perform(run: Run) -> None:
    config = run.config
    require_no_checkpoint(config)
    data = data_of_run(config, run.folder) if run.resume else ImageDataModule(config.data)
    space = checked_space(config, data)
    untuned = RunTraining(config, run.folder / "trials", data=data)
    plan_test(untuned)
    log.info(untuned.data.describe())
    run.start(tags=[config.model.name, config.data.name], data=untuned.data.fingerprint, classes=data.classes)
    untuned.write_data(run.folder)

    @cache
    def at_size(size: int) -> ImageDataModule:
        """The images are read and split once for each size, and not once for each trial."""
        _ = (sized := untuned.data.with_options(image_size=size)).splits
        return sized

    def training_for(values: Values) -> RunTraining:
        """A trial's folder is named after its settings, so one that was stopped goes on from its checkpoint."""
        options = (own := _with(config, values)).data
        sized = at_size(options.side).with_options(
            batch_size=options.batch_size, class_weighting=options.class_weighting
        )
        training = RunTraining(own, run.folder / "trials" / fingerprint(values), run.record["id"], sized)
        training.checkpoints.read_last()
        training.provenance = untuned.provenance
        return training

    def train(values: Values, pruning: Callback) -> None:
        training_for(values).fit(LocalProcesses(), callbacks=[pruning], resume=run.to_resume)

    best, trials = Search(space, config.seed, run.folder / "optuna.log").run(train, str(config.trainer.monitor))
    write_table(run.folder / "trials.csv", trials)
    write_yaml(run.folder / "best.yaml", with_values({}, best))
    table = trial_table(trials)
    print_table(table.header, table.rows)
    log.info(f"Best on validation images: {as_overrides(best)}")
    training = training_for(best)
    training.origin["tuned"] = best
    training.write_history(run.folder)
    run.add_metrics({"search/trials": len(trials), "search/pruned": int((trials["outcome"] == "pruned").sum())})
    facts = f"The best of {len(trials)} trials on validation images is {as_overrides(best)}, and it alone was tested."
    page = page_about(f"Search: {config.model.name}", facts, training.data)
    page.add("Trials", table)
    conclude(run, page, training, plan_test(training))
