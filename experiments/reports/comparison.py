"""The comparison tables: a row for each model and setting, and a column for each data set."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from capsnets.amounts import decimals_of
from experiments.reports import paper
from experiments.reports.page import Table
from experiments.reports.paired import paired_differences
from experiments.runs.results import Result


class Measure(NamedTuple):
    name: str
    metric: str
    style: str = ".3f"
    convert: Callable[[float], float] = float
    paper_field: str | None = None


class Cell(NamedTuple):
    model: str
    data: str
    measure: str
    mean: float
    spread: float | None  # the standard deviation over seeds
    seeds: int
    paper: str
    style: str
    low: float | None = None  # of a 95% interval
    high: float | None = None

    def __str__(self) -> str:
        if self.low is not None:
            return f"{self.mean:{self.style}} ({self.low:{self.style}} to {self.high:{self.style}}; n={self.seeds})"
        spread = "" if self.spread is None else f" ± {self.spread:{self.style}}"
        return f"{self.mean:{self.style}}{spread} (n={self.seeds})"


@dataclass
class Comparison:
    key: str
    title: str
    caption: str
    cells: list[Cell]
    sizes: Mapping[str, str] = field(default_factory=dict)  # each model's parameters, for a last column
    note: str = ""  # It holds for several tables.

    def table(self) -> Table:
        by_place = {(cell.model, cell.measure, cell.data): cell for cell in self.cells}
        columns = sorted({cell.data for cell in self.cells})
        in_paper = {cell.data for cell in self.cells if cell.paper}
        # These measures name an OOD set or another model, which the title does not.
        several = len({cell.measure for cell in self.cells}) > 1 or self.key in ("ood", "paired")
        header = ["Model", "Measure"] if several else ["Model"]
        header += [name for data in columns for name in [data, f"{data}, paper's"][: 1 + (data in in_paper)]]
        rows = []
        for model, measure in dict.fromkeys((cell.model, cell.measure) for cell in self.cells):
            row = [model, measure] if several else [model]
            for data in columns:
                cell = by_place.get((model, measure, data))
                row += ([str(cell), cell.paper] if cell else ["", ""])[: 1 + (data in in_paper)]
            rows.append([*row, self.sizes[model]] if self.sizes else row)
        return Table(self.key, [*header, "Parameters"] if self.sizes else header, rows, self.caption, notes=[self.note])


def _cells(runs: Sequence[Result], measures: Sequence[Measure]) -> Iterator[Cell]:
    for label in dict.fromkeys(run.label for run in runs):
        for measure in measures:
            having = [run for run in runs if run.metrics.get(measure.metric) is not None]
            ways = [run.protocols.get(measure.metric, "") for run in having]
            groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
            for run, way in zip(having, ways, strict=True):
                if run.label == label:
                    differing = [part for part in way.split(", ") if not all(part in o.split(", ") for o in ways)]
                    groups[run.column, ", ".join([measure.name, *differing])].append(run)
            for (column, name), group in groups.items():
                values, first = [measure.convert(run.metrics[measure.metric]) for run in group], group[0]
                spread = statistics.stdev(values) if len(values) > 1 else None
                whole = not (first.config["data"]["train_size"] or first.config["data"]["exclude_classes"])
                figure = measure.paper_field
                theirs = paper.reported(first.model, first.departures, first.data, figure) if figure and whole else ""
                yield Cell(label, column, name, statistics.fmean(values), spread, len(values), theirs, measure.style)


def _percent(name: str, metric: str, paper_field: str | None = None) -> Measure:
    return Measure(name, metric, ".2f", lambda fraction: 100 * fraction, paper_field)


def _matching(runs: Sequence[Result], prefix: str, suffix: str) -> list[str]:
    keys = {key for run in runs for key in run.metrics if key.startswith(prefix) and key.endswith(suffix)}
    return sorted(key.removeprefix(prefix).removesuffix(suffix) for key in keys)


def _shortcuts(runs: Sequence[Result]) -> list[Cell]:
    audited = {(run.model, run.column) for run in runs if "model.region" in run.departures}
    runs = [run for run in runs if (run.model, run.column) in audited]
    accuracy = _percent("Test accuracy %", "test/accuracy")
    shares = [
        _percent("Relevance on the border %", "explain/border_share"),
        _percent("Relevance inside the masks %", "explain/mask_share"),
    ]
    majority = _cells(runs, [accuracy._replace(metric="test/majority_accuracy")])
    return [
        *_cells(runs, [accuracy]),
        *{cell.data: cell._replace(model="majority class", spread=None, seeds=1) for cell in majority}.values(),
        *_cells([run for run in runs if "model.region" not in run.departures], shares),
    ]


def _sizes(runs: Sequence[Result]) -> dict[str, str]:
    """A model's size depends on the channels and the classes, so several data sets give a range."""
    counts: dict[str, set[int]] = defaultdict(set)
    for run in runs:
        counts[run.label].add(int(run.metrics["params"]))
    return {
        label: " to ".join(f"{count:,}" for count in sorted({min(found), max(found)}))
        for label, found in counts.items()
    }


