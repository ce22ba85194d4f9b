"""What every model offers to training, uncertainty and explanation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice
from capsnets.layers.decoder import Decoder
from capsnets.layers.parts_head import Heads
from capsnets.layers.pooling import Layout
from capsnets.layers.sample_head import SampleHead
from capsnets.layers.stochastic import sampling

REGIONS = ("all", "border", "centre")


class Input(NamedTuple):
    channels: int
    size: int


class Output(NamedTuple):
    logits: Tensor  # [batch, classes]
    activations: Tensor  # [batch, classes]: how present each class is, for the spread and margin losses
    poses: Tensor | None  # [batch, classes, dimensions], if the model has class capsules
    layers: dict[str, tuple[Tensor, ...]]  # hidden layers in order, as tensors [batch, height, width, ...]
    heads: Heads | None = None  # what `logits` are mixed from, if the model has two heads


def border_mask(size: int) -> Tensor:
    """True on the outer eighth of each side: 4 pixels of 32."""
    inner = torch.arange(size).minimum(torch.arange(size).flip(0)) >= max(1, round(size / 8))
    return ~(inner[:, None] & inner)


class Classifier(nn.Module):
    """A deterministic `stem`, then `classify`, which may sample weights. Subclasses define both."""

    stem: nn.Module
    decoder: Decoder | None
    sample_head: SampleHead | None  # for samples of several frames, covariates and findings
    visible: Tensor | None
    takes_half_precision = False  # whether `classify` widens cached features itself

    def __init__(self, input: Input, num_classes: int) -> None:
        super().__init__()
        self.input, self.num_classes = input, num_classes
        self.spec: dict[str, Any] = {}  # the arguments of `create_model`, for checkpoints
        self.classes = [str(index) for index in range(num_classes)]
        self.target: str | dict[str, Any] | None = None  # `Target.stored`, where a fit has chosen one
        self.decoder = None
        self.sample_head = None
        self.register_buffer("visible", None, persistent=False)

    @property
    def has_grid(self) -> bool:
        """Whether the stem is a backbone that gives its depths on one fine grid. Each pass of it is slow."""
        return bool(getattr(self.stem, "has_grid", False))

    def restrict_to(self, region: str) -> None:
        """Show the model only the images' border or centre, as a control for shortcuts."""
        require_choice("region", region, REGIONS)
        border = border_mask(self.input.size).to(next(self.parameters()).device)
        self.visible = {"all": None, "border": border, "centre": ~border}[region]

    def separate_classes(self) -> None:
        """Called where the classes are findings, of which an image may have several."""

    def suit_samples(self) -> None:
        """Called once the model has its `sample_head`."""

    def mask(self, images: Tensor) -> Tensor:
        return images if self.visible is None else images * self.visible

    def encode(self, images: Tensor) -> Tensor:
        channels, size = self.input
        if images.ndim != 4 or images.shape[1:] != (channels, size, size) or not images.is_floating_point():
            raise ValueError(
                f"This model takes floats in [0, 1] of shape [batch, {channels}, {size}, {size}], not {images.dtype} "
                f"{list(images.shape)}. Convert the images, or create it with other in_channels and image_size."
            )
        # Channels-last strides make convolutions faster. `contiguous` would not set them for one channel.
        pixels = self.mask(images).permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
        return self.stem(pixels.permute(0, 3, 1, 2))

    def classify(self, features: Tensor) -> Output:
        raise NotImplementedError

    def sample(self, features: Tensor, samples: int, seed: int) -> Tensor:
        """Logits [samples, batch, classes], with the same draws for every image."""
        with sampling(self, seed):
            return torch.stack([self.classify(features).logits for _ in range(samples)])

    def pooled(self, frames: Output, layout: Layout, covariates: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the logits of the samples, and the log weights [samples, frames, classes] of their frames."""
        if self.sample_head is None:
            return frames.logits, torch.zeros_like(frames.logits)[:, None]
        return self.sample_head(frames.logits, frames.poses, layout, covariates)

    def run(self, images: Tensor) -> Output:
        return self.classify(self.encode(images))

    def forward(self, images: Tensor) -> Tensor:
        """Each image is a sample of its own, with no covariates."""
        output = self.run(images)
        return output.logits if self.sample_head is None else self.pooled(output, Layout.singles(images), None)[0]

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


def stem_owners(models: Sequence[Classifier]) -> list[int]:
    """For each member of an ensemble, the first one with its stem. Ask before tracing, which hides what is shared."""
    stems = [model.stem for model in models]
    return [stems.index(stem) for stem in stems]
