"""Hydra's side of the configuration: where the presets lie, and what a command chose."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from datamodules.settings import as_list
from experiments.config.tree import Tree, defaults, flatten

_PACKAGED = Path(__file__).parents[1] / "conf"
CONF = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "conf"  # a wheel, or a checkout
_OWN_GROUPS = "data", "model", "trainer", "logger", "callbacks"  # their files choose; the other groups are presets
_REQUEUES = 20

ConfigStore.instance().store("schema", defaults())
for _family, _facts in yaml.safe_load((files("datamodules") / "sets" / "medmnist.yaml").read_bytes()).items():
    for _name in (f"{_family}_{size}" for size in sorted(_facts["md5"])[1:]):
        ConfigStore.instance().store(_name, {"defaults": [_family, "_self_"], "name": _name}, group="data")


def requeue_at_time_limit() -> None:
    """Hydra's Slurm launcher would give a job up at its first time limit."""
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    Plugins.instance()  # Finding the launchers stores their own defaults, so that has to come first.
    ConfigStore.instance().store("submitit_slurm", SlurmQueueConf(max_num_timeout=_REQUEUES), group="hydra/launcher")


def preset_folders(hydra: Any) -> list[Path]:
    return [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]


def use_plugins(plugins: object, folders: Sequence[Path]) -> None:
    """Import them, and offer what they register as model= and data=, unless one of the folders has such a preset."""
    if not plugins:
        return
    from capsnets.models import list_models
    from capsnets.plugins import import_plugins
    from datamodules.sets import list_sets

    import_plugins(map(str, as_list(plugins)))
    presets: dict[tuple[str, str], Tree] = {("model", name): {"name": name} for name in list_models()}
    presets |= {("data", name): {"defaults": ["_base", "_self_"], "name": name} for name in list_sets()}
    for (group, name), preset in presets.items():
        if not any((folder / group / f"{name}.yaml").exists() for folder in (CONF, *folders)):
            ConfigStore.instance().store(name, preset, group=group)


def as_tree(composed: DictConfig) -> Tree:
    keys = [str(key) for key in composed if key != "hydra"]
    values: Any = {key: composed[key] for key in keys}
    return {k: OmegaConf.to_container(v, resolve=True) if OmegaConf.is_config(v) else v for k, v in values.items()}


def compose_with(overrides: Sequence[str], name: str = "config") -> DictConfig:
    """With its `hydra` node. Within a job, the presets are those on that job's search path."""
    if GlobalHydra.instance().is_initialized():
        return compose(name, list(overrides), return_hydra_config=True)
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose(name, list(overrides), return_hydra_config=True)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _preset_keys(file: Path) -> set[str]:
    preset = yaml.safe_load(file.read_bytes()) or {}
    chosen = {str(key) for entry in preset.pop("defaults", []) if isinstance(entry, dict) for key in entry}
    preset.pop("hydra", None)
    return {key.removeprefix("override ").lstrip("/") for key in chosen} | flatten(preset).keys()


def given_keys(hydra: Any, tree: Tree) -> set[str]:
    """The keys and groups that were typed or come from a preset, whatever their values."""
    typed = {key_of(str(override)) for override in hydra.overrides.task}
    folders = preset_folders(hydra)
    given = set(typed)
    for group, choice in hydra.runtime.choices.items():
        if choice and group not in _OWN_GROUPS and not group.startswith("hydra/"):
            presets = [folder / group / f"{choice}.yaml" for folder in folders]
            given |= next((_preset_keys(file) for file in presets if file.is_file()), set())
    flat = flatten(tree)
    default_values = flatten(defaults())
    # A group that was typed as one dict, and a main configuration of the user's own.
    given |= {key for key in flat if key.partition(".")[0] not in _OWN_GROUPS and flat[key] != default_values.get(key)}
    return given - ({"out"} - typed)
