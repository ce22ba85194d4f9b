"""The LightningModule that trains any model by a `Recipe`."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from capsnets.checkpoint import describe
from capsnets.metrics import Scores, prefixed
from capsnets.models import Classifier, Output
from capsnets.recipe import Recipe, total_kl

Batch = tuple[Tensor, Tensor]


class ClassifierModule(LightningModule):
    """`train_size` is the number of training images, over which the KL is spread.

    `steps` are the steps of the schedule that this fit takes; the default is all that the trainer will take.
    Training metrics are summed on the device and logged once an epoch, since logging each step is slow.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        model: Classifier,
        recipe: Recipe,
        train_size: int,
        class_weights: Tensor | None = None,
        steps: range | None = None,
    ) -> None:
        super().__init__()
        self.model, self.recipe, self.train_size, self.steps = model, recipe, train_size, steps
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.run_network: Callable[[Tensor], Output] = model.run
        self.scores = Scores(model.classes)
        self.totals = torch.zeros(3)  # this process's loss, correct answers and images in this epoch

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def compile_network(self) -> None:
        """Compile training's forward and backward passes. On a GPU, each is then replayed as one CUDA graph."""
        self.run_network = torch.compile(self.model.run, mode="reduce-overhead", dynamic=False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.recipe.optimizer(self.model)

    def on_train_start(self) -> None:
        self.schedule = self.steps or range(int(self.trainer.estimated_stepping_batches))
        if not self.schedule:
            raise ValueError("The schedules need a length: set trainer.max_epochs or trainer.max_steps.")
        self.totals = self.totals.to(self.device)

    def loss(self, images: Tensor, labels: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        """The training objective, and the logits."""
        output = self.run_network(images)
        losses = self.recipe.data_loss(self.model, output, images, labels, progress)
        loss = (losses if self.class_weights is None else losses * self.class_weights[labels]).mean()
        kl = total_kl(self.model)
        return loss if kl is None else loss + self.recipe.kl_weight(progress) / self.train_size * kl, output.logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        progress = (self.schedule.start + self.global_step + 0.5) / self.schedule.stop
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.recipe.learning_rate(progress)
        loss, logits = self.loss(images, labels, progress)
        correct = (logits.argmax(1) == labels).sum()
        self.totals += torch.stack([loss.detach() * len(labels), correct, torch.full_like(correct, len(labels))])
        return loss

    def _log_training(self) -> None:
        loss, correct, images = self.totals.tolist()
        if images:
            metrics = {"loss": loss / images, "accuracy": correct / images}
            if (kl := total_kl(self.model)) is not None:
                metrics["kl"] = kl.item()
            self.log_dict(prefixed("train", metrics | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]}))
        self.totals = torch.zeros(3, device=self.device)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.scores.update(self.model(batch[0]).float().softmax(1), batch[1])

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def _log_scores(self, split: str) -> None:
        self.log_dict(prefixed(split, self.scores.compute()))
        self.scores.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_training()  # here, so that both curves share a row of the log
        self._log_scores("val")

    def on_train_epoch_end(self) -> None:
        self._log_training()

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(describe(self.model))
