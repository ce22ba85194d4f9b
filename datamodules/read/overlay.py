"""From frames back to a NIfTI image on their scan's own grid, which a viewer lays over the scan."""

from typing import Any

import numpy as np
from PIL import Image

from datamodules.read.frames import Upright, Volume, slices_across
from datamodules.read.scan import Scan
from datamodules.read.squares import content_box


def _upright(scan: Scan) -> Upright | None:
    source = scan.frames[0].source if scan.frames else None
    return source.upright if source and not source.upright.volume.is_clip else None


def _image(values: np.ndarray, volume: Volume) -> Any:
    """Only the geometry is taken from the scan's header, whose other fields may name the patient."""
    import nibabel

    image = nibabel.Nifti1Image(values, volume.world)
    if volume.header is None:
        image.set_qform(volume.world, "scanner")
        image.set_sform(volume.world, "scanner")
        image.header.set_xyzt_units("mm")
        return image
    header = image.header
    for name in "qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "xyzt_units":
        header[name] = volume.header[name]
    for name in "qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z":
        header[name] = volume.header[name]
    header["pixdim"][:4] = volume.header["pixdim"][:4]
    return nibabel.Nifti1Image(values, header.get_best_affine(), header)


def heat_volume(scan: Scan, heatmaps: np.ndarray, resize: str = "pad") -> Any:
    """Returns float32 heat on a volume's grid, or None for a picture or a clip.

    A frame's heat goes to every slice that it shows. Where several frames show a voxel, as three planes do, it gets
    their mean. What no frame shows gets zero.

    Args:
        scan: As the model's reader gives it.
        heatmaps: [frames, side, side], over the whole square that the model takes, at any resolution.
        resize: How the frames were made square.
    """
    if (upright := _upright(scan)) is None:
        return None
    if len(heatmaps) != len(scan.frames):
        raise ValueError(f"The scan has {len(scan.frames):,} frames, and there are {len(heatmaps):,} heat maps.")
    heat, counts = (np.zeros(upright.volume.voxels.shape, kind, order="F") for kind in (np.float32, np.uint8))
    for frame, heatmap in zip(scan.frames, np.asarray(heatmaps, np.float32), strict=True):
        source = frame.source
        assert source, "Every frame of a volume has one."
        side = 8 * max(frame.size)  # The margin may end within a cell of a coarse map.
        rows, columns = content_box(*frame.size, side, resize)
        box = np.multiply([columns.start, rows.start, columns.stop, rows.stop], heatmap.shape[::-1] * 2) / side
        window = Image.fromarray(heatmap).resize(frame.pixels.shape[1::-1], Image.Resampling.BILINEAR, tuple(box))
        top, left = source.rows.start, source.columns.start
        for total, addend in (heat, np.asarray(window)), (counts, np.ones(frame.pixels.shape[:2], np.uint8)):
            slab = slices_across(upright.as_upright(total)[source.region], source.axis)[source.slices]
            part = slab[:, max(0, top) : source.rows.stop, max(0, left) : source.columns.stop]
            part += addend[max(0, -top) :, max(0, -left) :][: part.shape[1], : part.shape[2]]
    heat /= np.maximum(counts, 1, out=counts)
    return _image(heat, upright.volume)


def grey_volume(scan: Scan) -> Any:
    """Returns the greys of all of a volume's slices as uint8, or None for a picture or a clip."""
    upright = _upright(scan)
    return upright and _image(upright.as_stored(upright.colours[0]()), upright.volume)


def mask_volume(scan: Scan) -> Any:
    """Returns the labels of a volume that was read with its mask, or None."""
    upright = _upright(scan)
    return None if upright is None or scan.labels is None else _image(scan.labels, upright.volume)
