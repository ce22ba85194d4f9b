"""How well each score tells unfamiliar images from test images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from capsnets.uncertainty import Prediction, Predictor
from datamodules import DataOptions, ImageDataModule
from datamodules.batches import Split
from datamodules.reading.files import find_images
from datamodules.sets import list_sets
from datamodules.source import source_from_files
from experiments.reporting import plots
from experiments.reporting.page import Picture, Table, number, percent
from experiments.run import Run
from experiments.settings import as_path

_NOISE_IMAGES = 1000


def _unlabelled(images: np.ndarray) -> Split:
    return Split(images, np.arange(len(images)), torch.zeros(len(images), dtype=torch.long))


def _load(name: str, data: ImageDataModule) -> tuple[str, Split]:
    own, size = data.options, data.options.image_size
    if name == "noise":
        shape = min(_NOISE_IMAGES, data.splits["test"].size), data.channels, size, size
        return name, _unlabelled(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    if name == "excluded" or name in map(str, own.exclude_classes):
        split = data.splits["excluded"]
        if not split.size:
            raise ValueError("ood=[excluded] needs a model trained with data.exclude_classes=[NAME].")
        wanted = name == "excluded" or data.source.labels[split.rows] == data.source.classes.index(name)
        return name, split.select(np.flatnonzero(np.broadcast_to(wanted, split.size)))
    options = DataOptions(
        root=None if own.name == "folder" else own.root,
        download=own.download,
        download_timeout=own.download_timeout,
        cache_dir=own.cache_dir,
        skip_unreadable=own.skip_unreadable,
        image_size=size,
        channels=data.channels,
    )
    if name in list_sets() and name != "folder":
        return name, ImageDataModule(replace(options, name=name)).splits["test"]
    folder = as_path(name).absolute()
    if not folder.is_dir() or not (paths := list(find_images(folder))):
        known = ", ".join(known for known in list_sets() if known != "folder")
        raise ValueError(f"ood names {name!r}, which is not a folder of images, nor one of {known}, noise, excluded.")
    options = replace(options, name="ood", root=folder, bit_depth=own.bit_depth)
    return folder.name, _unlabelled(source_from_files(options, paths, [""] * len(paths), [""]).images)


def load_ood_sets(names: Sequence[object], data: ImageDataModule, most: int | None) -> dict[str, Split]:
    sets: dict[str, Split] = {}
    for name in dict.fromkeys(map(str, names)):
        title, split = _load(name, data)
        sets[f"{title}_{len(sets) + 1}" if title in sets or title == "test" else title] = split.sample(most)
    return sets


def separation(known: Tensor, strange: Tensor) -> dict[str, float]:
    """Unfamiliar images are the positives."""
    from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

    truth, scores = np.repeat([0, 1], [len(known), len(strange)]), torch.cat([known, strange]).numpy()
    false_positives, true_positives, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float(false_positives[np.searchsorted(true_positives, 0.95)]),
    }


def measure_ood(run: Run, predictor: Predictor, test: Prediction, sets: dict[str, Split]) -> None:
    predictions = {name: predictor.interpret(predictor.draw_all(split)[0]) for name, split in sets.items()}
    default, everything = predictor.calibration.ood_score, {"test": test} | predictions
    panels = {
        "Aleatoric uncertainty (nats)": {name: p.uncertainty.aleatoric for name, p in everything.items()},
        "Epistemic uncertainty (nats)": {name: p.uncertainty.epistemic for name, p in everything.items()},
        f"OOD score: {default}": {name: p.ood_scores["default"] for name, p in everything.items()},
    }
    summary = [
        [
            name,
            f"{len(p.ood):,}",
            percent(float(p.ood.double().mean())),
            number(float(p.uncertainty.epistemic.mean()), 4),
        ]
        for name, p in everything.items()
    ]
    keep = predictor.calibration.ood_keep
    section = "Uncertainty and unfamiliar images"
    run.page.add(
        section,
        Picture(
            "uncertainty",
            plots.histograms(panels, predictor.calibration.ood_threshold()),
            "Aleatoric uncertainty is doubt that all weight samples share; epistemic is their disagreement.",
        ),
        Table(
            "flagged",
            ["Images", "Count", "Flagged as OOD", "Mean epistemic"],
            summary,
            f"The threshold on the {default} score lets {keep:.0%} of validation images pass.",
        ),
    )
    for name, strange in predictions.items():
        ratio = strange.uncertainty.epistemic.mean() / test.uncertainty.epistemic.mean()
        metrics, rows = {"flagged": float(strange.ood.double().mean()), "epistemic_ratio": float(ratio)}, []
        for score, values in strange.ood_scores.items():
            results = separation(test.ood_scores[score], values)
            metrics |= {f"{score}/{key}": value for key, value in results.items()}
            if score != "default":
                rows.append([f"{score} (default)" if score == default else score, *map(number, results.values())])
        run.add_metrics({f"ood/{name}/{key}": value for key, value in metrics.items()})
        caption = f"Telling {name} (the positives) from test images. An AUROC of 0.5 is chance."
        run.page.add(
            section, Table(f"ood/{name}", [f"Score, against {name}", "AUROC", "AUPR", "FPR at 95% TPR"], rows, caption)
        )
