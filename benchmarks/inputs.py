"""The few tables that a user would have to write for a benchmark."""

from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.formats.tables import read_table

_IMAGES_OF_A_DISEASE = 400


def some_images(folder: str, data: Path, trained: Path | None) -> pd.DataFrame:
    paths = sorted(str(path) for path in (data / folder).glob("*.png"))
    return pd.DataFrame({"path": np.random.default_rng(0).permutation(paths)[:_IMAGES_OF_A_DISEASE]})


def gliomas_with_site(data: Path, trained: Path | None) -> pd.DataFrame:
    table = read_table(data / "kaggle_3m" / "data.csv")
    return table.assign(site=table["Patient"].str.split("_").str[1])


def sharper_test_scans(data: Path, trained: Path | None) -> pd.DataFrame:
    """Returns the files at 256 pixels of the scans that a run was tested on at 64."""
    assert trained is not None
    tested = read_table(trained / "predictions.csv")
    folder = data / "busi256" / "Dataset_BUSI_with_GT"
    paths = [str(folder / Path(path).parent.name / f"{Path(path).stem}.jpg") for path in tested["path"]]
    return pd.DataFrame({"path": paths, "label": tested["label"]})


def was_not_used_for_choices(predictions: pd.DataFrame) -> pd.Series:
    """Settings were chosen on the scans of BrEaST whose case number is divisible by 3."""
    return predictions["path"].str.extract(r"case(\d+)\.\w+$")[0].astype(int) % 3 != 0
