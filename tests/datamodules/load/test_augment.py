"""Random changes to training batches."""

import hashlib

import numpy as np
import pytest
import torch

from datamodules import Augmentation
from datamodules.labels import Labels
from datamodules.load.augment import augment
from datamodules.load.batches import TrainingBatches
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.read.pictures import Pictures

ACQUISITION = {"blur": 1.5, "sharpen": 2, "resolution": 0.6, "gamma": 0.5, "contrast": 0.4, "noise": 0.05}


def changed(images, **settings):
    return augment(images, Augmentation(**settings), torch.Generator().manual_seed(0))


def textures(channels=1):
    return (0.4 + 0.2 * torch.rand(1, channels, 24, 24)).expand(200, -1, -1, -1)


def detail(images):
    return images.diff(dim=-1).abs().mean((1, 2, 3))


def test_without_acquisition_changes_only_the_five_draws_for_the_move_are_taken():
    images = textures()
    generator = torch.Generator().manual_seed(0)
    assert augment(images, Augmentation(), generator) is images
    augment(images, Augmentation(shift=2, flip=True), generator)
    expected = torch.Generator().manual_seed(0)
    torch.rand(5, len(images), generator=expected)
    assert torch.equal(generator.get_state(), expected.get_state())


def test_batches_that_are_joined_change_as_each_would_alone():
    batches = torch.rand(3, 5, 3, 24, 24)
    settings = Augmentation(shift=2, rotate=20, flip=True, **ACQUISITION)
    joined = augment(batches.flatten(0, 1), settings, [torch.Generator().manual_seed(seed) for seed in range(3)])
    alone = [augment(batch, settings, torch.Generator().manual_seed(seed)) for seed, batch in enumerate(batches)]
    torch.testing.assert_close(joined, torch.cat(alone))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ACQUISITION)
def test_each_change_reaches_about_half_of_the_images_and_each_differently(name, channels):
    images = textures(channels)
    result = changed(images, **{name: ACQUISITION[name]})
    distance = (result - images).abs().amax((1, 2, 3))
    assert 60 < (distance > 1e-4).sum() < 130
    assert len(distance.unique()) > 60


@pytest.mark.parametrize(("name", "sign"), [("blur", -1), ("resolution", -1), ("sharpen", 1), ("noise", 1)])
def test_detail_moves_the_right_way(name, sign):
    images = textures()
    gain = sign * (detail(changed(images, **{name: ACQUISITION[name]})) / detail(images) - 1)
    assert gain.min() > -0.02
    assert gain.max() > 0.2


@pytest.mark.parametrize("name", ["blur", "sharpen", "resolution", "contrast"])
def test_a_flat_image_stays_flat_to_its_edges(name):
    flat = torch.full((50, 1, 17, 17), 0.3)
    torch.testing.assert_close(changed(flat, **{name: ACQUISITION[name]}), flat)


def test_gamma_spans_its_stated_powers():
    powers = changed(torch.full((2000, 1, 8, 8), 0.5), gamma=0.5).log2().neg()
    assert (powers.min(), powers.max()) == pytest.approx((1 / 1.5, 1.5), abs=0.01)


def test_all_at_once_stay_between_black_and_white():
    result = changed(torch.rand(64, 3, 16, 16).round(), shift=2, rotate=10, **ACQUISITION)
    assert (result.min(), result.max()) == (0, 1)


def test_batches_resume_exactly():
    pixels = np.random.default_rng(0).integers(256, size=(40, 1, 16, 16), dtype=np.uint8)
    options = DataOptions(batch_size=8, augment=Augmentation(shift=1, **ACQUISITION))
    manifest = Manifest(options=options, pictures=Pictures.unidentified(pixels, 40), labels=Labels.blank(40))

    def digests(start):
        batches = TrainingBatches(Subset.of(manifest, None), 3, torch.device("cpu"))
        return [hashlib.sha256(images.numpy().tobytes()).digest() for images, _ in batches.rest_of_epoch(start)]

    assert digests(8) == digests(5)[3:] != []


@pytest.mark.parametrize("name", ACQUISITION)
def test_a_bad_strength_is_named(name):
    with pytest.raises(ValueError, match=rf"data\.augment\.{name} must be greater than or equal to 0, not -1"):
        Augmentation(**{name: -1})
