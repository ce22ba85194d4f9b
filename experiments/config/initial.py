"""`init=CKPT`: the checkpoint decides the network, as far as the command does not."""

from collections.abc import Collection, Sequence

from experiments.config.composing import CONF, as_tree, compose_with
from experiments.config.tree import Tree, as_path, flatten, with_values


def _with_model(asked: Tree, name: str, overrides: Sequence[str]) -> Tree:
    if (CONF / "model" / f"{name}.yaml").is_file():  # a preset may set more than the model
        return as_tree(compose_with([*overrides, f"model={name}"])) | {"out": asked["out"]}
    return asked | {"model": {"name": name, "backend": asked["backend"], "region": asked["model"]["region"]}}


def with_initial_model(asked: Tree, given: Collection[str], overrides: Sequence[str]) -> Tree:
    if asked["init"] is None or asked["task"] not in ("train", "search", "study"):
        return asked
    from capsnets.formats.checkpoint import read_checkpoint, require_known_model
    from capsnets.training.transfer import network_of

    spec = read_checkpoint(as_path(asked["init"]))["model"]
    require_known_model(spec)
    if asked["model"]["name"] != spec["name"]:
        if {"model", "model.name"} & set(given):
            raise ValueError(f"init is a checkpoint of {spec['name']}. Leave model= out, or use model={spec['name']}.")
        asked = _with_model(asked, spec["name"], overrides)
    stored = flatten(network_of(spec), "model.") | {"data.image_size": spec["image_size"]}
    return with_values(asked, {key: value for key, value in stored.items() if key not in given})
