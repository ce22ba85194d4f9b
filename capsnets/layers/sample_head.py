"""From the logits of frames to those of samples: pooling, covariates, and the findings' base rates."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from capsnets.layers.covariates import CovariateTerms
from capsnets.layers.pooling import Layout, Pooling


class SampleHead(nn.Module):
    """A sample's logit is a weighted mean of its frames' logits, plus its covariates' term.

    The weights come from the network's mean weights, and serve every draw of them.
    """

    base_rates: Tensor | None  # the log-odds of each finding among the training samples
    is_fitted: Tensor

    def __init__(
        self, classes: int, pooling: Pooling | None, covariates: Mapping[str, Sequence[str] | None], findings: bool
    ) -> None:
        super().__init__()
        self.pooling = pooling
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

    def offsets(self, like: Tensor, covariates: Tensor | None) -> Tensor:
        """What does not come from the frames. Without `covariates`, they count as missing."""
        offsets = torch.zeros_like(like)
        if self.base_rates is not None and self.bias is not None:
            offsets = offsets + self.base_rates + self.bias
        if self.covariates is not None:
            missing = torch.full_like(like[:, :1], torch.nan).expand(-1, len(self.covariates.schema))
            offsets = offsets + self.covariates(missing if covariates is None else covariates.to(like))
        return offsets

    def forward(self, logits: Tensor, log_weights: Tensor, layout: Layout, covariates: Tensor | None = None) -> Tensor:
        """From logits [..., frames, classes] to [..., samples, classes]."""
        pooled = (log_weights.exp() * logits[..., layout.places, :]).sum(-2)
        return pooled + self.offsets(log_weights[:, 0], covariates)
