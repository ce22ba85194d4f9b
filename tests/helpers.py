import csv
import json
import logging
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import capsnets

ROOT = Path(__file__).parents[1]
SMALL_VMG = "model.widths=[8,2,4,4]", "uncertainty.samples=4"
QUICK = *SMALL_VMG, "data.train_size=96", "data.test_fraction=0.05", "data.val_fraction=0.05"
CNN = "model=cnn", *QUICK[1:], "trainer.max_steps=3"
SMALL_WIDTHS = {
    "dynamic": (16, 4),
    "multilane": (8, 8, 16, 2),
    "cnn": (8, 8, 8, 16),
    "vmg_plus": (8, 8, 8, 8, 8, 16, 2),
}


TINY_BACKBONE = {"backbone": "test_resnet", "weights": "random", "bfloat16": False}
ON_BACKBONES = "pretrained", "vmg_pretrained"
WITHOUT_CAPSULES = "cnn", "pretrained"
IMAGE_MODELS = [name for name in capsnets.list_models() if name != "covariates"]


def small_options(name):
    return TINY_BACKBONE if name in ON_BACKBONES else {"widths": SMALL_WIDTHS.get(name, (16, 4, 4, 4))}


def capsnets_cli(*overrides):
    """The command line, in this process."""
    from experiments.cli import main

    flags = [override for override in overrides if override == "-m"]
    arguments = [*flags, "logger=csv", "trainer.threads=1", *(str(o) for o in overrides if o != "-m")]
    if any(argument in ("logger=wandb", "logger=tensorboard") for argument in arguments):
        arguments.remove("logger=csv")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    levels = {logger: logger.level for logger in map(logging.getLogger, ("capsnets", "datamodules", "experiments"))}
    try:
        with mock.patch.object(sys, "argv", ["capsnets", *arguments]):
            main()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for logger, level in levels.items():  # give the messages back to caplog
            logger.handlers, logger.propagate = [], True
            logger.setLevel(level)


def refusal(*overrides):
    """The message of a command that must end in one."""
    with pytest.raises(SystemExit) as stop:
        capsnets_cli(*overrides)
    assert stop.value.code.startswith("Error: ")
    assert "bug" not in stop.value.code
    return stop.value.code


def start_process(*overrides, **options):
    command = [sys.executable, str(ROOT / "run.py"), *map(str, overrides)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish_process(process):
    output = process.communicate(timeout=300)[0]
    assert "Traceback" not in output, output
    return process.returncode, output


def read_json(path):
    return json.loads(path.read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def patch_picture(rng, label, side=40):
    """Noise, with a bright square whose place is the class."""
    pixels = rng.integers(20, 90, (side, side), dtype=np.uint8)
    top, left = [(16, 4), (16, 26), (3, 15), (28, 15)][label]
    pixels[top : top + 9, left : left + 9] = rng.integers(200, 256, (9, 9))
    return pixels


def write_classes(root, counts, seed=0):
    rng = np.random.default_rng(seed)
    for label, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.fromarray(patch_picture(rng, label % 4)).save(root / name / f"patient-{index}.png")
    return root


def load_folder(root, **options):
    from datamodules import DataOptions, ImageDataModule

    data = ImageDataModule(DataOptions(name="folder", root=root, **options))
    assert data.split()
    return data
