"""The sections of a report that explain decisions, and test the explanations."""

from collections.abc import Mapping, Sequence

from capsnets.explain.assessment import RANDOMISED_IMAGES, Faithfulness, Removal
from capsnets.explain.cases import Case
from capsnets.explain.decoding import OFFSETS, Decoding
from capsnets.explain.pointing import Focus
from experiments.reports import explanation_plots as plots
from experiments.reports.page import Page, Picture, Table, number, percent

_FAITHFULNESS = {
    "patch_deletion_auc": "Patches: deletion area ↓",
    "patch_insertion_auc": "Patches: insertion area ↑",
    "deletion_auc": "Pixels: deletion area ↓",
    "insertion_auc": "Pixels: insertion area ↑",
    "pointing": "Peak inside the mask ↑",
    "randomised_deletion_rise": "Shuffled: deletion rise ↑",
    "randomised_correlation": "Shuffled: correlation ↓",
}
_VERDICTS = {
    "chosen": "It has the most support",
    "parts absent": "Fewer of its signs were found",
    "parts disagree": "Its signs fit together less well",
    "neither: lost by its learned bias": "Its signs are there, but the model needs more for this class",
}
_OFTEN = 0.2
_REGIONS = {"border": "Border: the outer eighth of each side", "mask": "Inside the masks"}


def add_faithfulness(page: Page, results: Mapping[str, Faithfulness], images: int, removal: Removal) -> None:
    if not results:
        return
    columns = {key: title for key, title in _FAITHFULNESS.items() if any(key in r.metrics for r in results.values())}
    rows = [
        [
            method,
            *(number(result.metrics.get(key)) for key in columns),
            number(1000 * (result.metrics["seconds_per_image"] or 0), 2),
        ]
        for method, result in results.items()
    ]
    caption = (
        f"On {images:,} images, for the predicted class, against a {removal.baseline} baseline. Trust the "
        f"{removal.patches} by {removal.patches} patches more: removing single pixels favours any scattered map. "
        "A method that cannot beat random, edges and intensity says nothing about the model. Nor does one whose map "
        f"stays as good, or stays the same, when the weights are shuffled (on {min(images, RANDOMISED_IMAGES)} images)."
    )
    section = "Are the explanations true?"
    page.add(section, Table("faithfulness", ["Method", *columns.values(), "ms an image"], rows, caption))
    kept = float((next(iter(results.values())).curves["deletion"][:, -1] > 0.5).float().mean())
    if kept > _OFTEN:
        cure = " explain.baseline=blur is a fairer test of scans." if removal.baseline == "black" else ""
        warning = f"{percent(kept, 0)} of the images keep their class when wholly deleted, whatever the map."
        page.add(section, warning + cure)
    for prefix, unit in ("patch_", "patches"), ("", "pixels"):
        means = {
            method: (result.curves[f"{prefix}deletion"].mean(0), result.curves[f"{prefix}insertion"].mean(0))
            for method, result in results.items()
        }
        page.add(section, Picture(f"{prefix}faithfulness", plots.faithfulness(means, unit), f"Mean curves, by {unit}."))


def add_focus(page: Page, focus: Mapping[str, Focus]) -> None:
    rows = [
        [_REGIONS[name], f"{region.images:,}", percent(region.share), percent(region.pointing), percent(region.area)]
        for name, region in focus.items()
    ]
    caption = (
        "Relevance on the border, or outside the masks, suggests a shortcut such as a scanner's marks. "
        "experiment=shortcut_audit tests that directly. Empty masks do not count for the peak."
    )
    header = ["Region", "Images", "Share of relevance", "Peak inside", "Share of area"]
    page.add("Where the model looks", Table("focus", header, rows, caption))


def add_decoding(page: Page, decoding: Decoding, classes: Sequence[str], private: bool) -> None:
    """Adds figures 5, 6 and 7 of the relevance-path paper."""
    section = "What the class capsules hold"
    names = [f"dim {dimension + 1}" for dimension in decoding.dimensions]
    grid = plots.image_grid(decoding.varied, names, [[f"{offset:+.2f}" for offset in OFFSETS]])
    varied = "The detected class capsule, redrawn as each of its most telling dimensions moves by the amount above."
    axis = "principal component" if decoding.are_components else "dimension"
    scatter = plots.capsule_scatter(decoding.points, decoding.predicted, classes, axis)
    overlap = "The detected class capsule of each image. Where classes overlap, mistakes are likely."
    page.add(section, Picture("dimensions", grid, varied, private), Picture("capsules", scatter, overlap))
    mistakes = decoding.mistakes
    if mistakes and not mistakes.total:
        page.add(section, f"None of these {len(decoding.points):,} images is misclassified.")
    elif mistakes:
        titles = [[classes[label] for label in choice] for choice in mistakes.choices.values()]
        figure = plots.image_grid(mistakes.drawings, ["image", *mistakes.choices], [[""] * len(titles[0]), *titles])
        caption = (
            "Misclassified images, redrawn from the first, the second and the true class. The true class came second "
            f"in {mistakes.true_class_second} of the {mistakes.total} mistakes among {len(decoding.points):,} images."
        )
        page.add(section, Picture("mistakes", figure, caption, private))


def add_case(page: Page, place: int, case: Case, classes: Sequence[str], private: bool) -> None:
    section = f"{place}. {case.name}"
    key = f"case{place}"
    truth = "" if case.label is None else f" Labelled: {case.label}."
    strange = " The image is unlike the training images, so do not trust this." if case.is_ood else ""
    maps = {f"{rank}. {classes[k][:16]}": heatmap for rank, (k, heatmap) in enumerate(case.heatmaps.items(), 1)}
    caption = f"The pixels that speak for each class, by {case.method.replace('_', ' ')}."
    caption += "" if case.mask is None else " The mask is outlined."
    page.add(section, f"Predicted: {case.answer}.{truth}{f' {case.frame}.' * bool(case.frame)}{strange}")
    page.add(section, Picture(f"{key}/heatmaps", plots.heatmaps(case.original, maps, case.mask), caption, private))

    header = ["Class", "Probability"]
    rows = [[classes[k], percent(probability)] for k, probability in case.probabilities.items()]
    if case.capsules is None:
        page.add(section, Table(key, header, rows, private=True))
    else:
        for row, (*measures, verdict) in zip(rows, case.capsules.measures.values(), strict=True):
            row += [*(number(value, 2) for value in measures), _VERDICTS[verdict]]
        header += ["Capsule's likelihood", "Signs found", "Signs that fit together", "In words"]
        caption = "The network looks for small signs of each class, and checks that they fit together."
        caption += " Both are relative to the leading class."
        graph = plots.part_whole(case.image, case.capsules.levels, case.target, classes[case.target])
        legend = "The most relevant capsules of each layer, the pixels that each sees, and what flows between them."
        page.add(
            section, Table(key, header, rows, caption, private=True), Picture(f"{key}/parts", graph, legend, private)
        )
    if case.features:  # A user's own module names no layers.
        features = plots.feature_maps(case.features)
        page.add(section, Picture(f"{key}/features", features, "The first feature maps of each layer.", private))
