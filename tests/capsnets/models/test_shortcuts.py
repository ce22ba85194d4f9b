"""The quicker ways to run a backbone change no result."""

from unittest import mock

import pytest
import torch

from capsnets.layers import shortcuts
from capsnets.layers.backbone import Backbone


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_linear_layers_as_convolutions_give_the_same_features_and_gradients(name, monkeypatch):
    def run(as_convolutions):
        monkeypatch.setattr(shortcuts, "_mkl_is_slow", lambda: as_convolutions)
        features = backbone(images)
        return features, *torch.autograd.grad((features * direction).sum(), [images, *learning])

    backbone = Backbone(name, 1, 64, weights="random").eval()
    learning = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    images = torch.rand(3, 1, 64, 64, requires_grad=True)
    direction = torch.randn_like(backbone(images))
    monkeypatch.setattr(shortcuts, "_linear_as_convolution", spy := mock.Mock(wraps=shortcuts._linear_as_convolution))
    expected = run(False)
    assert not spy.called
    for ours, plain in zip(run(True), expected, strict=True):
        assert (ours - plain).norm() <= 1e-4 * plain.norm()
    assert spy.called


def test_a_batch_in_parts_has_the_features_of_the_whole(monkeypatch):
    backbone, images = Backbone("test_vit", 1, 32, grid=2, weights="random").eval(), torch.rand(5, 1, 32, 32)
    whole = backbone(images)
    monkeypatch.setattr("capsnets.layers.backbone._PIXELS_A_THREAD", 2 * 32**2)
    torch.testing.assert_close(backbone(images), whole, atol=5e-3, rtol=0)
