"""Between what people type and Hydra's override grammar."""

import difflib
import os
import re
import shlex

from datamodules.settings import as_list
from experiments.config.composing import CONF, key_of
from experiments.config.tree import facts_of, settings

_OPEN_GROUPS = "model.", "search.space.", "eval.class_map."  # whose keys Hydra does not know beforehand


def quoted(text: str) -> str:
    """A value that Hydra takes letter for letter."""
    text = re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)
    return "'" + re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + (match[2] and "\\'"), text) + "'"


def naming_plugins(plugins: object) -> str:
    """Returns the override, as it is typed in a shell."""
    names = (name if re.fullmatch(r"[\w./-]+", name, re.ASCII) else quoted(name) for name in map(str, as_list(plugins)))
    return shlex.quote(f"plugins=[{','.join(names)}]")


def resuming(folder: object, plugins: object) -> str:
    """Returns the overrides that go on with a stopped run, as they are typed in a shell."""
    return shlex.quote(f"resume={folder}") + (f" {naming_plugins(plugins)}" if plugins else "")


def _is_interpolation(value: str) -> bool:
    """Whether each `${...}` names a resolver or a setting."""
    names = re.findall(r"\$\{([^}]*)\}", value)
    return bool(names) and all(":" in name or name.partition(".")[0] in settings() for name in names)


def _quote_path(argument: str, multirun: bool) -> str:
    """Hydra would trip over a path's accents, brackets, commas or `=`."""
    name, _, value = argument.partition("=")
    key = key_of(name)
    facts = facts_of(settings().get(key))
    if "text" not in facts or value in ("", "null") or value[0] in "'\"":
        return argument
    is_list = "list" in facts and (value[0], value[-1]) == ("[", "]")
    is_swept = multirun and "," in value and key != "out"
    if (is_list or is_swept or _is_interpolation(value)) and not os.path.exists(value):
        return argument
    return f"{name}={quoted(value)}"


def for_hydra(argument: str, multirun: bool) -> str:
    # Hydra refuses a `+` for a key that exists, and the docs offer one for any argument of the Trainer.
    if argument.startswith(("+trainer.", "+model.", *_OPEN_GROUPS)):
        argument = f"++{argument.lstrip('+')}"
    return _quote_path(argument, multirun)


def _unknown_option(key: str) -> str:
    known = {folder.name for folder in CONF.iterdir() if folder.is_dir()}
    known |= {name for name, field in settings().items() if field.description}
    if close := difflib.get_close_matches(key, known, n=1, cutoff=0.9):
        return f"There is no option {key}. Did you mean {close[0]}?"
    if key.startswith(("trainer.", "callbacks.")):
        return f"There is no option {key}. To pass it on to Lightning, write +{key}."
    if key.startswith("metrics."):
        return f"There is no option {key}. To add a metric, write +{key}."
    close = difflib.get_close_matches(key, known, n=1)
    return f"There is no option {key}. {f'Did you mean {close[0]}?' if close else 'See them with --help.'}"


def explain_hydra_error(error: Exception) -> str:
    text = str(error)
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown_option(match[1])
    if match := re.search(r"Could not find '(\w+)/([^']+)'", text):
        choices = sorted(file.stem for file in (CONF / match[1]).glob("[!_]*.yaml"))
        if choices:
            of_user = " For your own, add plugins=[FILE.py]." * (match[1] in ("model", "data"))
            return f"There is no {match[1]}={match[2]}. Choose from {', '.join(choices)}.{of_user}"
    if "full_key: hydra.runtime.output_dir" in text:
        return "Hydra cannot sweep in a folder whose name has an unclosed ${. Choose another out=."
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b]."
    if type(error).__name__ == "OverrideParseException":
        example = "\"ood=['my scans (old)']\""
        return (
            f"Cannot read the override {getattr(error, 'override', '')!r}. Write key=value, and quote a value "
            f"that has accents, brackets, commas or = twice, for the shell and for Hydra: {example}."
        )
    return text.split("\nConfig search path")[0].strip()
