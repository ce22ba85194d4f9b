"""A calibrated Predictor as one ONNX graph, with the very draws of the weights that it makes in PyTorch.

The heads are traced once with their random numbers as inputs. A Scan node then runs that part for each stored draw, so
the graph's size and the time to export it do not grow with the number of draws. Where noise of zero gives the mean
weights, the same trace serves for those too.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from capsnets.formats.onnx import (
    example_images,
    example_inputs,
    exportable,
    mean_logits,
    samples_in_graph,
    serialise,
    shared_schema,
    trace,
    without_unused,
)
from capsnets.layers.stochastic import Stochastic, is_stochastic, sampling
from capsnets.models import Classifier, Output
from capsnets.models.base import stem_owners
from capsnets.questions.estimates import HIGH, LOW, SPREAD
from capsnets.uncertainty.calibrated import comparable_draws
from capsnets.uncertainty.density import encode_for_all, features_of
from capsnets.uncertainty.drawing import FrameDraws, as_draws, of_samples
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.predictor import Predictor

if TYPE_CHECKING:
    from onnx import GraphProto

_ALL_DRAWS = "all_draws"
_ONE_DRAW = "one_draw"
OUTPUTS: dict[str, Callable[[Prediction], Tensor]] = {
    "probabilities": lambda prediction: prediction.probabilities,
    "ood": lambda prediction: prediction.ood,
    "ood_score": lambda prediction: prediction.ood_scores["default"],
    "prediction": lambda prediction: prediction.classes,
    "prediction_set": lambda prediction: prediction.prediction_set,
    "refer": lambda prediction: prediction.refer,
    "confidence": lambda prediction: prediction.confidence,
    "epistemic": lambda prediction: prediction.uncertainty.epistemic,
    LOW: lambda prediction: prediction.prediction_set[:, 0],
    HIGH: lambda prediction: prediction.prediction_set[:, 1],
    SPREAD: lambda prediction: prediction.probabilities[:, 1],
    "paper_probabilities": lambda prediction: prediction.paper.probabilities.clamp_max(1),  # a node of its own
}


class _RandomNumbers(TorchFunctionMode):
    """Records what is drawn from a generator, or hands out the `given` tensors in its place."""

    def __init__(self, given: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.given = None if given is None else iter(given)
        self.drawn: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is None:
            return function(*args, **kwargs)
        self.drawn.append(function(*args, **kwargs) if self.given is None else next(self.given))
        return self.drawn[-1]


@torch.no_grad()
def _noise(model: Classifier, samples: int, seed: int) -> list[Tensor]:
    """[samples, ...] for each time that a pass draws random numbers."""
    if not is_stochastic(model):
        return []
    stem = model.encode(example_images(model))
    with sampling(model, seed), _RandomNumbers() as numbers:
        for _ in range(samples):
            model.classify(stem)
    in_a_pass = len(numbers.drawn) // samples
    return [torch.stack(numbers.drawn[place::in_a_pass]) for place in range(in_a_pass)]


class _Traced(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.models = exportable(nn.ModuleList(predictor.models))
        self.owners = stem_owners(predictor.models)
        self.schema, self.inputs = shared_schema(predictor.models), list(example_inputs(predictor.models))
        varying = [layer for layer in self.models.modules() if isinstance(layer, Stochastic) and layer.varies]
        self.zero_is_mean = all(layer.zero_is_mean for layer in varying)
        self.layers, self.judge = predictor.calibration.options.layers, predictor.judge

    def forward(self, images: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        """After the inputs come, if a model is stochastic, the logits [draws, members, ...] and a draw's noise."""
        given, sampled = dict(zip(self.inputs, (images, *more), strict=False)), more[len(self.inputs) - 1 :]
        models: list[Any] = list(self.models)
        encoded = encode_for_all(models, self.owners, images, self.layers)
        stems = [stem for stem, _ in encoded]

        def classify() -> list[Output]:
            return [model.classify(stem) for model, stem in zip(models, stems, strict=True)]

        drawn = []
        if sampled:
            with sampling(self.models, 0), _RandomNumbers(sampled[1:]):
                drawn = classify()
        means = drawn if drawn and self.zero_is_mean else classify()
        members = []
        for at, (model, mean, (_, statistics)) in enumerate(zip(models, means, encoded, strict=True)):
            frames = FrameDraws(
                mean, features_of(mean, statistics), sampled[0][:, at] if sampled else mean.logits[None]
            )
            members.append(of_samples(model, frames, *samples_in_graph(model, self.schema, given)))
        draws = as_draws(members)
        prediction = self.judge.interpret(draws._replace(logits=comparable_draws(models, draws.logits)))
        logits = mean_logits(models, [member.mean.logits for member in members])
        outputs = logits, *(OUTPUTS[name](prediction) for name in self.judge.outputs)
        return (*outputs, torch.stack([member.logits for member in drawn])) if drawn else outputs


