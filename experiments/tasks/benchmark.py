"""task=benchmark: rates and memory of each model and backend, each measured in a process of its own."""

import copy
import itertools
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from capsnets.benchmark import SAMPLES
from capsnets.checks import require_choice
from capsnets.devices import choose_device
from capsnets.models.registry import default_options, list_models
from capsnets.training.module import ClassifierModule
from capsnets.training.processes import LocalProcesses, child_environment
from datamodules.load.batch import Batch
from datamodules.options import DEFAULT_BATCH_SIZE
from experiments.config.schema import Config
from experiments.console import print_table
from experiments.reports.page import Page, Table
from experiments.runs.run import Run
from experiments.runs.training import RunTraining, choices_of

log = logging.getLogger(__name__)

_EPOCHS_TIMED = 3
_STEPS_A_TURN = 16
_COLUMNS = {
    "params": "Parameters",
    "train_images_per_second": "Training images/s",
    "inference_images_per_second": "Inference images/s",
    "sampled_images_per_second": f"Images/s, {SAMPLES} draws",
    "latency_ms": f"ms for one scan, {SAMPLES} draws",
    "memory_mb": "MB that a step adds",
}


def _measure(config: Config, name: str, backend: str, device: torch.device) -> dict[str, Any]:
    model = config.model
    spec: dict[str, Any] = {"name": name, "in_channels": config.data.channels or 1}
    if name == model.name:
        spec |= {"region": model.region, **model.options}
    if name == model.name or "data.image_size" in config.given:
        spec["image_size"] = config.data.image_size
    arguments = (
        json.dumps(spec),
        backend,
        device,
        config.data.batch_size or DEFAULT_BATCH_SIZE,
        config.benchmark.seconds,
        *config.plugins,
    )
    command = [sys.executable, "-m", "capsnets.benchmark", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    if result.returncode:
        reason = (result.stderr.strip() or "it was killed, perhaps for lack of memory").splitlines()[-1]
        log.warning(f"{name} could not be measured on the backend {backend}: {reason}")
        return {}
    return dict(json.loads(result.stdout.splitlines()[-1]))


class _BareSteps(Callback):
    """As many steps again on a copy of the model, with the same loss and optimiser and nothing around them.

    They take turns with the fit's, since a shared machine's speed drifts within seconds.
    """

    def __init__(self, training: RunTraining) -> None:
        recipe = training.config.recipe
        size = len(training.manifest.leads_in("train"))
        self.module = ClassifierModule(copy.deepcopy(training.model), recipe, size).to(training.device).train()
        self.optimizer = recipe.optimizer(self.module)
        self.batches: list[Batch] = []
        self.seconds = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.batches.append(batch)
        if len(self.batches) < _STEPS_A_TURN and not (trainer.is_last_batch or trainer.should_stop):
            return
        next(module.parameters()).cpu()  # waits for a GPU
        start = time.perf_counter()
        while self.batches:
            self.optimizer.zero_grad()
            self.module.loss(self.batches.pop(), 0.5)[0].backward()
            self.optimizer.step()
        next(self.module.parameters()).cpu()
        self.seconds += time.perf_counter() - start


def _lightning_share(config: Config) -> float:
    """A whole epoch's rate, with its batching, validation and checkpoint, over the bare step's."""
    config = replace(config, trainer=replace(config.trainer, max_epochs=1, devices=1))
    shares = []
    data = None
    for _ in range(1 + _EPOCHS_TIMED):
        with tempfile.TemporaryDirectory() as folder:
            training = RunTraining(config, Path(folder), "benchmark", data)
            bare = _BareSteps(training)
            logging.disable(logging.INFO)
            try:
                training.fit(LocalProcesses(), callbacks=[bare])
            finally:
                logging.disable(logging.NOTSET)
        data = training.manifest
        shares.append(bare.seconds / (training.tracked.progress.seconds - bare.seconds))
    return statistics.median(shares[1:])  # the first round loads the kernel


def perform(run: Run) -> None:
    config = run.config
    chosen = config.model.name
    device = choose_device(config.trainer.accelerator)
    names = config.benchmark.models or ([chosen] if "model" in config.given else list_models())
    for name in names:
        require_choice("Each of benchmark.models", name, list_models())
    choices_of(config).create_model(1, ["a", "b"], blank=True)
    run.start()
    rows = []
    failures = 0
    for name, backend in itertools.product(names, config.benchmark.backends):
        if (backend == "compiled" and name != chosen) or (
            backend == "kernel" and "backend" not in default_options(name)
        ):
            continue
        log.info(f"Measuring {name} on the backend {backend}." + " Compiling takes minutes." * (backend == "compiled"))
        result = _measure(config, name, backend, device)
        failures += not result
        run.add_metrics({f"benchmark/{name}/{backend}/{key}": value for key, value in result.items()})
        rows.append([name, backend, *("" if result.get(key) is None else f"{result[key]:,.0f}" for key in _COLUMNS)])
    caption = f"Batches of {config.data.batch_size or DEFAULT_BATCH_SIZE} on {run.record['hardware']}."
    if chosen in names:
        share = _lightning_share(config)
        run.add_metrics({f"benchmark/{chosen}/lightning_share": share})
        caption += f" An epoch of {chosen} on {config.data.name} runs at {share:.0%} of the bare step's rate."
    table = Table("benchmark", ["Model", "Backend", *_COLUMNS.values()], rows, caption)
    Page("Benchmark", sections={"Speed and memory": [table]}).publish(run.folder, run.tracker)
    print_table(table.header, table.rows)
    log.info(caption)
    if failures:
        raise ValueError(f"{failures} of the measurements failed, as said above. Leave them out of benchmark.backends.")
