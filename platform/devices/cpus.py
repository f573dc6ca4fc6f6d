"""The driver for CPUs: chooses the cores that a job is pinned to."""

import math
from collections import Counter
from collections.abc import Sequence

from duetto.platform.devices.sysfs import Processors
from duetto.platform.topology import DeviceGroup, Node
from duetto.platform.units import MILLI


def unit_cpus(node: Node, found: Processors) -> list[tuple[int, ...]]:
    """The real CPUs of each of the node's `cpu` devices; none for a unit that this machine does not have."""
    return [cpus for group in node.devices if group.kind == "cpu" for cpus in group_cpus(group, found)]


def group_cpus(group: DeviceGroup, found: Processors) -> list[tuple[int, ...]]:
    ids = group.cpu_ids or next((cluster.cpus for cluster in found.clusters if cluster.model == group.model), ())
    units = [ids[number * group.cores : (number + 1) * group.cores] for number in range(group.count)]
    return [unit if len(unit) == group.cores and set(unit) <= set(found.cpus) else () for unit in units]


class CpuDriver:
    def __init__(self, node: Node, found: Processors, load: Counter[int], *, pin: bool) -> None:
        """`load` holds the thousandths in use of each real CPU, and is shared by all the nodes on one machine."""
        self._found = found
        self._load = load
        self._units = unit_cpus(node, found)
        # Under a CPU quota the cores are shared with other containers, which would all choose the same ones.
        self._pin = pin and node.cpus <= found.quota == len(found.cpus)

    def choose(self, millicpus: int, units: Sequence[int], near: Sequence[int | None] = ()) -> dict[int, int]:
        """The CPUs for a job and the thousandths that it takes of each; none if it is not to be pinned.

        `near` has the NUMA node of each of the job's GPUs and FPGAs. Each device is usually driven by a process of its
        own, so the job's CPU time is spread over at least that many CPUs.
        """
        if in_units := [cpu for unit in units for cpu in self._units[unit]]:
            return dict.fromkeys(in_units, MILLI)
        if not self._pin or units or not millicpus:
            return {}
        count = max(math.ceil(millicpus / MILLI), len(near))
        return dict.fromkeys(self._least_used(set(near) - {None})[:count], max(1, millicpus // count))

    def _least_used(self, near: set[int | None]) -> list[int]:
        found, load = self._found, self._load
        if not near:
            idle = Counter(found.numa.get(cpu) for cpu in found.cpus if not load[cpu])
            near = {numa_node for numa_node, _ in idle.most_common(1)}
        busy_cores = {found.cores.get(cpu, cpu) for cpu in found.cpus if load[cpu]}
        slowness = {cpu: order for order, cluster in enumerate(found.clusters) for cpu in cluster.cpus}

        def preference(cpu: int) -> tuple[int, bool, bool, int, int]:
            core = found.cores.get(cpu, cpu)  # a job gets both threads of a core before it shares one
            return load[cpu], found.numa.get(cpu) not in near, core in busy_cores, slowness.get(cpu, 0), core

        return sorted(found.cpus, key=preference)
