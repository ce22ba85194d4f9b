"""A network in words, read from its layers."""

from collections.abc import Sequence

from torch import nn

from capsnets.layers.attention import TRAINING_CELLS, Attention
from capsnets.layers.backbone import Backbone
from capsnets.layers.backbone_weights import RANDOM
from capsnets.layers.matrix import PrimaryCapsules, RoutedCapsules
from capsnets.layers.vector import VectorClassCapsules
from capsnets.models.base import Classifier
from capsnets.models.with_parts import parts_head_of
from capsnets.models.wrapped import WrappedModule
from capsnets.routing.rule import Rule
from capsnets.targets import target_of

_ROUTINGS = {"VMGRouting": "variational mixture of Gaussians", "VBRouting": "variational Bayes", "EMRouting": "EM"}
_POOLINGS = {"mean": "their mean", "max": "their maximum", "attention": "learned attention"}
_POOLINGS["routing"] = "routing the frames' class capsules to the sample's, or to a background capsule"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _stem(model: Classifier, finetuned: float) -> str:
    stem = model.stem
    if not isinstance(stem, Backbone):
        # The primary capsules' two convolutions lie side by side, and are described with the capsules.
        layers = stem if isinstance(getattr(model, "primary", None), PrimaryCapsules) else model
        count = sum(isinstance(layer, nn.Conv2d) for layer in layers.modules())
        whitened = " on whitened patches" * bool(model.spec.get("whiten"))
        noise = model.spec.get("noise")
        noisy = f" (trained under pixel noise with a standard deviation of up to {noise:g})" if noise else ""
        return f"a network of {count} convolutional layer{'s' * (count != 1)}{whitened}{noisy}"
    frozen = "all frozen" if stem.is_frozen else f"the first {stem.frozen} frozen" if stem.frozen else "none frozen"
    if finetuned:
        frozen = f"all frozen until the last {finetuned:.0%} of the steps, and then the first {stem.frozen}"
    text = f"the {'untrained' if stem.weights == RANDOM else 'pretrained'} {stem.name}"
    text += f", cut after its first {stem.stage + 1} stages ({frozen})"
    if stem.has_grid:
        cells = stem.side // stem.stride
        text += f", whose stage{'s' * (len(stem.read) > 1)} {listed([str(stage + 1) for stage in stem.read])} gave "
        text += f"layer-normalised features on a grid of {cells} by {cells} cells"
    return text + ", with features averaged over each image and its mirror image at prediction" * stem.mirror


def _of_parts(model: Classifier) -> str:
    if not ((head := parts_head_of(model)) and head.is_fitted):
        return ""
    poses = "the mean of the cells"
    if (count := head.parts.count) > 1:
        poses = (
            f"the poses of {count} parts (a variational mixture of Gaussians, fitted to training cells without labels, "
            "to which each image's cells were routed)"
        )
    text = f". A second head was a Bayesian linear regression on {poses}"
    text += ", for each sequence" * (head.sequences > 1) + ", weighted along the stack of slices" * bool(head.waves)
    return (
        f"{text}. Its noise and scale were chosen by leaving out one training patient at a time, and the two heads' "
        "logits were averaged with a weight that held-out patients chose"
    )


def _of_samples(model: Classifier) -> str:
    head, text = model.sample_head, ""
    if head and head.pooling:
        text += f". The logits of a sample's frames were combined by {_POOLINGS[head.pooling.kind]}"
    if head and head.comparison:
        sequences = listed(model.spec["sequences"])
        text += f", and a hidden layer compared what the frames of each sequence ({sequences}) said"
    if head and head.covariates:
        text += (
            f". Linear terms of {listed(list(head.covariates.schema))} were added to the logits; numbers were "
            "standardised and categories encoded on the training data, with an indicator for each missing value"
        )
    return text + target_of(model).describe_head()


def describe_network(model: Classifier, finetuned: float) -> str:
    """`finetuned` is the share of the steps in which a backbone learned after it had been frozen."""
    if isinstance(model, WrappedModule):
        return f"the authors' own PyTorch module, {type(model.network).__name__}{_of_samples(model)}"
    routed = [layer for layer in model.modules() if isinstance(layer, RoutedCapsules)]
    spec = model.spec
    coupling = (
        "uniform coupling" if spec.get("uniform_coupling") else f"{spec.get('iterations')} iterations of {{}} routing"
    )
    if routed:
        routing = type(routed[0].routing).__name__
        rule = getattr(routed[0].routing, "rule", None)  # A user's own routing may have none.
        if isinstance(rule, Rule) and rule.is_balanced and not spec.get("uniform_coupling"):
            coupling += " (tempered, and without the terms that favour a parent for its mass)"
        head = f"{len(routed)} routed layer{'s' * (len(routed) > 1)} of 4 by 4 matrix capsules on {routed[0].in_types} "
        if spec.get("findings") and not spec.get("uniform_coupling"):
            coupling = f"{coupling} in the hidden layers, and " * (len(routed) > 1) + "uniform coupling to the findings"
        head += f"types of primary capsules, with {coupling.format(_ROUTINGS.get(routing, routing))}"
        head += ", and a linear readout of each class's pose" * bool(getattr(model, "readout", None))
    elif any(isinstance(layer, VectorClassCapsules) for layer in model.modules()):
        head = f"vector capsules, with {coupling.format('k-means' if spec['name'] == 'multilane' else 'dynamic')}"
    else:
        head = "a linear layer"
    for layer in model.modules():
        if isinstance(layer, Attention):
            head = (
                f"a hidden layer of {layer.hidden.out_features} units on each cell (trained on at most "
                f"{TRAINING_CELLS} random cells of each image, with half of the features dropped), "
                + f"from which {layer.contrast:.0%} of the frame's mean was subtracted, " * bool(layer.contrast)
                + f"{layer.scores.out_features} heads of attention over the cells, and {head}"
            )
    shown = "" if model.visible is None else f", and sees only the images' {spec['region']}"
    return f"{_stem(model, finetuned)}, followed by {head}{shown}{_of_parts(model)}{_of_samples(model)}"
