"""Telling segmentation masks from the scans that they lie beside."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datamodules.discover.words import words_of
from datamodules.read.image import ImageReader, UnreadableImage

_SURE = "mask|masks|segmentation|superpixels"
_LIKELY = "seg|segm|gt|label|labels|annotation|anno|roi|lesion|truth|groundtruth|segmentations|annotations"
_AFTER = re.compile(rf"(?P<image>.+?)[ _.-]+(?P<word>{_SURE}|{_LIKELY})([ _.-]*\d+)?")
_BEFORE = re.compile(rf"(?P<word>{_SURE}|{_LIKELY})[ _.-]+(?P<image>.+)")
_FOLDER_WORDS = {*_SURE.split("|"), *_LIKELY.split("|")} - {"lesion", "label"}
_LOOKED_AT = 5


def _stem(path: Path) -> str:
    return path.name.casefold().removesuffix(".gz").rpartition(".")[0]


def _is_flat(path: Path) -> bool:
    """Whether a few shades cover nearly all of it, even after JPEG."""
    try:
        counts = np.sort(ImageReader().scan(path).picture.convert("L").histogram())
    except UnreadableImage:
        return False
    return counts[-8:].sum() >= 0.85 * counts.sum()


def _look_like_masks(paths: Sequence[Path]) -> bool:
    return all(map(_is_flat, paths[:: len(paths) // _LOOKED_AT + 1]))


def find_masks(root: Path, images: Sequence[Path]) -> set[Path]:
    """By name. Where a class could be so named too, as `no_mask` is, the pictures must also look the part."""
    in_folder: dict[Path, list[Path]] = defaultdict(list)
    for image in images:
        in_folder[image.parent].append(image)
    stems = Counter(map(_stem, images))
    with_scans = {
        above.parent for folder in in_folder for above in (folder, *folder.parents) if above.name.casefold() == "images"
    }
    masks: set[Path] = set()
    for folder, paths in in_folder.items():
        below_root = [folder, *folder.parents][: len(folder.parts) - len(root.parts)]
        if any(above.name.casefold() == "masks" and above.parent in with_scans for above in below_root):
            masks.update(paths)
            continue
        own = set(map(_stem, paths))
        named: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            match = _AFTER.fullmatch(_stem(path)) or _BEFORE.fullmatch(_stem(path))
            if match and match["image"] in own and match["word"] in _SURE.split("|"):
                masks.add(path)
            elif match and (match["image"] in stems or match["word"] in _SURE.split("|")):
                named[match["word"]].append(path)
        if any(_FOLDER_WORDS.intersection(words_of(above.name)) for above in below_root):
            has_namesakes = 2 * sum(stems[stem] > 1 for stem in own) > len(own)
            if has_namesakes or any(above.name.casefold() == "masks" for above in below_root):
                named["folder"] = paths
        masks.update(path for group in named.values() if _look_like_masks(group) for path in group)
    return masks if len(masks) < len(images) else set()  # someone may classify the masks themselves
