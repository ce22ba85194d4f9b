"""Between what people type and Hydra's override grammar."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGED = Path(__file__).parent / "conf"
CONF = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1] / "conf"  # a wheel, or a checkout

_PATH_KEYS = ("out", "ckpt", "input", "resume", "runs_csv", "data.root", "data.csv", "data.cache_dir", "eval.compare")


def quote_path(argument: str, multirun: bool) -> str:
    """Quote a path for Hydra, which would trip over its accents, brackets, commas or `=`."""
    key, _, value = argument.partition("=")
    if key not in _PATH_KEYS or value in ("", "null") or value[0] in "'\"":
        return argument
    is_hydra_syntax = (
        (value[0], value[-1]) == ("[", "]") or (multirun and "," in value and key != "out") or "${" in value
    )
    if is_hydra_syntax and not os.path.exists(value):
        return argument
    escaped = re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + (match[2] and "\\'"), value.replace("${", "\\${"))
    return f"{key}='{escaped}'"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _known_options() -> set[str]:
    import yaml

    options = {folder.name for folder in CONF.iterdir() if folder.is_dir()}
    for file in CONF.rglob("*.yaml"):
        text = file.read_text()
        at_top = file.parent == CONF or text.startswith("# @package _global_")
        options |= flatten(yaml.safe_load(text) or {}, "" if at_top else f"{file.parent.name}.").keys()
    return options


def explain_hydra_error(error: Exception) -> str:
    text = str(error)
    if match := re.match(r"Could not override '([^']+)'", text):
        if match[1] in (known := _known_options()):
            return f"The chosen model, data set or logger has no option {match[1]}. See them with --cfg job."
        close = difflib.get_close_matches(match[1], known, n=1)
        return f"There is no option {match[1]}. {f'Did you mean {close[0]}?' if close else 'See them with --help.'}"
    if match := re.search(r"Could not find '(\w+)/([^']+)'", text):
        choices = sorted(file.stem for file in (CONF / match[1]).glob("[!_]*.yaml"))
        if choices:
            return f"There is no {match[1]}={match[2]}. Choose from {', '.join(choices)}."
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b]."
    if type(error).__name__ == "OverrideParseException":
        example = "\"ood=['my scans (old)']\""
        return (
            f"Cannot read the override {getattr(error, 'override', '')!r}. Write key=value, and quote a value "
            f"that has accents, brackets, commas or = twice, for the shell and for Hydra: {example}."
        )
    return text.split("\nConfig search path")[0].strip()
