"""The docs' tables against docs/results/runs.csv."""

import re

import pytest

from experiments.runs.ledger import read_ledger
from tools.publish import pages, with_tables
from tools.rows import RESULTS, Rows
from tools.tables import TABLES


def run(seed, accuracy, **changes):
    row = {"experiment": "cpu_budget", "model": "vmg", "data": "mnist", "variant": "", "images": "a"}
    return row | {"images_seen": "32000", "seed": str(seed), "test_accuracy": str(accuracy)} | changes


def test_the_docs_show_what_the_csv_holds():
    runs, shown = Rows(read_ledger(RESULTS / "runs.csv")), []
    for page in pages():
        text = page.read_text(encoding="utf-8")
        assert text == with_tables(text, runs), f"{page.name} is out of date: run make results"
        shown += re.findall(r"<!-- table: (\w+) -->\n", text)
    assert sorted(shown) == sorted(TABLES)


def test_a_table_averages_seeds_and_leaves_missing_runs_empty():
    runs = Rows([run(0, 0.9), run(1, 0.8), run(0, 0.5, experiment="other"), run(0, 0.7, model="cnn")])
    text = with_tables("Before\n<!-- table: accuracy -->\n| stale |\n\nAfter\n", runs)
    assert "| `vmg` | 85.0 ± 7.1 | 98.96 |  | 93.71 |" in text
    assert "| `cnn` | 70.0 |  |  |" in text
    assert "stale" not in text
    assert text.endswith("|\n\nAfter\n")


@pytest.mark.parametrize("other", [run(0, 0.8), run(1, 0.8, images="b"), run(1, 0.8, images_seen="96000")])
def test_unlike_or_repeated_runs_are_not_averaged(other):
    with pytest.raises(ValueError, match="Delete the outdated rows"):
        Rows([run(0, 0.9), other]).accuracy()


def test_links_in_the_docs_lead_somewhere():
    for page in pages():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
