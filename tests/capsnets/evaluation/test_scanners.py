"""What guards against a scanner's shortcuts: the presets' augmentation, and the tests of robustness."""

import pytest
import torch

import capsnets
from capsnets.evaluation.robustness import measure_robustness, scanner_warnings
from capsnets.formats.upgrade import upgrade_config
from capsnets.models import Classifier, Output
from capsnets.models.base import Input
from capsnets.training.recipe import Recipe
from capsnets.uncertainty import Predictor
from datamodules import DataOptions
from experiments.config.composing import as_tree, compose_with, given_keys
from experiments.config.tree import resolve
from tests.datamodules.load.test_augment import ACQUISITION


def augmentation(*overrides):
    return resolve(as_tree(compose_with([*overrides, "out=unused"])))["data"]["augment"]


@pytest.mark.parametrize(
    ("overrides", "is_on"),
    [
        (["data=folder", "model=vmg"], True),
        (["data=breastmnist_128", "model=pretrained"], False),
        (["data=covid", "experiment=paper"], False),
        (["data=mnist"], False),
    ],
)
def test_where_acquisition_is_varied(overrides, is_on):
    settings = augmentation(*overrides)
    assert {settings[name] > 0 for name in ACQUISITION} == {is_on}


def test_the_x_rays_vary_in_sharpness_by_default_and_not_by_a_preset():
    """A preset's setting would part a repeated sweep from the jobs that it stored before the setting existed."""
    composed = compose_with(["experiment=best_covid", "out=unused"])
    tree = as_tree(composed)
    assert all(resolve(tree)["data"]["augment"][name] > 0 for name in ("blur", "sharpen", "resolution", "gamma"))
    assert not {f"data.augment.{name}" for name in ACQUISITION} & given_keys(composed.hydra, tree)


def test_a_run_stored_before_is_not_augmented_so():
    settings = upgrade_config({"data": {"name": "covid", "augment": {"shift": 1}}})["data"]["augment"]
    assert {settings[name] for name in ACQUISITION} == {0}


@pytest.mark.parametrize("model", capsnets.list_models())
@pytest.mark.parametrize("data", ["folder", "covid", "organamnist", "digits"])
def test_no_recipe_mirrors_by_default(model, data):
    assert not Recipe.for_model(model).completed(model, DataOptions(name=data)).augment.flip


@pytest.mark.parametrize(("data", "size"), [("breastmnist", 196), ("breastmnist_224", 224), ("folder", 224)])
def test_a_backbone_is_given_thumbnails_smaller_than_scans(data, size):
    assert resolve(as_tree(compose_with(["model=pretrained", f"data={data}", "out=x"])))["data"]["image_size"] == size


class Threshold(Classifier):
    """Tells two classes by one statistic of an image."""

    def __init__(self, statistic, images):
        super().__init__(Input(1, 32), 2)
        self.stem = torch.nn.Identity()
        self.statistic = statistic
        self.threshold = torch.nn.Parameter(statistic(images).mean())

    def classify(self, features):
        logits = 100 * (self.statistic(features) - self.threshold)[:, None] * torch.tensor([-1, 1])
        return Output(logits, logits.softmax(1), None, {})


LABELS = torch.arange(60) % 2
CLASS = LABELS.view(-1, 1, 1, 1)
STRIPES = torch.arange(32) % 2 - 0.5
HALVES = (torch.arange(32) < 16).float() - 0.5


@pytest.mark.parametrize(
    ("rows", "statistic", "warned"),
    [
        (0.5 + (0.2 + 0.1 * CLASS) * STRIPES, lambda images: images.diff().abs().mean((1, 2, 3)), ["resampling"]),
        (0.5 + 0.04 * CLASS + 0 * STRIPES, lambda images: images.mean((1, 2, 3)), ["gamma"]),
        (0.5 + (CLASS - 0.5) * HALVES, lambda images: (images * HALVES).mean((1, 2, 3)), []),
    ],
    ids=["sharpness", "brightness", "shape"],
)
def test_a_model_that_hangs_on_the_scanner_is_warned_of(rows, statistic, warned):
    images = rows.expand(-1, 1, 32, 32)
    results = measure_robustness(Predictor(Threshold(statistic, images)), [(images, LABELS)])
    warnings = scanner_warnings(results, len(images))
    assert [kind for kind in ("resampling", "gamma") if any(f"change of {kind}" in text for text in warnings)] == warned
