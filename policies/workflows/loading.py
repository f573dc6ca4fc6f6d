"""Workflow policies by name."""

from collections.abc import Callable
from pathlib import Path

from duetto.platform.errors import InputError
from duetto.platform.workflows.planning import WorkflowPolicy
from duetto.policies.workflows.critical_path import CriticalPath
from duetto.policies.workflows.earliest_finish import EarliestFinish, Paragon
from duetto.policies.workflows.heft import Heft
from duetto.policies.workflows.symphony import WEIGHTS, Symphony, belief_maker, shipped_weights

POLICIES: dict[str, Callable[[], WorkflowPolicy]] = {
    "symphony": lambda: Symphony.load(WEIGHTS / "symphony.safetensors"),
    "critical-path": lambda: CriticalPath(belief_maker("network", shipped_weights())),
    "heft": Heft,
    "eft": EarliestFinish,
    "paragon": Paragon,
    "no-network": lambda: Symphony.load(WEIGHTS / "no-network.safetensors"),
    "oracle": lambda: Symphony.load(WEIGHTS / "symphony.safetensors", "truth"),
}


def load_policy(name_or_file: str) -> WorkflowPolicy:
    """A fresh policy: one of `POLICIES`, or the file of a trained Symphony."""
    if name_or_file in POLICIES:
        return POLICIES[name_or_file]()
    if not Path(name_or_file).exists():
        raise InputError(f"workflow policy {name_or_file!r} is neither a file nor one of {', '.join(POLICIES)}")
    return Symphony.load(Path(name_or_file))
