"""Two tasks as single Python calls, on the same configuration as the command line."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from experiments.overrides import CONF
from experiments.prediction import Row, calibrate_if_possible, input_files, predict_files
from experiments.run import Run
from experiments.settings import Config, check
from experiments.subject import load_subject
from experiments.tasks import explain as explanation

Paths = str | Path | Sequence[str | Path]


def _texts(paths: Paths) -> list[str]:
    return [str(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def _configure(task: str, ckpt: Paths, options: dict[str, Any]) -> Config:
    """Read without Hydra, whose global state may belong to the caller."""
    groups = {"data": "_base", "trainer": "default", "logger": "csv"}
    base = yaml.safe_load((CONF / "config.yaml").read_text())
    base |= {group: yaml.safe_load((CONF / group / f"{name}.yaml").read_text()) for group, name in groups.items()}
    composed = OmegaConf.create({key: value for key, value in base.items() if key not in ("defaults", "hydra", "out")})
    config: Any = OmegaConf.to_container(composed, resolve=True)
    config["data"]["name"] = "digits"
    config |= {"task": task, "ckpt": _texts(ckpt), "out": "."}
    for key, value in options.items():
        group, _, option = key.rpartition(".")
        (config[group] if group else config)[option] = value
    check(config)
    return dict(config)


def predict(ckpt: Paths, input: Paths, *, samples: int = 100, seed: int = 0, bit_depth: int | None = None) -> list[Row]:
    """The rows of predictions.csv for image files or folders; `prediction_set` is a list. Nothing is written."""
    options = {"uncertainty.samples": samples, "seed": seed, "data.bit_depth": bit_depth}
    files: Iterator[Path] = input_files(_texts(input))
    subject = load_subject(_configure("predict", ckpt, options), (), ensemble=True)
    calibrate_if_possible(subject)
    return list(predict_files(subject, files))


def explain(ckpt: str | Path, input: Paths | None = None, *, out: str | Path, **settings: Any) -> Path:
    """Write report.html and explanations.npz to `out`, and return the report's path.

    `settings` are the options under `explain`, such as `target` and `rule`.
    """
    options = {f"explain.{key}": value for key, value in settings.items()}
    options |= {"input": None if input is None else _texts(input), "out": str(out)}
    run = Run(_configure("explain", ckpt, options), Path(out).expanduser())
    try:
        explanation.perform(run)
        run.finish()
    except BaseException:
        run.abandon("failed")
        raise
    return run.folder / "report.html"
