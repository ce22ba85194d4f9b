"""From a configuration to a Lightning fit over the steps that remain."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

import capsnets
from capsnets.models import Classifier
from capsnets.module import ClassifierModule
from capsnets.recipe import Recipe
from datamodules import ImageDataModule
from datamodules.batches import Batch, Split, TrainingBatches
from experiments.machine import choose_device
from experiments.settings import Config, data_options
from experiments.training.callbacks import FreshStatistics, Keeper, ProgressDisplay, Reproducible
from experiments.training.processes import Peers
from experiments.training.state import Checkpoints, Progress, total_steps

# What a checkpoint keeps of `data`: enough to read images alike, and to find the same split again.
STORED_DATA_KEYS = (
    *("name", "root", "csv", "bit_depth", "skip_unreadable", "exclude_classes", "train_size"),
    *("val_fraction", "test_fraction", "calibration_fraction", "split_seed"),
)


@dataclass
class _Epoch:
    batches: TrainingBatches
    start: int
    stop: int  # of the whole run

    def __len__(self) -> int:
        return min(len(self.batches) - self.start % len(self.batches), self.stop - self.start)

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice(self.batches.rest_of_epoch(self.start), len(self))


class _Remaining(LightningDataModule):
    """Each epoch has its true length, so Lightning validates after a resumed or a shortened one too."""

    def __init__(self, data: ImageDataModule, steps: range) -> None:
        super().__init__()
        self.data, self.steps = data, steps

    @cached_property
    def batches(self) -> TrainingBatches:
        self.data.trainer = self.trainer
        return self.data.train_dataloader()

    def train_dataloader(self) -> _Epoch:
        return _Epoch(self.batches, self.steps.start + self.trainer.global_step, self.steps.stop)  # type: ignore[union-attr]

    def val_dataloader(self) -> Split:
        return self.data.val_dataloader()


def build_model(config: Config, channels: int, classes: list[str]) -> Classifier:
    options = dict(config["model"])
    if clash := {"in_channels", "num_classes", "image_size"} & options.keys():
        raise ValueError(f"model.{clash.pop()} follows from the data. Set data.channels or data.image_size instead.")
    torch.manual_seed(config["seed"])
    size = config["data"]["image_size"]
    model = capsnets.create_model(options.pop("name"), channels, len(classes), image_size=size, **options)
    model.classes = classes
    return model


class Training:
    def __init__(self, config: Config, folder: Path, run_id: str, data: ImageDataModule | None = None) -> None:
        self.config, settings = config, config["trainer"]
        self.device = choose_device(settings["accelerator"])
        if self.device.type == "cuda" and settings["devices"] > torch.cuda.device_count():
            raise ValueError(f"There are only {torch.cuda.device_count()} GPUs here. Lower trainer.devices.")
        self.data = data = data or ImageDataModule(data_options(config["data"]), config["seed"])
        self.model = build_model(config, data.channels, data.classes)
        batches = TrainingBatches(
            data.splits["train"],
            data.options.batch_size,
            data.options.augment,
            0,
            torch.device("cpu"),
            0,
            settings["devices"],
        )
        self.images_per_step = batches.batch_size * settings["devices"]
        self.stop = total_steps(settings, config["data"]["epochs"], len(batches))
        stored = {key: config["data"][key] for key in STORED_DATA_KEYS if key in config["data"]}
        stored |= {"root": str(data.options.folder), "fingerprint": data.fingerprint}
        self.checkpoints = Checkpoints(folder, {"run_id": run_id, "data": stored}, len(batches))
        self.last = self.checkpoints.read_last()
        self.progress = Progress(**self.last["training"]["progress"]) if self.last else Progress()

    def _trainer(self, peers: Peers, callbacks: list[Callback]) -> Trainer:
        settings = self.config["trainer"]
        idle_decoder = self.model.decoder is not None and not self.config["recipe"]["reconstruction"]
        ddp = DDPStrategy(find_unused_parameters=idle_decoder, timeout=timedelta(minutes=10))
        return Trainer(
            accelerator=self.device.type,
            devices=settings["devices"],
            strategy=ddp if settings["devices"] > 1 else "auto",
            plugins=[peers],
            precision=settings["precision"],
            gradient_clip_val=settings["gradient_clip_val"],
            max_steps=self.stop - self.progress.step,
            callbacks=callbacks,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def fit(self, peers: Peers, on_epoch: Callable[[dict[str, float]], None] = lambda row: None) -> None:
        steps, data = range(self.progress.step, self.stop), self.data
        recipe = Recipe(**self.config["recipe"])
        module = ClassifierModule(self.model, recipe, data.splits["train"].size, data.class_weights(), steps)
        if self.config["trainer"]["compile"]:
            module.compile_network()
        if self.last:
            module.load_state_dict(self.last["state_dict"])
        display = ProgressDisplay(self.progress, steps, self.checkpoints.steps_per_epoch)

        def report(row: dict[str, float]) -> None:
            display.show_epoch(row)
            on_epoch(row)

        keeper = Keeper(self.progress, self.checkpoints, self.config["trainer"], report)
        callbacks: list[Callback] = [
            Reproducible(self.config["seed"], steps.start, self.last and self.last["training"]),
            FreshStatistics(data.splits["train"]),
        ]
        for name in "lightning.pytorch", "lightning.fabric":
            logging.getLogger(name).setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="lightning")  # advice on loaders and loggers that we replace
                trainer = self._trainer(peers, callbacks + [keeper, display] * (peers.rank == 0))
                trainer.fit(module, datamodule=_Remaining(data, steps))
        finally:
            keeper.restore_signals()
            display.close()
        keeper.exit_if_signalled()
