"""All that a model needs to learn well: its loss, rates, length, image size and augmentation."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field

from datamodules.options import DEFAULT_IMAGE_SIZE, Augmentation, DataOptions
from datamodules.settings import Count, Number, Whole, options, setting

if TYPE_CHECKING:  # PyTorch is imported late, since the command line reads this before it checks the overrides
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from capsnets.models import Classifier, Output
    from capsnets.targets import Target
    from datamodules.load.subset import Subset

Monitor = Literal["accuracy", "balanced_accuracy", "auroc", "nll", "last"]
Epochs = Count | Literal["auto"]
_AUTO_EPOCHS_ON_ONE_IMAGE = 500
_MOST_FRAMES_FOR_VIEWS = 400, 1200  # A set gets a view for each of these that it stays under.
_MOST_FRAMES_A_SAMPLE_FOR_VIEWS = 4  # The slices of a volume are views of each other.
_AUTO_FINETUNE = 1 / 3
_FEWEST_TO_FINETUNE = 10_000  # training images; on 6,840 X-rays it gained nothing


def total_kl(model: "nn.Module") -> "Tensor | None":
    """The KL divergence of the model's weight posterior from its prior, in nats. None if it has no posterior."""
    import torch

    from capsnets.layers.stochastic import Matrices

    terms = [module.kl() for module in model.modules() if isinstance(module, Matrices) and module.varies]
    return torch.stack(terms).sum() if terms else None


