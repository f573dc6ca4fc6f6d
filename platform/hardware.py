"""The devices and links of a topology, and what it costs to move data between them.

Jobs, workflows, pipelines and co-located networks all read a topology through this module.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import structs

from duetto.platform.topology import DeviceGroup, DeviceKind, Link, Node
from duetto.platform.units import MILLI

CPU_MODEL = "cpu"
"""The model of a node's plain CPUs. In a link, it stands for the host."""


class Site(NamedTuple):
    """A place where a job can run: one node's devices of one model, or its CPUs (model `cpu`)."""

    node: Node  # The site is on this node, whose hidden speed is left out.
    kind: DeviceKind  # It is `cpu`, `gpu`, `fpga` or `npu`.
    model: str  # This is the model of its devices, or `cpu` for the node's plain CPUs.
    size: int  # It has this many thousandths of a device.
    speed: float  # This declared speed applies to jobs that do not give their own on this model.
    price: float  # One device costs this much for an hour.
    numbers: tuple[int, ...] = ()  # Its devices have these numbers within their kind. Plain CPUs have none.
    memory: int | None = None  # Each device has this many bytes.

    @property
    def accelerators_per_cpu(self) -> float:
        """How many devices a job on these plain CPUs could leave without CPUs, for each that it takes."""
        if self.numbers or not self.node.cpus:
            return 0.0
        return sum(group.count for group in self.node.devices if group.kind != "cpu") / self.node.cpus


def sites_of(node: Node) -> list[Site]:
    """The node's plain CPUs, then a site for each set of devices that are alike."""
    alike: dict[tuple[DeviceKind, str, float, float, int | None], list[int]] = {}
    counts: dict[DeviceKind, int] = {}
    for group in node.devices:
        first = counts.get(group.kind, 0)
        counts[group.kind] = first + group.count
        key = (group.kind, group.model, group.speed, group.price, int(group.memory) if group.memory else None)
        alike.setdefault(key, []).extend(range(first, first + group.count))
    devices = (
        Site(node, kind, model, len(numbers) * MILLI, speed, price, tuple(numbers), memory)
        for (kind, model, speed, price, memory), numbers in alike.items()
    )
    return [Site(node, "cpu", CPU_MODEL, round(node.cpus * MILLI), node.speed, node.cpu_price), *devices]


def reconfiguration_times(node: Node) -> list[float]:
    """The seconds that it takes to load a bitstream into each of the node's FPGAs."""
    return [float(group.reconfiguration) for group in node.devices if group.kind == "fpga" for _ in range(group.count)]


def by_model(groups: Iterable[DeviceGroup]) -> dict[str, DeviceGroup]:
    """One group for each model. Where groups describe a model differently, it has the worst of their figures."""
    merged: dict[str, DeviceGroup] = {}
    for group in groups:
        first = merged.get(group.model)
        merged[group.model] = group if first is None else _worst_of(first, group)
    return merged


def _worst_of(first: DeviceGroup, second: DeviceGroup) -> DeviceGroup:
    return structs.replace(
        first,
        count=first.count + second.count,
        memory=min((size for size in (first.memory, second.memory) if size is not None), default=None),
        watts=max(first.watts, second.watts),
        idle_watts=max(first.idle_watts, second.idle_watts),
        scaling=min(first.scaling, second.scaling),
    )


class Route(NamedTuple):
    """The cost of moving data from one device to another."""

    latency: float = 0.0
    seconds_per_byte: float = 0.0

    def seconds(self, size: float) -> float:
        return self.latency + size * self.seconds_per_byte

    def then(self, other: "Route") -> "Route":
        return Route(self.latency + other.latency, self.seconds_per_byte + other.seconds_per_byte)


class Links:
    """The links between models of device, and the network between nodes. Of two equal links, the later one counts."""

    def __init__(self, links: Iterable[Link] = (), bandwidth: float | None = None) -> None:
        self.described = tuple(links)
        self._direct = {frozenset(one.between): Route(float(one.latency), 1 / one.bandwidth) for one in self.described}
        self._network = Route(0.0, 1 / bandwidth if bandwidth else 0.0)

    def direct(self, source: str, target: str) -> Route | None:
        """The link that is described between two models, if there is one."""
        return self._direct.get(frozenset((source, target)))

    def route(self, source: str, target: str, *, same_node: bool = True) -> Route:
        """The models' own link, or else the way through their hosts. A step that is not described costs nothing."""
        if not same_node:
            return self.route(source, CPU_MODEL).then(self._network).then(self.route(CPU_MODEL, target))
        if source == target == CPU_MODEL:
            return Route()
        if (link := self.direct(source, target)) is not None:
            return link
        if CPU_MODEL in (source, target):
            return Route()
        return self.route(source, CPU_MODEL).then(self.route(CPU_MODEL, target))
