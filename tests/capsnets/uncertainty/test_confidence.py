"""Flattening, sets, referral by risk, the test for a shift, and the exported answer."""

import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import capsnets
from capsnets.evaluation.ood import score_ood
from capsnets.predictions import Predictions
from capsnets.questions.answers import AMBIGUOUS
from capsnets.targets.classes import Classes
from capsnets.uncertainty import Predictor, measure_uncertainty
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold
from capsnets.uncertainty.calibration import Calibration, ConformalScores, Novelty
from capsnets.uncertainty.columns import TOO_RISKY, UNFAMILIAR
from capsnets.uncertainty.conformal import conformal_quantile, filled_sets, least_coverage, set_bounds
from capsnets.uncertainty.export import OUTPUTS, predictor_to_onnx
from capsnets.uncertainty.flattening import NLL_BUDGET, familiarity_at, fit_ramp, flatten, flatten_uncertainty
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.prediction import evidence_of
from capsnets.uncertainty.risk import Answers, risk_threshold
from capsnets.uncertainty.shift import MOST_IMAGES, ShiftTest, Signatures, measure_shift
from capsnets.uncertainty.tabulate import tabulate
from capsnets.uncertainty.thresholds import bounds_of_sets
from experiments.config.tree import defaults, to_config, with_values
from experiments.reports.page import Page
from experiments.reports.triage import Triage, fill_page
from experiments.runs.trained import load_trained
from tests.capsnets.formats.test_formats import RAMP, STORED
from tests.capsnets.models.test_models import settled, small
from tests.helpers import patch_picture

STRANGE = torch.stack([torch.zeros(1, 32, 32), torch.ones(1, 32, 32), RAMP[0]])


def loaded(run, **settings):
    given = {f"uncertainty.{name}": value for name, value in settings.items()}
    tree = with_values(defaults(), {"task": "predict", "ckpt": f"{run}/checkpoints/best.ckpt"} | given)
    return load_trained(to_config(tree, given))


def squares(count, seed):
    """One batch of three classes, which the place of a square tells apart."""
    rng = np.random.default_rng(seed)
    labels = torch.arange(count) % 3
    pictures = np.stack([patch_picture(rng, label)[:32, 3:35] for label in labels])
    return [(torch.from_numpy(pictures)[:, None] / 255, labels)]


