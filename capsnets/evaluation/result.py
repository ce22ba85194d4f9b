"""A model on a test set: its predictions, and their scores."""

import html
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from capsnets.evaluation.decisions import RULE_FREE, table_of
from capsnets.evaluation.scores import Metrics, grade_ranks, score
from capsnets.evaluation.subgroups import score_subgroups, subgroup_column
from capsnets.evaluation.table import own_column, with_manifest
from capsnets.features import cached_features
from capsnets.leaks import find_leaks
from datamodules.audit import describe_leaks
from datamodules.batches import Split
from datamodules.source import REASON

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.module import ImageDataModule

log = logging.getLogger(__name__)

_OF_SUBGROUPS = "accuracy", "balanced_accuracy", "macro_auroc"
_SUMMARY = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "macro_auroc": "AUROC"}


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
            manifest[REASON] = manifest.get(REASON, "")
            manifest.loc[reasons.index, REASON], manifest.loc[reasons.index, "split"] = reasons, "excluded"
        warnings = list(filter(None, [unchecked, len(reasons) and describe_leaks(reasons.to_numpy())]))
        for warning in warnings:
            log.warning(warning)
        return replace(self, manifest=manifest, images=images, warnings=[*self.warnings, *map(str, warnings)])

    def sample(self, most: int | None) -> Self:
        return replace(self, images=self.images.sample(most))

    @property
    def labelled(self) -> Split:
        """Without the images of classes that the model does not know."""
        return self.images.select((self.images.labels >= 0).nonzero()[:, 0].numpy())


def summary(metrics: Mapping[str, Metrics]) -> pd.DataFrame:
    """The main scores of each model, as text with their intervals."""

    def cell(own: Metrics, key: str) -> str:
        return "{:.3f} ({:.3f} to {:.3f})".format(*(own[f"test/{key}{end}"] for end in ("", "_low", "_high")))

    rows = {name: {title: cell(own, key) for key, title in _SUMMARY.items()} for name, own in metrics.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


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

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        note = f"{self.metrics['test/images']:,} images of {self.test.data.title}, with 95% intervals."
        return summary({self.predictor.name: self.metrics}), [note, self.predictor.decision_rule, *self.test.warnings]


def require_scorable(
    classes: Sequence[str], manifest: pd.DataFrame, by: Sequence[str], order: Sequence[object] | None
) -> None:
    """Before any long work."""
    grade_ranks(classes, order)
    for name in by:
        subgroup_column([own_column(column) for column in manifest.columns], name)


def score_with_subgroups(
    predictions: pd.DataFrame, by: Sequence[str], order: Sequence[object] | None
) -> tuple[Metrics, pd.DataFrame | None]:
    metrics = score(predictions, order=order)
    if not by:
        return metrics, None
    subgroups = score_subgroups(predictions, by, order)
    names = ["images", "groups", *(name + end for name in _OF_SUBGROUPS for end in ("", "_low", "_high"))]
    for row in subgroups.to_dict("records"):
        metrics |= {f"by/{row['column']}/{row['value']}/{name}": row[name] for name in names}
    return metrics, subgroups


def _internal(predictor: "Predictor", order: Sequence[object] | None) -> Metrics:
    """The model's own test, by the rule that is in use now. A score that cannot be had by that rule is left out."""
    stored = dict(predictor.origin.get("scores", {}))
    then, point = stored.pop("options", {"positive": "unknown"}), predictor.thresholds.operating_point
    if point is None and then == vars(predictor.calibration.options):
        return stored
    if point is None and not then.get("positive"):  # only the referral has changed
        return {key: value for key, value in stored.items() if "referred" not in key and "flagged" not in key}
    kept = {key: value for key, value in stored.items() if re.sub("_low$|_high$", "", key.split("/")[1]) in RULE_FREE}
    if "answers" not in predictor.origin:
        return kept
    return score(table_of(predictor.origin["answers"], predictor.classes, point), order=order) | kept


def score_test_set(
    predictor: "Predictor", test: TestSet, by: Sequence[str] = (), order: Sequence[object] | None = None
) -> Evaluation:
    require_scorable(predictor.classes, test.manifest, by, order)
    with cached_features(predictor.models, test.data.options):
        answers = predictor.answers(test.images).set_axis(test.images.rows).sort_index()
    predictions = with_manifest(answers, test.manifest.loc[answers.index].drop(columns=REASON, errors="ignore"))
    metrics, subgroups = score_with_subgroups(predictions, by, order)
    if test.is_external:
        metrics |= {
            f"internal/{key.removeprefix('test/')}": value for key, value in _internal(predictor, order).items()
        }
    metrics["excluded_as_leaks"] = int((test.manifest[REASON] != "").sum()) if REASON in test.manifest else 0
    return Evaluation(predictor.facts() | metrics, predictions, subgroups, predictor, test)
