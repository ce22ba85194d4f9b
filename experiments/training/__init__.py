"""Fitting a model under Lightning, so that it can be stopped and resumed at any step."""
