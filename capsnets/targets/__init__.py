"""What is predicted. Each kind is a file here, and other code calls its `Target` without asking which it is."""

from collections.abc import Sequence
from typing import Any

from capsnets.checks import require_choice
from capsnets.models import Classifier
from capsnets.targets.base import KINDS, Target
from capsnets.targets.classes import Classes
from capsnets.targets.findings import Findings
from capsnets.targets.grades import EXPECTED, Grades
from capsnets.targets.number import Number
from datamodules.manifest import Manifest


def _kind(name: str) -> type[Target]:
    require_choice("data.target", name, KINDS)
    return KINDS[name]


def _default_kind(model: Classifier) -> type[Target]:
    return Findings if model.sample_head and model.sample_head.has_findings else Classes


def target_of(model: Classifier) -> Target:
    stored = model.target or _default_kind(model).kind
    settings: dict[str, Any] = {"kind": stored} if isinstance(stored, str) else dict(stored)
    return _kind(settings.pop("kind"))(model.classes, **settings)


def target_for(manifest: Manifest) -> Target:
    kind = _kind(manifest.options.target or manifest.labels.kind)
    if kind.label_kind != manifest.labels.form:
        raise ValueError(
            f"data.target={kind.kind} needs labels that are {kind.label_kind}, and these are {manifest.labels.form}. "
            "Leave it out, or name the labels with data.columns.label or data.findings."
        )
    return kind.of(manifest)


def require_target(model: Classifier, target: Target) -> None:
    if (_default_kind(model) is Findings) != (needs_findings := "findings" in target.model_options):
        cure = f"findings={needs_findings}"
        raise ValueError(f"The model does not fit the labels. Create it with {cure}, or give it by its name.")
    target.require_model(model)


def target_in_titles(titles: Sequence[Any]) -> Target:
    """This is for a table from outside, which brings no target with it."""
    names = [title[2:] for title in titles if isinstance(title, str) and title.startswith("p_")]
    if len(names) < 2 and "prediction" in titles:
        return Number.titled()
    if len(names) < 2:
        raise ValueError(
            "A predictions table needs a column p_NAME with the probability of each class, or a number as prediction."
        )
    if Findings(names).has_columns_in(titles):
        return Findings(names)
    return Grades(names) if EXPECTED in titles else Classes(names)
