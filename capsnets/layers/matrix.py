"""Layers of matrix capsules: a 4x4 pose and an activation each."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice, require_count
from capsnets.devices import full_precision
from capsnets.kernels import BACKENDS, Kernel
from capsnets.kernels.windows import Windows, cast_votes
from capsnets.layers.backend import choose_kernel
from capsnets.layers.folding import is_worth_folding, project_and_normalise
from capsnets.layers.stochastic import Matrices
from capsnets.norm import BatchNorm, BatchNorm2d
from capsnets.routing import Routing, VMGRouting
from capsnets.routing.rule import Parents

log = logging.getLogger("capsnets.backend")


class Capsules(NamedTuple):
    poses: Tensor  # [batch, height, width, types, 16]; class capsules have no height and width
    logits: Tensor  # [batch, height, width, types]

    @property
    def activations(self) -> Tensor:
        return self.logits.sigmoid()


class PrimaryCapsules(nn.Module):
    """A 1x1 convolution from feature maps [batch, channels, height, width] to capsules."""

    def __init__(self, in_channels: int, types: int) -> None:
        super().__init__()
        self.poses = nn.Sequential(nn.Conv2d(in_channels, 16 * types, 1, bias=False), BatchNorm2d(16 * types))
        self.logits = nn.Sequential(nn.Conv2d(in_channels, types, 1, bias=False), BatchNorm2d(types))

    def forward(self, features: Tensor) -> Capsules:
        if is_worth_folding(features, [self.poses, self.logits]):
            poses, logits = project_and_normalise(features, [self.poses, self.logits])
        else:
            poses, logits = (block(features).permute(0, 2, 3, 1) for block in (self.poses, self.logits))
        return Capsules(poses.unflatten(-1, (-1, 16)), logits)


class RoutedCapsules(nn.Module):
    """What convolutional and class capsules share: votes, routing on a backend, and activation."""

    def __init__(
        self,
        matrices: int,
        in_types: int,
        out_types: int,
        routing: Callable[[int], Routing],
        init_scale: float,
        posterior_scale: float | None,
        backend: str,
    ) -> None:
        super().__init__()
        require_choice("backend", backend, BACKENDS)
        self.in_types, self.backend = in_types, backend
        self.matrices = Matrices(matrices, out_types, init_scale, posterior_scale)
        self.routing = routing(out_types)
        self._announced = ""

    def windows(self, height: int, width: int) -> Windows:
        raise NotImplementedError

    def shift(self, windows: Windows) -> Tensor | None:
        """What to add to the last column of each child's votes."""
        return None

    def transforms(self, windows: Windows) -> tuple[Tensor, Tensor | None]:
        """A matrix for each child of a window and each parent, and the shift."""
        return windows.tiled(self.matrices()), self.shift(windows)

    @property
    def is_fused(self) -> bool:
        """Whether a kernel routes it, on the device and in the precision that its matrices have now."""
        mean = self.matrices.mean
        is_fusable = self.routing.is_planned and self.routing.plan(1.0) is not None
        return choose_kernel(self.backend, mean.device, mean.dtype, is_fusable)[0] is not None

    def _kernel(self, poses: Tensor, fusable: bool) -> Kernel | None:
        kernel, message = choose_kernel(self.backend, poses.device, poses.dtype, fusable)
        if not torch.compiler.is_compiling() and message != self._announced:
            log.info(message)
            self._announced = message
        return kernel

    def route(
        self, children: Capsules, with_responsibilities: bool = False, draws: Tensor | None = None
    ) -> tuple[Parents, Tensor, Windows]:
        """The fitted parents and their logits, with one row for each window of each image.

        `draws` stands in for the layer's matrices: one draw, or several, which the images take in turn. On the Numba
        kernel, their number is a multiple of its lanes.
        """
        if children.poses.ndim != 5 or children.poses.shape[3:] != (self.in_types, 16):
            raise ValueError(
                f"This layer takes poses [batch, height, width, {self.in_types}, 16], not {list(children.poses.shape)}."
            )
        windows = self.windows(*children.poses.shape[1:3])
        fan_in = windows.height * windows.width * self.in_types / (windows.places * self.routing.types)
        # Sums of squares need float32 at least, whatever autocast made of the input.
        dtype = torch.promote_types(children.poses.dtype, torch.float32)
        with full_precision(children.poses.device):
            poses = children.poses.flatten(1, 3).to(dtype)
            activations = children.logits.flatten(1).to(dtype).sigmoid()
            weight = (self.matrices() if draws is None else draws).to(dtype)
            shift = self.shift(windows)
            plan = self.routing.plan(fan_in) if self.routing.is_planned else None
            kernel = self._kernel(poses, plan is not None)
            if kernel is not None and plan is not None:
                parents = kernel(poses, activations, weight, shift, windows, plan, with_responsibilities)
            else:
                seen = activations[:, windows.children(poses.device)].flatten(0, 1)
                parents = self.routing.fit(cast_votes(poses, weight, shift, windows), seen, windows.normalise, fan_in)
            return parents, self.routing.activate(parents, fan_in), windows


