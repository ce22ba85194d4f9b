"""Which candidates are ids. Grouping too much costs a little, and grouping too little ruins a study."""

from collections.abc import Iterable, Sequence

import numpy as np

from datamodules.discover.groups.candidate import FEW, MANY, Candidate, Claim
from datamodules.discover.groups.evidence import Likeness, label_agreement
from datamodules.manifest import Manifest

_PURE = 0.5  # of label_agreement
_MOST_STUDIES = 5  # that a patient has on average; a subtype or an age has more patients
_LEAD = 0.25  # names run from the whole to the part, so the first id in a path has this advantage


def _overlap(first: Candidate, second: Candidate) -> bool:
    return bool(((first.codes >= 0) & (second.codes >= 0)).any())


def _earlier(candidate: Candidate, ids: Iterable[Candidate]) -> list[Candidate]:
    """The ids that most of its images have earlier in their paths, as a slice's number has its patient's."""
    in_paths = (other for other in ids if other.is_number and not (other.is_column or candidate.is_column))
    return [other for other in in_paths if (other.codes[candidate.codes >= 0] >= 0).mean() > 0.5]


def is_attribute_of(candidate: Candidate, other: Candidate) -> bool:
    """A patient's images share an age too, and so the age borrows all the evidence for the patient's id."""
    is_far_wider = _MOST_STUDIES * len(candidate.sizes) < len(other.sizes)
    return candidate.claim <= Claim.DOUBT and not candidate.may_widen and is_far_wider and candidate.contains(other)


def _only_borrows(wide: Candidate, fine: Candidate, pictures: Likeness) -> bool:
    """Whether a wider key has only the finer id's evidence. One patient's studies are alike; a site's are not."""
    is_weak = wide.claim < Claim.FORM or (wide.claim == Claim.FORM and len(wide.sizes) < MANY)
    if not (is_weak and len(wide.sizes) < len(fine.sizes) and (fine.codes[wide.codes >= 0] >= 0).mean() > 0.9):
        return False
    if not wide.contains(fine):
        return False
    units = np.where(fine.codes >= 0, fine.codes, len(fine.sizes) + np.arange(len(fine.codes)))
    rows, labels = np.unique(units, return_index=True)[1], pictures.manifest.strata
    if wide.is_column and not wide.may_widen and len(wide.sizes) < MANY:
        return True
    # Where few patients have a second study, nothing is significant, and the benefit of the doubt is theirs.
    if label_agreement(wide.codes[rows], labels[rows], 3 if wide.is_measure or not wide.may_widen else 0) >= _PURE:
        return False
    is_telling = label_agreement(fine.codes, labels) >= _PURE or wide.claim < Claim.FORM
    return (is_telling or wide.is_handful) and not pictures.agreement(wide.codes, units)


def _weigh(
    candidates: Sequence[Candidate], manifest: Manifest, rows: np.ndarray
) -> tuple[list[Candidate], list[Candidate]]:
    """Those that are ids, the surest first; and those that are in doubt."""
    pictures = Likeness(manifest, rows)
    merits: dict[Candidate, tuple[bool, bool, float]] = {}
    doubts = []
    for candidate in candidates:
        claim, sizes = candidate.claim, candidate.sizes
        if claim >= Claim.NAMED and candidate.is_column:
            merits[candidate] = True, True, 0.0
            continue
        codes = candidate.codes[rows]
        if claim < Claim.NAMED and np.bincount(codes[codes >= 0], minlength=1).max() < 2:
            continue
        if earlier := _earlier(candidate, merits) if claim < Claim.PATIENT else []:
            if len(sizes) < MANY or 5 * sizes.max() > sizes.sum():
                continue
            if candidate.digits <= max(other.digits for other in earlier):  # a patch's place may tell its label
                claim = Claim.PICTURES
            elif claim < Claim.NAMED:
                claim = min(claim, Claim.EVIDENCE)
        by_labels = max(0.0, label_agreement(codes, manifest.strata[rows]))
        by_pictures = 0.0 if candidate.is_measure and by_labels < _PURE else pictures.agreement(candidate.codes)
        needed = 0.9 if candidate.is_column and not candidate.may_widen else _PURE
        has_evidence = by_pictures > 0 or (claim > Claim.PICTURES and by_labels >= needed)
        if candidate.is_handful and claim < Claim.NAMED and candidate.is_number and not has_evidence:
            continue
        if claim == Claim.DOUBT and not (has_evidence and candidate.is_number and len(sizes) >= FEW):
            doubts.append(candidate)
        elif claim >= Claim.FORM or has_evidence:
            form = _LEAD * (claim >= Claim.FORM and not earlier) + (claim >= Claim.NAMED) + candidate.is_number / 2
            merits[candidate] = False, claim == Claim.PATIENT, by_labels + by_pictures + form
            candidate.may_widen &= candidate.is_number or has_evidence
    ids = sorted(merits, key=merits.__getitem__, reverse=True)

    def is_id(found: Candidate) -> bool:
        return not any(is_attribute_of(found, other) or _only_borrows(found, other, pictures) for other in ids)

    return list(filter(is_id, ids)), [doubt for doubt in doubts if not doubt.is_number or is_id(doubt)]


def _could_widen(doubt: Candidate, other: Candidate) -> bool:
    if not _overlap(doubt, other):
        return True
    is_numbered = doubt.is_number and len(doubt.sizes) >= FEW and not doubt.is_column
    return is_numbered and other.claim < Claim.NAMED and doubt.contains(other) and not other.contains(doubt)


def choose(
    candidates: Sequence[Candidate], manifest: Manifest, rows: np.ndarray
) -> tuple[list[Candidate], list[Candidate]]:
    """Takes the surest id, and any that is wider or serves other images.

    Ids that cut across each other are not joined, since they would chain all images together.

    Args:
        candidates: The columns, and then the parts of the paths in their order.
        manifest: The images.
        rows: The images that count as evidence, which are one of each picture.

    Returns:
        The ids to group by, the widest first; and the candidates that may or may not be wider still.
    """
    ids, doubts = _weigh(candidates, manifest, rows)
    chosen: list[Candidate] = []
    for candidate in ids:
        rivals = [other for other in chosen if _overlap(candidate, other)]
        finer = [other for other in rivals if not other.contains(candidate)]
        if not finer:
            covered = np.any([other.codes >= 0 for other in rivals], axis=0)
            if (~covered & (candidate.codes >= 0)).any():  # it serves the images that have no other id
                chosen.append(candidate)
        elif candidate.claim == Claim.PATIENT and all(other.claim < Claim.PATIENT for other in finer):
            if all(other.is_column or candidate.contains(other) for other in finer):
                chosen.insert(0, candidate)
        elif all(other.claim < Claim.PATIENT and candidate.contains(other) for other in finer):
            is_sure = candidate.claim >= Claim.NAMED or len(candidate.sizes) >= MANY or not candidate.is_column
            is_wider_id = candidate.may_widen or (candidate.is_column and Claim.PICTURES < candidate.claim < Claim.FORM)
            # Among many ages or sizes, some agree with the labels by chance.
            if is_wider_id and is_sure and not candidate.is_measure:
                chosen.insert(0, candidate)
    return chosen, [doubt for doubt in doubts if all(_could_widen(doubt, other) for other in chosen)]
