"""The settings of a data set, checked once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


def _require(name: str, value: object, kind: type, low: float, high: float = float("inf")) -> None:
    number = isinstance(value, int if kind is int else int | float) and not isinstance(value, bool)
    if not (number and low <= value <= high):  # type: ignore[operator]
        limits = f"of at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
        raise ValueError(f"data.{name} must be a {'whole ' * (kind is int)}number {limits}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The largest random change of each kind; all off by default."""

    shift: int = 0  # pixels
    rotate: float = 0.0  # degrees
    scale: float = 0.0  # fraction
    flip: bool = False  # left to right

    def __post_init__(self) -> None:
        _require("augment.shift", self.shift, int, 0)
        _require("augment.rotate", self.rotate, float, 0, 180)
        _require("augment.scale", self.scale, float, 0, 0.9)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """docs/data.md describes each."""

    name: str = "digits"
    root: str | Path | None = None
    download: bool = True
    download_timeout: float = 60.0
    kaggle_dataset: str = "tawsifurrahman/covid19-radiography-database"
    cache_dir: str | Path | None = None
    csv: str | Path | None = None
    image_size: int = 32
    channels: int | None = None
    bit_depth: int | None = None
    skip_unreadable: bool = False
    val_fraction: float | None = None
    test_fraction: float = 0.2
    calibration_fraction: float = 0.5
    split_seed: int = 0
    train_size: int | None = None
    exclude_classes: Sequence[str] = ()
    batch_size: int = 32
    class_weighting: bool = False
    augment: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        _require("download_timeout", self.download_timeout, float, 0.1)
        _require("image_size", self.image_size, int, 8, 2048)
        _require("test_fraction", self.test_fraction, float, 0.001, 0.9)
        _require("calibration_fraction", self.calibration_fraction, float, 0.01, 0.99)
        _require("split_seed", self.split_seed, int, 0)
        _require("batch_size", self.batch_size, int, 1)
        if self.val_fraction is not None:
            _require("val_fraction", self.val_fraction, float, 0.001, 0.99 - self.test_fraction)
        if self.bit_depth is not None:
            _require("bit_depth", self.bit_depth, int, 1, 32)
        if self.train_size is not None:
            _require("train_size", self.train_size, int, 2)
        flags = {name: getattr(self, name) for name in ("download", "skip_unreadable", "class_weighting")}
        for name, value in (flags | {"augment.flip": self.augment.flip}).items():
            if not isinstance(value, bool):
                raise ValueError(f"data.{name} must be true or false, not {value!r}.")
        if self.channels not in (None, 1, 3):
            raise ValueError(f"data.channels must be 1 (grey), 3 (colour) or null (as stored), not {self.channels!r}.")
        if isinstance(self.exclude_classes, str) or not isinstance(self.exclude_classes, Sequence):
            raise ValueError(f"data.exclude_classes must be a list, such as [{self.exclude_classes}].")

    @property
    def folder(self) -> Path:
        root = self.root if self.root is not None else os.environ.get("CAPSNETS_DATA") or "data"
        return Path(str(root)).expanduser().absolute()
