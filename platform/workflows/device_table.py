"""The core's sites, one device at a time, with the resources that devices share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Run
from duetto.platform.errors import InputError
from duetto.platform.hardware import Links, Route, Site, reconfiguration_times, sites_of
from duetto.platform.topology import DeviceKind, Node, SharedResource, Topology
from duetto.platform.units import MILLI
from duetto.platform.workflows.spec import KINDS

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

MAX_DEVICES = 20_000

RESOURCE_KINDS = ("core", "memory", "pcie")
WORST_SLOWDOWN = {"core": 1.4, "memory": 2.6, "pcie": 1.8}
"""The slowdown of a task of intensity 1 on a saturated resource. docs/research/workflows.md names the sources."""

INTENSITY_SHAPES = np.array([[1.0, 1.0], [0.58, 2.06], [1.0, 1.0]])
"""Beta distributions of a kernel's intensity: how much it uses each kind of resource, and so suffers on it."""

MEAN_INTENSITY = INTENSITY_SHAPES[:, 0] / INTENSITY_SHAPES.sum(axis=1)


class SiteClass(NamedTuple):
    """All that decides whether a site can run a task, and in what time."""

    field: str  # of a `Share`, that lists such devices; `cpus` for plain CPUs
    kind: DeviceKind
    model: str
    speed: float
    size: int
    node_millicpus: int
    node_memory: int | None
    node_cpu_models: tuple[str, ...]  # of the node's clusters of cores

    @classmethod
    def of(cls, site: Site) -> "SiteClass":
        node = site.node
        field = "cpus" if not site.numbers else "cpu_units" if site.kind == "cpu" else f"{site.kind}s"
        clusters = tuple(group.model for group in node.devices if group.kind == "cpu")
        return cls(field, site.kind, site.model, site.speed, site.size, round(node.cpus * MILLI), node.memory, clusters)


