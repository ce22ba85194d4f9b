"""The cost of pixel noise."""

import pytest
import torch

from tools.noise import DEVIATION, accuracies


def test_noise_flips_the_answers_that_lie_within_its_deviation():
    def is_bright(images):
        return torch.stack([0.5 - images[:, 0, 0, 0], images[:, 0, 0, 0] - 0.5], 1)

    near, far = torch.full((3000, 1, 1, 1), 0.5 + DEVIATION), torch.zeros(1000, 1, 1, 1)
    scores = accuracies(is_bright, [(near, torch.ones(3000)), (far, torch.zeros(1000))])
    assert scores == {"clean": 1, "noisy": pytest.approx(1 - 0.75 * 0.159, abs=0.015)}
