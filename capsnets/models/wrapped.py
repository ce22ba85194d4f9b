"""Any module from images to logits, as a `Classifier`."""

import torch
from torch import Tensor, nn

from capsnets.models.base import Classifier, Input, Output


def channels_taken(network: nn.Module) -> int | None:
    """Returns 1 or 3 if the network shows which it takes. A grey scan is then repeated for a network of colours."""
    first = next((layer for layer in network.modules() if list(layer.parameters(recurse=False))), None)
    return first.in_channels if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3) else None


class _UsualStrides(nn.Module):
    """Our networks get their images with the channels last in memory, on which a user's `view` would fail."""

    def forward(self, images: Tensor) -> Tensor:
        return images.clone(memory_format=torch.contiguous_format)


class WrappedModule(Classifier):
    """The whole network is the stem, so that the density of familiar images reads its feature maps."""

    def __init__(self, network: nn.Module, input: Input, num_classes: int) -> None:
        super().__init__(input, num_classes)
        if not isinstance(network, nn.Module) or not list(network.parameters()):
            raise ValueError(f"A model must be a torch.nn.Module with weights, and a {type(network).__name__} is not.")
        self.stem = nn.Sequential(_UsualStrides(), network)
        self._require_logits()

    @property
    def network(self) -> nn.Module:
        return self.stem.get_submodule("1")

    @torch.no_grad()
    def _require_logits(self) -> None:
        name, shape = type(self.network).__name__, [2, self.input.channels, self.input.size, self.input.size]
        try:
            logits = self.eval().encode(torch.zeros(shape, device=next(self.parameters()).device))
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise ValueError(
                f"{name} does not take images of the shape {shape} ({error}). Set the data's image_size and channels, "
                "as in ImageDataModule(DataOptions(image_size=224, channels=3), data=...)."
            ) from error
        finally:
            self.train()
        self.has_one_output = isinstance(logits, Tensor) and logits.shape in ((2,), (2, 1)) and self.num_classes == 2
        if not (self.has_one_output or (isinstance(logits, Tensor) and logits.shape == (2, self.num_classes))):
            found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"{name} gives {found} for 2 images. Make it give a tensor [2, {self.num_classes}], with a logit for "
                "each class."
            )

    @property
    def convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]

    def last_convolution(self) -> nn.Module:
        if not self.convolutions:
            raise ValueError("grad_cam needs a convolution, and this model has none. Choose another method.")
        return self.convolutions[-1]

    def classify(self, features: Tensor) -> Output:
        if self.has_one_output:  # It gives a number, whose spread is then the same for all images.
            features = nn.functional.pad(features.reshape(-1, 1), (0, 1))
        return Output(features, features.softmax(-1), None, {})
