"""Which class a report leads with."""

import re

import pandas as pd

from capsnets.predictions.table import classes_of, has_findings

_HEALTHY = re.compile(
    r"(^|[^a-z])(normal|healthy|benign|negative|neg|absent|controls?|clear|uninfected|false|no|non|not|none|without)([^a-z]|$)"
    r"|^(0|n|no[nt]?(tum|cancer|covid|dr|disease|finding|demen|fract).*)$"
)


def disease_of(table: pd.DataFrame, positive: str | None = None) -> str | None:
    """Of two classes: that of the operating point, or the one not named as healthy, or else the rarer."""
    classes = classes_of(table)
    if len(classes) > 2 or has_findings(table):
        return None
    counts = table["label"].value_counts()
    return min(
        classes[::-1], key=lambda name: (name != positive, bool(_HEALTHY.search(name.casefold())), counts.get(name, 0))
    )


def shown_classes(table: pd.DataFrame, positive: str | None = None) -> list[str]:
    """Of two classes only the disease, since the other's scores mirror it."""
    return [disease] if (disease := disease_of(table, positive)) else classes_of(table)


def disease_first(table: pd.DataFrame, positive: str | None = None) -> list[str]:
    disease = disease_of(table, positive)
    return sorted(classes_of(table), key=lambda name: name != disease)
