"""The docs' tables against the recorded runs, and those runs against today's defaults."""

import re

import pandas as pd
import pytest

from benchmarks import paper_tables, tables
from benchmarks.catalogue import BENCHMARKS, MAIN
from benchmarks.ledger_rows import Rows
from benchmarks.publish import all_tables, pages, with_tables
from benchmarks.records import _write, read_differences, read_runs, stale
from benchmarks.settings import digest
from capsnets.models.registry import registration


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)
def test_the_docs_show_what_was_recorded(page):
    text = page.read_text(encoding="utf-8")
    if "<!-- table:" in text:
        assert text == with_tables(text, all_tables()), "Run python -m benchmarks tables."


def test_each_table_stands_once():
    text = "".join(page.read_text(encoding="utf-8") for page in pages())
    assert sorted(re.findall(r"<!-- table: (\w+) -->\n", text)) == sorted(all_tables())


def test_each_quoted_run_has_the_settings_that_its_command_has_today():
    runs = read_runs()
    outdated = runs.loc[stale(runs), ["benchmark", "model"]].drop_duplicates().to_numpy().tolist()
    assert outdated == [], "A default has changed. Run these again with python -m benchmarks run."


def test_the_readme_sweeps_the_commands_of_its_table():
    (sweep,) = re.findall(r"^python run.py -m (.*?) +#", pages()[0].read_text(encoding="utf-8"), re.MULTILINE)
    paper = BENCHMARKS["paper"]
    typed = paper.command.removesuffix(" data.root={data}")
    assert sweep == f"model={','.join(paper.models)} {typed} seed=0,1,2"


def test_a_changed_default_outdates_its_runs_and_those_that_use_them(monkeypatch, request):
    cases = [("busi", MAIN), ("hospital", MAIN), ("busi", "logistic"), ("digits", "cnn")]
    runs = pd.DataFrame([(*case, digest(*case)) for case in cases], columns=["benchmark", "model", "settings"])
    assert not stale(runs).any()
    monkeypatch.setitem(registration(MAIN).recipe, "lr", 0.123)
    digest.cache_clear()
    request.addfinalizer(digest.cache_clear)
    assert stale(runs).tolist() == [True, True, True, False]


def test_no_benchmark_but_the_control_changes_a_model_or_its_recipe():
    assert digest("busi", "uniform") != digest("busi", MAIN)
    changes = re.compile(r"\b(model|recipe|trainer|uncertainty)\.|as_published|data\.(augment|epochs|image_size)")
    assert [name for name, benchmark in BENCHMARKS.items() if changes.search(benchmark.command)] == []


@pytest.fixture
def results():
    runs = [("busi", MAIN, 0, 0.9), ("busi", MAIN, 1, 0.8), ("busi", "logistic", 0, 0.7), ("digits", "vmg", 0, 0.1)]
    differences = [
        ("busi", "logistic", "accuracy", 2, 0.15, 0.05, 0.25),
        ("busi", "uniform", "accuracy", 1, -0.01, -0.03, 0.0),
        ("busi", "pretrained", "macro_auroc", 1, -0.02, -0.03, -0.01),
        ("hc18", "logistic", "mae", 3, 2.0, 1.0, 3.0),
        ("hc18", "uniform", "mae", 3, -2.0, -3.0, -1.0),
    ]
    return tables.Results(
        pd.DataFrame(runs, columns=["benchmark", "model", "seed", "accuracy"]),
        pd.DataFrame(differences, columns=["benchmark", "control", "score", "seeds", "difference", "low", "high"]),
    )


def test_a_cell_averages_its_seeds_and_counts_them(results):
    text = with_tables("Before\n<!-- table: all -->\n| stale |\n\nAfter\n", {"all": lambda: tables.scores(results)})
    *_, row, _, after = text.splitlines()
    assert row == "| Breast ultrasound (BUSI) | Accuracy % | 85.0 ± 7.1 (2) |  |  | 70.0 (1) |"
    assert ("stale" in text, after) == (False, "After")


def test_a_loss_whose_interval_just_leaves_out_zero_is_still_one_when_it_is_read_back(results, tmp_path):
    loss = results.differences[1:2].assign(high=-2e-16)
    _write(tmp_path / "differences.csv", loss, [], ["benchmark"])
    _, row = tables.losses(tables.Results(results.runs, read_differences(tmp_path)))
    assert row[2:] == ["Uniform coupling", "**-1.0** [-3.0, -0.0] (1)"]


def test_a_table_without_runs_says_so(results):
    text = with_tables("<!-- table: peer -->\n", {"peer": lambda: tables.autogluon(results)})
    assert text.splitlines()[-1].startswith("| Not measured yet |  |")


def test_a_loss_is_a_lower_score_or_a_higher_error(results):
    assert list(tables.leads(results))[1][2:] == ["-1.0 [-3.0, +0.0] (1)", "", "**+15.0** [+5.0, +25.0] (2)"]
    assert [row[1:3] for row in tables.losses(results)][1:] == [["AUROC", "`pretrained`"], ["MAE, mm", "Linear model"]]


def run(seed, accuracy, **changes):
    row = {"experiment": "cpu_budget", "model": "vmg", "data": "mnist", "variant": "", "images": "a"}
    return row | {"images_seen": "32000", "seed": str(seed), "test_accuracy": str(accuracy)} | changes


def test_a_table_of_the_papers_averages_seeds_and_leaves_missing_runs_empty():
    runs = Rows([run(0, 0.9), run(1, 0.8), run(0, 0.5, experiment="other"), run(0, 0.7, model="cnn")])
    _, vmg, cnn, *_ = paper_tables.short_runs(runs)
    assert (vmg, cnn) == (["`vmg`", "85.0 ± 7.1", "", "", ""], ["`cnn`", "70.0", "", "", ""])


@pytest.mark.parametrize("other", [run(0, 0.8), run(1, 0.8, images="b"), run(1, 0.8, images_seen="96000")])
def test_unlike_or_repeated_runs_are_not_averaged(other):
    with pytest.raises(ValueError, match="Delete the outdated rows"):
        Rows([run(0, 0.9), other]).accuracy()
