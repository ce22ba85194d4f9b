"""The report on planted lesions."""

from capsnets.explain.lesions import KINDS
from capsnets.explain.localisation import Localisation
from experiments.reports import explanation_plots as plots
from experiments.reports.page import Page, Picture, Table, number, percent

HEADER = [
    "Method",
    *(f"Peak on {kind}" for kind in KINDS[1:]),
    "Relevance inside",
    "Shuffled: correlation",
    "ms an image",
]
_LEAST_ACCURACY = 0.9
_DRAWN = 9


def warnings(found: Localisation) -> list[str]:
    missed = [f"{kind} ({percent(share, 0)})" for kind, share in found.accuracy.items() if share < _LEAST_ACCURACY]
    if not missed:
        return []
    return [
        f"The model is often wrong on {', '.join(missed)}, and no map can show what the model does not see. "
        "Raise planted.steps, planted.contrast or planted.radius."
    ]


def rows(found: Localisation) -> list[list[str]]:
    return [
        [
            method,
            *(percent(scores[f"pointing/{kind}"], 0) for kind in KINDS[1:]),
            percent(scores["lesion_share"], 0),
            number(scores.get("randomised_correlation"), 2),
            number(1000 * (scores["seconds_per_image"] or 0), 1),
        ]
        for method, scores in found.metrics.items()
    ]


def add_localisation(page: Page, found: Localisation, private: bool) -> None:
    accuracy = [percent(share) for share in found.accuracy.values()]
    page.add("Does the model see them?", Table("accuracy", list(found.accuracy), [accuracy], "Its accuracy by kind."))
    images, kinds, masks = found.lesions
    caption = (
        f"A lesion covers {percent(float(masks.float().mean()))} of its image, which is what chance would score. "
        "Each map is for the lesion's own kind. A map that keeps its ranks when the weights are shuffled shows the "
        "image, and not the model."
    )
    page.add("Do the maps find them?", Table("localisation", HEADER, rows(found), caption))
    for index in range(min(_DRAWN, len(images))):
        maps = {method: heatmaps[index] for method, heatmaps in found.maps.items()}
        figure = plots.heatmaps(images[index], maps, masks[index])
        caption = f"A {KINDS[kinds[index]]} lesion, outlined."
        page.add("The first images", Picture(f"lesion{index + 1}", figure, caption, private))