@pytest.fixture(scope="module")
def predictor():
    ((images, labels),) = squares(150, 0)
    torch.manual_seed(0)
    model = small("cnn", classes=3)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(150, (40, 16)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    fitted = Predictor(model, samples=3)
    fitted.calibrate(squares(300, 0), squares(90, 1), squares(90, 2))
    return fitted


def with_settings(predictor, novelty=None, **options):
    calibration = replace(predictor.calibration, novelty=replace(predictor.calibration.novelty, **novelty or {}))
    return Predictor(predictor.models, calibration=calibration.with_options(**options))


def answers(predictor, batches):
    return tabulate(predictor, predictor.draw_all(batches)[0])


def test_flattening_turns_confidence_into_epistemic_uncertainty_and_keeps_the_order():
    paper = measure_uncertainty(torch.tensor([[0.9, 0.06, 0.04], [0.8, 0.15, 0.05]])[:, None].expand(2, 3, 3))
    flat = flatten_uncertainty(paper, familiarity_at(torch.tensor([0.0, 1.5, 9.0]), (1.0, 2.0)))
    for ours, theirs in zip(flat, paper, strict=True):
        assert torch.equal(ours[0], theirs[0])
    assert flat.probabilities[:, 0].tolist() == pytest.approx([0.85, (0.85 + 1 / 3) / 2, 1 / 3], abs=1e-3)
    assert (flat.probabilities.diff(dim=1) < 0).all()
    assert flat.epistemic[2] == pytest.approx(math.log(3), abs=1e-3)
    torch.testing.assert_close(flat.aleatoric + flat.epistemic, flat.entropy)


def test_the_ramp_spends_its_budget_and_one_junk_image_does_not_undo_it():
    sure = torch.eye(4)[:1].expand(20_000, 4)
    distances = torch.randn(2, 20_000)
    ramp = fit_ramp(distances[0], [(sure, None)])
    cost = -flatten(sure, familiarity_at(distances[1], ramp))[:, 0].log().mean()
    assert cost == pytest.approx(NLL_BUDGET, rel=0.3)
    assert fit_ramp(torch.cat([distances[0, :30], torch.tensor([50.0])]), [(sure[:31], None)])[1] < 10


def test_an_unsure_model_flattens_as_few_familiar_images_as_a_sure_one():
    distances = torch.randn(2, 20_000).exp()  # with a long tail, as of poor photographs
    ramp = fit_ramp(distances[0] ** 0.4, [(torch.tensor([0.6, 0.4]).expand(20_000, 2), None)])
    assert 0.985 < familiarity_at(distances[1] ** 0.4, ramp).mean() < 0.995


def test_unfamiliar_images_get_flat_probabilities_and_the_papers_measure_stays(predictor):
    known, strange = (answers(predictor, batches) for batches in (squares(90, 3), [(STRANGE, torch.zeros(3))]))
    plain = answers(with_settings(predictor, {"ramp": None}), [(STRANGE, torch.zeros(3))])
    assert (strange["confidence"] < 0.34).all()
    assert (strange["reason"] == UNFAMILIAR).all()
    assert (strange["prediction_set"] == "0|1|2").all()
    for column in "confidence", "epistemic":
        assert strange[f"paper_{column}"].equals(plain[column])
    assert strange[["prediction", "p_0", "p_1", "p_2"]].equals(plain[["prediction", "p_0", "p_1", "p_2"]])
    assert (known["confidence"] == known["paper_confidence"]).mean() > 0.9
    metrics = score_ood(Predictions.of(known), Predictions.of(strange))
    assert metrics["max_probability/auroc"] > 0.97
    assert metrics["paper_confidence"] > metrics["confidence"] + 0.1


def test_a_checkpoint_of_the_first_release_is_not_flattened_until_it_is_calibrated_again():
    old = capsnets.Predictor.load(STORED / "v1/checkpoints/best.ckpt")
    assert (old.calibration.options.sets, old.calibration.options.layers) == ("marginal", "last")
    shift = ShiftTest(old.calibration)
    shift.add(prediction := old(torch.rand(8, 1, 32, 32)))
    assert prediction.ood.all()
    assert torch.equal(prediction.probabilities, prediction.paper.probabilities)
    assert shift.result().is_found
    with pytest.raises(ValueError, match="task=calibrate"):
        loaded(STORED / "v1", flatten=True)
    with pytest.raises(ValueError, match="task=calibrate"):
        loaded(STORED / "v1", risk=0.1)


def test_a_filled_set_is_never_empty_and_a_mended_one_is_not_a_single_class():
    probabilities = torch.tensor([[0.99, 0.007, 0.003], [0.02, 0.95, 0.03], [0.3, 0.3, 0.4], [0.6, 0.1, 0.3]])
    members = filled_sets(probabilities, probabilities.argmax(1), torch.tensor([0.02, 0.02, 0.02]), 0.85)
    assert members.int().tolist() == [[1, 0, 0], [0, 1, 1], [1, 1, 1], [1, 0, 1]]
    lenient = filled_sets(probabilities[3:], torch.tensor([0]), torch.tensor([0.02, 0.02, 0.8]), 0.85)
    assert lenient.int().tolist() == [[1, 0, 1]]


def test_the_default_sets_cover_a_rare_class_that_marginal_sets_miss():
    labels = (torch.rand(40_000) < 0.05).long()
    scores = torch.rand(40_000) * torch.where(labels == 1, 1, 0.3)

    def coverage(kind):
        covered = (scores <= set_bounds(scores[:20_000], labels[:20_000], 2, 0.9, kind)[labels])[20_000:].float()
        return covered.mean(), covered[labels[20_000:] == 1].mean()

    assert coverage("marginal")[1] < 0.4
    assert min(coverage(Calibration().options.sets)) > 0.87


def test_the_least_coverage_is_undercut_in_one_calibration_of_twenty():
    coverages = np.array([conformal_quantile(scores, 0.9) for scores in torch.rand(3000, 25)])
    assert (coverages < least_coverage(25, 0.9)).mean() == pytest.approx(0.05, abs=0.015)


def test_a_thin_class_is_named_and_does_not_join_every_default_set():
    labels = torch.tensor([0] * 300 + [1] * 3)
    scores = torch.where(labels == 1, 0.7, 0.1)
    calibration = Calibration(
        conformal=ConformalScores(scores, labels), novelty=Novelty(ood_scores={"density": scores, "neighbours": scores})
    )
    assert bounds_of_sets(calibration, 2).tolist() == pytest.approx([0.1, 0.7])
    (caution,) = Judge(calibration, Classes(["common", "rare"])).cautions()
    assert "as little as 37% for 'rare' (n=3)." in caution


@pytest.mark.parametrize("overconfidence", [1, 3])
def test_the_risk_holds_as_often_as_promised_and_is_not_bought_by_referring_all(overconfidence):
    rng = np.random.default_rng(0)

    def sample(count):
        doubt = 0.3 * rng.random(count) ** 3
        return Answers(1 - doubt / overconfidence, rng.random(count) < doubt)

    doubts = np.array([1 - risk_threshold(sample(500), sample(500), 0.03, 0.9) for _ in range(200)]) * overconfidence
    true_risks = doubts.clip(0, 0.3) / 4
    assert (true_risks > 0.03).mean() <= 0.1
    assert np.median(true_risks) > 0.01
    assert risk_threshold(sample(500), sample(70), 0.03, 0.9) == math.inf


def test_a_risk_decides_the_referral_or_is_refused_with_the_reason(predictor, trained):
    ((images, labels),) = squares(60, 3)
    batches = [(images.lerp(images.roll(1, 0), torch.linspace(0, 0.5, 60).view(-1, 1, 1, 1)), labels)]
    unflagged = {"ood_scores": predictor.calibration.novelty.ood_scores | {"neighbours": torch.full((180,), 99.0)}}
    assert AMBIGUOUS in set(answers(with_settings(predictor, unflagged), batches)["reason"])
    lenient = with_settings(predictor, risk=0.1)
    assert answers(lenient, batches).eval("refer == ood").all()
    strict = with_settings(predictor, unflagged, risk=0.001)
    assert (answers(strict, batches)["reason"] == TOO_RISKY).all()
    assert "2,302 accepted images" in strict.cautions()[-1]
    model = loaded(trained, risk=0.001)
    with pytest.raises(ValueError, match=r"cannot support an error rate of 0\.1%"):
        model.require_supported_risk()


def test_out_of_fold_answers_support_what_the_calibration_images_cannot(predictor, tmp_path):
    own = with_settings(predictor, risk=0.01)
    assert own.thresholds.least_confidence == math.inf
    draws, labels = predictor.draw_all(squares(400, 4))
    folds = Labelled(evidence_of(draws, own.calibration.novelty), labels, torch.arange(400))
    own.calibration = fit_out_of_fold(own.calibration, own.target, folds)
    own.save(tmp_path / "model.ckpt")
    again = Predictor.load(tmp_path / "model.ckpt")
    assert len(again.calibration.conformal.scores) == 400
    assert again.thresholds.least_confidence < 1


def test_a_shift_is_found_where_no_image_stands_out_and_another_mix_of_classes_is_none():
    rng = np.random.default_rng(0)

    def sample(classes, offset=0.0):
        return Signatures(rng.normal(size=(len(classes), 5)) + 3 * classes[:, None] + offset, classes)

    mixed = np.arange(100) % 2
    p_values = np.array([measure_shift(sample(mixed), sample(np.ones(20, int))).p_value for _ in range(150)])
    assert 0.03 < (p_values <= 0.1).mean() < 0.18
    sideways = measure_shift(sample(mixed), sample(mixed, np.array([0, 0.5, -0.5, 0, 0])))
    outwards = measure_shift(sample(mixed), sample(mixed, np.array([0.8, 0, 0, 0, 0])))
    assert (sideways.is_found, outwards.is_found) == (True, True)
    assert outwards.farther == pytest.approx(0.71, abs=0.1)
    assert measure_shift(sample(mixed), sample(mixed[:4])) is None


def test_the_shift_test_holds_a_bounded_sample_of_the_whole_stream(predictor):
    shift = ShiftTest(predictor.calibration)
    known = predictor(squares(90, 3)[0][0])
    shift.add(known)
    assert not shift.result().is_found
    for _ in range(30):
        shift.add(known._replace(signature=known.signature + 100))
    assert len(shift.sample.classes) == MOST_IMAGES
    assert 10 < (shift.sample.values[:, 0] < 50).sum() < 60
    assert shift.result().is_found


def test_the_triage_page_shows_the_most_doubtful_first_and_names_as_text(trained, pictures):
    model = loaded(trained)
    table = model.predictor.predict(pictures / "right <b>&")
    table[["ood", "refer", "reason"]] = False, True, AMBIGUOUS
    table["confidence"] = np.linspace(0.9, 0.4, 60)
    table.loc[[3, 4], ["ood", "ood_score", "reason"]] = [[True, 5.0, UNFAMILIAR], [True, 7.0, UNFAMILIAR]]
    manifest, samples = model.predictor.find_samples(pictures / "right <b>&")
    triage = Triage(model.predictor.target, manifest)
    triage.add(table[:30], samples[:30], None)
    triage.add(table[30:], samples[30:], None)
    fill_page(page := Page(), triage, model.predictor, None, None)
    html = page.render()
    places = [html.index(table["path"][row].rpartition("/")[2]) for row in (4, 3, 59, 58, 10)]
    assert places == sorted(places)
    assert html.count("<img") == 52
    assert "50 of 58" in html
    assert "right <b>" not in html
    assert triage.counts == {"images": 60, "flagged": 2, "referred": 60, "unreadable": 0}


def test_the_onnx_predictor_gives_every_part_of_the_answer():
    """Of a deterministic model. `test_export` has one with draws."""
    own = Predictor(settled(small("cnn", classes=3, dropout=0)))
    own.calibrate(squares(60, 0), squares(30, 1), squares(30, 2), positive="1", sensitivity=0.8)
    session = onnxruntime.InferenceSession(predictor_to_onnx(own))
    known = squares(12, 3)[0][0]
    images = known.lerp(RAMP, torch.linspace(0, 0.6, 12).view(-1, 1, 1, 1) ** 2)
    assert 0 < own(images).ood.sum() < 12
    for batch in images, images[:1]:
        prediction = own(batch)
        for name, actual in zip(
            Judge.outputs, session.run(list(Judge.outputs), {"images": batch.numpy()}), strict=True
        ):
            torch.testing.assert_close(torch.from_numpy(actual), OUTPUTS[name](prediction), atol=1e-3, rtol=0)
