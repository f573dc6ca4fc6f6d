"""Compiles the inner loops of the core and the policies. All other settings are in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# The paths go through the links in duetto/, so that Cython finds each module's declarations under its full name.
FOLDERS = [Path("duetto/platform"), Path("duetto/policies")]
for folder in FOLDERS:
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing or is not a link; build Duetto from a checkout")
SOURCES = sorted(path for folder in FOLDERS for path in folder.glob("*/*.pyx"))
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}

extensions = [
    Extension(".".join(path.with_suffix("").parts), [str(path)], extra_compile_args=["-O2", "-g0", "-ftree-vectorize"])
    for path in SOURCES
]
setup(ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=DIRECTIVES, quiet=True))
