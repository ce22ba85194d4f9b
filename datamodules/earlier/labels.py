"""Labels as the release that started a stored run understood them."""

from dataclasses import replace

from datamodules.options import DataOptions


def labelled_as_stored(options: DataOptions) -> DataOptions:
    """Before format 7, there were no grades and no numbers."""
    return replace(options, only_classes=True) if (options.split_as or 7) < 7 else options
