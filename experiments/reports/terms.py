"""Abbreviations in plain words. The first table or figure that uses one says what it means."""

import re

_MEANINGS = {
    "AUROC": "AUROC is the chance that a positive case gets a higher score than a negative one: 0.5 is guessing.",
    "[Aa]verage precision|AUPR": "Average precision (AUPR) is the share of positive calls that are right, averaged "
    "over all thresholds. Guessing gives the prevalence.",
    "PPV": "PPV and NPV are the shares of positive and of negative calls that are right.",
    "NLL": "NLL (negative log-likelihood) grows when the model gives the truth a low probability. Lower is better.",
    "Brier": "The Brier score is the mean squared error of the probabilities. Lower is better.",
    "ECE": "ECE (expected calibration error) is the mean gap between the model's confidence and how often it is right.",
    "MAE": "MAE is the mean absolute error, in the outcome's unit.",
    "RMSE": "RMSE (root mean squared error) weighs large errors more.",
    "R²": "R² is the share of the outcome's variance that is explained: 0 is as good as the test set's own mean.",
    "Quadratic kappa": "Quadratic kappa is agreement beyond chance, where far misses count most: 1 is perfect.",
    "OOD": "OOD (out of distribution) means unlike the training images.",
    "FPR": "FPR at 95% TPR is the share of false alarms when 95% of the positives are found.",
}


def meanings_in(*texts: str) -> list[str]:
    text = " ".join(texts)
    return [meaning for term, meaning in _MEANINGS.items() if re.search(rf"\b({term})\b", text)]
