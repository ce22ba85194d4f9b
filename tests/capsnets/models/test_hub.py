"""Backbones from the hub. A folder stands in for it."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

import capsnets
from capsnets.formats.checkpoint import pack, restore_model
from capsnets.layers import backbone
from capsnets.layers.backbone_weights import read_weights
from capsnets.models.pretrained import BACKBONE
from tests.capsnets.models.test_models import small

NAME = "hf-hub:lab/scans@v2"
CONFIG = {
    "architecture": "test_vit",
    "model_args": {"depth": 3, "act_layer": "relu"},
    "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.4, 0.4], "classifier": "head"},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The snapshot of a repository, the network in it, and the downloads that were asked for."""
    snapshot, asked = tmp_path / "c0ffee", []
    snapshot.mkdir()
    network = timm.create_model("test_vit", **CONFIG["model_args"])
    save_file(network.state_dict(), snapshot / "model.safetensors")
    (snapshot / "config.json").write_text(json.dumps(CONFIG))

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return str((snapshot / file).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return snapshot, network, asked


def from_hub(name=NAME):
    return small("pretrained", backbone=name, weights="published").eval()


def test_a_hubs_network_is_built_as_described_and_its_checkpoint_needs_no_hub(hub, tmp_path):
    _, network, asked = hub
    model, images = from_hub(), torch.rand(2, 1, 32, 32)
    assert asked == [("lab/scans", "config.json", "v2"), ("lab/scans", "model.safetensors", "c0ffee")]
    block = model.stem.network.model.blocks[0]
    assert torch.equal(block.mlp.fc1.weight, network.blocks[0].mlp.fc1.weight)
    assert isinstance(block.mlp.act, torch.nn.ReLU)
    assert model.stem.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])

    capsnets.save(model, tmp_path / "model.ckpt")
    backbone._template.cache_clear()
    backbone._stage_strides.cache_clear()
    loaded = restore_model(pack(capsnets.load(tmp_path / "model.ckpt")))
    assert torch.equal(loaded(images), model(images))
    assert loaded.spec == model.spec
    assert len(asked) == 2


def test_weights_in_pytorchs_format_are_read_too(hub):
    snapshot, network, _ = hub
    (snapshot / "model.safetensors").unlink()
    torch.save(network.state_dict(), snapshot / "pytorch_model.bin")
    assert torch.equal(from_hub().stem.network.model.cls_token, network.cls_token)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (None, "do not fit"),
        ({"model_args": {"pretrained": True}}, "sets pretrained"),
        ({"architecture": "hf-hub:lab/other"}, "which timm lacks"),
    ],
)
def test_an_altered_checkpoint_fetches_nothing(hub, change, said):
    checkpoint = pack(from_hub())
    described = checkpoint.pop("hub_network")
    if change:
        checkpoint["hub_network"] = described | {"config": json.dumps(CONFIG | change)}
    with pytest.raises(ValueError, match=said):
        restore_model(checkpoint)
    assert len(hub[2]) == 2


def test_mistakes_are_named(hub):
    with pytest.raises(ValueError, match="hf-hub:OWNER/NAME@REVISION"):
        from_hub("hf-hub:scans")
    (hub[0] / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(ValueError, match="not in timm's format"):
        from_hub()
    (hub[0] / "config.json").unlink()
    with pytest.raises(ValueError, match=r"Could not download config\.json.*hf auth login"):
        from_hub()


def test_the_default_backbone_is_fetched_at_one_commit(monkeypatch):
    def build(pretrained, pretrained_cfg_overlay):
        asked.append(pretrained_cfg_overlay["hf_hub_id"].partition("@")[2])
        return torch.nn.Identity()

    asked = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *where: asked.append(where[-1]))
    read_weights(build, BACKBONE, "published")
    assert asked == ["4610ca143709d58a633b6397a74412c2c3842454"] * 2
