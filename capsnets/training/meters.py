"""The curves of a fit. They are summed on the device and logged once an epoch, since logging each step is slow."""

import torch
from torch import Tensor

from capsnets.targets import Target


class TrainingMeter:
    def __init__(self) -> None:
        self.totals = torch.zeros(3)  # this process's loss, correct answers and labels

    def add(self, target: Target, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        """The loss is shown for one label, as the validation NLL is."""
        correct = target.correct_answers(logits, labels)
        step = torch.stack([loss.detach() * len(labels), correct, torch.full_like(correct, labels.numel())])
        self.totals = self.totals.to(step.device) + step

    def pop(self, target: Target) -> dict[str, float]:
        loss, correct, labels = self.totals.tolist()
        self.totals = torch.zeros(3)
        totals = {"loss": loss} | ({"accuracy": correct} if "accuracy" in target.main_scores else {})
        return {name: total / labels for name, total in totals.items() if labels}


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
        return target.validation_scores(target.probabilities(logits), labels)
