"""`python -m benchmarks.parts`: routing against its controls, where parts must be assigned to wholes.

Each task trains vmg with a 2x2 stem, the same with uniform coupling, and the plain cnn, with three seeds. It prints
their test accuracies, and routing's lead with a 95% interval that resamples both the test images and the seeds.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import capsnets
from datamodules import Augmentation, DataOptions, ImageDataModule

_SEEDS = range(3)
_STEPS = 400
_TRAIN, _VAL, _TEST = 32 * _STEPS, 300, 2000
_RESAMPLES = 2000
_PLAIN_RECIPE: dict[str, Any] = {"muon": 0.0, "schedule": "cosine"}
_NETWORKS: dict[str, dict[str, Any]] = {
    "vmg": {"name": "vmg", "stem_kernel": 2, "noise": 0.0},
    "uniform coupling": {"name": "vmg", "stem_kernel": 2, "noise": 0.0, "uniform_coupling": True},
    "cnn": {"name": "cnn", "whiten": False, "noise": 0.0},
}

Labelled = tuple[Tensor, Tensor]


class Task(NamedTuple):
    train: Labelled
    test: Tensor
    answers: Tensor  # [images, count]: the classes that must come first
    units: np.ndarray  # test images of one unit are resampled together


def _splits(name: str) -> tuple[Labelled, Labelled, np.ndarray]:
    data = ImageDataModule(DataOptions(name=name, image_size=32, augment=Augmentation()))
    train, test = data.subset("train").sample(_TRAIN + _VAL), data.subset("test").sample(_TEST)
    labelled = ((own.pictures(slice(None)), own.labels) for own in (train, test))
    return next(labelled), next(labelled), data.read().units[test.leads]


def _moved(images: Tensor, pixels: float, distortion: float = 0.0) -> Tensor:
    """Shifted at random, and with each entry of the affine map changed by up to `distortion`."""
    limits = torch.tensor([distortion, distortion, 2 * pixels / images.shape[-1]])
    maps = torch.eye(2, 3) + limits * torch.empty(len(images), 2, 3).uniform_(-1, 1)
    grid = nn.functional.affine_grid(maps, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False).clamp(0, 1)


def _partners(labels: Tensor) -> Tensor:
    """For each digit, one of another class."""
    others = torch.arange(len(labels))
    while (same := labels[others] == labels).any():
        others[same] = torch.randint(len(labels), (int(same.sum()),))
    return others


def _overlaid(images: Tensor, labels: Tensor) -> Labelled:
    others = _partners(labels)
    return _moved(images, 4).maximum(_moved(images[others], 4)), torch.stack([labels, labels[others]], 1)


def _in_half(images: Tensor, sides: Tensor) -> Tensor:
    """Shrunk into the left (0) or the right (1) half of an empty image, at a random height."""
    half = images.shape[-1] // 2
    small = nn.functional.interpolate(images[..., 2:-2, 2:-2], half, mode="bilinear", antialias=True).clamp(0, 1)
    placed = torch.zeros_like(images)
    for own, digit, top, left in zip(placed, small, torch.randint(half + 1, sides.shape), half * sides, strict=True):
        own[:, top : top + half, left : left + half] = digit
    return placed


def overlapping_digits() -> Task:
    """A training image is labelled with one of its two digits, so the classes still compete for its parts."""
    train, test, units = _splits("mnist")
    images, pairs = _overlaid(*train)
    return Task((images, pairs[:, 0]), *_overlaid(*test), units)


def two_digits() -> Task:
    """A training image has one digit, on either side. A test image has one on each side."""
    train, (images, labels), units = _splits("mnist")
    singles = _in_half(train[0], torch.randint_like(train[1], 2))
    others = _partners(labels)
    pairs = _in_half(images, torch.zeros_like(labels)) + _in_half(images[others], torch.ones_like(labels))
    return Task((singles, train[1]), pairs, torch.stack([labels, labels[others]], 1), units)


def affine_digits() -> Task:
    """Training images are only shifted."""
    train, test, units = _splits("mnist")
    return Task((_moved(train[0], 3), train[1]), _moved(test[0], 3, 0.4), test[1][:, None], units)


def new_viewpoints() -> Task:
    train, test, units = _splits("smallnorb_azimuth")
    return Task(train, test[0], test[1][:, None], units)


TASKS: dict[str, Callable[[], Task]] = {
    own.__name__: own for own in (two_digits, overlapping_digits, affine_digits, new_viewpoints)
}


def _is_right(task: Task, network: dict[str, Any], seed: int) -> np.ndarray:
    images, labels = task.train
    torch.manual_seed(seed)
    model = capsnets.create_model(**network, num_classes=int(labels.max()) + 1)
    changes = _PLAIN_RECIPE if network["name"] == "cnn" else {}
    recipe = capsnets.Recipe.for_model(network["name"], augment=Augmentation(), monitor="last", **changes)
    settings: dict[str, Any] = {"recipe": recipe, "seed": seed, "max_steps": _STEPS, "enable_progress_bar": False}
    capsnets.fit(model, (images[_VAL:], labels[_VAL:]), val=(images[:_VAL], labels[:_VAL]), samples=1, **settings)
    with torch.no_grad():
        first = torch.cat([model.eval()(own) for own in task.test.split(64)]).topk(task.answers.shape[1]).indices
    return (first.sort().values == task.answers.sort().values).all(1).numpy()


def lead_interval(leads: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Of the mean of leads [seeds, images]."""
    random = np.random.default_rng(0)
    unit = np.unique(units, return_inverse=True)[1]
    means = []
    for _ in range(_RESAMPLES):
        weights = np.bincount(random.integers(unit.max() + 1, size=unit.max() + 1), minlength=unit.max() + 1)[unit]
        means.append(np.average(leads[random.integers(len(leads), size=len(leads))].mean(0), weights=weights))
    return np.quantile(means, [0.025, 0.975])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    for name in parser.parse_args().tasks:
        torch.manual_seed(0)
        task = TASKS[name]()
        right = {
            title: 100.0 * np.stack([_is_right(task, network, seed) for seed in _SEEDS])
            for title, network in _NETWORKS.items()
        }
        for title, own in right.items():
            low, high = lead_interval(leads := right["vmg"] - own, task.units)
            lead = f"; routing leads by {leads.mean():+.1f} ({low:+.1f} to {high:+.1f})" * (title != "vmg")
            print(f"{name}, {title}: {own.mean():.1f}%{lead}", flush=True)


if __name__ == "__main__":
    main()
