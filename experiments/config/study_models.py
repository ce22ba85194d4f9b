"""The settings of each model in a study."""

from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig

from capsnets.models import covariates
from capsnets.models.registry import default_options
from experiments.config.composing import as_tree, compose_with, key_of
from experiments.config.initial import with_initial_model
from experiments.config.schema import Config
from experiments.config.tree import Tree, defaults, resolve, to_tree, with_values


def _composed(name: str, overrides: Sequence[str]) -> Tree:
    return as_tree(compose_with([*overrides, f"model={name}"], HydraConfig.get().job.config_name or "config"))


def _named_trees(config: Config) -> dict[str, Tree]:
    """What `model=NAME` would give with the command's other overrides. An option goes to the models that have it."""
    names = config.study.models
    if not names:
        return {config.model.name: to_tree(config)}
    if len(set(names)) < len(names):
        raise ValueError("study.models names a model twice. Name each once.")
    overrides = [str(text) for text in HydraConfig.get().overrides.task]
    if any(key_of(text) == "model" and text.partition("=")[2] not in names for text in overrides):
        raise ValueError("study.models lists all of a study's models. Add that of model= to it, or leave model= out.")
    options = [text for text in overrides if key_of(text).removeprefix("search.space.").startswith("model.")]
    shared = [text for text in overrides if text not in options and key_of(text) != "model"]
    trees = {}
    applied = set()
    for name in names:
        model = _composed(name, shared)["model"]
        known = {*model, *default_options(model["name"])}
        accepted = [text for text in options if key_of(text).removeprefix("search.space.").split(".")[1] in known]
        applied |= set(accepted)
        trees[name] = resolve(with_initial_model(_composed(name, [*shared, *accepted]), {*config.given, "model"}, ()))
        trees[name]["study"]["search"] = config.study.search
    for text in set(options) - applied:
        raise ValueError(f"None of study.models has the option {key_of(text)}. See a model's with --help model=NAME.")
    return trees


def model_trees(config: Config) -> dict[str, Tree]:
    """With covariates, a model of them alone comes last. It shares only the data and the calibration's options."""
    trees = _named_trees(config)
    if config.data.has_covariates and covariates.NAME not in trees:
        typed_tree, default_tree = to_tree(config), defaults()
        values = {key: default_tree[key] for key in ("model", "recipe", "callbacks", "init")}
        values |= {"trainer": default_tree["trainer"] | {"accelerator": "cpu"}, "model.name": covariates.NAME}
        values |= {f"data.{key}": default_tree["data"][key] for key in ("image_size", "augment", "epochs")}
        trees[covariates.NAME] = resolve(with_values(typed_tree, values | {"study.search": False}))
    return trees
