"""Models by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from capsnets.checks import require_choice, require_count, require_flag
from capsnets.kernels import BACKENDS
from capsnets.layers.backbone import Backbone
from capsnets.layers.backbone_weights import PUBLISHED, RANDOM
from capsnets.layers.pooling import Pooling
from capsnets.layers.sample_head import SampleHead
from capsnets.layers.sequences import SequenceComparison
from capsnets.models.base import Classifier, Input
from capsnets.models.wrapped import WrappedModule
from capsnets.routing.base import Routing

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])
ForFrames = Callable[[Mapping[str, Any], float], dict[str, Any]]

OF_SAMPLES = "pooling", "covariates", "findings", "sequences", "stacked"  # Any model can be given these.
AUTO = "auto"
DEFAULT_POOLING = "attention"


class Registration(NamedTuple):
    builder: Callable[..., nn.Module]
    recipe: Mapping[str, Any]
    for_frames: ForFrames | None


_MODELS: dict[str, Registration] = {}


def register_model(name: str, recipe: Any = None, for_frames: ForFrames | None = None) -> Callable[[Builder], Builder]:
    """Register `builder(input, num_classes, **options)`, as a decorator.

    The builder returns any module from images to logits. Its keyword arguments are the model's options. One named
    `backend` is given the caller's backend, and an annotation `Annotated[type, "text"]` gives an option its line of
    `--help`.

    Args:
        name: The model's name, for `create_model` and `fit`.
        recipe: A `Recipe`, or a dict of its fields: how the model is trained unless the user says otherwise.
        for_frames: From the model's options and a training sample's mean number of frames, the options to change.
    """
    fields = dict(vars(recipe) if is_dataclass(recipe) else recipe or {})

    def register(builder: Builder) -> Builder:
        _MODELS[name] = Registration(builder, fields, for_frames)
        return builder

    return register


def list_models() -> list[str]:
    """The names of all registered models."""
    return sorted(_MODELS)


def registration(name: str) -> Registration:
    require_choice("model", name, list_models())
    return _MODELS[name]


def registered_name(model: Classifier) -> str | None:
    return name if (name := model.spec.get("name")) in _MODELS else None


def _plain(value: Any) -> Any:
    """Lists, dicts and built-in scalars, which a checkpoint can hold without pickled classes."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"A model's options must be numbers, strings, lists or dicts, not {type(value).__name__}.")


def _options(name: str) -> list[inspect.Parameter]:
    return list(inspect.signature(registration(name).builder).parameters.values())[2:]


def default_options(name: str) -> dict[str, Any]:
    return {option.name: option.default for option in _options(name)}


def option_help(name: str) -> dict[str, str]:
    return {option.name: str(getattr(option.annotation, "__metadata__", [""])[0]) for option in _options(name)}


@torch.no_grad()
def _pose_dimensions(model: Classifier) -> int:
    """Found by running it, so that a user's own model needs to declare nothing."""
    channels, size = model.input
    poses = model.eval().run(torch.zeros(1, channels, size, size, device=next(model.parameters()).device)).poses
    model.train()
    return 0 if poses is None else poses.shape[-1]


def _separate_classes(model: Classifier) -> None:
    model.separate_classes()
    iterations = {layer.iterations for layer in model.modules() if isinstance(layer, Routing)}
    if iterations != {1} or "iterations" not in model.spec:
        return
    if model.spec["iterations"] not in (1, default_options(model.spec["name"])["iterations"]):
        raise ValueError("model.iterations has no effect here: findings do not compete for parts. Leave it out.")


