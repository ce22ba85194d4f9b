"""Backbones, their weights, and how the models on them train. Every backbone here is tiny, with random weights."""

import logging
import shutil
import signal

import pytest
import timm
import torch
from lightning import Callback
from safetensors.torch import save_file

import capsnets
from capsnets.explain import attribute
from capsnets.explain.methods import METHODS
from capsnets.explain.trace import trace
from capsnets.formats.checkpoint import read_checkpoint
from capsnets.layers.backbone import Backbone
from capsnets.targets.classes import Classes
from capsnets.training.module import ClassifierModule
from capsnets.training.recipe import Recipe
from datamodules import Augmentation, DataOptions, ImageDataModule
from experiments.config.composing import as_tree, compose_with
from experiments.config.identity import differences
from experiments.config.tree import resolve, with_values
from tests.capsnets.models.test_models import settled, small
from tests.helpers import ON_BACKBONES, ROOT, capsnets_cli, read_csv, read_json

STORED = ROOT / "tests" / "stored" / "v2-pretrained"
QUIET = {"samples": 2, "accelerator": "cpu", "enable_progress_bar": False}


def digits(**options):
    return ImageDataModule(DataOptions(train_size=64, val_fraction=0.04, test_fraction=0.02, **options))


def weights_file(folder, backbone="test_resnet"):
    network = timm.create_model(backbone)
    save_file(network.state_dict(), folder / "model.safetensors")
    return network, folder / "model.safetensors"


