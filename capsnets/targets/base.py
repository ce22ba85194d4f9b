"""What every kind of target offers.

A target is a list of questions, each with one right answer. Classes are one question, and each finding is one, with
the answers absent and present. Sets, thresholds, curves and intervals are written once, for a question. A number is
one question whose answer is a value with its spread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.models import Classifier
from capsnets.questions.answers import Answers, Questions, Rule
from capsnets.questions.scaling import Background, Scales
from capsnets.questions.scorer import Metrics, Scorer
from capsnets.questions.scores import largest_loss
from datamodules.manifest import Manifest

KINDS: dict[str, type["Target"]] = {}
Row = Mapping[str, Any]  # of the predictions
SayScore = Callable[[str], str]  # from a score's name to its value and interval, as text
_MOST_NAMED = 8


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
    loss: str = "cross-entropy"
    answers: str = "probabilities"  # "Its ... average 20 draws"
    regression: str = "logistic regression"  # on the covariates alone
    scores: str = "Accuracy"  # "... on 200 test images"
    sets: str = "sets"  # "Coverage of 90% ..."
    referred: str = "if it is unfamiliar, or if the model is unsure"  # "A case is referred ..."
    mistakes: str = "The most confident mistakes"
    no_mistakes: str = "No image was misclassified."
    doubt: str = "nats"  # the unit of aleatoric and epistemic uncertainty
    statistics: str = ""  # the first sentence on the scores, in place of that on AUROC
    calibration: str = ""  # how a study calibrates, in place of the sentences on scaling and sets; {} is the coverage
    further_calibration: str = ""  # after those sentences
    pooling: str = (
        "For one answer a patient, the log-probabilities of their samples were averaged, and calibrated on held-out "
        "patients by a power of the number of samples. Sets and thresholds were fitted anew on those patients."
    )


class Ends(NamedTuple):
    """The scores that one imagined patient may have, and the limits of the score itself."""

    low: float = 0.0
    high: float = 1.0
    least: float = 0.0
    most: float = 1.0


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
    label_kind: ClassVar[str]  # the form of the manifest's labels
    judged_by: ClassVar[str] = "sets"  # how its answers are calibrated, as `capsnets.uncertainty.judges` names that
    data_options: ClassVar[Mapping[str, Any]] = {}  # that other labelled images are read with
    idle_options: ClassVar[Sequence[str]] = ()  # under `uncertainty`, which are refused
    idle_ood_scores: ClassVar[Sequence[str]] = ()
    has_probabilities: ClassVar[bool] = True  # Reports then show a confidence, and the draws as bars.
    is_signed: ClassVar[bool] = False  # whether a heat map shows what lowers the answer too
    wording: ClassVar[Wording]
    model_options: ClassVar[Mapping[str, Any]] = {}
    monitors: ClassVar[Mapping[str, str]] = {}  # what stands in for a validation score that it does not have
    main_scores: ClassVar[Sequence[str]]  # They lead a report, in this order.
    compared_scores: ClassVar[Sequence[str]]
    leading_score: ClassVar[str] = "macro_auroc"  # A study's opening compares the models by it.
    further_shown: ClassVar[Sequence[str]] = ("nll", "ece")  # in the terminal, after the main scores
    reviewed_score: ClassVar[str] = "accuracy"  # on the answers that a review leaves
    sections: ClassVar[Sequence[str]] = ()  # of those that not every report has, as `experiments.reports` names them
    referral_tables: ClassVar[Sequence[ScoreTable]] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Whatever it takes from the labels comes from the training samples."""
        return cls(manifest.classes)

    @property
    def stored(self) -> str | dict[str, Any]:
        """A model and its checkpoint keep this beside the names: the kind, with any settings that a fit chose."""
        settings = {part.name: getattr(self, part.name) for part in fields(self) if part.metadata.get("stored")}
        return {"kind": self.kind, **settings} if settings else self.kind

    # Training

    def require_model(self, model: Classifier) -> None:
        if getattr(model, "has_one_output", False):
            raise ValueError(
                f"{model.spec['name']} gives [2, 1] for 2 images. Make it give a tensor [2, {len(self.names)}], with "
                f"a logit for each {self.wording.noun}."
            )

    def prepare(self, model: Classifier) -> None:  # noqa: B027
        """Suits a model's weights to this target, before the first step."""

    @property
    def multiplies_covariates(self) -> bool:
        """Whether a positive covariate enters by its logarithm."""
        return False

    @abstractmethod
    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """Returns [samples] or [samples, questions]. `weights` are those of `nll`, `spread` and `margin`."""

    @abstractmethod
    def regressands(self, labels: Tensor) -> Tensor:
        """Returns [samples, names]: what each logit should rise with, for a linear regression. NaN is for none."""

    def recoding(self, left_out: Tensor, labels: Tensor) -> Tensor:
        """Returns a matrix that turns the regressands into better ones, from what they give for left-out patients."""
        return torch.eye(left_out.shape[1]).to(left_out)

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

    def for_metrics(self, logits: Tensor) -> Tensor:
        """Returns what a user's metric is given beside the labels."""
        return self.probabilities(logits)

    @abstractmethod
    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        """Returns the scores that a validation logs."""

    def after_validation(self, scores: Metrics) -> Self:
        """Returns the target that the next steps are trained for."""
        return self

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

    def comparable(self, logits: Tensor) -> Tensor:
        """Returns one model's logits on a scale that all models of this target share. Calibration starts there."""
        return logits

    def mean_logits(self, logits: Tensor) -> Tensor:
        """Takes comparable ones [members, batch, names]. Their probabilities are the mean of the members'."""
        return logits[0] if logits.shape[0] == 1 else self.logits(self.probabilities(logits).mean(0))

    @abstractmethod
    def log_odds(self, logits: Tensor) -> Tensor:
        """Returns those of each name against its alternatives."""

    def explained_odds(self, logits: Tensor) -> Tensor:
        """Returns for each name what its heat map explains."""
        return self.log_odds(logits)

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
    def answer_columns(self) -> list[str]:
        """Every table of predictions starts with these, after the path."""
        measures = ["aleatoric", "epistemic", "ood_score", "ood", "prediction_set", "refer", "error", "reason"]
        of_paper = ["paper_confidence", "paper_aleatoric", "paper_epistemic"]
        return ["prediction", "confidence", *self.columns, *measures, "familiarity", *of_paper]

    @property
    def probability_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.names]

    def typed(self, title: str, cells: pd.Series) -> pd.Series:
        """Returns one of its `columns`, from the text of a CSV."""
        return cells.replace("", "nan").astype(np.float32)

    def answers_in(self, question: str, table: pd.DataFrame, units: np.ndarray) -> Answers:
        """`table` is that question's part of `split_table`."""
        return Answers(self.questions[question], table, units)

    def contrasts(self, questions: Questions) -> dict[str, pd.DataFrame]:
        """Returns the tables that curves are drawn from. By default, each name stands against the rest."""
        return {
            question or answers.classes[label]: answers.against_rest(label)
            for question, answers in questions.items()
            for label in range(bool(question), len(answers.classes))
        }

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

    @property
    def explained(self) -> Sequence[str]:
        """A heat map can be drawn for each of these."""
        return self.names

    def explained_in(self, row: Row, column: str) -> str:
        """Returns the name to explain for a row of mistakes, whose `column` has an answer."""
        return str(row.get("finding") if all(self.questions) else row[column])

    def describe_heatmap(self, name: str) -> str:
        return f"what speaks for {name}"

    def describe_heatmap_of_answer(self) -> str:
        return "what speaks for " + (f"the {self.wording.noun}" if all(self.questions) else "the model's answer")

    def describe_value(self, probability: float) -> str:
        return f"{probability:.1%}"

    def certainty(self, row: Row) -> float:
        """The least certain rows are shown first."""
        return float(row["confidence"] or 0)

    @abstractmethod
    def calls(self, row: Row) -> Iterator[tuple[str, bool]]:
        """Yields each name that is predicted, and whether it is referred."""

    @abstractmethod
    def describe_label(self, label: Tensor) -> str: ...

    @abstractmethod
    def describe_answer(self, row: Row) -> str: ...

    def shown_cells(self, row: Row) -> dict[str, str]:
        """Returns the titles and cells that the terminal shows for a new image."""
        return {"Prediction": self.describe_answer(row)}

    def describe_threshold(self, row: Row, positive: str | None) -> str:
        """Sets the threshold beside the probability that it is for, whichever class is predicted."""
        if positive is None or pd.isna(threshold := row.get("threshold")):
            return ""
        return f"Probability of {positive} {row[f'p_{positive}']:.1%}, threshold in use {threshold:.1%}"

    def describe_mistake(self, row: Row) -> str:
        return f"Labelled {row['label']}; predicted {row['prediction']}, {row['confidence']:.0%}"

    def describe_suspect(self, row: Row) -> str:
        labelled, other = row["label_probability"], row["suggested_probability"]
        return f"Labelled {row['label']} ({labelled:.1%}); looks like {row['suggested']} ({other:.1%})"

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

    def score_ends(self, questions: Questions, values: Metrics) -> dict[str, Ends]:
        """Returns them for each score that does not simply lie between 0 and 1."""
        loss = max(largest_loss(answers) for answers in questions.values() if len(answers.table))
        kappa = max(-1, values.get("quadratic_kappa", 0) - 1)
        ends = {"nll": Ends(0, loss, 0, loss), "brier": Ends(0, 2, 0, 2), "quadratic_kappa": Ends(kappa, 1, kappa, 1)}
        # A patient whom the model misses is ranked like the other classes, and not below them all.
        ranked = (name for name in values if name.startswith(("auroc/", "macro_auroc")))
        return ends | {name: Ends(max(0.0, values[name] - 0.5)) for name in ranked}

    def disagreements(self, first: Questions, second: Questions) -> Metrics:
        """Returns how far two models may differ in one patient, for the scores that have a unit of their own."""
        return {}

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

    @property
    def positives(self) -> Sequence[str]:
        """An operating point can be set for each of these."""
        return self.names

    def positive_name(self, positive: str) -> str:
        """Returns the contrast that an operating point for this name is about."""
        return positive

    def contrast_names(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        """Returns the contrasts that have a row in a report's table, the disease first."""
        disease = self.disease(table, positive)
        return sorted(self.names, key=lambda name: name != disease)

    def shown_contrasts(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        """Returns those that get curves. Of two classes it is only the disease, since the other mirrors it."""
        return [disease] if (disease := self.disease(table, positive)) else list(self.names)

    def describe_task(self, disease: str | None) -> str:
        """Completes "trained to"."""
        names, wording = self.names, self.wording
        if disease:
            return f"tell “{disease}” from “{next(name for name in names if name != disease)}”"
        if len(names) > _MOST_NAMED:
            return f"{wording.task.removesuffix(f' the {wording.plural}')} {len(names)} {wording.plural}"
        return f"{wording.task} {', '.join(names[:-1])} and {names[-1]}"

    def describe_unscorable(self) -> str:
        return f"No image has one of the model's classes as its label: {', '.join(self.names)}."

    def describe_head(self) -> str:
        return self.wording.head

    @abstractmethod
    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        """Says in a sentence or two how well the model did."""
