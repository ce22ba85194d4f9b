"""Batch normalisation that also trains on a batch of one."""

from torch import Tensor, nn


class BatchNorm(nn.BatchNorm1d):
    """Normalises the last axis over all the others. A single row has no spread, so it gets the running statistics."""

    def forward(self, values: Tensor) -> Tensor:
        rows = values.reshape(-1, values.shape[-1])
        if self.training and len(rows) > 1:
            return super().forward(rows).view_as(values)
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(rows, *statistics, self.weight, self.bias, eps=self.eps).view_as(values)
