"""The typed configuration: its help, its identity, paths as typed, and settings that are never ignored."""

import shutil
import subprocess
import sys

import pytest
import yaml

import capsnets
from capsnets.formats.upgrade import upgrade_config
from capsnets.models.registry import option_help
from experiments.config.composing import as_tree, compose_with
from experiments.config.identity import differences, identity
from experiments.config.overrides import for_hydra
from experiments.config.tree import flatten, resolve, to_config, to_tree
from tests.capsnets.formats.test_formats import STORED
from tests.helpers import CNN, ROOT, capsnets_cli, read_csv, read_json, refusal, write_classes


def composed(*overrides):
    return resolve(as_tree(compose_with([for_hydra(text, False) for text in overrides])))


def test_the_papers_experiment_has_the_papers_algorithm():
    paper = composed("experiment=paper", "model=vmg")
    assert [paper["model"][key] for key in ("balanced", "iterations", "readout", "whiten")] == [False, 3, False, False]
    assert [paper["recipe"][key] for key in ("lr", "schedule", "spread", "matrix_muon")] == [0.001, "constant", 0.3, 0]
    assert composed("experiment=paper", "model=vb", "model.iterations=5")["model"]["balanced"] is False
    assert composed("as_published=true", "model.iterations=2")["model"]["iterations"] == 2
    assert composed()["model"]["balanced"]


def test_help_is_short_unless_more_is_asked_for(capsys):
    capsnets_cli("--help")
    text = capsys.readouterr().out
    assert sum(line.startswith("  ") and "=" in line.split()[0] for line in text.splitlines()) == 20
    assert all(said in text for said in ("study.folds=5", "--help all"))
    capsnets_cli("--help", "model=cnn")
    assert "model.dropout=0.1" in capsys.readouterr().out


def test_help_explains_every_key(capsys):
    capsnets_cli("--help", "all", "model=cnn")
    text = " ".join(capsys.readouterr().out.split())
    assert all(f" {key}=" in text for key in flatten(composed("model=cnn")))
    assert "model.dropout=0.1 The share of features" in text
    assert "trainer.accumulate_grad_batches=1 Batches in a step" in text
    assert "format1" not in text
    assert {key for name in capsnets.list_models() for key, help in option_help(name).items() if not help} == {
        "backend"
    }


def test_cfg_job_prints_the_models_own_values(capsys):
    capsnets_cli("model=vmg_pretrained", "data=covid", "model.priors.psi0=3", "--cfg", "job")
    tree = yaml.safe_load(capsys.readouterr().out)
    assert (tree["data"]["image_size"], tree["model"]["mirror"], tree["recipe"]["lr"]) == (224, False, 0.002)
    assert (tree["model"]["priors"]["psi0"], tree["model"]["priors"]["nu0"]) == (3, 17)


def test_a_typing_mistake_is_reported_without_importing_pytorch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import run; run.main()"
    result = subprocess.run([sys.executable, "-c", script, "data.rot=x"], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, "Did you mean data.root?" in result.stderr) == ("False\n", True)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.layout_version=1", "There is no option data.layout_version."),
        ("+data.reader_version=1", "There is no option data.reader_version."),
        ("data.batch_size=true", "data.batch_size must be a whole number, not True."),
        ("data.epochs=many", "data.epochs must be a whole number or 'auto', not 'many'."),
        ("uncertainty.sets=marginl", "not 'marginl'. Did you mean marginal?"),
        ("then=[evl]", "then must be 'eval', 'explain' or 'export', not 'evl'. Did you mean eval?"),
        ("eval=3", "eval is a group of options"),
        ("+recipe.epochs=3", "There is no option recipe.epochs."),
    ],
)
def test_a_wrong_value_is_named_in_one_line(override, said, tmp_path):
    message = refusal(override, f"out={tmp_path}")
    assert said in message
    assert "\n" not in message


def test_a_configuration_survives_its_file():
    config = to_config(composed("callbacks=early_stopping", "+trainer.min_epochs=2", "data.columns.label=dx"))
    assert (config.trainer.others, config.data.columns.label, config.recipe.lr) == ({"min_epochs": 2}, "dx", 0.02)
    assert to_tree(to_config(yaml.safe_load(yaml.safe_dump(to_tree(config))))) == to_tree(config)


def test_a_default_that_has_changed_does_not_part_a_command_from_its_stored_run():
    stored = upgrade_config(yaml.safe_load((STORED / "v1-stopped/config.yaml").read_text()))
    sizes = "data.train_size=48", "data.test_fraction=0.05", "data.val_fraction=0.05", "data.batch_size=8"
    command = *sizes, "uncertainty.samples=2", "model.widths=[4,1,2,2]", "trainer.max_epochs=4"
    assert (stored["data"]["near_copies"], composed()["data"]["near_copies"]) == (False, None)
    assert differences(stored, composed(*command), ()) == []
    assert differences(stored, composed(*command), {"uncertainty.sets"}) == ["uncertainty.sets"]
    assert identity(composed(*command, "trainer.accumulate_grad_batches=2")) != identity(composed(*command))
    assert identity(composed(*command, "trainer.threads=2", "logger=csv")) == identity(composed(*command))
    assert identity(composed("ood=noise", "recipe.lr=1")) == identity(composed("ood=[noise]", "recipe.lr=1.0"))


