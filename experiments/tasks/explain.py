"""task=explain: why the model decided, and whether that explanation is true."""

import logging

import torch

from datamodules import UnreadableImage, read_image
from experiments.explanation import Cases, draw_case, explain_cases, save_arrays, target_index
from experiments.measuring.faithfulness import measure_faithfulness, measure_focus
from experiments.measuring.reconstruction import draw_reconstructions
from experiments.prediction import input_files
from experiments.run import Run
from experiments.settings import as_list
from experiments.subject import Subject, load_subject

log = logging.getLogger(__name__)

_TEST_EXAMPLES, _INPUT_EXAMPLES = 6, 32
_FAITHFULNESS_IMAGES, _FAITHFULNESS_IMAGES_IF_LARGE, _LARGE_MODEL = 500, 50, 1_000_000
_DECODER_IMAGES = 1000


def _input_cases(subject: Subject) -> tuple[Cases, list[str]]:
    """The readable images, and what is wrong with the others."""
    (channels, size), images, errors = subject.model.input, {}, []
    for path in input_files(as_list(subject.config["input"])):
        try:
            images[path] = read_image(path, size, channels, subject.bit_depth)
        except UnreadableImage as error:
            errors.append(f"{path} cannot be read: {error}.")
    if not images:
        raise ValueError("\n".join(errors))
    names = [path.name for path in images]
    return Cases(torch.stack(list(images.values())) / 255, names, list(images), bit_depth=subject.bit_depth), errors


def _test_cases(subject: Subject, count: int) -> Cases:
    source, split = subject.data.source, subject.data.splits["test"].sample(count)
    images, labels = split.take(slice(None))
    paths = [source.paths[row] for row in split.rows] if source.paths else None
    names = [path.name for path in paths] if paths else [f"image {row}" for row in split.rows]
    return Cases(images, names, paths, labels, not source.public, subject.data.options.bit_depth)


def _explain(run: Run, subject: Subject, cases: Cases, examples: int, explained: int, tested: int) -> None:
    """The first `examples` cases are drawn, `explained` get arrays, and `tested` measure faithfulness."""
    settings, model = run.config["explain"], subject.model
    device = next(model.parameters()).device
    cases.images = cases.images.to(device)
    target = target_index(model, settings["target"])
    arrays = explain_cases(subject.predictor, cases.images[:explained], target, settings["rule"])
    names = [str(name) for name in (cases.paths or cases.names)[:explained]]
    save_arrays(run.folder / "explanations.npz", arrays, names=names, classes=model.classes)
    if tested:
        save_arrays(run.folder / "faithfulness.npz", measure_faithfulness(run, model, cases.images[:tested]))
    measure_focus(run, arrays["heatmaps"], cases.paths and cases.paths[:explained])
    labels = None if cases.labels is None else cases.labels.to(device)
    draw_reconstructions(run, model, cases.images, labels, cases.private)
    if examples < len(names):
        run.page.subtitle += f" The first {examples} of {len(names):,} images are drawn; explanations.npz has all."
    for index in range(min(examples, len(names))):
        draw_case(run.page, model, cases, index, arrays, settings["rule"])


def add_to(run: Run, subject: Subject) -> None:
    """Explain test images."""
    settings, model = run.config["explain"], subject.model
    examples, tested = settings["examples"] or _TEST_EXAMPLES, settings["images"]
    if tested is None:
        tested = _FAITHFULNESS_IMAGES_IF_LARGE if model.count_parameters() > _LARGE_MODEL else _FAITHFULNESS_IMAGES
    explained = max(examples, tested)
    cases = _test_cases(subject, max(explained, _DECODER_IMAGES if model.decoder else 0))
    _explain(run, subject, cases, examples, explained, tested)


def perform(run: Run) -> None:
    subject, settings = load_subject(run.config, run.typed), run.config["explain"]
    target_index(subject.model, settings["target"])
    if run.config["input"] is None:
        subject.start(run, "Explanations", subject.data)
        add_to(run, subject)
    else:
        cases, errors = _input_cases(subject)
        subject.start(run, "Explanations")
        run.page.warnings += errors
        _explain(
            run, subject, cases, settings["examples"] or _INPUT_EXAMPLES, len(cases.images), settings["images"] or 0
        )
        if errors:
            run.page.publish(run.folder, run.tracker)
            raise ValueError("\n".join([*errors, f"The other images are explained in {run.folder / 'report.html'}"]))
    log.info(f"Report: {run.folder / 'report.html'}")