@options("recipe.")
class Recipe:
    """How a model is trained. `Recipe.for_model(name, lr=...)` changes a part of a model's own recipe.

    `capsnets --help` explains the rates and the loss's weights. Schedules follow the fraction of the run that is done,
    so they fit any length. Where the following are None, they come from the model, and then from the data set.

    Args:
        image_size: The side, in pixels, that images are resized to.
        thumbnail_size: The same, for named data sets of 32 pixels or fewer.
        volume_size: The same, for volumes of 64 voxels a side or fewer, each of which gives many frames.
        augment: Random changes to the training images.
        epochs: The length. With `auto`, 100 images get 50 epochs and 10,000 get 5.
        monitor: The validation score that picks the best weights; `last` keeps the final ones.
    """

    lr: Number = setting(3e-3, "The peak learning rate", gt=0)
    weight_decay: Number = setting(0.0, "AdamW's decay of filters and matrices")
    muon: Number = setting(0.0, "Above 0, hidden convolutions learn by Muon at this multiple of lr")
    matrix_muon: Number = setting(0.0, "Above 0, the capsules' matrices learn by Muon at this multiple of lr")
    stem_rate: Number = setting(1.0, "The stem or backbone learns at this multiple of lr", gt=0)
    finetune: Annotated[Number, Field(lt=1)] | Literal["auto"] = setting(
        "auto", "The last share of the run, in which a frozen backbone learns too; auto is a third from 10,000 images"
    )
    schedule: Literal["cosine", "linear", "constant"] = setting("cosine", "The rate's fall: cosine, linear or constant")
    warmup: Number = setting(0.1, "The fraction of the run over which the rate rises", lt=1)
    nll: Number = setting(1.0, "The weight of the cross-entropy")
    spread: Number = setting(0.0, "The weight of the spread loss")
    margin: Number = setting(0.0, "The weight of the margin loss")
    reconstruction: Number = setting(0.0005, "The weight of the decoder's squared error")
    kl: Number = setting(0.01, "The weight of the posterior's KL")
    kl_warmup: Number = setting(0.2, "The fraction of the run over which the KL's weight rises")
    imbalance: Number = setting(0.0, "Above 0, a rare class is weighted up until no class outweighs it this many times")
    views: Whole | Literal["auto"] = setting(
        0, "Cached views of each image as other scanners might show it; auto is 2, 1 or 0 as the set grows"
    )
    guide: Number = setting(0.0, "The weight of the loss that draws attention to the training images' masks")
    # The command line has these under `data` and `trainer`.
    image_size: Count | None = setting(None, None)
    thumbnail_size: Count | None = setting(None, None)
    volume_size: Count | None = setting(None, None)
    augment: Augmentation | None = setting(None, None)
    epochs: Epochs | None = setting(None, None)
    monitor: Monitor | None = setting(None, None)

    def __post_init__(self) -> None:
        if 0 < self.imbalance < 1:
            raise ValueError(f"recipe.imbalance must be 0, or at least 1, not {self.imbalance}.")
        if not (self.nll or self.spread or self.margin):
            raise ValueError("Nothing would teach the classes: set recipe.nll, recipe.spread or recipe.margin above 0.")

    @classmethod
    def for_model(cls, name: str | None, **changes: Any) -> Self:
        """The recipe that a model was registered with, and the default one for a model with no name."""
        from capsnets.models.registry import registration

        registered = dict(registration(name).recipe) if name else {}
        if "image_size" in changes:
            registered |= {"thumbnail_size": None, "volume_size": None}
        return cls(**registered | changes)

    def completed(self, model: str | None, data: DataOptions, small_volumes: bool = False) -> Self:
        """With nothing left open. What `data` states comes first, then this recipe, the model's and the data set's."""
        from datamodules.sets import defaults_for

        registered, of_set = self.for_model(model), defaults_for(data)
        sized = self if self.image_size else registered
        size = sized.thumbnail_size if of_set.thumbnails else None
        size = sized.volume_size if of_set.small_volumes or small_volumes else size
        return replace(
            self,
            image_size=data.image_size or size or sized.image_size or DEFAULT_IMAGE_SIZE,
            thumbnail_size=None,
            volume_size=None,
            augment=data.augment or self.augment or registered.augment or of_set.augment,
            epochs=self.epochs or registered.epochs or of_set.epochs,
            monitor=self.monitor or registered.monitor or "accuracy",
        )

    def epochs_for(self, images: int) -> int:
        """Under `auto`, a data set four times the size gets twice the steps."""
        return self.epochs if isinstance(self.epochs, int) else max(2, round(_AUTO_EPOCHS_ON_ONE_IMAGE / images**0.5))

    def views_for(self, train: "Subset") -> int:
        """Under `auto`, the whole set's size decides, so that all folds of a study agree."""
        if isinstance(self.views, int):
            return self.views
        frames = train.manifest.options.train_size or len(train.manifest.leads)
        is_flat = train.mean_frames <= _MOST_FRAMES_A_SAMPLE_FOR_VIEWS
        return is_flat * sum(frames * train.mean_frames <= most for most in _MOST_FRAMES_FOR_VIEWS)

    def finetuned_share(self, model: "Classifier", images: int) -> float:
        """The fraction of the run, at its end, in which a backbone that was frozen until then learns."""
        can_be_held = getattr(model.stem, "can_be_held", False)
        if self.finetune == "auto":
            return _AUTO_FINETUNE if can_be_held and images >= _FEWEST_TO_FINETUNE else 0.0
        if self.finetune and not can_be_held:
            raise ValueError("recipe.finetune is for a pretrained backbone with model.frozen=auto. Leave it out.")
        return self.finetune

    def optimizer(self, model: "nn.Module", fused: bool = True) -> "Optimizer":
        """AdamW, with Muon where `muon` and `matrix_muon` ask for it."""
        from capsnets.training.optimizers import adamw

        return adamw(model, self.lr, self.weight_decay, self.muon, fused, self.stem_rate, self.matrix_muon)

    def learning_rate(self, progress: float) -> float:
        if self.schedule == "constant":
            return self.lr
        if progress < self.warmup:
            return self.lr * progress / self.warmup
        decay = min(1, (progress - self.warmup) / (1 - self.warmup))
        return self.lr * (1 - decay if self.schedule == "linear" else (1 + math.cos(math.pi * decay)) / 2)

    def class_weights(self, target: "Target", labels: "Tensor", by_frequency: bool) -> "Tensor | None":
        """Returns None if neither `data.class_weighting` nor `imbalance` asks for any."""
        return target.class_weights(labels, self.imbalance, by_frequency) if by_frequency or self.imbalance else None

    def kl_weight(self, progress: float) -> float:
        return self.kl * min(1, progress / self.kl_warmup) if self.kl_warmup else self.kl

    def data_loss(
        self,
        model: "Classifier",
        output: "Output",
        images: "Tensor | None",
        labels: "Tensor",
        progress: float,
        class_weights: "Tensor | None" = None,
    ) -> "Tensor":
        """Everything but the KL, for each sample. Only a decoder needs the `images`."""
        from capsnets.targets import target_of

        target = target_of(model)
        logits, weights = target.weighted(class_weights, output.logits, labels)
        terms = {"nll": self.nll, "spread": self.spread, "margin": self.margin}
        losses = target.losses(terms, logits, output.activations, labels, 0.2 + 0.7 * progress).view(len(labels), -1)
        if self.reconstruction and model.decoder is not None and images is not None:
            error = model.decoder(output.poses, labels) - model.decoder.target(model.mask(images))
            losses = losses + self.reconstruction / losses.shape[1] * error.square().sum((1, 2, 3))[:, None]
        return (losses if weights is None else losses * weights.view_as(losses)).sum(1)
