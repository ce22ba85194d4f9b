"""A model on a test set: its predictions, and their scores."""

import html
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from capsnets.evaluation.bootstrap import LEAST_CASES
from capsnets.evaluation.leaks import find_leaks
from capsnets.evaluation.scores import Metrics, ranks_for, score, score_groups, too_rare
from capsnets.evaluation.subgroups import score_subgroups, subgroup_column
from capsnets.predictions.decisions import RULE_FREE, table_of
from capsnets.predictions.table import own_column, with_manifest
from capsnets.targets import Target
from capsnets.training.features import cached_features
from capsnets.uncertainty.groups import answer_groups, has_group_answers
from capsnets.uncertainty.tabulate import tabulate, tabulate_frames
from datamodules.columns import REASON, SAMPLE
from datamodules.split.audit import describe_leaks

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.load.module import ImageDataModule

log = logging.getLogger(__name__)

_OF_SUBGROUPS = "accuracy", "balanced_accuracy", "macro_auroc", "macro_aupr", "sensitivity", "specificity"
_SUMMARY = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "macro_auroc": "AUROC"}
_SUMMARY_OF_FINDINGS = {"macro_auroc": "Mean AUROC", "macro_aupr": "Mean average precision"}


@dataclass(frozen=True)
class TestSet:
    __test__ = False  # for pytest

    data: "ImageDataModule"
    manifest: pd.DataFrame  # `label` is the model's name for the class, where it has one
    images: Split  # a class that the model does not know is -1
    warnings: list[str] = field(default_factory=list)
    is_external: bool = False

    @classmethod
    def of(cls, data: "ImageDataModule", classes: Sequence[str] | None = None) -> Self:
        """The test split. `classes` are those of the model that is to be scored."""
        if classes is not None and list(classes) != data.classes:
            raise ValueError(
                f"The model is for other classes ({', '.join(classes)}) than {data.title} has "
                f"({', '.join(data.classes)}). Choose the data that it was trained on, or score these as external."
            )
        if classes is not None and not data.splits["test"].size:
            raise ValueError("The model was trained on all images of this data set. Give others, with input=.")
        return cls(data, data.manifest, data.splits["test"], data.warnings)

    def unseen_by(self, predictor: "Predictor") -> Self:
        """Without the images that the model has met, their copies and their patients' other images."""
        if self.data.options.keep_leaks:
            return self
        is_own = not self.is_external and predictor.origin.get("data", {}).get("fingerprint") == self.data.fingerprint
        found, unchecked = find_leaks(predictor, self.data, is_own)
        reasons = pd.Series(found[self.images.rows], self.images.rows, object)
        reasons, images = reasons[reasons != ""], self.images.select(np.flatnonzero(reasons == ""))
        if not images.size:
            raise ValueError("The model was fitted on all of these images or their patients. Give others to score.")
        manifest = self.manifest.copy()
        if len(reasons):
            rows = self.data.samples.rows_of(reasons.index.to_numpy())
            manifest[REASON] = manifest.get(REASON, "")
            manifest.loc[rows, REASON] = reasons[self.data.samples.lead[rows]].to_numpy()
            manifest.loc[rows, "split"] = "excluded"
        warnings = list(filter(None, [unchecked, len(reasons) and describe_leaks(reasons.to_numpy())]))
        for warning in warnings:
            log.warning(warning)
        return replace(self, manifest=manifest, images=images, warnings=[*self.warnings, *map(str, warnings)])

    def sample(self, most: int | None) -> Self:
        return replace(self, images=self.images.sample(most))

    @property
    def labelled(self) -> Split:
        """Without the images of classes that the model does not know."""
        is_known = (self.images.labels >= 0).view(self.images.size, -1).any(1)
        return self.images.select(is_known.nonzero()[:, 0].numpy())

    @property
    def leaks(self) -> int:
        """The samples that are left out of the scores."""
        rows = self.data.by_sample(self.manifest)
        return int((rows[REASON] != "").sum()) if REASON in rows else 0


def summary(metrics: Mapping[str, Metrics]) -> pd.DataFrame:
    """The main scores of each model, as text with their intervals."""

    def row(own: Metrics, split: str) -> dict[str, str]:
        titles = _SUMMARY if f"{split}/accuracy" in own else _SUMMARY_OF_FINDINGS
        ends = {title: [own[f"{split}/{key}{end}"] for end in ("", "_low", "_high")] for key, title in titles.items()}
        return {title: "{:.3f} ({:.3f} to {:.3f})".format(*values) for title, values in ends.items()}

    rows = {name: row(own, "test") for name, own in metrics.items()}
    rows |= {f"{name}, by patient": row(own, "group") for name, own in metrics.items() if "group/answers" in own}
    return pd.DataFrame.from_dict(rows, orient="index")


