"""The graph of a model of sequences and stacks takes each frame's sequence and position."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import torch

import capsnets
from capsnets.formats.onnx import only_logits
from capsnets.samples import sample_logits
from capsnets.uncertainty.export import predictor_to_onnx
from datamodules.load.batch import Batch
from tests.helpers import TINY_BACKBONE


def test_it_answers_as_pytorch_does():
    of_samples = {"pooling": "auto", "sequences": ["t1", "t2"], "stacked": True}
    model = capsnets.create_model("vmg_pretrained", num_classes=2, image_size=32, **of_samples, **TINY_BACKBONE).eval()
    with torch.no_grad():  # A fit would give these, which start at zero and would hide both inputs.
        for values in model.parts.weights, model.parts.block_biases, *model.sample_head.parameters():
            values.normal_(std=0.1)
        model.parts.mix.fill_(0.5)
    rng = np.random.default_rng(0)

    def exam(label):
        pixels = rng.integers(256, size=(6, 1, 32, 32), dtype=np.uint8)
        layout = {"sequences": np.repeat([0, 1], 3), "positions": np.tile(np.float32([0, 0.5, 1]), 2)}
        return replace(Batch.of_frames([pixels], {}, **layout), labels=torch.tensor([label]))

    predictor = capsnets.Predictor(model, samples=2)
    predictor.calibrate(*([exam(at % 2) for at in range(10)] for _ in range(3)))
    graph, batch = predictor_to_onnx(predictor), exam(0)
    whole, plain = (onnxruntime.InferenceSession(part) for part in (graph, only_logits(graph)))
    assert json.loads(whole.get_modelmeta().custom_metadata_map["input"])["sequences"] == ["t1", "t2"]

    found = []
    for changes in {}, {"sequences": 0 * batch.sequences}, {"positions": batch.positions / 3}:
        changed = replace(batch, **changes)
        given = {"images": changed.pixels.numpy(), "sequences": changed.sequences, "positions": changed.positions}
        found += plain.run(["logits"], given)
        np.testing.assert_allclose(found[-1], sample_logits(model, changed).detach(), atol=1e-3)
        np.testing.assert_allclose(whole.run(["probabilities"], given)[0], predictor(changed).probabilities, atol=1e-3)
    assert min(np.abs(other - found[0]).max() for other in found[1:]) > 0.01
