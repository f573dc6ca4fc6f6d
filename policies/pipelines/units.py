"""Running a step on one device. Profiling and stages both go through here, so that what is timed is what runs."""

import copy
import ctypes
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tree

from duetto.platform.chains.devices import CORE, groups_of
from duetto.platform.devices.cpus import group_cpus
from duetto.platform.devices.discovery import take_inventory
from duetto.platform.topology import DeviceKind, Topology
from duetto.policies.pipelines.packing import Packed, pack, unpack
from duetto.policies.pipelines.programs import Step


@dataclass(frozen=True)
class Unit:
    """One device, as this process sees it. Torch is used only if the user's code has loaded it."""

    model: str
    kind: DeviceKind
    cpus: tuple[int, ...]
    threads: int = 1
    number: int = 0  # of a GPU among those that CUDA shows, or of an FPGA on its node
    emulated: bool = False

    def enter(self) -> None:
        """Keep every thread of this process to the unit's CPUs."""
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self.cpus)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)

    def runs(self, step: Step) -> bool:
        """Whether the step would really run on this device, and not be emulated."""
        return not self.emulated and (step.fpga if self.kind == "fpga" else step.function) is not None

    def prepare(self, step: Step) -> Callable[[Any], Any]:
        """The step as a function that returns when the device has finished."""
        if (on_fpga := step.fpga) and self.kind == "fpga" and not self.emulated:
            return lambda value: on_fpga(value, self.number)
        function: Any = step.function or (lambda value: value)
        torch = sys.modules.get("torch")
        if torch and isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).eval().to(self._torch_device)

        def call(value: Any) -> Any:
            with torch.no_grad() if torch else nullcontext():
                value = function(value)
            if torch and self._torch_device != "cpu":
                torch.cuda.synchronize(self._torch_device)
            return value

        return call

    def pack(self, value: Any) -> Packed:
        return pack(value if self._torch_device == "cpu" else _moved(value, "cpu"))

    def unpack(self, packed: Packed) -> Any:
        value = unpack(packed)
        return value if self._torch_device == "cpu" else _moved(value, self._torch_device)

    @property
    def _torch_device(self) -> str:
        return f"cuda:{self.number}" if self.kind == "gpu" and not self.emulated else "cpu"


def units_at_hand(topology: Topology) -> list[Unit]:
    """One device of each model that this machine really has, as the node with its host name or else the first."""
    node = next((node for node in topology.machines if node.name == socket.gethostname()), topology.machines[0])
    inventory = take_inventory()
    cpus = inventory.processors.cpus
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number GPUs as the inventory does
    units: dict[str, Unit] = {}
    numbers: Counter[str] = Counter()
    for group in groups_of(inventory.confirm(node)):
        number, numbers[group.kind] = numbers[group.kind], numbers[group.kind] + group.count
        if group.emulated or group.model in units or (group.kind == "gpu" and not _has_cuda()):
            continue
        if group.kind != "cpu":
            units[group.model] = Unit(group.model, group.kind, cpus, number=number)
        else:
            own = cpus[-1:] if group.model == CORE else group_cpus(group, inventory.processors)[0]
            units[group.model] = Unit(group.model, "cpu", own, group.cores)
    return list(units.values())


def keep_freed_memory() -> None:
    """Or glibc gives each item's tensors back to the kernel, and the next item pays a fault for every page."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 256 * 2**20)
    mallopt(mmap_threshold, 32 * 2**20)


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _moved(value: Any, device: str) -> Any:
    if not (torch := sys.modules.get("torch")):
        return value
    return tree.map_structure(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, value)
