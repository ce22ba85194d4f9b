"""The section of a run's or a study's report that shows the parts that decided beside similar training patches."""

from itertools import islice

import numpy as np

from capsnets.explain.cases import Cases
from capsnets.explain.deciding_parts import deciding_parts, routed_head, similar_patches
from capsnets.explain.drawn import title_of
from capsnets.explain.remembering import remembered_features
from capsnets.training.features import cached_features
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from experiments.reports import explanation_plots as plots
from experiments.reports.explanations import describe_parts
from experiments.reports.page import Page, Picture

_EXAMPLES = 3


def _examples(test: Subset) -> Subset:
    """Takes random samples, with different labels as far as there are any."""
    order = np.random.default_rng(0).permutation(test.size)
    firsts = np.sort(np.unique(test.labels[order].nan_to_num().numpy(), return_index=True, axis=0)[1])
    return test.select(np.array(list(dict.fromkeys([*order[firsts], *order]))[:_EXAMPLES]))


def add_parts(page: Page, predictor: Predictor, manifest: Manifest, split: np.ndarray) -> None:
    """`split` names the part of each row for this predictor. Of an ensemble, the parts are the first member's."""
    model, target = predictor.models[0], predictor.target
    train, test = (
        Subset.labelled(manifest, manifest.leads[split[manifest.leads] == part], manifest.numbered_labels)
        for part in ("train", "test")
    )
    if routed_head(model) is None or not (train.size and test.size):
        return
    with cached_features(predictor.models, manifest.options), remembered_features(predictor.models):
        cases = Cases.of(predictor, examples := _examples(test), None)
        classes = target.leading(cases.answers).tolist()
        named = [deciding_parts(model, *case) for case in zip(cases.samples, cases.places, classes, strict=True)]
        if not any(named):
            return
        similar = iter(similar_patches(model, [part for parts in named for part in parts], train))
    section = "The parts that decided"
    page.add(
        section,
        "The model has sorted the patches of its training images into parts, without their labels. For a few random "
        f"test {manifest.unit}, each row shows a part that decided. Beside it are the most similar patches of that "
        "part among a few hundred training images, under their images' labels.",
    )
    for index, parts in enumerate(named):
        if parts:
            rows = [
                [(target.describe_label(found.label), found.patch) for found in row]
                for row in islice(similar, len(parts))
            ]
            answer = target.describe_answer(cases.answers.iloc[index].to_dict())
            caption = f"{title_of(cases.samples[index])}. Predicted: {answer}. "
            caption += f"Labelled: {target.describe_label(examples.labels[index])}. "
            caption += describe_parts(target, classes[index])
            figure = plots.deciding_parts(cases.images[index], parts, rows)
            page.add(section, Picture(f"parts/{index + 1}", figure, caption, private=True))
