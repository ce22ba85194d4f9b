"""Starting a run in Weights & Biases, in the mode that the user set there."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from capsnets.layers.backbone_weights import PUBLISHED, RANDOM
from datamodules.settings import as_list
from experiments.config.identity import fingerprint
from experiments.config.schema import LoggerSettings

log = logging.getLogger(__name__)

STEP = "trainer/global_step"  # Lightning's name for it
_LONGEST_TAG = 64
_SECONDS_TO_FINISH = 60  # W&B would wait for its server without limit.
_SECONDS_TO_FINISH_WITH_CHECKPOINT = 600
_PATHS = (
    *("out", "ckpt", "init", "input", "resume", "runs_csv", "plugins", "eval.compare", "model.weights"),
    *("data.root", "data.csv", "data.cache_dir", "data.group_pattern"),
)
_NAMES_A_PATH = re.compile(r"(^|[._])(dir|dirpath|path|file|filename|folder)$")  # as a callback's arguments do
_HAS_FOLDERS = re.compile(r"(?!(train|val|routing)/).*[/\\]", re.DOTALL)  # A logged metric has a slash too.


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


def holds_path(key: str, value: object) -> bool:
    """Any path may name a patient, even that of a run's folder."""
    if value is None or (key == "model.weights" and value in (PUBLISHED, RANDOM)):
        return False
    if key == "ood" and os.path.exists(str(value)):
        return True
    return bool(key in _PATHS or _NAMES_A_PATH.search(key) or _HAS_FOLDERS.match(str(value)))


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _without_paths(item, f"{key}.{name}".removeprefix(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    return "(not uploaded)" if holds_path(key, value) else value


def _run_settings(settings: LoggerSettings) -> Any:
    """W&B would capture the console, the command line, the host, the script's path and the folder's git remote."""
    wandb = import_wandb()
    seconds = _SECONDS_TO_FINISH_WITH_CHECKPOINT if settings.checkpoints else _SECONDS_TO_FINISH
    return wandb.Settings(
        console="off",
        x_disable_meta=True,
        host="",
        program="capsnets",
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        silent=True,
        init_timeout=30,
        finish_timeout=wandb.setup().settings.finish_timeout or seconds,
        finish_timeout_raises=True,
    )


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
    if group and not settings.images:
        group = f"sweep-{fingerprint({'folder': group})}"  # It is a folder's name, which may be a patient's.
    arguments: dict[str, Any] = {
        "project": str(settings.project),
        "entity": settings.entity,
        "dir": folder,
        "id": run_id,
        "name": name,
        "group": str(settings.group or group or "") or None,
        "job_type": job_type,
        "tags": [str(tag)[:_LONGEST_TAG] for tag in (*tags, *as_list(settings.tags)) if tag],
        "config": config if config is None or settings.images else _without_paths(config),
        "reinit": "create_new",
        "settings": _run_settings(settings),
    }
    try:
        run = wandb.init(mode=mode, resume="allow" if is_online and run_id else None, **arguments)
    except Exception as error:  # not all of W&B's errors share a base
        if not is_online:
            raise ValueError(f"W&B did not start: {error} Correct the logger settings, or use logger=csv.") from None
        log.warning(f"W&B cannot be reached ({error}), so this run is logged offline.")
        run = wandb.init(mode="offline", **arguments)
    run.define_metric(STEP)
    for curves in "train/*", "val/*", "routing/*":
        run.define_metric(curves, step_metric=STEP, step_sync=True)
    return run
