"""Accuracy, calibration and prediction sets on the test images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsnets.metrics import prefixed, score
from capsnets.uncertainty import Prediction, Predictor
from datamodules.batches import Split
from experiments.reporting import plots
from experiments.reporting.page import Headline, Picture, Table, number, percent
from experiments.run import Run


def brier(probabilities: Tensor, labels: Tensor) -> float:
    return float((probabilities - torch.eye(probabilities.shape[1])[labels]).square().sum(1).mean())


def risk_curve(confidence: Tensor, wrong: Tensor) -> Tensor:
    """The error rate among the n most confident images, for each n. Tied images share their errors."""
    _, tie, sizes = confidence.unique(return_inverse=True, return_counts=True)
    errors = (tie.bincount(wrong.double()) / sizes)[tie][confidence.argsort(descending=True)]
    return errors.cumsum(0) / torch.arange(1, len(wrong) + 1)


def class_metrics(probabilities: Tensor, labels: Tensor, classes: Sequence[str]) -> tuple[dict[str, float], Tensor]:
    """Macro averages leave out classes that have no test images. Also returns the confusion matrix."""
    from scipy.stats import binomtest
    from torchmetrics.functional.classification import binary_auroc, multiclass_confusion_matrix

    counts = multiclass_confusion_matrix(probabilities, labels, len(classes))
    hits, true, predicted = counts.diagonal().double(), counts.sum(1), counts.sum(0)
    specificity = 1 - (predicted - hits) / (len(labels) - true)
    interval = binomtest(int(hits.sum()), len(labels)).proportion_ci(method="wilson")
    mixed = [k for k in range(len(classes)) if 0 < true[k] < len(labels)]
    aurocs = [float(binary_auroc(probabilities[:, k].clamp(0, 1), labels == k)) for k in mixed]
    metrics = {"accuracy_low": float(interval.low), "accuracy_high": float(interval.high)}
    metrics["macro_f1"] = float((2 * hits / (true + predicted))[true > 0].mean())
    metrics["macro_auroc"] = sum(aurocs) / len(aurocs) if aurocs else math.nan
    for k, name in enumerate(classes):
        metrics |= {f"sensitivity/{name}": float(hits[k] / true[k]), f"specificity/{name}": float(specificity[k])}
    return metrics, counts


def _conformal(run: Run, predictor: Predictor, prediction: Prediction, labels: Tensor) -> None:
    calibration, classes = predictor.calibration, predictor.classes
    metrics, rows = {"target": calibration.coverage}, []
    for prefix, name, per_class in ("", "Marginal", False), ("per_class/", "Per class", True):
        sets = 1 - prediction.probabilities <= calibration.set_bounds(len(classes), per_class)
        covered, sizes = sets.gather(1, labels[:, None])[:, 0].double(), sets.sum(1).double()
        by_class = torch.stack([covered[labels == k].mean() for k in labels.unique()])
        shares = {"coverage": covered.mean(), "worst_class_coverage": by_class.min()}
        shares |= {"singletons": (sizes == 1).double().mean(), "empty": (sizes == 0).double().mean()}
        metrics |= {prefix + key: float(value) for key, value in (shares | {"set_size": sizes.mean()}).items()}
        rows.append([name, *(percent(float(value)) for value in shares.values()), number(float(sizes.mean()), 2)])
    run.add_metrics(prefixed("conformal", metrics))
    caption = (
        f"Sets are built to hold the true class {calibration.coverage:.0%} of the time, over all images or within "
        f"each class, from {len(calibration.conformal_scores):,} images that chose neither the checkpoint nor the "
        "temperature. An image whose set is not a single class is referred."
    )
    header = ["Sets", "Coverage", "Worst class", "Single class", "Empty", "Mean size"]
    run.page.add("Prediction sets", Table("conformal", header, rows, caption))


def _calibration(run: Run, predictor: Predictor, stages: dict[str, Tensor], labels: Tensor, risk: Tensor) -> None:
    rows = []
    for (name, probabilities), suffix in zip(stages.items(), ("_uncalibrated", ""), strict=True):
        scores = score(probabilities, labels, predictor.classes) | {"brier": brier(probabilities, labels)}
        run.add_metrics({f"test/{key}{suffix}": scores[key] for key in ("nll", "brier", "ece")})
        rows.append([name, *(number(scores[key]) for key in ("nll", "brier", "ece"))])
    temperature = predictor.calibration.temperature
    run.add_metrics({"temperature": temperature, "test/aurc": float(risk.mean())})
    fitted = f"The temperature, {temperature:.2f}, was fitted on validation images. Lower is better throughout."
    run.page.add(
        "Calibration",
        Table("calibration", ["Temperature", "NLL", "Brier", "ECE"], rows, fitted),
        Picture(
            "reliability",
            plots.reliability(stages, labels, risk),
            "Left: points below the diagonal are overconfident, and larger points hold more images. "
            f"Right: the area under the curve is {risk.mean():.4f}.",
        ),
    )


def measure_test(run: Run, predictor: Predictor, test: Split) -> Prediction:
    draws, labels = predictor.draw_all(test)
    prediction, classes = predictor.interpret(draws), predictor.classes
    metrics, counts = class_metrics(prediction.probabilities, labels, classes)
    metrics |= score(prediction.probabilities, labels, classes) | {"images": len(labels)}
    for name in "entropy", "aleatoric", "epistemic", "variance":
        metrics[name] = float(getattr(prediction.uncertainty, name).mean())
    wrong = prediction.classes != labels
    metrics |= {"flagged": float(prediction.ood.double().mean()), "referred": float(prediction.refer.double().mean())}
    metrics["accuracy_not_referred"] = float((~wrong)[~prediction.refer].double().mean())
    run.add_metrics(prefixed("test", metrics))

    interval = f"95% interval {percent(metrics['accuracy_low'])} to {percent(metrics['accuracy_high'])}"
    headline = {
        f"accuracy ({interval})": percent(metrics["accuracy"]),
        "balanced accuracy": percent(metrics["balanced_accuracy"]),
        "macro F1": number(metrics["macro_f1"]),
        "macro AUROC": number(metrics["macro_auroc"]),
        "referred to a person": percent(metrics["referred"]),
    }
    rows = [
        [name, f"{int(count):,}", percent(metrics[f"sensitivity/{name}"]), percent(metrics[f"specificity/{name}"])]
        for name, count in zip(classes, counts.sum(1), strict=True)
    ]
    run.page.add(
        f"Accuracy on {len(labels):,} test images",
        Headline(headline),
        Table("classes", ["Class", "Images", "Sensitivity", "Specificity"], rows),
        Picture("confusion", plots.confusion(counts, classes), "Images by true and predicted class."),
    )
    stages = {"before": draws.logits.softmax(-1).mean(0), "after": prediction.probabilities}
    _calibration(run, predictor, stages, labels, risk_curve(prediction.probabilities.amax(1), wrong))
    _conformal(run, predictor, prediction, labels)
    return prediction
