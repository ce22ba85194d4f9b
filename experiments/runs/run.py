"""A run's folder while a task fills it."""

import os
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsnets.devices import choose_device
from capsnets.formats.upgrade import FORMAT_VERSION
from experiments.config.identity import identity
from experiments.config.schema import Config
from experiments.config.tree import Tree, as_path, model_name, to_config, to_tree
from experiments.runs.files import write_json, write_yaml
from experiments.runs.machine import describe_hardware, source_commit
from experiments.runs.records import read_record
from experiments.runs.tracking import Tracker

RESUMABLE = "train", "study", "search"
_RESULTS = "checkpoints/*.ckpt", "metrics.json", "predictions.csv", "report.html", "tables.md", "model.onnx"
_PARTS = "folds", "trials"


def job_name(tree: Tree) -> str:
    parts = [model_name(tree), tree["data"].get("name")] if tree["task"] == "train" else [tree["task"]]
    return re.sub(r"[^\w.-]", "_", "-".join([*map(str, parts), f"seed{tree['seed']}"]))


def refuse_if_taken(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder for the results.")
    foreign = (folder / "config.yaml").exists() and not (folder / "run.json").exists()
    if foreign or any(any(folder.glob(name)) for name in (*_RESULTS, *_PARTS)):
        raise ValueError(f"{folder} already holds a run. Choose another folder, or go on with resume=.")


class Run:
    """A task checks its input first and then calls `start`, so that a mistake leaves nothing behind.

    `tree` is the configuration: with `resume`, the one that is stored in the folder.
    """

    def __init__(self, tree: Tree, given: Collection[str] = (), sweep: str | None = None, resume: bool = False) -> None:
        self._tree = tree
        self._given = given
        self._config: Config | None = None
        self.folder = as_path(tree["out"]).absolute()
        self.sweep = sweep
        self.resume = resume
        self.record: dict[str, Any] = read_record(self.folder) if resume else {"id": uuid.uuid4().hex[:12]}
        self.started = False
        self.metrics: dict[str, Any] = {}
        self.tracker = Tracker(self.folder)
        self._lock = FileLock(self.folder / ".lock", timeout=0)

    @property
    def config(self) -> Config:
        """Checked on first use, so that a sweep's job with a wrong setting can still record that it failed."""
        if self._config is None:
            self._config = to_config(self._tree, self._given)
        return self._config

    @config.setter
    def config(self, config: Config) -> None:
        self._config = config

    @property
    def is_finished(self) -> bool:
        return self.record.get("status") == "finished"

    @property
    def to_resume(self) -> Path:
        """The folder that the user should give as resume=."""
        return self.folder.parents[1] if "study" in self.record else self.folder

    def refuse_if_taken(self) -> None:
        if not self.resume:
            refuse_if_taken(self.folder)

    def start(self, tags: Collection[object] = (), tracked: bool = True, **facts: Any) -> None:
        """Create the folder and the logger's run, with `facts` for run.json. A second call adds nothing."""
        if self.started:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"Another process is running in {self.folder}. Wait for it, or change out=.") from None
        self.refuse_if_taken()
        self.started = True
        tree = self._settings
        self.record |= {"format_version": FORMAT_VERSION, "task": tree["task"]}
        self.record.setdefault("settings", identity(tree))
        self.record |= {"commit": source_commit(), "sweep": self.sweep or self.record.get("sweep"), **facts}
        with suppress(ValueError):  # a job that failed for lack of its device has none to name
            self.record["hardware"] = describe_hardware(choose_device(tree["trainer"]["accelerator"]))
        self._write_status("running")
        write_yaml(self.folder / "config.yaml", tree)
        if tracked:
            self.start_tracking(tags)

    @property
    def _settings(self) -> Tree:
        return self._tree if self._config is None else to_tree(self._config)

    def start_tracking(self, tags: Collection[object]) -> None:
        """A run that launches others calls this after them: they would share its W&B service, and end it."""
        tree = self._settings
        if tree["task"] == "train":
            tags = [tree["model"].get("name"), tree["data"].get("name"), tree["name"]]
        self.tracker = Tracker.start(
            tree["logger"],
            self.folder,
            job_type=tree["task"],
            name=job_name(tree),
            group=self.record["sweep"],
            run_id=self.record["id"],
            tags=list(tags),
            config=tree,
        )

    def _write_status(self, status: str) -> None:
        self.record["status"] = status
        write_json(self.folder / "run.json", self.record | ({"process": os.getpid()} if status == "running" else {}))

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.metrics |= metrics
        write_json(self.folder / "metrics.json", self.metrics)
        self.tracker.summarise(metrics)

    def finish(self) -> None:
        if self.started:
            self.record.pop("process", None)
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
