"""What a page says at its top about the model and the data."""

from datamodules import ImageDataModule
from datamodules.sets.covid import PUBLISHED
from experiments.reports.page import Page


def data_warnings(data: ImageDataModule) -> list[str]:
    warnings = list(data.warnings)
    if data.options.name == "covid":
        warnings.append(
            "In this X-ray set, class and hospital are confounded: a network scores well from the images' borders "
            "alone. Run experiment=shortcut_audit before you trust a score."
        )
        if len(data.source.labels) != sum(PUBLISHED.values()):
            warnings.append("This is not the whole published set, so scores are not comparable with the paper's.")
    return warnings


def page_about(title: str, facts: str, data: ImageDataModule | None = None) -> Page:
    if data is None:
        return Page(title, facts)
    return Page(f"{title} on {data.title}", f"{facts} {data.describe()}", data_warnings(data))
