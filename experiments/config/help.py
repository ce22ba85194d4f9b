"""`--help`: the settings of a study, or all of them, with their values and meanings."""

import json
from collections.abc import Iterator, Sequence

from experiments.config.composing import CONF, as_tree, compose_with, key_of
from experiments.config.tree import Tree, flatten, group_of, resolve, settings

_HEADER = """\
Capsule networks that know when they don't know. A research tool, not a medical device.

  capsnets task=inspect data=folder data.root=SCANS
  capsnets task=study data=folder data.root=SCANS out=RUN
  capsnets task=predict ckpt=RUN/checkpoints/best.ckpt input=FOLDER
  capsnets -m model=vmg,cnn data=covid seed=0,1,2
"""
_FOOTER = """
--help all lists every option, model and data set, and --help model=NAME lists a model's options.
--cfg job prints what a command would use, and --hydra-help lists Hydra's own flags."""
_OF_A_STUDY = {
    "What to do": ("task", "out", "resume", "ckpt", "input"),
    "Your images, with data=folder": (
        *("data.root", "data.csv", "data.columns.label", "data.columns.group"),
        *("data.target", "data.sample", "data.covariates"),
    ),
    "The study": ("study.models", "study.folds", "study.leave_out", "eval.by", "seed"),
    "The operating point": ("uncertainty.positive", "uncertainty.sensitivity", "uncertainty.specificity"),
}
_SHOWN_AS = {"out": "outputs/DATE/TIME"}
_COLUMN = 44


def _line(key: str, value: object, meaning: str) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    setting = f"  {key}={text}"
    gap = " " * (_COLUMN - len(setting)) if len(setting) < _COLUMN else "\n" + " " * _COLUMN
    return f"{setting}{gap}{meaning}"


def _model_options(tree: Tree) -> Iterator[str]:
    from capsnets.models.registry import option_help

    meanings = option_help(tree["model"]["name"])
    for name, value in tree["model"].items():
        if f"model.{name}" not in settings():
            yield _line(f"model.{name}", value, meanings.get(name, ""))


def _options_of_a_study(tree: Tree) -> Iterator[str]:
    flat = flatten(tree) | _SHOWN_AS
    for title, keys in _OF_A_STUDY.items():
        yield f"\n{title}:"
        yield from (_line(key, flat.get(key), str(settings()[key].description)) for key in keys)


def _every_option(tree: Tree) -> Iterator[str]:
    yield "\nGroups:"
    for folder in sorted(path for path in CONF.iterdir() if path.is_dir()):
        yield f"  {folder.name}={', '.join(sorted(file.stem for file in folder.glob('[!_]*.yaml')))}"
    yield "\nOptions:"
    flat = flatten(tree) | _SHOWN_AS
    for key, field in settings().items():
        if key in ("callbacks", "metrics") or (group_of(field) and "." not in key):
            yield f"\n{key}: {field.description}"
        elif field.description and not group_of(field):
            yield _line(key, flat.get(key, {}), field.description)
        if key == "model.region":
            yield from _model_options(tree)


def help_text(overrides: Sequence[str], everything: bool) -> str:
    """The values are those that the `overrides` give. Only a model's options need PyTorch to be imported."""
    tree = as_tree(compose_with(overrides))
    if everything:
        lines = list(_every_option(resolve(tree)))
    elif "model" in map(key_of, overrides):
        lines = [f"\nThe options of {tree['model']['name']}:", *_model_options(resolve(tree))]
    else:
        lines = list(_options_of_a_study(tree))
    return "\n".join([_HEADER.rstrip(), *lines, _FOOTER])
