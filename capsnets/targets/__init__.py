"""What is predicted. Each kind is a file here, and other code calls its `Target` without asking which it is."""

from collections.abc import Sequence
from typing import Any

from capsnets.checks import require_choice
from capsnets.models import Classifier
from capsnets.targets.base import KINDS, Target
from capsnets.targets.classes import Classes
from capsnets.targets.findings import Findings
from datamodules.manifest import Manifest


def _kind(name: str) -> type[Target]:
    require_choice("data.target", name, KINDS)
    return KINDS[name]


def target_of(model: Classifier) -> Target:
    default = Findings if model.sample_head and model.sample_head.has_findings else Classes
    return _kind(model.target or default.kind)(model.classes)


def target_for(manifest: Manifest) -> Target:
    kind = _kind(manifest.options.target or manifest.labels.kind)
    if kind.label_kind != manifest.labels.kind:
        raise ValueError(
            f"data.target={kind.kind} needs labels that are {kind.label_kind}, and these are {manifest.labels.kind}. "
            "Leave it out, or name the labels with data.columns.label or data.findings."
        )
    return kind(manifest.classes)


def require_target(model: Classifier, target: Target) -> None:
    if target_of(model).label_kind != target.label_kind:
        cure = f"findings={'findings' in target.model_options}"
        raise ValueError(f"The model does not fit the labels. Create it with {cure}, or give it by its name.")


def target_in_titles(titles: Sequence[Any]) -> Target:
    """This is for a table from outside, which brings no target with it."""
    names = [title[2:] for title in titles if isinstance(title, str) and title.startswith("p_")]
    if len(names) < 2:
        raise ValueError("A predictions table needs a column p_NAME with the probability of each class.")
    return Findings(names) if Findings(names).has_columns_in(titles) else Classes(names)
