"""Risks, prediction sets and operating points count patients."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.guarantees import Cohort, coverage_trials, risk_trials, sensitivity_trials
from capsnets.uncertainty.conformal import conformal_quantile, least_coverage, operating_point, set_bounds
from capsnets.uncertainty.risk import Answers, risk_threshold


def test_a_risk_is_kept_with_few_patients_of_many_slices():
    assert risk_trials(Cohort(20), 100, by_patient=False)["risk exceeded"] > 0.25
    assert risk_trials(Cohort(20), 100)["risk exceeded"] <= 0.1


def test_enough_patients_support_a_risk():
    found = risk_trials(Cohort(150, slices=8, spread=0.3), 150)
    assert found["risk exceeded"] <= 0.1
    assert found["images accepted"] > 0.6


@pytest.mark.parametrize("slices", [1, 7])
@pytest.mark.parametrize("errors", [0, 5, 6, 200])
def test_patients_of_identical_slices_get_the_binomial_test(errors, slices):
    held_out = Answers(np.ones(200 * slices), (np.arange(200) < errors).repeat(slices))
    groups = 1000 - 3 * np.arange(200).repeat(slices) if slices > 1 else None
    threshold = risk_threshold(Answers(np.ones(50), np.zeros(50, bool)), held_out, 0.05, 0.9, groups)
    assert (threshold < math.inf) == (stats.binom.cdf(errors, 200, 0.05) <= 0.1)


@pytest.mark.parametrize("cohort", [Cohort(20), Cohort(30, spread=1)])
def test_sets_cover_new_patients(cohort):
    found = coverage_trials(cohort, 300)
    assert 0.9 <= found["coverage"] < 0.96
    assert found["below least_coverage"] <= 0.06
    assert coverage_trials(cohort, 300, by_patient=False)["below least_coverage"] > 0.25


@pytest.mark.parametrize("patients", [8, 9, 19, 40])
def test_copies_of_an_image_add_nothing(patients):
    scores, groups = torch.rand(patients), torch.arange(patients).repeat(3)
    assert conformal_quantile(scores.repeat(3), 0.9, groups) == conformal_quantile(scores, 0.9)
    assert conformal_quantile(scores, 0.9, np.arange(patients)) == conformal_quantile(scores, 0.9)
    assert -1e-9 < least_coverage(patients, 0.9) - least_coverage(3 * patients, 0.9, groups) < 0.01


@pytest.mark.parametrize("cohort", [Cohort(5, slices=1), Cohort(5, hidden=0.2), Cohort(12, spread=1)])
def test_a_sensitivity_is_reached_with_few_patients(cohort):
    assert sensitivity_trials(cohort, 200, by_patient=False)["sensitivity"] < 0.92
    found = sensitivity_trials(cohort, 200)
    assert found["sensitivity"] >= 0.95
    assert found["specificity"] > 0.05


def test_too_few_patients_move_the_threshold_into_the_other_class():
    p = torch.cat([torch.arange(1, 100) / 200, torch.linspace(0.8, 0.9, 5)])
    is_positive, groups = torch.arange(104) >= 99, torch.arange(104)
    # One new positive in six lies below 0.8. Of those, 30% may be missed, so 30% of the negatives are called negative.
    assert operating_point(p, is_positive, "sensitivity", 0.95, groups) == pytest.approx((0.15, 5, 5 / 6))
    assert operating_point(1 - p, ~is_positive, "specificity", 0.95, groups) == pytest.approx((0.85, 5, 5 / 6))
    assert operating_point(p, is_positive, "sensitivity", 0.8, groups) == pytest.approx((0.8, 5, 0.8))
    assert operating_point(p, is_positive, "sensitivity", 0.95) == pytest.approx((0.8, 5, 5 / 6))
    assert operating_point(p[98:], is_positive[98:], "sensitivity", 0.95, groups[98:]).threshold == 0
    with pytest.raises(ValueError, match="lack a class"):
        operating_point(p[:99], is_positive[:99], "sensitivity", 0.95, groups[:99])


def test_a_class_of_few_patients_is_covered_without_being_in_every_set():
    def draw(labels):
        return (torch.eye(2)[labels] + torch.randn(len(labels), 2)).softmax(1)

    labels = (torch.arange(104) < 4).long()
    rare, common = (1 - draw(torch.full((2000,), label))[:, 1] for label in (1, 0))
    bounds = []
    for _ in range(200):
        p = draw(labels)
        bounds.append(set_bounds(1 - p[range(104), labels], labels, 2, 0.9, "both", torch.arange(104), p)[1])
    assert (rare[:, None] <= torch.stack(bounds)).double().mean() >= 0.9
    assert (common[:, None] <= torch.stack(bounds)).double().mean() < 0.85
