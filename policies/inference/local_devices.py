"""Running a step on one device. Profiling and stage actors both use this, so that what is timed is what runs."""

import copy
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

from duetto.platform.chains.devices import CPU_CORE, device_groups
from duetto.platform.devices.cpus import group_cpus
from duetto.platform.devices.discovery import take_inventory
from duetto.platform.topology import DeviceKind, Topology
from duetto.policies.inference.programs import Step
from duetto.policies.inference.serialisation import Serialised, deserialise, serialise


@dataclass(frozen=True)
class LocalDevice:
    """A device of this process's own machine. Torch is used only if the user's code has imported it."""

    model: str
    kind: DeviceKind
    cpus: tuple[int, ...]
    threads: int = 1
    number: int = 0  # A GPU is numbered among those that CUDA shows, and an FPGA among those of its node.
    emulated: bool = False

    def pin(self) -> None:
        """Restrict every thread of this process to the device's CPUs."""
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self.cpus)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)

    def runs(self, step: Step) -> bool:
        """Return whether the step would really run on this device, and not be emulated."""
        return not self.emulated and (step.fpga if self.kind == "fpga" else step.function) is not None

    def prepare(self, step: Step) -> Callable[[Any], Any]:
        """Return the step as a function that returns only when the device has finished."""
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

    def serialise(self, value: Any) -> Serialised:
        return serialise(value if self._torch_device == "cpu" else _moved(value, "cpu"))

    def deserialise(self, serialised: Serialised) -> Any:
        value = deserialise(serialised)
        return value if self._torch_device == "cpu" else _moved(value, self._torch_device)

    @property
    def _torch_device(self) -> str:
        return f"cuda:{self.number}" if self.kind == "gpu" and not self.emulated else "cpu"


def local_devices(topology: Topology) -> list[LocalDevice]:
    """Return one real device of each model. This machine is the node that has its host name, or else the first node."""
    node = next((node for node in topology.machines if node.name == socket.gethostname()), topology.machines[0])
    inventory = take_inventory()
    cpus = inventory.processors.cpus
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # CUDA must number GPUs as the inventory does.
    devices: dict[str, LocalDevice] = {}
    numbers: Counter[str] = Counter()
    for group in device_groups(inventory.confirm(node)):
        number, numbers[group.kind] = numbers[group.kind], numbers[group.kind] + group.count
        if group.emulated or group.model in devices or (group.kind == "gpu" and not _has_cuda()):
            continue
        if group.kind != "cpu":
            devices[group.model] = LocalDevice(group.model, group.kind, cpus, number=number)
        else:
            own = cpus[-1:] if group.model == CPU_CORE else group_cpus(group, inventory.processors)[0]
            devices[group.model] = LocalDevice(group.model, "cpu", own, group.cores)
    return list(devices.values())


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _moved(value: Any, device: str) -> Any:
    if not (torch := sys.modules.get("torch")):
        return value
    return tree.map_structure(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, value)
