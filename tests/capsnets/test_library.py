"""The whole job from Python: the same recipes, data path and study as on the command line."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import capsnets
import experiments
from capsnets.evaluation import read_predictions
from capsnets.models import registry
from datamodules import Augmentation, DataOptions, ImageDataModule
from datamodules.load.unfamiliar import load_unfamiliar
from datamodules.tables import row_table
from tests.experiments.tasks.test_study import write_scans
from tests.helpers import CNN, IMAGE_MODELS, capsnets_cli, read_csv, read_json, small_options, write_classes

QUICK = {"max_steps": 2, "samples": 2}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    write_scans(root := tmp_path_factory.mktemp("library") / "scans")
    return root


@pytest.fixture(scope="module")
def predictor(scans):
    return capsnets.fit("cnn", scans, max_steps=40, batch_size=8, samples=2)


@pytest.fixture
def shrink(monkeypatch):
    """Makes a model small by its defaults, so that it can still be asked for by name alone."""

    def shrink(name):
        options = registry.default_options(name) | small_options(name)
        for module in "capsnets.models.registry", "capsnets.training.spec":
            monkeypatch.setattr(f"{module}.default_options", lambda _: dict(options))

    return shrink


def weights(predictor):
    return predictor.models[0].state_dict()


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_the_same_seed_gives_the_same_weights_from_python_and_the_command_line(name, shrink, tmp_path, monkeypatch):
    shrink(name)
    monkeypatch.setattr("experiments.tasks.train.conclude", lambda *_: None)
    root = write_classes(tmp_path / "scans", {"a": 12, "b": 12})
    capsnets_cli(
        f"model={name}", "data=folder", f"data.root={root}", "seed=5", "trainer.max_steps=2", f"out={tmp_path}/run"
    )
    by_command = capsnets.Predictor.load(tmp_path / "run/checkpoints/best.ckpt")
    by_call = capsnets.fit(name, root, seed=5, **QUICK)
    torch.testing.assert_close(weights(by_call), weights(by_command), atol=0, rtol=0)
    assert by_call.models[0].spec == by_command.models[0].spec
    assert by_call.origin["recipe"] == by_command.origin["recipe"]
    assert by_call.input.size == (224 if "pretrained" in name else 32)
    assert (by_call.origin["recipe"]["augment"]["blur"] > 0) == ("pretrained" not in name)


def test_the_data_comes_before_the_recipe_and_that_before_the_models_own():
    own = capsnets.Recipe.for_model("vmg_pretrained")
    thumbnails = DataOptions(name="breastmnist")
    assert (own.completed("vmg_pretrained", thumbnails).image_size, own.image_size) == (196, 224)
    larger = capsnets.Recipe.for_model("vmg_pretrained", image_size=128, augment=Augmentation(shift=2))
    completed = larger.completed("vmg_pretrained", thumbnails)
    assert (completed.image_size, completed.augment, completed.monitor) == (128, Augmentation(shift=2), "last")
    assert larger.completed("vmg_pretrained", DataOptions(image_size=40)).image_size == 40
    assert capsnets.Recipe(lr=0.1).completed("vmg", DataOptions(name="digits")).epochs == 16


def test_every_form_of_the_same_images_gives_the_same_weights(scans, monkeypatch):
    monkeypatch.chdir(scans.parent)
    table = pd.read_csv(scans / "labels.csv")
    images = np.stack([np.asarray(Image.open(scans / name)) for name in table["file"]])
    dataset = TensorDataset(
        torch.from_numpy(images)[:, None] / 255, torch.tensor(table["diagnosis"] == "malignant").long()
    )
    dataset.classes = ["benign", "malignant"]
    forms = [
        scans / "labels.csv",
        table.assign(file="scans/" + table["file"]),
        ImageDataModule(DataOptions(root=scans), data=table),
        ImageDataModule(data=(images, table["diagnosis"]), groups=table["patient"]),
        ImageDataModule(data=dataset, groups=table["patient"]),
    ]
    expected = weights(capsnets.fit("cnn", "scans", **QUICK))
    for form in forms:
        torch.testing.assert_close(weights(capsnets.fit("cnn", form, **QUICK)), expected, atol=0, rtol=0)


def test_copies_among_arrays_stay_on_one_side():
    images = np.random.default_rng(0).integers(256, size=(30, 16, 16), dtype=np.uint8).repeat(3, axis=0)
    manifest = row_table(ImageDataModule(data=(images, np.arange(90) // 3 % 2)).split())
    assert manifest.groupby(np.arange(90) // 3)["split"].nunique().max() == 1


def test_predict_takes_every_form(predictor, scans):
    table = predictor.predict(scans)
    assert len(table) == 96
    files = list(table["path"][:3])
    images = np.stack([np.asarray(Image.open(file)) for file in files])
    for form in (
        files,
        (path for path in files),
        pd.DataFrame({"age": [1, 2, 3], "scan": files}),
        images,
        torch.from_numpy(images)[:, None] / 255,
        list(map(Image.open, files)),
        (images, ["a", "b", "c"]),
        TensorDataset(torch.from_numpy(images), torch.zeros(3)),
    ):
        assert predictor.predict(form)["p_benign"].tolist() == pytest.approx(table["p_benign"][:3].tolist(), abs=1e-5)
    for one in files[0], images[0], Image.open(files[0]):
        assert predictor.predict(one)["p_benign"].tolist() == pytest.approx([table["p_benign"][0]], abs=1e-5)
    assert predictor(files[0]).probabilities[0, 0] == pytest.approx(table["p_benign"][0], abs=1e-5)
    assert predictor.predict(scans / "labels.csv")["path"].tolist() == table["path"].tolist()
    assert len(predictor.predict(ImageDataModule.of(predictor.training_data))) == len(
        predictor.training_data.leads_in("test")
    )


def test_predict_has_the_columns_and_answers_of_the_command_line(predictor, scans, tmp_path):
    predictor.save(tmp_path / "model.ckpt")
    capsnets_cli("task=predict", f"ckpt={tmp_path}/model.ckpt", f"input={scans}/labels.csv", f"out={tmp_path}/run")
    stored, table = read_predictions(tmp_path / "run/predictions.csv"), predictor.predict(scans)
    assert list(stored) == list(table)
    assert stored["confidence"].tolist() == pytest.approx(table["confidence"].tolist())


def test_masks_are_neither_predicted_nor_taken_for_unfamiliar_images(predictor, scans, tmp_path):
    for name in "0000", "0001":
        Image.open(scans / f"{name}.png").save(tmp_path / f"{name}.png")
        Image.new("1", (40, 40)).save(tmp_path / f"{name}_mask.png")
    assert [path[-8:] for path in predictor.predict(tmp_path)["path"]] == ["0000.png", "0001.png"]
    assert load_unfamiliar([str(tmp_path)], predictor.training_data, 10, None)[tmp_path.name].size == 2


def test_an_explanation_shows_itself_and_points_at_the_square(predictor, scans, tmp_path):
    maps = predictor.explain([scans / "0000.png", scans / "0004.png"])
    assert maps.targets == ["malignant", "benign"]
    assert [int(heat.argmax()) % 32 > 16 for heat in maps.heatmaps] == [True, False]
    assert maps._repr_png_().startswith(b"\x89PNG")
    (tmp_path / "bad.png").write_bytes(b"no picture")
    with pytest.raises(ValueError, match=r"bad\.png cannot be read"):
        predictor.explain(tmp_path / "bad.png")


def test_evaluate_scores_its_own_folders_test_images_and_all_of_another(predictor, scans, tmp_path):
    own = capsnets.evaluate(predictor, scans, by="site")
    assert set(own.predictions["split"]) == {"test"}
    assert own.metrics["test/images"] == len(predictor.training_data.leads_in("test"))
    other = write_classes(tmp_path / "other", {"Benign": 9, "cancer": 9}, seed=7)
    result = capsnets.evaluate(predictor, other, class_map={"cancer": "malignant"})
    assert (result.metrics["test/images"], result.metrics["internal/accuracy"]) == (18, own.metrics["test/accuracy"])
    assert f"{result.metrics['test/accuracy']:.3f} (" in result._repr_html_()
    assert "External validation" in experiments.report(result, tmp_path / "report").read_text()
    with pytest.raises(ValueError, match="already holds"):
        experiments.report(result, tmp_path / "report")


def test_a_study_from_python_is_the_command_lines(scans, tmp_path):
    options = (
        "study.models=[cnn,vmg_plus]",
        "study.folds=2",
        "trainer.max_steps=2",
        "uncertainty.samples=2",
        "eval.by=site",
    )
    capsnets_cli("task=study", "data=folder", f"data.root={scans}", *options, "seed=1", f"out={tmp_path}/command")
    study = capsnets.cross_validate(["cnn", "vmg_plus"], scans, folds=2, by=["site"], seed=1, **QUICK)
    experiments.report(study, tmp_path / "call")
    call, command = (tmp_path / name for name in ("call", "command"))
    assert read_json(call / "metrics.json") == pytest.approx(read_json(command / "metrics.json"), abs=1e-5)
    for name in "splits.csv", "tables/comparison.csv", "tables/subgroups.csv":
        assert read_csv(call / name) == read_csv(command / name)
    assert (call / "methods.txt").read_text() == (command / "methods.txt").read_text()
    stored = capsnets.Predictor.load(command / "checkpoints/best.ckpt")
    torch.testing.assert_close(weights(study.predictor), weights(stored), atol=0, rtol=0)
    assert (len(study.predictions), set(study.comparisons["second"])) == (192, {"vmg_plus"})
    assert "vmg_plus" in study._repr_html_()


def test_a_study_takes_arrays_and_models_with_options(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    narrow = capsnets.create_model("cnn", num_classes=2, widths=[2, 2, 2, 2], image_size=16)
    before = {name: value.clone() for name, value in narrow.state_dict().items()}
    study = capsnets.cross_validate({"narrow": narrow}, (images, np.arange(40) % 2), folds=2, **QUICK)
    assert sorted(study.predictions["path"]) == sorted(f"image {row}" for row in range(40))
    torch.testing.assert_close(narrow.state_dict(), before)
    assert "narrow" in experiments.report(study, tmp_path).read_text()


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_study_shows_one_bar_for_all_its_fits(monkeypatch, capsys, is_shown):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)  # A bar shows only if the work is long.
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    hidden = {} if is_shown else {"enable_progress_bar": False}
    capsnets.cross_validate("cnn", (images, np.arange(40) % 2), folds=2, **QUICK, **hidden)
    shown = capsys.readouterr().err
    assert ("Study: 100%" in shown, "Training:" in shown) == (is_shown, False)


def test_the_packages_list_their_names():
    assert {"fit", "evaluate", "cross_validate", "Predictor", "explain"} <= set(dir(capsnets))
    assert "report" in dir(experiments)


@pytest.mark.parametrize(("batches", "mode"), [(1, "reduce-overhead"), (2, "default")])
def test_compiling_uses_no_cuda_graph_while_gradients_accumulate(tmp_path, monkeypatch, batches, mode):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode, **_: modes.append(mode) or function)
    options = "trainer.compile=true", f"trainer.accumulate_grad_batches={batches}", "trainer.max_steps=1"
    capsnets_cli(*CNN[:-1], *options, f"out={tmp_path}")
    assert modes == [mode]
