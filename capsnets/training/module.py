"""The LightningModule that trains any model by a `Recipe`. Everything that decides the weights happens here."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor

from capsnets.devices import without_tf32
from capsnets.formats.checkpoint import describe, read_checkpoint, restore_model
from capsnets.layers.backbone import Backbone
from capsnets.models import Classifier, Output
from capsnets.models.registry import registered_name
from capsnets.models.with_parts import WithParts, network_alone
from capsnets.questions.scorer import prefixed
from capsnets.samples import frames_to_learn, is_pooled, pool, sample_logits
from capsnets.targets import require_target, target_for, target_of
from capsnets.training.diagnostics import RoutingDiagnostics
from capsnets.training.features import frozen_backbone
from capsnets.training.frozen import FrozenSteps, frozen_steps
from capsnets.training.metrics import TargetScores, TrainingMeans, count_once
from capsnets.training.mixing import heads_on, mix_heads
from capsnets.training.parts import Encode, fit_parts
from capsnets.training.recipe import Recipe, total_kl
from capsnets.training.sample_head import fit_sample_head
from capsnets.training.seeding import seeded
from capsnets.training.statistics import StatisticsRefresher, evaluating
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.batch import Batch
from datamodules.load.batches import TrainingBatches
from datamodules.load.module import ImageDataModule
from datamodules.load.subset import Subset

log = logging.getLogger(__name__)

_MOST_TO_MIX_BY = 1000  # validation samples, for two weights


def _count_images(loader: Any) -> int:
    if isinstance(loader, TrainingBatches):
        return loader.subset.size
    if hasattr(getattr(loader, "dataset", None), "__len__"):
        return len(loader.dataset)
    if isinstance(loader, Sequence):
        return sum(Batch.of(batch).size for batch in loader)
    raise ValueError("The number of training images cannot be told from this loader. Pass train_size.")


class ClassifierModule(LightningModule):
    """Trains a model under any Lightning Trainer. The images' size and augmentation are the datamodule's.

    Args:
        model: From `create_model`, or any `Classifier`.
        recipe: The loss, the optimiser and the schedules. The default is the model's own.
        train_size: The number of training images, over which the KL is spread. The default is the loader's.
        class_weights: A weight for each class's loss. The default comes from the datamodule and the recipe.
        seed: Decides each step's weight samples and dropout. The default is the last one given to PyTorch.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        model: Classifier,
        recipe: Recipe | None = None,
        train_size: int | None = None,
        class_weights: Tensor | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe or Recipe.for_model(registered_name(model))
        self.train_size = train_size
        self.seed = torch.initial_seed() if seed is None else seed
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.calibration: Calibration | None = None
        self.run_network: Callable[[Tensor], Output] = model.run
        self.training_means = TrainingMeans()
        self._scores = TargetScores()
        self._diagnostics = RoutingDiagnostics()
        self._statistics = StatisticsRefresher()
        self._counts_images = train_size is None
        self._recipes_optimizer: torch.optim.Optimizer | None = None
        self._frozen: FrozenSteps | None = None
        self._parts_are_stale = False
        self._finetuned_share = 0.0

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
        calibration = Calibration.stored_in(checkpoint)
        module.calibration = calibration if calibration.is_fitted else None
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(describe(self.model), recipe=asdict(self.recipe))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.model.target = checkpoint.get("target") or self.model.target

    def forward(self, images: Tensor | Batch) -> Tensor:
        return sample_logits(self.model, Batch.of(images))

    @property
    def _train_subset(self) -> Subset | None:
        data = getattr(self.trainer, "datamodule", None)
        return data.subset("train") if isinstance(data, ImageDataModule) else None

    def setup(self, stage: str) -> None:
        """Takes the class names and weights from an ImageDataModule, unless the caller gave their own.

        This comes before DDP looks for the parameters that learn.
        """
        if stage != "fit":
            return
        train = self._train_subset
        self._finetuned_share = self.recipe.finetuned_share(self.model, train.size if train else self.train_size or 0)
        self._hold_backbone(not self._finetuned_share)
        if train is None:
            if self._with_parts and not self._with_parts.is_alone:
                log.info("The closed-form head is fitted on an ImageDataModule. With this loader, it is not fitted.")
            if self.recipe.imbalance and self.class_weights is None:
                log.info(
                    "recipe.imbalance cannot count the classes in this loader. If one is rare, pass class_weights."
                )
            return
        target = target_for(train.manifest)
        require_target(self.model, target)
        if len(target.names) > self.model.num_classes:
            raise ValueError(f"The data has {len(target.names)} classes. Create the model with that num_classes.")
        if self.model.classes == [str(index) for index in range(len(target.names))]:
            self.model.classes = list(target.names)
        if self.class_weights is None:
            weights = self.recipe.class_weights(target, train.labels, train.manifest.options.class_weighting)
            self.class_weights = None if weights is None else weights.to(self.device)
        fit_sample_head(self.model, train, self.class_weights)

    def _hold_backbone(self, held: bool) -> None:
        stem = self.model.stem
        if isinstance(stem, Backbone) and stem.can_be_held and stem.is_frozen != held:
            stem.hold(held)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The recipe schedules this optimiser alone, and only if no scheduler is set on it."""
        trainer = self._trainer
        # A fused optimiser unscales its own gradients, which is too late to clip them.
        clips_scaled = trainer and trainer.gradient_clip_val and isinstance(trainer.precision_plugin, MixedPrecision)
        self._recipes_optimizer = self.recipe.optimizer(self.model, fused=not clips_scaled)
        return self._recipes_optimizer

    def on_fit_start(self) -> None:
        if not self.training:  # as loaded from a checkpoint; Lightning would leave it so
            self.train()

    def on_train_start(self) -> None:
        self.steps = self.trainer.estimated_stepping_batches
        if not 0 < self.steps < torch.inf:
            raise ValueError("The schedules need a length: set trainer.max_epochs or trainer.max_steps.")
        if self._counts_images or self.train_size is None:
            self.train_size = _count_images(self.trainer.train_dataloader)
        self._statistics = StatisticsRefresher(self.trainer.train_dataloader, self.train_size)
        self.calibration = None  # it was fitted to other weights
        self._follow_schedule()
        self._frozen = frozen_steps(self.model, self.recipe, self._train_subset)
        if (model := self._with_parts) and model.parts and self._train_subset:
            is_new = not (self.global_step and model.parts.is_fitted)
            self._parts_are_stale = is_new or self._frozen is None
            if self._frozen and is_new:  # The parts come first, since they tell whether the views help.
                self._fit_parts(model, self._frozen.features, self._frozen.views)
            if self._frozen:
                self._frozen.views = int(model.parts.views)
        elif model and model.parts:  # What it was fitted to before may no longer hold.
            model.parts.forget()

    @property
    def _with_parts(self) -> WithParts | None:
        return self.model if isinstance(self.model, WithParts) and self.model.parts else None

    def _fit_parts(self, model: WithParts, encode: Encode, views: int = 0) -> None:
        if (train := self._train_subset) is not None:
            with evaluating(model):
                fit_parts(model, train, encode, views, self.class_weights, self.seed)
        self._parts_are_stale = False

    def _refresh(self) -> None:
        """Brings all that is not learned by steps up to date with the weights."""
        with network_alone(self.model):
            self._statistics.refresh(self.model, partial(sample_logits, self.model, run=self._run_frames))
        if (model := self._with_parts) and self._parts_are_stale:
            self._fit_parts(model, lambda frames, _: model.encode(frames.pixels.to(self.device)))

    @property
    def progress(self) -> float:
        """The fraction of the run that is done, at the middle of this step."""
        return (self.global_step + 0.5) / self.steps

    def _follow_schedule(self) -> None:
        """Fine-tuning is a second phase, with its own rise and fall of the rates."""
        start = 1 - self._finetuned_share
        finetunes = self._finetuned_share > 0 and self.progress >= start
        self._hold_backbone(not finetunes)
        if finetunes:
            self._frozen = None
        self._set_rates((self.progress - start) / self._finetuned_share if finetunes else self.progress / start)

    def _set_rates(self, progress: float) -> None:
        """Each group follows the recipe's schedule up to a peak of its own."""
        optimizer = self.trainer.optimizers[0]
        if optimizer is not self._recipes_optimizer or self.trainer.lr_scheduler_configs:
            return
        rate = self.recipe.learning_rate(progress)
        for group in optimizer.param_groups:
            group["lr"] = rate * (group.setdefault("peak_lr", group["lr"]) / self.recipe.lr)

    @property
    def _cache(self) -> AbstractContextManager[object]:
        return self._frozen.cache if self._frozen else nullcontext()

    def _is_cached(self, batch: Batch) -> bool:
        return batch.is_original and torch.get_default_dtype() == torch.float32

    def _run_frames(self, batch: Batch) -> Output:
        """It takes frames of training samples."""
        if self._frozen and self._is_cached(batch):
            return self.model.classify(self._frozen.features(batch))
        # A compiled network would be compiled again for each number of frames.
        is_compiled = self.model.training and not (self._frozen or is_pooled(self.model))
        with self._cache:
            return (self.run_network if is_compiled else self.model.run)(batch.pixels)

    def loss(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """Returns the training objective, and the logits."""
        with network_alone(self.model):
            shown = batch = frames_to_learn(self.model, batch, self._run_frames)
        if self._frozen and self._is_cached(batch):
            output, straying = self._frozen.step(batch)
        else:
            output, straying = self._run_frames(batch), None
        if self.model.sample_head or not batch.has_single_frames:
            output, _, heaviest = pool(self.model, output, batch)
            shown = batch.frames(heaviest.cpu().numpy()) if self.model.decoder else batch
        pictures = shown.pixels if self.model.decoder else None
        loss = self.recipe.data_loss(self.model, output, pictures, batch.labels, progress, self.class_weights).mean()
        loss = loss if straying is None else loss + straying
        kl = total_kl(self.model)
        if kl is None:
            return loss, output.logits
        if self.train_size is None:
            raise ValueError("Outside a Trainer, the KL's weight needs the number of images. Pass train_size.")
        return loss + self.recipe.kl_weight(progress) / self.train_size * kl, output.logits

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = Batch.of(batch)
        self._follow_schedule()
        # A step is seeded by its number, so that no generator's state needs saving.
        part = batch_idx % self.trainer.accumulate_grad_batches
        key = self.seed, self.global_step, self.global_rank, *([part] if part else [])
        with seeded(hash(key) % 2**63, self.device):
            loss, logits = self.loss(batch, self.progress)
        self.training_means.update(target_of(self.model), loss, logits, batch.labels)
        self._statistics.see(batch)
        self._parts_are_stale |= frozen_backbone(self.model) is None
        return loss

    def _logits(self, batch: Batch) -> Tensor:
        with self._cache:
            return sample_logits(self.model, batch)

    def _log_training(self) -> None:
        if metrics := self.training_means.pop(target_of(self.model)):
            if (kl := total_kl(self.model)) is not None:
                metrics["kl"] = kl.item()
            self.log_dict(prefixed("train", metrics | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]}))

    def on_train_epoch_end(self) -> None:
        is_last = self.trainer.should_stop or self.progress > 1
        if is_last or not self.trainer.enable_validation:  # before a ModelCheckpoint saves them
            self._refresh()
        self._log_training()

    def on_train_end(self) -> None:
        self._refresh()
        self._frozen = None

    def on_validation_epoch_start(self) -> None:
        self._refresh()
        model, val = self._with_parts, self.trainer.val_dataloaders
        if self.trainer.state.fn == "fit" and model and self._train_subset and isinstance(val, Subset):
            with self._cache:
                held_out = heads_on(model, val.sample(_MOST_TO_MIX_BY))
            mix_heads([model], [held_out], self.class_weights)

    def _evaluate(self, batch: Batch) -> Tensor:
        logits = self._logits(batch).float()
        self._scores.update(target_of(self.model), logits, batch.labels)
        return logits

    def validation_step(self, batch: Any, batch_idx: int) -> Tensor:
        with self._diagnostics.watching(self.model, self.trainer.num_val_batches[0]):
            return self._evaluate(Batch.of(batch))

    @without_tf32()
    def test_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._evaluate(Batch.of(batch))

    def _log_scores(self, part: str, loader: Any) -> None:
        count_once(self._scores, loader)
        self.log_dict(prefixed(part, scores := self._scores.compute()))
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and self.model.target:
            self.model.target = target_of(self.model).after_validation(scores).stored
        self._scores.reset()

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._log_training()  # here, so that both curves share a row of the log
        self._log_scores("val", self.trainer.val_dataloaders)
        self.log_dict(prefixed("routing", self._diagnostics.pop(self.model)))

    def on_test_epoch_end(self) -> None:
        self._log_scores("test", self.trainer.test_dataloaders)

    @without_tf32()
    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Logits. With a calibration, their softmax (for findings, sigmoid) is the `Predictor`'s probabilities."""
        images = Batch.of(batch)
        if self.calibration is None:
            return self(images)
        return target_of(self.model).logits(Predictor(self.model, calibration=self.calibration)(images).probabilities)
