"""Measurements of a trained model. Each adds metrics and a section of the report to a run."""
