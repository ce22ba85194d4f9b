"""A finished run's scores, and the paired differences between models."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.evaluation import compare_models, score
from capsnets.predictions import Predictions
from experiments.runs.records import read_metrics

_KEPT = "images", "accuracy", "macro_auroc", "auroc/malignant", "quadratic_kappa", "referred", "mae", "coverage"
_PAIRED = "accuracy", "macro_auroc", "auroc/malignant", "quadratic_kappa", "mae"
_KNOWN_REFERRED = 0.12


def read(run: Path) -> Predictions:
    """A study with covariates adds a model of them alone, after the one that was asked for."""
    found = Predictions.read(run / "predictions.csv")
    table = found.table
    return found.with_table(table[table["model"] == table["model"].iloc[0]]) if "model" in table else found


def scores_of(predictions: Predictions) -> dict[str, float]:
    metrics = {key.partition("/")[2]: value for key, value in score(predictions, with_intervals=False).items()}
    return {name: metrics[name] for name in _KEPT if name in metrics}


def of_predictions(run: Path, trained: Path | None) -> dict[str, float]:
    metrics = read_metrics(run) if (run / "metrics.json").exists() else {}
    peaks = {name: metrics.get(f"explain/{name}") for name in ("mask_pointing", "mask_chance")}
    return scores_of(read(run)) | {name: value for name, value in peaks.items() if value is not None}


def of_sharper_scans(run: Path, trained: Path | None) -> dict[str, float]:
    assert trained is not None
    sharp, coarse = read(run), read(trained)
    stems = [predictions.table["path"].map(lambda path: Path(path).stem) for predictions in (coarse, sharp)]
    before, after = scores_of(coarse.with_table(coarse.table[stems[0].isin(stems[1])])), scores_of(sharp)
    return after | {f"coarse/{name}": before[name] for name in ("accuracy", "macro_auroc")}


def of_new_disease(run: Path, trained: Path | None) -> dict[str, float]:
    """`strangest` is the share that looks less familiar than all but 12% of the known test images."""
    assert trained is not None
    new, known = read(run).table, read(trained).table
    threshold = np.quantile(known["ood_score"], 1 - _KNOWN_REFERRED, method="higher")
    return {
        "images": len(new),
        "strangest": (new["ood_score"] > threshold).mean(),
        "referred": new["refer"].mean(),
        "known/referred": known["refer"].mean(),
    }


def of_planted_lesions(run: Path, trained: Path | None) -> dict[str, float]:
    kept = {key: value for key, value in read_metrics(run).items() if "/pointing/" in key or "/accuracy/" in key}
    return {key.removeprefix("planted/"): value for key, value in kept.items()}


def differences(first: Mapping[int, Predictions], second: Mapping[int, Predictions]) -> pd.DataFrame:
    """Both have the same seeds. Each seed counts as a repeat, so a patient counts once however many there are."""
    tables = [
        predictions.table.assign(model=model, repeat=str(seed))
        for model, seeds in (("first", first), ("second", second))
        for seed, predictions in seeds.items()
    ]
    ours = next(iter(first.values()))
    scores = [name for name in scores_of(ours) if name in _PAIRED]
    both = ours.with_table(pd.concat(tables, join="inner", ignore_index=True))
    return compare_models(both, scores)[["score", "difference", "low", "high"]]
