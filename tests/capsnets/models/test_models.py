"""What must hold for every model in the registry."""

import copy
import json

import onnxruntime
import pytest
import torch
from lightning import Trainer

import capsnets
from capsnets.explain.trace import has_capsules, trace
from capsnets.formats import onnx as export
from capsnets.formats.upgrade import upgrade_checkpoint
from capsnets.layers.readout import PoseReadout
from capsnets.layers.whitening import WhiteningConv2d, whitening_matrix
from capsnets.models.published import as_published
from capsnets.models.registry import default_options
from capsnets.targets.classes import Classes
from capsnets.training.module import ClassifierModule
from capsnets.training.recipe import Recipe, total_kl
from datamodules import DataOptions, ImageDataModule
from datamodules.load.batch import Batch
from tests.helpers import IMAGE_MODELS, ON_BACKBONES, WITHOUT_CAPSULES, small_options

every_model = pytest.mark.parametrize("name", IMAGE_MODELS)


def small(name, channels=1, classes=10, **options):
    return capsnets.create_model(name, channels, classes, **{"image_size": 32} | small_options(name) | options)


def training_loss(model, images, labels, progress=0.5):
    return ClassifierModule(model, train_size=50_000).loss(Batch.of((images, labels)), progress)[0]


def settled(model):
    """With running statistics that fit its weights, as after training."""
    with torch.no_grad():
        for _ in range(3):
            model(torch.rand(8, model.input.channels, model.input.size, model.input.size))
    return model.eval()


@every_model
@pytest.mark.parametrize(("channels", "classes", "batch"), [(1, 10, 3), (3, 4, 1), (3, 2, 2)])
def test_every_parameter_gets_a_finite_gradient(name, channels, classes, batch):
    model, images = small(name, channels, classes), torch.rand(batch, channels, 32, 32)
    assert model(images).shape == (batch, classes)
    if name in ON_BACKBONES:  # a residual branch and the readout start at zero, which hides what lies behind them
        for parameter in model.parameters():
            parameter.data.add_(0.01)
    training_loss(model, images, torch.arange(batch) % classes).backward()
    for label, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), label
        assert batch < 3 or parameter.grad.any(), label


@every_model
def test_black_images_stay_finite(name):
    model = small(name)
    loss = training_loss(model, torch.zeros(2, 1, 32, 32), torch.tensor([0, 1]))
    loss.backward()
    assert all(tensor.isfinite().all() for tensor in (loss, *(p.grad for p in model.parameters())))


@every_model
def test_an_image_does_not_depend_on_its_batch(name):
    model, images = settled(small(name)), torch.rand(19, 1, 32, 32)
    together = model(images)
    assert together.std(0).min() > 0
    torch.testing.assert_close(model(images[17:18]), together[17:18], atol=1e-3, rtol=1e-4)


@every_model
def test_it_overfits_a_small_batch(name):
    model, images, labels = small(name, classes=4), torch.rand(8, 1, 32, 32), torch.arange(8) % 4
    recipe = Recipe.for_model(name)
    optimizer = recipe.optimizer(model)
    for step in range(80):
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate((step + 0.5) / 80)
        optimizer.zero_grad()
        training_loss(model, images, labels, step / 80).backward()
        optimizer.step()
    assert torch.equal(model.eval()(images).argmax(1), labels)


@every_model
def test_a_checkpoint_restores_it_exactly(name, tmp_path):
    model, images = settled(small(name, 3, 4, region="centre")), torch.rand(2, 3, 32, 32)
    model.classes = list("abcd")
    capsnets.save(model, tmp_path / "model.ckpt")
    restored = capsnets.load(tmp_path / "model.ckpt")
    assert torch.equal(restored(images), model(images))
    assert restored.classes == list("abcd")


