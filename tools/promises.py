"""`python -m tools.promises CKPT [FOLDER...]`: how often the bound on the risk and the warning of a shift are wrong.

Both are tried on the checkpoint's test images. Each folder is one more source of batches.
"""

import argparse
import math

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.robustness import change_gamma, resample
from capsnets.uncertainty import Prediction, Predictor
from capsnets.uncertainty.calibrating import Batches
from capsnets.uncertainty.risk import Answers, risk_threshold
from capsnets.uncertainty.shift import Signatures, known_signatures, measure_shift
from capsnets.uncertainty.thresholds import risk_answers
from datamodules.load.subset import Subset
from datamodules.load.unfamiliar import load_unfamiliar
from experiments.config.tree import defaults, to_config
from experiments.runs.trained import load_trained

_RISKS = 0.01, 0.02, 0.03, 0.05
_CALIBRATIONS = 1000
_BATCHES = {"test": 300, "others": 40}
_BATCH_SIZES = 10, 50, 200
_CHANGED_IMAGES = 320


def risk_trials(predictor: Predictor, test: Prediction, labels: torch.Tensor) -> pd.DataFrame:
    """The test images stand for the population, so the true risk of a threshold from a resample of them is known."""
    random = np.random.default_rng(0)
    confidence = test.probabilities.gather(1, test.classes[:, None])[:, 0]
    population = Answers(confidence[~test.ood].numpy(), (test.classes != labels)[~test.ood].numpy())
    guide, tested, groups = risk_answers(predictor.calibration, predictor.thresholds)
    level = predictor.calibration.options.risk_confidence

    def drawn_like(answers: Answers) -> Answers:
        rows = random.integers(len(population.is_wrong), size=len(answers.is_wrong))
        return Answers(*(part[rows] for part in population))

    rows = {}
    for risk in _RISKS:
        thresholds = [risk_threshold(drawn_like(guide), drawn_like(tested), risk, level) for _ in range(_CALIBRATIONS)]
        accepted = [population.is_wrong[population.confidence >= own] for own in thresholds if own != math.inf]
        own = population.is_wrong[population.confidence >= risk_threshold(guide, tested, risk, level, groups)]
        rows[risk] = {
            "referred": 1 - len(own) / len(labels),
            "error rate of the others": own.mean() if len(own) else math.nan,
            "errors referred": 1 - own.sum() / int((test.classes != labels).sum()),
            "resamples that support it": len(accepted) / _CALIBRATIONS,
            "resamples that exceed it": sum(errors.mean() > risk for errors in accepted) / _CALIBRATIONS,
        }
    return pd.DataFrame(rows)


def warned_shares(predictor: Predictor, source: Prediction, rows: np.ndarray, batches: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    known = known_signatures(predictor.calibration)
    shares = {"flagged": float(source.ood[rows].double().mean())}
    for size in (size for size in _BATCH_SIZES if size <= len(rows)):
        chosen = (random.choice(rows, size, replace=False) for _ in range(batches))
        shifts = [
            measure_shift(known, Signatures(source.signature[own].numpy(), source.classes[own].numpy()))
            for own in chosen
        ]
        shares[f"warned, of {size}"] = float(np.mean([bool(shift and shift.is_found) for shift in shifts]))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("folders", nargs="*")
    arguments = parser.parse_args()
    trained = load_trained(to_config(defaults() | {"ckpt": arguments.checkpoint}))
    predictor = trained.predictor
    images = Subset.of(trained.open_data(), "test")
    draws, labels = predictor.draw_all(images)
    test = predictor.interpret(draws)
    print((100 * risk_trials(predictor, test, labels)).round(1).to_string())

    shares = {"test": warned_shares(predictor, test, np.arange(len(labels)), _BATCHES["test"])}
    for label, name in enumerate(predictor.classes):
        shares[f"only {name}"] = warned_shares(predictor, test, np.flatnonzero(labels == label), _BATCHES["others"])
    generator = torch.Generator().manual_seed(0)
    some = images.sample(_CHANGED_IMAGES)
    sources: dict[str, Batches] = {
        "gamma 1.5 or its inverse": [batch.altered(lambda x: change_gamma(x, 0.5, generator)) for batch in some],
        "half the resolution": [batch.altered(lambda x: resample(x, 0.5, generator)) for batch in some],
        **load_unfamiliar(arguments.folders, images.manifest, images.size, trained.config.eval.ood_images),
    }
    for name, batches in sources.items():
        source = predictor.interpret(predictor.draw_all(batches)[0])
        shares[name] = warned_shares(predictor, source, np.arange(len(source.ood)), _BATCHES["others"])
    print((100 * pd.DataFrame(shares).T).round(1).to_string())


if __name__ == "__main__":
    main()
