"""The curves of a fit. They are summed on the device and logged once an epoch, since logging each step is slow."""

import torch
from torch import Tensor

from capsnets.evaluation.metrics import validation_scores
from capsnets.targets import Target


class TrainingMeter:
    def __init__(self) -> None:
        self.totals = torch.zeros(3)  # this process's loss, correct answers and images
        self.has_accuracy = True

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        # Findings have no one accuracy, and their loss is shown for one finding, as their validation NLL is.
        self.has_accuracy = labels.ndim == 1
        correct = (logits.argmax(1) == labels).sum() if self.has_accuracy else labels.new_zeros(())
        step = torch.stack([loss.detach() * len(labels), correct, torch.full_like(correct, labels.numel())])
        self.totals = self.totals.to(step.device) + step

    def pop(self) -> dict[str, float]:
        loss, correct, images = self.totals.tolist()
        self.totals = torch.zeros(3)
        totals = {"loss": loss, "accuracy": correct} if self.has_accuracy else {"loss": loss}
        return {name: total / images for name, total in totals.items() if images}


class ValidationMeter:
    def __init__(self) -> None:
        self.answers: list[tuple[Tensor, Tensor]] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.answers.append((logits.float(), labels))

    def pop(self, target: Target, processes: int) -> dict[str, float]:
        gathered = [[torch.cat(parts).cpu() for parts in zip(*self.answers, strict=True)]] * processes
        if processes > 1:
            torch.distributed.all_gather_object(gathered, gathered[0])
        self.answers = []
        logits, labels = (torch.cat(parts) for parts in zip(*gathered, strict=True))
        return validation_scores(target.probabilities(logits), labels, target)
