"""The docs' tables. Each yields its header and then its rows, and is named in the docs by its function's name."""

from collections.abc import Callable, Iterator
from itertools import product

import pandas as pd

from experiments.reports import paper
from tools.rows import RESULTS, Rows

Lines = Iterator[list[str]]
TABLES: dict[str, Callable[[Rows], Lines]] = {}

SETS = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10", "covid": "X-rays"}
MODELS = "vmg", "vmg_plus", "cnn", "vb", "em", "multilane", "dynamic"
_CONTROLS = ("uniform_coupling=true", "Uniform coupling"), ("capsules=false", "No capsules")
_FIRM_PRIORS = "priors.alpha0=30, priors.beta0=10, priors.psi0=100, priors.nu0=170"
_ABLATIONS = {
    "": "None: `vmg`",
    "uniform_coupling=true": "Uniform coupling: no routing",
    "iterations=2": "2 iterations",
    "iterations=5": "5 iterations",
    f"iterations=5, {_FIRM_PRIORS}": "5 iterations, firm priors",
    _FIRM_PRIORS: "3 iterations, firm priors",
    "covariance=full": "Full covariance",
    "activation=elbo": "Activation from the undivided ELBO",
    "activation=entropy": "Activation from VB's entropy",
    "recipe.spread=0": "NLL alone",
    "recipe.nll=0, recipe.spread=1": "Spread loss alone",
    "posterior=false": "No weight posterior",
    "data.train_size=5000": "5,000 training images",
    "data.train_size=500": "500 training images",
}
_PAPERS_RECIPE = {"recipe.lr=0.001", "recipe.weight_decay=0", "recipe.schedule=constant"}
_READINGS = {
    "": "Ours: `vmg`",
    "recipe.kl=0": "No KL",
    "recipe.kl=1": "The full KL",
    "priors.psi0=1": "`Psi0 = I`",
    "priors.psi0=100": "`Psi0 = 100 I`",
    "activation=elbo": "Activation from the undivided ELBO",
    "activation=entropy": "Activation from VB's entropy",
    "stem_kernel=5": "VB's 5x5 stem",
}


def table(function: Callable[[Rows], Lines]) -> Callable[[Rows], Lines]:
    TABLES[function.__name__] = function
    return function


def at_budget(runs: Rows, model: str, data: str = "fashion_mnist") -> Rows:
    return runs.where(experiment="cpu_budget", model=model, data=data)


def tuned(runs: Rows, data: str) -> Rows:
    return runs.where(experiment=f"best_{data}")


def _three_epochs(runs: Rows) -> Rows:
    return runs.where(experiment="", model="vmg", data="fashion_mnist", variant="")


def _papers(model: str, data: str, field: str) -> str:
    return paper.reported(model, {}, data, field)


def _medical(runs: Rows) -> dict[str, Rows]:
    small = runs.where(experiment="small_sets")
    x_rays = small.where(data="covid").rows
    few = [row for row in x_rays if "data.train_size=500" in row["variant"]]
    return {
        "500 of the X-rays": Rows(few),
        "The X-rays": Rows([row for row in x_rays if row not in few] + tuned(runs, "covid").rows),
    }


@table
def headline(runs: Rows) -> Lines:
    models = "vmg_pretrained", "pretrained", "vmg_plus"
    yield ["Test accuracy %", *(f"`{model}`" for model in models), "The paper's VMG"]
    for title, found in _medical(runs).items():
        theirs = _papers("vmg", "covid", "accuracy") if title == "The X-rays" else ""
        yield [title, *(found.where(model=model).percent("test_accuracy") for model in models), theirs]
    for data in "mnist", "fashion_mnist", "cifar10":
        yield [SETS[data], "", "", tuned(runs, data).percent("test_accuracy"), _papers("vmg", data, "accuracy")]


@table
def accuracy(runs: Rows) -> Lines:
    yield ["Model", *(name for title in SETS.values() for name in (title, "The paper's"))]
    for model in MODELS:
        pairs = [(at_budget(runs, model, data).accuracy(), _papers(model, data, "accuracy")) for data in SETS]
        yield [f"`{model}`", *(cell for pair in pairs for cell in pair)]


