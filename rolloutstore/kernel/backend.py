"""Chooses which kernel runs: C with AVX2 or NEON, portable C, or the NumPy twin."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from rolloutstore.errors import ArgumentError
from rolloutstore.messages import warn

if TYPE_CHECKING:
    from rolloutstore.kernel import _native

    native = _native
else:
    try:
        native = importlib.import_module("rolloutstore.kernel._native")
    except ImportError:
        native = None

VARIABLE = "ROLLOUTSTORE_KERNEL"
DESCRIPTIONS = {
    "avx2": "C kernel, AVX2",
    "neon": "C kernel, NEON",
    "portable": "C kernel, portable",
    "numpy": "NumPy kernel",
}

name = "numpy"
is_native = False


def select(wanted: str) -> str:
    """Switches to the best kernel no better than `wanted`, and returns its name. "avx2" and "neon" rank equal."""
    global name, is_native
    if wanted not in DESCRIPTIONS:
        raise ArgumentError(f"{VARIABLE} must be one of {', '.join(DESCRIPTIONS)}, not {wanted!r}.")
    is_native = native is not None and wanted != "numpy"
    name = native.use_vectors(wanted != "portable") if is_native else "numpy"
    return name


def why_missing() -> str:
    checkout = Path(__file__).parents[2]
    if (checkout / "setup.py").is_file():
        return (
            f"Python found the unbuilt source in {str(checkout)!r}. "
            "Run from another folder, or build it there with `pip install -e .`."
        )
    return "It could not be compiled. Install a C compiler and Python's headers, then reinstall rolloutstore."


select(os.environ.get(VARIABLE) or "avx2")
if native is None and os.environ.get(VARIABLE) != "numpy":
    warn(f"rolloutstore's C kernel is missing, so reads use the slower NumPy kernel. {why_missing()}")
    # Worker processes inherit this, and so do not warn again.
    os.environ[VARIABLE] = "numpy"
