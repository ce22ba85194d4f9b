"""Scores, intervals and comparisons from a predictions table; studies and external validation."""

import lazy_loader

# Names are imported on first use, as __init__.pyi lists them: PyTorch and Lightning take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
