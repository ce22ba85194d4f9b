"""A model on a test set: its predictions, and their scores."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.review import review_cells
from capsnets.evaluation.scores import score, score_groups, too_rare
from capsnets.evaluation.subgroups import score_subgroups, subgroup_column
from capsnets.leaks import find_leaks
from capsnets.predictions import Predictions, title_in_predictions
from capsnets.questions.scorer import Metrics
from capsnets.questions.scores import LEAST_CASES
from capsnets.showing import ShowsItself
from capsnets.targets import Target, target_for
from capsnets.training.features import cached_features
from capsnets.uncertainty.groups import answer_groups, has_group_answers
from capsnets.uncertainty.new_covariates import require_known_covariates
from capsnets.uncertainty.prediction import evidence_of
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.tabulate import tabulate, tabulate_frames
from datamodules.columns import SAMPLE
from datamodules.earlier.splits import keeps_leaks
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.split.audit import describe_leaks
from datamodules.split.parts import excluding
from datamodules.tables import row_table, sample_table

log = logging.getLogger(__name__)

_OF_SUBGROUPS = (
    *("accuracy", "balanced_accuracy", "macro_auroc", "macro_aupr", "sensitivity", "specificity"),
    *("quadratic_kappa", "grade_error", "mae", "rmse", "r2", "bias"),
)
_RULE_FREE = (  # No threshold changes these.
    *("images", "groups", "macro_auroc", "auroc", "macro_aupr", "aupr", "nll", "brier", "ece"),
    *("calibration_slope", "calibration_intercept"),
)
_TITLES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "macro_auroc": "AUROC"}
_TITLES |= {"macro_aupr": "Mean average precision", "quadratic_kappa": "Quadratic kappa"}
_TITLES |= {"grade_error": "Mean error in grades", "mae": "MAE", "rmse": "RMSE", "r2": "R²"}


@dataclass(frozen=True)
class TestSet:
    __test__ = False  # for pytest

    images: Subset  # Its manifest has the model's names for the labels. A class that the model does not know is -1.
    is_external: bool = False

    @classmethod
    def of(cls, manifest: Manifest, classes: Sequence[str] | None = None) -> Self:
        """Takes the test split. `classes` are those of the model that is to be scored."""
        if classes is not None and list(classes) != manifest.classes and set(classes) == set(manifest.classes):
            manifest = replace(manifest, labels=manifest.labels.in_order(classes))
        if classes is not None and list(classes) != list(names := target_for(manifest).names):
            raise ValueError(
                f"The model is for other classes ({', '.join(classes)}) than {manifest.title} has "
                f"({', '.join(names)}). Choose the data that it was trained on, or score these as external."
            )
        if not (images := Subset.of(manifest, "test")).size and classes is not None:
            raise ValueError("The model was trained on all images of this data set. Give others, with input=.")
        return cls(images)

    @property
    def manifest(self) -> Manifest:
        return self.images.manifest

    @property
    def warnings(self) -> list[str]:
        return self.manifest.remarks.warnings

    def unseen_by(self, predictor: Predictor) -> Self:
        """Leaves out the images that the model has met, their copies and their patients' other images."""
        manifest, leads = self.manifest, self.images.leads
        require_known_covariates(predictor.models, predictor.origin, manifest, leads)
        if keeps_leaks(manifest.options):
            return self
        is_own = not self.is_external and predictor.origin.get("data", {}).get("fingerprint") == manifest.fingerprint
        found, unchecked = find_leaks(predictor, manifest, is_own)
        if not (images := self.images.select(np.flatnonzero(found[leads] == ""))).size:
            raise ValueError("The model was fitted on all of these images or their patients. Give others to score.")
        reasons = np.where(np.isin(manifest.lead_of_row, leads), found[manifest.lead_of_row], "")
        manifest = replace(excluding(manifest, reasons), remarks=manifest.remarks.copy())
        for warning in filter(None, [unchecked, describe_leaks(found[leads]) if any(reasons) else ""]):
            manifest.remarks.warn(warning)
        return replace(self, images=replace(images, manifest=manifest))

    def sample(self, most: int | None) -> Self:
        return replace(self, images=self.images.sample(most))

    @property
    def labelled(self) -> Subset:
        """The images of classes that the model does not know are not among these."""
        if self.images.labels.is_floating_point():  # A model knows every number.
            return self.images
        is_known = (self.images.labels >= 0).view(self.images.size, -1).any(1)
        return self.images.select(is_known.nonzero()[:, 0].numpy())


