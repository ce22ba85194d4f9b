"""Any timm network, convolutional or transformer, cut at a stage: images in [0, 1] to a grid of features."""

import copy
import difflib
import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.checks import require_count
from capsnets.layers.backbone_weights import PUBLISHED, RANDOM, read_weights
from capsnets.layers.hub import PREFIX, HubNetwork, find_on_hub
from capsnets.layers.shortcuts import WithoutRandomWeights, fast_linear_layers, runs_eagerly_on_cpu

AUTO = "auto"
_COARSEST_STRIDE = 16  # of the default cut: later stages know ImageNet's objects, and leave few positions to route
_SHARE_OF_BLOCKS = 2 / 3  # of a transformer: its last blocks know the objects in photographs, and do worse on scans
_FINEST_LEARNING_STRIDE = 8  # earlier stages find edges in any image, and cost the most to train
_RATE_WITHOUT_BATCH_NORM = 0.03  # a transformer forgets what it knew at the rates that suit a ResNet
_PIXELS_A_THREAD = 6 * 224**2  # at once; the hidden layers of more would not stay in the processor's cache

Source = str | HubNetwork  # a name in timm, or a network on the hub


def _source_of(backbone: str | Mapping[str, str]) -> Source:
    import timm

    if isinstance(backbone, Mapping):  # from a checkpoint
        return HubNetwork(**backbone)
    if isinstance(backbone, str) and backbone.startswith(PREFIX):
        return find_on_hub(backbone)
    if not isinstance(backbone, str) or not timm.is_model(backbone):
        close = difflib.get_close_matches(str(backbone).rpartition("/")[2], timm.list_models(), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(
            f"model.backbone must be {PREFIX}OWNER/NAME or a name in timm.list_models(), not {backbone!r}.{hint}"
        )
    try:
        timm.get_pretrained_cfg(backbone)
    except RuntimeError:
        tags = timm.list_pretrained(f"{backbone.partition('.')[0]}.*")
        raise ValueError(f"timm has no weights named {backbone}. Choose from {', '.join(tags)}.") from None
    return backbone


def _for_timm(backbone: Source) -> dict[str, Any]:
    named = {"model_name": backbone} if isinstance(backbone, str) else backbone.for_timm()
    return named | {"features_only": True}


def _create(backbone: Source, stages: tuple[int, ...], side: int, **loading: Any) -> Any:
    import timm

    arguments = _for_timm(backbone)
    published = timm.get_pretrained_cfg(arguments["model_name"])
    if published and published.fixed_input_size:
        arguments["img_size"] = side
    return timm.create_model(**arguments | loading, out_indices=stages)


@cache
def _stage_strides(backbone: Source) -> list[int]:
    import timm

    try:
        with torch.random.fork_rng(devices=[]), WithoutRandomWeights():
            network: Any = timm.create_model(**_for_timm(backbone))
        return [stage["reduction"] for stage in network.feature_info.info]
    except (RuntimeError, AttributeError, AssertionError):
        raise ValueError(f"timm cannot cut {backbone} into stages. Choose another model.backbone.") from None


def _stages_to_read(strides: list[int], depths: int) -> list[int]:
    """The last stages, or blocks that are evenly spaced in a transformer."""
    count = len(strides)
    step = max(1, count // depths) if len(set(strides)) == 1 else 1
    return sorted(range(count - 1, -1, -step)[:depths])


def _default_frozen(strides: list[int]) -> int:
    """The fine stages, or the first half of a transformer, whose stages all have one stride."""
    if len(set(strides)) == 1:
        return len(strides) // 2
    return sum(stride < _FINEST_LEARNING_STRIDE for stride in strides[:-1])


def _parameters_behind(output: Tensor) -> set[Tensor]:
    """Found in the autograd graph, since timm's networks share no names for their stages."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _partly_frozen(backbone: Source, stages: tuple[int, ...], side: int, frozen: int) -> Any:
    """Also frozen is what lies beyond the cut, which some of timm's networks keep."""
    with torch.inference_mode(False), torch.enable_grad():
        network = _create(backbone, stages, side)
        try:
            outputs = network.eval()(torch.zeros(1, 3, side, side))
        except (RuntimeError, AssertionError):
            raise ValueError(
                f"{backbone} cannot take images of {side} pixels. "
                f"Set data.image_size={network.pretrained_cfg['input_size'][-1]}, for which it was made."
            ) from None
    learning = _parameters_behind(outputs[-1])
    if frozen:
        learning -= _parameters_behind(outputs[stages.index(frozen - 1)])
    for parameter in network.parameters():
        parameter.requires_grad_(parameter in learning)
    return network


@lru_cache(maxsize=1)
def _template(backbone: Source, stages: tuple[int, ...], side: int, frozen: int) -> Any:
    """For a network whose weights will be replaced. Copying it is far quicker than building it again."""
    with torch.random.fork_rng(devices=[]), WithoutRandomWeights():
        return _partly_frozen(backbone, stages, side, frozen)


def _read(backbone: Source, stages: tuple[int, ...], side: int, weights: str) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]), WithoutRandomWeights():
        return read_weights(partial(_create, backbone, stages, side), backbone, weights)