class ConvCapsules(RoutedCapsules):
    """Routes each `kernel_size` window of children, without padding, to `out_types` parents."""

    def __init__(
        self,
        in_types: int,
        out_types: int,
        kernel_size: int = 3,
        stride: int = 1,
        routing: Callable[[int], Routing] = VMGRouting,
        *,
        normalise_poses: bool = True,
        init_scale: float = 0.01,
        posterior_scale: float | None = None,
        backend: str = "auto",
    ) -> None:
        require_count("kernel_size", kernel_size)
        require_count("stride", stride)
        super().__init__(kernel_size**2 * in_types, in_types, out_types, routing, init_scale, posterior_scale, backend)
        self.kernel_size, self.stride = kernel_size, stride
        self.norm = BatchNorm(16 * out_types, affine=False) if normalise_poses else nn.Identity()

    def windows(self, height: int, width: int) -> Windows:
        if min(height, width) < self.kernel_size:
            raise ValueError(f"A {height}x{width} grid of capsules is smaller than the kernel. Use larger images.")
        kernel = self.kernel_size, self.kernel_size
        return Windows(height, width, self.in_types, kernel, self.stride, self.routing.overlapping)

    def arrange(self, parents: Parents, logits: Tensor, windows: Windows) -> Capsules:
        shape = -1, *windows.grid, self.routing.types
        return Capsules(self.norm(parents.mean.flatten(1)).reshape(*shape, 16), logits.reshape(shape))

    def forward(self, children: Capsules, draws: Tensor | None = None) -> Capsules:
        return self.arrange(*self.route(children, draws=draws))


class ClassCapsules(RoutedCapsules):
    """Routes a whole grid to one capsule a class, with matrices shared over positions."""

    def __init__(
        self,
        in_types: int,
        num_classes: int,
        routing: Callable[[int], Routing] = VMGRouting,
        *,
        coordinate_addition: bool = False,
        init_scale: float = 0.01,
        posterior_scale: float | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(in_types, in_types, num_classes, routing, init_scale, posterior_scale, backend)
        self.coordinate_addition = coordinate_addition

    def windows(self, height: int, width: int) -> Windows:
        return Windows(height, width, self.in_types, (height, width), 1, overlapping=False)

    def shift(self, windows: Windows) -> Tensor | None:
        if not self.coordinate_addition:
            return None
        mean = self.matrices.mean
        position = torch.arange(windows.seen, device=mean.device) // self.in_types
        row = (position // windows.width).to(mean.dtype)
        column = (position % windows.width).to(mean.dtype)
        centres = torch.stack([(row + 0.5) / windows.height, (column + 0.5) / windows.width], dim=1)
        return nn.functional.pad(centres, (0, 2))

    def forward(self, children: Capsules, draws: Tensor | None = None) -> Capsules:
        parents, logits, _ = self.route(children, draws=draws)
        return Capsules(parents.mean, logits)
