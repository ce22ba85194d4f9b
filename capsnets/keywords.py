"""The keywords by which `inspect`, `fit` and `cross_validate` say what an input holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datamodules.discover.inputs import is_files
from datamodules.options import DataOptions
from datamodules.settings import as_list

KEYWORDS = "label", "target", "order", "findings", "covariates", "sample", "sequences", "masks"
_OF_ARRAYS = DataOptions(val_fraction=0.2, test_fraction=0)  # Whoever has arrays keeps their own test images.


def usual_options(data: Any) -> DataOptions:
    return DataOptions() if is_files(data) else _OF_ARRAYS


def option_changes(options: DataOptions, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the data options that the keywords stand for."""
    changes = {name: value for name, value in keywords.items() if value is not None}
    if "label" in changes:
        changes["columns"] = replace(options.columns, label=changes.pop("label"))
    if len(findings := as_list(changes.get("findings"))) == 1:
        changes |= {"finding": findings[0], "findings": []}
    return changes
