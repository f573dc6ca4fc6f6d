"""The analytic cost model of networks that share one node."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from duetto.platform.chains.devices import DevicePool, quoted
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.pipeline_cost import speedup
from duetto.platform.chains.rates import Floats, RateTargets
from duetto.platform.errors import InputError
from duetto.platform.topology import Node, Topology
from duetto.platform.units import format_size

MAX_BLOCKS = 2048
MAX_UNITS = 8

Mappings = NDArray[np.intp]
"""`mappings[mapping, block]` is a unit's number. Blocks are numbered consecutively through all the networks."""


def board_pool(networks: Sequence[Network], topology: Topology, name: str | None = None) -> tuple[Node, DevicePool]:
    """Return the node of that name, or else the first that can run every block, with its devices."""
    nodes = [node for node in topology.machines if name in (None, node.name)]
    if not nodes:
        raise InputError(f"the topology has no node named {name!r}")
    blocks = [kernel for network in networks for kernel in network.kernels]
    for node in (*nodes, nodes[0]):  # If none can, planning on the first will name the block that cannot run.
        pool = DevicePool.of(topology, node=node)
        if all(pool.groups.keys() & block.seconds.keys() for block in blocks):
            break
    needed = sum(block.memory for block in blocks)
    if node.memory is not None and needed > node.memory:
        raise InputError(f"the networks need {format_size(needed)}, and {node.name!r} has {format_size(node.memory)}")
    return node, pool


class AnalyticModel:
    """A unit is all the devices of one model, which take a block's requests in turn.

    A transfer is charged to the unit that receives it. Contention is charged as if every unit that has blocks were
    always busy, which is nearly true of a good mapping.
    """

    def __init__(self, networks: Sequence[Network], pool: DevicePool) -> None:
        pools = [pool.for_kernels(network.kernels, f" of network {network.name!r}") for network in networks]
        self.networks, self.pool = tuple(networks), pool.only(model for each in pools for model in each.groups)
        self.units = list(self.pool.groups.values())
        self.blocks = [kernel for network in networks for kernel in network.kernels]
        if len(self.blocks) > MAX_BLOCKS:
            raise InputError(f"{len(self.blocks):,} blocks are more than the limit of {MAX_BLOCKS:,}")
        if len(self.units) > MAX_UNITS:
            raise InputError(f"the device models {quoted(self.pool.groups)} are more than the limit of {MAX_UNITS}")
        self.owner = np.repeat(np.arange(len(networks)), [len(network.kernels) for network in networks])
        self.starts = np.searchsorted(self.owner, np.arange(len(networks) + 1))
        self.seconds = np.array(
            [[block.seconds.get(unit.model, np.inf) for unit in self.units] for block in self.blocks]
        )
        self.transfers = self._transfers()
        self.capacity = np.array([speedup(unit, unit.count) for unit in self.units])
        self.contention = np.array([unit.contention for unit in self.units])
        columns = [(each.priority, each.min_throughput, each.max_throughput) for each in networks]
        self.targets = RateTargets(*np.array(columns, dtype=float).T)
        self.least_seconds = np.bincount(self.owner, self.seconds.min(axis=1))
        for network, least in zip(networks, self.least_seconds, strict=True):
            if least < 1e-9 and math.isinf(network.max_throughput):
                raise InputError(f"network {network.name!r} takes no time, so its throughput has no limit")

    @property
    def is_base(self) -> bool:
        """The base model applies when neither transfers nor contention are described."""
        return not self.transfers.any() and not (len(self.units) > 1 and self.contention.any())

    def loads(self, mappings: Mappings) -> Floats:
        """Entry `[mapping, unit, network]` is the time that one request takes of the unit, in seconds."""
        return self.with_contention(self.sum_by_unit(mappings, self.block_seconds(mappings)))

    def block_seconds(self, mappings: Mappings) -> Floats:
        return self.compute_seconds(mappings) + self.transfer_seconds(mappings)

    def compute_seconds(self, mappings: Mappings) -> Floats:
        return np.take(self.seconds, mappings + np.arange(len(self.blocks)) * len(self.units))

    def transfer_seconds(self, mappings: Mappings) -> Floats:
        """Return the time that each block waits for its input to be transferred."""
        units = len(self.units)
        places = (np.arange(len(self.blocks)) * units + np.roll(mappings, 1, axis=1)) * units + mappings
        return np.take(self.transfers, places)

    def unit_changes(self, mappings: Mappings) -> NDArray[np.bool_]:
        """Mark the blocks that take their input from another unit."""
        return np.asarray((mappings != np.roll(mappings, 1, axis=1)) & (np.diff(self.owner, prepend=-1) == 0))

    def sum_by_unit(self, mappings: Mappings, amounts: NDArray[np.generic]) -> Floats:
        """Add up `amounts[mapping, block]` into `[mapping, unit, network]`."""
        shape = (len(mappings), len(self.units), len(self.networks))
        cells = (np.arange(shape[0])[:, None] * shape[1] + mappings) * shape[2] + self.owner
        return np.asarray(np.bincount(cells.ravel(), amounts.ravel(), math.prod(shape)), float).reshape(shape)

    def with_contention(self, seconds: Floats) -> Floats:
        """Convert the times that would be taken beside idle units into loads."""
        in_use = seconds.any(axis=2)
        others = (in_use.sum(axis=1, keepdims=True) - in_use) / max(len(self.units) - 1, 1)
        return np.asarray(seconds * ((1 + self.contention * others) / self.capacity)[:, :, None])

    def on_gpu(self) -> Mappings:
        """Map everything to the GPU. A block or a board that has no GPU uses the fastest unit."""
        totals = self.seconds.sum(axis=0) / self.capacity
        unit = min(range(len(self.units)), key=lambda number: (self.units[number].kind != "gpu", totals[number]))
        return np.where(np.isfinite(self.seconds[:, unit]), unit, self.seconds.argmin(axis=1))

    def solo_gpu_rates(self) -> Floats:
        """Return the throughput that each network would reach if it had the GPU to itself."""
        mapping = self.on_gpu()[None]
        seconds = self.sum_by_unit(mapping, self.block_seconds(mapping))[0] / self.capacity[:, None]
        return np.asarray(1 / np.maximum(seconds.max(axis=0), 1e-9))

    def _transfers(self) -> Floats:
        """The axes are `[block, source, target]`. Units share memory, so a missing link costs nothing."""
        seconds = np.zeros((len(self.blocks), len(self.units), len(self.units)))
        for block, source, target in np.ndindex(seconds.shape):
            if source != target and block not in self.starts:
                models = self.units[source].model, self.units[target].model
                seconds[block, source, target] = self.pool.transfer_seconds(self.blocks[block - 1], *models) or 0.0
        return seconds
