"""Reading a run's folder."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from capsnets.formats.upgrade import FORMAT_VERSION, upgrade_config
from experiments.config.tree import Tree


def _read_mapping(path: Path, parse: Callable[[bytes], Any], keys: Collection[str]) -> dict[str, Any]:
    try:
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict) or not all(key in content for key in keys):
        raise ValueError(f"{path} is damaged. Restore it from a copy.")
    return content


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def read_record(folder: Path) -> dict[str, Any]:
    """`run.json`: the folder's format, the run's id and status, and where it ran."""
    if not is_run(folder):
        raise ValueError(f"{folder} is not a run's folder. Give the folder that holds config.yaml and run.json.")
    record = _read_mapping(folder / "run.json", json.loads, ["format_version"])
    if not isinstance(record["format_version"], int) or record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} has the newer format {record['format_version']}. Upgrade capsnets.")
    return _read_mapping(folder / "run.json", json.loads, ["id", "task", "status"])


def read_config(folder: Path) -> Tree:
    keys = "task", "seed", "model", "data", "trainer"
    return upgrade_config(_read_mapping(folder / "config.yaml", yaml.safe_load, keys))


def read_metrics(folder: Path) -> dict[str, Any]:
    return _read_mapping(folder / "metrics.json", json.loads, [])
