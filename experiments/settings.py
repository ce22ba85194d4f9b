"""A job's resolved configuration as plain dicts: its checks, its identity, and the objects that it describes."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from capsnets.checks import require_choice, require_count, require_flag, require_number
from capsnets.explain.methods import METHODS
from capsnets.explain.relevance import RULES
from capsnets.kernels import BACKENDS
from capsnets.recipe import Recipe
from capsnets.uncertainty.predictor import OOD_SCORES
from datamodules import Augmentation, DataOptions
from experiments.overrides import CONF, flatten

Config = dict[str, Any]

TASKS = ("train", "eval", "predict", "explain", "report", "benchmark", "export", "dashboard")
_CHOICES: dict[str, Collection[str]] = {
    "task": TASKS,
    "backend": BACKENDS,
    "trainer.accelerator": ("auto", "cpu", "gpu", "cuda"),
    "trainer.monitor": ("accuracy", "balanced_accuracy", "nll"),
    "uncertainty.sets": ("marginal", "per_class"),
    "uncertainty.ood_score": OOD_SCORES,
    "explain.rule": RULES,
    "explain.baseline": ("black", "blur"),
    "logger.name": ("wandb", "csv"),
    "logger.mode": ("auto", "online", "offline", "disabled"),
}
_LISTS: dict[str, Collection[str]] = {
    "then": ("eval", "explain", "export"),
    "explain.methods": METHODS,
    "benchmark.backends": ("kernel", "reference", "compiled"),
}
_COUNTS = {"seed": 0, "data.epochs": 1, "trainer.devices": 1, "eval.robustness_images": 0, "explain.steps": 1}
_OPTIONAL_COUNTS = {
    **dict.fromkeys(["trainer.max_epochs", "trainer.threads", "uncertainty.samples"], 1),
    **dict.fromkeys(["eval.images", "eval.ood_images", "explain.examples"], 1),
    "explain.images": 0,
}

# What says where and how fast a run goes, and not what it computes.
_INCIDENTAL = (
    *("out", "resume", "runs_csv", "name", "backend", "model.backend", "logger.", "benchmark."),
    *("data.download", "data.download_timeout", "data.cache_dir"),
    *("trainer.threads", "trainer.compile", "trainer.checkpoint_seconds", "trainer.accelerator"),
)


def _check_names(config: Config) -> None:
    """Hydra lets `+key=value` add anything; a key that nothing reads is a mistake."""
    base = yaml.safe_load((CONF / "config.yaml").read_text())
    known = {group: list(base[group]) for group in ("recipe", "uncertainty", "eval", "explain", "benchmark")}
    known["data"] = ["epochs", *(field.name for field in fields(DataOptions))]
    for group, default in ("trainer", "default"), ("logger", "wandb"):
        known[group] = list(yaml.safe_load((CONF / group / f"{default}.yaml").read_text()))
    for key in config:
        require_choice("An option", key, sorted({*base, *known} - {"defaults", "hydra"}))
    for group, names in known.items():
        for key in config[group]:
            require_choice(f"An option under {group}", key, names)


def check(config: Config) -> None:
    _check_names(config)
    flat = flatten(config)
    for key, choices in _CHOICES.items():
        if key in flat:
            require_choice(key, flat[key], choices)
    for key, choices in _LISTS.items():
        for value in as_list(flat[key]):
            require_choice(f"Each of {key}", value, choices)
    for key, least in (_COUNTS | _OPTIONAL_COUNTS).items():
        if key in _COUNTS or flat[key] is not None:
            require_count(key, flat[key], least)
    if flat["trainer.max_steps"] not in (None, -1):
        require_count("trainer.max_steps", flat["trainer.max_steps"])
    if flat["trainer.gradient_clip_val"] is not None:
        require_number("trainer.gradient_clip_val", flat["trainer.gradient_clip_val"], above=0)
    require_choice("trainer.precision", str(flat["trainer.precision"]), ("32", "32-true", "bf16-mixed", "16-mixed"))
    require_number("seed", flat["seed"], below=2**32)
    require_number("trainer.checkpoint_seconds", flat["trainer.checkpoint_seconds"], least=0)
    require_number("benchmark.seconds", flat["benchmark.seconds"], above=0)
    for key in "uncertainty.coverage", "uncertainty.ood_keep":
        require_number(key, flat[key], above=0, below=1)
    for key in "logger.images", "logger.checkpoints", "trainer.compile":
        require_flag(key, flat.get(key, False))
    if flat.get("runs_csv") and flat["task"] != "report":
        raise ValueError("Only task=report writes runs_csv. Run it afterwards, with input= the runs' folder.")
    if not flat["out"]:
        raise ValueError("out must name a folder. Leave it out to get a new one under outputs/.")
    Recipe(**config["recipe"])
    data_options(config["data"])


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def as_path(value: object) -> Path:
    return Path(str(value)).expanduser()


def required(config: Config, key: str, example: str) -> Any:
    if config[key] in (None, "", []):
        raise ValueError(f"task={config['task']} needs {key}=..., such as {key}={example}.")
    return config[key]


def data_options(data: Mapping[str, Any]) -> DataOptions:
    options = {key: value for key, value in data.items() if key not in ("epochs", "augment")}
    augment = data.get("augment") or {}
    if not isinstance(augment, dict):
        raise ValueError("data.augment is a group. Set its parts, as in data.augment.shift=2 data.augment.flip=true.")
    for key in augment:
        require_choice("An option under data.augment", key, [field.name for field in fields(Augmentation)])
    return DataOptions(**options, augment=Augmentation(**augment))


def is_incidental(key: str) -> bool:
    return any(key == name or (name.endswith(".") and key.startswith(name)) for name in _INCIDENTAL)


def identity(config: Config) -> str:
    """Equal for two jobs that compute the same. A known set may move, but a user's folder is named by its path."""
    settings = {key: value for key, value in flatten(config).items() if not is_incidental(key)}
    if config["data"]["name"] != "folder":
        del settings["data.root"]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
