"""Capsule networks that know when they don't know, and can show why they decided."""

import lazy_loader

__version__ = "0.7.0"

# Names are imported on first use, as __init__.pyi lists them: PyTorch and Lightning take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
