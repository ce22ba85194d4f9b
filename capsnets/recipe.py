"""How a model is trained: its loss, optimiser and schedules."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice, require_number
from capsnets.layers.stochastic import Matrices
from capsnets.losses import margin_loss, spread_loss
from capsnets.models import Classifier, Output
from capsnets.muon import MuonAdamW


def total_kl(model: nn.Module) -> Tensor | None:
    """The KL of the model's weight posterior in nats, if it has one."""
    terms = [module.kl() for module in model.modules() if isinstance(module, Matrices) and module.varies]
    return torch.stack(terms).sum() if terms else None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Schedules are functions of `progress`, the fraction of the run that is done, so they fit any length."""

    lr: float = 3e-3
    weight_decay: float = 0.0
    muon: float = 0.0
    schedule: str = "cosine"
    warmup: float = 0.1
    nll: float = 1.0
    spread: float = 0.0
    margin: float = 0.0
    reconstruction: float = 0.0005
    kl: float = 0.01
    kl_warmup: float = 0.2

    def __post_init__(self) -> None:
        require_number("recipe.lr", self.lr, above=0)
        require_choice("recipe.schedule", self.schedule, ("cosine", "linear", "constant"))
        require_number("recipe.warmup", self.warmup, least=0, below=1)
        for name in "weight_decay", "muon", "nll", "spread", "margin", "reconstruction", "kl", "kl_warmup":
            require_number(f"recipe.{name}", getattr(self, name), least=0)
        if not (self.nll or self.spread or self.margin):
            raise ValueError("Nothing would teach the classes: set recipe.nll, recipe.spread or recipe.margin above 0.")

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """AdamW, with Muon for hidden convolutions if `muon` is set.

        Biases, normalisation, posterior scales and Gabor parameters are not decayed.
        """
        filters: list[Tensor] = []
        decayed: list[Tensor] = []
        others: list[Tensor] = []
        for name, parameter in model.named_parameters():
            is_matrix = parameter.ndim > 1 and name.rpartition(".")[2] in ("weight", "mean")
            is_hidden_filter = name.endswith("weight") and parameter.ndim == 4 and parameter.shape[1] > 3
            if self.muon and is_hidden_filter and parameter.shape[2] > 1:
                filters.append(parameter)
            else:
                (decayed if is_matrix else others).append(parameter)
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
        if filters:
            groups.append({"params": filters, "muon": self.muon})
            # Not fused: a fused optimiser is handed gradients that mixed precision has yet to unscale.
            return MuonAdamW(groups, lr=self.lr, weight_decay=self.weight_decay, foreach=True)
        return torch.optim.AdamW(groups, lr=self.lr, weight_decay=self.weight_decay, fused=True)

    def learning_rate(self, progress: float) -> float:
        if self.schedule == "constant":
            return self.lr
        if progress < self.warmup:
            return self.lr * progress / self.warmup
        decay = min(1, (progress - self.warmup) / (1 - self.warmup))
        return self.lr * (1 - decay if self.schedule == "linear" else (1 + math.cos(math.pi * decay)) / 2)

    def kl_weight(self, progress: float) -> float:
        return self.kl * min(1, progress / self.kl_warmup) if self.kl_warmup else self.kl

    def data_loss(self, model: Classifier, output: Output, images: Tensor, labels: Tensor, progress: float) -> Tensor:
        """Everything but the KL, for each image."""
        terms = []
        if self.nll:
            terms.append(self.nll * nn.functional.cross_entropy(output.logits, labels, reduction="none"))
        if self.spread:
            terms.append(self.spread * spread_loss(output.activations, labels, 0.2 + 0.7 * progress))
        if self.margin:
            terms.append(self.margin * margin_loss(output.activations, labels))
        if self.reconstruction and model.decoder is not None:
            error = model.decoder(output.poses, labels) - model.decoder.target(model.mask(images))
            terms.append(self.reconstruction * error.square().sum((1, 2, 3)))
        return sum(terms[1:], terms[0])
