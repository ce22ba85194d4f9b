"""A number. Labels are [samples], in the outcome's own unit.

A model has two logits: the standardised value, and the log of its spread. What other targets call probabilities are
here the value and the spread in the outcome's unit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.amounts import amount
from capsnets.models import Classifier
from capsnets.models.matrix import StemCapsNet
from capsnets.questions.answers import Questions, Rule
from capsnets.questions.estimates import (
    BASELINE,
    HIGH,
    LOW,
    SPREAD,
    Estimates,
    EstimateScorer,
    negative_log_likelihood,
)
from capsnets.questions.number_scaling import fit_number_scales, prefers_logarithm
from capsnets.questions.scaling import Background, Scales
from capsnets.questions.scorer import Metrics, Scorer
from capsnets.questions.scores import effective_patients, referred_share
from capsnets.targets.base import Ends, Row, SayScore, Target, Wording
from datamodules.discover.covariates import holds_numbers, numbers_in
from datamodules.labels import NumberLabels
from datamodules.manifest import Manifest

_STORED = {"stored": True}
_FIRST_SPREAD = 0.5  # A network whose logits are zero knows only the mean, and errs by about so much.
_SPREAD_RANGE = 3.0  # The log spread stays this near to its start, or rows that are learned by heart would drive it.
_MOST_DEVIATIONS = 12.0  # of a logarithm, whose exponential must stay finite
_LOG_SHARPNESS, _LOG_SHARPNESS_ALONE = -5.0, -1.0  # of the agreement, with a readout of the pose and without
_THIRDS = -0.43, 0.43  # of a standard normal distribution


def _estimates(questions: Questions) -> Estimates:
    (estimates,) = questions.values()
    assert isinstance(estimates, Estimates)
    return estimates


@dataclass(frozen=True)
class Number(Target):
    """Each fit standardises by its own training samples. That plays no part in whether two targets are the same."""

    centre: float = field(default=0.0, compare=False, metadata=_STORED)
    scale: float = field(default=1.0, compare=False, metadata=_STORED)
    is_logged: bool = field(default=False, compare=False, metadata=_STORED)

    kind = label_kind = "number"
    judged_by = "intervals"
    idle_options = "positive", "sensitivity", "specificity", "risk", "sets"
    idle_ood_scores = "max_probability", "evidence"
    has_probabilities = False
    is_signed = True
    data_options: ClassVar = {"target": kind}
    wording = Wording(
        noun="range",
        plural="values",
        having="with a value of",
        task="estimate",
        scaling="",
        flattened_to="",
        scored_for="",
        unknown="",
        lacking="",
        loss="the negative log-likelihood of a logistic distribution",
        answers="estimates",
        regression="linear regression",
        scores="Errors",
        sets="intervals",
        referred="if it is unfamiliar",
        mistakes="The largest errors",
        no_mistakes="Every label lies inside its interval.",
        doubt="standard deviation",
        statistics=(
            "We report the mean absolute error (MAE), the root mean squared error (RMSE), R² and the mean error, "
            "beside those of always predicting the mean of the samples that the model knew. The Bland-Altman limits of "
            "agreement are the mean error plus and minus 1.96 standard deviations."
        ),
        calibration=(
            "Each fold was calibrated on the predictions of the other folds. A scale and a power of the spreads were "
            "fitted on them, and a line through the estimates where that clearly helped. So were the threshold for "
            "unfamiliar images and conformal intervals for {:.0%} coverage, whose width is proportional to the spread "
            "and which count each patient once."
        ),
        further_calibration=" The interval of an unfamiliar image was widened.",
        pooling=(
            "For one answer a patient, the estimates and the spreads of their samples were averaged, and the "
            "intervals were calibrated anew on held-out patients."
        ),
    )
    monitors: ClassVar = {"accuracy": "nll"}
    main_scores = compared_scores = "mae", "rmse", "r2"
    leading_score = reviewed_score = "mae"
    further_shown = "bias", "baseline_mae", "interval_width"
    sections = ("agreement",)

    @classmethod
    def titled(cls, title: str = NumberLabels.title, **settings: Any) -> Self:
        return cls([title, f"spread of {title}"], **settings)

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        labels = manifest.labels
        assert isinstance(labels, NumberLabels)
        leads = manifest.leads if manifest.parts is None else manifest.leads_in("train")
        if not len(values := labels.values[leads]):  # Another site has no training samples.
            return cls.titled(labels.title)
        columns = [
            numbers_in(name, cells) for name, cells in manifest.covariates(leads).items() if holds_numbers(cells)
        ]
        is_logged = prefers_logarithm(values, columns)
        values = np.log(values) if is_logged else values
        return cls.titled(
            labels.title, centre=float(values.mean()), scale=float(values.std()) or 1.0, is_logged=is_logged
        )

    # Training

    def require_model(self, model: Classifier) -> None:
        if model.decoder is not None:
            raise ValueError("A decoder draws the image of a class, and a number has none. Pass model.decoder=false.")

    @torch.no_grad()
    def prepare(self, model: Classifier) -> None:
        """A capsule's pose says how much. The agreement of its votes starts as noise, which would drown that."""
        if isinstance(model, StemCapsNet):
            model.log_sharpness.clamp_(max=_LOG_SHARPNESS_ALONE if model.readout is None else _LOG_SHARPNESS)

    @property
    def multiplies_covariates(self) -> bool:
        return self.is_logged

    def _standardised(self, values: Tensor) -> Tensor:
        """A value that is not positive can only be among the held-out ones, where the scale is logarithmic."""
        if self.is_logged:
            values = values.log().nan_to_num(-math.inf).clamp_min(self.centre - _MOST_DEVIATIONS * self.scale)
        return (values - self.centre) / self.scale

    def _log_spread(self, logits: Tensor) -> Tensor:
        return math.log(_FIRST_SPREAD) + _SPREAD_RANGE * (logits[..., 1] / _SPREAD_RANGE).tanh()

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """The losses of capsules' activations are for classes, so the likelihood takes their weights too."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        errors = logits[..., 0] - self._standardised(labels.to(logits.dtype))
        return sum(weights.values()) * negative_log_likelihood(errors, self._log_spread(logits))

    def regressands(self, labels: Tensor) -> Tensor:
        values = self._standardised(labels.float())
        return torch.stack([values, torch.full_like(values, torch.nan)], 1)

    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        return torch.ones(len(self.names))

    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, None]:
        return logits, None

    def describe_weights(self, imbalance: str, by_frequency: bool) -> str:
        return ""

    def for_metrics(self, logits: Tensor) -> Tensor:
        return self.probabilities(logits)[:, 0]

    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        """The NLL is that of Laplace errors of one best size. It ranks as the MAE does, before any calibration."""
        table = pd.DataFrame(
            {"prediction": probabilities[:, 0].detach().cpu().double(), "label": labels.cpu().double()}
        )
        scores = EstimateScorer(Estimates(self.names, table, np.arange(len(table))), {}).scores()
        kept = {name: scores[name] for name in self.main_scores if name != "r2" or not math.isnan(scores[name])}
        return kept | {"nll": 1 + math.log(2 * scores["mae"] + 1e-30)}

    # Estimates and their calibration

    @property
    def questions(self) -> dict[str, Sequence[str]]:
        return {"": self.names}

    def comparable(self, logits: Tensor) -> Tensor:
        """Returns the value in the outcome's unit, and the log of its spread in that unit."""
        log_spread = self._log_spread(logits) + math.log(self.scale)
        if not self.is_logged:
            return torch.stack([self.centre + self.scale * logits[..., 0], log_spread], -1)
        log_value = self.centre + self.scale * logits[..., 0].clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return torch.stack([log_value.exp(), log_spread + log_value], -1)

    def mean_logits(self, logits: Tensor) -> Tensor:
        return logits.mean(0)

    def probabilities(self, logits: Tensor) -> Tensor:
        value, log_spread = self.comparable(logits).unbind(-1)
        return torch.stack([value, log_spread.exp()], -1)

    def logits(self, probabilities: Tensor) -> Tensor:
        value, spread = probabilities.unbind(-1)
        relative = spread / (_FIRST_SPREAD * self.scale * (value.clamp_min(1e-30) if self.is_logged else 1))
        bounded = (relative.log() / _SPREAD_RANGE).clamp(-1 + 1e-6, 1 - 1e-6)
        return torch.stack([self._standardised(value), _SPREAD_RANGE * bounded.atanh()], -1)

    def log_odds(self, logits: Tensor) -> Tensor:
        """A frame with a high value speaks no more for the answer than one with a low value."""
        return 0 * logits

    def explained_odds(self, logits: Tensor) -> Tensor:
        return logits

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [logits]

    def join_probabilities(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def clusters(self, labels: Tensor) -> Tensor:
        """They are the low, the middle and the high values."""
        standard = self._standardised(labels.float())
        return (standard > _THIRDS[0]).long() + (standard > _THIRDS[1]).long()

    def fit_scales(self, logits: Tensor, labels: Tensor, background: Background) -> tuple[float, Scales | None]:
        """The temperature is the factor by which a typical spread grows."""
        return fit_number_scales(logits, labels, background)

    # The table of predictions

    @property
    def columns(self) -> list[str]:
        return ["prediction", LOW, HIGH, SPREAD, BASELINE]

    @property
    def answer_columns(self) -> list[str]:
        measures = "aleatoric", "epistemic", "ood_score", "ood", "refer", "error", "reason", "familiarity"
        return ["prediction", LOW, HIGH, SPREAD, *measures]

    @property
    def probability_columns(self) -> list[str]:
        return ["prediction", SPREAD]

    @property
    def label_columns(self) -> list[str]:
        return ["label"]

    def answers_in(self, question: str, table: pd.DataFrame, units: np.ndarray) -> Estimates:
        return Estimates(self.names, table, units)

    def contrasts(self, questions: Questions) -> dict[str, pd.DataFrame]:
        return {}

    def split_table(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        return {"": table}

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        return tables[0]

    def decided_columns(self, probabilities: Tensor, labels: Tensor, rules: Sequence[Rule]) -> dict[str, Any]:
        return {"label": labels.numpy(), "prediction": probabilities[:, 0].numpy()}

    def leading(self, table: pd.DataFrame) -> np.ndarray:
        return np.zeros(len(table), int)

    @property
    def explained(self) -> Sequence[str]:
        return self.names[:1]

    def explained_in(self, row: Row, column: str) -> str:
        return self.names[0]

    def describe_heatmap(self, name: str) -> str:
        return "what raises (red) and what lowers (blue) the answer"

    def describe_heatmap_of_answer(self) -> str:
        return self.describe_heatmap(self.names[0])

    def describe_value(self, probability: float) -> str:
        return f"{probability:.4g}"

    def certainty(self, row: Row) -> float:
        return -float(row[SPREAD] or 0)

    def calls(self, row: Row) -> Iterator[tuple[str, bool]]:
        yield self.names[0], row["refer"]

    def describe_label(self, label: Tensor) -> str:
        return f"{float(label):.6g}"

    def describe_answer(self, row: Row) -> str:
        value, low, high = (amount(row[title], row[SPREAD]) for title in ("prediction", LOW, HIGH))
        return f"{value} ({low} to {high})"

    def describe_threshold(self, row: Row, positive: str | None) -> str:
        return ""

    def describe_mistake(self, row: Row) -> str:
        return f"Labelled {row['label']}; predicted {self.describe_answer(row)}"

    def describe_suspect(self, row: Row) -> str:
        return f"Labelled {row['label']}; looks like {amount(row['suggested'])}"

    def describe_doubt(self, row: Row) -> str:
        return f"Referred: {row['reason']}"

    # Scores and reports

    def ranks(self, order: Sequence[object] | None) -> None:
        if order is not None:
            raise ValueError("A number has no grades, so it takes no order. Leave eval.order out.")

    def scorer(
        self, questions: Questions, table: pd.DataFrame, ranks: Sequence[int] | None, ranked: np.ndarray | None
    ) -> Scorer:
        return EstimateScorer(_estimates(questions), referred_share(table))

    def patients_behind(self, questions: Questions, units: np.ndarray, ranks: Sequence[int] | None) -> Metrics:
        return {"accuracy": effective_patients(units)}

    def score_ends(self, questions: Questions, values: Metrics) -> dict[str, Ends]:
        """The imagined patient errs as much as any that was seen."""
        estimates = _estimates(questions)
        error, of_baseline = np.abs(estimates.errors), np.abs(estimates.baseline - estimates.labels)
        gains, variance = of_baseline - error, estimates.labels.var() or 1.0

        def of_squares(errors: np.ndarray) -> Ends:
            """A root changes at first as this line does."""
            root = float(np.sqrt(np.square(errors).mean())) or 1.0
            return Ends(root / 2, (root + errors.max() ** 2 / root) / 2, 0, math.inf)

        return {
            "mae": Ends(0, error.max(), 0, math.inf),
            "rmse": of_squares(error),
            "r2": Ends(1 - error.max() ** 2 / variance, 1, -math.inf, 1),
            "bias": Ends(-error.max(), error.max(), -math.inf, math.inf),
            "baseline_mae": Ends(0, of_baseline.max(), 0, math.inf),
            "baseline_rmse": of_squares(of_baseline),
            "mae_gain": Ends(min(0, gains.min()), max(0, gains.max()), -math.inf, math.inf),
            "interval_width": Ends(estimates.widths.min(), estimates.widths.max(), 0, math.inf),
        }

    def disagreements(self, first: Questions, second: Questions) -> Metrics:
        ours, theirs = _estimates(first), _estimates(second)
        gap = float(np.sqrt(np.square(ours.predicted - theirs.predicted).mean()))
        squares = np.square(ours.errors) - np.square(theirs.errors)
        r2 = float(np.sqrt(np.square(squares).mean()) / (ours.labels.var() or 1.0))
        return dict.fromkeys(["mae", "rmse", "bias", "mae_gain", "interval_width"], gap) | {"r2": r2}

    def further_scores(self, questions: Questions, table: pd.DataFrame, split: str) -> Metrics:
        estimates = _estimates(questions)
        errors = pd.Series(estimates.errors)
        scores = {
            "agreement_lower": errors.mean() - 1.96 * errors.std(),
            "agreement_upper": errors.mean() + 1.96 * errors.std(),
        }
        if "refer" in estimates.table:
            scores["mae_not_referred"] = errors.abs()[~estimates.table["refer"].to_numpy(bool)].mean()
        metrics = {f"{split}/{name}": float(value) for name, value in scores.items()}
        return metrics | ({"conformal/coverage": float(estimates.is_covered.mean())} if LOW in estimates.table else {})

    def scored_names(self, questions: Questions) -> set[str]:
        return set()

    def decision_score(self, decisions: Tensor, labels: Tensor) -> tuple[str, float]:
        return "r2", float(1 - (decisions - labels).square().mean() / labels.var(correction=0).clamp_min(1e-30))

    def contrast_names(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        return []

    def shown_contrasts(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        return []

    def describe_task(self, disease: str | None) -> str:
        return f"estimate “{self.names[0]}”"

    def describe_unscorable(self) -> str:
        return (
            "No row has a number both as its prediction and as its label. For classes, a predictions table needs a "
            "column p_NAME with the probability of each class."
        )

    def describe_head(self) -> str:
        text = ". Its two outputs were the centre and the spread of a logistic distribution of the standardised "
        logged = "logarithm of the outcome. Positive covariates entered by their logarithms too"
        chosen = ". Each fit chose between the plain and the logarithmic scale on its training samples"
        return text + (logged if self.is_logged else "outcome") + chosen

    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        coverage = Estimates(self.names, table, np.arange(len(table))).is_covered.mean()
        return (
            f"Its mean absolute error was {say('mae')}; always predicting the mean would give {say('baseline_mae')}. "
            f"R² was {say('r2')}. Each {unit} got an interval. Their mean width was "
            f"{amount(metrics['test/interval_width'])}, and {coverage:.1%} of them held the true value."
        )
