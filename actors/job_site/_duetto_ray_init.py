"""Lets a script that was written to start its own Ray, as with `ray.init(num_cpus=4)`, join the service's cluster.

Ray refuses such arguments when RAY_ADDRESS is set, and with `address="local"` it would start a stock head. Every Python
job loads this module, so it imports nothing at its start that Python has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_FOR_A_NEW_CLUSTER = (
    "num_cpus",
    "num_gpus",
    "resources",
    "labels",
    "object_store_memory",
    "_system_config",
    "_enable_object_reconstruction",
    "_node_name",
    "_temp_dir",
)


def install() -> None:
    sys.meta_path.insert(0, _RayFinder())


class _RayFinder:
    """Finds `ray` as Python would, and wraps its `init` once it has been imported."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "ray":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: "Any") -> None:
                execute(module)
                if module.__name__ == "ray" and hasattr(module, "init"):
                    module.init = _joining(module.init)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _joining(stock_init: "Callable[..., Any]") -> "Callable[..., Any]":
    import functools

    @functools.wraps(stock_init)
    def init(address: str | None = None, **options: "Any") -> "Any":
        if address in (None, "local") and os.environ.get("RAY_ADDRESS"):
            ignored = [name for name in _FOR_A_NEW_CLUSTER if options.pop(name, None) is not None]
            if ignored := ['address="local"'] * bool(address) + ignored:
                sys.stderr.write(f"duetto: ray.init() joins the service's Ray, and ignores {', '.join(ignored)}\n")
            address = None
        return stock_init(address, **options)

    return init
