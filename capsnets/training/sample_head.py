"""The part of a model that is fitted before the first step: base rates, and the terms of covariates."""

from torch import Tensor

from capsnets.models import Classifier
from capsnets.targets import target_for, target_of
from capsnets.training.small_fits import minimise, total_loss
from datamodules.discover.covariates import encode_covariates
from datamodules.load.subset import Subset


def fit_sample_head(model: Classifier, train: Subset, class_weights: Tensor | None) -> None:
    """A network soon fits its few images, and would leave the covariates no gradient."""
    if model.target is None or target_of(model).label_kind != train.manifest.labels.form:
        model.target = target_for(train.manifest).stored  # Under a user's own Trainer, nothing else chooses it.
    head, target = model.sample_head, target_of(model)
    target.prepare(model)
    if head is None or head.is_fitted:
        return
    labels = train.labels.to(head.is_fitted.device)
    if head.base_rates is not None:
        head.base_rates.copy_((((labels == 1).sum(0) + 0.5) / ((labels == 0).sum(0) + 0.5)).log())
    if (terms := head.covariates) is not None:
        if set(terms.schema) - set(train.manifest.covariate_titles):
            raise ValueError(f"The model takes the covariates {', '.join(terms.schema)}. Name them in data.covariates.")
        values = encode_covariates(terms.schema, train.manifest.covariates(train.leads)).to(terms.centre)
        terms.standardise_as(values, target.multiplies_covariates)

        def objective() -> Tensor:
            logits = head.offsets(values.new_zeros(len(values), model.num_classes), values)
            penalty = terms.linear.weight.square().sum() / 2 + terms.linear.bias.square().sum() / 200
            return (total_loss(target, logits, labels, class_weights) + penalty) / len(values)

        minimise(objective, terms.parameters(), 200)
        head.zero_grad()
    head.is_fitted.fill_(True)
