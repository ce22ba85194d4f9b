"""One model and seed on one benchmark, in a folder of its own and in a process of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock

from benchmarks.catalogue import BENCHMARKS, MAIN, PEERS
from benchmarks.settings import config_of, digest, overrides
from capsnets.formats.atomic import write_atomically
from capsnets.formats.tables import write_table
from datamodules.read.cache import cache_folder
from datamodules.read.cache_bound import FEATURES
from experiments.runs.machine import describe_hardware
from experiments.runs.records import is_run, read_record

CHECKOUT = Path(__file__).parents[1]


def _commit() -> str:
    """Results and docs change while benchmarks run, and cannot change a figure."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "--no-optional-locks", *arguments], cwd=CHECKOUT, text=True).strip()

    changed = git("status", "--porcelain", "--untracked-files=no", "--", ":!*.csv", ":!*.md", ":!tests")
    return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(changed)


def _seconds_of_children() -> float:
    return sum(os.times()[2:4])


@dataclass(frozen=True)
class Run:
    benchmark: str
    model: str
    seed: int
    data: Path
    out: Path

    def __str__(self) -> str:
        return f"{self.benchmark} {self.model} seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Its name has the digest, so a run is repeated when its settings change."""
        return self.out / self.benchmark / f"{self.model}-seed{self.seed}-{digest(self.benchmark, self.model)}"

    def _beside(self, suffix: str) -> Path:
        return self.folder.with_suffix(suffix)

    @property
    def lock(self) -> FileLock:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._beside(".lock"))

    @property
    def facts(self) -> dict[str, Any]:
        file = self._beside(".json")
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    @property
    def is_finished(self) -> bool:
        return bool(self.facts.get("finished")) and self.folder.is_dir()

    @property
    def needed(self) -> Self | None:
        """The run whose splits or whose checkpoint this one uses."""
        if self.model in PEERS:
            return replace(self, model=MAIN, seed=0)
        after = BENCHMARKS[self.benchmark].after
        return replace(self, benchmark=after) if after else None

    def _overrides(self) -> list[str]:
        ckpt = self.needed and self.needed.folder / "checkpoints" / "best.ckpt"
        typed = overrides(self.benchmark, self.model, data=self.data, ckpt=ckpt, table=self._beside(".csv"))
        return [*typed, *([] if ckpt else [f"seed={self.seed}"]), f"out={self.folder}"]

    def _prepare(self) -> list[str]:
        """Returns the arguments for Python. A stopped run goes on where run.py can do that, and else starts again."""
        if self.model in PEERS:
            assert self.needed is not None
            self.folder.mkdir(exist_ok=True)
            return ["-m", f"benchmarks.{self.model}", str(self.folder), *self.needed._overrides()]
        if table := BENCHMARKS[self.benchmark].table:
            write_table(self._beside(".csv"), table(self.data, self.needed and self.needed.folder))
        if is_run(self.folder) and read_record(self.folder)["task"] in ("train", "study"):
            return ["run.py", f"resume={self.folder}"]
        shutil.rmtree(self.folder, ignore_errors=True)
        self._beside(".json").unlink(missing_ok=True)
        return ["run.py", *self._overrides()]

    def perform(self, incidental: Sequence[str], empty_cache: bool) -> None:
        """The caller holds the lock. The seconds of a stopped attempt count too."""
        command = [sys.executable, *self._prepare(), "logger=csv", *incidental]
        cache = self._beside(".cache")
        environment = os.environ | ({"CAPSNETS_CACHE": str(cache)} if empty_cache else {})
        facts = {"commit": _commit(), "hardware": describe_hardware(torch.device("cpu"))}
        facts["cache"] = "empty" if empty_cache else "shared"
        start, is_finished = _seconds_of_children() - self.facts.get("seconds", 0), False
        try:
            with self._beside(".log").open("a") as log:
                print(shlex.join(command), file=log, flush=True)
                ended = subprocess.run(command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log)
            is_finished = ended.returncode == 0
        finally:
            outcome = {"seconds": round(_seconds_of_children() - start, 1), "finished": is_finished}
            write_atomically(self._beside(".json"), json.dumps(facts | outcome).encode())
        if not is_finished:
            raise ChildProcessError(f"{self} failed. See {self._beside('.log')}.")
        if (cache / FEATURES).is_dir():  # Later runs need not compute them again.
            shared = cache_folder(config_of(incidental).data) / FEATURES
            shutil.copytree(cache / FEATURES, shared, copy_function=shutil.move, dirs_exist_ok=True)
        shutil.rmtree(cache, ignore_errors=True)
