"""The tables of the product at its defaults. A row that no run has filled is left out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from benchmarks.catalogue import AUTOGLUON, BENCHMARKS, LOGISTIC, MAIN

Lines = Iterator[list[str]]


class Score(NamedTuple):
    title: str
    scale: float = 100
    digits: int = 1


_AUROC = Score("AUROC", 1, 3)
_SCORES = {
    "accuracy": Score("Accuracy %"),
    "macro_auroc": _AUROC,
    "auroc/malignant": _AUROC,
    "quadratic_kappa": Score("Quadratic kappa", 1, 3),
    "mae": Score("MAE, mm", 1, 2),
    "referred": Score("Referred %"),
    "coverage": Score("Coverage %"),
}
_LOWER_IS_BETTER = ("mae",)
_TITLES = {"uniform": "Uniform coupling", LOGISTIC: "Linear model", AUTOGLUON: "AutoGluon"}
_PRETRAINED = MAIN, "uniform", "pretrained"
_MODELS = *_PRETRAINED, LOGISTIC
_BOTH = "accuracy", "macro_auroc"
# Each is a title, a benchmark and its scores.
_SETS = [
    ("Breast ultrasound (BUSI)", "busi", _BOTH),
    ("BUSI's model at other hospitals", "hospital", ("accuracy", "auroc/malignant")),
    ("The same, on scans not used for choices", "hospital", ("untouched/accuracy", "untouched/auroc/malignant")),
    ("Chest X-rays", "xrays", ("accuracy",)),
    ("500 of the X-rays", "xrays500", ("accuracy",)),
    ("BreastMNIST", "breastmnist", ("macro_auroc",)),
    ("PneumoniaMNIST", "pneumoniamnist", ("macro_auroc",)),
    ("Knee grades", "knees", ("macro_auroc", "quadratic_kappa", "accuracy", "referred")),
    ("Eight eye findings", "odir", ("macro_auroc",)),
    ("Diabetes from both eyes", "diabetes", ("macro_auroc",)),
    ("Fetal head circumference", "hc18", ("mae", "coverage")),
    ("Cardiac MRI", "acdc", _BOTH),
    ("Cardiac MRI with measured masks", "acdc_measured", ("accuracy",)),
    ("VesselMNIST3D", "vessels", ("macro_auroc",)),
    ("Glioma grade", "gliomas", ("macro_auroc",)),
    ("Glioma grade at a left-out site", "gliomas_by_site", ("macro_auroc",)),
]
_SET_TITLES = {benchmark: title for title, benchmark, _ in reversed(_SETS)}
_FROM_SCRATCH = [("Handwritten digits", "digits", ("accuracy",)), ("Chest X-rays", "paper", _BOTH)]
_TIMED = [name for name, benchmark in BENCHMARKS.items() if AUTOGLUON in benchmark.models]
_HEADLINES = "busi", "hospital", "xrays", "xrays500", "knees", "odir", "hc18", "acdc"
_DISEASES = {
    "new_tuberculosis": "Tuberculosis",
    "new_covid": "COVID",
    "new_opacity": "Lung opacity",
    "new_pneumonia": "Viral pneumonia",
}


def _score(name: str) -> Score:
    return _SCORES.get(name.removeprefix("untouched/").removeprefix("coarse/"), Score(name, 100, 0))


def _title(model: str) -> str:
    return _TITLES.get(model, f"`{model}`")


@dataclass(frozen=True)
class Results:
    runs: pd.DataFrame
    differences: pd.DataFrame

    def of(self, benchmark: str, model: str) -> pd.DataFrame:
        return self.runs[(self.runs["benchmark"] == benchmark) & (self.runs["model"] == model)]

    def mean(self, benchmark: str, model: str, name: str) -> str:
        """Returns the mean, the standard deviation and the number of seeds."""
        _, scale, digits = _score(name)
        values = scale * self.of(benchmark, model).reindex(columns=[name])[name].dropna()
        spread = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
        return f"{values.mean():.{digits}f}{spread} ({len(values)})" if len(values) else ""

    def paired(self, benchmark: str, control: str, name: str) -> pd.DataFrame:
        table = self.differences
        return table[(table["benchmark"] == benchmark) & (table["control"] == control) & (table["score"] == name)]

    def lead(self, benchmark: str, control: str, name: str) -> str:
        """It is bold where its interval leaves out zero."""
        _, scale, digits = _score(name)
        for row in self.paired(benchmark, control, name).to_dict("records"):
            lead, low, high = (f"{scale * row[key]:+.{digits}f}" for key in ("difference", "low", "high"))
            bold = "**" * (row["low"] > 0 or row["high"] < 0)
            return f"{bold}{lead}{bold} [{low}, {high}] ({row['seeds']})"
        return ""

    def seconds(self, benchmark: str, model: str, cache: str | None = None) -> str:
        """Returns the median of the runs."""
        runs = self.of(benchmark, model).reindex(columns=["cache", "seconds"])
        runs = runs[runs["cache"] == cache] if cache else runs
        return f"{runs['seconds'].median():.0f}" if len(runs) else ""


def _rows(sets: Iterable[tuple[str, str, Sequence[str]]]) -> Iterator[tuple[list[str], str, str]]:
    for title, benchmark, names in sets:
        for name in names:
            yield [title, _score(name).title], benchmark, name


def _filled(titles: list[str], cells: list[str]) -> Lines:
    if any(cells):
        yield titles + cells


def _means(results: Results, sets: Iterable[tuple[str, str, Sequence[str]]], models: Sequence[str]) -> Lines:
    yield ["Data", "Score", *map(_title, models)]
    for titles, benchmark, name in _rows(sets):
        yield from _filled(titles, [results.mean(benchmark, model, name) for model in models])


def headline(results: Results) -> Lines:
    first = [next(row for row in _SETS if row[1] == benchmark) for benchmark in _HEADLINES]
    sets = [(title, benchmark, names[:1]) for title, benchmark, names in first]
    return _means(results, sets, [MAIN, "pretrained", LOGISTIC])


def scores(results: Results) -> Lines:
    return _means(results, _SETS, _MODELS)


def leads(results: Results) -> Lines:
    yield ["Data", "Score", *map(_title, _MODELS[1:])]
    for titles, benchmark, name in _rows(_SETS):
        yield from _filled(titles, [results.lead(benchmark, control, name) for control in _MODELS[1:]])


def losses(results: Results) -> Lines:
    """Every model and every compared score counts here, also those that no other table shows."""
    yield ["Data", "Score", "Behind", "By"]
    titles = _SET_TITLES | {benchmark: f"{title}, `vmg`" for title, benchmark, _ in _FROM_SCRATCH}
    compared = results.differences.to_dict("records")
    lost = [row for row in compared if (row["low"] > 0 if row["score"] in _LOWER_IS_BETTER else row["high"] < 0)]
    for row in lost:
        benchmark, control, name = row["benchmark"], row["control"], row["score"]
        title = titles[benchmark] + ", on scans not used for choices" * name.startswith("untouched/")
        score = _score(name).title + " of malignant" * name.endswith("malignant")
        yield [title, score, _title(control), results.lead(benchmark, control, name)]
    if compared and not lost:
        yield [f"None of the {len(compared)} comparisons that were run", "", "", ""]


def autogluon(results: Results) -> Lines:
    yield ["Data", "Score", _title(MAIN), "AutoGluon", "Our lead"]
    for titles, benchmark, name in _rows((_SET_TITLES[name], name, _BOTH) for name in _TIMED):
        if theirs := results.mean(benchmark, AUTOGLUON, name):
            yield [*titles, results.mean(benchmark, MAIN, name), theirs, results.lead(benchmark, AUTOGLUON, name)]


def times(results: Results) -> Lines:
    models = MAIN, LOGISTIC, AUTOGLUON
    yield ["Processor seconds", *map(_title, models)]
    for benchmark in _TIMED:
        yield from _filled([_SET_TITLES[benchmark]], [results.seconds(benchmark, model, "empty") for model in models])


def measurements_alone(results: Results) -> Lines:
    yield ["Cardiac MRI", "Images and sizes", "Sizes alone", "What the images add"]
    for name in _BOTH:
        means = [results.mean("acdc_measured", model, name) for model in (MAIN, "covariates")]
        yield from _filled([_score(name).title], [*means, results.lead("acdc_measured", "covariates", name)])


def from_scratch(results: Results) -> Lines:
    yield ["Data", "Score", "`vmg`", "`cnn`", "The lead of `vmg`"]
    for titles, benchmark, name in _rows(_FROM_SCRATCH):
        means = [results.mean(benchmark, model, name) for model in ("vmg", "cnn")]
        yield from _filled(titles, [*means, results.lead(benchmark, "cnn", name)])


def paper_sweep(results: Results) -> Lines:
    yield ["Our reduced X-rays", "`vmg`", "`cnn` of its size, with the same tricks"]
    yield from _filled(["Test accuracy %"], [results.mean("paper", model, "accuracy") for model in ("vmg", "cnn")])


def sharper(results: Results) -> Lines:
    yield ["Accuracy %", "At 64 pixels, as trained", "At 256 pixels"]
    for model in _PRETRAINED:
        yield from _filled(
            [_title(model)], [results.mean("sharper", model, k) for k in ("coarse/accuracy", "accuracy")]
        )


def new_diseases(results: Results) -> Lines:
    yield ["Left out", "Model", "Above the threshold %", "Referred by default %", "Known X-rays referred by default %"]
    for benchmark, title in _DISEASES.items():
        for model in _PRETRAINED:
            cells = [results.mean(benchmark, model, name) for name in ("strangest", "referred", "known/referred")]
            yield from _filled([title, _title(model)], cells)


def planted(results: Results) -> Lines:
    kinds = "dark", "bright", "textured"
    yield ["Peak on the lesion %", *map(str.title, kinds)]
    for method in "relevance_path", "grad_cam":
        yield from _filled([f"`{method}`"], [results.mean("planted", MAIN, f"{method}/pointing/{k}") for k in kinds])


def peaks(results: Results) -> Lines:
    yield ["Peak inside the mask %", _title(MAIN), "Chance"]
    for benchmark in "busi", "hospital", "acdc", "gliomas":
        cells = [results.mean(benchmark, MAIN, name) for name in ("mask_pointing", "mask_chance")]
        yield from _filled([_SET_TITLES[benchmark]], cells)


def commands(results: Results) -> Lines:
    yield ["Name", "Overrides", "Seconds"]
    for name, benchmark in BENCHMARKS.items():
        places = {"data": "DATA", "ckpt": f"{benchmark.after}/checkpoints/best.ckpt", "table": "TABLE"}
        if seconds := results.seconds(name, benchmark.models[0]):
            yield [f"`{name}`", f"`{benchmark.command.format(**places).strip()}`", seconds]


def machines(results: Results) -> Lines:
    yield ["Commit", "Hardware", "Runs"]
    counts = results.runs.reindex(columns=["commit", "hardware"]).value_counts().sort_index()
    yield from ([commit, hardware, str(count)] for (commit, hardware), count in counts.items())


TABLES = (
    *(headline, scores, leads, losses, autogluon, times, measurements_alone, from_scratch, paper_sweep),
    *(sharper, new_diseases, planted, peaks, commands, machines),
)
