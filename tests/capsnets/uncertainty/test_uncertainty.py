import math

import numpy as np
import pytest
import torch
from sklearn.covariance import ledoit_wolf_shrinkage

import capsnets
from capsnets.questions.scaling import fit_temperature
from capsnets.uncertainty import Predictor, measure_uncertainty
from capsnets.uncertainty.calibration import Calibration, ConformalScores, Novelty
from capsnets.uncertainty.conformal import conformal_quantile
from capsnets.uncertainty.density import _principal_axes, _shrinkage, fit_gaussian, log_distance
from capsnets.uncertainty.neighbours import fit_neighbours, gap, isolation, with_far
from tests.capsnets.models.test_models import settled, small
from tests.helpers import ROOT


def test_the_papers_equations_on_a_worked_example():
    result = measure_uncertainty(torch.tensor([[[1.0, 0], [0.5, 0.5]], [[0, 1.0], [0.5, 0.5]]]))
    assert result.probabilities.tolist() == [[0.5, 0.5]] * 2
    assert result.entropy.tolist() == result.nll.tolist() == pytest.approx([math.log(2)] * 2)
    assert result.epistemic.tolist() == pytest.approx([math.log(2), 0])
    assert result.aleatoric.tolist() == pytest.approx([0, math.log(2)])
    assert result.variance.tolist() == [0.5, 0]


@pytest.mark.parametrize(("name", "options"), [("vmg", {"posterior": False}), ("cnn", {"dropout": 0}), ("em", {})])
def test_a_deterministic_model_has_exactly_no_epistemic_part_but_an_ensemble_does(name, options):
    models, images = [settled(small(name, **options)) for _ in range(2)], torch.rand(5, 1, 32, 32)
    assert not Predictor(models[0])(images).uncertainty.epistemic.any()
    assert not Predictor([models[0]] * 3)(images).uncertainty.epistemic.any()
    assert Predictor(models)(images).uncertainty.epistemic.all()


@pytest.mark.parametrize("name", ["vmg", "cnn"])
def test_sampling_ignores_the_batch_and_runs_the_stem_once(name):
    model, images, stems = settled(small(name)), torch.rand(20, 1, 32, 32), []
    model.stem.register_forward_hook(lambda *_: stems.append(1))
    predictor, mean = Predictor(model, samples=8), model(images)
    whole, alone, backwards = predictor(images), predictor(images[18:19]), predictor(images.flip(0))
    assert len(stems) == 4
    assert whole.uncertainty.epistemic.all()
    torch.testing.assert_close(alone.samples, whole.samples[:, 18:19], atol=1e-4, rtol=0)
    torch.testing.assert_close(backwards.samples.flip(1), whole.samples, atol=1e-4, rtol=0)
    assert torch.equal(model(images), mean)


def test_the_temperature_undoes_overconfidence_and_survives_a_perfect_set():
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(3 * logits[None], labels) == pytest.approx(3, rel=0.03)
    perfect = 4 * torch.eye(2).repeat(5, 1)
    assert (perfect / fit_temperature(perfect[None], perfect.argmax(1))).softmax(1).max() < 0.95


def test_conformal_bounds_cover_as_promised():
    covered = [conformal_quantile(torch.rand(19), 0.9) for _ in range(4000)]  # of a uniform score
    assert np.mean(covered) == pytest.approx(0.9, abs=0.005)
    assert conformal_quantile(torch.rand(8), 0.9) == math.inf


def test_a_class_with_too_few_images_is_always_in_its_set(caplog):
    labels = torch.tensor([0] * 30 + [1] * 30 + [2] * 3)
    known = dict.fromkeys(["density", "neighbours"], torch.rand(63))
    calibration = Calibration(conformal=ConformalScores(torch.zeros(63), labels), novelty=Novelty(ood_scores=known))
    calibration = calibration.with_options(sets="per_class")
    predictor = Predictor(settled(small("cnn", classes=3)), 2, calibration=calibration)
    predictor.warn_of_thin_calibration()
    prediction = predictor(torch.rand(4, 1, 32, 32))
    assert prediction.prediction_set.tolist() == [[False, False, True]] * 4
    assert "always in those sets: 2." in caplog.text


def test_the_density_is_a_mahalanobis_distance():
    mixing, labels = torch.randn(6, 6) + 3 * torch.eye(6), torch.arange(40_000) % 2
    gaussian = fit_gaussian(torch.randn(40_000, 6) @ mixing + 2 * labels[:, None], labels)
    points = 3 * torch.randn(50, 6)
    expected = torch.stack([((points - shift) @ mixing.inverse()).square().mean(1) for shift in (0, 2)]).amin(0)
    torch.testing.assert_close(log_distance(gaussian, points), expected.log(), atol=0.08, rtol=0)


@pytest.mark.parametrize("count", [30, 300])
def test_the_shrinkage_is_ledoit_and_wolfs(count):
    residuals = (torch.randn(count, 50) * torch.linspace(0.2, 3, 50)).double()
    expected = ledoit_wolf_shrinkage(residuals.numpy(), assume_centered=True)
    assert _shrinkage(residuals, _principal_axes(residuals)[0]) == pytest.approx(expected)


def test_neighbours_find_what_lies_between_the_training_images_and_what_lies_far_out():
    sites = 2 * torch.randn(12, 100)

    def images(centres):
        return centres.repeat(40, 1) + torch.randn(40 * len(centres), 100)

    train, val, known = (images(sites) for _ in range(3))
    gaussian = fit_gaussian(train, torch.arange(len(train)) % 2)
    neighbours = with_far(fit_neighbours(gaussian, train), log_distance(gaussian, val))

    def scores(points):
        return isolation([neighbours], gap(gaussian, neighbours, points)[None], log_distance(gaussian, points)[None])

    between = sites.mean(0) + 0.8 * torch.randn(100, 100)
    assert log_distance(gaussian, between).median() < log_distance(gaussian, known).median()
    threshold = scores(known).quantile(0.95)
    for strange in between, 4 * known:
        assert (scores(strange) > threshold).float().mean() > 0.95


def test_a_score_that_a_stored_calibration_lacks_is_refused():
    predictor = Predictor.load(ROOT / "tests/stored/v2/checkpoints/best.ckpt")
    predictor.calibration = predictor.calibration.with_options(ood_score="neighbours")
    with pytest.raises(ValueError, match="task=calibrate"):
        predictor(torch.rand(1, 1, 32, 32))


def test_each_part_of_the_data_fits_only_its_own_piece():
    def batches():
        return [(torch.rand(40, 1, 32, 32), torch.arange(40) % 2)]

    predictor, (train, val, held, other) = Predictor(settled(small("cnn", classes=2)), 2), [batches() for _ in range(4)]
    fits = []
    for held_out in held, other:
        predictor.calibrate(train, val, held_out)
        fits.append(predictor.calibration)
    assert fits[0].temperature == fits[1].temperature
    true = predictor(other[0][0]).probabilities[range(40), other[0][1]]
    torch.testing.assert_close(fits[1].conformal.scores, 1 - true)


def test_a_trained_checkpoint_flags_what_is_strange(trained):
    predictor = capsnets.Predictor.load(trained / "checkpoints/best.ckpt", samples=4)
    strange = torch.stack([torch.zeros(1, 32, 32), torch.ones(1, 32, 32), torch.rand(1, 32, 32)])
    prediction = predictor(strange)
    assert prediction.ood.all()
    assert prediction.refer.all()
