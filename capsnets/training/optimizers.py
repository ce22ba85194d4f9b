"""Muon (Jordan et al., 2024) for convolution filters and transformation matrices, beside AdamW for the rest.

PyTorch's own Muon takes only 2-D parameters, and works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.layers.backbone import Backbone

_MOMENTUM = 0.9
_QUINTIC = 3.4445, -4.775, 2.0315  # the authors' coefficients; five rounds bring singular values to about 0.7-1.2


def orthogonalise(filters: Tensor) -> Tensor:
    """Filters as the rows of a matrix whose singular values are all near one, by Newton-Schulz iteration."""
    matrix = filters.flatten(1)
    matrix = matrix / (matrix.norm() + 1e-7)
    linear, cubic, quintic = _QUINTIC
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix.view_as(filters)


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """The same for [children, parents, 4, 4], which together map a row of each child's pose to one of each parent's."""
    children, parents = matrices.shape[:2]
    whole = matrices.permute(1, 3, 0, 2).reshape(4 * parents, 4 * children)
    whole = orthogonalise(whole) if parents <= children else orthogonalise(whole.T).T
    return whole.reshape(parents, 4, children, 4).permute(2, 0, 3, 1)


class MuonAdamW(torch.optim.AdamW):
    """A parameter group with the key `muon` takes orthogonalised steps, at that multiple of its rate."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Mixed precision would hand a fused optimiser scaled gradients, and leave it to skip those that overflowed.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        for group in groups:
            if "muon" in group:
                self._step_filters(group)
        self.param_groups = [group for group in groups if "muon" not in group]
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    def _step_filters(self, group: dict[str, Any]) -> None:
        rate = group["lr"] * group["muon"]
        straighten = orthogonalise_matrices if group.get("of_capsules") else orthogonalise
        for filters in group["params"]:
            if filters.grad is None:
                continue
            state = self.state[filters]
            if not state:  # AdamW looks for `step` in every state that it loads
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(filters))
            momentum = state["momentum"].lerp_(filters.grad, 1 - _MOMENTUM)
            direction = straighten(filters.grad.lerp(momentum, _MOMENTUM))
            filters.mul_(1 - rate * group["weight_decay"]).sub_(direction, alpha=rate)


def _with_own_rate(groups: list[dict[str, Any]], part: nn.Module, lr: float) -> list[dict[str, Any]]:
    parameters_of_part = set(part.parameters())
    rest = [group | {"params": [p for p in group["params"] if p not in parameters_of_part]} for group in groups]
    return rest + [
        group | {"params": [p for p in group["params"] if p in parameters_of_part], "lr": lr} for group in groups
    ]


def adamw(
    model: nn.Module,
    lr: float,
    weight_decay: float,
    muon: float,
    fused: bool,
    stem_rate: float = 1.0,
    matrix_muon: float = 0.0,
) -> torch.optim.Optimizer:
    """Biases, normalisation, posterior scales and Gabor parameters are not decayed."""
    filters: list[Tensor] = []
    matrices: list[Tensor] = []
    decayed: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and name.rpartition(".")[2] in ("weight", "mean")
        is_hidden_filter = name.endswith("weight") and parameter.ndim == 4 and parameter.shape[1] > 3
        if muon and is_hidden_filter and parameter.shape[2] > 1:
            filters.append(parameter)
        elif matrix_muon and name.endswith("matrices.mean"):
            matrices.append(parameter)
        else:
            (decayed if is_matrix else others).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    if filters:
        groups.append({"params": filters, "muon": muon})
    if matrices:
        groups.append({"params": matrices, "muon": matrix_muon, "of_capsules": True})
    elif matrix_muon:
        raise ValueError("recipe.matrix_muon is for matrix capsules, and this model has none. Leave it out.")
    stem = getattr(model, "stem", None)
    if isinstance(stem, Backbone):
        stem_rate *= stem.rate
    if stem_rate != 1:
        groups = _with_own_rate(groups, model.get_submodule("stem"), lr * stem_rate)
    kind = MuonAdamW if filters or matrices else torch.optim.AdamW
    return kind(groups, lr=lr, weight_decay=weight_decay, fused=fused, foreach=None if fused else True)
