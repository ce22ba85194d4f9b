"""What a fit will do: the user's choices, and all that the model's recipe and the manifest add to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from capsnets.models import Classifier, covariates
from capsnets.models.registry import AUTO, create_blank_model, create_model, default_options, registration
from capsnets.samples import covariates_of, is_pooled
from capsnets.targets import require_target, target_for
from capsnets.targets.base import Target
from capsnets.training.recipe import Recipe
from capsnets.training.search_space import SearchOptions
from capsnets.training.seeding import seeded
from capsnets.uncertainty.calibration import require_operating_point
from capsnets.uncertainty.options import CalibrationOptions
from datamodules.discover.covariate_checks import require_learnable_covariates
from datamodules.discover.covariates import describe_covariates
from datamodules.earlier.covariates import keeps_stored_covariates
from datamodules.earlier.samples import finds_volumes
from datamodules.load.batches import step_size
from datamodules.load.module import ImageDataModule
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.options import Augmentation

Values = dict[str, Any]  # settings, by their names on the command line


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Python's arguments and Hydra's overrides both become these. They hold for any split of the images."""

    model: Mapping[str, Any]  # its `name`, and the options that are not left to their defaults
    recipe: Recipe  # with nothing left open
    seed: int = 0
    init: str | Path | None = None
    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    trainer: Mapping[str, Any] = field(default_factory=dict)  # arguments of Lightning's Trainer
    batching: Mapping[str, Any] = field(default_factory=dict)  # a trial's `batch_size` and `class_weighting`
    search: SearchOptions | None = None  # if settings are tuned on the validation images first

    def with_values(self, values: Values) -> Self:
        def under(prefix: str) -> Values:
            return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}

        of_data = under("data.")
        sizes = {name: of_data[name] for name in ("image_size", "epochs") if name in of_data}
        batching: Values = {name: of_data[name] for name in ("batch_size", "class_weighting") if name in of_data}
        augment = replace(self.recipe.augment or Augmentation(), **under("data.augment."))
        recipe = replace(self.recipe, **under("recipe."), **sizes, augment=augment)
        model = {**self.model, **{name: value for name, value in under("model.").items() if "." not in name}}
        if priors := under("model.priors."):
            model["priors"] = {**(model.get("priors") or default_options(model["name"])["priors"]), **priors}
        return replace(
            self, model=model, recipe=recipe, trainer={**self.trainer, **under("trainer.")}, batching=batching
        )

    def prepare(self, data: ImageDataModule) -> ImageDataModule:
        """Returns the same images and split, at the recipe's size and with its augmentation."""
        return data.with_options(image_size=self.recipe.image_size, augment=self.recipe.augment, **self.batching)

    def create_model(self, channels: int, classes: Sequence[str], blank: bool = False, **more: Any) -> Classifier:
        """Its weights are those of `create_model` after `torch.manual_seed(seed)`. A `blank` one downloads none."""
        options = {**self.model, **more}
        if clash := {"in_channels", "num_classes", "image_size"} & options.keys():
            raise ValueError(f"model.{clash.pop()} follows from the data. Set data.channels or data.image_size.")
        if "mirror" in default_options(options["name"]) and self.recipe.augment:
            options.setdefault("mirror", self.recipe.augment.flip)
        options.update(in_channels=channels, num_classes=len(classes), image_size=self.recipe.image_size)
        with seeded(self.seed):
            model = (create_blank_model if blank or self.init else create_model)(**options)
        model.classes = list(classes)
        return model


def _model_options(choices: Choices, train: Subset, target: Target) -> dict[str, Any]:
    """Returns those that the data decides: the pooling of frames, the covariates and the target's."""
    manifest, name = train.manifest, choices.model.get("name")
    if name == covariates.NAME and not manifest.covariate_titles:
        raise ValueError("The model covariates sees no image. Name its columns with data.covariates.")
    if choices.model.get("pooling") and not manifest.has_frames:
        raise ValueError(
            "model.pooling is for samples of several frames. Join files with data.sample, or leave it out."
        )
    if manifest.options.joins_files and not manifest.has_frames:
        raise ValueError(f"data.sample={manifest.options.sample} finds no files to join. Correct it, or leave it out.")
    options: dict[str, Any] = {"pooling": choices.model.get("pooling") or AUTO} if manifest.has_frames else {}
    if manifest.has_frames and finds_volumes(manifest.options) and name != covariates.NAME:
        options |= {"sequences": list(manifest.sequences)} if len(manifest.sequences) > 1 else {}
        options |= {"stacked": True} if train.take(slice(None)).positions is not None else {}
    if name and (for_frames := registration(name).for_frames):
        options |= for_frames({**default_options(name), **choices.model, **options}, train.mean_frames)
    if manifest.covariate_titles:  # The categories are the training samples'.
        if not (is_stored := keeps_stored_covariates(manifest.options)):
            require_learnable_covariates(manifest)
        options["covariates"] = describe_covariates(manifest, train.leads, is_stored)
    return options | dict(target.model_options)


@dataclass(frozen=True, kw_only=True)
class FitSpec:
    """Nothing in it is left open, so nobody asks later whether an option was given."""

    choices: Choices
    target: Target
    channels: int
    model_options: Mapping[str, Any]  # beside those of the choices
    recipe: Recipe
    calibration: CalibrationOptions
    epochs: int
    batch_size: int  # in all processes together
    weights_by_frequency: bool
    class_weights: Tensor | None

    @classmethod
    def resolve(cls, choices: Choices, manifest: Manifest) -> Self:
        """Checks the choices against the data. A manifest that is not split, as a study's, counts as all training."""
        target, options = target_for(manifest), manifest.options
        require_operating_point(choices.calibration, target)
        train = Subset.of(manifest, None if manifest.parts is None else "train")
        monitor: Any = target.monitors.get(str(choices.recipe.monitor), choices.recipe.monitor)
        recipe = replace(choices.recipe, monitor=monitor)
        devices, nodes = (choices.trainer.get(name, 1) for name in ("devices", "num_nodes"))
        processes = nodes * (devices if isinstance(devices, int) and devices > 0 else 1)
        sees_images = choices.model.get("name") != covariates.NAME  # A rare category is no unfamiliar image.
        return cls(
            choices=choices,
            target=target,
            channels=manifest.channels,
            model_options=_model_options(choices, train, target),
            recipe=recipe,
            calibration=choices.calibration if sees_images else replace(choices.calibration, flatten=False),
            epochs=recipe.epochs_for(train.size),
            batch_size=step_size(train, processes) * processes,
            weights_by_frequency=options.class_weighting,
            class_weights=recipe.class_weights(target, train.labels, options.class_weighting),
        )

    def create_model(self, blank: bool = False) -> Classifier:
        return self.choices.create_model(self.channels, self.target.names, blank, **self.model_options)

    def adopt(self, model: Classifier) -> None:
        """Checks that a model fits the data, since the caller may have created it, and gives it the target."""
        require_target(model, self.target)
        sequences = self.model_options.get("sequences")
        needs = {
            f"sequences={sequences}": model.spec.get("sequences", sequences) != sequences,
            f"num_classes={len(self.target.names)}": model.num_classes != len(self.target.names),
            "a pooling, such as pooling='auto'": "pooling" in self.model_options and not is_pooled(model),
            "the covariates of data.covariates": set(self.model_options.get("covariates", ()))
            != set(covariates_of(model)),
        }
        for need in filter(needs.get, needs):
            raise ValueError(f"The model does not fit the data. Create it with {need}, or give it by its name.")
        model.classes, model.target = list(self.target.names), self.target.stored
