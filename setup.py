"""Builds the C kernel, and lists the packages. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

C_FILES = Path("rolloutstore/kernel/c")
# Buffers joined the stable ABI in Python 3.11. So 3.10 has a wheel of its own, and one serves all later versions.
IS_STABLE = sys.version_info >= (3, 11)
GCC_FLAGS = ["-O3", "-std=c11", "-fvisibility=hidden"]
FLAGS = {
    "msvc": ["/std:c11"],
    "mingw32": [*GCC_FLAGS, "-Wa,-muse-unaligned-vector-move"],  # GCC does not align the stack for AVX on Windows
}


class BuildKernel(build_ext):
    def build_extension(self, extension):
        extension.extra_compile_args = FLAGS.get(self.compiler.compiler_type, GCC_FLAGS)
        super().build_extension(extension)


if __name__ == "__main__":
    setup(
        # The folder converters/ installs inside the package, so that there is only one.
        package_dir={"rolloutstore": "rolloutstore", "rolloutstore.converters": "converters"},
        packages=[
            *find_packages(include=["rolloutstore*"]),
            *(f"rolloutstore.{name}" for name in find_packages(include=["converters*"])),
        ],
        ext_modules=[
            Extension(
                "rolloutstore.kernel._native",
                sources=sorted(path.as_posix() for path in C_FILES.glob("*.c")),
                depends=sorted(path.as_posix() for path in C_FILES.glob("*.h")),
                define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE else [],
                py_limited_api=IS_STABLE,
                optional=True,  # without a compiler, the NumPy twin runs
            )
        ],
        cmdclass={"build_ext": BuildKernel},
        options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
    )
