"""Installs the wrapper around `ray.init`, and then runs the `sitecustomize` that this file hides, if there is one.

Any version of Python may run this file, so it keeps to the oldest syntax.
"""
# ruff: noqa: PTH120, UP036

import os
import sys

if sys.version_info >= (3, 6):
    __import__("_duetto_ray_init").install()

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
