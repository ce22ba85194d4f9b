"""The links and the options of the manual, and the notebooks."""

import json
import re
from pathlib import Path

import pytest
from torch import nn

from capsnets.models.registry import default_options, list_models
from experiments.config.tree import defaults
from tests.helpers import ROOT, read_json

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *NOTEBOOKS]


def prose_of(page):
    if page.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in cells_of(page) if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def cells_of(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    def is_broken(name, anchor):
        target = page.parent / (name or page.name)
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    assert [link for link in links if is_broken(*link)] == []


def test_each_option_that_the_manual_names_exists():
    groups = {name: set(group) for name, group in defaults().items() if isinstance(group, dict) and group}
    groups["model"] |= {option for name in list_models() for option in default_options(name)}
    groups["study"] |= {"metrics", "predictions", "group_predictions", "comparisons", "predictor"}  # of a `Study`
    groups["model"].add("onnx")  # This is a file's name.
    prose = "\n".join(prose_of(page) for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(rf"[` ']({'|'.join(groups)})\.([a-z_0-9]+)(?=[=`.])", prose))
    assert len(named) > 100
    assert {f"{group}.{name}" for group, name in named if name not in groups[group]} == set()


def run_notebook(name, **parameters):
    """Returns its variables. The `parameters` replace those that its tagged cell sets."""
    variables = {}
    for cell in cells_of(ROOT / "notebooks" / name):
        if cell["cell_type"] == "code":
            assert (cell["outputs"], cell["execution_count"]) == ([], None)
            exec("".join(cell["source"]), variables)
        if "parameters" in cell["metadata"].get("tags", ()):
            assert parameters.keys() <= variables.keys()
            variables |= parameters
    return variables


def test_the_notebook_of_a_study_finds_the_patients_and_the_lesions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spots = nn.Sequential(nn.Conv2d(1, 4, 5), nn.BatchNorm2d(4), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    settings = {"folds": 2, "max_steps": 40, "batch_size": 8, "samples": 2}
    variables = run_notebook("study.ipynb", MODELS={"cnn": "cnn", "spots": spots}, SETTINGS=settings)
    metrics = read_json(Path("outputs/study/metrics.json"))
    assert (metrics["test/groups"], metrics["by/site/north/images"]) == (40, 40)
    assert metrics["test/macro_auroc"] > 0.9
    assert "difference/cnn/spots/accuracy" in metrics
    assert variables["answers"]["prediction"].tolist() == ["healthy", "lesion"] * 2


def test_the_notebook_of_a_routing_sets_it_against_its_controls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    overrides = ["trainer.max_steps=2", "data.train_size=64", "data.test_fraction=0.05", "data.val_fraction=0.05"]
    variables = run_notebook("routing.ipynb", SEEDS="0", OVERRIDES=overrides)
    assert variables["runs"]["test_nll"].nunique() == 3
    assert sorted(variables["paired"]["model"]) == ["routed (rule=uniform)", "routed (rule=vmg)"]