def learning(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("backbone", "size", "stage", "grid"),
    [
        ("test_resnet", 64, None, 4),
        ("test_resnet", 64, 2, 8),
        ("test_convnext", 64, None, 4),
        ("test_efficientnet", 40, None, 3),
        ("test_vit", 40, None, 3),
        ("test_vit", 64, 1, 4),
    ],
)
def test_any_kind_of_backbone_gives_a_grid_and_learns_up_to_its_cut(backbone, size, stage, grid):
    stem = Backbone(backbone, 1, size, stage=stage, weights="random")
    features = stem(torch.rand(2, 1, size, size))
    assert features.shape == (2, stem.channels, grid, grid)
    features.square().sum().backward()
    assert learning(stem) == {name for name, parameter in stem.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_a_local_file_gives_timms_own_features_for_a_grey_image(tmp_path, backbone):
    network, file = weights_file(tmp_path, backbone)
    model = capsnets.create_model(
        "pretrained", image_size=160, backbone=backbone, weights=str(file), depths=1, grid=None
    ).eval()
    images = torch.rand(2, 1, 160, 160)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = network.eval().forward_intermediates((images - mean) / std, [model.stem.stage], intermediates_only=True)
    torch.testing.assert_close(model.encode(images), expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_right_file_loads_at_every_cut_whatever_its_classifier(tmp_path, backbone):
    network = timm.create_model(backbone, num_classes=3)
    state = {name: torch.full_like(tensor, 7) for name, tensor in network.state_dict().items()}
    torch.save(state | {"projection.weight": torch.ones(2)}, tmp_path / "tuned.pt")
    for stage in range(len(network.feature_info)):
        stem = Backbone(backbone, 1, 32, stage=stage, weights=str(tmp_path / "tuned.pt"))
        stem.load_pretrained()
        assert all(torch.allclose(tensor, torch.tensor(7.0)) for tensor in stem.network.parameters())


def state_of(backbone, keeps=lambda name: True, prefix="", **options):
    state = timm.create_model(backbone, **options).state_dict()
    return {prefix + name: tensor for name, tensor in state.items() if keeps(name)}


@pytest.mark.parametrize(
    ("backbone", "state", "said"),
    [
        ("test_resnet", lambda: state_of("test_vit"), r"lacks (\d+) of the \1 tensors"),
        ("test_efficientnet", lambda: state_of("test_convnext"), "lacks"),
        ("test_resnet", lambda: state_of("test_resnet", prefix="encoder."), "without the prefix 'encoder.'"),
        ("test_vit", lambda: state_of("test_vit", prefix="backbone."), "without the prefix 'backbone.'"),
        ("test_resnet", lambda: state_of("test_resnet", lambda name: "layer2" not in name), "such as layer2"),
        ("test_resnet", lambda: state_of("test_resnet", lambda name: "running" not in name), "running_mean"),
        ("test_vit", lambda: state_of("test_vit", lambda name: name != "pos_embed"), "lacks 1 of .* pos_embed"),
        ("test_vit", lambda: state_of("test_vit", depth=7), "layers that this network lacks, such as blocks.6"),
        ("test_resnet", lambda: state_of("test_resnet", layers=(1, 2, 1, 1)), "lacks, such as layer2.1"),
        ("test_vit", lambda: state_of("test_vit", embed_dim=32), "other shapes"),
    ],
)
def test_a_file_that_does_not_fit_the_backbone_is_refused(tmp_path, backbone, state, said):
    save_file(state(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"does not hold timm's weights for {backbone}: .*{said}.*model.backbone="):
        small("pretrained", backbone=backbone, weights=str(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("backbone", "grid", "stages", "cells"),
    [("test_vit", 16, [1, 2, 3], 10), ("test_vit", 5, [1, 2, 3], 5), ("test_resnet", 16, [1, 2, 3], 10)],
)
def test_the_head_reads_several_depths_normalised_and_on_one_grid(tmp_path, backbone, grid, stages, cells):
    network, file = weights_file(tmp_path, backbone)
    model = capsnets.create_model("pretrained", image_size=160, backbone=backbone, weights=str(file), grid=grid).eval()
    images = torch.rand(2, 1, 160, 160)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    maps = network.eval().forward_intermediates((images - mean) / std, stages, intermediates_only=True)
    normalised = [(own - own.mean(1, True)) / (own.var(1, correction=0, keepdim=True) + 1e-5).sqrt() for own in maps]
    expected = torch.cat([torch.nn.functional.adaptive_avg_pool2d(own, cells) for own in normalised], 1)
    torch.testing.assert_close(model.encode(images), expected, atol=1e-3, rtol=2e-3)


def test_each_type_of_primary_capsule_shares_one_activation_among_the_cells():
    model = settled(small("vmg_pretrained", image_size=64))
    activations = model.run(torch.rand(2, 1, 64, 64)).layers["primary"].activations
    assert activations.shape == (2, 4, 4, 8)
    torch.testing.assert_close(activations.sum((1, 2)), torch.ones(2, 8), atol=2e-3, rtol=0)


def test_models_share_no_weights_and_a_seed_decides_them_whatever_was_created_before(tmp_path):
    file = str(weights_file(tmp_path)[1])
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(capsnets.create_model("pretrained", image_size=48, backbone="test_resnet", weights=file))
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)
    assert not set(models[0].parameters()) & set(models[1].parameters())


def test_early_stages_of_pretrained_weights_do_not_learn(tmp_path):
    stem = Backbone("test_resnet", 1, 32, weights=str(weights_file(tmp_path)[1]))
    assert {name.split(".")[1] for name in learning(stem)} == {"layer2", "layer3"}


def test_a_checkpoint_loads_without_the_file_it_started_from(tmp_path):
    _, file = weights_file(tmp_path)
    model = settled(small("vmg_pretrained", weights=str(file)))
    capsnets.save(model, tmp_path / "model.ckpt")
    file.unlink()
    images = torch.rand(2, 1, 32, 32)
    assert torch.equal(capsnets.load(tmp_path / "model.ckpt")(images), model(images))


def test_weights_that_were_fetched_before_are_used_without_the_hub(tmp_path, monkeypatch):
    network, file = weights_file(tmp_path)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(file))
    model = small("pretrained", weights="published")
    assert torch.equal(model.stem.network.conv1[0].weight, network.conv1[0].weight)


def test_without_a_network_the_message_says_how_to_bring_the_weights(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    with pytest.raises(ValueError, match=r"timm/test_resnet.r160_in1k/resolve/main/model.safetensors.*weights=FILE"):
        small("pretrained", weights="published")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"backbone": "resnett18"}, "Did you mean resnet18"),
        ({"backbone": "resnet18.nothing"}, "resnet18.a1_in1k"),
        ({"stage": 9}, "stages 0 to 4"),
        ({"frozen": True}, "must be auto, all, or a number"),
        ({"grid": None}, "model.depths=1"),
        ({"weights": "absent.bin"}, "no file absent.bin"),
        ({"weights": __file__}, "does not hold timm's weights"),
    ],
)
def test_bad_options_are_named(options, said):
    with pytest.raises(ValueError, match=said):
        small("vmg_pretrained", **options)


def test_with_mirror_the_baseline_answers_an_image_and_its_mirror_image_alike():
    images = torch.rand(2, 1, 32, 32)
    for mirror in True, False:
        model = settled(small("pretrained", mirror=mirror))
        torch.nn.init.normal_(model.head[1].weight, std=0.01)
        assert torch.allclose(model(images), model(images.flip(-1)), atol=1e-5) == mirror


