"""What every kind of target offers.

A target is a list of questions, each with one right answer. Classes are one question, and each finding is one, with
the answers absent and present. Sets, thresholds, curves and intervals are written once, for a question.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from torch import Tensor

from capsnets.questions.answers import Questions, Rule
from capsnets.questions.scaling import Background, Scales
from capsnets.questions.scorer import Metrics, Scorer

KINDS: dict[str, type["Target"]] = {}
Row = Mapping[str, Any]  # of the predictions
SayScore = Callable[[str], str]  # from a score's name to its value and interval, as text


class Wording(NamedTuple):
    """The words of reports and messages. Each phrase completes a sentence there."""

    noun: str
    plural: str
    having: str  # as in "12 of class benign"
    task: str  # as in "trained to tell apart a and b"
    scaling: str  # "... fitted on the validation images"
    flattened_to: str
    scored_for: str  # "AUROC was computed for each ..."
    unknown: str  # after "The model knows no class c."
    lacking: str  # as in "The site has no images of c."
    per_name: str = ""  # under the table with a row for each name
    means: str = ""  # under a table of scores over all names
    head: str = ""  # after the description of the network


class ScoreTable(NamedTuple):
    """A table of a report, with a row for each name. A column shows the shares `<its key>/<name>` of the metrics."""

    key: str
    title: str
    columns: Mapping[str, str]


@dataclass(frozen=True)
class Target(ABC):
    """Defining a subclass with a `kind` makes it available as `data.target`."""

    names: Sequence[str]  # one for each of the model's logits

    kind: ClassVar[str]
    label_kind: ClassVar[str]  # of the manifest's labels
    wording: ClassVar[Wording]
    model_options: ClassVar[Mapping[str, Any]] = {}
    monitors: ClassVar[Mapping[str, str]] = {}  # what stands in for a validation score that it does not have
    main_scores: ClassVar[Sequence[str]]  # They lead a report, in this order.
    compared_scores: ClassVar[Sequence[str]]
    sections: ClassVar[Sequence[str]] = ()  # of those that not every report has, as `experiments.reports` names them
    referral_tables: ClassVar[Sequence[ScoreTable]] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    # Training

    @abstractmethod
    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """Returns [samples] or [samples, questions]. `weights` are those of `nll`, `spread` and `margin`."""

    @abstractmethod
    def regressands(self, labels: Tensor) -> Tensor:
        """Returns [samples, names]: what each logit should rise with, for a linear regression. NaN is for none."""

    @abstractmethod
    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        """Returns a weight for each name."""

    @abstractmethod
    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the logits that the loss is of, and the weight of each of its terms."""

    @abstractmethod
    def describe_weights(self, imbalance: str, by_frequency: bool) -> str:
        """Returns a sentence for the methods."""

    def correct_answers(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Counts them in a training batch, if accuracy is among the main scores."""
        return labels.new_zeros(())

    @abstractmethod
    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        """Returns the scores that a validation logs."""

    # Probabilities and their calibration

    @property
    @abstractmethod
    def questions(self) -> dict[str, Sequence[str]]:
        """Each question has its answers. A named one has two, of which the second is the positive."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Returns [..., names]."""

    @abstractmethod
    def logits(self, probabilities: Tensor) -> Tensor:
        """Undoes `probabilities`."""

    @abstractmethod
    def log_odds(self, logits: Tensor) -> Tensor:
        """Returns those of each name against its alternatives."""

    @abstractmethod
    def split_logits(self, logits: Tensor) -> list[Tensor]:
        """Turns [..., names] into [..., answers] for each question."""

    @abstractmethod
    def join_probabilities(self, parts: Sequence[Tensor]) -> Tensor:
        """Turns each question's [..., answers] into [..., names]."""

    @abstractmethod
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Sets each question's [samples, ...] side by side."""

    @abstractmethod
    def clusters(self, labels: Tensor) -> Tensor:
        """Returns the cluster of each training sample, for the density of familiar images."""

    @abstractmethod
    def fit_scales(self, logits: Tensor, labels: Tensor, background: Background) -> tuple[float, Scales | None]:
        """Returns the temperature and any further scales, from logits [draws, samples, names]."""

    # The table of predictions

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """These columns of the predictions are particular to this target."""

    @property
    @abstractmethod
    def label_columns(self) -> list[str]:
        """Scores need these columns."""

    @abstractmethod
    def split_table(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Returns for each question a table with its answers as the classes."""

    @abstractmethod
    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Undoes `split_table`."""

    @abstractmethod
    def decided_columns(self, probabilities: Tensor, labels: Tensor, rules: Sequence[Rule]) -> dict[str, Any]:
        """Returns the columns of labels and decisions, by each question's rule."""

    @abstractmethod
    def leading(self, table: pd.DataFrame) -> np.ndarray:
        """Returns for each row the place of the name that is explained, unless another is asked for."""

    @abstractmethod
    def calls(self, row: Row) -> Iterator[tuple[str, bool]]:
        """Yields each name that is predicted, and whether it is referred."""

    @abstractmethod
    def describe_label(self, label: Tensor) -> str: ...

    @abstractmethod
    def describe_answer(self, row: Row) -> str: ...

    @abstractmethod
    def describe_doubt(self, row: Row) -> str:
        """Says why a row is referred."""

    # Scores and reports

    @abstractmethod
    def ranks(self, order: Sequence[object] | None) -> list[int] | None:
        """Returns each name's place among the grades, if the names are grades."""

    @abstractmethod
    def scorer(
        self, questions: Questions, table: pd.DataFrame, ranks: Sequence[int] | None, ranked: np.ndarray | None
    ) -> Scorer:
        """Gives the scores that get intervals and tests. `ranked` orders the rows in place of the probabilities."""

    @abstractmethod
    def patients_behind(self, questions: Questions, units: np.ndarray, ranks: Sequence[int] | None) -> Metrics:
        """Returns for each score the n such that one more patient can move it by about 1/n."""

    @abstractmethod
    def further_scores(self, questions: Questions, table: pd.DataFrame, split: str) -> Metrics:
        """Returns those that have no interval. `table` also has the rows that cannot be scored."""

    @abstractmethod
    def scored_names(self, questions: Questions) -> set[str]:
        """Returns the names that means are taken over."""

    def for_parts_of(self, questions: Questions) -> Self:
        """Returns the target that scores a part of these answers, such as a fold, with the means of the whole."""
        return self

    @abstractmethod
    def decision_score(self, decisions: Tensor, labels: Tensor) -> tuple[str, float]:
        """Returns the name and the value of one score of the decisions, for tests of robustness."""

    def baseline_scores(self, train_labels: Tensor, test_labels: Tensor) -> Metrics:
        """Returns what can be scored without looking at any image."""
        return {}

    def disease(self, table: pd.DataFrame, positive: str | None) -> str | None:
        """Returns the name that a report leads with, if the scores of the others only mirror its own."""
        return None

    @abstractmethod
    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        """Says in a sentence or two how well the model did."""
