"""A benchmark's command, and a digest of the settings that it resolves to."""

import importlib
import shlex
from collections.abc import Sequence
from functools import cache

from benchmarks.catalogue import BENCHMARKS, MAIN, MODELS, PEERS
from experiments.config.composing import as_tree, compose_with, given_keys
from experiments.config.identity import deciding_settings, fingerprint
from experiments.config.overrides import for_hydra
from experiments.config.schema import Config
from experiments.config.tree import to_config, to_tree

# These groups decide a figure only in the tasks that are named.
_TASKS_OF_GROUP = {"explain": ["planted"], "planted": ["planted"], "study": ["study"], "search": [], "eval": ["eval"]}


def overrides(name: str, model: str, **places: object) -> list[str]:
    """A checkpoint brings its own model."""
    benchmark = BENCHMARKS[name]
    words = shlex.split(benchmark.command if benchmark.after else f"{benchmark.command} {MODELS[model]}")
    return [word.format(**places) for word in words]


def config_of(arguments: Sequence[str]) -> Config:
    composed = compose_with([for_hydra(argument, False) for argument in arguments])
    tree = as_tree(composed)
    return to_config(tree, given_keys(composed.hydra, tree))


@cache
def digest(name: str, model: str) -> str:
    """Settings that are off are left out, so a new option changes no digest until it is turned on."""
    if model in PEERS:
        return fingerprint({"peer": importlib.import_module(f"benchmarks.{model}").SETTINGS, "on": digest(name, MAIN)})
    config = config_of(overrides(name, model, data="/data", ckpt="/best.ckpt", table="/table.csv"))
    values = {
        key: value
        for key, value in deciding_settings(to_tree(config)).items()
        if value is not None and value is not False and value not in ([], {})
        if config.task in _TASKS_OF_GROUP.get(key.partition(".")[0], [config.task])
    }
    after = BENCHMARKS[name].after
    return fingerprint(values | {"after": after and digest(after, model)})
