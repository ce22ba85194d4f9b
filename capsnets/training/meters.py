"""The curves of a fit. They are summed on the device and logged once an epoch, since logging each step is slow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsnets.evaluation.metrics import basic_scores


class TrainingMeter:
    def __init__(self) -> None:
        self.totals = torch.zeros(3)  # this process's loss, correct answers and images

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        correct = (logits.argmax(1) == labels).sum()
        step = torch.stack([loss.detach() * len(labels), correct, torch.full_like(correct, len(labels))])
        self.totals = self.totals.to(step.device) + step

    def pop(self) -> dict[str, float]:
        loss, correct, images = self.totals.tolist()
        self.totals = torch.zeros(3)
        return {"loss": loss / images, "accuracy": correct / images} if images else {}


class ValidationMeter:
    def __init__(self) -> None:
        self.answers: list[tuple[Tensor, Tensor]] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.answers.append((logits.float().softmax(1), labels))

    def pop(self, classes: Sequence[str], processes: int) -> dict[str, float]:
        gathered = [[torch.cat(parts).cpu() for parts in zip(*self.answers, strict=True)]] * processes
        if processes > 1:
            torch.distributed.all_gather_object(gathered, gathered[0])
        self.answers = []
        probabilities, labels = (torch.cat(parts) for parts in zip(*gathered, strict=True))
        return basic_scores(probabilities, labels, classes)