@every_model
@pytest.mark.parametrize("size", [28, 45, 224])
def test_other_image_sizes_cost_routing_no_more(name, size):
    model = small(name, image_size=size)
    training_loss(model, torch.rand(2, 1, size, size), torch.tensor([0, 1])).backward()
    output = model.eval().run(torch.rand(2, 1, size, size))
    assert all(parts[0].shape[1] <= 20 for parts in output.layers.values())


@pytest.mark.parametrize("name", [name for name in IMAGE_MODELS if name not in WITHOUT_CAPSULES])
def test_uniform_coupling_treats_all_parents_alike_and_routing_does_not(name):
    for uniform in True, False:
        model = settled(small(name, uniform_coupling=uniform))
        assert has_capsules(model)
        alike = all(link.weights.std(-1).max() < 1e-7 for link in trace(model, torch.rand(2, 1, 32, 32)))
        assert alike == uniform


@pytest.mark.parametrize("name", [name for name in IMAGE_MODELS if "backend" in default_options(name)])
def test_a_whole_network_on_the_kernel_matches_the_float64_reference(name):
    options = {"posterior": False} if "posterior" in default_options(name) else {}
    options |= {"grid": None, "depths": 1} if "grid" in default_options(name) else {}  # a grid is rounded to 16 bits
    model, images, labels = small(name, backend="numba", **options), torch.rand(33, 1, 32, 32), torch.arange(33) % 10
    if name == "vmg_pretrained":  # its first poses are so alike that float32 cannot tell their scores apart
        torch.nn.init.normal_(model.primary.poses.weight, std=0.3)
    reference = small(name, backend="reference", **options).double()
    reference.load_state_dict(copy.deepcopy(model.state_dict()))
    results = []
    for network, inputs in (model, images), (reference, images.double()):
        torch.manual_seed(0)  # attention trains on random cells
        logits = network(inputs)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        results.append((logits, torch.cat([parameter.grad.flatten() for parameter in network.parameters()])))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@every_model
def test_onnx_matches_pytorch_at_two_batch_sizes(name):
    model = settled(small(name, classes=3))
    model.classes = ["é", "b", "c"]
    session = onnxruntime.InferenceSession(export.to_onnx(model, temperature=1.5))
    for batch in 1, 5:
        images = torch.rand(batch, 1, 32, 32)
        logits = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
        torch.testing.assert_close(logits, model(images), atol=2e-3, rtol=1e-3)
    facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["classes"], facts["temperature"]) == (model.classes, 1.5)


def test_the_series_for_onnx_match_pytorchs_functions():
    x = torch.logspace(-2, 4, 200)

    class Functions(torch.nn.Module):
        def forward(self, x):
            return x.digamma(), x.lgamma(), torch.special.entr(x - x[0])

    graph = export.trace(Functions(), {"x": (x, 0)}, ["digamma", "lgamma", "entropy"])
    actual = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x.numpy()})
    expected = [exact.float() for exact in Functions()(x.double())]
    torch.testing.assert_close(list(map(torch.from_numpy, actual)), expected, atol=4e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "count", "tolerance"),
    [
        ("vmg", {"posterior": False, "readout": False, "stem_kernel": 2}, 17_600, 0.01),
        ("vb", {}, 68_404, 0.01),
        ("dynamic", {"image_size": 28}, 8_200_000, 0.01),
        ("multilane", {}, 4_100_000, 0.1),
        ("multilane", {"in_channels": 3}, 4_100_000, 0.1),
        ("multilane", {"num_classes": 4}, 3_700_000, 0.1),
        ("cnn", {}, 17_600, 0.1),
    ],
)
def test_parameter_counts(name, options, count, tolerance):
    assert capsnets.create_model(name, **options).count_parameters() == pytest.approx(count, rel=tolerance)


@pytest.mark.parametrize(("channels", "classes", "size"), [(1, 10, 32), (3, 10, 32), (1, 4, 64)])
def test_vmg_plus_keeps_to_its_budget_with_a_posterior(channels, classes, size):
    model = capsnets.create_model("vmg_plus", channels, classes, image_size=size)
    assert model.count_parameters() <= 50_000
    assert total_kl(model) > 0


