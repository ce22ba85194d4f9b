"""`python -m benchmarks.logistic FOLDER OVERRIDE...`: a tuned linear model on the splits of that finished command.

It reads the mean cell of each depth of DINOv2. These come from the run's feature cache, so nothing is encoded again.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.peer import fits_of, names_of, write_predictions
from benchmarks.settings import config_of
from capsnets.targets import Findings, Number, target_for
from capsnets.training.features import FeatureCache, frozen_backbone
from capsnets.training.spec import FitSpec
from datamodules.load.subset import Subset
from experiments.runs.trained import load_trained
from experiments.runs.training import choices_of

SETTINGS: dict[str, Any] = {"penalties": [10 ** (power / 2) for power in range(8, -1, -1)], "folds": 3}


class Features:
    """Each sample's are computed once, since the folds of a study share them."""

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache
        self._known: dict[str, np.ndarray] = {}

    def _of_sample(self, samples: Subset, place: int) -> np.ndarray:
        """Sequences stand side by side, and the frames of each are averaged."""
        batch = samples.take(slice(place, place + 1))
        frames = torch.cat([self._cache(pixels).mean((2, 3)) for pixels in batch.pixels.split(16)]).numpy()
        if batch.sequences is None:
            return np.asarray(frames.mean(0))
        return np.concatenate(
            [frames[batch.sequences == one].mean(0) for one in range(len(samples.manifest.sequences))]
        )

    @torch.no_grad()
    def __call__(self, samples: Subset) -> np.ndarray:
        """The logarithms of the covariates come last, since all of those here are sizes."""
        for place, name in enumerate(names := names_of(samples)):
            if name not in self._known:
                self._known[name] = self._of_sample(samples, place)
        sizes = [np.log(np.array(cells, np.float32)) for cells in samples.manifest.covariates(samples.leads).values()]
        return np.column_stack([np.stack([self._known[name] for name in names]), *sizes])


def classify(x: np.ndarray, labels: np.ndarray, patients: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The penalty is chosen by cross-validating the training patients."""
    folds = list(StratifiedGroupKFold(SETTINGS["folds"], shuffle=True, random_state=0).split(x, labels, patients))
    strengths = [1 / penalty for penalty in SETTINGS["penalties"]]
    model = LogisticRegressionCV(
        Cs=strengths, l1_ratios=[0], cv=folds, scoring="neg_log_loss", max_iter=300, use_legacy_attributes=False
    )
    return np.asarray(model.fit(x, labels).predict_proba(new))


def regress(x: np.ndarray, values: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Ridge regression of the logarithm, in which a pixel size is a term. Leaving one out chooses the penalty."""
    return np.asarray(np.exp(RidgeCV(SETTINGS["penalties"]).fit(x, np.log(values)).predict(new))[:, None])


def _answers(features: Features, train: Subset, test: Subset) -> pd.DataFrame:
    scaler = StandardScaler().fit(x := features(train))
    weights = np.ones(x.shape[1], np.float32)
    if covariates := len(train.manifest.covariate_titles):  # Together they weigh as much as the image's features.
        weights[-covariates:] = np.sqrt(x.shape[1] / covariates)
    x, new = scaler.transform(x) * weights, scaler.transform(features(test)) * weights
    target, labels = target_for(train.manifest), train.labels.numpy()
    if isinstance(target, Number):
        answers = regress(x, labels.ravel(), new)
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
    backbone = frozen_backbone(FitSpec.resolve(choices_of(config), manifest).create_model().eval())
    assert backbone is not None
    features = Features(FeatureCache(backbone, config.data))
    answers = [_answers(features, Subset.of(split, "train"), external or Subset.of(split, "test")) for _, split in fits]
    # At another hospital the folds are an ensemble, as ours are.
    write_predictions(Path(folder), Path(asked.out), pd.concat(answers).groupby(level=0).mean())


if __name__ == "__main__":
    main()
