"""One list of files from whatever lies under a root, with every image that is left out accounted for."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.columns import TRAIN
from datamodules.discover.accounts import account_for_table
from datamodules.discover.contents import Contents, survey
from datamodules.discover.discovery import Tables
from datamodules.discover.folders import FolderLabels, folders_of, label_by_folders, look_like_storage, split_by_folders
from datamodules.discover.inputs import Files
from datamodules.discover.label_columns import FINDINGS
from datamodules.discover.labelling import label_images
from datamodules.discover.listing import ROW, FileRow, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.mask_column import without_masks
from datamodules.discover.non_samples import DETAILS, MASK, NO_IMAGE, count_non_samples
from datamodules.discover.roles import Roles
from datamodules.options import NO_COLUMN, TABLE_SETTINGS, DataOptions
from datamodules.read.files import entries, subfolders
from datamodules.read.sheets import Sheet
from datamodules.remarks import Remarks, some

_LAYOUTS = "Set data.root to a folder with a folder for each class, or name a table of labels with data.csv."


def masks_in(contents: Contents) -> list[Path]:
    return [path for path, kind in contents.non_samples.items() if kind == MASK]


def _lists_to_follow(tables: Sequence[Roles]) -> list[Roles]:
    """Those that are named for a held-out split. There may be several for one split, such as one for each class."""
    named = [roles for roles in tables if roles.split is None and roles.split_by_name is not None]
    lists = [roles for roles in named if roles.split_by_name != TRAIN]
    first: dict[str, Roles] = {}
    for roles in named if len({roles.split_by_name for roles in lists}) < len(lists) else ():
        for key in (file_key(path) for files in roles.files for path in files):
            if first.setdefault(key, roles).split_by_name != roles.split_by_name:
                raise ValueError(
                    f"{first[key].table} and {roles.table} put one image in two splits, as the lists of several folds "
                    "do. Keep the lists of one fold, or pass data.columns.split=none for a new split."
                )
    return lists


def _joins_different_labels(roles: Roles, matches: Sequence[tuple[int, FileRow]]) -> bool:
    labels = {(roles.table.columns[ROW][row], file.label) for row, file in matches}
    return len(labels) > len(dict(labels))


def join_tables(rows: Sequence[FileRow], tables: Sequence[Roles], options: DataOptions, remarks: Remarks) -> None:
    """Adds what tables without labels say: groups, splits and other columns."""
    by_file = defaultdict(list)
    for file in rows:
        by_file[file_key(file.path)].append(file)
    may_split = options.columns.split is None and all(file.split == TRAIN for file in rows)
    lists = _lists_to_follow(tables) if may_split else []
    for roles in tables:
        matches = [
            (row, file)
            for row, files in enumerate(roles.files)
            for key in map(file_key, files)
            for file in by_file.get(key, ())
        ]
        if not matches:
            remarks.note(f"{roles.table} has no labels, and lists no labelled image.")
            continue
        account_for_table(roles, options, remarks)
        if roles.sample == ROW and _joins_different_labels(roles, matches):
            remarks.note("The files of one of its rows have different labels, so each file is a sample of its own.")
            roles.sample = None
        is_list = roles in lists and len(matches) < len(rows)
        if is_list:
            remarks.note(f"The images in {roles.table} are the split that its name says.")
        for row, file in matches:
            roles.add_to(file, row)
            split = roles.split_by_name if is_list else roles.split_of(row)
            file.split = file.split if split is None else split


def _follow_split_folders(root: Path, rows: Sequence[FileRow], remarks: Remarks) -> None:
    if any(file.split != TRAIN for file in rows) or not (splits := split_by_folders(root, rows)):
        return
    remarks.note(f"The split comes from the folders {some(sorted(splits))}; data.columns.split=none makes a new one.")
    for file in rows:
        file.split = next(splits[name] for name in folders_of(file.path, root) if name in splits)


def _without_non_samples(contents: Contents, rows: list[FileRow]) -> list[FileRow]:
    """A class that has nothing but scout views or screenshots is meant to have them."""
    kinds = {file_key(path): kind for path, kind in contents.non_samples.items()}
    with_scans = {file.label for file in rows if file_key(file.path) not in kinds}
    return [
        file
        for file in rows
        if (kind := kinds.get(file_key(file.path))) is None
        or (file.label not in with_scans and kind not in (MASK, NO_IMAGE))
    ] or rows


def _account_for_the_rest(
    contents: Contents, rows: Sequence[FileRow], reason: str, remarks: Remarks, is_chosen: bool
) -> None:
    known: list[Path | str] = [*(file.path for file in rows), *(file.path for file in remarks.left_out)]
    keys = set(map(file_key, known))
    if others := {path: kind for path, kind in contents.non_samples.items() if file_key(path) not in keys}:
        remarks.note(count_non_samples(others))
        for path, kind in others.items():
            remarks.leave_out([path], kind, DETAILS[kind])
    rest = [image for image in contents.images if file_key(image) not in keys and image not in others]
    if rest:  # a table may reach them through a link
        real = set(map(os.path.realpath, known))
        rest = [image for image in rest if os.path.realpath(image) not in real]
    if rest and is_chosen:  # A table that the user names may choose a part of a folder.
        remarks.note(f"{len(rest):,} other images {reason}, and are not used. One is {rest[0]}.")
    elif rest:
        remarks.warn(f"{len(rest):,} images {reason}, and are not used.", rest, most=3)
    remarks.leave_out(rest, "unlisted", f"they {reason}")


def _accept_folders(root: Path, by_folders: FolderLabels, remarks: Remarks) -> None:
    if by_folders.doubt:
        raise ValueError(by_folders.doubt)
    remarks.note("The classes are the folders.")
    if by_folders.merged:
        remarks.warn(f"Class folders are spelled in more than one way; reading {some(by_folders.merged)}.")
    if empty := [folder for folder in subfolders(root) if os.access(folder, os.R_OK) and not entries(folder)]:
        remarks.warn(f"{len(empty):,} folders hold no images, so they are not classes.", empty)


def labelled_files(files: Files, options: DataOptions, remarks: Remarks) -> list[FileRow]:
    """Returns the files that have a label. The remarks say why each of the others is left out."""
    root, table = files.root, files.table
    assert not isinstance(table, Sheet), "For training, a DataFrame is saved as a table."
    if options.target and options.names_findings and (options.target == FINDINGS) != bool(options.findings):
        raise ValueError("Leave out data.target: data.finding gives two classes, and data.findings gives findings.")
    if not options.use_tables:
        options.refuse(["csv", *TABLE_SETTINGS], "data.use_tables is false.")
    contents = survey(root)
    if not contents.images and table is None:
        raise ValueError(f"{root} holds no images. Set data.root to the folder of your images, or to one .npz file.")
    by_folders = label_by_folders(root, contents.images, options.class_level)
    in_folders = by_folders.files
    if options.class_level is not None and not in_folders:
        raise ValueError(f"No image in {root} lies in a folder at that level. Correct data.class_level.")
    classes = {file.label for file in in_folders}
    could_be_classes = options.class_level is not None or (bool(classes) and not look_like_storage(classes))
    if options.class_level is not None:  # the folders are the classes, whatever a table says
        options.refuse(["finding", "findings"], "data.class_level takes the classes from the folders.")
        if options.columns.label not in (None, NO_COLUMN):
            raise ValueError("Give only one of data.class_level and data.columns.label.")
    reading = replace(options, columns=replace(options.columns, label=NO_COLUMN)) if options.class_level else options
    locator = Locator(root, lambda: contents.images, lambda: masks_in(contents))
    tables = Tables(locator, in_folders if could_be_classes else [], reading, remarks)
    for path in [table] if table else contents.tables if options.use_tables else []:
        tables.read(path, is_named=table is not None)
    tables.check_overrides()
    labelled, others = tables.choose(is_named=table is not None)
    if table and (unread := [path.name for path in contents.tables if path.parent == root and path != table]):
        remarks.note(f"Only the table that is named is read, and not {some(unread)}.")

    if labelled:
        for roles in labelled:
            account_for_table(roles, options, remarks)
        rows = label_images(labelled, options, remarks)
        for roles in labelled:
            roles.require_files()
    else:
        unused = [name for name in TABLE_SETTINGS if name != "columns"] if others else TABLE_SETTINGS
        options.refuse(unused, f"no table in {root} gives labels. Name one with data.csv.")
        if options.target == FINDINGS:
            options.refuse(["target"], f"no table in {root} gives findings. Name one with data.csv.")
        rows = in_folders
        _accept_folders(root, by_folders, remarks)
    rows = _without_non_samples(contents, rows)
    if not rows:
        raise ValueError(f"The {len(contents.images):,} images in {root} have no labels. {_LAYOUTS}")
    join_tables(rows, others, options, remarks)
    in_tables = dict.fromkeys((mask for file in rows for mask in file.masks), MASK)
    rows, contents = without_masks(rows), contents._replace(non_samples=contents.non_samples | in_tables)
    for file in rows:
        file.masks = file.masks or contents.masks.get(file.path, ())
    if options.columns.split is None and not any(roles.split for roles in [*labelled, *others]):
        _follow_split_folders(root, rows, remarks)
    _account_for_the_rest(
        contents,
        rows,
        "have no label in a table" if labelled else "lie in no class's folder",
        remarks,
        bool(table and labelled),
    )
    return rows