@pytest.mark.parametrize("size", [8, 28, 32, 45, 224])
def test_the_control_without_capsules_has_the_same_stem(size):
    control, model = (small("vmg_plus", capsules=capsules, image_size=size) for capsules in (False, True))
    control.stem.load_state_dict(model.stem.state_dict())
    assert not has_capsules(control)
    assert control(torch.rand(2, 1, size, size)).shape == model(torch.rand(2, 1, size, size)).shape == (2, 10)


@pytest.mark.parametrize(
    "options", [{"covariance": "full"}, {"activation": "elbo"}, {"activation": "entropy"}, {"decoder": True}]
)
def test_vmgs_options_train(options):
    model = small("vmg", **options)
    training_loss(model, torch.rand(3, 1, 32, 32), torch.arange(3)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("region", "seen"), [("border", [True, False]), ("centre", [False, True])])
def test_a_region_hides_the_rest(region, seen):
    model, images = settled(small("cnn", region=region)), torch.rand(1, 1, 32, 32).repeat(3, 1, 1, 1)
    images[1, 0, 3], images[2, 0, 4:28, 4:28] = 1, 1
    logits = model(images)
    assert [not torch.allclose(other, logits[0]) for other in logits[1:]] == seen


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("vgm", {}, "must be one of"),
        ("vmg", {"width": 3}, "Did you mean widths"),
        ("vmg", {"widths": (32, 4)}, "must be 4 numbers"),
        ("vmg", {"image_size": 10}, "at least 16"),
        ("cnn", {"noise": -0.1}, "noise must be"),
        ("vmg", {"priors": {"nu0": 3}}, "above 15"),
        ("vmg", {"posterior": "no"}, "true or false"),
        ("cnn", {"backend": "numba"}, "no fused kernel"),
    ],
)
def test_bad_options_are_named(name, options, said):
    with pytest.raises(ValueError, match=said):
        capsnets.create_model(name, **options)


def test_bad_images_are_named():
    with pytest.raises(ValueError, match=r"\[batch, 1, 32, 32\]"):
        small("vmg")(torch.rand(2, 3, 32, 32))


def test_the_modules_work_under_a_users_own_trainer(tmp_path):
    data = ImageDataModule(DataOptions(name="digits", class_weighting=True))
    train = data.subset("train")
    weights = Recipe().class_weights(Classes(data.classes), train.labels, by_frequency=True)
    module = ClassifierModule(small("cnn"), Recipe(lr=0.01), train.size, weights)
    trainer = Trainer(
        accelerator="cpu", max_epochs=4, default_root_dir=tmp_path, logger=False, enable_progress_bar=False
    )
    trainer.fit(module, datamodule=data)
    (scores,) = trainer.test(module, datamodule=data, verbose=False)
    assert scores["test/accuracy"] > 0.8
    assert {"test/balanced_accuracy", "test/sensitivity/7", "test/nll", "test/ece"} <= scores.keys()
    images = torch.rand(2, 1, 32, 32)
    assert torch.equal(capsnets.load(trainer.checkpoint_callback.best_model_path)(images), module.eval()(images))


@torch.no_grad()
def first_parents(name, **options):
    torch.manual_seed(0)
    model = small(name, **options)
    layer = [*model.hidden, model.head][0]
    return layer.route(model.primary(model.encode(torch.rand(8, 1, 32, 32))))[0]


@pytest.mark.parametrize("name", ["vmg", "vmg_plus", "vmg_pretrained", "vb"])
def test_routing_settles_by_default_and_no_parent_takes_every_child(name, caplog):
    settled, later = (first_parents(name, iterations=count).mass for count in (9, 10))
    torch.testing.assert_close(later, settled, rtol=1e-3, atol=1e-4)
    assert (later.amax(1) < 1.5 * later.mean(1)).all()
    assert not caplog.messages


