"""The command line's reports and two of its tasks, as Python calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsnets.questions.answers import parse_set
from datamodules.progress import showing_messages
from datamodules.settings import as_list
from experiments.config.tree import Tree, as_path, defaults, to_config, with_values
from experiments.runs.files import write_json
from experiments.runs.run import Run, refuse_if_taken
from experiments.runs.tracking import Tracker
from experiments.runs.trained import load_trained

if TYPE_CHECKING:
    from capsnets.evaluation.result import Evaluation
    from capsnets.evaluation.study import Study

Paths = str | Path | Sequence[str | Path]


@showing_messages()
def report(result: "Study | Evaluation", folder: str | Path) -> Path:
    """Write up a result, with the files that `task=study` or `task=eval` would write. Nothing is uploaded.

    Args:
        result: From `capsnets.cross_validate` or `capsnets.evaluate`.
        folder: Where to write. A folder that holds results already is refused.

    Returns:
        The path of report.html.
    """
    from capsnets.evaluation.result import Evaluation
    from capsnets.evaluation.study import Study
    from experiments.reports import evaluation, study

    if not isinstance(result, Study | Evaluation):
        raise ValueError(f"report takes the result of cross_validate or evaluate, not a {type(result).__name__}.")
    refuse_if_taken(folder := as_path(folder).absolute())
    if isinstance(result, Study):
        page = study.write_study(result, folder)
    else:
        page = evaluation.page_for(result.predictor, result.test)
        evaluation.add_scores(page, result, folder)
        evaluation.add_mistakes(page, result, folder)
    write_json(folder / "metrics.json", result.metrics)
    page.publish(folder, Tracker(folder))
    return folder / "report.html"


def _configure(task: str, ckpt: Paths, options: Tree) -> tuple[Tree, list[str]]:
    """Without Hydra, whose global state may belong to the caller."""
    given = {key: value for key, value in options.items() if value is not None}
    return with_values(defaults(), {"task": task, "ckpt": list(map(str, as_list(ckpt)))} | given), list(given)


def predict(
    ckpt: Paths, input: Paths, *, samples: int | None = None, seed: int | None = None, bit_depth: int | None = None
) -> list[dict[str, Any]]:
    """Run `task=predict`, and write nothing. `Predictor.predict` gives the same as a DataFrame.

    Args:
        ckpt: A checkpoint, or a list of them as an ensemble.
        input: Image files, folders or tables.
        samples: The number of weight draws. The default is the checkpoint's.
        seed: Decides the draws. The default is the checkpoint's.
        bit_depth: The bits that deep images use, whatever their files say.

    Returns:
        The rows of predictions.csv, in which `prediction_set` is a list.
    """
    options = {"uncertainty.samples": samples, "seed": seed, "data.bit_depth": bit_depth}
    trained = load_trained(to_config(*_configure("predict", ckpt, options)))
    trained.calibrate_if_possible()
    table = trained.predictor.predict(input)
    if "prediction_set" in table:
        table["prediction_set"] = table["prediction_set"].map(parse_set, na_action="ignore")
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def explain(ckpt: str | Path, input: Paths | None = None, *, out: str | Path, **settings: Any) -> Path:
    """Run `task=explain`.

    Args:
        ckpt: A checkpoint.
        input: Image files or folders. The default is the checkpoint's own test images.
        out: The folder for report.html and explanations.npz.
        **settings: The options under `explain`, such as `target` and `rule`.

    Returns:
        The path of report.html.
    """
    from experiments.tasks.explain import perform

    options = {f"explain.{key}": value for key, value in settings.items()}
    options |= {"input": list(map(str, as_list(input))) or None, "out": str(out)}
    run = Run(*_configure("explain", ckpt, options))
    try:
        run.refuse_if_taken()
        perform(run)
        run.finish()
    except BaseException:
        run.abandon("failed")
        raise
    return run.folder / "report.html"
