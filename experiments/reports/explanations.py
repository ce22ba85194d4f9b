"""The sections of a report that explain decisions, and test the explanations."""

from collections.abc import Mapping, Sequence

from capsnets.explain.assessment import RANDOMISED_IMAGES, Faithfulness, Removal
from capsnets.explain.decoding import OFFSETS, Decoding
from capsnets.explain.drawn import Case
from capsnets.explain.pointing import Focus
from capsnets.targets.base import Target
from experiments.reports import explanation_plots as plots
from experiments.reports.canvas import short
from experiments.reports.page import Folded, Page, Picture, Table, number, percent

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
_REMOVED = {"neighbours": "filled in from their neighbours", "black": "made black", "blur": "blurred"}
FOCUS = "Where the model looks"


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
        f"On {images:,} images, for the predicted class. Removed pixels are {_REMOVED[removal.baseline]}. Trust the "
        f"{removal.patches} by {removal.patches} patches more: single pixels test mostly how scattered a map is. "
        "A method that cannot beat random, edges and intensity says nothing about the model. Nor does one whose map "
        f"stays as good, or stays the same, when the weights are shuffled (on {min(images, RANDOMISED_IMAGES)} images)."
    )
    details: list[str | Table | Picture] = [
        Table("faithfulness", ["Method", *columns.values(), "ms an image"], rows, caption)
    ]
    kept = float((next(iter(results.values())).curves["deletion"][:, -1] > 0.5).float().mean())
    if kept > _OFTEN:
        details.append(f"{percent(kept, 0)} of the images keep their class when wholly deleted, whatever the map.")
    for prefix, unit in ("patch_", "patches"), ("", "pixels"):
        means = {
            method: (result.curves[f"{prefix}deletion"].mean(0), result.curves[f"{prefix}insertion"].mean(0))
            for method, result in results.items()
        }
        details.append(Picture(f"{prefix}faithfulness", plots.faithfulness(means, unit), f"Mean curves, by {unit}."))
    areas = {method: result.metrics["patch_deletion_auc"] for method, result in results.items()}
    first = next(iter(areas))
    said = f"As the patches that {first.replace('_', ' ')} ranks highest are removed, the mean probability of the "
    said += f"predicted class is {percent(areas[first], 0)}."
    if first != "random" and "random" in areas:
        said += f" In a random order it is {percent(areas['random'], 0)}. A true map gives the lower figure."
    page.add("Are the explanations true?", said, Folded("All methods and curves", details))


def describe_pointing(masks: Focus, unit: str) -> str:
    """`unit` is in the plural."""
    if masks.pointing is None:
        return f"The masks of these {masks.images:,} {unit} are empty, so no heat map can be compared with one."
    return (
        f"The heat map's peak lies inside the mask in {percent(masks.pointing, 0)} of the {unit} with something "
        f"marked ({round(masks.pointing * masks.marked):,} of {masks.marked:,}). A random point of the scan "
        f"would be inside in {percent(masks.chance)}."
    )


def add_focus(page: Page, focus: Mapping[str, Focus]) -> None:
    rows = [
        [_REGIONS[name], f"{part.images:,}", *map(percent, (part.share, part.area, part.pointing, part.chance))]
        for name, part in focus.items()
    ]
    caption = (
        "Relevance on the border, or outside the masks, suggests a shortcut such as a scanner's marks. "
        "experiment=shortcut_audit tests that directly. Empty masks do not count for the peak."
    )
    header = ["Region", "Images", "Share of relevance", "Share of area", "Peak inside", "By chance"]
    page.add(FOCUS, Table("focus", header, rows, caption))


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


def _heatmaps(key: str, case: Case, target: Target, private: bool) -> list[Picture]:
    shows = f"Colour shows {target.describe_heatmap(target.names[case.target])}."
    shows += " The mask is outlined." * (case.mask is not None)
    pictures = []
    if case.planes:
        caption = f"The three planes through the heat map's peak. Slices count from 0, as the file stores them. {shows}"
        pictures.append(Picture(f"{key}/planes", plots.planes(case.planes, target.is_signed), caption, private))
    if not case.planes or len(case.heatmaps) > 1:
        titles = [
            f"{short(target.names[k], 22)}: {target.describe_value(case.probabilities[k])}" for k in case.heatmaps
        ]
        # Long names may be cut to one title, and the padding keeps them apart.
        maps = {
            title + " " * place: heat
            for place, (title, heat) in enumerate(zip(titles, case.heatmaps.values(), strict=True))
        }
        of_others = " The other maps are for the answers above them, and fainter if less probable."
        caption = shows + of_others * (len(maps) > 1)
        figure = plots.heatmaps(case.original, maps, case.mask, case.strengths, target.is_signed)
        pictures.append(Picture(f"{key}/heatmaps", figure, caption, private))
    return pictures


def describe_parts(target: Target, explained: int) -> str:
    shows = "what moves the answer most" if target.is_signed else target.describe_heatmap(target.names[explained])
    unit = "the model's own scale" if target.is_signed else "the log-odds"
    return f"The marked parts are {shows}. The figure beside a part's number is its effect on {unit}."


def _details(key: str, case: Case, target: Target, private: bool) -> list[Table | Picture]:
    header, caption = [target.wording.noun.capitalize(), "Probability"], ""
    rows = [[target.names[k], percent(probability)] for k, probability in case.probabilities.items()]
    pictures = []
    if case.parts:
        figure = plots.deciding_parts(case.image, case.parts)
        pictures.append(Picture(f"{key}/deciding_parts", figure, describe_parts(target, case.target), private))
    if case.capsules:
        for row, (*measures, verdict) in zip(rows, case.capsules.measures.values(), strict=True):
            row += [*(number(value, 2) for value in measures), _VERDICTS[verdict]]
        header += ["Capsule's likelihood", "Signs found", "Signs that fit together", "In words"]
        caption = "The network looks for small signs of each class, and checks that they fit together."
        caption += " Both are relative to the leading class."
        if (weight := case.capsules.weight) < 1:
            caption += f" The capsules have {percent(weight, 0)} of the weight in this answer, and the learned parts "
            caption += "have the rest. The heat map follows both, but these measures and the graph are of the capsules."
        graph = plots.part_whole(case.image, case.capsules.levels, case.target, target.names[case.target])
        legend = "The most relevant capsules of each layer, the pixels that each sees, and what flows between them."
        pictures.append(Picture(f"{key}/parts", graph, legend, private))
    if case.features:  # A user's own module names no layers.
        legend = "What each layer tells apart in this image: the principal components of its feature maps."
        pictures.append(Picture(f"{key}/features", plots.feature_maps(case.features), legend, private))
    tables = [] if target.is_signed else [Table(key, header, rows, caption, private=True)]
    return [*tables, *pictures]


def add_case(page: Page, place: int, case: Case, target: Target, private: bool) -> None:
    key = f"case{place}"
    sentences = [f"Predicted: {case.answer}", case.label and f"Labelled: {case.label}", case.doubt, case.frame]
    sentences += ["The image is unlike the training images, so do not trust this"] * case.is_ood
    page.add(
        f"{place}. {case.name}",
        " ".join(f"{sentence}." for sentence in sentences if sentence),
        *_heatmaps(key, case, target, private),
        *([Folded("How the network decided", details)] if (details := _details(key, case, target, private)) else []),
    )
