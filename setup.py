"""Compiles the inner loop of the policies that decide in rounds. All other settings are in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# The paths go through the links in duetto/, so that Cython finds each module's declarations under its full name.
SOURCES = sorted(Path("duetto/policies").glob("*/*.pyx"))
if not SOURCES:
    raise SystemExit("duetto/policies is missing or is not a link; build Duetto from a checkout")
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}

extensions = [
    Extension(".".join(path.with_suffix("").parts), [str(path)], extra_compile_args=["-O2", "-g0", "-ftree-vectorize"])
    for path in SOURCES
]
setup(ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=DIRECTIVES, quiet=True))
