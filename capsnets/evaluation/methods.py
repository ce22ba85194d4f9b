"""The statistics in words, for a paper's methods paragraph."""

from capsnets.evaluation.bootstrap import RESAMPLES
from capsnets.evaluation.subgroups import LEAST_OF_CLASS, LEAST_PATIENTS
from capsnets.questions.scorer import CALIBRATION_BINS
from capsnets.targets.base import Wording
from capsnets.targets.classes import Classes
from capsnets.targets.findings import Findings


def describe_statistics(
    count: int, units: str = "patients", compared: bool = False, subgroups: bool = False, findings: bool = False
) -> str:
    """Describe how the scores, their intervals and the tests were computed.

    Args:
        count: The number of independent units, which `score` gives as `groups`.
        units: What they are, in the plural, such as `patients` or `images`.
        compared: Whether `compare_models` was used.
        subgroups: Whether `score_subgroups` was used.
        findings: Whether the predictions are of findings.

    Returns:
        A few sentences.
    """
    return statistics_text((Findings if findings else Classes).wording, count, units, compared, subgroups)


def statistics_text(wording: Wording, count: int, units: str, compared: bool, subgroups: bool) -> str:
    resampled = (
        f"The 95% intervals come from {RESAMPLES:,} Bayesian bootstrap resamples of the {count:,} {units}. Each "
        "resample included one pseudo-observation with an extreme score, as the Clopper-Pearson interval does, so "
        "that the intervals hold where errors are few."
    )
    reflect = f"The intervals reflect the sampling of the {units}, and not the variation between training runs."
    text = f"{wording.statistics} {resampled} {reflect}"
    if not wording.statistics:
        text = (
            f"AUROC and average precision were computed for each {wording.scored_for}, and the expected calibration "
            f"error (ECE) with {CALIBRATION_BINS} bins of equal width. {resampled} The intervals of F1 and ECE were "
            f"corrected for bias. {reflect} The calibration slope and intercept come from logistic regressions on the "
            f"predicted log-odds, with jackknife intervals over {units}. Decision curves show the net benefit."
        )
    if compared:
        text += (
            f" Models were compared by two-sided paired permutation tests, which swap the two models' predictions "
            f"within {units} (within random blocks of them, where they are many). Holm's correction was applied over "
            "the pairs of models for each score. The interval of each difference comes from a paired Bayesian "
            "bootstrap, and includes zero exactly when the uncorrected p-value is at least 0.05."
        )
    if subgroups:
        of_class = f", or where it rested on a class with fewer than {LEAST_OF_CLASS} in the subgroup"
        text += f" No score was given for a subgroup of fewer than {LEAST_PATIENTS} {units}"
        text += "." if wording.statistics else f"{of_class}."
    return text
