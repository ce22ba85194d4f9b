"""Export to ONNX."""

import copy
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import config as fx_config

from capsnets.layers.matrix import RoutedCapsules
from capsnets.layers.pooling import Layout
from capsnets.models import Classifier
from capsnets.models.base import stem_owners
from capsnets.samples import is_pooled, pool_frames
from capsnets.targets import target_of
from datamodules.discover.covariates import Schema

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
    silenced, untraced = logging.root.manager.disable, getattr(fx_config, "do_not_emit_stack_traces", False)
    logging.disable(logging.WARNING)
    fx_config.do_not_emit_stack_traces = True  # they take a tenth of the time
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(module, examples, dynamic_shapes=shapes)
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=outputs,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # it takes as long as the tracing, and a runtime does the same as it loads the file
                verbose=False,
            )
    finally:
        logging.disable(silenced)
        fx_config.do_not_emit_stack_traces = untraced
    if exported is None:
        raise RuntimeError("PyTorch returned no ONNX program.")
    proto = exported.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # they can hold this machine's paths
    _name_casts(proto)
    return without_unused(proto)


def _name_casts(proto: "ModelProto") -> None:
    """Cast for CastLike, which ONNX Runtime would warn about."""
    from onnx import helper, shape_inference

    graph = shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    for node in proto.graph.node:
        if node.op_type == "CastLike":
            node.CopyFrom(helper.make_node("Cast", node.input[:1], node.output, node.name, to=types[node.input[1]]))


def without_unused(proto: "ModelProto") -> "ModelProto":
    from onnxscript.optimizer import remove_unused_nodes

    remove_unused_nodes(proto)
    return proto


def only_logits(graph: bytes) -> bytes:
    """What `to_onnx` gives, cut out of a predictor's graph. Nothing of the calibration stays in it."""
    import onnx

    proto = onnx.load_from_string(graph)
    del proto.graph.output[1:]
    return bytes(without_unused(proto).SerializeToString())


def serialise(
    proto: "ModelProto",
    models: Sequence[Classifier],
    temperature: float,
    resize: str,
    offsets: Sequence[float] = (),
    detail: Sequence[int] = (),
) -> bytes:
    model = models[0]
    channels, size = model.input
    facts: dict[str, Any] = {"classes": model.classes, "temperature": temperature, "model": model.spec}
    facts |= {"offsets": list(offsets)} if offsets else {}
    facts["input"] = {
        "channels": channels,
        "size": size,
        "resize": resize,
        "detail": list(detail),
        "normalisation": "pixel / 255; the rest is in the graph",
    }
    if model.sample_head:
        facts["input"] |= {"frames_of_one_sample": is_pooled(model), "covariates": shared_schema(models)}
    if sequences := model.spec.get("sequences"):
        facts["input"]["sequences"] = sequences
    for key, value in facts.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(proto.SerializeToString())


def example_images(model: Classifier) -> Tensor:
    channels, size = model.input
    return torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0))


def shared_schema(models: Sequence[Classifier]) -> dict[str, list[str] | None]:
    """The covariates of the graph. An ensemble's members may each have met other categories."""
    schemas = [
        model.sample_head.covariates.schema for model in models if model.sample_head and model.sample_head.covariates
    ]
    return {
        name: None if categories is None else sorted({value for schema in schemas for value in schema[name] or ()})
        for name, categories in (schemas[0] if schemas else {}).items()
    }


def example_inputs(models: Sequence[Classifier]) -> dict[str, tuple[Tensor, int | None]]:
    inputs: dict[str, tuple[Tensor, int | None]] = {"images": (example_images(models[0]), 0)}
    if count := len(shared_schema(models)):
        inputs["covariates"] = (torch.zeros(1, count), None) if is_pooled(models[0]) else (torch.zeros(2, count), 0)
    if models[0].spec.get("sequences"):
        inputs["sequences"] = torch.zeros(2, dtype=torch.long), 0
    if models[0].spec.get("stacked"):
        inputs["positions"] = torch.zeros(2), 0
    return inputs


def samples_in_graph(model: Classifier, schema: Schema, given: Mapping[str, Tensor]) -> tuple[Layout, Tensor | None]:
    """Takes the graph's inputs. A model that pools frames gets one sample in a call.

    The covariates are numbered as in the graph's `schema`.
    """
    layout = Layout.one_sample(given["images"]) if is_pooled(model) else Layout.singles(given["images"])
    layout = layout._replace(sequences=given.get("sequences"), positions=given.get("positions"))
    if (covariates := given.get("covariates")) is None:
        return layout, None
    columns = list(covariates.unbind(1))
    for at, (name, categories) in enumerate(model.spec["covariates"].items()):
        if categories is not None and categories != (every := list(schema[name] or ())):
            places, columns[at] = columns[at], torch.full_like(columns[at], torch.nan)
            for place, value in enumerate(categories):
                columns[at] = torch.where(places == every.index(value), place, columns[at])
    return layout, torch.stack(columns, 1)


def mean_logits(models: Sequence[Classifier], logits: Sequence[Tensor]) -> Tensor:
    """Takes each member's [batch, classes]."""
    comparable = [target_of(model).comparable(part) for model, part in zip(models, logits, strict=True)]
    return target_of(models[0]).mean_logits(torch.stack(comparable))


class Averaged(nn.ModuleList):
    def __init__(self, models: Sequence[Classifier]) -> None:
        super().__init__(models)
        self.owners, self.schema = stem_owners(models), shared_schema(models)
        self.inputs = list(example_inputs(models))

    def forward(self, images: Tensor, *more: Tensor) -> Tensor:
        given = dict(zip(self.inputs, (images, *more), strict=True))
        models: list[Any] = list(self)
        encoded = {owner: models[owner].encode(images) for owner in set(self.owners)}
        logits = []
        for model, owner in zip(models, self.owners, strict=True):
            samples = samples_in_graph(model, self.schema, given)
            logits.append(pool_frames(model, model.classify(encoded[owner]), *samples).output.logits)
        return mean_logits(models, logits)


def to_onnx(
    models: Classifier | Sequence[Classifier],
    temperature: float = 1.0,
    resize: str = "pad",
    offsets: Sequence[float] = (),
    detail: Sequence[int] = (),
) -> bytes:
    """A graph from `images` in [0, 1] to `logits` at the posterior mean, for any batch size."""
    models = [models] if isinstance(models, Classifier) else models
    proto = trace(exportable(Averaged(models)), example_inputs(models), ["logits"])
    return serialise(proto, models, temperature, resize, offsets, detail)
