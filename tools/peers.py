"""`python tools/peers.py fastai|autogluon STUDY`: another library's accuracy and time on the folds of a study.

It needs an environment of its own, with `pip install fastai autogluon.multimodal`, and not capsnets. Each library gets
the fold's training images, and chooses its weights on the fold's validation and calibration images.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

_FASTAI_EPOCHS = 4  # `fine_tune` has no default; its tutorials take one to four


def with_fastai(fitted: pd.DataFrame, test: pd.DataFrame, arguments: argparse.Namespace) -> np.ndarray:
    from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, set_seed, vision_learner

    set_seed(0)
    loaders = ImageDataLoaders.from_df(
        fitted, "/", valid_col="is_valid", item_tfms=Resize(224), batch_tfms=aug_transforms(), num_workers=0
    )
    size = {"img_size": 224} if arguments.backbone.startswith("vit") else {}
    learner = vision_learner(loaders, arguments.backbone, **size)
    with learner.no_bar():
        learner.fine_tune(_FASTAI_EPOCHS)
        return learner.get_preds(dl=loaders.test_dl(test))[0].float().numpy()


def with_autogluon(fitted: pd.DataFrame, test: pd.DataFrame, arguments: argparse.Namespace) -> np.ndarray:
    from autogluon.multimodal import MultiModalPredictor

    train, val = (fitted.loc[fitted["is_valid"] == is_valid, ["path", "label"]] for is_valid in (False, True))
    settings = {"model.timm_image.checkpoint_name": arguments.backbone}
    with tempfile.TemporaryDirectory() as folder:
        predictor = MultiModalPredictor(label="label", path=f"{folder}/model", enable_progress_bar=False)
        predictor.fit(train, tuning_data=val, hyperparameters=settings, time_limit=arguments.seconds)
        return predictor.predict_proba(test[["path"]]).sort_index(axis=1).to_numpy()


def _summary(truth: np.ndarray, probabilities: np.ndarray) -> str:
    auroc = np.mean([roc_auc_score(truth == label, own) for label, own in enumerate(probabilities.T)])
    return f"accuracy {(probabilities.argmax(1) == truth).mean():.1%}, macro AUROC {auroc:.3f}"


def main() -> None:
    libraries = {"fastai": with_fastai, "autogluon": with_autogluon}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("study", type=Path)
    parser.add_argument("--backbone", default="convnext_tiny.in12k_ft_in1k")
    parser.add_argument("--seconds", type=int, help="AutoGluon's time limit for a fold; by default it has none")
    arguments = parser.parse_args()
    if arguments.seconds and arguments.library != "autogluon":
        parser.error("Only AutoGluon has a time limit.")
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("medium")  # bfloat16 products, which capsnets trains with too
    labels, probabilities = [], []
    for file in sorted((arguments.study / "folds").glob("*.csv")):
        table = pd.read_csv(file)[["path", "label", "split"]]
        test = table[table["split"] == "test"]
        fitted = table[table["split"].isin(["train", "val", "calibration"])]
        fitted = fitted.assign(is_valid=fitted["split"] != "train")
        probabilities.append(libraries[arguments.library](fitted, test, arguments).astype(float))
        labels.append(np.searchsorted(sorted(set(table["label"])), test["label"]))
        pooled = _summary(np.concatenate(labels), np.concatenate(probabilities))
        seconds = sum(os.times()[:4])  # of the processor, and with the libraries' own workers
        print(f"{file.stem}: {_summary(labels[-1], probabilities[-1])}. So far: {pooled}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