@pytest.mark.parametrize(("backbone", "rate"), [("test_resnet", 0.5), ("test_vit", 0.015)])
def test_a_backbone_learns_more_slowly_than_its_head_and_a_transformer_most(tmp_path, backbone, rate):
    model = small("pretrained", backbone=backbone, weights=str(weights_file(tmp_path, backbone)[1]))
    groups = Recipe(lr=1, stem_rate=0.5).optimizer(model).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert {rates[parameter] for parameter in model.stem.parameters()} == {rate}
    assert {rates[parameter] for parameter in model.head.parameters()} == {1}


def test_only_classes_beyond_the_imbalance_are_weighed_up():
    counts = torch.tensor([1000, 400, 10])
    labels = torch.arange(3).repeat_interleave(counts)
    shares = Recipe(imbalance=5).class_weights(Classes("abc"), labels, by_frequency=False) * counts
    torch.testing.assert_close(shares, torch.tensor([1000, 400, 200]) * 1410 / 1600)
    with pytest.raises(ValueError, match=r"recipe\.imbalance"):
        Recipe(imbalance=0.5)


def test_a_fit_sets_its_length_and_class_weights_by_the_set_and_keeps_the_last_weights():
    class Watch(Callback):
        def __init__(self):
            self.validated = []

        def on_validation_end(self, trainer, module):
            self.validated.append(trainer.current_epoch + 1)
            self.weights = module.class_weights

    watch = Watch()
    labels = (torch.arange(200) < 20).long()
    data = torch.rand(200, 1, 8, 8), labels
    model = small("pretrained", classes=2, image_size=8)
    predictor = capsnets.fit(model, data, batch_size=80, callbacks=[watch], **QUIET)
    assert predictor.origin["epoch"] == Recipe(epochs="auto").epochs_for(160) == 40
    assert watch.validated == [14, 28, 40]
    assert watch.weights[1] / watch.weights[0] == pytest.approx(9 / 5)


@pytest.mark.parametrize(("images", "learns"), [(9999, False), (10_000, True)])
def test_only_a_large_set_is_fine_tuned_by_default(tmp_path, images, learns):
    model = small("pretrained", weights=str(weights_file(tmp_path)[1]))
    assert not learning(model.stem)
    assert (Recipe.for_model("pretrained").finetuned_share(model, images) > 0) == learns


def test_fine_tuning_begins_when_the_head_has_learned_and_warms_up_again(tmp_path):
    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            changed = {name for name, value in model.stem.named_parameters() if not torch.equal(value, first[name])}
            steps.append(({name.split(".")[1] for name in changed}, trainer.optimizers[0].param_groups[0]["lr"]))

    steps = []
    model = small("vmg_pretrained", weights=str(weights_file(tmp_path)[1]))
    first = {name: value.clone() for name, value in model.stem.named_parameters()}
    recipe = Recipe.for_model("vmg_pretrained", finetune=0.5)
    capsnets.fit(model, digits(), recipe=recipe, max_steps=8, callbacks=[Watch()], **QUIET)
    stages, rates = zip(*steps, strict=True)
    assert stages == (set(),) * 4 + ({"layer2", "layer3"},) * 4
    assert rates[:4] == pytest.approx(rates[4:])


def test_fine_tuning_is_refused_where_no_backbone_waits_for_it():
    with pytest.raises(ValueError, match=r"recipe\.finetune is for"):
        capsnets.fit(small("pretrained", frozen="all"), digits(), recipe=Recipe(finetune=0.5), **QUIET)


def test_augmenting_for_a_frozen_backbone_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING):
        capsnets.fit(small("pretrained", frozen="all"), digits(augment=Augmentation(shift=1)), max_steps=1, **QUIET)
    assert "Without data.augment they are computed once" in caplog.text


@pytest.mark.parametrize("name", ON_BACKBONES)
def test_every_method_explains_them(name):
    model = settled(small(name, frozen="all", mirror=True))
    for method in set(METHODS) - ({"relevance_path"} if name == "pretrained" else set()):
        maps = attribute(model, torch.rand(2, 1, 32, 32), method=method)
        assert maps.shape == (2, 32, 32)
        assert maps.isfinite().all()


