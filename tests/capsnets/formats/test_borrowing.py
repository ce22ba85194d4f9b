"""Checkpoints that leave their tensors in other checkpoints."""

import pytest
import torch

from capsnets.formats.checkpoint import read_checkpoint, store_once, write_checkpoint
from capsnets.formats.upgrade import FORMAT_VERSION


def test_a_group_keeps_once_what_the_final_checkpoint_lacks(tmp_path):
    in_final, in_group, first, second = (torch.randn(20_000) for _ in range(4))
    weights = {
        "final": {"a": in_final},
        "one/fold": {"a": in_final, "b": in_group, "c": first},
        "two/fold": {"a": in_final.view(2, -1), "b": in_group, "c": second},
    }
    for name, tensors in weights.items():
        content = {"format_version": FORMAT_VERSION, "model": {}, "classes": [], "state_dict": tensors}
        write_checkpoint(content, tmp_path / name)
    for _ in range(2):  # A study that is resumed does it again.
        store_once(tmp_path / "final", [[tmp_path / "one/fold", tmp_path / "two/fold"]])
    assert [(tmp_path / name).stat().st_size // first.nbytes for name in weights] == [1, 2, 2]
    for name, tensors in weights.items():
        torch.testing.assert_close(read_checkpoint(tmp_path / name)["state_dict"], tensors, atol=0, rtol=0)

    write_checkpoint(content | {"state_dict": {"a": in_final + 1}}, tmp_path / "final")
    with pytest.raises(ValueError, match=r"\.\./final, which is missing or has changed"):
        read_checkpoint(tmp_path / "one/fold")