def summary(target: Target, models: Mapping[str, Metrics]) -> pd.DataFrame:
    """Returns the main scores of each model, as text with their intervals."""

    def row(metrics: Metrics, split: str) -> dict[str, str]:
        ends = {
            _TITLES[key]: [metrics[f"{split}/{key}{end}"] for end in ("", "_low", "_high")]
            for key in target.main_scores
            if key in _TITLES and f"{split}/{key}" in metrics
        }
        cells = {title: "{:.3f} ({:.3f} to {:.3f})".format(*values) for title, values in ends.items()}
        return cells | review_cells(target, metrics, split)

    rows = {name: row(metrics, "test") for name, metrics in models.items()}
    rows |= {
        f"{name}, by patient": row(metrics, "group") for name, metrics in models.items() if "group/answers" in metrics
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def rare_findings_note(metrics: Metrics) -> list[str]:
    names = ", ".join(too_rare(metrics))
    text = f"Too rare to score, and in no mean: {names}. Each needs {LEAST_CASES} patients with it, and without."
    return [text] if names else []


@dataclass(frozen=True, repr=False)
class Evaluation(ShowsItself):
    """What `evaluate` returns. `experiments.report` writes it up."""

    metrics: Metrics  # the keys of metrics.json
    by_sample: Predictions
    subgroups: pd.DataFrame | None
    predictor: Predictor
    test: TestSet
    by_group: Predictions | None = None  # where patients have several samples and one label
    frames: pd.DataFrame | None = None  # where samples have several

    @property
    def predictions(self) -> pd.DataFrame:
        return self.by_sample.table

    @property
    def group_predictions(self) -> pd.DataFrame | None:
        return None if self.by_group is None else self.by_group.table

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        manifest, predictor = self.test.manifest, self.predictor
        note = f"{self.metrics['test/images']:,} {manifest.unit} of {manifest.title}, with 95% intervals."
        notes = [note, predictor.decision_rule, *rare_findings_note(self.metrics), *self.test.warnings]
        return summary(predictor.target, {predictor.name: self.metrics}), notes


def require_scorable(target: Target, manifest: Manifest, by: Sequence[str], order: Sequence[object] | None) -> None:
    """This is called before any long work."""
    target.ranks(order)
    for name in by:
        subgroup_column(list(map(title_in_predictions, row_table(manifest).columns)), name)


def _kind(key: str) -> str:
    """Returns the score that a key is of, without its class or the end of its interval."""
    return re.sub("_low$|_high$", "", key.partition("/")[0])


def score_with_subgroups(
    predictions: Predictions, by: Sequence[str], order: Sequence[object] | None
) -> tuple[Metrics, pd.DataFrame | None]:
    metrics = score(predictions, order=order)
    if not by:
        return metrics, None
    subgroups = score_subgroups(predictions, by, order)
    names = ["images", "groups", *(name for name in subgroups if _kind(name) in _OF_SUBGROUPS)]
    for row in subgroups.to_dict("records"):
        metrics |= {f"by/{row['column']}/{row['value']}/{name}": row[name] for name in names}
    return metrics, subgroups


def _internal(predictor: Predictor, order: Sequence[object] | None) -> Metrics:
    """Scores the model's own test by the rule that is in use now, as far as the checkpoint allows."""
    stored = dict(predictor.origin.get("scores", {}))
    then, now = stored.pop("options", {"positive": "unknown"}), predictor.calibration.options
    had_point = any(map(then.get, ("positive", "sensitivity", "specificity")))
    if not now.has_point and then == vars(now):
        return stored
    if not (now.has_point or had_point):  # only the referral has changed
        changed = "referred", "flagged", "interval_width"
        return {key: value for key, value in stored.items() if not any(word in key for word in changed)}
    kept = {key: value for key, value in stored.items() if _kind(key.removeprefix("test/")) in _RULE_FREE}
    if "answers" not in predictor.origin:
        return kept
    target, answers = predictor.target, predictor.origin["answers"]
    rules = [question.thresholds.rule for question in predictor.questions]
    columns = {f"p_{name}": p for name, p in zip(target.names, answers["probabilities"].numpy().T, strict=True)}
    columns |= target.decided_columns(answers["probabilities"], answers["labels"], rules)
    anew = score(Predictions(target, pd.DataFrame(columns | {"group": answers["groups"].numpy()})), order=order)
    return {key: value for key, value in anew.items() if "_after_review_" not in key} | kept


def predict_subset(predictor: Predictor, images: Subset) -> tuple[Predictions, pd.DataFrame | None]:
    """Returns the samples' predictions in the manifest's order, and the table of their frames."""
    manifest, leads = images.manifest, images.leads
    with cached_features(predictor.models, manifest.options):
        draws = predictor.draw_all(images)[0]
    evidence = evidence_of(draws, predictor.calibration.novelty)
    answers, frames = tabulate(predictor, evidence).set_axis(leads), None
    if draws.shares is not None:
        names = list(map(manifest.sample_name, leads.tolist()))
        places = [
            [
                place
                for row in manifest.members[lead]
                for place in manifest.frame_places(row, manifest.pictures.frame_facts(row))
            ]
            for lead in leads.tolist()
        ]
        frames = tabulate_frames(predictor.target, answers, draws.shares, names, places)
        frames = frames.sort_values([SAMPLE, "plane", "frame", "path"], kind="stable", ignore_index=True)
    samples = sample_table(replace(manifest, masks={}, reasons=None)).loc[np.sort(leads)]
    predictions = Predictions.joined(predictor.target, answers.sort_index(), samples)
    return replace(predictions, evidence=evidence.take(torch.from_numpy(np.argsort(leads)))), frames


def score_test_set(
    predictor: Predictor, test: TestSet, by: Sequence[str] = (), order: Sequence[object] | None = None
) -> Evaluation:
    require_scorable(predictor.target, test.manifest, by, order)
    predictions, frames = predict_subset(predictor, test.images)
    metrics, subgroups = score_with_subgroups(predictions, by, order)
    groups = None
    if has_group_answers(predictor, predictions.table):
        groups = answer_groups(predictor, predictions)
        metrics |= score_groups(groups, order)
    if test.is_external:
        metrics |= {
            f"internal/{key.removeprefix('test/')}": value for key, value in _internal(predictor, order).items()
        }
    metrics = predictor.facts() | metrics | {"excluded_as_leaks": test.manifest.leaks}
    return Evaluation(metrics, predictions, subgroups, predictor, test, groups, frames)
