"""The heat maps of a sample's slices, as NIfTI images on its scans' own grids."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.explain.outlines import with_masks
from datamodules.load.stream import ReadSample
from datamodules.manifest import Manifest
from datamodules.read.frames import PLANES, Upright, Volume

_MOST_BYTES = 100  # of each part of a file's name
_SUFFIX = re.compile(r"\.(nii(\.gz)?|nrrd|mh[ad]|dcm|tiff?|npy|img|hdr|mg[hz])$", re.IGNORECASE)
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # Windows keeps these names.


def has_volume(sample: ReadSample) -> bool:
    return any(place["plane"] for place in sample.places)


def _safe(name: str) -> str:
    text = re.sub(r"[^\w.-]+", "_", name).encode()[-_MOST_BYTES:].decode(errors="ignore").strip("._-") or "scan"
    return f"_{text}" if _DEVICES.match(text) else text


def _short_names(names: list[str]) -> list[str]:
    """Of paths, as many of the last parts as tell them apart."""
    parts = [PurePath(_SUFFIX.sub("", name)).parts if os.path.isabs(name) else (name,) for name in names]
    for depth in range(1, max(map(len, parts))):
        if len({part[-depth:] for part in parts}) == len(set(parts)):
            return ["/".join(part[-depth:]) for part in parts]
    return [_SUFFIX.sub("", "/".join(part)) for part in parts]


def file_names(manifest: Manifest) -> dict[int, str]:
    """Each row gets its sample's name, and its sequence's where the sample has several scans. No two are alike."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    leads = manifest.leads.tolist()
    for lead, sample in zip(leads, _short_names([manifest.sample_name(lead) for lead in leads]), strict=True):
        rows = sorted(manifest.members[lead].tolist())
        for row, file in zip(rows, _short_names([manifest.name_of(row) for row in rows]), strict=True):
            is_alone = len(rows) == 1 and len(manifest.sequences) < 2
            name = stem = _safe(sample) if is_alone else f"{_safe(sample)}_{_safe(manifest.sequence_name(row) or file)}"
            number = 1
            while name.casefold() in taken:
                name = f"{stem}-{(number := number + 1)}"
            taken.add(name.casefold())
            names[row] = f"{name}.nii.gz"
    return names


class Plane(NamedTuple):
    """A slice as a radiologist sees it. Each tensor is [height, width]."""

    name: str
    picture: Tensor
    heatmap: Tensor
    mask: Tensor | None
    aspect: float  # a pixel's height over its width


def _upright(image: Any) -> Upright:
    return Upright.of(Volume(np.asarray(image.dataobj), image.affine))


def _peak_of(heat: np.ndarray) -> np.ndarray:
    """A slab gives its slices one map, so the middle one of equal peaks is taken."""
    peaks = np.argwhere((strength := np.abs(heat)) == strength.max())
    return peaks[len(peaks) // 2]


class SliceMaps(NamedTuple):
    """The maps of all frames of one sample. Images on the full grids are large, and are made only when asked for."""

    manifest: Manifest
    by_row: Mapping[int, np.ndarray]  # [frames, size, size], for each of the sample's volumes

    @classmethod
    def of(cls, sample: ReadSample, maps: Tensor) -> "SliceMaps":
        frames = defaultdict(list)
        for frame, ((row, _), place) in enumerate(zip(sample.origins, sample.places, strict=True)):
            if place["plane"]:
                frames[row].append(frame)
        return cls(sample.manifest, {row: maps[of_row].numpy() for row, of_row in frames.items()})

    def images(self) -> Iterator[tuple[int, Any]]:
        """Yields each volume's row and its NIfTI image."""
        from datamodules.read.overlay import heat_volume

        reader = self.manifest.reader
        for row, maps in self.by_row.items():
            if (image := heat_volume(self.manifest.scan_at(row).read(reader), maps, reader.resize)) is not None:
                yield row, image

    def save(self, folder: Path, names: Mapping[int, str]) -> dict[int, Path]:
        """Returns each row's file."""
        files = {}
        for row, image in self.images():
            folder.mkdir(parents=True, exist_ok=True)
            files[row] = folder / names[row]
            image.to_filename(files[row])
        return files

    def planes(self, row: int, has_mask: bool) -> list[Plane]:
        """Returns the axial, coronal and sagittal slice through the peak of one volume."""
        from datamodules.read.overlay import grey_volume, heat_volume, mask_volume

        reader = self.manifest.reader
        scan = with_masks(self.manifest, row).read(reader) if has_mask else self.manifest.scan_at(row).read(reader)
        if row not in self.by_row or (heat := heat_volume(scan, self.by_row[row], reader.resize)) is None:
            return []
        greys, heats = _upright(grey_volume(scan)), _upright(heat)
        labels = _upright(mask_volume(scan)) if has_mask else None
        peak = _peak_of(heats.voxels)

        def cut(upright: Upright, axis: int) -> Tensor:
            return torch.from_numpy(upright.voxels.take(peak[axis], axis).T.astype(np.float32))

        planes = []
        for axis in 2, 1, 0:
            number = np.arange(heats.voxels.shape[axis])[:: heats.direction[axis]][peak[axis]]
            width, height = np.delete(heats.spacing, axis)
            name = f"{PLANES[axis + 1].capitalize()} slice {number}"
            mask = cut(labels, axis) > 0 if labels else None
            planes.append(Plane(name, cut(greys, axis) / 255, cut(heats, axis), mask, float(height / width)))
        return planes
