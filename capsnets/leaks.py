"""Which images a model must not be scored on: those that it has met, their copies, and their patients' other images."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.provenance import SeenImages, data_origin
from capsnets.training_data import find_training_data
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import TEST
from datamodules.discover.decoding import decode_files
from datamodules.discover.groups.names import known_id
from datamodules.discover.listing import FileRow
from datamodules.manifest import Manifest
from datamodules.split.copies import copies_of, is_common
from datamodules.tables import row_table

log = logging.getLogger(__name__)

SAME_IMAGE = "the model was fitted on this image"
COPY = "the model was fitted on a copy of this image"
SAME_PATIENT = "the model was fitted on this patient"
_LEVEL = 0.001
_MOST_PATIENTS_COMPARED = 2000


def _pictures(seen: SeenImages, manifest: Manifest) -> tuple[Manifest, np.ndarray] | None:
    """Returns the manifest of the seen images and their rows in it, if all are still at hand."""
    if seen.manifest is not None:
        return seen.manifest, seen.table.index.to_numpy()
    paths = [Path(path) for path in seen.table["path"]]
    if not all(map(os.path.isfile, paths)):
        return None
    options = manifest.options.for_other_images(
        name="seen", root=os.path.commonpath(paths), image_size=None, channels=1
    )
    try:
        found = decode_files(list(map(FileRow, paths)), replace(options, dicom_groups=False), manifest.reader)
    except ValueError:
        return None
    return (found, np.arange(len(paths))) if len(found) == len(paths) else None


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
    labels = pd.concat([side.groupby("group")["label"].first() for side in (ours, theirs)], axis=1).dropna().to_numpy()
    differing = (labels[:, 0] != labels[:, 1]).sum()
    by_chance = len(labels) * (labels[:, 0, None] != labels[:1000, 1]).mean()
    is_comparable = set(labels[:, 0]) & set(labels[:, 1]) and theirs.groupby("group")["label"].nunique().mean() < 1.2
    return bool(is_comparable and differing >= max(3, by_chance / 2))


def _with_known_ids(manifest: Manifest, known: set[str]) -> pd.DataFrame:
    """The listing. One image of each patient shows no ids by itself, but its names may hold those of the training."""
    listing, root = row_table(manifest), manifest.options.folder
    if not (known and manifest.paths and manifest.options.find_groups):
        return listing
    found = [known_id(path, root if path.is_relative_to(root) else path.parent, known) or "" for path in manifest.paths]
    return listing.assign(group=listing["group"].where(listing["group"] != "", found))


def _are_same_patients(
    manifest: Manifest,
    ours: pd.DataFrame,
    seen: pd.DataFrame,
    pictures: tuple[Manifest, np.ndarray] | None,
    is_met: np.ndarray,
) -> bool:
    """Whether the ids that `manifest` shares with the `seen` images name the same people."""
    is_shared = ours["group"].isin(set(seen["group"]) - {""}).to_numpy()
    if not is_shared.any() or manifest.options.same_patients is not None:
        return bool(manifest.options.same_patients)
    ids = ours["group"][is_shared]
    if 2 * is_met[is_shared].sum() > len(ids) or (manifest.paths and set(ours["path"]) & set(seen["path"])):
        return True
    is_hidden = ids.str.startswith("dicom-patient-").all()  # digests, so their numbering cannot be seen
    if not is_hidden and not _count_from_one_start(ours["group"], seen["group"]):
        return True
    can_tell = False
    if pictures and pictures[0].pictures.signatures is not None and manifest.pictures.signatures is not None:
        theirs, their_ids = pictures[0].pictures.signatures[pictures[1]], seen["group"].to_numpy()
        is_new = is_shared & ~is_met
        if _resemble_their_patients(
            manifest.pictures.signatures[is_new], ours["group"][is_new].to_numpy(), theirs, their_ids
        ):
            return True
        # Would the same test have found them? It is tried on as many of the seen patients' own pictures.
        is_spare = (~seen["group"].duplicated() & seen["group"].duplicated(keep="last")).to_numpy()
        is_spare = is_spare & seen["group"].isin(set(ids)).to_numpy()
        can_tell = _resemble_their_patients(
            theirs[is_spare], their_ids[is_spare], theirs[~is_spare], their_ids[~is_spare]
        )
    if can_tell or _labels_disagree(ours[is_shared], seen):
        log.info(
            f"{ids.nunique():,} patient ids are also in the model's manifest, but the evidence is of other people."
        )
        return False
    raise ValueError(
        f"{ids.nunique():,} patient ids of {manifest.title}, such as {ids.iloc[0]}, are also in the model's "
        "training data. Two hospitals may number their patients alike, and the images do not tell. Pass "
        "data.same_patients=true to leave these patients out, or data.same_patients=false if they are other people. "
        "In Python, that is same_patients=True or False."
    )


def find_leaks(
    predictor: Predictor, manifest: Manifest, is_own: bool = False, trained_only: bool = False
) -> tuple[np.ndarray, str]:
    """For each image of `manifest`, why it cannot test the model, or ''. And what could not be checked.

    `is_own` says that `manifest` is split as in the model's training, so only what it has met elsewhere is in question.
    With `trained_only`, an image that the model was only validated or calibrated on does not count.
    """
    origin, history = predictor.origin, predictor.provenance.seen
    here = {"download": False, "cache_dir": manifest.options.cache_dir}
    if not (history or is_own) and (training := find_training_data(predictor, here)):
        origin, history = data_origin(training) | origin, [SeenImages.in_manifest(training)]
    digests = origin.get("trained_images" if trained_only else "seen_images", origin.get("seen_images"))
    is_met = np.isin(manifest.pictures.digests.view(np.int64), [] if digests is None else digests.numpy())
    reasons = np.where(is_met & is_common(manifest, is_met), SAME_IMAGE, "").astype(object)
    if manifest.public and not manifest.options.near_copies:
        if manifest.given_parts is not None:  # a benchmark keeps the copies that cross its published split
            reasons[
                (manifest.given_parts == TEST)
                & np.isin(manifest.pictures.digests, manifest.pictures.digests[manifest.given_parts != TEST])
            ] = ""
        return reasons, ""
    has_pictures = is_own or bool(history)
    for seen in history[is_own:]:
        seen = replace(seen, table=seen.table[seen.table["split"] == "train"]) if trained_only else seen
        if seen.table.empty:
            continue
        pictures = _pictures(seen, manifest)
        has_pictures &= pictures is not None
        if pictures and manifest.finds_near_copies:
            is_copy = copies_of(manifest, *pictures, manifest.options)
            reasons[(reasons == "") & is_copy & is_common(manifest, is_copy)] = COPY
        ours = _with_known_ids(manifest, known := set(seen.table["group"]) - {""})
        if _are_same_patients(manifest, ours, seen.table, pictures, reasons != ""):
            reasons[(reasons == "") & ours["group"].isin(known)] = SAME_PATIENT
    assert manifest.copies is not None
    for ties, reason in (manifest.copies, COPY), (manifest.units, SAME_PATIENT):
        reasons[(reasons == "") & np.isin(ties, ties[reasons != ""])] = reason
    if has_pictures:
        return reasons, ""
    lacking = "copies" if digests is None else "altered copies"
    lacking += "" if history else " and other images of their patients"
    return reasons, f"The model's training images are not at hand, so their {lacking} could not be looked for."