class DeviceTable:
    """Arrays by site, device or resource. A device is one CPU, GPU, FPGA or cluster of cores.

    Arrays by resource have a spare last entry, which stands for no resource and slows nothing.
    """

    def __init__(self, sites: Sequence[Site], links: Links) -> None:
        """`sites` are the core's. If a node has come back changed, only its latest sites get devices.

        No task can use an NPU, so those sites get none either.
        """
        self.sites = list(sites)
        latest = {site.node.name: site.node for site in sites}
        self.nodes = list(latest.values())
        counts = [
            site.size // MILLI if site.node is latest[site.node.name] and site.kind in KINDS else 0 for site in sites
        ]
        self.size = sum(counts)
        if self.size > MAX_DEVICES:
            raise InputError(f"workflows can be planned on at most {MAX_DEVICES:,} CPUs and devices")
        self.site_of: Indices = np.repeat(np.arange(len(sites)), counts)
        ends = np.cumsum(counts).tolist()
        self.of_site = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        self.cpu_site: Indices = np.maximum.accumulate([n * (not site.numbers) for n, site in enumerate(sites)])
        self.numbers = [
            n for site, count in zip(sites, counts, strict=True) for n in (site.numbers or range(count))[:count]
        ]

        classes: dict[SiteClass, int] = {}
        self.class_of_site: Indices = np.array([classes.setdefault(SiteClass.of(it), len(classes)) for it in sites])
        self.classes = list(classes)
        self.class_of: Indices = self.class_of_site[self.site_of]
        self.class_size: list[int] = np.bincount(self.class_of, minlength=len(classes)).tolist()
        node_index = {name: index for index, name in enumerate(latest)}
        self.node_of: Indices = np.array([node_index[site.node.name] for site in sites])[self.site_of]
        self.kind_of: Indices = np.array([KINDS.index(sites[site].kind) for site in self.site_of.tolist()], np.intp)
        self.kind_count = np.maximum(1, np.bincount(self.kind_of, minlength=len(KINDS)))
        speeds = np.array([site.speed for site in sites])[self.site_of]
        self.relative_speed: Floats = speeds / speeds.max(initial=1e-18)

        self._device_at = {
            (self.sites[site].node.name, self.classes[self.class_of_site[site]].field, number): device
            for device, (site, number) in enumerate(zip(self.site_of.tolist(), self.numbers, strict=True))
        }
        self.reconfiguration: dict[int, float] = {  # by FPGA
            self._device_at[node.name, "fpgas", number]: seconds
            for node in self.nodes
            for number, seconds in enumerate(reconfiguration_times(node))
        }
        self._index_routes(links)
        self._index_resources()

    @classmethod
    def of(cls, topology: Topology) -> "DeviceTable":
        """With the sites that a core has once the topology's nodes have joined in order."""
        sites = [site for node in topology.machines for site in sites_of(node)]
        return cls(sites, Links(topology.links, topology.bandwidth))

    def named_by(self, run: Run) -> list[int]:
        """The devices that a run's shares name. The core counts plain CPUs, and does not name them."""
        places = (
            (share.node, field, number)
            for share in run.shares
            for field in ("gpus", "fpgas", "cpu_units")
            for number in getattr(share, field)
        )
        return [self._device_at[place] for place in places if place in self._device_at]

    def transfer(self, source: int, size: float) -> Floats:
        """Seconds for `size` bytes to go from one device to each of the others."""
        if not size:
            return np.zeros(self.size)
        near, far = self._routes[:, self._model_of[source]] @ (1.0, size)
        seconds: Floats = np.where(self.node_of == self.node_of[source], near[self._model_of], far[self._model_of])
        seconds[source] = 0
        return seconds

    def mean_route(self, classes: Flags) -> Route:
        """Averaged over pairs of different devices of these classes."""
        chosen = classes[self.class_of]
        counts = np.zeros((len(self.nodes), self._routes.shape[1]))  # by node and model
        np.add.at(counts, (self.node_of[chosen], self._model_of[chosen]), 1)
        totals, together = counts.sum(axis=0), counts.T @ counts
        pairs = np.array([together - np.diag(totals), np.outer(totals, totals) - together])
        return Route(*(np.tensordot(pairs, self._routes, 3) / max(1, pairs.sum())).tolist())

    def _index_routes(self, links: Links) -> None:
        models = list(dict.fromkeys(site.model for site in self.sites))
        self._model_of: Indices = np.array([models.index(site.model) for site in self.sites])[self.site_of]
        self._routes: Floats = np.array(
            [
                [[links.route(one, other, same_node=same) for other in models] for one in models]
                for same in (True, False)
            ]
        )

    def _index_resources(self) -> None:
        self.resources: list[SharedResource] = [resource for node in self.nodes for resource in node.shared]
        none = len(self.resources)
        self.resources_of: Indices = np.full((self.size, len(RESOURCE_KINDS)), none)
        self.node_resources: list[slice] = []
        self.severity: Floats = np.zeros(none + 1)  # the worst slowdown, less 1
        self.share: Floats = np.zeros(none + 1)  # the utilisation that a task of intensity 1 adds
        saturation = np.ones(none + 1)  # the utilisation by others at which the slowdown is worst
        first = 0
        for node in self.nodes:
            for index, resource in enumerate(node.shared, first):
                members = self._attach(node, resource, index)
                self.severity[index] = (resource.slowdown or WORST_SLOWDOWN[resource.kind]) - 1
                self.share[index], saturation[index] = _share_and_saturation(resource.kind, max(2, members))
            self.node_resources.append(slice(first, first := first + len(node.shared)))
        self.share_of: Floats = self.share[self.resources_of]
        self.severity_of: Floats = self.severity[self.resources_of]
        self.saturation_of: Floats = saturation[self.resources_of]

    def _attach(self, node: Node, resource: SharedResource, index: int) -> int:
        """Puts the resource's devices on it, and returns their number."""
        column, place = RESOURCE_KINDS.index(resource.kind), f"node {node.name!r}, shared resource {resource.name!r}"
        members = [(kind, number) for kind in KINDS for number in dict.fromkeys(getattr(resource, f"{kind}s"))]
        for kind, number in members:
            if (device := self._device_at.get((node.name, f"{kind}s", number))) is None:
                raise InputError(f"{place}: the node has no {kind} {number}")
            if self.resources_of[device, column] != len(self.resources):
                raise InputError(f"{place}: {kind} {number} is already on another {resource.kind} resource")
            self.resources_of[device, column] = index
        return len(members)

    def total(self, by_device: Floats) -> Floats:
        """Sums amounts that are given per device and kind of resource into one per resource."""
        return np.asarray(np.bincount(self.resources_of.ravel(), by_device.ravel(), len(self.share)), float)

    def interference(self, others: Floats) -> Floats:
        """The extra time of a task of intensity 1, given others' demand. Both are per device and kind of resource."""
        return self.severity_of * np.minimum(np.maximum(others / self.saturation_of, 0), 1)


def _share_and_saturation(kind: str, members: int) -> tuple[float, float]:
    """These give each published slowdown under the conditions in which it was measured."""
    if kind == "core":  # It is worst when every other thread is fully busy.
        return 1 / members, 1 - 1 / members
    if kind == "memory":  # It is worst when every other device runs an average task.
        return min(1.0, 1 / (MEAN_INTENSITY[1] * (members - 1))), 1.0
    return 1.0, 1.0  # One neighbour of intensity 1 fills a link.
