"""Every measurement that the docs quote. This package is not installed."""
