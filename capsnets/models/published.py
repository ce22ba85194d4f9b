"""The settings that take our additions out of a model."""

from typing import Any

from capsnets.models.registry import default_options

_VMG = {
    **{"model.iterations": 3, "model.readout": False, "model.whiten": False},
    **{"model.stem_kernel": 2, "model.noise": 0.0},
    **{"recipe.lr": 0.006, "recipe.schedule": "cosine", "recipe.spread": 0.3, "recipe.matrix_muon": 0.0},
}
_ONE_HEAD = {"recipe.views": 0, "recipe.guide": 0.0}
_OTHERS: dict[str, dict[str, Any]] = {
    "vmg": _VMG,
    "cnn": {"model.whiten": False, "model.noise": 0.0, "recipe.muon": 0.0, "recipe.schedule": "cosine"},
    "vmg_pretrained": {"model.parts": 0, **_ONE_HEAD},
    "pretrained": {"model.regression": False, **_ONE_HEAD},
    "vmg_plus": {"model.readout": False, "model.widths": [16, 24, 32, 32, 40, 40, 4]},
}


def as_published(name: str) -> dict[str, Any]:
    """By their names on the command line. The control loses the same tricks, and the other baselines have none."""
    rule = {"model.balanced": False} if "balanced" in default_options(name) else {}
    return rule | _OTHERS.get(name, {})
