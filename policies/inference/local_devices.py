"""Running a step on one device. Profiling and stage actors both use this, so that what is timed is what runs."""

import copy
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tree

from duetto.platform.chains.devices import CPU_CORE, device_groups
from duetto.platform.devices.cpus import group_cpus
from duetto.platform.devices.discovery import take_inventory
from duetto.platform.topology import DeviceGroup, DeviceKind, Topology
from duetto.policies.inference.backends import Backend, BackendError, UnsupportedError
from duetto.policies.inference.onnx_blocks import OnnxBlock
from duetto.policies.inference.programs import Step, StepError, error_summary
from duetto.policies.inference.serialisation import Serialised, deserialise, serialise

_GENERAL = ("cpu", "gpu")  # These kinds run a step's ordinary code without naming a back end.
_DEFAULT_BACKEND = Backend()


@dataclass(frozen=True)
class LocalDevice:
    """A device of this process's own machine. Torch is used only if the user's code has imported it."""

    model: str
    kind: DeviceKind
    cpus: tuple[int, ...]
    threads: int = 1
    number: int = 0  # A GPU is numbered among those that CUDA shows, and an FPGA among those of its node.
    emulated: bool = False
    backend: Backend = _DEFAULT_BACKEND

    def pin(self) -> None:
        """Restrict every thread of this process to the device's CPUs."""
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self.cpus)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)

    def runs(self, step: Step) -> bool:
        """Return whether the step would really run on this device, and not be emulated."""
        if self._has_own_code(step):
            return True
        return step.function is not None and (self.backend.is_named or (not self.emulated and self.kind in _GENERAL))

    def prepare(self, *steps: Step) -> Callable[[Any], Any]:
        """Return consecutive steps as one function, which returns only when the device has finished.

        Consecutive blocks of an ONNX model become one session, so a cut costs nothing unless a plan uses it.
        """
        parts = [(step.name, self._prepared(step)) for step in _joined(steps)]
        if len(steps) == 1:
            return parts[0][1]

        def run(value: Any) -> Any:
            for name, function in parts:
                try:
                    value = function(value)
                except Exception as error:
                    raise StepError(name, error_summary(error)) from error
            return value

        return run

    def serialise(self, value: Any) -> Serialised:
        return serialise(value if self._torch_device in ("cpu", None) else _moved(value, "cpu"))

    def deserialise(self, serialised: Serialised) -> Any:
        value, device = deserialise(serialised), self._torch_device
        return value if device is None or device == "cpu" else _moved(value, device)

    def _has_own_code(self, step: Step) -> bool:
        return step.fpga is not None and self.kind == "fpga" and not self.emulated

    def _prepared(self, step: Step) -> Callable[[Any], Any]:
        if (on_fpga := step.fpga) and self._has_own_code(step):
            return lambda value: on_fpga(value, self.number)
        if isinstance(step.function, OnnxBlock):
            return step.function.load(self.backend.provider_for(self._real_kind, self.number, self.model), self.threads)
        if step.function is None:
            return lambda value: value
        if (device := self._torch_device) is None:
            raise UnsupportedError(f"{self.model!r} names no `torch_device`, so it runs only ONNX models")
        if device != "cpu":
            _require_torch_device(device, self.model, BackendError if self.backend.torch_device else UnsupportedError)
        function: Any = step.function
        torch = sys.modules.get("torch")
        if torch and isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).eval().to(device)

        def call(value: Any) -> Any:
            with torch.no_grad() if torch else nullcontext():
                value = function(value)
            if torch and device != "cpu" and torch.accelerator.is_available():
                torch.accelerator.synchronize(device)
            return value

        return call

    @property
    def _real_kind(self) -> DeviceKind:
        """A device is emulated on the CPU only if it names no back end."""
        return self.kind if self.backend.is_named or (self.kind in _GENERAL and not self.emulated) else "cpu"

    @property
    def _torch_device(self) -> str | None:
        return self.backend.torch_device_for(self._real_kind, self.number)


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
        is_tried = group.names_backend and group.kind != "cpu"  # Its back end will tell whether it is there.
        if group.model in devices or not (is_tried or _is_usable(group)):
            continue
        backend = Backend.of(group)
        if group.kind != "cpu":
            devices[group.model] = LocalDevice(group.model, group.kind, cpus, number=number, backend=backend)
        else:
            own = cpus[-1:] if group.model == CPU_CORE else group_cpus(group, inventory.processors)[0]
            devices[group.model] = LocalDevice(group.model, "cpu", own, group.cores, backend=backend)
    return list(devices.values())


def _is_usable(group: DeviceGroup) -> bool:
    if group.emulated or group.kind != "gpu":
        return not group.emulated
    import torch

    return torch.cuda.is_available()


def _require_torch_device(device: str, unit: str, failure: type[BackendError]) -> None:
    import torch

    try:
        torch.empty(1, device=device)
    except Exception as error:  # Each kind of device raises its own type.
        raise failure(f"{unit!r} needs the torch device {device!r}: {error_summary(error)}") from error


def _joined(steps: Sequence[Step]) -> list[Step]:
    joined: list[Step] = []
    first_name = ""
    for step in steps:
        before = joined[-1].function if joined else None
        both = isinstance(before, OnnxBlock) and isinstance(step.function, OnnxBlock) and before.joined(step.function)
        if both:
            joined[-1] = Step(f"{first_name} to {step.name}", both)
        else:
            joined.append(step)
            first_name = step.name
    return joined


def _moved(value: Any, device: str) -> Any:
    if not (torch := sys.modules.get("torch")):
        return value
    return tree.map_structure(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, value)
