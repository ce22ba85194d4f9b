"""Why a model decided: relevance paths, other attribution methods, and tests of whether they are true."""

from capsnets.explain.diagnosis import Diagnosis, diagnose
from capsnets.explain.faithfulness import deletion_curve, insertion_curve
from capsnets.explain.methods import attribute
from capsnets.explain.relevance import RelevancePath, relevance_path

__all__ = [
    "Diagnosis",
    "RelevancePath",
    "attribute",
    "deletion_curve",
    "diagnose",
    "insertion_curve",
    "relevance_path",
]
