"""When two jobs compute the same."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress

from capsnets.formats.upgrade import earlier_defaults, stored_alike
from experiments.config.tree import Tree, defaults, facts_of, flatten, settings, to_config, to_tree


def is_incidental(key: str) -> bool:
    return any("incidental" in facts_of(settings().get(name)) for name in (key, key.partition(".")[0]))


def deciding_settings(tree: Tree) -> Tree:
    """A named data set may move, but a user's folder is known by its path."""
    with suppress(ValueError):  # a job with a wrong setting still needs a folder, to record that it failed
        tree = to_tree(to_config(tree))
    flat = {key: value for key, value in flatten(tree).items() if not is_incidental(key)}
    if flat.get("data.name") != "folder":
        flat.pop("data.root", None)
    return flat


def fingerprint(values: Tree) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def identity(tree: Tree) -> str:
    """A setting counts only where it departs from its default, so that a new one changes no job's name."""
    default_values = flatten(defaults())
    return fingerprint(
        {key: value for key, value in deciding_settings(tree).items() if value != default_values.get(key)}
    )


def differences(stored: Tree, asked: Tree, given: Collection[str]) -> list[str]:
    """The keys in which a command departs from a stored run. A default that has changed since is no departure."""
    old, new = deciding_settings(stored), deciding_settings(asked)
    kept = {key for key, value in earlier_defaults(stored).items() if old.get(key) == value and key not in given}
    kept |= {key for key, value in stored_alike(stored).items() if new.get(key) == value}
    return [key for key in old | new if key not in kept and old.get(key) != new.get(key)]
