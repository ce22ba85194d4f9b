"""How well each score tells unfamiliar images from familiar ones."""

import numpy as np

from capsnets.predictions import Predictions


def separation(known: np.ndarray, strange: np.ndarray) -> dict[str, float]:
    """Unfamiliar images are the positives."""
    from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

    truth = np.repeat([0, 1], [len(known), len(strange)])
    scores = np.concatenate([known, strange])
    false_positives, true_positives, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float(false_positives[np.searchsorted(true_positives, 0.95)]),
    }


@np.errstate(divide="ignore", invalid="ignore")
def score_ood(known: Predictions, strange: Predictions) -> dict[str, float]:
    """Returns the unfamiliar images' means and shares, and `<score>/<auroc, aupr or fpr95>`."""
    means = {"flagged": "ood", "referred": "refer", "confidence": "confidence", "paper_confidence": "paper_confidence"}
    metrics = {name: float(strange.table[column].mean()) for name, column in means.items() if column in strange.table}
    for column in "epistemic", "paper_epistemic":
        if column in strange.table:
            metrics[f"{column}_ratio"] = float(np.divide(strange.table[column].mean(), known.table[column].mean()))
    familiar = known.ood_scores()
    for score, values in strange.ood_scores().items():
        metrics |= {f"{score}/{name}": value for name, value in separation(familiar[score], values).items()}
    return metrics
