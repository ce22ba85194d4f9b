"""A manifest as the tables that a user can open. Every cell is text."""

from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.columns import MANIFEST_COLUMNS, MASK, REASON, SAMPLE, SEQUENCE
from datamodules.discover.boxes import masks_cell
from datamodules.manifest import Manifest
from datamodules.remarks import LeftOut


def _copy_keys(manifest: Manifest, copies: np.ndarray) -> list[str]:
    """A key comes from the pictures, so it survives renaming."""
    least = np.full(len(copies), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, copies, manifest.pictures.digests.astype(np.uint64))
    sizes = np.bincount(copies)
    return [f"copy-{least[family]:016x}" if sizes[family] > 1 else "" for family in copies.tolist()]


def users_titles(table: pd.DataFrame) -> list[str]:
    """The user's columns follow `copies`. That is how a stored table tells our `sample` from a user's."""
    return list(table.columns[table.columns.get_loc("copies") + 1 :])


def row_table(manifest: Manifest) -> pd.DataFrame:
    """Returns a table with the manifest's own rows. It has `split` once the manifest is split."""
    count = len(manifest)
    columns = {"path": list(map(manifest.name_of, range(count)))}
    if manifest.samples is not None:
        columns[SAMPLE] = list(map(str, manifest.samples))
    if manifest.sequences:
        columns[SEQUENCE] = list(map(manifest.sequence_name, range(count)))
    if manifest.is_labelled:
        columns |= manifest.labels.columns()
    ids = zip(manifest.groups or [None] * count, manifest.patients or [None] * count, strict=True)
    if any(groups := [str(group or patient or "") for group, patient in ids]) or manifest.is_labelled:
        columns["group"] = groups
    if (manifest.masks or manifest.boxes) and manifest.is_labelled:
        masks, boxes = manifest.masks, manifest.boxes
        columns[MASK] = [masks_cell(masks.get(path, ()), boxes.get(path, ())) for path in manifest.paths or ()]
    if manifest.parts is not None:
        columns["split"] = list(manifest.split_names)
    if manifest.copies is not None:
        columns["copies"] = _copy_keys(manifest, manifest.copies)
    reserved = (*MANIFEST_COLUMNS, REASON) if manifest.is_labelled else ("group",)
    for title, cells in manifest.columns.items():
        if title == SAMPLE and list(cells) == columns.get(SAMPLE):
            continue
        while title in columns or title in reserved:
            title = f"table_{title}"
        columns[title] = list(cells)
    if manifest.reasons is not None and manifest.is_leak.any():
        columns[REASON] = list(manifest.reasons)
    # Arrow's strings cannot hold a file name that is not valid Unicode.
    return pd.DataFrame(columns, dtype=object)


def sample_table(manifest: Manifest) -> pd.DataFrame:
    """Returns a table with a row for each sample, indexed by its lead."""
    table, leads = row_table(manifest), manifest.leads
    if len(leads) == len(table):
        return table
    of_lead = "path", SAMPLE, "split", "copies", *(manifest.labels.columns() if manifest.is_labelled else ())
    cells = manifest.sample_cells(table.drop(columns=list(of_lead), errors="ignore").to_dict("list"), leads)
    if "copies" in table:  # Samples that are tied through any of their files must share one key.
        copied = table["copies"][table["copies"] != ""]
        least = copied.groupby(manifest.units[copied.index]).min()
        with_copy = set(manifest.lead_of_row[copied.index])
        cells["copies"] = [least[manifest.units[lead]] if lead in with_copy else "" for lead in leads]
    samples = table.loc[leads].copy()
    for title, column in cells.items():
        samples[title] = pd.Series(column, leads, object)
    return samples


def splits_table(manifest: Manifest) -> pd.DataFrame:
    """Returns the table of splits.csv, which has a row for each file of a DICOM series."""
    table = row_table(manifest)
    if not manifest.series:
        return table
    files = table["path"].map(lambda path: [str(file) for file in manifest.series.get(Path(path), [path])])
    return table.assign(path=files).explode("path")


def left_out_table(manifest: Manifest) -> pd.DataFrame:
    return pd.DataFrame(manifest.remarks.left_out, columns=list(LeftOut._fields), dtype=object)


def file_table(manifest: Manifest) -> pd.DataFrame:
    """Returns a row for every file that was found, with its `role` and the `reason` for it."""
    used = splits_table(manifest)
    used = used.rename(columns={"role": "table_role"}).assign(role=SAMPLE, reason=used.get(REASON, ""))
    others = left_out_table(manifest).rename(columns={"reason": "role", "detail": REASON})
    table = pd.concat([used, others], ignore_index=True).fillna("")
    return table[["path", "role", REASON, *used.columns.drop(["path", "role", REASON])]]
