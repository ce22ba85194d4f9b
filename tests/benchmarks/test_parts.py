"""The tasks and the intervals of benchmarks.parts."""

import numpy as np
import pytest
import torch

from benchmarks import parts


def test_training_shows_one_digit_and_testing_two_of_unlike_classes(monkeypatch):
    labels = torch.arange(40) % 4
    digits = ((labels + 1) / 4)[:, None, None, None].expand(-1, 1, 32, 32)  # a digit's brightness tells its class
    monkeypatch.setattr(parts, "_splits", lambda name: ((digits, labels), (digits, labels), np.arange(40)))
    task = parts.two_digits()

    def classes_by_side(images):
        return (4 * images.unflatten(-1, (2, 16)).amax((1, 2, 4))).round().long() - 1

    empty, shown = classes_by_side(task.train[0]).sort().values.T
    assert (empty == -1).all()
    assert torch.equal(shown, labels)
    assert torch.equal(classes_by_side(task.test), task.answers)
    assert (task.answers[:, 0] != task.answers[:, 1]).all()


def test_a_lead_of_one_seed_or_one_unit_is_not_certain():
    units = np.arange(200) // 20
    assert parts.lead_interval(np.ones((3, 200)), units) == pytest.approx([1, 1])
    assert parts.lead_interval(np.array([[3.0], [0], [0]]) * np.ones(200), units)[0] == 0
    assert parts.lead_interval(np.ones((3, 1)) * (units == 0), units)[0] == 0
