"""Gives each job a cgroup that holds it to its memory, CPUs and devices, where systemd has delegated one."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from duetto.platform.launch.launcher_client import Launcher
from duetto.platform.units import MILLI

_PERIOD = 100_000  # microseconds
_LEAST_QUOTA = 1000
_WEIGHT_OF_A_CPU, _MOST_WEIGHT = 100, 10_000


class Confinement(NamedTuple):
    memory: int  # 0 is no limit
    millicpus: int  # likewise
    pinned: Collection[int]
    denied_devices: Sequence[tuple[int, int]]


def control_values(confinement: Confinement) -> dict[str, object]:
    """A pinned job shares its CPUs by weight, and may use what the others leave. Any other job gets a quota."""
    values: dict[str, object] = {}
    if confinement.memory:
        values |= {"memory.max": confinement.memory, "memory.oom.group": 1, "memory.swap.max": 0}
    if confinement.pinned:
        values["cpuset.cpus"] = ",".join(map(str, sorted(confinement.pinned)))
    if confinement.millicpus:
        values["cpu.weight"] = min(_MOST_WEIGHT, max(1, confinement.millicpus * _WEIGHT_OF_A_CPU // MILLI))
        if not confinement.pinned:
            values["cpu.max"] = f"{max(_LEAST_QUOTA, confinement.millicpus * _PERIOD // MILLI)} {_PERIOD}"
    return values


async def confine(cgroup: str, confinement: Confinement, launcher: Launcher) -> None:
    """A control that the kernel lacks is left out. If the devices cannot be denied, the job does not start."""
    Path(cgroup).mkdir(exist_ok=True)
    _write(cgroup, control_values(confinement))
    if confinement.denied_devices and launcher.is_privileged:
        await launcher.deny_devices(cgroup, confinement.denied_devices)


def restore_cpu_limits(cgroup: str, millicpus: int, pinned: Collection[int]) -> None:
    """A restart of the systemd unit removes the limits of running jobs, all but the filter on their devices.

    The memory limit is not put back, because the kernel has forgotten what the job holds. Its supervisor measures it.
    """
    _write(cgroup, control_values(Confinement(0, millicpus, pinned, ())))


async def kill(cgroup: str) -> None:
    """Kill a job's processes, whatever their account, and return when they have gone."""
    with suppress(OSError):
        Path(cgroup, "cgroup.kill").write_text("1")
        while "populated 1" in Path(cgroup, "cgroup.events").read_text():
            await asyncio.sleep(0.02)


def remove(cgroup: str) -> None:
    """Call once the job has ended. A job that ran as the service may have made cgroups of its own."""
    for folder in [*sorted(Path(cgroup).rglob("*/"), reverse=True), Path(cgroup)]:
        with suppress(OSError):
            folder.rmdir()


def _write(cgroup: str, values: dict[str, object]) -> None:
    for name, value in values.items():
        with suppress(OSError):
            Path(cgroup, name).write_text(str(value))