def rare_findings_note(metrics: Metrics) -> list[str]:
    names = ", ".join(too_rare(metrics))
    text = f"Too rare to score, and in no mean: {names}. Each needs {LEAST_CASES} patients with it, and without."
    return [text] if names else []


class ShowsItself:
    """A result that prints as a table, in a terminal and in a notebook."""

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        table, notes = self.summary()
        return "\n".join([table.to_string(), *notes])

    def _repr_html_(self) -> str:
        table, notes = self.summary()
        return str(table.to_html()) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


@dataclass(frozen=True, repr=False)
class Evaluation(ShowsItself):
    """What `evaluate` returns. `experiments.report` writes it up."""

    metrics: Metrics  # the keys of metrics.json
    predictions: pd.DataFrame  # the columns of predictions.csv
    subgroups: pd.DataFrame | None
    predictor: "Predictor"
    test: TestSet
    group_predictions: pd.DataFrame | None = None  # where patients have several samples and one label
    frames: pd.DataFrame | None = None  # where samples have several

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        note = f"{self.metrics['test/images']:,} {self.test.data.unit} of {self.test.data.title}, with 95% intervals."
        notes = [note, self.predictor.decision_rule, *rare_findings_note(self.metrics), *self.test.warnings]
        return summary({self.predictor.name: self.metrics}), notes


def require_scorable(target: Target, manifest: pd.DataFrame, by: Sequence[str], order: Sequence[object] | None) -> None:
    """Before any long work."""
    ranks_for(target, order)
    for name in by:
        subgroup_column([own_column(column) for column in manifest.columns], name)


def _kind(key: str) -> str:
    """The score that a key is of, without its class or the end of its interval."""
    return re.sub("_low$|_high$", "", key.partition("/")[0])


def score_with_subgroups(
    predictions: pd.DataFrame, by: Sequence[str], order: Sequence[object] | None
) -> tuple[Metrics, pd.DataFrame | None]:
    metrics = score(predictions, order=order)
    if not by:
        return metrics, None
    subgroups = score_subgroups(predictions, by, order)
    names = ["images", "groups", *(name for name in subgroups if _kind(name) in _OF_SUBGROUPS)]
    for row in subgroups.to_dict("records"):
        metrics |= {f"by/{row['column']}/{row['value']}/{name}": row[name] for name in names}
    return metrics, subgroups


def _internal(predictor: "Predictor", order: Sequence[object] | None) -> Metrics:
    """The model's own test, by the rule that is in use now. A score that cannot be had by that rule is left out."""
    stored = dict(predictor.origin.get("scores", {}))
    then, now = stored.pop("options", {"positive": "unknown"}), predictor.calibration.options
    had_point = any(map(then.get, ("positive", "sensitivity", "specificity")))
    if not now.has_point and then == vars(now):
        return stored
    if not (now.has_point or had_point):  # only the referral has changed
        return {key: value for key, value in stored.items() if "referred" not in key and "flagged" not in key}
    kept = {key: value for key, value in stored.items() if _kind(key.removeprefix("test/")) in RULE_FREE}
    if "answers" not in predictor.origin:
        return kept
    points = [question.thresholds.operating_point for question in predictor.questions]
    return score(table_of(predictor.origin["answers"], predictor.target, points), order=order) | kept


def _predict(predictor: "Predictor", test: TestSet) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The tables of samples and of frames."""
    data, leads = test.data, test.images.rows
    with cached_features(predictor.models, data.options):
        draws = predictor.draw_all(test.images)[0]
    answers, frames = tabulate(predictor, draws).set_axis(leads), None
    if draws.shares is not None:
        names = list(map(data.samples.name_of, leads.tolist()))
        places = list(map(data.samples.frame_places, leads.tolist()))
        frames = tabulate_frames(predictor.target, answers, draws.shares, names, places)
        frames = frames.sort_values([SAMPLE, "plane", "frame", "path"], kind="stable", ignore_index=True)
    manifest = data.by_sample(test.manifest).loc[np.sort(leads)].drop(columns=REASON, errors="ignore")
    return with_manifest(answers.sort_index(), manifest, predictor.target), frames


def score_test_set(
    predictor: "Predictor", test: TestSet, by: Sequence[str] = (), order: Sequence[object] | None = None
) -> Evaluation:
    require_scorable(predictor.target, test.manifest, by, order)
    predictions, frames = _predict(predictor, test)
    metrics, subgroups = score_with_subgroups(predictions, by, order)
    groups = None
    if has_group_answers(predictor, predictions):
        groups = answer_groups(predictor, predictions)
        metrics |= score_groups(groups, order)
    if test.is_external:
        metrics |= {
            f"internal/{key.removeprefix('test/')}": value for key, value in _internal(predictor, order).items()
        }
    metrics = predictor.facts() | metrics | {"excluded_as_leaks": test.leaks}
    return Evaluation(metrics, predictions, subgroups, predictor, test, groups, frames)
