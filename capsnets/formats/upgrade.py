"""Checkpoints and configurations of earlier formats, brought to today's as they are opened.

Format 2 added keys to format 1. Format 3 divides the calibration into parts, and keeps paths out of checkpoints.
Format 4 adds samples of several frames, covariates and findings. Format 5 adds balanced routing. Format 6
names the target, decides the grey scale for a whole set, and calibrates by cross-validation. Format 7 adds learned
parts, sequences, masks, grades and numbers. `datamodules.earlier` reads and splits as each format did.
"""

import copy
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 7
_ACQUISITION = "blur", "sharpen", "resolution", "gamma", "contrast", "noise"
_FORMAT1_DEFAULTS: dict[str, Any] = {
    **{f"data.augment.{kind}": 0.0 for kind in _ACQUISITION},
    **dict.fromkeys(["data.near_copies", "data.dicom_groups", "trainer.sparse_validation"], False),
    **{"uncertainty.sets": "marginal", "uncertainty.layers": "last", "uncertainty.flatten": False},
    "explain.rule": "contribution",
}
_PRETRAINED = "vmg_pretrained", "pretrained"
_FORMAT2_HEAD = {"depths": 1, "grid": None, "hidden": 0}
_FORMAT2_AUGMENT = {"shift": 6, "rotate": 12, "scale": 0.18, "flip": True, "blur": 0.7, "sharpen": 0.8}
_FORMAT2_AUGMENT |= {"resolution": 0.25, "gamma": 0.25, "contrast": 0.15, "noise": 0.01}
_FORMAT4_MODELS: dict[str, dict[str, Any]] = {
    "vmg": {"balanced": False, "readout": False, "whiten": False, "iterations": 3},
    "vmg_plus": {"balanced": False, "readout": False, "widths": [16, 24, 32, 32, 40, 40, 4]},
    "vb": {"balanced": False},
    "vmg_pretrained": {"balanced": False, "contrast": 0.0},
    "pretrained": {"contrast": 0.0},
}
_FORMAT5_MODELS: dict[str, dict[str, Any]] = {
    "vmg": {"noise": 0.0, "stem_kernel": 2},
    "cnn": {"noise": 0.0, "whiten": False},
}
_FORMAT6_MODELS: dict[str, dict[str, Any]] = {"vmg_pretrained": {"parts": 0}, "pretrained": {"regression": False}}
_FORMAT5_CNN_RECIPE = {"recipe.muon": 0.0, "recipe.schedule": "cosine"}
_FLAGS = (
    *(("read_as", 1, "format1_pixels"), ("read_as", 2, "format2_depth"), ("read_as", 4, "format4_frames")),
    *(("split_as", 1, "format1_listing"), ("split_as", 2, "keep_leaks"), ("split_as", 4, "format4_frames")),
)
_USUAL_BATCH = 32  # Before format 6, it stood for a size that suits the number of frames.
_FORMAT4_VMG_RECIPE = {"recipe.lr": 0.006, "recipe.schedule": "cosine", "recipe.spread": 0.3}
_FORMAT4_ROUTING = {"iterations": 3, "init_scale": 0.03, "posterior_scale": 0.1}
_FORMAT4_PRIORS = {"alpha0": 1.0, "beta0": 1.0, "m0": 0.0, "psi0": 10.0, "nu0": 17.0}


def _without_unused(model: dict[str, Any]) -> dict[str, Any]:
    """Before format 5, `vmg_plus` without capsules ignored the routing options that it now refuses."""
    is_control = model.get("name") == "vmg_plus" and model.get("capsules") is False
    return model | _FORMAT4_ROUTING | {"priors": dict(_FORMAT4_PRIORS)} if is_control else model


def _format2_pretrained(model: str, data: str) -> dict[str, Any]:
    """A ResNet-18 that learned throughout, on augmented images."""
    from datamodules.sets import set_defaults

    options: dict[str, Any] = _FORMAT2_HEAD | {"backbone": "resnet18.a1_in1k", "frozen": None, "mirror": True}
    if model == "vmg_pretrained":
        options["init_scale"] = 0.03
    return {
        **{f"model.{name}": value for name, value in options.items()},
        **{f"data.augment.{kind}": value for kind, value in _FORMAT2_AUGMENT.items()},
        **{"recipe.lr": 0.005, "recipe.stem_rate": 0.4, "data.image_size": 64 if set_defaults(data).thumbnails else 96},
    }


def earlier_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the release that started this run took, wherever today's takes something else."""
    started_in = config.get("started_in") or FORMAT_VERSION
    values = dict(_FORMAT1_DEFAULTS) if started_in == 1 else {}
    model = config.get("model", {}).get("name")
    if started_in <= 6:
        values |= {"data.read_as": started_in, "data.split_as": started_in}
        values["eval.robustness_images"] = None
        values |= {"recipe.views": 0, "recipe.guide": 0.0, "explain.baseline": "black", "data.resize": "pad"}
        values |= {f"model.{name}": value for name, value in _FORMAT6_MODELS.get(model, {}).items()}
    if started_in <= 5:
        values |= {"uncertainty.fitted_as": started_in}
        values |= {f"model.{name}": value for name, value in _FORMAT5_MODELS.get(model, {}).items()}
        values |= _FORMAT5_CNN_RECIPE if model == "cnn" else {}
    if started_in <= 4:
        values |= {"recipe.matrix_muon": 0.0}
        values |= {f"model.{name}": value for name, value in _FORMAT4_MODELS.get(model, {}).items()}
        values |= _FORMAT4_VMG_RECIPE if model == "vmg" else {}
    if started_in <= 3:
        values["data.sample"] = "none"
    if started_in <= 2:
        values |= {
            "data.resize": "stretch",
            "study.final": "refit",
            "eval.robustness_images": 500,
            "planted.images": 100,
            "uncertainty.ood_score": "density",
        }
    if started_in <= 2 and model in _PRETRAINED:
        values |= _format2_pretrained(model, config["data"]["name"])
    return values


