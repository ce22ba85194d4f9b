"""Checkpoint files: tensors and plain types, with a format version."""

import io
import os
import pickle
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import torch

from capsnets.formats.atomic import write_atomically
from capsnets.formats.borrowing import tensors_of, with_tensors, without_tensors
from capsnets.formats.upgrade import FORMAT_VERSION, upgrade_checkpoint
from capsnets.layers.hub import PREFIX, HubNetwork
from capsnets.models import Classifier
from capsnets.models.registry import create_blank_model, list_models

_WEIGHT_PREFIX = "model."  # as a LightningModule names them
_ORIGIN = (
    "run_id",
    "data",
    "recipe",
    "global_step",
    "epoch",
    "seen_images",
    "trained_images",
    "scores",
    "answers",
    "tuned",
    "group_rule",
)

Checkpoint = dict[str, Any]


def write_checkpoint(checkpoint: Mapping[str, Any], path: str | Path) -> None:
    buffer = io.BytesIO()
    torch.save(dict(checkpoint), buffer)
    write_atomically(Path(path).expanduser(), buffer.getbuffer())


@cache
def _lightning_version() -> str:
    return version("lightning")


def describe(model: Classifier) -> Checkpoint:
    """What a checkpoint needs beside the weights to build `model` again."""
    source = getattr(model.stem, "source", None)
    return {
        "format_version": FORMAT_VERSION,
        "pytorch-lightning_version": _lightning_version(),  # so that a Trainer takes the file as `ckpt_path`
        "model": dict(model.spec),
        "classes": list(model.classes),
        "target": model.target,
    } | ({"hub_network": source._asdict()} if isinstance(source, HubNetwork) else {})


def pack(model: Classifier) -> Checkpoint:
    """The model with a copy of its weights, on the CPU."""
    weights = model.state_dict(prefix=_WEIGHT_PREFIX)
    return describe(model) | {"state_dict": {name: value.to("cpu", copy=True) for name, value in weights.items()}}


def pack_ensemble(first: Classifier, *others: Classifier) -> Checkpoint:
    """Weights that the members have in common, such as a backbone's frozen stages, are stored once."""
    packed, members = pack(first), [pack(model) for model in others]
    for model, member in zip(others, members, strict=True):
        weights = member["state_dict"]
        for key, value in packed["state_dict"].items():
            if key in weights and weights[key].dtype == value.dtype and torch.equal(weights[key], value):
                weights[key] = value
        member["shares_stem"] = model.stem is first.stem
    return packed | ({"other_members": members} if members else {})


def origin_of(checkpoint: Mapping[str, Any]) -> Checkpoint:
    """What it says of the run and the data that made it."""
    return {key: checkpoint[key] for key in _ORIGIN if key in checkpoint}


def require_registered(model: Classifier) -> None:
    if not model.spec:
        raise ValueError("Only a model made by create_model can be saved. Register yours with register_model.")


def save(model: Classifier, path: str | Path) -> None:
    """Write a model from `create_model` to a file that `load` reads. `Predictor.save` also keeps a calibration."""
    require_registered(model)
    write_checkpoint(pack(model), path)


def _unpickle(file: IO[bytes]) -> object:
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():  # PyTorch writes checksums, and never looks at them
            raise zipfile.BadZipFile
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _read_file(path: Path) -> Checkpoint:
    if not path.is_file():
        raise ValueError(f"There is no checkpoint file {path}. Give a run's checkpoints/best.ckpt.")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            checkpoint = _unpickle(file)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{path} holds more than tensors and plain types, so it is not a capsnets checkpoint and was not "
                "loaded. Give a run's checkpoints/best.ckpt."
            ) from None
        except MemoryError:
            raise
        except Exception:  # a broken file fails in many ways
            raise ValueError(f"{path} is damaged, cut short or not a checkpoint. Copy it again.") from None
    if not isinstance(checkpoint, dict):
        checkpoint = {}
    found = checkpoint.get("format_version")
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format {found}, and this release reads up to {FORMAT_VERSION}. Upgrade capsnets."
        )
    if not isinstance(found, int) or not {"model", "classes", "state_dict"} <= checkpoint.keys():
        raise ValueError(f"{path} is not a capsnets checkpoint. Give a run's checkpoints/best.ckpt.")
    return checkpoint


