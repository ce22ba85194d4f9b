"""Measures the search for near copies: `python -m benchmarks.near_copies leaks|export|ties|time FOLDER_OF_SCANS`."""

import argparse
import io
import resource
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from datamodules import DataOptions
from datamodules.labels import Labels
from datamodules.manifest import Manifest
from datamodules.read.files import find_images
from datamodules.read.image import decode
from datamodules.read.pictures import Pictures
from datamodules.read.signatures import SIDE, thumbnail
from datamodules.split.copies import find_copies
from datamodules.split.parts import divide, shuffled

_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS


def altered(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Rescaled by 0.75 to 1.5, brightened by up to 20% either way, and saved as a JPEG of quality 60 to 95."""
    factor = rng.uniform(0.75, 1.5)
    picture = picture.resize((round(factor * picture.width), round(factor * picture.height)), rng.choice(_FILTERS))
    picture = ImageEnhance.Brightness(picture).enhance(rng.uniform(0.8, 1.2))
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=int(rng.integers(60, 96)))
    return Image.open(stream)


def augmented(picture: Image.Image, rng: np.random.Generator, degrees: float = 15, crop: float = 0.15) -> Image.Image:
    """Turned, cropped on each side, put in any of its eight mirrored and right-angled positions, and then altered."""
    fill = str(rng.choice(["black", "grey", "white"]))
    picture = picture.rotate(rng.uniform(-degrees, degrees), Image.Resampling.BICUBIC, fillcolor=fill)
    left, top, right, bottom = rng.uniform(0, crop, 4) * np.tile(picture.size, 2)
    picture = picture.crop((left, top, picture.width - right, picture.height - bottom))
    position = int(rng.integers(8))
    return altered(picture.transpose(Image.Transpose(position)) if position < 7 else picture, rng)


def _manifest(pictures: Iterable[Image.Image]) -> Manifest:
    thumbnails = np.fromiter(map(thumbnail, pictures), (np.uint8, (SIDE, SIDE)))
    digests = np.random.default_rng(0).permutation(len(thumbnails)).astype(np.uint64)
    return Manifest(
        options=DataOptions(),
        pictures=Pictures(thumbnails[:, None], digests, thumbnails),
        labels=Labels.blank(len(digests)),
    )


def _pairs(*keys: np.ndarray) -> int:
    sizes = np.unique(keys, axis=1, return_counts=True)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def report(manifest: Manifest, originals: np.ndarray) -> None:
    """`originals` numbers the picture that each image was made from."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    families = find_copies(manifest, near=True)
    seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{len(families):,} images: {seconds:.1f} s of CPU time, and {memory / 1024:.0f} MB more at the peak.")
    joined = np.bincount(np.unique([families, originals], axis=1)[0])
    print(f"{(joined > 1).sum():,} families join {joined[joined > 1].sum():,} originals; the largest, {joined.max()}.")
    if not _pairs(originals):
        return
    print(f"{_pairs(originals, families) / _pairs(originals):.1%} of the pairs of siblings are tied.")
    for name, units in ("Without the search", manifest.pictures.digests), ("With it", families):
        digests = manifest.pictures.digests
        splits = (divide(manifest.strata, units, shuffled(digests, seed), [0.2, 0.15], seed) for seed in range(5))
        leaks = [np.isin(originals[parts == 1], originals[parts == 0]).mean() for parts in splits]
        print(f"{name}, {np.mean(leaks):.1%} of test images have a sibling in training, over five splits.")


def _patchwork(pictures: list[Image.Image], rng: np.random.Generator) -> Image.Image:
    """A new picture, as like the scans as they are like each other: a patchwork of sixteen of them."""
    side = 64
    distances = np.square(np.mgrid[:side, :side] - rng.uniform(0, side, (16, 2, 1, 1))).sum(1)
    weights = np.exp((distances.min(0) - distances) / 50)
    parts = [np.asarray(pictures[index]) for index in rng.integers(len(pictures), size=16)]
    return Image.fromarray(np.average(parts, 0, weights).round().astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "measure",
        choices=["leaks", "export", "ties", "time"],
        help="on augmented scans; on a Roboflow export; on the scans as they are; or on augmented patchworks of them",
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", type=int, choices=[0, 1], help="use every second original, from this one")
    parser.add_argument("--count", type=int, help="the most originals to use, or how many to make for time")
    parser.add_argument("--copies", type=int, default=2, help="augmented images of each original")
    parser.add_argument("--degrees", type=float, default=15, help="the largest turn")
    parser.add_argument("--crop", type=float, default=0.15, help="the largest share cut from each side")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    scans = np.array(sorted(path for path in find_images(arguments.folder) if "_mask" not in path.name))
    originals = np.arange(len(scans))
    if arguments.measure == "export":
        originals = np.unique([path.name.partition(".rf.")[0] for path in scans], return_inverse=True)[1]
    chosen = np.unique(originals)[slice(None) if arguments.half is None else slice(arguments.half, None, 2)]
    kept = np.isin(originals, rng.permutation(chosen)[: arguments.count])
    pictures: Iterable[Image.Image] = map(decode, scans[kept])
    originals = originals[kept]
    if arguments.measure in ("export", "ties"):
        return report(_manifest(pictures), originals)
    if arguments.measure == "time":
        parts = [picture.convert("L").resize((64, 64)) for picture in pictures]
        originals = np.arange(arguments.count or len(parts))
        pictures = (_patchwork(parts, rng) for _ in originals)
    copies = range(arguments.copies)
    versions = (augmented(picture, rng, arguments.degrees, arguments.crop) for picture in pictures for _ in copies)
    return report(_manifest(versions), originals.repeat(arguments.copies))


if __name__ == "__main__":
    main()