@table
def own_recipe(runs: Rows) -> Lines:
    sets = [data for data in SETS if data != "mnist"]
    yield ["Test accuracy % after 1,000 steps", *map(SETS.__getitem__, sets)]
    networks = ("`vmg`", "vmg", ""), ("With uniform coupling", "vmg", "uniform_coupling=true"), ("`cnn`", "cnn", "")
    for title, model, variant in networks:
        own = runs.where(experiment="routing", model=model, variant=variant)
        yield [title, *(own.where(data=data).accuracy() for data in sets)]


@table
def against_cnn(runs: Rows) -> Lines:
    """The scores under noise come from `tools.noise`, which keeps them in a file of their own."""
    yield ["Set", "Steps", "`vmg`, test accuracy %", "`cnn`", "Points that noise costs `vmg`", "`cnn`"]
    noise = pd.read_csv(RESULTS / "noise.csv")
    costs = (
        (100 * (noise["clean"] - noise["noisy"])).groupby([noise["experiment"], noise["data"], noise["model"]]).mean()
    )
    for experiment, data in ("default", "covid"), ("short", "cifar10"), ("short", "fashion_mnist"):
        found = {model: runs.where(experiment=experiment, data=data, model=model) for model in ("vmg", "cnn")}
        steps = found["vmg"].number("images_seen", ",.0f", 1 / 32)
        accuracies = [_with_seeds(rows.accuracy(), rows) for rows in found.values()]
        yield [SETS[data], steps, *accuracies, *(f"{costs[experiment, data, model]:.1f}" for model in found)]


@table
def long_runs(runs: Rows) -> Lines:
    yield ["Test accuracy %", "Images seen", "`vmg`", "`cnn`", "The paper's VMG"]
    for data in "fashion_mnist", "cifar10":
        own = [runs.where(experiment="long", data=data, model=model) for model in ("vmg", "cnn")]
        seen = own[0].number("images_seen", ",.0f")
        yield [SETS[data], seen, *(one.accuracy() for one in own), _papers("vmg", data, "accuracy")]


@table
def size(runs: Rows) -> Lines:
    yield ["Parameters on Fashion-MNIST", *(f"`{model}`" for model in MODELS)]
    yield ["Ours", *(at_budget(runs, model).number("params", ",.0f") for model in MODELS)]
    yield ["The paper's", *(_papers(model, "fashion_mnist", "parameters") for model in MODELS)]


def _recalibration(runs: Rows) -> str:
    before, after = runs.percent("test_ece_uncalibrated"), runs.percent("test_ece")
    return f"{before} → {after} ({runs.number('temperature', '.2f')})" if runs else ""


@table
def paper_protocol(runs: Rows) -> Lines:
    yield ["100 epochs of", "Model", "Test accuracy %", "The paper's", "ECE % → calibrated (temperature)"]
    for (data, title), model in product(SETS.items(), MODELS):
        if own := runs.where(experiment="paper", model=model, data=data):
            yield [title, f"`{model}`", own.accuracy(), _papers(model, data, "accuracy"), _recalibration(own)]


def _reading(row: dict[str, str]) -> str:
    return ", ".join(change for change in row["variant"].split(", ") if change not in _PAPERS_RECIPE)


@table
def readings(runs: Rows) -> Lines:
    yield ["Reading", "Validation accuracy %", "NLL"]
    found = runs.where(experiment="readings", model="vmg", data="cifar10").rows
    for change, title in _READINGS.items():
        own = Rows([row for row in found if _reading(row) == change])
        yield [title, own.percent("val_accuracy"), own.number("val_nll")]


@table
def calibration(runs: Rows) -> Lines:
    yield ["Model", *SETS.values()]
    for model in MODELS:
        yield [f"`{model}`", *(_recalibration(at_budget(runs, model, data)) for data in SETS)]


