"""Weights & Biases. With `logger=csv`, every method does nothing."""

import io
import logging
import netrc
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

_LONGEST_TAG = 64


def is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    server = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    for file in os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc":
        try:
            if file:
                return server in netrc.netrc(file).hosts
        except (OSError, netrc.NetrcParseError):
            continue
    return False


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """A path to users' images may name a patient."""

    def hidden(value: object) -> str | None:
        return None if value is None else "(not uploaded)"

    data = config["data"] | {key: hidden(config["data"].get(key)) for key in ("root", "csv")}
    ood = config["ood"] if isinstance(config["ood"], list) else [config["ood"]] if config["ood"] else []
    ood = [hidden(name) if os.path.exists(str(name)) or os.sep in str(name) else name for name in ood]
    return {**config, "input": hidden(config["input"]), "data": data, "ood": ood}


class Tracker:
    def __init__(
        self,
        settings: Mapping[str, Any],
        folder: Path,
        *,
        job_type: str,
        name: str,
        group: str | None = None,
        run_id: str | None = None,
        tags: Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = settings
        self.run: Any = None
        if settings["name"] != "wandb":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode = settings["mode"]
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or ("online" if is_logged_in() else "offline")
        if mode == "online" and not is_logged_in():
            log.warning("You are not logged in to W&B, so this run is logged offline. Run `wandb login`.")
            mode = "offline"
        if config is not None and not settings["images"]:
            config = _without_paths(config)
        own_tags = settings["tags"] if isinstance(settings["tags"], list) else [settings["tags"]]
        arguments: dict[str, Any] = {
            "project": str(settings["project"]),
            "entity": settings["entity"],
            "dir": folder,
            "id": run_id,
            "name": name,
            "group": str(settings["group"] or group or "") or None,
            "job_type": job_type,
            "tags": [str(tag)[:_LONGEST_TAG] for tag in (*tags, *own_tags) if tag],
            "config": config,
            "reinit": "create_new",
            # The console and the command line hold file names, so neither is captured.
            "settings": wandb.Settings(console="off", x_disable_meta=True, silent=True, init_timeout=30),
        }
        try:
            self.run = wandb.init(mode=mode, resume="allow" if mode == "online" and run_id else None, **arguments)
        except Exception as error:  # not all of W&B's errors share a base
            if mode != "online":
                raise ValueError(
                    f"W&B did not start: {error} Correct the logger settings, or use logger=csv."
                ) from None
            log.warning(f"W&B cannot be reached ({error}), so this run is logged offline.")
            self.run = wandb.init(mode="offline", **arguments)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self.run:
            self.run.log(dict(metrics), step=step, commit=True)

    def summarise(self, metrics: Mapping[str, Any]) -> None:
        if self.run:
            self.run.summary.update(dict(metrics))

    def image(self, key: str, png: bytes, private: bool) -> None:
        if self.run and (self.settings["images"] or not private):
            import wandb
            from PIL import Image

            self.run.log({f"figures/{key}": wandb.Image(Image.open(io.BytesIO(png)))})

    def table(self, key: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        if self.run:
            import wandb

            self.run.log({f"tables/{key}": wandb.Table(columns=list(header), data=[list(row) for row in rows])})

    def checkpoint(self, path: Path) -> None:
        if self.run and self.settings["checkpoints"]:
            self.run.log_artifact(str(path), name=f"model-{self.run.id}", type="model")

    def finish(self, failed: bool) -> None:
        run, self.run = self.run, None
        if not run:
            return
        if run.offline:
            log.info(f"W&B logged offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
        elif not run.disabled:
            log.info(f"W&B: {run.url}")
        run.finish(exit_code=int(failed))
        import wandb

        wandb.teardown()  # its service and settings would pass to the next job, and to child processes
