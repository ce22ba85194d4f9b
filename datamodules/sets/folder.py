"""A user's own images: a folder a class, train/val/test folders, a table, a MedMNIST file, or a zip of any of them."""

from pathlib import Path

from datamodules.discover.contents import may_be_needed, unwrap
from datamodules.discover.decoding import decode_files
from datamodules.discover.inputs import Files
from datamodules.discover.locator import Locator
from datamodules.discover.splits_file import manifest_of_run, read_splits_file, with_given_split
from datamodules.earlier import format1_files
from datamodules.earlier.readers import reader_for
from datamodules.earlier.splits import keeps_files_apart, lists_as_format1
from datamodules.manifest import Manifest
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, Augmentation, DataOptions
from datamodules.read.archives import unpacked
from datamodules.read.files import entries, find_images
from datamodules.sets import register_set
from datamodules.sets.npz import read_medmnist

_OTHER_SCANNERS = Augmentation(blur=0.6, sharpen=0.5, resolution=0.1, gamma=0.1, contrast=0.1, noise=0.005)


def _arrays(path: Path, options: DataOptions) -> Manifest:
    options.refuse([*TABLE_SETTINGS, *FOLDER_SETTINGS], f"{path.name} has its own labels, and no folders.")
    manifest = read_medmnist(path, options).as_manifest(options)
    return manifest if options.csv is None else with_given_split(manifest)


@register_set("folder", augment=_OTHER_SCANNERS)
def folder(options: DataOptions) -> Manifest | Files:
    """Returns the files that are yet to be understood, unless they state their own labels and split."""
    root = options.folder
    if not root.exists():
        raise ValueError(f"{root} does not exist. Set data.root to the folder of your images.")
    if root.is_file() and root.suffix.casefold() == ".npz":
        return _arrays(root, options)
    if root.is_file() and root.suffix.casefold() == ".zip":
        root = (format1_files.unwrap if lists_as_format1(options) else unwrap)(unpacked(root, options, may_be_needed))
    table = None
    if root.is_file():
        root, table = root.parent, root
    named = None if options.csv is None else options.table(root)
    arrays = [entry for entry in entries(root) if entry.suffix.casefold() == ".npz"]
    if len(arrays) == 1 and table is None and next(find_images(root), None) is None:
        return _arrays(arrays[0], options)
    for path in filter(None, [named, table]):
        if sheet := read_splits_file(path):
            locator = Locator(root, lambda: list(find_images(root)))
            return manifest_of_run(sheet, locator, options, reader_for(options), keeps_files_apart(options))
    if lists_as_format1(options):
        return decode_files(format1_files.find_samples(root, table or named), options, reader_for(options))
    if table and named and not table.samefile(named):
        raise ValueError("Both data.root and data.csv name a table. Set data.root to the folder of the images.")
    return Files(root, table or named)
