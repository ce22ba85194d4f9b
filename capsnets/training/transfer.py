"""A new model that starts from a checkpoint's weights."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.formats.checkpoint import restore_models
from capsnets.layers.whitening import WhiteningConv2d
from capsnets.models import Classifier
from capsnets.models.registry import OF_SAMPLES, create_blank_model

log = logging.getLogger(__name__)


def _weights_that_depend_on(model: Classifier, **change: Any) -> set[str]:
    """Found by building the model otherwise, so that a user's own model needs to declare nothing."""
    with torch.random.fork_rng(devices=[]):
        other = create_blank_model(**model.spec | change).state_dict()
    weights = model.state_dict()
    return {name for name in weights if name not in other or weights[name].shape != other[name].shape}


def _with_their_layers(names: set[str], weights: Mapping[str, Tensor]) -> set[str]:
    """A normalisation's count of batches must start again with its statistics."""
    layers = {name.rpartition(".")[0] for name in names}
    return {name for name in weights if name.rpartition(".")[0] in layers}


def _for_channels(filters: Tensor, channels: int, source: nn.Module, target: nn.Module) -> Tensor:
    """First filters of the layer `source`, for the layer `target`, that answer a grey image as they did."""
    if isinstance(source, WhiteningConv2d):
        filters = source.filters.detach()
    filters = filters.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    if isinstance(target, WhiteningConv2d):
        return (filters.flatten(1) @ target.whitening.to(filters).inverse()).view(filters.shape)
    return filters


def network_of(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a model starting from this one should share: not those of its data or of its training."""
    of_data = "in_channels", "num_classes", "image_size", "region", "frozen", "mirror", "bfloat16", *OF_SAMPLES
    return {key: value for key, value in spec.items() if key not in of_data}


def start_from(model: Classifier, checkpoint: Mapping[str, Any]) -> None:
    """Copy a checkpoint's weights into `model`. Those that belong to classes stay new, unless the classes are alike."""
    source = restore_models(checkpoint)[0]  # of an ensemble, the first member
    name = source.spec["name"]
    if model.spec.get("name") != name:
        raise ValueError(f"init is a checkpoint of {name}. Train that model, or leave init out.")
    stored = source.state_dict()
    weights = model.state_dict()

    new: set[str] = set()
    if source.classes != model.classes:
        new = _with_their_layers(_weights_that_depend_on(model, num_classes=model.num_classes + 1), weights)
    if new or any(source.spec.get(option) != model.spec.get(option) for option in OF_SAMPLES):
        new |= {key for key in weights if key.startswith("sample_head.")}
    new |= {key for key in weights if key.startswith("parts.")}  # They are fitted anew in any case.
    if source.input.channels != model.input.channels:
        for key in _weights_that_depend_on(model, in_channels=source.input.channels):
            if key.startswith("decoder."):
                new.add(key)
            elif key in stored and stored[key].ndim == 4 and key.endswith("weight"):
                layers = (network.get_submodule(key.rpartition(".")[0]) for network in (source, model))
                stored[key] = _for_channels(stored[key], model.input.channels, *layers)

    kept = {key: stored.get(key) for key in weights if key not in new}
    if any(value is None or value.shape != weights[key].shape for key, value in kept.items()):
        spec = source.spec
        shaping = [
            key for key in spec if key not in ("num_classes", "in_channels") and spec[key] != model.spec.get(key)
        ]
        theirs = ", ".join(f"{key}={spec[key]}" for key in shaping) or f"data.channels={source.input.channels}"
        raise ValueError(f"The weights of init do not fit this model. They were made with {theirs}: keep to that.")
    model.load_state_dict(weights | kept)
    head = "its own head" if source.classes == model.classes else "a new head, since the classes differ"
    log.info(f"Starting from a checkpoint of {name}, with {head}.")