def test_the_papers_rule_collapses_and_says_the_cure(caplog):
    mass = first_parents("vmg", iterations=8, balanced=False).mass
    assert (mass.amax(1) / mass.sum(1)).mean() > 0.8
    assert "model.balanced=true" in caplog.messages[0]


@pytest.mark.parametrize("option", [{"iterations": 5}, {"priors": {"psi0": 1}}, {"init_scale": 0.1}])
def test_the_control_without_capsules_refuses_routing_options_but_opens_a_stored_one(option):
    with pytest.raises(ValueError, match=f"nothing uses {next(iter(option))}"):
        small("vmg_plus", capsules=False, **option)
    stored = {"format_version": 4, "model": small("vmg_plus", capsules=False).spec | option}
    assert not has_capsules(capsnets.create_model(**upgrade_checkpoint(stored)["model"]))


def test_the_spread_loss_alone_teaches_the_readout():
    model = small("vmg")
    module = ClassifierModule(model, Recipe(nll=0, spread=1), train_size=100)
    module.loss(Batch.of((torch.rand(4, 1, 32, 32), torch.arange(4))), 0.5)[0].backward()
    assert model.readout.weight.grad.any()


def test_whitening_evens_out_the_variance_of_patches():
    from sklearn.datasets import load_digits

    images = torch.nn.functional.interpolate(torch.tensor(load_digits().images[:50, None]), 32, mode="bilinear")
    patches = torch.nn.functional.unfold(images, 2, stride=2).mT.flatten(0, 1)
    before, after = (torch.linalg.eigvalsh(own.T.cov()) for own in (patches, patches @ whitening_matrix(1, 2)))
    assert before[-1] / before[-2] > 20
    assert after[-1] / after[-2] < 3


@pytest.mark.parametrize("name", ["vmg", "cnn"])
def test_pixel_noise_reaches_the_first_convolution_only_in_training(name):
    model, images, seen = small(name), torch.rand(200, 1, 32, 32), []
    model.stem[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] - images))
    model.encode(images)
    model.eval().encode(images)
    deviations = seen[0].std((1, 2, 3))
    assert deviations.min() < 0.004
    assert 0.036 < deviations.max() < 0.044
    assert not seen[1].any()


def test_whitening_amplifies_the_noise_that_training_shows_far_less():
    def noise_against_brightness(noise):
        gains = torch.linalg.eigvalsh(small("vmg", noise=noise).stem[0][0].whitening)
        return gains[-1] / gains[0]

    assert noise_against_brightness(0.04) < noise_against_brightness(0.0) / 3


@pytest.mark.parametrize("name", ["vmg", "cnn"])
def test_as_published_leaves_none_of_our_additions(name):
    settings = [(*key.split("."), value) for key, value in as_published(name).items()]
    options, changes = ({key: value for group, key, value in settings if group == kind} for kind in ("model", "recipe"))
    model = capsnets.create_model(name, **options)
    assert model.count_parameters() == {"vmg": 18_605, "cnn": 17_178}[name]
    assert not any(isinstance(layer, WhiteningConv2d | PoseReadout) for layer in model.modules())
    images = torch.rand(4, 1, 32, 32)
    assert torch.equal(model.encode(images), model.encode(images))
    assert type(Recipe.for_model(name, **changes).optimizer(model)) is torch.optim.AdamW


def test_muon_takes_the_same_steps_under_a_gradient_scaler_and_skips_an_overflow():
    def weights(scaler, factors):
        torch.manual_seed(0)
        model, images = small("cnn", dropout=0.0, noise=0.0), torch.rand(4, 1, 32, 32)
        optimizer = Recipe.for_model("cnn").optimizer(model)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(factor * model(images).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return list(model.parameters())

    expected = weights(torch.amp.GradScaler("cpu", enabled=False), [1, 1])
    torch.testing.assert_close(weights(torch.amp.GradScaler("cpu"), [1, torch.inf, 1]), expected)
