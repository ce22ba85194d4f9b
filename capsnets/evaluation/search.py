"""Tuning on validation images, with Optuna."""

import json
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import optuna
import pandas as pd
from lightning import Callback, Trainer
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from capsnets.training.fitting import Training
from capsnets.training.progress import BestWeights
from capsnets.training.search_space import SearchSpace
from capsnets.training.spec import Choices, Values
from datamodules.load.module import ImageDataModule
from datamodules.manifest import Manifest

log = logging.getLogger(__name__)

Fit = TypeVar("Fit", bound=Training)
_RANDOM_TRIALS = 5  # before the sampler and the pruner trust what they have seen
_SCORE = "score"
_ENDED = TrialState.COMPLETE, TrialState.PRUNED


class _Pruning(Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial
        self.is_pruned = False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.tracked = next(callback for callback in trainer.callbacks if isinstance(callback, BestWeights))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking or trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches:
            return
        history = self.tracked.progress.history
        self.trial.report(self.tracked.score(history[-1]), len(history))
        self.is_pruned = trainer.should_stop = self.trial.should_prune()


class _HeldByTheRun(JournalFileOpenLock):
    """The run's own lock guards the journal. Optuna's would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def as_overrides(values: Values) -> str:
    texts = {k: v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for k, v in values.items()}
    return shlex.join(f"{key}={text}" for key, text in texts.items())


class _Search:
    """With a `journal`, a search that was stopped goes on where it was."""

    def __init__(self, space: SearchSpace, seed: int, journal: Path | None = None) -> None:
        self.space, self.seed = space, seed
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        backend = JournalFileBackend(str(journal), _HeldByTheRun(str(journal))) if journal else None
        self.study = optuna.create_study(
            storage=optuna.storages.JournalStorage(backend) if backend else None,
            pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS, 2)
            if space.options.prune
            else optuna.pruners.NopPruner(),
            study_name="search",
            direction="maximize",
            load_if_exists=True,
        )
        for stopped in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.tell(stopped.number, state=TrialState.FAIL)

    def _ask(self, number: int) -> optuna.Trial | None:
        """A trial with settings that no other had, if any are left."""
        # Seeded by the trial's number, so that a search that was stopped asks for the same trial again.
        seed = (self.seed + number) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        tried = [ended.user_attrs["settings"] for ended in self.study.get_trials(states=_ENDED)]
        trial = self.study.ask(self.space.distributions)
        if self.space.values(trial.params) not in tried:
            return trial
        self.study.tell(trial, state=TrialState.FAIL)  # the sampler likes to repeat its best choices
        if (untried := self.space.untried(tried, seed)) is None:
            return None
        self.study.enqueue_trial(untried)
        return self.study.ask(self.space.distributions)

    def _try(self, trial: optuna.Trial, train: Callable[[Values, Callback], object]) -> None:
        trial.set_user_attr("settings", values := self.space.values(trial.params))
        try:
            train(values, pruning := _Pruning(trial))
        except FloatingPointError as error:
            log.info(f"The trial diverged: {error}")
            trial.set_user_attr("outcome", "diverged")
            self.study.tell(trial, state=TrialState.PRUNED)
            return
        progress = pruning.tracked.progress
        if not progress.best:
            raise ValueError("A search needs validation scores, and these trainer settings leave none. Remove them.")
        trial.set_user_attr("outcome", "pruned" if pruning.is_pruned else "finished")
        trial.set_user_attr("rank", progress.best)
        trial.set_user_attr("steps", progress.step)
        if pruning.is_pruned:
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.study.tell(trial, progress.best[0])

    def run(self, train: Callable[[Values, Callback], object]) -> tuple[Values, pd.DataFrame]:
        """`train` fits with these values and this callback. Returns the best values, and the ranked trials."""
        while (done := len(self.study.get_trials(states=_ENDED))) < self.space.options.trials:
            if (trial := self._ask(done + 1)) is None:
                log.info(f"\nThe search ends after {done} trials: search.space holds no other settings.")
                break
            log.info(
                f"\nTrial {done + 1} of {self.space.options.trials}: {as_overrides(self.space.values(trial.params))}"
            )
            self._try(trial, train)
        ended = [(number, trial.user_attrs) for number, trial in enumerate(self.study.get_trials(states=_ENDED), 1)]
        ended.sort(
            key=lambda numbered: (numbered[1]["outcome"] == "finished", *numbered[1].get("rank", [])), reverse=True
        )
        if ended[0][1]["outcome"] != "finished":
            raise ValueError("Every trial diverged. Lower the range of search.space.recipe.lr.")
        rows = []
        for number, facts in ended:
            score, tie = facts.get("rank", [float("nan")] * 2)
            row = {"trial": number, "outcome": facts["outcome"], "steps": facts.get("steps")}
            rows.append(row | {_SCORE: score, "val/nll": -tie} | facts["settings"])
        return ended[0][1]["settings"], pd.DataFrame(rows)


def tune(
    choices: Choices,
    data: ImageDataModule,
    open_trial: Callable[[Choices, Manifest, Values], Fit],
    run_trial: Callable[[Fit, Callback], object],
    journal: Path | None = None,
) -> tuple[Fit, pd.DataFrame]:
    """Tries settings on the validation images, and returns the best trial's training with the ranked trials.

    The caller says how a trial is opened and run: in memory, or in a folder from which it can go on.
    """
    assert choices.search is not None
    by_size = {choices.recipe.image_size: choices.prepare(data)}
    trainings: dict[str, Fit] = {}

    def training_for(values: Values) -> Fit:
        if (key := as_overrides(values)) not in trainings:
            trial = choices.with_values(values)
            sized = by_size.setdefault(trial.recipe.image_size, trial.prepare(data))
            sized.split()  # The images are read and split once for each size, and not once for each trial.
            trainings[key] = open_trial(trial, trial.prepare(sized).split(), values)
        return trainings[key]

    search = _Search(SearchSpace(choices.search, choices.recipe.lr), choices.seed, journal)
    best, trials = search.run(lambda values, pruning: run_trial(training_for(values), pruning))
    training = training_for(best)
    monitor = training.spec.recipe.monitor  # A target may have put another score in the place of the accuracy.
    trials = (
        trials.drop(columns=_SCORE) if monitor in ("nll", "last") else trials.rename(columns={_SCORE: f"val/{monitor}"})
    )
    training.origin["tuned"] = best
    training.metrics |= {"search/trials": len(trials), "search/pruned": int((trials["outcome"] == "pruned").sum())}
    return training, trials
