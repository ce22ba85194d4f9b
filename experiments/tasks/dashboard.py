"""task=dashboard: publish a W&B workspace with the panels that runs fill."""

import logging
from typing import Any

from experiments.runs.run import Run
from experiments.runs.wandb_run import STEP, import_wandb, is_logged_in, wanted_mode

log = logging.getLogger(__name__)

_CURVES = (
    *("val/accuracy", "val/balanced_accuracy", "val/quadratic_kappa", "val/mae", "val/nll"),
    *("train/loss", "train/accuracy", "train/kl"),
)
_SCORES = (
    *("test/accuracy", "test/balanced_accuracy", "test/quadratic_kappa", "test/mae", "test/nll", "test/ece"),
    *("conformal/coverage", "params"),
)
_ROUTING = "entropy", "dead_parents", "last_change"
_FIGURES = "confusion", "reliability", "uncertainty"
_VIEW = "nw-capsnets-v"
_TABLES = "accuracy", "paired", "error", "parameters", "time", "calibration", "ood", "faithfulness"


def build_workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    sections: dict[str, list[Any]] = {
        "Comparison": [panels.WeavePanelSummaryTable(table_name=f"tables/{name}") for name in _TABLES],
        "Test scores": [
            *(panels.BarPlot(title=name, metrics=[name]) for name in _SCORES),
            panels.ScatterPlot(title="Accuracy against size", x="params", y="test/accuracy", log_x=True),
        ],
        "Curves": [panels.LinePlot(title=name, x=STEP, y=[name]) for name in _CURVES],
        "Routing": [panels.LinePlot(title=name, x=STEP, metric_regex=f"routing/.*/{name}") for name in _ROUTING],
        "Uncertainty": [panels.MediaBrowser(media_keys=[f"figures/{name}"]) for name in _FIGURES],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="capsnets",
        sections=[workspaces.Section(name=name, panels=content, is_open=True) for name, content in sections.items()],
    )


def _replace_earlier(workspace: Any) -> None:
    """W&B gives each saved view a random name. Under a fixed one, the project's earlier dashboard can be found."""
    workspace._internal_name = _VIEW
    try:
        workspace._internal_id = type(workspace).from_url(workspace.url)._internal_id
    except ValueError as error:
        if "not found" not in str(error):
            raise


def perform(run: Run) -> None:
    settings = run.config.logger
    if settings.name != "wandb" or wanted_mode(settings) != "online" or not is_logged_in():
        raise ValueError("A dashboard lives on W&B's server. Run `wandb login` and `wandb online`, with logger=wandb.")
    wandb = import_wandb()
    try:
        workspace = build_workspace(str(settings.entity or wandb.Api().default_entity), str(settings.project))
        _replace_earlier(workspace)
        workspace.save()
    except Exception as error:  # whatever the server or the network said
        raise ValueError(f"W&B did not take the dashboard: {error} Check logger.entity and logger.project.") from None
    log.info(f"Dashboard: {workspace.url}")
