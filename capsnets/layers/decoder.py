"""The reconstruction decoder of Sabour, Frosst and Hinton (2017)."""

import torch
from torch import Tensor, nn


class Decoder(nn.Module):
    """Draws an image of `channels` x `size` x `size` from one class capsule."""

    def __init__(self, num_classes: int, dimensions: int, channels: int, size: int) -> None:
        super().__init__()
        self.channels, self.size = channels, size
        self.layers = nn.Sequential(
            nn.Linear(num_classes * dimensions, 512),
            nn.ReLU(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, channels * size * size),
            nn.Sigmoid(),
        )

    def forward(self, poses: Tensor, classes: Tensor) -> Tensor:
        """From poses [batch, classes, dimensions], of which all but `classes` [batch] are masked.

        For findings, `classes` are their marks [batch, findings].
        """
        chosen = (
            classes > 0 if classes.ndim == 2 else classes[:, None] == torch.arange(poses.shape[1], device=poses.device)
        )
        return self.layers((poses * chosen[..., None]).flatten(1)).view(-1, self.channels, self.size, self.size)

    def target(self, images: Tensor) -> Tensor:
        """Images at the size and in the channels that the decoder draws."""
        if images.shape[1] != self.channels:
            images = images.mean(1, keepdim=True)
        return images if images.shape[-1] == self.size else nn.functional.adaptive_avg_pool2d(images, self.size)
