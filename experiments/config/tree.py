"""Between nested dicts, as Hydra composes and config.yaml stores them, and the typed `Config`."""

import copy
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from capsnets.training.recipe import Recipe
from datamodules.options import Augmentation, DataOptions
from datamodules.settings import flatten, is_options
from experiments.config.schema import Config

Tree = dict[str, Any]


def with_values(tree: Mapping[str, Any], values: Mapping[str, Any]) -> Tree:
    """A copy in which dotted keys have these values."""
    changed = copy.deepcopy(dict(tree))
    for key, value in values.items():
        *groups, last = key.split(".")
        node = changed
        for group in groups:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        node[last] = value
    return changed


def as_path(value: object) -> Path:
    return Path(str(value)).expanduser()


def facts_of(field: FieldInfo | None) -> list[str]:
    extra: Any = field and field.json_schema_extra
    return extra["facts"] if extra else []


def group_of(field: FieldInfo) -> Any:
    """The class of a group of options, and None for a single option."""
    return next(filter(is_options, (field.annotation, *get_args(field.annotation))), None)


def _walk(group: Any, prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in group.__pydantic_fields__.items():
        yield prefix + name, field
        if field.description and group_of(field):
            yield from _walk(group_of(field), f"{prefix}{name}.")


@cache
def settings() -> dict[str, FieldInfo]:
    """Every group and setting, by its dotted key. Those with no description are not offered to users."""
    return dict(_walk(Config, ""))


def to_tree(value: Any) -> Any:
    """Plain types, which YAML and checkpoints hold."""
    if is_options(value):
        tree: Tree = {}
        for name, field in value.__pydantic_fields__.items():
            part = to_tree(getattr(value, name))
            if "rest" in facts_of(field):
                tree |= part
            elif field.description or (part and "unstored" not in facts_of(field)):
                tree[name] = part
        return tree
    if isinstance(value, Mapping):
        return {key: to_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_tree(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def defaults() -> Tree:
    """What a command starts from. A null in the recipe or the augmentation stands for the model's own value."""
    open_groups = {"recipe": Recipe(), "data.augment": Augmentation()}
    return with_values(to_tree(Config()), {key: dict.fromkeys(to_tree(group)) for key, group in open_groups.items()})


def model_name(tree: Tree) -> str:
    """A named set of images keeps the paper's network, which needs no download."""
    data = str(tree["data"].get("name"))
    return str(tree["model"].get("name") or ("vmg_pretrained" if data == "folder" or "mnist3d" in data else "vmg"))


def resolve(tree: Tree) -> Tree:
    """With nothing left to the model, and the folder of images absolute, so that a run resumes from anywhere."""
    from capsnets.models.published import as_published
    from capsnets.models.registry import default_options

    name = model_name(tree)
    if tree.get("as_published"):
        chosen = {key for key, value in flatten(tree).items() if value is not None}
        tree = with_values(tree, {key: value for key, value in as_published(name).items() if key not in chosen})
    flat = flatten(tree)
    data = DataOptions(name=flat["data.name"], root=flat.get("data.root"))
    recipe = Recipe.for_model(name).completed(name, data)
    of_data = {"image_size": recipe.image_size, "augment": recipe.augment, "epochs": recipe.epochs}
    recipe_values = flatten(to_tree({"recipe": recipe, "data": of_data, "trainer": {"monitor": recipe.monitor}}))
    values = {key: value for key, value in recipe_values.items() if flat.get(key, "absent") is None}
    values["model.name"] = name
    for option, default in to_tree(default_options(name)).items():
        given = tree["model"].get(option, (flat | values).get("data.augment.flip") if option == "mirror" else default)
        values[f"model.{option}"] = default | given if isinstance(default, dict) and isinstance(given, dict) else given
    if data.root is not None or data.name == "folder":
        values["data.root"] = str(data.folder)
    return with_values(tree, values)


def to_config(tree: Tree, given: Collection[str] = ()) -> Config:
    """The one place where settings are checked."""
    values = {key: value for key, value in resolve(tree).items() if value is not None}
    for key, rest in ("model", "options"), ("trainer", "others"):
        named = {name: value for name, value in values[key].items() if f"{key}.{name}" in settings()}
        values[key] = named | {rest: {name: value for name, value in values[key].items() if name not in named}}
    config = Config(**values, given=frozenset(given))
    for name in vars(config.recipe).keys() - to_tree(Recipe()).keys():
        if getattr(config.recipe, name):
            raise ValueError(f"There is no option recipe.{name}. See those of data and trainer with --help.")
    return config
