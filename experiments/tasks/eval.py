"""task=eval: accuracy, calibration, OOD detection and robustness of a checkpoint or an ensemble."""

import logging

import torch

import capsnets
from capsnets.uncertainty import Predictor
from datamodules import ImageDataModule
from datamodules.batches import Split
from experiments.console import print_table
from experiments.measuring.classification import measure_test
from experiments.measuring.ood import load_ood_sets, measure_ood
from experiments.measuring.robustness import measure_robustness
from experiments.reporting import plots
from experiments.reporting.page import Picture, number, percent
from experiments.run import Run
from experiments.settings import Config, as_list, as_path
from experiments.subject import PREDICTION_SAMPLES, Subject, load_subject

log = logging.getLogger(__name__)


def ood_sets(config: Config, data: ImageDataModule, default: bool) -> dict[str, Split]:
    names = config["ood"]
    if names is None and default:
        names = ["noise", "excluded"] if data.splits["excluded"].size else ["noise"]
    return load_ood_sets(as_list(names), data, config["eval"]["ood_images"])


def _comparison(subject: Subject) -> Predictor | None:
    if subject.config["eval"]["compare"] is None:
        return None
    other = capsnets.Predictor.load(as_path(subject.config["eval"]["compare"]), PREDICTION_SAMPLES)
    if (other.classes, other.input) != (subject.predictor.classes, subject.predictor.input):
        raise ValueError("eval.compare is a model for other classes or another image shape. Train it on the same data.")
    return other


def _draw_spreads(run: Run, subject: Subject, test: Split, ood: dict[str, Split]) -> None:
    """The paper's figures 3, 4 and 5."""
    own = subject.predictor
    predictors = {subject.name: Predictor(own.models, PREDICTION_SAMPLES, own.seed, own.calibration)}
    if other := _comparison(subject):
        predictors[f"{other.models[0].spec['name']} (eval.compare)"] = other
    images, labels = test.sample(4).take(slice(4))
    groups = {"familiar": (images, [f"true: {own.classes[label]}" for label in labels], "Test images")}
    if strange := {name: split.sample(2).take(slice(2))[0] for name, split in ood.items()}:
        titles = [name for name, images in strange.items() for _ in images]
        groups["unfamiliar"] = torch.cat(list(strange.values())), titles, "Out-of-distribution images"
    for key, (images, titles, subject_line) in groups.items():
        samples = {name: predictor(images).samples for name, predictor in predictors.items()}
        caption = (
            f"{subject_line}, chosen at random. Bars are mean probabilities, and dots are single runs: "
            f"{PREDICTION_SAMPLES} for a model with a weight posterior or dropout. A deterministic model has no spread."
        )
        shows_others = key == "unfamiliar" and not set(ood) <= {"noise", "digits", "mnist", "fashion_mnist", "cifar10"}
        figure = plots.spreads(images, titles, samples, own.classes)
        run.page.add(
            "Single predictions", Picture(key, figure, caption, shows_others or not subject.data.source.public)
        )


def assess(run: Run, subject: Subject, test: Split, ood: dict[str, Split], thorough: bool) -> None:
    prediction = measure_test(run, subject.predictor, test)
    measure_ood(run, subject.predictor, prediction, ood)
    if thorough:
        if images := run.config["eval"]["robustness_images"]:
            log.info("Measuring robustness.")
            measure_robustness(run, subject.predictor, test.sample(images))
        _draw_spreads(run, subject, test, ood)


def summarise(run: Run) -> None:
    metrics = run.metrics
    interval = f"{percent(metrics['test/accuracy_low'])} to {percent(metrics['test/accuracy_high'])}"
    rows = [
        ["Accuracy", f"{percent(metrics['test/accuracy'], 2)} (95% interval {interval})"],
        ["Balanced accuracy", percent(metrics["test/balanced_accuracy"], 2)],
        ["NLL, ECE", f"{number(metrics['test/nll'])}, {number(metrics['test/ece'])}"],
        [f"Coverage of {metrics['conformal/target']:.0%} sets", percent(metrics["conformal/coverage"])],
    ]
    suffix = "/default/auroc"
    rows += [
        [f"AUROC against {key[4 : -len(suffix)]}", number(v)] for key, v in metrics.items() if key.endswith(suffix)
    ]
    print_table(["Test", f"{metrics['test/images']:,} images"], rows)
    log.info(f"Report: {run.folder / 'report.html'}")


def perform(run: Run) -> None:
    subject = load_subject(run.config, run.typed, ensemble=True)
    data = subject.data
    log.info(data.describe())
    ood = ood_sets(run.config, data, default=True)
    _comparison(subject)
    subject.ensure_calibrated()
    subject.start(run, "Evaluation", data)
    assess(run, subject, data.splits["test"].sample(run.config["eval"]["images"]), ood, thorough=True)
    summarise(run)
