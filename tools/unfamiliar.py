"""`python -m tools.unfamiliar CKPT... [--against FOLDER]`: ways to refer a disease that the models never saw.

With no folder, each model is tried on the class that its training left out, against its calibration images.
Models of the same classes also make an ensemble.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

import capsnets
from capsnets.uncertainty.density import embed, encode_with_statistics, fit_gaussian, log_distance
from datamodules.unfamiliar import load_unfamiliar
from experiments.config.tree import defaults, to_config
from experiments.runs.trained import TrainedModel, load_trained

_TRAINING_IMAGES = 2000
_STRANGE_IMAGES = 400
_NEIGHBOUR = 5
_KNOWN_REFERRED = 0.15

Features = dict[str, Tensor]  # `labels`, `logits`, and the `last` or `all` layers
Scores = dict[str, dict[str, np.ndarray]]  # by method, then for `val`, `known` and `strange` images


def trained_model(checkpoint: str) -> TrainedModel:
    return load_trained(to_config(defaults() | {"ckpt": checkpoint}))


@torch.no_grad()
def _extract(model: capsnets.models.Classifier, batches: Iterable[tuple[Tensor, Tensor]]) -> Features:
    parts = []
    for images, labels in batches:
        stem, statistics = encode_with_statistics(model, images, "all")
        output = model.classify(stem)
        last = embed(output)
        parts.append(
            {"labels": labels, "logits": output.logits, "last": last, "all": torch.cat([*statistics, last], 1)}
        )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def features_of(trained: TrainedModel, against: str) -> dict[str, Features]:
    splits = trained.data.splits
    (strange,) = load_unfamiliar([against], trained.data, _STRANGE_IMAGES, trained.config.eval.ood_images).values()
    images = {"train": splits["train"].sample(_TRAINING_IMAGES), "val": splits["val"]}
    images["known"] = splits["calibration" if against == "excluded" else "test"]
    images["strange"] = strange.sample(_STRANGE_IMAGES)
    return {name: _extract(trained.predictor.models[0], split) for name, split in images.items()}


def _to_neighbours(train: Tensor, features: Tensor) -> Tensor:
    scale = train.std(0) + 1e-3 * train.std(0).mean()
    new, known = (torch.nn.functional.normalize((own - train.mean(0)) / scale) for own in (features, train))
    return torch.cdist(new, known).kthvalue(_NEIGHBOUR).values.log()


def scores_of(features: dict[str, Features]) -> Scores:
    train = features["train"]
    parts = {name: own for name, own in features.items() if name != "train"}
    scores = {"confidence": {name: 1 - own["logits"].double().softmax(1).amax(1) for name, own in parts.items()}}
    for layers in "last", "all":
        gaussian = fit_gaussian(train[layers], train["labels"])
        scores[f"density, {layers}"] = {name: log_distance(gaussian, own[layers]) for name, own in parts.items()}
        scores[f"neighbours, {layers}"] = {
            name: _to_neighbours(train[layers], own[layers]) for name, own in parts.items()
        }
    return {method: {name: values.numpy() for name, values in own.items()} for method, own in scores.items()}


def _tails(scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Minus the log of the share of validation images that score as high, which makes scores comparable."""
    val = np.sort(scores["val"])
    return {name: -np.log(1 - np.searchsorted(val, own) / (len(val) + 1)) for name, own in scores.items()}


def with_confidence(scores: Scores) -> Scores:
    doubt = _tails(scores["confidence"])
    distance = _tails(scores["density, all"])
    either = {name: np.maximum(doubt[name], distance[name]) for name in doubt}
    return scores | {"density, all, or confidence": either}


def ensemble_scores(members: list[dict[str, Features]], scores: list[Scores]) -> Scores:
    joined: Scores = defaultdict(dict)
    for name in "val", "known", "strange":
        samples = torch.stack([own[name]["logits"].double().softmax(1) for own in members])
        uncertainty = capsnets.uncertainty.measure_uncertainty(samples)
        joined["confidence"][name] = 1 - uncertainty.probabilities.amax(1).numpy()
        joined["disagreement"][name] = uncertainty.epistemic.numpy()
        for method in scores[0].keys() - {"confidence"}:
            joined[method][name] = np.mean([own[method][name] for own in scores], axis=0)
    return joined


def _measures(scores: dict[str, np.ndarray]) -> dict[str, float]:
    known, strange = scores["known"], scores["strange"]
    truth = np.repeat([0, 1], [len(known), len(strange)])
    return {
        "AUROC": roc_auc_score(truth, np.concatenate([known, strange])),
        "referred": (strange > np.quantile(known, 1 - _KNOWN_REFERRED)).mean(),
    }


def compare(models: dict[tuple[str, ...], dict[str, dict[str, Features]]]) -> pd.DataFrame:
    """From the features of each model, by its classes and its name. Means over the sets of classes."""
    rows = []
    for members in models.values():
        scores = {name: scores_of(features) for name, features in members.items()}
        if len(members) > 1:
            scores["ensemble"] = ensemble_scores(list(members.values()), list(scores.values()))
        for name, own in scores.items():
            rows += [{"model": name, "method": key} | _measures(part) for key, part in with_confidence(own).items()]
    return pd.DataFrame(rows).pivot_table(index="method", columns="model").round(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--against", default="excluded")
    arguments = parser.parse_args()
    models: dict[tuple[str, ...], dict[str, dict[str, Features]]] = defaultdict(dict)
    for trained in map(trained_model, arguments.checkpoints):
        models[tuple(trained.predictor.classes)][trained.predictor.name] = features_of(trained, arguments.against)
    print(f"Referred: the share of strange images above a threshold that refers {_KNOWN_REFERRED:.0%} of known ones.")
    print(compare(models).to_string())


if __name__ == "__main__":
    main()
