"""Labels as the release that started a stored run understood them."""

from datamodules.options import DataOptions


def keeps_classes(options: DataOptions) -> bool:
    """Before format 7, there were no grades and no numbers."""
    return options.split_as is not None and options.split_as < 7
