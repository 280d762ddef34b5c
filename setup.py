"""Builds the C kernel. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

C_FILES = Path("rolloutstore/kernel/c")

setup(
    ext_modules=[
        Extension(
            "rolloutstore.kernel._native",
            sources=sorted(path.as_posix() for path in C_FILES.glob("*.c")),
            depends=[(C_FILES / "kernel.h").as_posix()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,  # without a compiler, the NumPy twin runs
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
