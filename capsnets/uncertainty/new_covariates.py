"""Whether a trained model would read an input's covariates as it read those of its training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from capsnets.layers.sample_head import CovariateTerms
from capsnets.models import Classifier
from datamodules.discover.covariate_checks import Learned, require_as_learned
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest


def _learned(members: Sequence[CovariateTerms], name: str) -> Learned:
    """An ensemble knows the categories of all its members, and the widest of their ranges."""
    each = []
    for terms in members:
        place = list(terms.schema).index(name)
        each.append(Learned(terms.schema[name], float(terms.centre[place]), float(terms.scale[place])))
    if numeric := [learned for learned in each if learned.categories is None]:
        return max(numeric, key=lambda learned: learned.scale)
    return each[0]._replace(categories=sorted({category for learned in each for category in learned.categories or ()}))


def require_known_covariates(
    models: Sequence[Classifier], origin: Mapping[str, Any], manifest: Manifest, leads: np.ndarray
) -> None:
    """Stops where the covariates of these samples would change their answers unnoticed."""
    heads = [model.sample_head for model in models if model.sample_head and model.sample_head.is_fitted]
    if not (members := [head.covariates for head in heads if head.covariates]):
        return
    stored = origin.get("data", {})
    is_training_set = manifest.parts is not None and stored.get("fingerprint") == manifest.fingerprint
    is_stored = (stored.get("split_as") or 6) < 6
    for name in members[0].schema:
        if name not in manifest.covariate_titles:
            raise ValueError(f"The model takes the covariate {name!r}. Name it in data.covariates.")
        require_as_learned(name, _learned(members, name), manifest, leads, is_training_set, is_stored)


def require_known_in_batches(models: Sequence[Classifier], origin: Mapping[str, Any], *parts: object) -> None:
    """Only the loaders of an `ImageDataModule` bring a table."""
    for part in parts:
        if isinstance(part, Subset):
            require_known_covariates(models, origin, part.manifest, part.leads)
