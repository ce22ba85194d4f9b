"""Export to ONNX."""

import copy
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from capsnets.layers.matrix import RoutedCapsules
from capsnets.models import Classifier
from capsnets.models.base import stem_owners

if TYPE_CHECKING:
    from onnx import ModelProto

Module = TypeVar("Module", bound=nn.Module)


def exportable(model: Module) -> Module:
    """A copy that is made of plain operators."""
    model = copy.deepcopy(model).cpu().eval()
    for layer in model.modules():
        if isinstance(layer, RoutedCapsules):
            if getattr(layer.routing, "covariance", None) == "full":
                raise ValueError("ONNX has no matrix inverse, so covariance=full cannot be exported. Train with diag.")
            layer.backend = "reference"
    return model


def trace(module: nn.Module, inputs: Mapping[str, tuple[Tensor, int | None]], outputs: Sequence[str]) -> "ModelProto":
    """`inputs` has an example of each, and the dimension that is its batch."""
    from capsnets.formats.onnx_series import TRANSLATIONS

    examples = tuple(example for example, _ in inputs.values())
    shapes = torch.export.ShapesCollection()
    for example, batch in inputs.values():
        if batch is not None:
            shapes[example] = {batch: torch.export.Dim.DYNAMIC}
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(module, examples, dynamic_shapes=shapes)
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=outputs,
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    finally:
        logging.disable(silenced)
    if exported is None:
        raise RuntimeError("PyTorch returned no ONNX program.")
    proto = exported.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto


def serialise(proto: "ModelProto", model: Classifier, temperature: float, resize: str) -> bytes:
    channels, size = model.input
    facts = {"classes": model.classes, "temperature": temperature, "model": model.spec}
    facts["input"] = {
        "channels": channels,
        "size": size,
        "resize": resize,
        "normalisation": "pixel / 255; the rest is in the graph",
    }
    for key, value in facts.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(proto.SerializeToString())


def example_images(model: Classifier) -> Tensor:
    channels, size = model.input
    return torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0))


def mean_logits(logits: Tensor) -> Tensor:
    """Of [members, batch, classes]. Their softmax is the mean of the members' probabilities."""
    return logits[0] if logits.shape[0] == 1 else logits.softmax(-1).mean(0).clamp_min(1e-30).log()


class Averaged(nn.ModuleList):
    def __init__(self, models: Sequence[Classifier]) -> None:
        super().__init__(models)
        self.owners = stem_owners(models)

    def forward(self, images: Tensor) -> Tensor:
        models: list[Any] = list(self)
        encoded = {owner: models[owner].encode(images) for owner in set(self.owners)}
        logits = [model.classify(encoded[owner]).logits for model, owner in zip(models, self.owners, strict=True)]
        return mean_logits(torch.stack(logits))


def to_onnx(models: Classifier | Sequence[Classifier], temperature: float = 1.0, resize: str = "pad") -> bytes:
    """A graph from `images` in [0, 1] to `logits` at the posterior mean, for any batch size."""
    first, *others = [models] if isinstance(models, Classifier) else models
    proto = trace(exportable(Averaged([first, *others])), {"images": (example_images(first), 0)}, ["logits"])
    return serialise(proto, first, temperature, resize)
