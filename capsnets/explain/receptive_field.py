"""Which pixels a capsule sees, and how much."""

import copy
import math
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from capsnets.models.base import Input


class Field(NamedTuple):
    """Along each axis, a grid's cell sees the pixels from `index * stride - padding` on.

    `paths` counts the ways from each of them to the cell. Through a deep stem, few lead from the field's edge.
    """

    paths: tuple[float, ...] = (1.0,)
    stride: int = 1
    padding: int = 0

    @property
    def size(self) -> int:
        return len(self.paths)

    @property
    def core(self) -> range:
        """The pixels with at least a quarter of the most paths, counted from `index * stride`."""
        strong = [offset for offset, count in enumerate(self.paths) if 4 * count >= max(self.paths)]
        return range(strong[0] - self.padding, strong[-1] + 1 - self.padding)

    def then(self, kernel: int, stride: int, padding: int = 0, dilation: int = 1) -> "Field":
        paths = [0.0] * (self.size + (kernel - 1) * dilation * self.stride)
        for tap in range(kernel):
            # A stride lets more windows see some cells than others, which would draw a chequerboard.
            windows = len(range(tap % stride, kernel, stride))
            for offset, count in enumerate(self.paths, tap * dilation * self.stride):
                paths[offset] += count / windows
        return Field(tuple(paths), self.stride * stride, self.padding + padding * self.stride)

    def visibility(self, cells: int, pixels: int) -> Tensor:
        """[cells, pixels] along one axis, from 0 to 1."""
        offset = torch.arange(pixels) - torch.arange(cells)[:, None] * self.stride + self.padding
        profile = torch.tensor([0, *(count / max(self.paths) for count in self.paths), 0])
        return profile[offset.clamp(-1, self.size) + 1]


def _merged(fields: Sequence[Field]) -> Field:
    """Of branches that meet, as a residual block's two do. Each brings an equal share of the paths."""
    stride = max(field.stride for field in fields)
    branches = [field for field in dict.fromkeys(fields) if field.stride == stride]
    if len(branches) == 1:
        return branches[0]
    padding = max(field.padding for field in branches)
    paths = [0.0] * max(field.size + padding - field.padding for field in branches)
    for field in branches:
        total = sum(field.paths)
        for offset, count in enumerate(field.paths, padding - field.padding):
            paths[offset] += count / total
    return Field(tuple(paths), stride, padding)


def _field_after(step: Any, field: Field) -> Field:
    """The field behind one node of the autograd graph, along the rows."""
    name = step.name()
    if name.startswith("ConstantPadNd") and len(step._saved_pad) >= 4:
        return field.then(1, 1, step._saved_pad[2])
    if name.startswith(("ReflectionPad2d", "ReplicationPad2d")):
        return field.then(1, 1, step._saved_padding[2])
    if name.startswith("Convolution") and step._saved_weight.ndim == 4 and not step._saved_transposed:
        kernel = step._saved_weight.shape[2]
    elif name.startswith(("MaxPool2D", "AvgPool2D")):
        kernel = step._saved_kernel_size[0]
    else:
        return field
    stride = (step._saved_stride or (kernel,))[0]
    return field.then(kernel, stride, step._saved_padding[0], getattr(step, "_saved_dilation", (1,))[0])


def _field_between(pixels: Tensor, features: Tensor) -> Field | None:
    """Read from the autograd graph, since a module's children do not say how its `forward` joins them."""
    sources: dict[Any, list[Any]] = {}
    waiting = [features.grad_fn] if features.grad_fn else []
    while waiting:
        if (step := waiting.pop()) not in sources:
            sources[step] = [source for source, _ in step.next_functions if source is not None]
            waiting += sources[step]
    fields = {}
    for step in TopologicalSorter(sources).static_order():
        if getattr(step, "variable", None) is pixels:
            fields[step] = Field()
        elif incoming := [fields[source] for source in sources[step] if source in fields]:
            fields[step] = _field_after(step, _merged(incoming))
    return fields.get(features.grad_fn)


def _cell_field(side: int, cells: int) -> Field:
    """A cell stands for its own square, fading into its neighbours'."""
    stride = math.ceil(side / cells)
    paths = tuple(stride - abs(offset + 0.5 - stride) for offset in range(2 * stride))
    return Field(paths, stride, stride // 2 + (stride * cells - side) // 2)


def _find_field(stem: nn.Module, shape: Input) -> Field:
    with torch.inference_mode(False), torch.enable_grad():
        probe = copy.deepcopy(stem).eval()
        weight = next(probe.parameters(), torch.zeros(()))
        pixels = weight.new_zeros(1, shape.channels, shape.size, shape.size, requires_grad=True)
        features = probe(pixels)
        field = _field_between(pixels, features)
    cells = features.shape[2]
    if field is not None:
        last = (cells - 1) * field.stride - field.padding
        if last < shape.size < last + field.size + 2 * field.stride:
            return field
    return _cell_field(shape.size, cells)  # the grid was made by other means, such as reshaping


_KNOWN: WeakKeyDictionary[nn.Module, dict[Input, Field]] = WeakKeyDictionary()
_USUAL_SHAPE = Input(1, 64)


def receptive_field(stem: nn.Module, shape: Input = _USUAL_SHAPE) -> Field:
    """Through convolutions, pooling and padding, on every branch. Attention and global means are left out."""
    known = _KNOWN.setdefault(stem, {})
    if shape not in known:
        known[shape] = _find_field(stem, shape)
    return known[shape]
