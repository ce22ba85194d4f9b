"""Copies, splits and folds."""