@table
def ood(runs: Rows) -> Lines:
    yield ["AUROC against digits: entropy / density", *list(SETS.values())[1:]]  # MNIST is digits too
    for model in MODELS:
        found = [at_budget(runs, model, data) for data in list(SETS)[1:]]
        pairs = [[own.number(f"ood_digits_{score}_auroc", ".2f") for score in ("entropy", "density")] for own in found]
        yield [f"`{model}`", *(" / ".join(filter(None, pair)) for pair in pairs)]


@table
def robustness(runs: Rows) -> Lines:
    levels = {
        "Unchanged": "rotation_0",
        "Rotated 20°": "rotation_20",
        "Rotated 45°": "rotation_45",
        "Affine 0.2": "affine_0.2",
        "Noise 0.1": "noise_0.1",
        "Blur of 1 pixel": "blur_1",
    }
    yield ["Accuracy %", *levels]
    for model in MODELS:
        yield [f"`{model}`", *(at_budget(runs, model).percent(f"robustness_{k}_accuracy", 0) for k in levels.values())]


@table
def smallnorb(runs: Rows) -> Lines:
    yield ["The standard split", "Parameters", "Images seen", "Test accuracy %"]
    short = runs.where(experiment="viewpoints", data="smallnorb")
    networks = [
        ("`vmg_plus`", tuned(runs, "smallnorb")),
        *((f"`{model}`", short.where(model=model, variant="")) for model in MODELS),
        ("`vmg` with uniform coupling", short.where(model="vmg", variant="uniform_coupling=true")),
    ]
    for title, own in networks:
        if own:
            counts = [own.number(column, ",.0f") for column in ("params", "images_seen")]
            yield [title, *counts, own.accuracy()]


@table
def new_views(runs: Rows) -> Lines:
    """These scores are of checkpoints from within the runs, so `tools.viewpoints` keeps them in a file of their own."""
    yield ["New", "Network", "Control", "Familiar views %", "New views %", "Lead on new views, points"]
    for row in pd.read_csv(RESULTS / "viewpoints.csv").to_dict("records"):
        control = next((title for mark, title in _CONTROLS if mark in row["control"]), f"`{row['control']}`")
        views = [f"{100 * row[f'model_{own}']:.1f} / {100 * row[f'control_{own}']:.1f}" for own in ("familiar", "new")]
        lead = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * row[key] for key in ("difference", "low", "high")))
        yield [f"{row['data'].removeprefix('smallnorb_').title()}s", f"`{row['model']}`", control, *views, lead]


@table
def deletion(runs: Rows) -> Lines:
    methods = "relevance_path", "integrated_gradients", "intensity", "random"
    yield ["Deletion area, lower is better", *(f"`{method}`" for method in methods)]
    for model in MODELS:
        yield [f"`{model}`", *(at_budget(runs, model).number(f"explain_{m}_deletion_auc", ".2f") for m in methods)]


def _quality(runs: Rows, unfamiliar: str, digits: int = 1) -> list[str]:
    columns = "test_nll", "test_ece", f"ood_{unfamiliar}_entropy_auroc", f"ood_{unfamiliar}_density_auroc"
    return [runs.accuracy(digits), *map(runs.number, columns)]


_QUALITY = "Test accuracy %", "NLL", "ECE", "AUROC by entropy", "AUROC by density"


@table
def ablation(runs: Rows) -> Lines:
    yield ["Change", *_QUALITY]
    for variant, title in _ABLATIONS.items():
        yield [title, *_quality(runs.where(experiment="ablation", model="vmg", variant=variant), "mnist")]


@table
def small_sets(runs: Rows) -> Lines:
    sizes = {"55,000": "", "5,000": "data.train_size=5000", "500": "data.train_size=500"}
    yield ["Test accuracy % by training images", *sizes]
    for model in "vmg", "cnn":
        own = runs.where(experiment="ablation", model=model)
        yield [f"`{model}`", *(own.where(variant=variant).accuracy() for variant in sizes.values())]