def stored_alike(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that a command may give and that an earlier release stored as it did the default."""
    return (
        {"data.batch_size": _USUAL_BATCH}
        if (config.get("started_in") or FORMAT_VERSION) <= 5 and config["data"].get("batch_size") is None
        else {}
    )


def _with_formats(data: dict[str, Any]) -> None:
    """Formats 3 to 5 kept a flag for each way in which a still earlier run read or split its images."""
    for name, version, flag in _FLAGS:
        if data.get(flag):
            data.setdefault(name, version)
    for _, _, flag in _FLAGS:
        data.pop(flag, None)


def upgrade_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's configuration, with the values that keep its split and its recipe."""
    config = copy.deepcopy(dict(stored))
    data = config["data"]
    if "near_copies" not in data:
        config["started_in"] = 1
    elif "layout_version" in data:
        config["started_in"] = 2
        data["format1_listing"] = data.pop("layout_version") == 1
        data["format1_pixels"] = data.pop("reader_version") == 1
    elif "sample" not in data:
        config.setdefault("started_in", 3)
    elif "matrix_muon" not in config["recipe"]:
        config["started_in"] = config.get("started_in") or 4
    elif "target" not in data:
        config["started_in"] = config.get("started_in") or 5
    elif "cache_gb" not in data:
        config["started_in"] = config.get("started_in") or 6
    if "target" not in data:
        _with_formats(data)
        data |= {"target": None} | ({"batch_size": None} if data.get("batch_size") == _USUAL_BATCH else {})
    if "model" in config and (config.get("started_in") or FORMAT_VERSION) <= 4:
        config["model"] = _without_unused(config["model"])
    config.setdefault("study", {}).setdefault("search", False)  # before format 3, a study could not tune
    for key, value in earlier_defaults(config).items():
        *groups, name = key.split(".")
        node = config
        for group in groups:
            node = node.setdefault(group, {})
        node.setdefault(name, value)
    return config


def _calibration(flat: dict[str, Any]) -> dict[str, Any]:
    import torch  # here, since the command line reads this module before it checks the overrides

    fitted: dict[str, Any] = {name: flat.pop(name) for name in ("temperature", "seed") if name in flat}
    novelty = {name: flat.pop(name) for name in ("density", "ramp", "ood_scores", "signatures") if name in flat}
    conformal = {"scores": flat.pop("conformal_scores"), "labels": flat.pop("conformal_labels")}
    known = {  # format 1 kept none
        "probabilities": flat.pop("known_probabilities", torch.zeros(0, 0)),
        "labels": flat.pop("known_labels", torch.zeros(0, dtype=torch.long)),
    }
    if folds := flat.pop("out_of_fold", None):
        fitted["out_of_fold"] = folds | {"labels": conformal["labels"]}
    options = {"flatten": False, "layers": "last", "samples": 100, "ood_score": "density"} | flat
    parts = {"options": options, "novelty": novelty, "conformal": conformal, "known": known, "operating": known}
    return fitted | parts


def _with_fitted_as(checkpoint: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint with no calibration gets one when it is needed, in the way of its format too."""
    calibration, scores = checkpoint.setdefault("calibration", {"options": {}}), checkpoint.get("scores", {})
    calibration.pop("offset", None)  # It was always zero.
    for part in calibration, *[scores] * ("options" in scores):
        part["options"] = part["options"] | {"fitted_as": version}
    return checkpoint | {"format_version": FORMAT_VERSION}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["format_version"] == FORMAT_VERSION:
        return checkpoint
    version = checkpoint["format_version"]
    for member in checkpoint, *checkpoint.get("other_members", ()):
        member["model"] = _FORMAT6_MODELS.get(member["model"].get("name"), {}) | member["model"]
    if version == 6:
        checkpoint["data"] = {"read_as": version, "split_as": version} | {
            name: value for name, value in checkpoint.get("data", {}).items() if value is not None or name[-3:] != "_as"
        }
        return checkpoint | {"format_version": FORMAT_VERSION}
    for member in checkpoint, *checkpoint.get("other_members", ()):
        name = member["model"].get("name")
        member["model"] = _FORMAT5_MODELS.get(name, {}) | member["model"]
        if version <= 4:
            member["model"] = _FORMAT4_MODELS.get(name, {}) | _without_unused(member["model"])
    if version >= 3:
        _with_formats(data := checkpoint.setdefault("data", {}))
        checkpoint["data"] = {"read_as": version, "split_as": version} | data
        checkpoint["data"] |= {"sample": "none"} if version == 3 and "name" in data else {}
        return _with_fitted_as(checkpoint, version)
    for member in checkpoint, *checkpoint.get("other_members", ()):
        if member["model"].get("name") in _PRETRAINED:
            member["model"] = _FORMAT2_HEAD | member["model"]
    if checkpoint.get("data"):
        checkpoint["data"] = upgrade_config({"data": checkpoint["data"]})["data"]
        checkpoint["data"].pop("augment", None)
    else:
        checkpoint["data"] = {"resize": "stretch", "read_as": 2}
    if "calibration" in checkpoint:
        checkpoint["calibration"] = _calibration(checkpoint["calibration"])
        if "scores" in checkpoint and not checkpoint["calibration"]["options"].get("positive"):
            checkpoint["scores"]["options"] = checkpoint["calibration"]["options"]  # with a point, the rule is unknown
    if version == 1 and "training" in checkpoint:
        progress = checkpoint["training"]["progress"]
        progress["batches"] = progress["step"]
    return _with_fitted_as(checkpoint, version)
