"""What a sample's covariates add to its logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 5.0  # a mistyped age must not decide the answer


class CovariateTerms(nn.Module):
    """A linear term for each class, from covariates [samples, count] that are numbers or places of categories.

    Each covariate also has an indicator for a missing value, which is NaN.
    """

    centre: Tensor
    scale: Tensor
    is_logged: Tensor

    def __init__(self, schema: Mapping[str, Sequence[str] | None], classes: int) -> None:
        super().__init__()
        self.schema = schema
        self.linear = nn.Linear(
            sum(1 + (1 if categories is None else len(categories)) for categories in schema.values()), classes
        )
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.register_buffer("centre", torch.zeros(len(schema)))
        self.register_buffer("scale", torch.ones(len(schema)))
        self.register_buffer("is_logged", torch.zeros(len(schema)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state_dict.setdefault(f"{prefix}is_logged", torch.zeros(len(self.schema)))  # Formats 4 to 6 took no logarithm.
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def standardise_as(self, values: Tensor, multiplies: bool = False) -> None:
        """If the covariates multiply the answer, those that are always positive enter by their logarithm."""
        self.is_logged.copy_(~(values <= 0).any(0) & multiplies)
        self.centre.copy_(values.nanmean(0).nan_to_num())
        deviation = (values - self.centre).square().nanmean(0).sqrt().nan_to_num()
        self.scale.copy_(torch.where(deviation > 0, deviation, 1))

    def design(self, values: Tensor) -> Tensor:
        """Returns the columns that the term is linear in."""
        is_missing, centre = values.isnan(), self.centre.clamp_min(1e-20)
        # A log-normal quantity with this mean and standard deviation has that deviation of its logarithm.
        log_scale = (self.scale / centre).clamp_max(1e6).square().log1p().sqrt()
        logged = (values / centre).clamp(1e-20, 1e20).log() / log_scale
        standard = torch.where(self.is_logged > 0, logged, (values - self.centre) / self.scale)
        standard = torch.where(is_missing, 0, standard).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        columns = [is_missing]
        for at, categories in enumerate(self.schema.values()):
            if categories is None:
                columns.append(standard[:, at : at + 1])
            elif categories:
                columns.append(values[:, at : at + 1] == torch.arange(len(categories), device=values.device))
        return torch.cat([column.to(values.dtype) for column in columns], 1)

    def forward(self, values: Tensor) -> Tensor:
        return self.linear(self.design(values))
