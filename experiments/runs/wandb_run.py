"""Starting a run in Weights & Biases, in the mode that the user set there."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datamodules.settings import as_list
from experiments.config.schema import LoggerSettings
from experiments.config.tree import Tree, flatten, with_values

log = logging.getLogger(__name__)

STEP = "trainer/global_step"  # Lightning's name for it
_LONGEST_TAG = 64
_PRIVATE = "input", "data.root", "data.csv", "data.group_pattern"


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def is_logged_in() -> bool:
    """To the server that W&B's settings name. It asks neither that server nor the user."""
    wandb = import_wandb()
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except (wandb.Error, ValueError):
        return False


def wanted_mode(settings: LoggerSettings) -> str:
    """`wandb offline`, `wandb disabled` and $WANDB_MODE hold, unless logger.mode says otherwise."""
    wandb = import_wandb()
    overridden = {} if settings.mode == "auto" else {"mode": settings.mode}
    return str(wandb.setup(wandb.Settings(silent=True, **overridden)).settings.mode)


def _without_paths(config: Tree) -> Tree:
    """A path to users' images may name a patient."""
    hidden = "(not uploaded)"
    flat = flatten(config)
    values: Tree = {key: hidden for key in _PRIVATE if flat.get(key) is not None}
    values["ood"] = [hidden if os.path.exists(str(n)) or os.sep in str(n) else n for n in as_list(config["ood"])]
    return with_values(config, values)


def start_wandb(
    settings: LoggerSettings,
    folder: Path,
    *,
    job_type: str,
    name: str,
    group: str | None = None,
    run_id: str | None = None,
    tags: Sequence[object] = (),
    config: Mapping[str, Any] | None = None,
) -> Any:
    wandb = import_wandb()
    mode = wanted_mode(settings)
    is_online = mode not in ("offline", "dryrun", "disabled")
    if is_online and not is_logged_in():
        if settings.mode == "online" or os.environ.get("WANDB_MODE"):
            log.warning("You are not logged in to W&B, so this run is logged offline. Run `wandb login`.")
        mode = "offline"
        is_online = False
    arguments: dict[str, Any] = {
        "project": str(settings.project),
        "entity": settings.entity,
        "dir": folder,
        "id": run_id,
        "name": name,
        "group": str(settings.group or group or "") or None,
        "job_type": job_type,
        "tags": [str(tag)[:_LONGEST_TAG] for tag in (*tags, *as_list(settings.tags)) if tag],
        "config": config if config is None or settings.images else _without_paths(dict(config)),
        "reinit": "create_new",
        # The console and the command line hold file names, so neither is captured.
        "settings": wandb.Settings(console="off", x_disable_meta=True, silent=True, init_timeout=30),
    }
    try:
        run = wandb.init(mode=mode, resume="allow" if is_online and run_id else None, **arguments)
    except Exception as error:  # not all of W&B's errors share a base
        if not is_online:
            raise ValueError(f"W&B did not start: {error} Correct the logger settings, or use logger=csv.") from None
        log.warning(f"W&B cannot be reached ({error}), so this run is logged offline.")
        run = wandb.init(mode="offline", **arguments)
    run.define_metric(STEP)
    for curves in "train/*", "val/*":
        run.define_metric(curves, step_metric=STEP, step_sync=True)
    return run
