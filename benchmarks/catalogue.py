"""The benchmarks, each as the overrides that a user would give to run.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks import inputs, scoring

MAIN, LOGISTIC, AUTOGLUON = "vmg_pretrained", "logistic", "autogluon"
PEERS = LOGISTIC, AUTOGLUON  # They take the splits of the main model's first seed, and run once.
MODELS = {
    MAIN: "model=vmg_pretrained",
    "uniform": "model=vmg_pretrained model.uniform_coupling=true",
    **{name: f"model={name}" for name in ("pretrained", "vmg", "cnn", "covariates")},
}
_PRETRAINED = MAIN, "uniform", "pretrained"
_COMPARED = *_PRETRAINED, LOGISTIC


@dataclass(frozen=True)
class Benchmark:
    """In `command`, {data} is the data folder, {ckpt} the checkpoint of `after`, and {table} what `table` returns."""

    command: str
    models: tuple[str, ...] = _COMPARED  # The first is compared with each of the others.
    after: str | None = None  # the benchmark whose model is used
    table: Callable[[Path, Path | None], pd.DataFrame] | None = None  # of the data folder and the run of `after`
    scores: Callable[[Path, Path | None], dict[str, float]] = scoring.of_predictions  # of the run and that of `after`
    parts: Mapping[str, Callable[[pd.DataFrame], pd.Series]] = field(default_factory=dict)  # rows scored apart too
    is_paired: bool = True


_STUDY = "task=study data=folder data.root={data}"
_XRAYS = "data=covid data.root={data}"
_ACDC = f"{_STUDY}/acdc data.columns.label=Diagnosis"
_GLIOMAS = f"{_STUDY}/kaggle_3m data.columns.label=neoplasm_histologic_grade data.skip_unlabelled=true"
_ODIR = f"{_STUDY}/ODIR-5K data.csv=patients.csv"
_DISEASES = {"covid": "COVID", "opacity": "Lung_Opacity", "pneumonia": "Viral Pneumonia"}


def _new_disease(after: str, folder: str) -> Benchmark:
    table = partial(inputs.some_images, folder)
    command = "task=predict ckpt={ckpt} input={table}"
    return Benchmark(command, _PRETRAINED, after, table, scoring.of_new_disease, is_paired=False)


BENCHMARKS = {
    "digits": Benchmark("data=digits", ("vmg", "cnn")),
    "paper": Benchmark(_XRAYS, ("vmg", "cnn")),
    "busi": Benchmark(f"{_STUDY}/busi256"),
    "hospital": Benchmark(
        "task=eval ckpt={ckpt} input={data}/breast-usg data.columns.label=Classification data.exclude_classes=[normal]",
        after="busi",
        parts={"untouched": inputs.was_not_used_for_choices},
    ),
    "xrays": Benchmark(_XRAYS),
    "xrays500": Benchmark(f"{_XRAYS} data.train_size=500", (*_COMPARED, AUTOGLUON)),
    "breastmnist": Benchmark("data=breastmnist data.root={data}", (*_COMPARED, AUTOGLUON)),
    "pneumoniamnist": Benchmark("data=pneumoniamnist data.root={data}"),
    "knees": Benchmark("data=folder data.root={data}/kneeKL224", (*_COMPARED, AUTOGLUON)),
    "odir": Benchmark(_ODIR),
    "diabetes": Benchmark(f"{_ODIR} data.finding=D"),
    "hc18": Benchmark(
        f"""{_STUDY}/hc18 'data.columns.label=head circumference (mm)' "data.covariates=['pixel size(mm)']" """
    ),
    "acdc": Benchmark(_ACDC),
    "acdc_measured": Benchmark(f"{_ACDC} data.masks=measure", (*_COMPARED, "covariates")),
    "vessels": Benchmark("data=vesselmnist3d data.root={data}"),
    "gliomas": Benchmark(_GLIOMAS),
    "gliomas_by_site": Benchmark(f"{_GLIOMAS} data.csv={{table}} study.leave_out=site", table=inputs.gliomas_with_site),
    "busi64": Benchmark("data=folder data.root={data}/busi", _PRETRAINED, is_paired=False),
    "sharper": Benchmark(
        "task=eval ckpt={ckpt} input={table}",
        _PRETRAINED,
        "busi64",
        inputs.sharper_test_scans,
        scoring.of_sharper_scans,
        is_paired=False,
    ),
    "new_tuberculosis": _new_disease("xrays", "tuberculosis"),
    **{
        f"without_{name}": Benchmark(
            f"""{_XRAYS} data.train_size=2000 "data.exclude_classes=['{title}']" """, _PRETRAINED, is_paired=False
        )
        for name, title in _DISEASES.items()
    },
    **{
        f"new_{name}": _new_disease(f"without_{name}", f"COVID-19_Radiography_Dataset/{title}/images")
        for name, title in _DISEASES.items()
    },
    "planted": Benchmark(
        f"task=planted {_XRAYS} planted.steps=150 planted.images=40 planted.methods=[relevance_path,grad_cam]",
        (MAIN,),
        scores=scoring.of_planted_lesions,
        is_paired=False,
    ),
}
