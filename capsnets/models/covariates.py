"""The control that shows what the images add: a logistic regression on the covariates alone."""

import torch
from torch import Tensor, nn

from capsnets.models.base import Classifier, Input, Output
from capsnets.models.registry import register_model

NAME = "covariates"
# The regression is solved before the first step, as it is for any model with covariates. The steps change little.
_RECIPE = {"lr": 1e-5, "epochs": 1, "monitor": "last", "image_size": 8, "augment": {"flip": False}}


@register_model(NAME, _RECIPE)
class CovariatesAlone(Classifier):
    def __init__(self, input: Input, num_classes: int) -> None:
        super().__init__(input, num_classes)
        self.stem = nn.AdaptiveAvgPool2d(1)
        self.intercept = nn.Parameter(torch.zeros(num_classes))

    def classify(self, features: Tensor) -> Output:
        logits = 0 * features[:, :1, 0, 0] + self.intercept
        return Output(logits, logits.softmax(-1), None, {})
