"""What a page says at its top about the model and the data."""

from datamodules.manifest import Manifest
from datamodules.sets.covid import PUBLISHED
from experiments.reports.page import Page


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


def page_about(title: str, facts: str, manifest: Manifest | None = None) -> Page:
    if manifest is None:
        return Page(title, facts)
    return Page(f"{title} on {manifest.title}", f"{facts} {manifest.describe()}", data_warnings(manifest))
