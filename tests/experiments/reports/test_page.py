"""What a page and the terminal say, and how often."""

import itertools
import subprocess
import sys

from datamodules import progress
from experiments.reports.opening import _without_definitions
from experiments.reports.page import Folded, Page, Table
from tests.helpers import ROOT


def test_a_definition_in_a_fold_is_given_again_outside_it_and_not_the_other_way_round():
    table = Table("scores", ["Model", "AUROC"], [["cnn", "0.9"]])
    page = Page(warnings=["Too few.", "Too few."])
    page.add("Scores", Folded("First", [table, table]), table, Folded("Second", [table]), table)
    assert [part.count("AUROC is the chance") for part in page.render().split("</details>")] == [1, 1, 0]
    assert page.render().count("Too few.") == 1


def test_the_patients_result_keeps_its_scores_and_loses_the_definitions():
    text = "Kappa was 0.75 (0.2 to 0.9); 0 is chance, and 1 is perfect. It was off by 0.5 (0.3 to 0.9). Less is better."
    assert _without_definitions(text, text) == "Kappa was 0.75 (0.2 to 0.9). It was off by 0.5 (0.3 to 0.9)."


def test_a_log_gets_a_few_whole_lines_from_a_study_of_hours(monkeypatch, capsys):
    seconds = itertools.count(step=5)
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))
    with progress.only_bar("Study", 2000, "fit") as bar:
        bar.mininterval = 0
        for _ in range(2000):
            bar.update()
    logged = capsys.readouterr().err
    assert "\r" not in logged
    assert 5 < len(logged.splitlines()) < 15
    assert all(line.startswith("Study: ") for line in logged.splitlines())


def test_an_evaluation_does_not_import_lightning():
    script = "import sys, experiments.tasks.eval; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "experiments.reports.methods" in done.stdout.split()
    assert "lightning" not in done.stdout.split()