def test_a_votes_support_includes_what_it_adds_through_the_pose():
    model = settled(small("vmg_pretrained", classes=3))
    images = torch.rand(1, 1, 32, 32)
    torch.nn.init.zeros_(model.readout.weight)
    (before,) = trace(model, images)
    torch.nn.init.normal_(model.readout.weight)
    (link,) = trace(model, images)
    votes = link.votes[:, 0]
    weights = link.weights[:, 0].clone().requires_grad_()
    poses = (weights[..., None] * votes).sum(1) / (1 + weights.sum(1))[..., None]
    (slopes,) = torch.autograd.grad(model.readout(poses).sum() / model.log_sharpness.exp(), weights)
    gain = link.support.of(votes, weights) - before.support.of(votes, weights)
    torch.testing.assert_close(gain, slopes * weights, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("choice", ["recipe.finetune=0.6", "recipe.finetune=0.3", "experiment=frozen"])
def test_a_stopped_run_ends_like_an_unbroken_one_and_needs_no_file_of_weights(tmp_path, monkeypatch, choice):
    _, file = weights_file(tmp_path)
    run = [
        "model=vmg_pretrained",
        choice,
        "model.backbone=test_resnet",
        f"model.weights={file}",
        "data.image_size=32",
        "data.epochs=4",
    ]
    run += ["data.train_size=96", "data.test_fraction=0.02", "data.val_fraction=0.04", "uncertainty.samples=2"]
    capsnets_cli(*run, f"out={tmp_path}/whole")
    loss = ClassifierModule.loss

    def interrupted(module, *arguments):
        if module.global_step == 6:
            signal.raise_signal(signal.SIGTERM)
        return loss(module, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ClassifierModule, "loss", interrupted)
        with pytest.raises(SystemExit, match="143"):
            capsnets_cli(*run, f"out={tmp_path}/broken")
    monkeypatch.setattr("experiments.runs.stopping.Stopping.asked", False)
    file.unlink()
    capsnets_cli(f"resume={tmp_path}/broken")
    weights = [read_checkpoint(tmp_path / name / "checkpoints/best.ckpt")["state_dict"] for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert read_csv(tmp_path / "whole/metrics.csv") == read_csv(tmp_path / "broken/metrics.csv")


@pytest.mark.parametrize("pattern", ["sweep/*/checkpoints/best.ckpt", "pretrained.ckpt"])
def test_a_checkpoint_of_format_2_keeps_its_network_and_its_answers(pattern):
    (path,) = STORED.glob(pattern)
    ramp = torch.linspace(0, 1, 32 * 32).view(1, 1, 32, 32)
    predictor = capsnets.Predictor.load(path)
    expected = read_json(STORED / "answers.json")[predictor.name]
    assert capsnets.load(path)(ramp)[0].tolist() == pytest.approx(expected["logits"], abs=1e-3)
    assert predictor(ramp).probabilities[0].tolist() == pytest.approx(expected["probabilities"], abs=1e-3)
    assert predictor(ramp).ood_scores["density"].item() == pytest.approx(expected["density"], abs=1e-2)


def test_a_seed_that_joins_a_sweep_of_format_2_takes_its_network_and_recipe(tmp_path):
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    command = ["-m", "model=vmg_pretrained", "model.backbone=test_resnet", "model.stage=1", "model.weights=random"]
    command += ["data.image_size=32", "data.train_size=16", "data.batch_size=8", "data.test_fraction=0.01"]
    command += ["data.val_fraction=0.02", "uncertainty.samples=2", "trainer.max_steps=6"]
    capsnets_cli(*command, "seed=0,1", f"out={sweep}")
    stored, added = (read_checkpoint(path) for path in sorted(sweep.glob("*/checkpoints/best.ckpt")))
    assert added["model"] == stored["model"]
    recipe = added["recipe"]
    assert (recipe["lr"], recipe["stem_rate"], recipe["augment"]["rotate"]) == (0.005, 0.4, 12)


@pytest.mark.parametrize(("data", "size"), [("digits", 64), ("covid", 96)])
def test_the_command_of_a_format_2_run_still_finds_it_with_its_resnet(data, size):
    asked = resolve(as_tree(compose_with(["model=vmg_pretrained", f"data={data}", "out=x"])))
    earlier = {"model.backbone": "resnet18.a1_in1k", "model.frozen": None, "data.image_size": size, "started_in": 2}
    stored = with_values(asked, earlier)
    assert set(differences(stored, asked, ())) <= {"started_in"}
    assert "model.backbone" in differences(stored, asked, {"model.backbone"})
