"""Which counters a node has, and which of its shared resources drive each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from duetto.platform.topology import Node
from duetto.platform.workflows.device_table import RESOURCE_KINDS, Floats, Indices

COUNTER_TYPES = ("busy", "cpu_pressure", "cache_misses", "stalls", "memory_pressure", "pcie_traffic")
READINGS_PER_REPORT = 5


class Readings(NamedTuple):
    """One report of a node's counters. A counter with fewer than two readings is missing."""

    mean: Floats
    deviation: Floats
    number: Indices


class CounterLayout:
    """The edges of the Bayesian network, from a node's resources to its counters."""

    def __init__(self, node: Node) -> None:
        cores, buses, links = ([r for r, it in enumerate(node.shared) if it.kind == kind] for kind in RESOURCE_KINDS)
        counters: list[tuple[str, list[int], list[str]]] = []  # the type, its parents, and the samples that it averages
        for core in cores:
            counters.append(("busy", [core], [f"busy.{cpu}" for cpu in node.shared[core].cpus]))
        for bus in buses:
            cpus = node.shared[bus].cpus
            near = [core for core in cores if set(node.shared[core].cpus) & set(cpus)]
            counters.append(("cache_misses", [bus, *links], [f"cache_misses.{cpu}" for cpu in cpus]))
            counters.append(("stalls", [bus, *near], [f"stalls.{cpu}" for cpu in cpus]))
        for link in links:
            if gpus := node.shared[link].gpus:  # an FPGA reports no traffic
                counters.append(("pcie_traffic", [link], [f"pcie_traffic.{gpu}" for gpu in gpus]))
        counters += [(name, on, [name]) for name, on in (("cpu_pressure", cores), ("memory_pressure", buses)) if on]

        self.kinds: Indices = np.array([RESOURCE_KINDS.index(resource.kind) for resource in node.shared], np.intp)
        self.types: Indices = np.array([COUNTER_TYPES.index(name) for name, _, _ in counters], np.intp)
        self.samples = [samples for _, _, samples in counters]
        self.weights: Floats = np.zeros((len(counters), len(node.shared)))  # parents of one kind are averaged
        for row, (_, parents, _) in zip(self.weights, counters, strict=True):
            row[parents] = 1 / np.bincount(self.kinds[parents])[self.kinds[parents]]

    def per_edge(self, table: Floats) -> Floats:
        """Spreads a table by counter type and resource kind over counters and resources."""
        return table[self.types[:, None], self.kinds]

    def summarise(self, samples: Sequence[Mapping[str, float]]) -> Readings:
        """The report that a worker's latest samples amount to."""
        size = len(self.types)
        readings = Readings(np.zeros(size), np.zeros(size), np.zeros(size, np.intp))
        for counter, names in enumerate(self.samples):
            combine = np.sum if COUNTER_TYPES[self.types[counter]] == "pcie_traffic" else np.mean
            parts = ([sample[name] for name in names if name in sample] for sample in samples)
            values = np.array([combine(part) for part in parts if part])
            if len(values) > 1 and np.isfinite(values).all():
                readings.mean[counter], readings.deviation[counter] = values.mean(), values.std(ddof=1)
                readings.number[counter] = len(values)
        return readings
