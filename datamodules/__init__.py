"""Files to uint8 tensors to batches: readers, splits, downloads and the cache."""

from datamodules.module import ImageDataModule
from datamodules.options import Augmentation, DataOptions
from datamodules.reading.image import UnreadableImage, read_image
from datamodules.sets import register_set
from datamodules.source import Source, source_from_arrays

__all__ = [
    "Augmentation",
    "DataOptions",
    "ImageDataModule",
    "Source",
    "UnreadableImage",
    "read_image",
    "register_set",
    "source_from_arrays",
]
