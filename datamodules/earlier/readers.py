"""Readers that give a stored model the pixels that its release gave it."""

from datamodules.options import READING_SETTINGS, DataOptions
from datamodules.read.image import ImageReader


def reader_for(options: DataOptions) -> ImageReader:
    settings = {name: getattr(options, name) for name in READING_SETTINGS if name != "read_as"}
    version = options.read_as or 6
    return ImageReader(**settings, format1_pixels=version <= 1, format2_depth=version <= 2, format4_frames=version <= 4)
