"""Checkpoint files: tensors and plain types, with a format version, written whole or not at all."""

import io
import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from capsnets.models import Classifier, create_model

FORMAT_VERSION = 1
_WEIGHT_PREFIX = "model."  # as a LightningModule names them


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """After a crash or a full disk, `path` has either its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_checkpoint(checkpoint: Mapping[str, Any], path: str | Path) -> None:
    buffer = io.BytesIO()
    torch.save(dict(checkpoint), buffer)
    write_atomically(Path(path), buffer.getbuffer())


def describe(model: Classifier) -> dict[str, Any]:
    """What a checkpoint needs beside the weights to build `model` again."""
    return {"format_version": FORMAT_VERSION, "model": dict(model.spec), "classes": list(model.classes)}


def save(model: Classifier, path: str | Path) -> None:
    """Write a model from `create_model` to a file that `load` reads."""
    if not model.spec:
        raise ValueError("Only a model made by create_model can be saved. Register yours with register_model.")
    write_checkpoint(describe(model) | {"state_dict": dict(model.state_dict(prefix=_WEIGHT_PREFIX))}, path)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Never runs code from the file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"There is no checkpoint file {path}. Give a run's checkpoints/best.ckpt.")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{path} holds more than tensors and plain types, so it is not a capsnets checkpoint and was not "
                "loaded. Give a run's checkpoints/best.ckpt."
            ) from None
        except Exception:  # a broken file fails in many ways
            raise ValueError(f"The checkpoint {path} is damaged or cut short. Copy it again.") from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade capsnets."
        )
    if not isinstance(version, int) or not {"model", "classes", "state_dict"} <= checkpoint.keys():
        raise ValueError(f"{path} is not a capsnets checkpoint. Give a run's checkpoints/best.ckpt.")
    return checkpoint


def restore_model(checkpoint: Mapping[str, Any], backend: str = "auto") -> Classifier:
    try:
        with torch.random.fork_rng(devices=[]):  # loading should not move the caller's random sequence
            model = create_model(**checkpoint["model"], backend=backend)
        model.load_state_dict({key.removeprefix(_WEIGHT_PREFIX): w for key, w in checkpoint["state_dict"].items()})
    except (RuntimeError, TypeError, AttributeError):
        raise ValueError("The checkpoint's weights do not fit the model that it describes. Copy it again.") from None
    model.classes = list(checkpoint["classes"])
    return model.eval()


def load(path: str | Path, backend: str = "auto") -> Classifier:
    """The model in a checkpoint, on the CPU and in evaluation mode, with its class names as `model.classes`."""
    return restore_model(read_checkpoint(path), backend)
