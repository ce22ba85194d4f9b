"""task=export: model.onnx for the logits and predictor.onnx for the calibrated answer, checked against PyTorch."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnets.formats.atomic import write_atomically
from capsnets.formats.onnx import example_inputs, mean_logits, only_logits, shared_schema, to_onnx
from capsnets.questions.estimates import HIGH, LOW
from capsnets.samples import sample_logits
from capsnets.uncertainty import Predictor
from capsnets.uncertainty.export import OUTPUTS, predictor_to_onnx
from datamodules.discover.covariates import encode_covariates
from datamodules.load.batch import Batch
from experiments.runs.run import Run
from experiments.runs.trained import load_trained

log = logging.getLogger(__name__)

_TOLERANCE = 1e-2  # of an output's size; rounding stays far below it
_CONTINUOUS = "probabilities", "paper_probabilities", "ood_score", LOW, HIGH  # Rounding may flip a decision.


@torch.no_grad()
def _checked(graph: bytes, predictor: Predictor, expect: Callable[[Batch], dict[str, Tensor]]) -> float:
    """The largest difference from the outputs that are expected."""
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    channels, size = predictor.input
    generator = torch.Generator().manual_seed(0)
    schema = shared_schema(predictor.models)
    gap = torch.zeros(())
    for batch in 1, 3:
        pixels = torch.randint(256, (batch, channels, size, size), generator=generator, dtype=torch.uint8).numpy()
        frames = [pixels] if predictor.is_pooled else np.split(pixels, batch)
        cells = {name: [categories[-1] if categories else "1"] * len(frames) for name, categories in schema.items()}
        sequences = np.arange(batch) % len(predictor.models[0].spec.get("sequences") or [""])
        layout = {"sequences": sequences, "positions": np.linspace(0, 1, batch, dtype=np.float32)}
        given: dict[str, Any] = {name: layout[name] for name in example_inputs(predictor.models) if name in layout}
        outputs = expect(samples := Batch.of_frames(frames, cells, **given))
        given["images"] = samples.pixels.numpy()
        given |= {"covariates": encode_covariates(schema, cells).numpy()} if schema else {}
        for actual, expected in zip(session.run(list(outputs), given), outputs.values(), strict=True):
            gap = gap.maximum((torch.from_numpy(actual) - expected).abs().max() / expected.abs().max().clamp_min(1))
    if not gap <= _TOLERANCE:
        raise ValueError(
            f"The ONNX model differs from PyTorch's by {gap:.1e}, so it was not kept. Upgrade onnxruntime."
        )
    return float(gap)


def _add_logits(run: Run, predictor: Predictor, graph: bytes) -> None:
    def expect(batch: Batch) -> dict[str, Tensor]:
        device = next(predictor.models[0].parameters()).device
        logits = [sample_logits(model, batch.to(device)) for model in predictor.models]
        return {"logits": mean_logits(predictor.models, logits).cpu()}

    gap = _checked(graph, predictor, expect)
    write_atomically(path := run.folder / "model.onnx", graph)
    run.add_metrics({"export/relative_difference": gap})
    log.info(f"ONNX model, within {gap:.0e} of PyTorch's logits: {path}")


def _add_answers(run: Run, predictor: Predictor, graph: bytes) -> None:
    def expect(batch: Batch) -> dict[str, Tensor]:
        prediction = predictor(batch)
        # Noise has flat probabilities whatever the draws, so those are checked before the flattening too.
        return {name: OUTPUTS[name](prediction) for name in predictor.judge.outputs if name in _CONTINUOUS}

    gap = _checked(graph, predictor, expect)
    write_atomically(path := run.folder / "predictor.onnx", graph)
    run.add_metrics({"export/predictor_difference": gap})
    log.info(f"With the calibration, within {gap:.0e} of predict's answers and OOD score: {path}")


def add_to(run: Run, predictor: Predictor) -> None:
    if predictor.is_calibrated:
        graph = predictor_to_onnx(predictor)
        _add_logits(run, predictor, only_logits(graph))
        _add_answers(run, predictor, graph)
    else:
        temperature, reader = predictor.calibration.temperature, predictor.reader
        graph = to_onnx(predictor.models, temperature, reader.resize, predictor.offsets, reader.detail)
        _add_logits(run, predictor, graph)
        log.warning("This checkpoint has no calibration, so there is no predictor.onnx. Run task=calibrate first.")


def perform(run: Run) -> None:
    trained = load_trained(run.config)
    trained.start(run)
    add_to(run, trained.predictor)
