"""Keeps the modules and names of earlier releases importable after they have moved.

A module that is gone needs only its entry in `MOVED_MODULES`. A module that still exists, but has lost a name, also
needs the line `__getattr__ = old_names.lookup_in(__name__)`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "duetto.client_history": "duetto.client.history",
    "duetto.client_specs": "duetto.client.job_options",
    "duetto.client_types": "duetto.client.results",
    "duetto.platform.chains.stages": "duetto.platform.chains.pipeline_cost",
    "duetto.policies.colocation.zoo": "duetto.policies.inference.builtin_networks",
    "duetto.policies.dual.spaces": "duetto.policies.priced.spaces",
    "duetto.policies.dual.task": "duetto.policies.priced.task",
    "duetto.policies.heuristics.priced": "duetto.policies.priced.policy",
}
"""The present name of each module, by its old name."""

MOVED_NAMES = {
    "duetto.client_types.Attempt": "duetto.client.results.AttemptStatus",
    "duetto.client_types.Share": "duetto.client.results.NodeShare",
    "duetto.policies.dual.task.DualTask": "duetto.policies.priced.task.PricesTask",
    "duetto.policies.heuristics.priced.PricedPlanner": "duetto.policies.priced.policy.Priced",
    "duetto.policies.training.task.Task": "duetto.policies.training.task.TrainingTask",
}
"""The present `module.name` of each class, function or constant, by its old one."""


def lookup_in(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module of this name, which finds what the module used to hold."""

    def lookup(name: str) -> Any:
        if moved := MOVED_NAMES.get(f"{module}.{name}"):
            new_module, _, new_name = moved.rpartition(".")
            return getattr(import_module(new_module), new_name)
        if module in MOVED_MODULES and name != "__path__":
            return getattr(import_module(MOVED_MODULES[module]), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return lookup


class _MovedModuleImporter:
    """Makes a module under an old name. It hands out the objects of the new module, so no code is loaded twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in MOVED_MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lookup_in(module.__name__)


def install() -> None:
    """The importer goes last, so it is asked only about modules that do not exist."""
    sys.meta_path.append(_MovedModuleImporter())
