"""The recipe, under the name that users import it by."""

from capsnets.training.recipe import Recipe, total_kl

__all__ = ["Recipe", "total_kl"]
