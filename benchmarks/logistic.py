"""`python -m benchmarks.logistic FOLDER OVERRIDE...`: a tuned linear model on the splits of that finished command.

It reads the mean cell of each depth of DINOv2, of the images and of their views. These come from the feature cache.
"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.peer import fits_of, names_of, write_predictions
from benchmarks.settings import config_of
from capsnets.models import Classifier
from capsnets.targets import Findings, Number, target_for
from capsnets.training.features import FeatureCache, frozen_backbone
from capsnets.training.spec import FitSpec
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset
from experiments.runs.trained import load_trained
from experiments.runs.training import choices_of

SETTINGS: dict[str, Any] = {"penalties": [10 ** (power / 2) for power in range(8, -1, -1)], "folds": 3, "views": "auto"}
Folds = list[tuple[np.ndarray, np.ndarray]]


class Features:
    """Each sample's are computed once, since the folds of a study share them."""

    def __init__(self, model: Classifier, cache: FeatureCache) -> None:
        self._model, self._cache = model, cache
        self._known: dict[tuple[str, int], np.ndarray] = {}

    def _of_sample(self, batch: Batch, view: int, sequences: int) -> np.ndarray:
        """Sequences stand side by side, and the frames of each are averaged."""
        cells = self._cache.of_filled(self._model, batch, np.full(len(batch.ids), view))
        frames = cells.mean((2, 3), dtype=torch.float32).numpy()
        if batch.sequences is None:
            return np.asarray(frames.mean(0))
        return np.concatenate([frames[batch.sequences == one].mean(0) for one in range(sequences)])

    def __call__(self, samples: Subset, views: int = 0) -> np.ndarray:
        """Returns [1 + views, samples, features]. The covariates come last, as logarithms, since all here are sizes."""
        names, manifest = names_of(samples), samples.manifest
        if new := [place for place, name in enumerate(names) if (name, views) not in self._known]:
            self._cache.fill(self._model, samples.select(np.array(new)), views)
        for place, view in product(new, range(1 + views)):
            batch = samples.take(slice(place, place + 1))
            self._known[names[place], view] = self._of_sample(batch, view, len(manifest.sequences))
        sizes = [np.log(np.array(cells, np.float32)) for cells in manifest.covariates(samples.leads).values()]
        return np.stack(
            [np.column_stack([[self._known[name, view] for name in names], *sizes]) for view in range(1 + views)]
        )


def _with_and_without_views(
    x: np.ndarray, y: np.ndarray, folds: Folds
) -> Iterator[tuple[np.ndarray, np.ndarray, Folds]]:
    """A view trains only with its sample, and is never scored."""
    for count in sorted({1, len(x)}):
        starts = len(y) * np.arange(count)[:, None]
        yield np.concatenate(x[:count]), np.tile(y, count), [((starts + train).ravel(), held) for train, held in folds]


@threadpool_limits.wrap(1)  # NumPy's and SciPy's threads get in each other's way, which takes many times as long.
def classify(x: np.ndarray, labels: np.ndarray, patients: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Cross-validating the training patients chooses the penalty, and whether the views are used."""
    folds = list(StratifiedGroupKFold(SETTINGS["folds"], shuffle=True, random_state=0).split(x[0], labels, patients))
    strengths = [1 / penalty for penalty in SETTINGS["penalties"]]
    models = (
        LogisticRegressionCV(
            Cs=strengths, l1_ratios=[0], cv=cv, scoring="neg_log_loss", max_iter=300, use_legacy_attributes=False
        ).fit(rows, y)
        for rows, y, cv in _with_and_without_views(x, labels, folds)
    )
    return np.asarray(max(models, key=lambda model: model.scores_.mean(0).max()).predict_proba(new))


def regress(x: np.ndarray, values: np.ndarray, patients: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Ridge regression of the logarithm, in which a pixel size is a term. It is tuned as `classify` is."""
    folds = list(GroupKFold(SETTINGS["folds"], shuffle=True, random_state=0).split(x[0], values, patients))
    models = (
        RidgeCV(SETTINGS["penalties"], cv=cv).fit(rows, y)
        for rows, y, cv in _with_and_without_views(x, np.log(values), folds)
    )
    return np.asarray(np.exp(max(models, key=lambda model: model.best_score_).predict(new))[:, None])


def _answers(features: Features, train: Subset, test: Subset, views: int) -> pd.DataFrame:
    x, (new,) = features(train, views), features(test)
    scaler, weights = StandardScaler().fit(x[0]), np.ones(new.shape[1], np.float32)
    if covariates := len(train.manifest.covariate_titles):  # Together they weigh as much as the image's features.
        weights[-covariates:] = np.sqrt(len(weights) / covariates)
    x, new = np.stack([scaler.transform(view) for view in x]) * weights, scaler.transform(new) * weights
    target, labels = target_for(train.manifest), train.labels.numpy()
    if isinstance(target, Number):
        answers = regress(x, labels.ravel(), train.units, new)
    elif isinstance(target, Findings):
        answers = np.column_stack([classify(x, marks, train.units, new)[:, 1] for marks in labels.T])
    else:
        answers = classify(x, labels, train.units, new)
    return pd.DataFrame(answers, names_of(test))


def main() -> None:
    folder, *arguments = sys.argv[1:]
    asked = config_of(arguments)
    external = load_trained(asked).open_external().images if asked.ckpt else None
    fits = list(fits_of(Path(asked.ckpt[0]).parents[1] if asked.ckpt else Path(asked.out), asked))
    config, manifest = fits[0]
    spec = FitSpec.resolve(choices_of(config), manifest)
    backbone = frozen_backbone(model := spec.create_model().eval())
    assert backbone is not None
    features = Features(model, FeatureCache(backbone, config.data))
    views = spec.recipe.views_for(Subset.of(manifest, "train"))
    answers = [
        _answers(features, Subset.of(split, "train"), external or Subset.of(split, "test"), views) for _, split in fits
    ]
    # At another hospital the folds are an ensemble, as ours are.
    write_predictions(Path(folder), Path(asked.out), pd.concat(answers).groupby(level=0).mean())


if __name__ == "__main__":
    main()
