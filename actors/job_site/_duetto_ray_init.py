"""Gives a job's `ray.init()` a cluster: the job's own, which it may have to start, or else the service's.

That includes a script that was written to start its own Ray. Ray refuses `ray.init(num_cpus=4)` when RAY_ADDRESS is
set, and with `address="local"` it would start a stock head. Every Python job loads this module, so it imports nothing
at its start that Python has not already loaded, and it keeps to the syntax of Python 3.6.
"""
# ruff: noqa: PTH110, PTH118, PTH123

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ON_DEMAND = "no_cluster_yet://submit-this-job-with---ray"
"""RAY_ADDRESS in a job that has no cluster yet. If this module was kept out, Ray's error quotes it."""

_CHOOSE_A_PYTHON = ("py_executable", "pip", "uv", "conda", "container", "image_uri")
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
    def init(address: "str | None" = None, **options: "Any") -> "Any":
        if address in (None, "local", "auto", ON_DEMAND):
            own = _own_cluster()
            ignored = [name for name in _FOR_A_NEW_CLUSTER if options.pop(name, None) is not None]
            ignored = ['address="local"'] * (address == "local") + ignored
            if ignored:
                whose = "the job's own" if own else "the service's"
                sys.stderr.write(f"duetto: ray.init() joins {whose} Ray, and ignores {', '.join(ignored)}\n")
            if own:
                os.environ.pop("RAY_AUTH_TOKEN", None)
                os.environ.update(own["variables"])
                if own["python_prefix"] != sys.prefix:
                    _use_this_python(options)
            address = None
        return stock_init(address, **options)

    return init


def _own_cluster() -> "Any":
    """The description of the job's own cluster, or None if the job is to join the one that RAY_ADDRESS names."""
    import fcntl
    import json

    folder = os.environ.get("DUETTO_JOB_DIR", "")
    described = os.path.join(folder, "ray-cluster.json")
    if not (folder and os.path.exists(described)):
        if (os.environ.get("RAY_ADDRESS") or ON_DEMAND) != ON_DEMAND:
            return None
        if not (folder and os.path.exists(os.environ.get("DUETTO_PYTHON", ""))):
            raise RuntimeError("Duetto cannot start Ray here: the job is in a container, or has lost its variables")
        with open(os.path.join(folder, "ray-head.log"), "a+") as output:
            fcntl.lockf(output, fcntl.LOCK_EX)  # The job's processes share one cluster.
            if not os.path.exists(described):
                _start_head(described, output)
    with open(described) as file:
        return json.load(file)


def _start_head(described: str, output: "Any") -> None:
    """The head lasts as long as the job, so it must not hold a pipe that this process writes to."""
    import subprocess
    import time

    command = [os.environ["DUETTO_PYTHON"], "-P", "-m", "duetto.actors.job_ray", "head"]
    head = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
    while not os.path.exists(described):
        if head.poll() is not None:
            output.seek(0)
            raise RuntimeError(f"the job's Ray cluster did not start: {output.read().strip()}")
        time.sleep(0.05)


def _use_this_python(options: "dict[str, Any]") -> None:
    """Tasks need the packages of the caller's environment, as they have when a script starts Ray itself."""
    runtime_env = dict(options.get("runtime_env") or getattr(options.get("job_config"), "runtime_env", None) or {})
    if not any(field in runtime_env for field in _CHOOSE_A_PYTHON):
        options["runtime_env"] = {**runtime_env, "py_executable": sys.executable}