def _add_sample_head(
    model: Classifier,
    pooling: str | None = None,
    covariates: Any = None,
    findings: bool = False,
    sequences: Sequence[str] | None = None,
    stacked: bool = False,
) -> None:
    require_flag("findings", findings)
    if not isinstance(covariates, Mapping | None):
        raise ValueError("covariates is a dict from each name to its categories, or to None for a number.")
    if findings:
        _separate_classes(model)
    layer = comparison = None
    if pooling is None and (sequences or stacked):
        raise ValueError("sequences and stacked are for samples of several frames. Add pooling='auto'.")
    if pooling is not None:
        dimensions = _pose_dimensions(model)
        layer = Pooling(DEFAULT_POOLING if pooling == AUTO else pooling, model.num_classes, dimensions)
        comparison = SequenceComparison(len(sequences), model.num_classes, dimensions) if sequences else None
    model.sample_head = SampleHead(model.num_classes, layer, _plain(covariates or {}), findings, comparison, stacked)
    model.spec |= _plain({"pooling": layer and layer.kind, "covariates": covariates or None, "findings": findings})
    model.spec |= _plain({name: value for name, value in (("sequences", sequences), ("stacked", stacked)) if value})
    model.suit_samples()


def as_classifier(
    network: nn.Module,
    input: Input,
    num_classes: int,
    description: Mapping[str, Any],
    of_samples: Mapping[str, Any],
) -> Classifier:
    """Gives any module from images to logits what training and a checkpoint need. It shares the module's weights.

    `description` has the model's `name`, its `region` and its options.
    """
    model = network if isinstance(network, Classifier) else WrappedModule(network, input, num_classes)
    shape = {"in_channels": input.channels, "num_classes": num_classes, "image_size": input.size}
    model.spec = {"name": description["name"], **shape, **description}
    if description["region"] != "all":
        model.restrict_to(description["region"])
    if any(of_samples.values()):
        _add_sample_head(model, **of_samples)
    return model


def create_blank_model(
    name: str,
    in_channels: int = 1,
    num_classes: int = 10,
    *,
    image_size: int | None = None,
    backend: str = "auto",
    region: str = "all",
    **options: Any,
) -> Classifier:
    """As `create_model`, but with no pretrained weights fetched: for a checkpoint to fill."""
    image_size = registration(name).recipe.get("image_size") or 32 if image_size is None else image_size
    require_choice("backend", backend, BACKENDS)
    require_count("in_channels", in_channels)
    require_count("num_classes", num_classes, least=2)
    require_count("image_size", image_size, least=8)
    defaults = default_options(name)
    routed = {"backend": backend} if "backend" in defaults else {}
    if not routed and backend not in ("auto", "reference"):
        raise ValueError(f"backend={backend} cannot run: the model {name} has no fused kernel. Use backend=auto.")
    defaults.pop("backend", None)
    of_samples = {option: options.pop(option) for option in OF_SAMPLES if option in options and option not in defaults}
    for option in options:
        require_choice(f"An option of the model {name}", option, defaults)
        if isinstance(defaults[option], bool):
            require_flag(option, options[option])
    # Defaults are written out, so that a checkpoint still builds this network after a default has changed.
    options = _plain(defaults | options)
    input = Input(int(in_channels), int(image_size))
    network = _MODELS[name].builder(input, int(num_classes), **options, **routed)
    if options.get("weights", RANDOM) not in (PUBLISHED, RANDOM):
        options["weights"] = "file"  # checkpoints get shared, and need no more than this
    return as_classifier(network, input, int(num_classes), {"name": name, "region": region, **options}, of_samples)


def create_model(name: str, in_channels: int = 1, num_classes: int = 10, **options: Any) -> Classifier:
    """Create a registered model. A backbone gets its pretrained weights, and the rest is random.

    Args:
        name: One of `list_models()`.
        in_channels: 1 for grey images, or 3 for colour.
        num_classes: The number of classes.
        **options: `image_size`, `backend`, `region`, and those that `capsnets --help model=NAME` lists. `pooling`
            makes it take samples of several frames. With `findings=True`, each class is a finding. `covariates` is a
            dict from each name to its categories, or to None for a number. `sequences` names those that a sample
            has, and `stacked=True` says that its frames are slices. `fit` sets these five from the data.

    Returns:
        A module that maps floats [batch, in_channels, image_size, image_size] in [0, 1] to logits.
    """
    model = create_blank_model(name, in_channels, num_classes, **options)
    for layer in model.modules():
        if isinstance(layer, Backbone):
            layer.load_pretrained()
    return model
