"""How the kernel's functions are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

# Only entry points are called from Python; leaving the others' wrappers out shortens compilation.
_INNER: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inlined: Callable[[Callable[..., Any]], Any] = njit(forceinline=True, **_INNER)
compiled: Callable[[Callable[..., Any]], Any] = njit(**_INNER)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a multi-threaded function once per machine."""
    # Numba notices changes only to the file that defines a function, so name it after all that it calls.
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += f"_{hashlib.sha256(sources).hexdigest()[:12]}"
    options: dict[str, Any] = {"parallel": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no writable folder for the cache
        return njit(**options)(function)