@pytest.mark.parametrize(
    ("name", "flags"), [("[run]", []), ("[run]", ["-m"]), ("a${x}b", ["-m"]), ("${", []), ("it's \\${here}", [])]
)
def test_a_path_is_taken_as_typed(trained, tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, tmp_path / f"in {name}")
    capsnets_cli(*flags, "task=report", f"input=in {name}", f"out={name}")
    assert {path.name for path in tmp_path.iterdir()} == {name, f"in {name}"}
    assert any((tmp_path / name).rglob("tables.md"))


def test_a_path_may_still_name_a_setting(trained, tmp_path):
    capsnets_cli("task=report", f"input={trained}", "seed=7", f"out={tmp_path}/${{seed}}")
    assert (tmp_path / "7/tables.md").exists()


def test_a_setting_that_a_task_does_not_use_is_named(trained, pictures, tmp_path, capsys):
    options = f"ckpt={trained}/checkpoints/best.ckpt", f"input={pictures}/left/patient-0.png"
    capsnets_cli("task=predict", *options, "recipe.lr=1", "data.image_size=64", "tuned=mnist", f"out={tmp_path}/a")
    warning = capsys.readouterr().err
    assert all(
        key in warning for key in ("recipe.lr", "data.image_size", "trainer.monitor", "data.augment.shift", "ood")
    )
    capsnets_cli("task=predict", *options, "uncertainty.coverage=0.8", f"out={tmp_path}/b")
    assert "ignored" not in capsys.readouterr().err


def test_a_presets_settings_reach_eval(tmp_path, pictures):
    data = "data=folder", f"data.root={pictures}"
    capsnets_cli(*CNN, *data, "data.val_fraction=0.3", "uncertainty.coverage=0.7", f"out={tmp_path}/run")
    (presets := tmp_path / "presets/experiment").mkdir(parents=True)
    (presets / "mine.yaml").write_text(
        "# @package _global_\nuncertainty: {coverage: 0.9}\ndata: {test_fraction: 0.1}\n"
    )
    options = "task=eval", f"ckpt={tmp_path}/run/checkpoints/best.ckpt", "eval.robustness_images=0", "ood=[]"
    capsnets_cli(*options, "experiment=mine", f"out={tmp_path}/eval", f"--config-dir={presets.parent}")
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["conformal/target"], metrics["test/images"] + metrics["excluded_as_leaks"]) == (0.9, 18)


def test_explain_measures_the_methods_that_are_named_for_input(trained, pictures, tmp_path):
    options = f"ckpt={trained}/checkpoints/best.ckpt", f"input={pictures}/left/patient-0.png"
    capsnets_cli("task=explain", *options, "explain.methods=[edges]", f"out={tmp_path}")
    assert [key for key in read_json(tmp_path / "metrics.json") if "/deletion" in key] == ["explain/edges/deletion_auc"]


def test_an_uncalibrated_checkpoint_is_calibrated_on_its_training_images_alone(trained, tmp_path):
    other = write_classes(tmp_path / "other", {"left": 9, "right <b>&": 9, "=top": 9}, seed=5)
    options = "task=eval", f"ckpt={trained}/checkpoints/last.ckpt", "eval.robustness_images=0", "uncertainty.samples=2"
    capsnets_cli(*options, f"out={tmp_path}/own")
    capsnets_cli(*options, "data=folder", f"data.root={other}", f"out={tmp_path}/elsewhere")
    own, elsewhere = (read_json(tmp_path / name / "metrics.json") for name in ("own", "elsewhere"))
    assert own["temperature"] == elsewhere["temperature"] != 1
    assert all(row["path"].startswith(str(other)) for row in read_csv(tmp_path / "elsewhere/predictions.csv"))

    capsnets_cli(*CNN[:2], "trainer.max_steps=1", "data=folder", f"data.root={other}", f"out={tmp_path}/run")
    shutil.rmtree(other)
    moved = write_classes(tmp_path / "third", {"left": 9, "right <b>&": 9, "=top": 9}, seed=6)
    last = f"ckpt={tmp_path}/run/checkpoints/last.ckpt"
    assert "no longer at" in refusal("task=eval", last, f"data.root={moved}", f"out={tmp_path}/no")


def test_predicting_imports_neither_lightning_nor_the_compiler(pictures, tmp_path):
    script = "import sys; from experiments.cli import main; main(); print(*sys.modules)"
    options = f"ckpt={STORED}/v1/checkpoints/best.ckpt", f"input={pictures}/left/patient-0.png", f"out={tmp_path}"
    command = [sys.executable, "-c", script, "task=predict", "logger=csv", *options]
    modules = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    assert "numba" in modules
    assert not {"lightning", "torch._dynamo", "torchmetrics", "matplotlib", "sklearn", "timm", "wandb"} & set(modules)
