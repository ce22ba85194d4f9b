"""Capsule layers, for use in any PyTorch network."""

from capsnets.layers.matrix import Capsules, ClassCapsules, ConvCapsules, PrimaryCapsules

__all__ = ["Capsules", "ClassCapsules", "ConvCapsules", "PrimaryCapsules"]
