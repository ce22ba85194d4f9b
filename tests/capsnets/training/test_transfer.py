"""Training that starts from a checkpoint."""

import pytest
import torch
import yaml

import capsnets
from capsnets.formats.checkpoint import pack, read_checkpoint
from capsnets.training.transfer import start_from
from datamodules import DataOptions, ImageDataModule
from tests.capsnets.models.test_models import every_model, settled, small
from tests.helpers import IMAGE_MODELS, capsnets_cli, refusal

FEW = {"train_size": 64, "val_fraction": 0.04, "test_fraction": 0.05}


@every_model
def test_the_same_classes_keep_the_head_and_others_get_a_new_one(name):
    source = settled(small(name, classes=3))
    images = torch.rand(2, 1, 32, 32)
    same = small(name, classes=3).eval()
    start_from(same, pack(source))
    assert torch.equal(same(images), source(images))

    for classes in ["a", "b", "c"], ["a", "b"]:
        other = small(name, classes=len(classes)).eval()
        other.classes = classes
        head = [parameter.clone() for parameter in other.head.parameters()]
        start_from(other, pack(source))
        assert torch.equal(other.encode(images), source.encode(images))
        assert all(map(torch.equal, head, other.head.parameters()))


@pytest.mark.parametrize("name", sorted(set(IMAGE_MODELS) - {"multilane"}))
def test_a_grey_checkpoint_starts_a_colour_model_that_sees_grey_alike(name):
    source = settled(small(name))
    colour = small(name, channels=3).eval()
    start_from(colour, pack(source))
    images = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(colour.encode(images.expand(-1, 3, -1, -1)), source.encode(images), atol=1e-4, rtol=1e-4)


def test_another_shape_is_named():
    with pytest.raises(ValueError, match=r"made with widths=\[8, 8, 8, 16\]"):
        start_from(capsnets.create_model("cnn"), pack(small("cnn")))
    with pytest.raises(ValueError, match=r"data\.channels=1"):  # its texture codes are not linear in the channels
        start_from(small("multilane", channels=3), pack(small("multilane")))


def test_test_images_that_init_has_seen_are_left_out_and_remembered(tmp_path):
    quick = {"max_steps": 1, "samples": 2, "accelerator": "cpu", "enable_progress_bar": False}
    first = capsnets.fit("cnn", ImageDataModule(DataOptions()), **quick)
    first.save(tmp_path / "first.ckpt")
    assert (
        capsnets.fit(
            "cnn", ImageDataModule.of(first.training_data), init=tmp_path / "first.ckpt", **quick
        ).training_data.leaks
        == 0
    )
    second = capsnets.fit("cnn", ImageDataModule(DataOptions(split_seed=1)), init=tmp_path / "first.ckpt", **quick)
    assert set(second.training_data.leads_in("test")) < set(first.training_data.leads_in("test"))
    assert torch.isin(first.origin["seen_images"], second.origin["seen_images"]).all()


def test_the_command_takes_the_network_and_its_preset_from_the_checkpoint(tmp_path):
    source = settled(small("pretrained", classes=3, image_size=48, stage=2))
    capsnets.save(source, tmp_path / "source.ckpt")
    run = f"init={tmp_path}/source.ckpt", *(f"data.{key}={value}" for key, value in FEW.items())
    capsnets_cli(*run, "trainer.max_steps=1", "recipe.lr=1e-9", f"out={tmp_path}/run")
    trained = read_checkpoint(tmp_path / "run/checkpoints/best.ckpt")
    assert (trained["model"]["stage"], trained["model"]["image_size"], len(trained["classes"])) == (2, 48, 10)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["trainer"]["monitor"] == "last"
    for name, parameter in source.stem.named_parameters(prefix="model.stem"):
        torch.testing.assert_close(trained["state_dict"][name], parameter)
    assert "init is a checkpoint of pretrained" in refusal(*run, "model=cnn", f"out={tmp_path}/other")