@table
def tuned_accuracy(runs: Rows) -> Lines:
    yield ["Set", "Test accuracy %", "Parameters", "Images seen", "Minutes of training", "The paper's VMG, 100 epochs"]
    for data, title in SETS.items():
        own = tuned(runs, data)
        counts = [own.number(column, ",.0f") for column in ("params", "images_seen")]
        minutes = own.number("train_seconds", ".0f", 1 / 60)
        yield [title, own.accuracy(2), *counts, minutes, _papers("vmg", data, "accuracy")]


@table
def controls(runs: Rows) -> Lines:
    yield ["Set", "Network", *_QUALITY]
    for data, unfamiliar in ("fashion_mnist", "mnist"), ("covid", "cifar10"):
        found = runs.where(experiment="controls", data=data).rows
        whole = [row for row in found if not any(mark in row["variant"] for mark, _ in _CONTROLS)]
        yield [SETS[data], "`vmg_plus`", *_quality(Rows(whole), unfamiliar, 2)]
        for mark, title in _CONTROLS:
            yield ["", title, *_quality(Rows([row for row in found if mark in row["variant"]]), unfamiliar, 2)]


@table
def uncertainty(runs: Rows) -> Lines:
    found = {"mnist": _three_epochs(runs), "cifar10": runs.where(experiment="shortcut_audit", variant="")}  # by OOD set
    yield ["`vmg`", "Fashion-MNIST, 3 epochs", "X-rays, 10 epochs"]
    percents = {"Test accuracy %": "test_accuracy", "Balanced accuracy %": "test_balanced_accuracy"}
    percents |= {"ECE %": "test_ece", "Coverage of 90% sets": "conformal_coverage"}
    percents |= {"Test images flagged %": "test_flagged", "Unfamiliar images flagged %": "ood_{}_flagged"}
    numbers = {"Mutual information on test images, nats": "test_epistemic"}
    numbers |= {"How many times that on unfamiliar images": "ood_{}_epistemic_ratio"}
    for score in "density", "evidence", "max_probability", "entropy", "mutual_information", "variance":
        numbers[f"AUROC by `{score}`"] = f"ood_{{}}_{score}_auroc"
    for title, column in percents.items():
        yield [title, *(own.percent(column.format(name), 2) for name, own in found.items())]
    for title, column in numbers.items():
        yield [title, *(own.number(column.format(name)) for name, own in found.items())]


@table
def shortcuts(runs: Rows) -> Lines:
    audit = runs.where(experiment="shortcut_audit")
    regions = {"Whole images": "", "The centre alone": "region=centre", "The border alone": "region=border"}
    yield ["The model sees", *regions, "Nothing: the majority class"]
    cells = [audit.where(variant=variant).accuracy(2) for variant in regions.values()]
    yield ["Test accuracy %", *cells, audit.where(variant="").percent("test_majority_accuracy", 2)]


def _with_seeds(cell: str, runs: Rows) -> str:
    seeds = len(runs.rows)
    return cell if seeds in (0, 3) else f"{cell} ({seeds} seed{'s' * (seeds > 1)})"


# Yang et al. (2023): ResNet-18 at 28 pixels, and the best of their methods.
_MEDMNIST = {
    "BreastMNIST": ("0.901", "0.919"),
    "PneumoniaMNIST": ("0.944", "0.991"),
    "RetinaMNIST": ("0.717", "0.750"),
}


@table
def pretrained_auroc(runs: Rows) -> Lines:
    yield ["Test AUROC", "`vmg_pretrained`", "`pretrained`", "The paper's ResNet-18", "The paper's best"]
    for title, theirs in _MEDMNIST.items():
        found = runs.where(experiment="small_sets", data=title.lower())
        ours = [found.where(model=model) for model in ("vmg_pretrained", "pretrained")]
        yield [title, *(_with_seeds(own.number("test_macro_auroc", spread=True), own) for own in ours), *theirs]


@table
def pretrained_accuracy(runs: Rows) -> Lines:
    yield ["Test accuracy %", "`vmg_pretrained`", "`pretrained`", "`vmg_plus`"]
    for title, found in _medical(runs).items():
        ours = [found.where(model=model) for model in ("vmg_pretrained", "pretrained", "vmg_plus")]
        yield [title, *(_with_seeds(own.accuracy(), own) for own in ours)]
