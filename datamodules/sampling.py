"""How a model's training files became samples. Its checkpoint stores this, so that new files are joined alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from datamodules.channels import channel_names
from datamodules.earlier.samples import found_volumes
from datamodules.manifest import Manifest
from datamodules.options import BY_SERIES, CROP, MEASURE, NO_COLUMN, DataOptions
from datamodules.remarks import some
from datamodules.sequence_names import usual_name


def sampling_of(manifest: Manifest) -> dict[str, Any]:
    """Returns the options that repeat what was decided for this set."""
    stacked, paths = manifest.row_positions is not None, manifest.paths if manifest.sequences else None
    return {
        "sequences": list(manifest.sequences),
        "channel_names": channel_names(paths[0], manifest.options.channel_names) if paths else [],
        "masks": manifest.options.masks,
        "stacked": stacked,
        "longest_stack": int(np.bincount(manifest.lead_of_row).max()) if stacked else None,
    }


def _need_of_masks(masks: str | None) -> str | None:
    return masks if masks in (CROP, MEASURE) else None


def sampling_as_stored(stored: Mapping[str, Any], given: DataOptions, takes_frames: bool) -> dict[str, Any]:
    """Returns the options for a trained model's input. `stored` are those of its checkpoint."""
    sequences, masks = list(stored.get("sequences", ())), _need_of_masks(stored.get("masks"))
    if given.sequences and {*map(usual_name, given.sequences)} != {*sequences} != {*given.sequences}:
        raise ValueError(f"This model keeps its sequences ({some(sequences) or 'none'}). Leave data.sequences out.")
    if given.masks and _need_of_masks(given.masks) != masks:
        raise ValueError(
            f"This model was trained with data.masks={stored.get('masks') or 'none'}. Leave data.masks out."
        )
    # A model of volumes takes a DICOM series as one, whatever it was trained on.
    sample = stored.get("sample")
    if sample == NO_COLUMN or (sample is None and not found_volumes(stored)):
        sample = BY_SERIES
    if given.sample is not None or not takes_frames:
        sample = NO_COLUMN if given.sample is None else given.sample
    return {
        "sample": sample,
        "sequences": sequences,
        "channel_names": list(stored.get("channel_names", ())),
        "masks": masks or given.masks,
        "stacked": stored.get("stacked", False),
        "longest_stack": stored.get("longest_stack"),
    }


def require_sampled_as(stored: Mapping[str, Any], manifest: Manifest) -> None:
    """Checks a manifest that was made without the model's options."""
    sequences, masks = list(stored.get("sequences", ())), _need_of_masks(stored.get("masks"))
    if (sequences and sequences != list(manifest.sequences)) or masks != _need_of_masks(manifest.options.masks):
        raise ValueError(
            f"The model was trained with sequences={sequences} and masks={masks!r}, and this datamodule has others. "
            "Give it those options, or pass its folder."
        )
