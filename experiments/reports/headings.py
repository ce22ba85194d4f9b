"""What a page or the terminal says first about the model and the data."""

import numpy as np

from datamodules.discover.groups.finding import describe_groups
from datamodules.labels import NumberLabels
from datamodules.manifest import Manifest
from datamodules.remarks import some
from datamodules.sets.covid import PUBLISHED
from datamodules.split.audit import conflicts
from experiments.reports.flow import left_out_files
from experiments.reports.page import Page, quantity


def data_warnings(manifest: Manifest) -> list[str]:
    warnings = list(manifest.remarks.warnings)
    if manifest.options.name == "covid":
        warnings.append(
            "In this X-ray set, class and hospital are confounded: a network scores well from the images' borders "
            "alone. Run experiment=shortcut_audit before you trust a score."
        )
        if len(manifest) != sum(PUBLISHED.values()):
            warnings.append("This is not the whole published set, so scores are not comparable with the paper's.")
    return warnings


def conflict_warnings(manifest: Manifest) -> list[str]:
    """A study's manifest is never split as a whole, so its own remarks lack this warning."""
    if manifest.copies is None or manifest.public:
        return []
    count = len(conflicts(manifest.copies, manifest.strata, np.flatnonzero(manifest.is_in_use)))
    cases = f"{count:,} case{'s' * (count > 1)}"
    return [f"In {cases}, copies of one picture have different labels. task=inspect shows them."] * bool(count)


def data_in_brief(manifest: Manifest) -> str:
    """Returns what a user should check before a long study: the labels, the inputs and the patients."""
    used = manifest.leads_in_use
    totals = manifest.labels.counts(used)
    counts = some(f"{name} ({totals[name]:,})" for name in manifest.classes)
    labels = f"{manifest.labels.kind.capitalize()}: {counts}."
    if isinstance(manifest.labels, NumberLabels):
        values = manifest.labels.values[used]
        labels = f"Number: {manifest.labels.title}, from {quantity(values.min())} to {quantity(values.max())}."
    lists = {
        "Sequences": manifest.sequences,
        "Covariates": list(manifest.covariate_titles),
        "Files left out": [f"{count:,} {reason}" for reason, count in left_out_files(manifest).items()],
    }
    facts = [labels, *(f"{title}: {some(names)}." for title, names in lists.items() if names)]
    first = f"{manifest.title}: {len(used):,} {manifest.unit}. {' '.join(facts)}"
    return f"{first}\n{describe_groups(manifest, with_example=True)}"


def page_about(title: str, facts: str, manifest: Manifest | None = None) -> Page:
    if manifest is None:
        return Page(title, facts)
    return Page(f"{title} on {manifest.title}", f"{facts} {manifest.describe()}", data_warnings(manifest))
