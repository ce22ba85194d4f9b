"""Two heads on a pretrained backbone: VMG capsules, and the linear layer that they are compared with."""

from typing import Annotated

from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_count
from capsnets.layers import PrimaryCapsules
from capsnets.layers.backbone import Backbone
from capsnets.layers.backbone_weights import PUBLISHED
from capsnets.layers.readout import PoseReadout
from capsnets.layers.stochastic import Dropout
from capsnets.models.base import Classifier, Input, Output
from capsnets.models.matrix import StemCapsNet
from capsnets.models.registry import register_model
from capsnets.models.vmg import PRIORS
from capsnets.models.vmg_plus import class_capsules

BACKBONE = "resnet18.a1_in1k"
_RECIPE = {
    **{"lr": 0.005, "stem_rate": 0.4, "weight_decay": 0.05, "schedule": "linear", "kl": 1.0, "imbalance": 5.0},
    **{"image_size": 96, "thumbnail_size": 64, "epochs": "auto", "safe_flip": True},
    "augment": {"shift": 6, "rotate": 12, "scale": 0.18, "blur": 0.7, "sharpen": 0.8, "resolution": 0.25}
    | {"gamma": 0.25, "contrast": 0.15, "noise": 0.01},
    # A few dozen validation images cannot tell the best epoch, and by the last one the rate has fallen to nothing.
    "monitor": "last",
}
_LOG_SHARPNESS = -1.0  # of the agreement, which is noise at first and would scramble the pretrained features


@register_model("vmg_pretrained", _RECIPE)
def vmg_pretrained(
    input: Input,
    num_classes: int,
    backbone: options.BackboneName = BACKBONE,
    weights: options.Weights = PUBLISHED,
    stage: options.Stage = None,
    frozen: options.Frozen = None,
    mirror: options.Mirror = False,
    bfloat16: options.Bfloat16 = True,
    types: Annotated[int, "Types of primary capsules"] = 8,
    readout: Annotated[bool, "A class capsule's pose adds to its logit, beside its votes' agreement"] = True,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.03,
    posterior: options.Posterior = True,
    posterior_scale: options.PosteriorScale = 0.1,
    backend: str = "auto",
) -> StemCapsNet:
    require_count("types", types)
    stem = Backbone(backbone, *input, stage=stage, frozen=frozen, weights=weights, mirror=mirror, bfloat16=bfloat16)
    scale = posterior_scale if posterior else None
    head = class_capsules(types, num_classes, iterations, uniform_coupling, priors, init_scale, scale, backend)
    model = StemCapsNet(input, stem, PrimaryCapsules(stem.channels, types), [], head, decoder=False)
    if readout:
        model.readout = PoseReadout(num_classes)
        nn.init.constant_(model.log_sharpness, _LOG_SHARPNESS)
    return model


@register_model("pretrained", _RECIPE)
class LinearOnBackbone(Classifier):
    def __init__(
        self,
        input: Input,
        num_classes: int,
        backbone: options.BackboneName = BACKBONE,
        weights: options.Weights = PUBLISHED,
        stage: options.Stage = None,
        frozen: options.Frozen = None,
        mirror: options.Mirror = False,
        bfloat16: options.Bfloat16 = True,
        dropout: options.DropoutRate = 0.0,
    ) -> None:
        super().__init__(input, num_classes)
        stem = Backbone(backbone, *input, stage=stage, frozen=frozen, weights=weights, mirror=mirror, bfloat16=bfloat16)
        self.stem = stem
        self.head = nn.Sequential(Dropout(dropout), nn.Linear(stem.channels, num_classes))

    def classify(self, features: Tensor) -> Output:
        logits = self.head(features.mean((2, 3)))
        return Output(logits, logits.softmax(-1), None, {"stem": (features.permute(0, 2, 3, 1),)})
