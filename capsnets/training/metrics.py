"""The curves of a fit, kept by torchmetrics. They are logged once an epoch, since logging each step is slow."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn
from torchmetrics import Metric, SumMetric
from torchmetrics.utilities import dim_zero_cat

from capsnets.questions.scorer import prefixed
from capsnets.targets import Target, target_of
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset


def _is_alone() -> bool:
    return False


def count_once(metric: Metric, loader: Any) -> None:
    """Our loader gives each process all the images, so gathering their answers would count each one again."""
    for part in metric.modules() if isinstance(loader, Subset) else ():
        if isinstance(part, Metric):
            part.distributed_available_fn = _is_alone


class TrainingMeans(nn.Module):
    """These are of this process's batches. The loss is shown for one label, as the validation NLL is."""

    def __init__(self) -> None:
        super().__init__()
        # A search for NaN would make the host wait for the device. Without it, `MeanMetric` ignores its weights.
        self.loss, self.correct = (SumMetric(nan_strategy="disable", sync_on_compute=False) for _ in range(2))
        self.labels = 0

    def update(self, target: Target, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        self.loss.update(loss.detach() * len(labels))
        self.correct.update(target.correct_answers(logits, labels))
        self.labels += labels.numel()

    def totals(self) -> Tensor:
        """Returns the sums of the loss, the correct answers and the labels, as last.ckpt keeps them."""
        return torch.tensor([float(self.loss.sum_value), float(self.correct.sum_value), self.labels])

    def restore(self, totals: Tensor) -> None:
        loss, correct, labels = totals.tolist()
        self.loss.update(loss)
        self.correct.update(correct)
        self.labels = int(labels)

    def pop(self, target: Target) -> dict[str, float]:
        sums = {"loss": self.loss} | ({"accuracy": self.correct} if "accuracy" in target.main_scores else {})
        means = {name: float(total.compute()) / self.labels for name, total in sums.items() if self.labels}
        self.loss.reset()
        self.correct.reset()
        self.labels = 0
        return means


class TargetScores(Metric):
    """The target's own formulas choose the best weights, so that the curves and the reports agree."""

    full_state_update = False
    logits: list[Tensor]
    labels: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, target: Target, logits: Tensor, labels: Tensor) -> None:
        self.target = target
        self.logits.append(logits)
        self.labels.append(labels)

    def compute(self) -> dict[str, float]:
        logits, labels = (dim_zero_cat(state).cpu() for state in (self.logits, self.labels))
        return self.target.validation_scores(self.target.probabilities(logits), labels)


def _numbers(name: str, value: Any, classes: Sequence[str]) -> dict[str, float]:
    if isinstance(value, Mapping):
        parts = (_numbers(f"{name}/{key}", item, classes) for key, item in value.items())
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(value, Tensor) and value.numel() == 1:
        return {name: float(value)}
    if isinstance(value, Tensor) and value.shape == (len(classes),):
        return prefixed(name, dict(zip(classes, value.tolist(), strict=True)))
    raise ValueError(f"The metric {name} must give one number, or one for each class. Choose another.")


class MoreMetrics(Callback):
    """Logs the user's metrics at each validation. They are given the probabilities and the labels."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        for name, metric in metrics.items():
            if not isinstance(metric, Metric):
                raise ValueError(f"metrics.{name} is not a metric. Give one of torchmetrics.")
        self.metrics = {name: metric.clone() for name, metric in metrics.items()}

    def _update(self, target: Target, logits: Tensor, labels: Tensor) -> None:
        probabilities = target.for_metrics(logits)
        for name, metric in self.metrics.items():
            takes_second_class = type(metric).__name__.startswith("Binary") and probabilities.shape == (
                *labels.shape,
                2,
            )
            try:
                metric.update(probabilities[:, 1] if takes_second_class else probabilities, labels)
            except (ValueError, RuntimeError, TypeError) as error:
                raise ValueError(f"The metric {name} does not fit these labels. Correct it: {error}") from None

    def _pop(self, target: Target) -> dict[str, float]:
        scores: dict[str, float] = {}
        for name, metric in self.metrics.items():
            scores |= _numbers(name, metric.compute(), target.names)
            metric.reset()
        return scores

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        """They are tried on blank answers, so that a mistake does not wait for the first validation."""
        target, val = target_of(module.model), trainer.datamodule.subset("val")  # type: ignore[attr-defined]
        logits = torch.zeros(val.size, module.model.num_classes)
        for name in self.metrics.keys() & target.validation_scores(target.probabilities(logits), val.labels).keys():
            raise ValueError(f"val/{name} is logged already. Give the metric another name.")
        for metric in self.metrics.values():
            count_once(metric.to(module.device), val)
            metric.reset()
        self._update(target, logits.to(module.device), val.labels.to(module.device))
        self._pop(target)

    def on_validation_batch_end(self, trainer: Trainer, module: Any, logits: Any, batch: Any, *_: Any) -> None:
        self._update(target_of(module.model), logits, Batch.of(batch).labels)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log_dict(prefixed("val", self._pop(target_of(module.model))))
