"""The LightningModule that trains any model by a `Recipe`. Everything that decides the weights happens here."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor

from capsnets.evaluation.metrics import basic_scores, prefixed
from capsnets.formats.checkpoint import describe, read_checkpoint, restore_model
from capsnets.models import Classifier, Output
from capsnets.norm import refresh_statistics
from capsnets.training.frozen import FeatureCache, cache_features
from capsnets.training.losses import total_kl
from capsnets.training.recipe import Recipe
from capsnets.training.statistics import StatisticsImages
from capsnets.uncertainty import Predictor
from capsnets.uncertainty.calibration import Calibration, stored_calibration

log = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]


def _count_images(loader: Any) -> int:
    if hasattr(loader, "rest_of_epoch"):
        return int(loader.split.size)
    if hasattr(getattr(loader, "dataset", None), "__len__"):
        return len(loader.dataset)
    if isinstance(loader, Sequence):
        return sum(len(images) for images, _ in loader)
    raise ValueError("The number of training images cannot be told from this loader. Pass train_size.")


class ClassifierModule(LightningModule):
    """`recipe` is by default the model's own. `train_size`, over which the KL is spread, is by default the loader's.

    `steps` are the steps of the schedule that this fit takes; the default is all that the trainer will take.
    `seed` decides the weight samples and dropout of each step; the default is the last one given to PyTorch.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        model: Classifier,
        recipe: Recipe | None = None,
        train_size: int | None = None,
        class_weights: Tensor | None = None,
        steps: range | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe or (Recipe.for_model(model.spec["name"]) if model.spec else Recipe())
        self.train_size = train_size
        self.steps = steps
        self.seed = torch.initial_seed() if seed is None else seed
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.calibration: Calibration | None = None
        self.run_network: Callable[[Tensor], Output] = model.run
        self._answers: list[Batch] = []  # probabilities and labels
        # This process's loss, correct answers and images since the last log: logging each step is slow.
        self.totals = torch.zeros(3)
        self._counts_images = train_size is None
        self._recipes_optimizer: torch.optim.Optimizer | None = None
        self._statistics_are_stale = False
        self._cache: FeatureCache | None = None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **arguments: Any
    ) -> Self:
        """From any capsnets checkpoint, in evaluation mode and with its calibration. `arguments` go to `__init__`."""
        checkpoint = read_checkpoint(checkpoint_path)
        if "model" in arguments:  # Lightning's own way: the caller builds the model, and the file gives the weights
            return super().load_from_checkpoint(checkpoint_path, map_location, **arguments)
        arguments.pop("weights_only", None)  # nothing else is ever read
        model = restore_model(checkpoint, arguments.pop("backend", "auto"))
        if "recipe" in checkpoint:
            arguments.setdefault("recipe", Recipe(**checkpoint["recipe"]))
        module = cls(model, **arguments).eval()
        calibration = stored_calibration(checkpoint)
        module.calibration = calibration if calibration and calibration.ood_scores else None
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(describe(self.model))
        checkpoint["recipe"] = {field.name: getattr(self.recipe, field.name) for field in fields(Recipe)}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def compile_network(self) -> None:
        """Compile training's forward and backward passes. On a GPU, each is then replayed as one CUDA graph."""
        self.run_network = torch.compile(self.model.run, mode="reduce-overhead", dynamic=False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The recipe schedules this optimiser alone, and only if no scheduler is set on it."""
        trainer = self._trainer
        if trainer and trainer.gradient_clip_val and isinstance(trainer.precision_plugin, MixedPrecision):
            # A fused optimiser unscales its own gradients, which is too late to clip them.
            self._recipes_optimizer = self.recipe.optimizer(self.model, fused=False)
        else:
            self._recipes_optimizer = self.recipe.optimizer(self.model)
        return self._recipes_optimizer

    def _adopt_datamodule(self, data: Any) -> None:
        """Take the class names and weights from an ImageDataModule, unless the caller gave their own."""
        if not hasattr(data, "class_counts"):
            return
        if len(data.classes) > self.model.num_classes:
            raise ValueError(f"The data has {len(data.classes)} classes. Create the model with that num_classes.")
        if self.model.classes == [str(index) for index in range(len(data.classes))]:
            self.model.classes = list(data.classes)
        if self.class_weights is None and (weights := data.class_weights()) is not None:
            self.class_weights = weights.to(self.device)

    def _weigh_rare_classes(self, data: Any) -> None:
        if not hasattr(data, "splits"):
            log.info("recipe.imbalance cannot count the classes in this loader. If one is rare, pass class_weights.")
            return
        counts = data.splits["train"].labels.bincount(minlength=self.model.num_classes)
        self.class_weights = self.recipe.class_weights(counts).to(self.device)

    def on_fit_start(self) -> None:
        data = getattr(self.trainer, "datamodule", None)
        self._adopt_datamodule(data)
        if self.recipe.imbalance and self.class_weights is None:
            self._weigh_rare_classes(data)
        if not self.training:  # as loaded from a checkpoint; Lightning would leave it so
            self.train()

    def on_train_start(self) -> None:
        length = self.trainer.estimated_stepping_batches
        if not self.steps and not 0 < length < torch.inf:
            raise ValueError("The schedules need a length: set trainer.max_epochs or trainer.max_steps.")
        self.schedule = self.steps or range(int(length))
        if self._counts_images or self.train_size is None:
            self.train_size = _count_images(self.trainer.train_dataloader)
        self._statistics_images = StatisticsImages(self.trainer.train_dataloader, self.train_size)
        self._cache = cache_features(self.model, getattr(self.trainer, "datamodule", None))
        self.totals = self.totals.to(self.device)
        self.calibration = None  # it was fitted to other weights
        if self.global_step and self._recipes_optimizer:  # a state of format 1 holds only the scheduled rates
            for group in self._recipes_optimizer.param_groups:
                group.setdefault("peak_lr", self.recipe.lr)
        self._set_rates()

    @property
    def progress(self) -> float:
        """The fraction of the run that is done, at the middle of this step."""
        return (self.schedule.start + self.global_step + 0.5) / self.schedule.stop

    def _set_rates(self) -> None:
        """Each group follows the recipe's schedule up to a peak of its own."""
        optimizer = self.trainer.optimizers[0]
        if optimizer is not self._recipes_optimizer or self.trainer.lr_scheduler_configs:
            return
        rate = self.recipe.learning_rate(self.progress)
        for group in optimizer.param_groups:
            group["lr"] = rate * (group.setdefault("peak_lr", group["lr"]) / self.recipe.lr)

    @contextmanager
    def _seeded(self, batch_idx: int) -> Iterator[None]:
        """Seeds a step by its number, so that no generator's state needs saving, and leaves the caller's alone."""
        key: tuple[int, ...] = (self.seed, self.schedule.start + self.global_step, self.global_rank)
        if part := batch_idx % self.trainer.accumulate_grad_batches:
            key = (*key, part)
        generators = [torch.default_generator]
        if self.device.type == "cuda":
            generators.append(torch.cuda.default_generators[self.device.index])
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(hash(key) % 2**63)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def loss(self, images: Tensor, labels: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        """The training objective, and the logits."""
        output = self._cache.run(images) if self._cache else self.run_network(images)
        losses = self.recipe.data_loss(self.model, output, images, labels, progress)
        loss = (losses if self.class_weights is None else losses * self.class_weights[labels]).mean()
        kl = total_kl(self.model)
        if kl is None:
            return loss, output.logits
        if self.train_size is None:
            raise ValueError("Outside a Trainer, the KL's weight needs the number of images. Pass train_size.")
        return loss + self.recipe.kl_weight(progress) / self.train_size * kl, output.logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        self._set_rates()
        with self._seeded(batch_idx):
            loss, logits = self.loss(images, labels, self.progress)
        correct = (logits.argmax(1) == labels).sum()
        self.totals += torch.stack([loss.detach() * len(labels), correct, torch.full_like(correct, len(labels))])
        self._statistics_images.see(images)
        self._statistics_are_stale = True
        return loss

    def _logits(self, images: Tensor) -> Tensor:
        return self._cache.run(images).logits if self._cache else self.model(images)

    def _refresh_statistics(self) -> None:
        if not self._statistics_are_stale:
            return
        modes = {layer: layer.training for layer in self.model.modules()}
        batches = (images.to(self.device) for images in self._statistics_images)
        refresh_statistics(self.model.eval(), batches, self._logits)
        for layer, mode in modes.items():
            layer.training = mode
        self._statistics_are_stale = False

    def _log_training(self) -> None:
        loss, correct, images = self.totals.tolist()
        if images:
            metrics = {"loss": loss / images, "accuracy": correct / images}
            if (kl := total_kl(self.model)) is not None:
                metrics["kl"] = kl.item()
            self.log_dict(prefixed("train", metrics | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]}))
        self.totals = torch.zeros(3, device=self.device)

    def on_train_epoch_end(self) -> None:
        is_last = self.trainer.should_stop or self.progress > 1
        if is_last or not self.trainer.enable_validation:  # before a ModelCheckpoint saves them
            self._refresh_statistics()
        self._log_training()

    def on_train_end(self) -> None:
        self._refresh_statistics()
        self._cache = None

    def on_validation_epoch_start(self) -> None:
        self._refresh_statistics()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._answers.append((self._logits(batch[0]).float().softmax(1), batch[1]))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def _log_scores(self, split: str) -> None:
        gathered = [[torch.cat(parts).cpu() for parts in zip(*self._answers, strict=True)]] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(gathered, gathered[0])
        probabilities, labels = (torch.cat(parts) for parts in zip(*gathered, strict=True))
        self.log_dict(prefixed(split, basic_scores(probabilities, labels, self.model.classes)))
        self._answers.clear()

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._log_training()  # here, so that both curves share a row of the log
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Logits. With a calibration, their softmax is the `Predictor`'s probabilities."""
        images = batch if isinstance(batch, Tensor) else batch[0]
        if self.calibration is None:
            return self(images)
        return Predictor(self.model, calibration=self.calibration)(images).probabilities.clamp_min(1e-30).log()