_published = lru_cache(maxsize=1)(_read)  # for the next fit of a study


def padded_to(squares: Tensor, side: int) -> Tensor:
    """Centres [..., size, size] on zeros, as a backbone does to get a whole number of cells."""
    margin = side - squares.shape[-1]
    return nn.functional.pad(squares, (margin // 2, margin - margin // 2) * 2) if margin else squares


def has_fast_bfloat16(device: torch.device) -> bool:
    """Elsewhere it is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Backbone(nn.Module):
    """Maps images [batch, 1 or 3, size, size] to features [batch, channels, cells, cells].

    Stages count from 0, as timm's `out_indices` do, and the network is cut after `stage`. With a `grid`, the features
    of `depths` stages are normalised, pooled to about that many cells a side at most, and joined. Nothing is fitted.
    The first `frozen` stages do not learn, and with "all" none does. With "auto", none does until `hold(False)`.
    With `mirror`, a prediction uses the mean of the features of an image and of its mirror image.
    It is built with blank weights, so that a checkpoint loads offline; `load_pretrained` brings in `weights`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str | Mapping[str, str],
        in_channels: int,
        size: int,
        stage: int | None = None,
        depths: int = 1,
        grid: int | None = None,
        frozen: int | str | None = None,
        weights: str = PUBLISHED,
        mirror: bool = False,
        bfloat16: bool = True,
    ) -> None:
        super().__init__()
        self.source = _source_of(name)
        if in_channels not in (1, 3):
            raise ValueError(f"A pretrained backbone takes grey or RGB images, not {in_channels} channels.")
        if not isinstance(weights, str):
            raise ValueError(f"model.weights must be {PUBLISHED}, {RANDOM} or a file, not {weights!r}.")
        require_count("model.depths", depths)
        if grid is not None:
            require_count("model.grid", grid, least=2)
        elif depths > 1:
            raise ValueError("Several depths are joined on one grid. Set model.grid, or model.depths=1.")
        self.name = str(self.source)
        self.weights = weights
        self.mirror = mirror
        self.learns_in_bfloat16 = bfloat16
        self.size = size
        self.lookup: Callable[[Tensor], Tensor] | None = None  # stands in for `compute` while the weights are frozen

        strides = _stage_strides(self.source)
        self.has_grid = grid is not None
        self.stage = self._choose_stage(stage, strides)
        strides = strides[: self.stage + 1]
        self.frozen = self._choose_frozen(frozen, strides)
        self.read = _stages_to_read(strides, depths)
        self.pooling = max(1, round(size / strides[-1] / grid)) if grid else 1
        self.stride = strides[-1] * self.pooling
        self.side = self.stride * max(2, math.ceil(size / self.stride))  # padded, or the last pixels would be lost

        self._stages = tuple(sorted({*self.read, *[self.frozen - 1] * bool(self.frozen)}))
        layout = self.source, self._stages, self.side, self.frozen
        self.network = _partly_frozen(*layout) if weights == RANDOM else copy.deepcopy(_template(*layout))
        self.channels_of_depths = self._of_read_stages(self.network.feature_info.channels())
        self.channels = sum(self.channels_of_depths)
        for statistic in "mean", "std":
            self.register_buffer(statistic, torch.tensor(self.network.pretrained_cfg[statistic]).view(1, -1, 1, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        self._learning = {key for key, parameter in self.named_parameters() if parameter.requires_grad}
        self.can_be_held = frozen == AUTO and weights != RANDOM and self.has_grid
        self.hold(self.can_be_held)

    def _choose_stage(self, stage: int | None, strides: list[int]) -> int:
        if stage is None and self.has_grid and len(set(strides)) == 1:
            return math.ceil(_SHARE_OF_BLOCKS * len(strides)) - 1
        if stage is None:
            return max(index for index, stride in enumerate(strides) if stride <= max(_COARSEST_STRIDE, strides[0]))
        require_count("model.stage", stage, least=0)
        if stage >= len(strides):
            raise ValueError(f"{self.name} has the stages 0 to {len(strides) - 1}. Lower model.stage from {stage}.")
        return stage

    def _choose_frozen(self, frozen: int | str | None, strides: list[int]) -> int:
        if frozen in (None, AUTO):
            return _default_frozen(strides) if self.weights != RANDOM else 0
        if frozen == "all":
            return len(strides)
        if isinstance(frozen, bool) or not isinstance(frozen, int) or not 0 <= frozen <= len(strides):
            raise ValueError(
                f"model.frozen must be auto, all, or a number of stages up to {len(strides)}, not {frozen!r}."
            )
        return frozen

    def _of_read_stages(self, of_stages: list[Any]) -> list[Any]:
        return [of_stages[self._stages.index(stage)] for stage in self.read]

    def hold(self, held: bool) -> None:
        """Freeze all stages, or let the later ones learn again."""
        self._held = held
        for key, parameter in self.named_parameters():
            parameter.requires_grad_(not held and key in self._learning)
        self.train(self.training)

    @property
    def is_frozen(self) -> bool:
        return self._held or self.frozen > self.stage

    @property
    def layout(self) -> tuple[object, ...]:
        """All that decides the features, other than the weights and the image."""
        return self.source, self.read, self.has_grid, self.pooling, self.size, self.side, self.mirror

    @property
    def rate(self) -> float:
        """Of its learning, as a multiple of the recipe's."""
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.network.modules())
        return 1.0 if has_batch_norm or self.weights == RANDOM else _RATE_WITHOUT_BATCH_NORM

    def load_pretrained(self) -> None:
        if self.weights != RANDOM:
            read = _published if self.weights == PUBLISHED else _read  # a file may have changed
            self.network.load_state_dict(read(self.source, self._stages, self.side, self.weights))

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.is_frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        if self.lookup and self.is_frozen and not images.requires_grad:
            return self.lookup(images)
        # Only in training: predictions are the same on every machine, in the cache and in ONNX.
        may_round = self.learns_in_bfloat16 and self.training and images.dtype == torch.float32
        return self.compute(images, may_round and has_fast_bfloat16(images.device))

    def compute(self, images: Tensor, in_bfloat16: bool = False) -> Tensor:
        # Without a grid, the density reads the layers inside, and needs the whole batch from one call.
        if self.has_grid and runs_eagerly_on_cpu(images) and not self.network.training:
            at_once = max(1, torch.get_num_threads() * _PIXELS_A_THREAD // self.side**2)
            return torch.cat([self._encode(part, in_bfloat16) for part in images.split(at_once)])
        return self._encode(images, in_bfloat16)

    def _encode(self, images: Tensor, in_bfloat16: bool) -> Tensor:
        pixels = padded_to((images - self.mean) / self.std, self.side)  # a grey image becomes RGB here
        features = self._features(pixels, in_bfloat16)
        if self.mirror and not self.network.training:
            features = (features + self._features(pixels.flip(-1), in_bfloat16).flip(-1)) / 2
        if self.has_grid:
            # Rounded as the cache stores them, so that it changes no answer. Gradients pass by unrounded.
            features = features + (features.half().to(features.dtype) - features).detach()
        return features

    def _stage_maps(self, pixels: Tensor, in_bfloat16: bool) -> list[Tensor]:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        if in_bfloat16:
            with torch.autocast(pixels.device.type, torch.bfloat16):
                maps = [stage.float() for stage in self._of_read_stages(self.network(pixels))]
        else:
            with fast_linear_layers(pixels):
                maps = self._of_read_stages(self.network(pixels))
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return [stage.permute(0, 3, 1, 2) for stage in maps] if channels_last else maps

    def _features(self, pixels: Tensor, in_bfloat16: bool) -> Tensor:
        maps = self._stage_maps(pixels, in_bfloat16)
        if not self.has_grid:
            return maps[-1]
        cells = max(1, maps[-1].shape[-1] // self.pooling)
        normalised = (nn.functional.layer_norm(stage.permute(0, 2, 3, 1), stage.shape[1:2]) for stage in maps)
        return torch.cat(
            [nn.functional.adaptive_avg_pool2d(stage.permute(0, 3, 1, 2), cells) for stage in normalised], 1
        )
