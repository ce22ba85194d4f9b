"""A run's folder, and what its task adds to it: metrics, report sections and the W&B run."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from experiments.files import write_json, write_text
from experiments.machine import choose_device, describe_hardware, source_commit
from experiments.reporting.page import Page
from experiments.settings import Config, identity
from experiments.tracking import Tracker

FOLDER_FORMAT = 1
_RESULTS = "checkpoints/*.ckpt", "metrics.json", "predictions.csv", "report.html", "tables.md", "model.onnx"


def _read_mapping(path: Path, parse: Any, keys: Collection[str]) -> dict[str, Any]:
    try:
        content = parse(path.read_text(encoding="utf-8-sig"))
    except (ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict) or not all(key in content for key in keys):
        raise ValueError(f"{path} is damaged. Restore it from a copy.")
    return content


def read_record(folder: Path) -> dict[str, Any]:
    """`run.json`: the folder's format, the run's id and status, and where it ran."""
    if not (folder / "run.json").is_file():
        raise ValueError(f"{folder} is not a run's folder. Give the folder that holds config.yaml and run.json.")
    record = _read_mapping(folder / "run.json", json.loads, ["format_version"])
    if not isinstance(record["format_version"], int) or record["format_version"] > FOLDER_FORMAT:
        raise ValueError(f"{folder} has the newer format {record['format_version']}. Upgrade capsnets.")
    return _read_mapping(folder / "run.json", json.loads, ["id", "task", "status"])


def read_config(folder: Path) -> Config:
    return _read_mapping(folder / "config.yaml", yaml.safe_load, ["task", "seed", "model", "data", "trainer"])


def read_metrics(folder: Path) -> dict[str, Any]:
    return _read_mapping(folder / "metrics.json", json.loads, [])


def job_name(config: Config) -> str:
    parts = [config["model"].get("name"), config["data"]["name"]] if config["task"] == "train" else [config["task"]]
    return re.sub(r"[^\w.-]", "_", "-".join([*map(str, parts), f"seed{config['seed']}"]))


class Run:
    """A task checks its input first and then calls `start`, so that a mistake leaves nothing behind.

    `typed` holds the keys of the overrides on the command line.
    """

    def __init__(
        self, config: Config, folder: Path, typed: Collection[str] = (), sweep: str | None = None, resume: bool = False
    ) -> None:
        self.config, self.folder, self.typed, self.sweep = config, folder.absolute(), typed, sweep
        self.record: dict[str, Any] = read_record(folder) if resume else {"id": uuid.uuid4().hex[:12]}
        self.resume, self.started = resume, False
        self.metrics: dict[str, Any] = {}
        self.page = Page()
        self.tracker = Tracker({"name": "csv"}, folder, job_type="", name="")
        self._lock = FileLock(self.folder / ".lock", timeout=0)
        self._refuse_if_taken()

    def _refuse_if_taken(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"out={self.folder} is a file. Name a folder.")
        foreign = (self.folder / "config.yaml").exists() and not (self.folder / "run.json").exists()
        if not self.resume and (foreign or any(any(self.folder.glob(pattern)) for pattern in _RESULTS)):
            raise ValueError(f"{self.folder} already holds a run. Choose another out=, or go on with resume=.")

    def start(self, tags: Collection[str] = (), **facts: Any) -> None:
        """Create the folder and the W&B run, with `facts` for run.json. A second call adds nothing."""
        if self.started:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"Another process is running in {self.folder}. Wait for it, or change out=.") from None
        self._refuse_if_taken()
        self.started = True
        config = self.config
        self.record |= {"format_version": FOLDER_FORMAT, "task": config["task"], "settings": identity(config)}
        self.record |= {"commit": source_commit(), "sweep": self.sweep or self.record.get("sweep"), **facts}
        with suppress(ValueError):  # a job that failed for lack of its device has none to name
            self.record["hardware"] = describe_hardware(choose_device(config["trainer"]["accelerator"]))
        self._write_status("running")
        write_text(self.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        if config["task"] == "train":
            tags = [config["model"].get("name"), config["data"]["name"], config["name"]]
        self.tracker = Tracker(
            config["logger"],
            self.folder,
            job_type=config["task"],
            name=job_name(config),
            group=self.record["sweep"],
            run_id=self.record["id"],
            tags=list(tags),
            config=config,
        )

    def _write_status(self, status: str) -> None:
        self.record["status"] = status
        write_json(self.folder / "run.json", self.record)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.metrics |= metrics
        write_json(self.folder / "metrics.json", self.metrics)
        self.tracker.summarise(metrics)

    def finish(self) -> None:
        if self.page.sections:
            self.page.publish(self.folder, self.tracker)
        self._write_status("finished")
        self.tracker.finish(failed=False)
        self._lock.release()

    def abandon(self, status: str) -> None:
        """Record a failure or an interruption, as far as the disk allows."""
        if self.started:
            with suppress(OSError):
                self._write_status(status)
            with suppress(Exception):  # the first error is the one to report
                self.tracker.finish(failed=True)
        self._lock.release()
