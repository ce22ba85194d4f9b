"""The check that a sample's label cannot be told from a sequence or a mask that it lacks."""

import numpy as np

from datamodules.discover.covariate_checks import _labels_given_away
from datamodules.discover.sequences import sequences_override
from datamodules.manifest import Manifest


def _given_away(manifest: Manifest, rows_have: np.ndarray) -> str | None:
    """Says who has something, for the label that it gives away most clearly."""
    leads = manifest.leads_in_use
    samples_have = manifest.sample_totals(rows_have.astype(int))[leads] > 0
    if samples_have.all() or not (found := list(_labels_given_away(manifest, leads, samples_have))):
        return None
    label, (others, cases) = max(found, key=lambda pair: np.ptp(pair[1][:, 1] / pair[1].sum(1)))
    return (
        f"{cases[1]:,} of {cases.sum():,} cases of {label!r} have one, and {others[1]:,} of the {others.sum():,} others"
    )


def _require_fair_sequences(manifest: Manifest) -> None:
    of_rows = np.array(list(map(manifest.sequence_name, range(len(manifest)))))
    spreads = {name: _given_away(manifest, of_rows == name) for name in manifest.sequences}
    fair = [name for name, spread in spreads.items() if not spread]
    cure = f"Leave it out with {sequences_override(fair)}, or add" if fair else "Add"
    for name in (name for name in spreads if name not in fair):
        raise ValueError(f"Having the sequence {name} gives the label away: {spreads[name]}. {cure} the missing scans.")


def require_no_telling_absence(manifest: Manifest) -> None:
    if len(manifest.sequences) > 1 and len(manifest.leads) < len(manifest):
        _require_fair_sequences(manifest)
    if manifest.options.predicts_with_masks:
        has_mask = np.array([bool(found and found[1]) for found in manifest.pictures.sizes])
        if spread := _given_away(manifest, has_mask):
            raise ValueError(
                f"Having a mask that is not empty gives the label away: {spread}. The model would learn that from "
                f"data.masks={manifest.options.masks}. Pass data.masks=guide, or use data.exclude_classes."
            )
