"""A topology as workflows see it: units that run one task at a time, and the resources that units share."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.errors import InputError
from duetto.platform.topology import DeviceKind, Node, SharedResource, Topology
from duetto.platform.workflows.spec import KINDS

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

MAX_UNITS = 20_000
HOST = "cpu"
"""The model of a node's plain CPUs."""

RESOURCE_KINDS = ("core", "memory", "pcie")
WORST_SLOWDOWN = {"core": 1.4, "memory": 2.6, "pcie": 1.8}
"""Of the hungriest task on a saturated resource. docs/workflows.md names the sources."""

APPETITE_SHAPES = np.array([[1.0, 1.0], [0.58, 2.06], [1.0, 1.0]])
"""Beta distributions of how much a kernel uses, and so suffers on, each kind of resource."""

MEAN_APPETITE = APPETITE_SHAPES[:, 0] / APPETITE_SHAPES.sum(axis=1)


class Unit(NamedTuple):
    """One CPU, GPU or FPGA."""

    node: int
    kind: DeviceKind
    model: str
    number: int  # within its kind, on its node


class Design(NamedTuple):
    """All that decides whether a unit can run a task, and in what time."""

    kind: DeviceKind
    model: str
    speed: float
    cpus: int  # the most that one task can have there
    memory: int | None


