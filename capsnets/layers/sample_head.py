"""From the logits of frames to those of samples: pooling, covariates, and the findings' base rates."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from capsnets.layers.covariates import CovariateTerms
from capsnets.layers.pooling import Layout, Pooling
from capsnets.layers.sequences import SequenceComparison


class SampleHead(nn.Module):
    """A sample's logit is a weighted mean of its frames' logits, plus the terms of its sequences and covariates.

    The weights come from the network's mean weights, and serve every draw of them.
    """

    base_rates: Tensor | None  # the log-odds of each finding among the training samples
    is_fitted: Tensor

    def __init__(
        self,
        classes: int,
        pooling: Pooling | None,
        covariates: Mapping[str, Sequence[str] | None],
        findings: bool,
        comparison: SequenceComparison | None = None,
        is_stacked: bool = False,
    ) -> None:
        super().__init__()
        self.pooling, self.comparison, self.is_stacked = pooling, comparison, is_stacked
        self.sequences = comparison.sequences if comparison else 1
        self.covariates = CovariateTerms(covariates, classes) if covariates else None
        self.bias = nn.Parameter(torch.zeros(classes)) if findings else None
        self.register_buffer("base_rates", torch.zeros(classes) if findings else None)
        self.register_buffer("is_fitted", torch.tensor(False))

    @property
    def has_findings(self) -> bool:
        return self.base_rates is not None

    def log_weights(self, logits: Tensor, poses: Tensor | None, layout: Layout) -> Tensor:
        """[samples, frames, classes], from the frames' logits and class poses."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        arranged = logits.to(dtype)[layout.places]
        if self.pooling is None:
            return torch.zeros_like(arranged)
        return self.pooling(arranged, None if poses is None else poses.to(dtype)[layout.places], layout.mask)

    def design(self, like: Tensor, covariates: Tensor | None) -> Tensor | None:
        """Returns the columns that the covariates' term is linear in. Without `covariates`, they count as missing."""
        if self.covariates is None:
            return None
        missing = torch.full_like(like[:, :1], torch.nan).expand(-1, len(self.covariates.schema))
        return self.covariates.design(missing if covariates is None else covariates.to(like))

    def offsets(self, like: Tensor, covariates: Tensor | None) -> Tensor:
        """Returns what does not come from the frames."""
        offsets = torch.zeros_like(like)
        if self.base_rates is not None and self.bias is not None:
            offsets = offsets + self.base_rates + self.bias
        if self.covariates is not None:
            offsets = offsets + self.covariates.linear(self.design(like, covariates))
        return offsets

    def forward(
        self, logits: Tensor, poses: Tensor | None, layout: Layout, covariates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the samples' logits, and the `log_weights` of their frames."""
        log_weights = self.log_weights(logits, poses, layout)
        pooled = layout.weighted(logits, log_weights) + self.offsets(log_weights[:, 0], covariates)
        if self.comparison is not None:
            pooled = pooled + self.comparison(logits, poses, log_weights, layout)
        return pooled, log_weights
