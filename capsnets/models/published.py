"""The settings that take our additions out of a model."""

from typing import Any

from capsnets.models.registry import default_options

_VMG = {
    **{"model.iterations": 3, "model.readout": False, "model.whiten": False},
    **{"recipe.lr": 0.006, "recipe.schedule": "cosine", "recipe.spread": 0.3, "recipe.matrix_muon": 0.0},
}


def as_published(name: str) -> dict[str, Any]:
    """By their names on the command line. The baselines without `balanced` are as published already."""
    rule = {"model.balanced": False} if "balanced" in default_options(name) else {}
    return rule | (_VMG if name == "vmg" else {})
