"""The tables that test the papers' claims."""

from itertools import product

import pandas as pd

from benchmarks.ledger_rows import Rows
from benchmarks.records import RESULTS
from benchmarks.tables import Lines
from experiments.reports import paper

_SETS = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10", "covid": "X-rays"}
_MODELS = "vmg", "cnn", "vb", "em", "multilane", "dynamic"
_CONTROLS = ("uniform_coupling=true", "Uniform coupling"), ("capsules=false", "No capsules")
_ABLATIONS = {
    "": "None",
    "uniform_coupling=true": "Uniform coupling",
    "iterations=5": "Five iterations",
    "covariance=full": "Full covariance",
    "posterior=false": "No weight posterior",
    "data.train_size=5000": "5,000 training images",
    "data.train_size=500": "500 training images",
}


def _reported(model: str, data: str, field: str = "accuracy") -> str:
    return paper.reported(model, {}, data, field)


def paper_protocol(runs: Rows) -> Lines:
    yield ["100 epochs of", "Model", "Test accuracy %", "The paper's", "Temperature"]
    for (data, title), model in product(_SETS.items(), _MODELS):
        if found := runs.where(experiment="paper", model=model, data=data):
            yield [title, f"`{model}`", found.accuracy(), _reported(model, data), found.number("temperature", ".2f")]


def longer_recipes(runs: Rows) -> Lines:
    yield ["Test accuracy %", "`vmg` with our additions", "The plain `cnn`", "`vmg_plus` or `vmg_plus_wide`"]
    for data, title in _SETS.items():
        cells = [runs.where(experiment="long", data=data, model=model).accuracy() for model in ("vmg", "cnn")]
        yield [title, *cells, runs.where(experiment=f"best_{data}").accuracy()]


def against_cnn(runs: Rows) -> Lines:
    yield ["Test accuracy % after 1,000 steps", "`vmg` with our additions", "`cnn` with them too"]
    for data in "cifar10", "fashion_mnist":
        found = runs.where(experiment="short", data=data)
        yield [_SETS[data], *(found.where(model=model).accuracy() for model in ("vmg", "cnn"))]


def short_runs(runs: Rows) -> Lines:
    yield ["Test accuracy % after 1,000 steps", *_SETS.values()]
    for model in _MODELS:
        yield [
            f"`{model}`",
            *(runs.where(experiment="cpu_budget", model=model, data=data).accuracy() for data in _SETS),
        ]


def properties(runs: Rows) -> Lines:
    yield ["Model", "Parameters", "The paper's", "Temperature", "AUROC: entropy / density", "Deletion: path / random"]
    for model in _MODELS:
        found = runs.where(experiment="cpu_budget", model=model, data="fashion_mnist")
        aurocs = [found.number(f"ood_digits_{score}_auroc", ".2f") for score in ("entropy", "density")]
        areas = [found.number(f"explain_{method}_deletion_auc", ".2f") for method in ("relevance_path", "random")]
        sizes = found.number("params", ",.0f"), _reported(model, "fashion_mnist", "parameters")
        pairs = (" / ".join(pair) if all(pair) else "" for pair in (aurocs, areas))
        yield [f"`{model}`", *sizes, found.number("temperature", ".2f"), *pairs]


def ablation(runs: Rows) -> Lines:
    yield ["Change", "`vmg`, test accuracy %", "`cnn`"]
    for variant, title in _ABLATIONS.items():
        found = runs.where(experiment="ablation", variant=variant)
        yield [title, *(found.where(model=model).accuracy() for model in ("vmg", "cnn"))]


def new_views(runs: Rows) -> Lines:
    """These scores are of checkpoints from within the runs, so they have a file of their own."""
    yield ["New", "Network", "Control", "Lead on new views, points"]
    for row in pd.read_csv(RESULTS / "viewpoints.csv").to_dict("records"):
        control = next((title for mark, title in _CONTROLS if mark in row["control"]), f"`{row['control']}`")
        lead = "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * row[key] for key in ("difference", "low", "high")))
        yield [f"{row['data'].removeprefix('smallnorb_').title()}s", f"`{row['model']}`", control, lead]


def shortcuts(runs: Rows) -> Lines:
    audit = runs.where(experiment="shortcut_audit")
    regions = {"Whole images": "", "The centre": "region=centre", "The outer four pixels": "region=border"}
    yield ["The model sees", *regions, "Nothing"]
    cells = [audit.where(variant=variant).accuracy() for variant in regions.values()]
    yield ["Test accuracy %", *cells, audit.where(variant="").percent("test_majority_accuracy")]


TABLES = paper_protocol, longer_recipes, against_cnn, short_runs, properties, ablation, new_views, shortcuts