def _read_whole(path: Path) -> Checkpoint:
    checkpoint = _read_file(path)
    if "lenders" not in checkpoint:
        return checkpoint
    tensors: dict[str, torch.Tensor] = {}
    try:
        for lender in checkpoint["lenders"]:
            tensors |= tensors_of(_read_file(path.resolve().parent / lender))
        return with_tensors(checkpoint, tensors)
    except (ValueError, KeyError):
        raise ValueError(
            f"{path} is of a study's fold, and part of its weights are in {' and '.join(checkpoint['lenders'])}, which "
            "is missing or has changed. Put the study's files back in their places, or give the study's own "
            "checkpoints/best.ckpt, which needs no other file."
        ) from None


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Never runs code from the file."""
    return upgrade_checkpoint(_read_whole(Path(path).expanduser()))


def store_once(whole: Path, groups: Iterable[Sequence[Path]]) -> None:
    """Takes out of each group's files the tensors that `whole` holds, or the group's first file."""
    of_whole = tensors_of(_read_file(whole))
    for group in groups:
        lenders = {whole: of_whole}
        for path in group:
            named = {
                Path(os.path.relpath(lender.resolve(), path.resolve().parent)).as_posix(): tensors
                for lender, tensors in lenders.items()
            }
            write_checkpoint(thinned := without_tensors(_read_whole(path), named), path)
            if path == group[0]:
                lenders[path] = tensors_of(thinned)


def load_weights(model: Classifier, checkpoint: Mapping[str, Any]) -> None:
    model.load_state_dict({key.removeprefix(_WEIGHT_PREFIX): value for key, value in checkpoint["state_dict"].items()})


def require_known_model(spec: Mapping[str, Any]) -> None:
    """A checkpoint names its model, and never imports it."""
    if not spec.get("name"):
        raise ValueError("This is a checkpoint of a model that is not registered. Register it, and save it again.")
    if spec["name"] not in list_models():
        raise ValueError(
            f"The checkpoint's model {spec['name']!r} is not registered. Add plugins=[FILE.py] with the file that "
            f"calls register_model({spec['name']!r}), or import that file in Python."
        )


def _restore(checkpoint: Mapping[str, Any], backend: str) -> Classifier:
    spec = checkpoint["model"]
    require_known_model(spec)
    # The stored description stands in for the name, so that loading never asks the hub.
    is_from_hub = str(spec.get("backbone")).startswith(PREFIX)
    described = {"backbone": dict(checkpoint.get("hub_network", {}))} if is_from_hub else {}
    try:
        with torch.random.fork_rng(devices=[]):  # loading should not move the caller's random sequence
            model = create_blank_model(**spec | described, backend=backend)
        load_weights(model, checkpoint)
    except (RuntimeError, TypeError, AttributeError):
        raise ValueError("The checkpoint's weights do not fit the model that it describes. Copy it again.") from None
    model.spec |= {option: spec[option] for option in described}
    model.classes, model.target = list(checkpoint["classes"]), checkpoint.get("target")
    return model.eval()


def restore_models(checkpoint: Mapping[str, Any], backend: str = "auto") -> list[Classifier]:
    """One model, or each member of an ensemble."""
    models = [_restore(checkpoint, backend)]
    for member in checkpoint.get("other_members", ()):
        models.append(_restore(member, backend))
        if member.get("shares_stem"):
            models[-1].stem = models[0].stem
    return models


def restore_model(checkpoint: Mapping[str, Any], backend: str = "auto") -> Classifier:
    if checkpoint.get("other_members"):
        raise ValueError("This checkpoint holds an ensemble, and not one model. Open it with Predictor.load.")
    return _restore(checkpoint, backend)


def load(path: str | Path, backend: str = "auto") -> Classifier:
    """Read a checkpoint's network, without its calibration.

    Args:
        path: A checkpoint of any release.
        backend: What computes the routing: auto, reference, numba or triton.

    Returns:
        The model, on the CPU and in evaluation mode, with its class names as `model.classes`.
    """
    return restore_model(read_checkpoint(path), backend)
