"""`python -m tools.filters SPLIT CKPT...`: accuracy on a run's images, enlarged to 299 pixels and reduced again."""

import argparse

import numpy as np
import pandas as pd
from PIL import Image

import capsnets
from capsnets.training_data import stored_options
from datamodules import ImageDataModule

_ORIGINAL_SIDE = 299  # of the published X-rays
_LANCZOS = Image.Resampling.LANCZOS
_BILINEAR = Image.Resampling.BILINEAR
_FILTERS = {  # up, and down
    "Lanczos": (_LANCZOS, _LANCZOS),
    "bilinear down": (_LANCZOS, _BILINEAR),
    "bilinear both ways": (_BILINEAR, _BILINEAR),
}


def _resampled(planes: np.ndarray, up: Image.Resampling, down: Image.Resampling) -> np.ndarray:
    large = (Image.fromarray(plane).resize((_ORIGINAL_SIDE, _ORIGINAL_SIDE), up) for plane in planes)
    return np.stack([np.asarray(picture.resize((planes.shape[2], planes.shape[1]), down)) for picture in large])


def accuracies(checkpoint: str, split: str) -> dict[str, float]:
    predictor = capsnets.Predictor.load(checkpoint)
    part = ImageDataModule(stored_options(predictor, {})).subset(split)
    stored_images = np.asarray(part.manifest.pictures.images[part.leads])
    versions = {
        name: np.stack([_resampled(image, *pair) for image in stored_images]) for name, pair in _FILTERS.items()
    }
    scores = {}
    for name, images in ({"as stored": stored_images} | versions).items():
        scores[name] = capsnets.evaluate(predictor, (images, part.labels.numpy())).metrics["test/accuracy"]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=["val", "calibration", "test"])
    parser.add_argument("checkpoints", nargs="+")
    arguments = parser.parse_args()
    table = 100 * pd.DataFrame([accuracies(checkpoint, arguments.split) for checkpoint in arguments.checkpoints])
    print(pd.concat([table, table.agg(["mean", "std"])]).round(2).to_string())


if __name__ == "__main__":
    main()
