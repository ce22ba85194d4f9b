"""Two models on a pretrained backbone: one that routes, and the same with plain pooling, to compare it with."""

from collections.abc import Mapping
from typing import Annotated, Any

from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_count
from capsnets.layers import PrimaryCapsules
from capsnets.layers.attention import AttendingCapsules, Attention
from capsnets.layers.backbone import AUTO, Backbone
from capsnets.layers.backbone_weights import PUBLISHED
from capsnets.layers.parts_head import PartsHead
from capsnets.layers.readout import PoseReadout
from capsnets.layers.stochastic import Dropout
from capsnets.models.base import Classifier, Input, Output
from capsnets.models.matrix import StemCapsNet
from capsnets.models.registry import register_model
from capsnets.models.vmg import PRIORS, vmg_routing_for
from capsnets.models.vmg_plus import class_capsules
from capsnets.models.with_parts import WithParts

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
_DEPTHS = 3
_GRID = 16
_HIDDEN = 128
_HEADS = 8
_PARTS = 48
_RECIPE = {
    **{"lr": 0.002, "weight_decay": 0.05, "schedule": "linear", "kl": 1.0, "imbalance": 5.0},
    **{"image_size": 224, "thumbnail_size": 196, "volume_size": 112, "epochs": "auto"},
    **{"views": "auto", "guide": 0.25},
    "augment": {"flip": False},  # none, so that each image's features are computed once
    # A few dozen validation images cannot tell the best epoch, and by the last one the rate has fallen to nothing.
    "monitor": "last",
}
_FIRST_READOUT = 0.25  # a larger one drives the hidden layer to learn a small set by heart
# Of the agreement, which is noise at first and would scramble what the poses say.
_LOG_SHARPNESS = -3.0
_LOG_SHARPNESS_WITHOUT_ATTENTION = -1.0
_MANY_FRAMES = 8
_CONTRAST = 0.9


def _for_frames(options: Mapping[str, Any], frames: float) -> dict[str, Any]:
    """Among many frames, differences between whole frames drown a small lesion. With few, they are the signal."""
    is_open = options["contrast"] is None and options["hidden"]
    return {"contrast": _CONTRAST} if is_open and frames > _MANY_FRAMES else {}


def _checked_contrast(hidden: int, contrast: float | None) -> float:
    require_count("hidden", hidden, least=0)
    if contrast and not hidden:
        raise ValueError("model.contrast is for the hidden layer, and model.hidden is 0. Leave one of them out.")
    return contrast or 0.0


def _parts_head(stem: Backbone, count: int, classes: int) -> PartsHead | None:
    return PartsHead(stem.channels_of_depths, count, classes) if count else None


class CapsulesAndParts(WithParts, StemCapsNet):
    def attention_shares(self, output: Output) -> Tensor:
        return output.layers["primary"][1].sigmoid().flatten(1, 2)


@register_model("vmg_pretrained", _RECIPE, _for_frames)
def vmg_pretrained(
    input: Input,
    num_classes: int,
    backbone: options.BackboneName = BACKBONE,
    weights: options.Weights = PUBLISHED,
    stage: options.Stage = None,
    depths: options.Depths = _DEPTHS,
    grid: options.Grid = _GRID,
    frozen: options.Frozen = AUTO,
    mirror: options.Mirror = False,
    bfloat16: options.Bfloat16 = True,
    hidden: options.Hidden = _HIDDEN,
    contrast: options.Contrast = None,
    parts: options.Parts = _PARTS,
    types: Annotated[int, "Types of primary capsules"] = _HEADS,
    readout: options.Readout = True,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    balanced: options.Balanced = True,
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.5,
    posterior: options.Posterior = True,
    posterior_scale: options.PosteriorScale = 0.1,
    backend: str = "auto",
) -> StemCapsNet:
    require_count("types", types)
    require_count("parts", parts, least=0)
    contrast = _checked_contrast(hidden, contrast)
    stem = Backbone(backbone, *input, stage, depths, grid, frozen, weights, mirror, bfloat16)
    scale = posterior_scale if posterior else None
    routing = vmg_routing_for(iterations, uniform_coupling, balanced, priors)
    head = class_capsules(types, num_classes, routing, init_scale, scale, backend)
    channels = stem.channels
    primary = (
        AttendingCapsules(channels, hidden, types, bfloat16, contrast) if hidden else PrimaryCapsules(channels, types)
    )
    head.coordinate_addition = not hidden  # attention trains on cells that are drawn at random
    model = CapsulesAndParts(input, stem, primary, [], head, decoder=False)
    # Under uniform coupling all parts would have the same pose.
    model.parts = _parts_head(stem, min(parts, 1) if uniform_coupling else parts, num_classes)
    model.takes_half_precision = bool(hidden)
    if readout:
        model.readout = PoseReadout(num_classes, _FIRST_READOUT if hidden else 0.0)
        nn.init.constant_(model.log_sharpness, _LOG_SHARPNESS if hidden else _LOG_SHARPNESS_WITHOUT_ATTENTION)
    return model


class _PoolingNetwork(Classifier):
    def __init__(self, input: Input, classes: int, stem: Backbone, attention: Attention | None, dropout: float) -> None:
        super().__init__(input, classes)
        self.stem, self.attention, self.takes_half_precision = stem, attention, bool(attention)
        width = _HEADS * attention.hidden.out_features if attention else stem.channels
        self.head = nn.Sequential(Dropout(dropout), nn.Linear(width, classes))
        if attention:
            nn.init.normal_(self.head.get_parameter("1.weight"), std=1e-3)

    def classify(self, features: Tensor) -> Output:
        layers: dict[str, tuple[Tensor, ...]] = {"stem": (features.permute(0, 2, 3, 1),)}
        if self.attention is None:
            pooled = features.mean((2, 3))
        else:
            hidden, log_shares = self.attention(features)
            pooled = (log_shares.exp().flatten(1, 2).mT @ hidden.flatten(1, 2)).flatten(1)
            layers |= {"attention": (log_shares,), "hidden": (hidden,)}
        logits = self.head(pooled)
        return Output(logits, logits.softmax(-1), None, layers)


class PoolingOnBackbone(WithParts, _PoolingNetwork):
    def attention_shares(self, output: Output) -> Tensor:
        return output.layers["attention"][0].exp().flatten(1, 2)


@register_model("pretrained", _RECIPE, _for_frames)
def pretrained(
    input: Input,
    num_classes: int,
    backbone: options.BackboneName = BACKBONE,
    weights: options.Weights = PUBLISHED,
    stage: options.Stage = None,
    depths: options.Depths = _DEPTHS,
    grid: options.Grid = _GRID,
    frozen: options.Frozen = AUTO,
    mirror: options.Mirror = False,
    bfloat16: options.Bfloat16 = True,
    hidden: options.Hidden = _HIDDEN,
    contrast: options.Contrast = None,
    regression: Annotated[bool, "A second head reads the mean of the cells, in closed form"] = True,
    dropout: options.DropoutRate = 0.0,
) -> PoolingOnBackbone:
    contrast = _checked_contrast(hidden, contrast)
    stem = Backbone(backbone, *input, stage, depths, grid, frozen, weights, mirror, bfloat16)
    attention = Attention(stem.channels, hidden, _HEADS, bfloat16, contrast) if hidden else None
    model = PoolingOnBackbone(input, num_classes, stem, attention, dropout)
    model.parts = _parts_head(stem, int(regression), num_classes)
    return model
