"""An oblong image keeps its shape, in training, in heat maps and in ONNX."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import capsnets
from capsnets.formats.onnx import to_onnx
from datamodules import read_image


def nodule(rng, is_tall):
    """Stretched to a square, both kinds would be the same round spot."""
    height, width = (96, 48) if is_tall else (48, 96)
    rows, columns = np.ogrid[:height, :width]
    top, left = rng.uniform(0.3, 0.7, 2)
    spot = (rows / height - top) ** 2 + (columns / width - left) ** 2 < 0.2**2
    return (200 * spot + rng.integers(4, size=spot.shape)).astype(np.uint8)


@pytest.fixture(scope="module")
def predictor():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2
    images = [nodule(rng, label) for label in labels]
    return capsnets.fit("cnn", (images, labels), groups=range(120), max_steps=80, batch_size=16, samples=2)


def test_taller_is_told_from_wider(predictor):
    rng = np.random.default_rng(1)
    table = predictor.predict([nodule(rng, label % 2) for label in range(40)])
    assert (table["prediction"].astype(int) == np.arange(40) % 2).mean() >= 0.95


def test_a_picture_is_centred_on_black_or_stretched_if_asked(tmp_path):
    Image.new("L", (80, 20), 200).save(tmp_path / "wide.png")
    assert read_image(tmp_path / "wide.png", 8)[0, :, 0].tolist() == [0, 0, 0, 200, 200, 0, 0, 0]
    assert (read_image(tmp_path / "wide.png", 8, resize="stretch") == 200).all()


def test_a_heat_map_has_the_pictures_shape_and_lies_on_the_nodule(predictor):
    image = nodule(np.random.default_rng(2), is_tall=False)
    (heatmap,) = predictor.explain([image], method="integrated_gradients").heatmaps  # It is not smoothed.
    assert heatmap.shape == (16, 32)
    is_near = np.asarray(Image.fromarray(image).resize((32, 16))) > 10
    assert heatmap.abs()[is_near].sum() > 0.9 * heatmap.abs().sum()
    assert is_near.flat[int(predictor.explain([image]).heatmaps[0].argmax())]


def test_onnx_says_how_to_resize(predictor):
    graph = onnx.load_from_string(to_onnx(predictor.models[0], resize=predictor.reader.resize))
    assert json.loads({own.key: own.value for own in graph.metadata_props}["input"])["resize"] == "pad"
