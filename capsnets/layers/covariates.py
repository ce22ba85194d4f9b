"""What a sample's covariates add to its logits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 5.0  # a mistyped age must not decide the answer


class CovariateTerms(nn.Module):
    """A linear term for each class, from covariates [samples, count] that are numbers or places of categories.

    Each covariate also has an indicator for a missing value, which is NaN.
    """

    centre: Tensor
    scale: Tensor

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

    def standardise_as(self, values: Tensor) -> None:
        self.centre.copy_(values.nanmean(0).nan_to_num())
        deviation = (values - self.centre).square().nanmean(0).sqrt().nan_to_num()
        self.scale.copy_(torch.where(deviation > 0, deviation, 1))

    def forward(self, values: Tensor) -> Tensor:
        is_missing = values.isnan()
        standard = torch.where(is_missing, 0, (values - self.centre) / self.scale)
        standard = standard.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        columns = [is_missing]
        for at, categories in enumerate(self.schema.values()):
            if categories is None:
                columns.append(standard[:, at : at + 1])
            elif categories:
                columns.append(values[:, at : at + 1] == torch.arange(len(categories), device=values.device))
        return self.linear(torch.cat([column.to(values.dtype) for column in columns], 1))
