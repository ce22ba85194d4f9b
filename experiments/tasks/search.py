"""task=search: tune with Optuna on validation images, and test the winner once."""

import json
import logging
import shlex
from functools import cache
from typing import Any

import optuna
import pandas as pd
from capsnets.training.tracked.progress import BestWeights
from lightning import Callback, Trainer
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from capsnets.formats.tables import write_table
from datamodules import ImageDataModule
from experiments.config.identity import fingerprint
from experiments.config.schema import Config
from experiments.config.search_space import SearchSpace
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

_RANDOM_TRIALS = 5  # before the sampler and the pruner trust what they have seen
_ENDED = TrialState.COMPLETE, TrialState.PRUNED


class _Pruning(Callback):
    def __init__(self, trial: optuna.Trial, tracked: BestWeights) -> None:
        self.trial = trial
        self.tracked = tracked
        self.is_pruned = False

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking or trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches:
            return
        history = self.tracked.progress.history
        self.trial.report(self.tracked.score(history[-1]), len(history))
        self.is_pruned = trainer.should_stop = self.trial.should_prune()


class _Search:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.space = SearchSpace(run.config)
        self.data = data_of_run(run.config, run.folder) if run.resume else ImageDataModule(run.config.data)
        self._sized = cache(self._at_size)

    def _at_size(self, size: int) -> ImageDataModule:
        """The images are read and split once for each size, and not once for each trial."""
        data = self.data.with_options(image_size=size)
        _ = data.splits
        return data

    def config(self, values: dict[str, Any]) -> Config:
        return to_config(with_values(to_tree(self.run.config), values), self.run.config.given)

    def training(self, values: dict[str, Any]) -> RunTraining:
        """A trial's folder is named after its settings, so one that was stopped goes on from its checkpoint."""
        config = self.config(values)
        batches = {name: getattr(config.data, name) for name in ("batch_size", "class_weighting")}
        data = self._sized(config.data.image_size).with_options(**batches)
        folder = self.run.folder / "trials" / fingerprint(values)
        training = RunTraining(config, folder, self.run.record["id"], data)
        training.checkpoints.read_last()
        return training

    def open_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = str(self.run.folder / "optuna.log")
        storage = optuna.storages.JournalStorage(JournalFileBackend(journal, _HeldByTheRun(journal)))
        is_pruning = self.run.config.search.prune
        pruner = optuna.pruners.MedianPruner(_RANDOM_TRIALS, 2) if is_pruning else optuna.pruners.NopPruner()
        study = optuna.create_study(
            storage=storage, pruner=pruner, study_name="search", direction="maximize", load_if_exists=True
        )
        for stopped in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(stopped.number, state=TrialState.FAIL)
        return study

    def ask(self, study: optuna.Study, number: int) -> optuna.Trial | None:
        """A trial with settings that no other had, if any are left."""
        # Seeded by the trial's number, so that a search that was stopped asks for the same trial again.
        seed = (self.run.config.seed + number) % 2**32
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        tried = [ended.user_attrs["settings"] for ended in study.get_trials(states=_ENDED)]
        trial = study.ask(self.space.distributions)
        if self.space.values(trial.params) not in tried:
            return trial
        study.tell(trial, state=TrialState.FAIL)  # the sampler likes to repeat its best choices
        untried = self.space.untried(tried, seed)
        if untried is None:
            return None
        study.enqueue_trial(untried)
        return study.ask(self.space.distributions)

    def try_out(self, study: optuna.Study, trial: optuna.Trial, number: int) -> None:
        values = self.space.values(trial.params)
        trial.set_user_attr("settings", values)
        log.info(f"\nTrial {number} of {self.run.config.search.trials}: {as_overrides(values)}")
        training = self.training(values)
        pruning = _Pruning(trial, training.tracked)
        try:
            training.fit(LocalProcesses(), callbacks=[pruning], resume=self.run.folder)
        except FloatingPointError as error:
            log.info(f"The trial diverged: {error}")
            trial.set_user_attr("outcome", "diverged")
            study.tell(trial, state=TrialState.PRUNED)
            return
        progress = training.tracked.progress
        if not progress.best:
            raise ValueError("A search needs validation scores, and these trainer settings leave none. Remove them.")
        trial.set_user_attr("outcome", "pruned" if pruning.is_pruned else "finished")
        trial.set_user_attr("rank", progress.best)
        trial.set_user_attr("steps", progress.step)
        if pruning.is_pruned:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, progress.best[0])


class _HeldByTheRun(JournalFileOpenLock):
    """The run's own lock guards the journal. Optuna's would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def as_overrides(values: dict[str, Any]) -> str:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in values.items()
    }
    return shlex.join(f"{key}={text}" for key, text in texts.items())


def _trials(study: optuna.Study, monitor: str) -> pd.DataFrame:
    """Finished trials first, and the best of them on top."""
    rows = []
    for number, trial in enumerate(study.get_trials(states=_ENDED), 1):
        facts = trial.user_attrs
        score, tie = facts.get("rank", [float("nan")] * 2)
        scores = {f"val/{monitor}": score, "val/nll": -tie}
        rows.append(
            {"trial": number, "outcome": facts["outcome"], "steps": facts.get("steps")} | scores | facts["settings"]
        )
        rows[-1] |= {"_order": (facts["outcome"] == "finished", *facts.get("rank", [])), "_settings": facts["settings"]}
    return pd.DataFrame(sorted(rows, key=lambda row: row.pop("_order"), reverse=True))


def _check(run: Run, search: _Search) -> RunTraining:
    config = run.config
    require_no_checkpoint(config)
    if config.trainer.processes > 1:
        raise ValueError("A search trains each trial in one process. Leave trainer.devices and trainer.num_nodes out.")
    training = RunTraining(config, run.folder, data=search.data)
    plan_test(training)
    for values in search.space.ends():
        procedure_of(search.config(values)).create_model(training.data.channels, training.data.classes, blank=True)
    return training


def perform(run: Run) -> None:
    config = run.config
    search = _Search(run)
    data = (checked := _check(run, search)).data
    log.info(data.describe())
    run.start(tags=[config.model.name, config.data.name], data=data.fingerprint, classes=data.classes)
    checked.write_data(run.folder)
    study = search.open_study()
    monitor = "nll" if config.trainer.monitor == "last" else str(config.trainer.monitor)
    while (done := len(study.get_trials(states=_ENDED))) < config.search.trials:
        trial = search.ask(study, done + 1)
        if trial is None:
            log.info(f"\nThe search ends after {done} trials: search.space holds no other settings.")
            break
        search.try_out(study, trial, done + 1)
        write_table(run.folder / "trials.csv", _trials(study, monitor).drop(columns="_settings"))

    trials = _trials(study, monitor)
    if trials["outcome"][0] != "finished":
        raise ValueError("Every trial diverged. Lower the range of search.space.recipe.lr.")
    best = trials.pop("_settings")[0]
    table = trial_table(trials)
    print_table(table.header, table.rows)
    log.info(f"Best on validation images: {as_overrides(best)}")
    training = search.training(best)
    write_yaml(run.folder / "best.yaml", with_values({}, best))
    write_table(run.folder / "metrics.csv", pd.DataFrame(training.tracked.progress.history))
    run.add_metrics({"search/trials": len(trials), "search/pruned": int((trials["outcome"] == "pruned").sum())})
    facts = f"The best of {len(trials)} trials on validation images is {as_overrides(best)}, and it alone was tested."
    page = page_about(f"Search: {config.model.name}", facts, training.data)
    page.add("Trials", table)
    conclude(run, page, training, plan_test(training))
