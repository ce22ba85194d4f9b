"""What a user may ask of a calibration."""

from dataclasses import replace
from typing import Literal

from datamodules.settings import Count, Flag, Name, Share, options, setting

DEFAULT_SAMPLES = 20
FIXED_BY_FITTING = "flatten", "layers"  # the other options can be changed afterwards
OodScore = Literal["neighbours", "density", "max_probability", "entropy", "mutual_information", "variance", "evidence"]


@options("uncertainty.")
class CalibrationOptions:
    samples: Count | None = setting(None, "Draws of the weights: 20 in training, and then the checkpoint's")
    coverage: Share = setting(0.9, "How often a prediction set holds the true class")
    sets: Literal["both", "marginal", "per_class"] = setting(
        "both", "Where that holds: marginal over all images, per_class in each class, or both"
    )
    ood_score: OodScore = setting(
        "neighbours", "What finds unfamiliar images: neighbours, density, max_probability, entropy, variance, ..."
    )
    ood_keep: Share = setting(0.95, "The share of known images that stay under the threshold for unfamiliar ones")
    layers: Literal["all", "last"] = setting("all", "What the density reads: all layers, or the last")
    flatten: Flag = setting(True, "Confidence falls on unfamiliar images, and decisions stay")
    risk: Share | None = setting(None, "The error rate accepted among images that are not referred")
    risk_confidence: Share = setting(0.9, "How sure the bound on that rate must be")
    positive: Name | None = setting(None, "The class that an operating point is for")
    sensitivity: Share | None = setting(None, "The sensitivity wanted for that class, or for each finding")
    specificity: Share | None = setting(None, "Or the specificity wanted for it")
    fitted_as: Count | None = setting(None, None)  # the format of a stored run, which keeps its way of calibrating
    awaits_folds: Flag = setting(False, None)  # A study calibrates this fit once its other folds are done.

    @property
    def is_earlier(self) -> bool:
        """Whether this is of formats 1 to 5, which flattened before deciding, and filled their sets up."""
        return self.fitted_as is not None

    @property
    def has_point(self) -> bool:
        return self.sensitivity is not None or self.specificity is not None

    def without_point(self) -> "CalibrationOptions":
        return replace(self, positive=None, sensitivity=None, specificity=None)