class Machine:
    """Arrays by unit, or by resource with a spare last entry that stands for no resource and slows nothing."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.nodes = topology.machines
        self.units: list[Unit] = []
        designs: dict[Design, int] = {}
        design_of: list[int] = []
        reconfiguration: list[float] = []
        onward: list[int] = []
        for index, node in enumerate(self.nodes):
            numbers = dict.fromkeys(KINDS, 0)
            for design, count, seconds in _groups(node):
                if len(self.units) + count > MAX_UNITS:
                    raise InputError(f"workflows can be planned on at most {MAX_UNITS:,} CPUs and devices")
                self.units += [Unit(index, design.kind, design.model, numbers[design.kind] + n) for n in range(count)]
                numbers[design.kind] += count
                design_of += [designs.setdefault(design, len(designs))] * count
                reconfiguration += [seconds] * count
                onward += range(count, 0, -1)
        self.size = len(self.units)
        self.designs = list(designs)
        self.design_of: Indices = np.array(design_of, np.intp)
        self._onward = np.array(onward)  # like units of the node, from this one on
        self.design_count = np.bincount(self.design_of)
        self.reconfiguration: Floats = np.array(reconfiguration, float)
        self.node_of: Indices = np.array([unit.node for unit in self.units], np.intp)
        self.kind_of: Indices = np.array([KINDS.index(unit.kind) for unit in self.units], np.intp)
        self.kind_count = np.maximum(1, np.bincount(self.kind_of, minlength=len(KINDS)))
        speeds = np.array([design.speed for design in self.designs])[self.design_of]
        self.worth: Floats = speeds / speeds.max(initial=0)  # of a second on each unit
        self.is_cpu = self.kind_of == KINDS.index("cpu")
        self._routes: dict[int, tuple[Floats, Floats]] = {}
        self._index_resources()

    def _index_resources(self) -> None:
        unit_at = {(unit.node, unit.kind, unit.number): index for index, unit in enumerate(self.units)}
        self.resources: list[SharedResource] = [resource for node in self.nodes for resource in node.shared]
        none = len(self.resources)
        self.resources_of: Indices = np.full((self.size, len(RESOURCE_KINDS)), none)
        self.node_resources: list[slice] = []
        self.severity: Floats = np.zeros(none + 1)  # the worst slowdown, less 1
        self.share: Floats = np.zeros(none + 1)  # the utilisation that a task of appetite 1 adds
        self.knee: Floats = np.ones(none + 1)  # the utilisation by others at which the slowdown is worst
        first = 0
        for node_index, node in enumerate(self.nodes):
            for index, resource in enumerate(node.shared, first):
                kind = RESOURCE_KINDS.index(resource.kind)
                members = [(k, n) for k in KINDS for n in dict.fromkeys(getattr(resource, f"{k}s"))]
                for device, number in members:
                    place = f"node {node.name!r}, shared resource {resource.name!r}"
                    if (unit := unit_at.get((node_index, device, number))) is None:
                        raise InputError(f"{place}: the node has no {device} {number}")
                    if self.resources_of[unit, kind] != none:
                        raise InputError(f"{place}: {device} {number} is already on another {resource.kind} resource")
                    self.resources_of[unit, kind] = index
                self.severity[index] = (resource.slowdown or WORST_SLOWDOWN[resource.kind]) - 1
                self.share[index], self.knee[index] = _loading(resource.kind, max(2, len(members)))
            self.node_resources.append(slice(first, first := first + len(node.shared)))
        self.share_of: Floats = self.share[self.resources_of]
        self.severity_of: Floats = self.severity[self.resources_of]
        self.knee_of: Floats = self.knee[self.resources_of]

    def total(self, by_unit: Floats) -> Floats:
        """Sums amounts given per unit and kind of resource into one per resource."""
        return np.asarray(np.bincount(self.resources_of.ravel(), by_unit.ravel(), len(self.share)), float)

    def strain(self, demand: Floats, own: Floats) -> Floats:
        """Per unit and kind of resource: the extra time that others' demand costs a task of appetite 1."""
        others = (demand[self.resources_of] - own) / self.knee_of
        return self.severity_of * np.minimum(np.maximum(others, 0), 1)

    def span(self, unit: int, cpus: int) -> slice:
        """The units that a task holds: several CPUs are consecutive ones."""
        return slice(unit, unit + (cpus if self.is_cpu[unit] else 1))

    def latest_in_span(self, times: Floats, cpus: int) -> Floats:
        """For each unit, the largest of `times` over `span`; infinite if the span would run past the last like CPU."""
        if cpus == 1:
            return times
        width = min(cpus, self.size)
        latest = np.lib.stride_tricks.sliding_window_view(np.append(times, np.zeros(width - 1)), width).max(axis=1)
        return np.where(self.is_cpu, np.where(self._onward >= cpus, latest, np.inf), times)

    def transfer(self, source: int, size: float) -> Floats:
        """Seconds for `size` bytes to go from one unit to each of the others."""
        latency, per_byte = self._route(source)
        return latency + size * per_byte if size else np.zeros(self.size)

    def _route(self, source: int) -> tuple[Floats, Floats]:
        unit = self.units[source]
        source += self._onward[source] - 1 if unit.kind == "cpu" else 0  # like CPUs of a node share their memory
        if source not in self._routes:
            near = np.array([self._hop(unit.model, design.model) for design in self.designs])
            far = np.array([self._hop(HOST, design.model) for design in self.designs]) + self._hop(unit.model, HOST)
            far[:, 1] += 1 / (self.topology.bandwidth or np.inf)
            route = np.where((self.node_of == unit.node)[:, None], near[self.design_of], far[self.design_of])
            route[source + 1 - self.designs[self.design_of[source]].cpus : source + 1] = 0
            self._routes[source] = route[:, 0].copy(), route[:, 1].copy()
        return self._routes[source]

    def _hop(self, one: str, other: str) -> Floats:
        """Latency and seconds per byte within a node: over the models' own link, or else through the host."""
        if one == other == HOST:
            return np.zeros(2)
        for link in self.topology.links:
            if {one, other} == set(link.between):
                return np.array([link.latency, 1 / link.bandwidth])
        return np.zeros(2) if HOST in (one, other) else self._hop(one, HOST) + self._hop(HOST, other)

    @cached_property
    def mean_route(self) -> tuple[float, float]:
        """Latency and seconds per byte, averaged over pairs of different units."""
        examples = np.unique(self.design_of, return_index=True)[1]
        sums = self.design_count @ np.array([[part.sum() for part in self._route(unit)] for unit in examples.tolist()])
        latency, per_byte = sums / max(1, self.size * (self.size - 1))
        return float(latency), float(per_byte)


def _groups(node: Node) -> list[tuple[Design, int, float]]:
    """Like units, with their count and reconfiguration time. Clusters of cores, if described, are the CPUs."""
    groups = []
    if node.cpus >= 1 and all(group.kind != "cpu" for group in node.devices):
        groups.append((Design("cpu", HOST, node.speed, int(node.cpus), node.memory), int(node.cpus), 0.0))
    for group in node.devices:
        count = group.count * (group.cores if group.kind == "cpu" else 1)
        design = Design(group.kind, group.model, group.speed, count if group.kind == "cpu" else 1, node.memory)
        groups.append((design, count, float(group.reconfiguration)))
    return groups


def _loading(kind: str, members: int) -> tuple[float, float]:
    """The share and the knee that give each figure under the conditions in which it was measured."""
    if kind == "core":  # worst when every other thread is fully busy
        return 1 / members, 1 - 1 / members
    if kind == "memory":  # worst when every other unit runs an average task
        return min(1.0, 1 / (MEAN_APPETITE[1] * (members - 1))), 1.0
    return 1.0, 1.0  # one hungry neighbour fills a link
