"""`--help`: every setting with its value and its meaning."""

import json
from collections.abc import Iterator, Sequence

from experiments.config.composing import CONF, as_tree, compose_with
from experiments.config.tree import Tree, flatten, group_of, resolve, settings

_HEADER = """\
Capsule networks that know when they don't know. A research tool, not a medical device.

  capsnets model=vmg data=covid
  capsnets task=study data=folder data.root=SCANS study.models=[vmg_plus,cnn]
  capsnets task=predict ckpt=RUN/checkpoints/best.ckpt input=FOLDER
  capsnets -m model=vmg,cnn seed=0,1,2

--cfg job prints what a command would use, and --hydra-help lists Hydra's own flags.
"""
_COLUMN = 44


def _line(key: str, value: object, meaning: str) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    setting = f"  {key}={text}"
    gap = " " * (_COLUMN - len(setting)) if len(setting) < _COLUMN else "\n" + " " * _COLUMN
    return f"{setting}{gap}{meaning}"


def _options(tree: Tree) -> Iterator[str]:
    from capsnets.models.registry import option_help

    flat = flatten(tree) | {"out": "outputs/DATE/TIME"}
    for key, field in settings().items():
        if key in ("callbacks", "metrics") or (group_of(field) and "." not in key):
            yield f"\n{key}: {field.description}"
        elif field.description and not group_of(field):
            yield _line(key, flat.get(key, {}), field.description)
        if key == "model.region":
            meanings = option_help(tree["model"]["name"])
            for name, value in tree["model"].items():
                if f"model.{name}" not in settings():
                    yield _line(f"model.{name}", value, meanings.get(name, ""))


def help_text(overrides: Sequence[str]) -> str:
    """The values are those that the `overrides` give, so `--help model=cnn` shows that model's options."""
    lines = [_HEADER, "Groups:"]
    for folder in sorted(path for path in CONF.iterdir() if path.is_dir()):
        lines.append(f"  {folder.name}={', '.join(sorted(file.stem for file in folder.glob('[!_]*.yaml')))}")
    return "\n".join([*lines, "\nOptions:", *_options(resolve(as_tree(compose_with(overrides))))])
