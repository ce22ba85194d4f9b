"""A user's own images: a folder a class, train/val/test folders, a table, a MedMNIST file, or a zip of any of them."""

from pathlib import Path

from datamodules.discover import splits_file
from datamodules.discover.contents import may_be_needed, unwrap
from datamodules.discover.files import find_samples
from datamodules.discover.groups.finding import with_groups
from datamodules.discover.listing import source_from_samples
from datamodules.discover.locator import Locator
from datamodules.discover.medmnist import read_medmnist
from datamodules.discover.series import join_series
from datamodules.earlier import format1_files as format1
from datamodules.load.covariates import find_covariates
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, Augmentation, DataOptions
from datamodules.read.archives import unpacked
from datamodules.read.files import entries, find_images
from datamodules.remarks import Remarks, some
from datamodules.sets import register_set
from datamodules.source import Source


def _arrays(path: Path, options: DataOptions) -> Source:
    options.refuse([*TABLE_SETTINGS, *FOLDER_SETTINGS], f"{path.name} has its own labels, and no folders.")
    source = read_medmnist(path, options)
    return source if options.csv is None else splits_file.with_given_split(source, options)


def _files(root: Path, table: Path | None, options: DataOptions) -> Source:
    remarks = Remarks()
    samples = join_series(find_samples(root, table, options, remarks), options)
    source = with_groups(source_from_samples(options, samples, remarks), options, root)
    covariates = find_covariates(options.covariates, source.columns).values()
    if unused := [title for title in source.columns if title not in covariates]:
        remarks.note(f"Columns not used for training: {some(unused, most=40)}.")
    return source


_OTHER_SCANNERS = Augmentation(blur=0.6, sharpen=0.5, resolution=0.1, gamma=0.1, contrast=0.1, noise=0.005)


@register_set("folder", augment=_OTHER_SCANNERS)
def folder(options: DataOptions) -> Source:
    root = options.folder
    if not root.exists():
        raise ValueError(f"{root} does not exist. Set data.root to the folder of your images.")
    if root.is_file() and root.suffix.casefold() == ".npz":
        return _arrays(root, options)
    if root.is_file() and root.suffix.casefold() == ".zip":
        root = (format1.unwrap if options.format1_listing else unwrap)(unpacked(root, options, may_be_needed))
    table = None
    if root.is_file():
        root, table = root.parent, root
    named = None if options.csv is None else options.table(root)
    arrays = [entry for entry in entries(root) if entry.suffix.casefold() == ".npz"]
    if len(arrays) == 1 and table is None and next(find_images(root), None) is None:
        return _arrays(arrays[0], options)
    for path in filter(None, [named, table]):
        if sheet := splits_file.read_splits_file(path):
            return splits_file.source_of(sheet, Locator(root, lambda: list(find_images(root))), options)
    if options.format1_listing:
        return source_from_samples(options, format1.find_samples(root, table or named), Remarks())
    if table and named and not table.samefile(named):
        raise ValueError("Both data.root and data.csv name a table. Set data.root to the folder of the images.")
    return _files(root, table or named, options)
