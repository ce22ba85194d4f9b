"""Which images a model must not be scored on: those that it has met, their copies, and their patients' other images."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from capsnets.provenance import SeenImages, data_origin, find_training_data
from datamodules.columns import TEST
from datamodules.discover.groups.names import known_id
from datamodules.source import Source
from datamodules.split.copies import copies_of

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.load.module import ImageDataModule

log = logging.getLogger(__name__)

SAME_IMAGE = "the model was fitted on this image"
COPY = "the model was fitted on a copy of this image"
SAME_PATIENT = "the model was fitted on this patient"
_LEVEL = 0.001
_MOST_PATIENTS_COMPARED = 2000


def _pictures(seen: SeenImages, data: "ImageDataModule") -> tuple[Source, np.ndarray] | None:
    """The source of the seen images and their rows in it, if all are still at hand."""
    if seen.source is not None:
        return seen.source, seen.table.index.to_numpy()
    paths = [Path(path) for path in seen.table["path"]]
    if not all(map(os.path.isfile, paths)):
        return None
    options = data.options.for_other_images(name="seen", root=os.path.commonpath(paths), image_size=None, channels=1)
    try:
        source = source_from_files(replace(options, dicom_groups=False), paths, [""] * len(paths), [""])
    except ValueError:
        return None
    return (source, np.arange(len(paths))) if len(source.labels) == len(paths) else None


def _count_from_one_start(*sides: pd.Series) -> bool:
    """Whether both sides number their patients in turn from about the same number, as two hospitals may."""
    spans = []
    for ids in sides:
        numbers = ids[ids != ""].drop_duplicates().str.extract(r"(\d+)\D*$")[0].astype(float)
        if numbers.isna().any() or numbers.max() - numbers.min() > 3 * len(numbers):
            return False
        spans.append((numbers.min(), numbers.max() - numbers.min()))
    return abs(spans[0][0] - spans[1][0]) <= 3 + 0.05 * min(spans[0][1], spans[1][1])


def _resemble_their_patients(ours: np.ndarray, our_ids: np.ndarray, theirs: np.ndarray, their_ids: np.ndarray) -> bool:
    """Whether one picture of each patient has that patient's as its nearest among `theirs`, beyond chance."""
    from scipy.stats import binom

    first = np.unique(our_ids, return_index=True)[1][:_MOST_PATIENTS_COMPARED]
    if not len(first) or not len(theirs):
        return False
    others = theirs / (np.linalg.norm(theirs.astype(np.float32), axis=1, keepdims=True) + 1e-6)
    nearest = np.concatenate(
        [(ours[part] @ others.T).argmax(1) for part in np.array_split(first, len(first) // 64 + 1)]
    )
    hits = (their_ids[nearest] == our_ids[first]).sum()
    # Pictures of one class are alike, so chance is taken as twice the share of the patient's images.
    chance = 2 * pd.Series(their_ids).value_counts(normalize=True).reindex(our_ids[first]).mean()
    return bool(binom.sf(hits - 1, len(first), min(chance, 1)) < _LEVEL)


def _labels_disagree(ours: pd.DataFrame, theirs: pd.DataFrame) -> bool:
    """Whether the shared ids have other diagnoses about as often as strangers would."""
    labels = pd.concat([own.groupby("group")["label"].first() for own in (ours, theirs)], axis=1).dropna().to_numpy()
    differing = (labels[:, 0] != labels[:, 1]).sum()
    by_chance = len(labels) * (labels[:, 0, None] != labels[:1000, 1]).mean()
    is_comparable = set(labels[:, 0]) & set(labels[:, 1]) and theirs.groupby("group")["label"].nunique().mean() < 1.2
    return bool(is_comparable and differing >= max(3, by_chance / 2))


def _with_known_ids(data: "ImageDataModule", known: set[str]) -> pd.DataFrame:
    """The listing. One image of each patient shows no ids by itself, but its names may hold those of the training."""
    listing, root = data.listing, data.options.folder
    if not (known and data.source.paths and data.options.find_groups):
        return listing
    found = [
        known_id(path, root if path.is_relative_to(root) else path.parent, known) or "" for path in data.source.paths
    ]
    return listing.assign(group=listing["group"].where(listing["group"] != "", found))


def _are_same_patients(
    data: "ImageDataModule",
    ours: pd.DataFrame,
    seen: pd.DataFrame,
    pictures: tuple[Source, np.ndarray] | None,
    is_met: np.ndarray,
) -> bool:
    """Whether the ids that `data` shares with the `seen` images name the same people."""
    is_shared = ours["group"].isin(set(seen["group"]) - {""}).to_numpy()
    if not is_shared.any() or data.options.same_patients is not None:
        return bool(data.options.same_patients)
    ids = ours["group"][is_shared]
    if 2 * is_met[is_shared].sum() > len(ids) or (data.source.paths and set(ours["path"]) & set(seen["path"])):
        return True
    is_hidden = ids.str.startswith("dicom-patient-").all()  # digests, so their numbering cannot be seen
    if not is_hidden and not _count_from_one_start(ours["group"], seen["group"]):
        return True
    can_tell = False
    if pictures and pictures[0].signatures is not None and data.source.signatures is not None:
        theirs, their_ids = pictures[0].signatures[pictures[1]], seen["group"].to_numpy()
        is_new = is_shared & ~is_met
        if _resemble_their_patients(
            data.source.signatures[is_new], ours["group"][is_new].to_numpy(), theirs, their_ids
        ):
            return True
        # Would the same test have found them? It is tried on as many of the seen patients' own pictures.
        is_spare = (~seen["group"].duplicated() & seen["group"].duplicated(keep="last")).to_numpy()
        is_spare = is_spare & seen["group"].isin(set(ids)).to_numpy()
        can_tell = _resemble_their_patients(
            theirs[is_spare], their_ids[is_spare], theirs[~is_spare], their_ids[~is_spare]
        )
    if can_tell or _labels_disagree(ours[is_shared], seen):
        log.info(f"{ids.nunique():,} patient ids are also in the model's data, but the evidence is of other people.")
        return False
    raise ValueError(
        f"{ids.nunique():,} patient ids of {data.title}, such as {ids.iloc[0]}, are also in the model's "
        "training data. Two hospitals may number their patients alike, and the images do not tell. Pass "
        "data.same_patients=true to leave these patients out, or data.same_patients=false if they are other people. "
        "In Python, that is same_patients=True or False."
    )


def find_leaks(
    predictor: "Predictor", data: "ImageDataModule", is_own: bool = False, trained_only: bool = False
) -> tuple[np.ndarray, str]:
    """For each image of `data`, why it cannot test the model, or ''. And what could not be checked.

    `is_own` says that `data` is split as in the model's training, so only what it has met elsewhere is in question.
    With `trained_only`, an image that the model was only validated or calibrated on does not count.
    """
    source, origin, history = data.source, predictor.origin, predictor.provenance.seen
    here = {"download": False, "cache_dir": data.options.cache_dir}
    if not (history or is_own) and (own := find_training_data(predictor, here)):
        origin, history = data_origin(own) | origin, [SeenImages.of(own.manifest, own.source)]
    digests = origin.get("trained_images" if trained_only else "seen_images", origin.get("seen_images"))
    is_met = np.isin(source.digests.view(np.int64), [] if digests is None else digests.numpy())
    reasons = np.where(is_met & data.samples.is_common(is_met), SAME_IMAGE, "").astype(object)
    if source.public and not data.options.near_copies:
        if source.splits is not None:  # a benchmark keeps the copies that cross its published split
            reasons[(source.splits == TEST) & np.isin(source.digests, source.digests[source.splits != TEST])] = ""
        return reasons, ""
    has_pictures = is_own or bool(history)
    for seen in history[is_own:]:
        seen = replace(seen, table=seen.table[seen.table["split"] == "train"]) if trained_only else seen
        if seen.table.empty:
            continue
        pictures = _pictures(seen, data)
        has_pictures &= pictures is not None
        if pictures and data.finds_near_copies:
            is_copy = copies_of(source, *pictures, data.options)
            reasons[(reasons == "") & is_copy & data.samples.is_common(is_copy)] = COPY
        ours = _with_known_ids(data, known := set(seen.table["group"]) - {""})
        if _are_same_patients(data, ours, seen.table, pictures, reasons != ""):
            reasons[(reasons == "") & ours["group"].isin(known)] = SAME_PATIENT
    for ties, reason in (data.copies, COPY), (data.units, SAME_PATIENT):
        reasons[(reasons == "") & np.isin(ties, ties[reasons != ""])] = reason
    if has_pictures:
        return reasons, ""
    lacking = "copies" if digests is None else "altered copies"
    lacking += "" if history else " and other images of their patients"
    return reasons, f"The model's training images are not at hand, so their {lacking} could not be looked for."
