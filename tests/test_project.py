"""The wheel, the layering of the packages, and the examples in the docs."""

import ast
import graphlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict

import pytest

import capsnets
from tests.helpers import QUICK, ROOT, read_json

PACKAGES = "capsnets", "datamodules", "experiments"


def test_the_wheel_is_whole_and_its_command_trains_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in *PACKAGES, "conf":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    (wheel,) = source.glob("dist/*.whl")
    assert {re.sub("^conf/", "experiments/conf/", name) for name in wanted} <= set(zipfile.ZipFile(wheel).namelist())

    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run(install, check=True, capture_output=True)
    (tmp_path / "elsewhere").mkdir()
    command = [site / "bin" / "capsnets", "model=cnn", *QUICK[1:], "trainer.max_steps=2", "logger=csv"]
    subprocess.run(command, cwd=tmp_path / "elsewhere", env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    (run,) = (tmp_path / "elsewhere").glob("outputs/*/*")
    assert read_json(run / "run.json")["commit"] is None  # so the wheel's code ran, and not the checkout's
    assert (run / "report.html").exists()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def imports_of(path):
    """Those inside functions count too, and so do those that only the type checker sees."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): set(imports_of(path))
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


@pytest.mark.parametrize(
    ("package", "above"), [("capsnets", {"experiments"}), ("datamodules", {"experiments", "capsnets"})]
)
def test_imports_go_one_way_and_only_experiments_knows_hydra_and_wandb(package, above):
    for module in (name for name in MODULES if name.startswith(package)):
        banned = {*above, "hydra", "omegaconf", "wandb"}
        if re.match(r"capsnets\.(routing|kernels|layers|models)", module):  # plain PyTorch
            banned |= {"lightning", "pydantic", "datamodules"}
        assert not banned & {name.partition(".")[0] for name in MODULES[module]}, module


@pytest.mark.parametrize("depth", [2, 9], ids=["subpackages", "modules"])
def test_there_is_no_import_cycle(depth):
    def unit(name):
        name = name if name in MODULES else name.rpartition(".")[0]
        return ".".join(name.split(".")[:depth])

    graph = defaultdict(set)
    for module, names in MODULES.items():
        graph[unit(module)] |= {unit(name) for name in names if name.startswith(PACKAGES)} - {unit(module)}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises at a cycle, and names it
    assert order.index(unit("capsnets.kernels.windows")) < order.index(unit("capsnets.layers.matrix"))


def test_few_modules_outside_targets_ask_for_the_kind_of_target():
    asks = re.compile(
        r"\b(are|has)_findings\b|(target|labels|label)[._]kind (==|!=|in)|"
        r"isinstance\([^)]*(Findings|Classes|Labels)\b|marks is (not )?None"
    )
    sources = (path for package in ("capsnets", "experiments") for path in (ROOT / package).rglob("*.py"))
    asking = {path.name for path in sources if path.parent.name != "targets" and asks.search(path.read_text())}
    assert len(asking) <= 5, asking


def test_only_one_package_looks_at_the_format_that_data_was_read_in():
    looks = re.compile(r"\.(read|split)_as\b(?![\"'])")
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    assert {path.parent.name for path in sources if looks.search(path.read_text())} == {"earlier"}


RELEASED = {
    "capsnets": "create_model list_models register_model load save Predictor explain layers routing uncertainty",
    "capsnets.module": "ClassifierModule",
    "capsnets.recipe": "Recipe",
    "datamodules": "read_image UnreadableImage ImageDataModule DataOptions Augmentation register_set Source",
    "experiments": "predict explain",
}


def test_released_names_stay():
    for module, names in RELEASED.items():
        assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []


def test_the_docs_list_the_public_interface_exactly():
    interface = (ROOT / "docs/extending.md").read_text().partition("## The public interface")[2]
    listed = re.findall(r"^\| `([\w.]+)` \| (.*) \|$", interface, re.MULTILINE)
    assert set(PACKAGES) <= dict(listed).keys()
    for name, text in listed:
        module, names = importlib.import_module(name), set(re.findall(r"`(\w+)`", text))
        assert all(hasattr(module, public) for public in names)
        exported = {
            public
            for public in getattr(module, "__all__", names)
            if public in names or f"{name}.{public}" not in dict(listed)
        }
        assert exported == names


def test_the_python_examples_run(tmp_path):
    (readme,) = python_blocks("README.md")
    assert len(readme.splitlines()) < 10
    script = "\n".join([readme, *python_blocks("docs/extending.md")])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.splitlines()[0]) > 0.85
    assert capsnets.Predictor.load(tmp_path / "digits.ckpt").is_calibrated
    assert result.stdout.count("torch.Size([8, 10])") == 2