def _paired(runs: Sequence[Result]) -> Comparison:
    cells = []
    for pair in paired_differences(runs):
        is_share = pair.score.endswith("accuracy")
        scale, style = (100, "+.2f") if is_share else (1, f"+.{max(3, decimals_of(pair.high - pair.low) - 1)}f")
        measure = f"{pair.score.replace('_', ' ')}{' %' * is_share}, minus that of {pair.first}"
        mean, low, high = (scale * value for value in (pair.difference, pair.low, pair.high))
        cells.append(Cell(pair.label, pair.column, measure, mean, None, pair.seeds, "", style, low, high))
    caption = (
        "Each cell is a difference on the same test images, over n seeds, with its 95% interval. The interval covers "
        "the choice of test patients, and not the choice of seeds. It is not corrected for the number of rows."
    )
    return Comparison("paired", "Paired differences from the first model", caption, cells, _sizes(runs))


def compare(runs: Sequence[Result]) -> list[Comparison]:
    """Tables with no cells are left out."""
    in_paper = any(run.data in paper.DATA for run in runs)
    theirs = (
        f"Columns marked paper's are the VMG paper's figures, after {paper.BUDGET}. Our budgets are in the last table."
    )
    if not in_paper:
        theirs = ""
    if any(run.data == "covid" for run in runs):
        theirs += " X-ray scores are comparable only if the whole published set of 21,165 images was used."
    error = Measure("Validation error %", "val/accuracy", ".2f", lambda fraction: 100 - 100 * fraction, "error")
    seconds = Measure("Seconds for 10,000 images", "test/images_per_second", ".2f", lambda rate: 1e4 / rate, "time")
    calibration = [
        Measure("NLL", "test/nll"),
        Measure("ECE", "test/ece"),
        Measure("ECE before the temperature", "test/ece_uncalibrated"),
        Measure("Brier score", "test/brier"),
        _percent("Coverage of prediction sets %", "conformal/coverage"),
    ]
    ood = [
        Measure(f"AUROC against {name}", f"ood/{name}/default/auroc")
        for name in _matching(runs, "ood/", "/default/auroc")
    ]
    faithfulness = [
        Measure(f"{method}: {curve} area", f"explain/{method}/{curve}_auc")
        for curve in ("deletion", "insertion")
        for method in _matching(runs, "explain/", "/deletion_auc")
    ]
    findings = [
        Measure("Validation AUROC", "val/auroc"),
        Measure("Test AUROC", "test/macro_auroc"),
        Measure("Test average precision", "test/macro_aupr"),
    ]
    of_findings = [run for run in runs if "val/accuracy" not in run.metrics]
    grades = [
        Measure("Validation kappa", "val/quadratic_kappa"),
        Measure("Test kappa", "test/quadratic_kappa"),
        Measure("Test mean error in grades", "test/grade_error"),
    ]
    numbers = [
        Measure("Validation MAE", "val/mae", ".4g"),
        Measure("Test MAE", "test/mae", ".4g"),
        Measure("Test RMSE", "test/rmse", ".4g"),
        Measure("Test R²", "test/r2"),
        Measure("MAE of always predicting the mean", "test/baseline_mae", ".4g"),
    ]
    budget = [
        Measure("Training images seen", "images_seen", ",.0f"),
        Measure("Training seconds", "train_seconds", ",.0f"),
    ]
    hardware = "; ".join(sorted({run.record.get("hardware", "unknown") for run in runs}))
    size = Measure("Parameters", "params", ",.0f", float, "parameters")
    accuracy = _percent("Test accuracy %", "test/accuracy", "accuracy")
    ranked = "Rows are ranked by this, the best first, in every table. Choose settings here, and not by test scores."
    timed = " The paper's, in its table 3, is one average over its test sets, on a GTX 1060." if in_paper else ""
    sets = ", ".join(sorted({run.data_name for run in runs}))

    def title(number: int, subject: str) -> str:
        return f"Table {number}: {subject}" if in_paper else f"{subject.capitalize()} on {sets}"

    tables = [
        ("error", title(1, "validation error (%)"), ranked, [error]),
        ("parameters", title(2, "parameters"), "", [size]),
        ("accuracy", title(3, "test accuracy (%)"), "", [accuracy]),
        ("findings", "Findings", "Means over the findings. Rows are ranked by the validation AUROC.", findings),
        ("grades", "Grades", "Kappa is quadratic. Validation takes each image's most probable grade.", grades),
        ("numbers", "Numbers", "Rows are ranked by the validation MAE.", numbers),
        ("time", "Inference time (s for 10,000 images)", f"One pass, on {hardware}.{timed}", [seconds]),
        ("calibration", "Calibration", "On test images, after the temperature unless stated.", calibration),
        ("ood", "Out-of-distribution detection", "By each model's default score.", ood),
        (
            "faithfulness",
            "Faithfulness of explanations",
            "Lower deletion and higher insertion are better.",
            faithfulness,
        ),
    ]
    audit = "A model that does well from the border alone may have learned where images came from, not what they show."
    comparisons = [
        *(
            Comparison(key, title, caption, list(_cells(of_findings if key == "findings" else runs, measures)))
            for key, title, caption, measures in tables
        ),
        Comparison("shortcuts", "Shortcut audit: test accuracy (%) and relevance", audit, _shortcuts(runs)),
        Comparison(
            "budget",
            "Training budgets",
            f"Ours, on {hardware}. The paper's: {paper.BUDGET}." if in_paper else f"On {hardware}.",
            list(_cells(runs, budget)),
        ),
    ]
    for comparison in comparisons:
        if comparison.key in ("error", "parameters", "accuracy"):
            comparison.note = theirs.strip()
        if comparison.key in ("accuracy", "findings", "numbers"):
            comparison.sizes = _sizes(runs)
    comparisons.insert([comparison.key for comparison in comparisons].index("time"), _paired(runs))
    return [comparison for comparison in comparisons if comparison.cells]