def _draw_graph(graph: "GraphProto", noise: Collection[str]) -> "GraphProto":
    """A copy of what lies between the noise and the last output, under names of its own."""
    from onnx import helper

    of_noise, needed, nodes = set(noise), {_ONE_DRAW}, []
    for node in graph.node:
        if of_noise.intersection(node.input):
            of_noise.update(node.output)
    constants: set[str] = set()  # ONNX Runtime warns about those that it would have to share with the outer graph
    for node in graph.node:
        if node.op_type in ("Constant", "Cast") and constants.issuperset(node.input):
            constants.update(node.output)
    inside = of_noise | constants
    for node in reversed(graph.node):
        if needed.intersection(node.output) & inside:
            needed.update(node.input)
            nodes.append(node)
    body = helper.make_graph(
        nodes[::-1], "draw", [value for value in graph.input if value.name in noise], graph.output[-1:]
    )
    for node in body.node:
        node.name = f"draw_{node.name}"
        for names in node.input, node.output:
            names[:] = [f"draw_{name}" if name in inside else name for name in names]
    for value in *body.input, *body.output:
        value.name = f"draw_{value.name}"
    return body


def _scan_draws(graph: "GraphProto", noise: dict[str, Tensor]) -> None:
    """A Scan over the draws takes the place of the input `_ALL_DRAWS`. Outside it, the noise is zero."""
    from onnx import helper, numpy_helper

    before, after = [], []
    of_draws = {_ALL_DRAWS}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] == _ALL_DRAWS:
            # The tracer may read the batch size off either input, and the draws do not exist yet.
            if {attribute.name: attribute.i for attribute in node.attribute} != {"start": 2, "end": 3}:
                raise RuntimeError("The graph takes more than its batch size from the draws.")
            node.CopyFrom(helper.make_node("Shape", ["images"], node.output, node.name, start=0, end=1))
        if of_draws.intersection(node.input):
            after.append(node)
            of_draws.update(node.output)
        else:
            before.append(node)
    body = _draw_graph(graph, noise)
    scan = helper.make_node(
        "Scan", [f"all_{name}" for name in noise], [_ALL_DRAWS], body=body, num_scan_inputs=len(noise)
    )
    stored = [numpy_helper.from_array(values.numpy(), f"all_{name}") for name, values in noise.items()]
    stored += [numpy_helper.from_array(torch.zeros_like(values[0]).numpy(), name) for name, values in noise.items()]
    given = [value for value in graph.input if value.name not in (_ALL_DRAWS, *noise)]
    graph.CopyFrom(
        helper.make_graph([*before, scan, *after], graph.name, given, graph.output[:-1], [*graph.initializer, *stored])
    )


def predictor_to_onnx(predictor: Predictor) -> bytes:
    """A graph from `images` in [0, 1] to `logits` at the posterior mean and to the answers, for any batch size."""
    if not predictor.is_calibrated:
        raise ValueError("Only a model with its calibration can be exported so. Use a finished run's best.ckpt.")
    module = _Traced(predictor)
    models: list[Any] = list(module.models)
    inputs = example_inputs(models)
    drawn = (
        draws for at, member in enumerate(models) for draws in _noise(member, predictor.samples, predictor.seed + at)
    )
    noise = {f"noise{place}": draws for place, draws in enumerate(drawn)}
    if noise:
        inputs[_ALL_DRAWS] = (
            torch.zeros(predictor.samples, len(models), len(inputs["images"][0]), models[0].num_classes),
            2,
        )
        inputs |= {name: (values[0].clone(), None) for name, values in noise.items()}
    proto = trace(module, inputs, ["logits", *predictor.judge.outputs, *[_ONE_DRAW] * bool(noise)])
    if noise:
        _scan_draws(proto.graph, noise)
    temperature, reader = predictor.calibration.temperature, predictor.reader
    return serialise(without_unused(proto), models, temperature, reader.resize, detail=reader.detail)
