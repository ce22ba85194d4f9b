"""The part of `benchmarks.autogluon` that runs in AutoGluon's environment, which does not have capsnets."""

import json
import sys
from pathlib import Path

import pandas as pd
import torch
from autogluon.multimodal import MultiModalPredictor


def main() -> None:
    work, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    torch.set_float32_matmul_precision("medium")  # These are bfloat16 products, which capsnets trains with too.
    images = pd.read_csv(work / "images.csv")
    train, val, test = (images.loc[images["part"] == part, ["image", "label"]] for part in ("train", "val", "test"))
    predictor = MultiModalPredictor(label="label", path=str(work / "model"), enable_progress_bar=False)
    predictor.fit(train, tuning_data=val, seed=0, **settings)
    predictor.predict_proba(test[["image"]]).sort_index(axis=1).to_csv(work / "probabilities.csv", index=False)


if __name__ == "__main__":
    main()
