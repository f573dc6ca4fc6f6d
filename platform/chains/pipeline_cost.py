"""The cost model of a pipeline, which gives each stage's busy time, the period and the energy."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel
from duetto.platform.topology import DeviceGroup


class Stage(NamedTuple):
    """A stage runs kernels `first` to `stop − 1` on `devices` devices of one model, which take items in turn."""

    first: int
    stop: int
    model: str
    devices: int


class Plan(Struct, frozen=True):
    """Times are in seconds and energy is in joules, for each item. Both are infinite if the stages cannot run."""

    stages: tuple[Stage, ...]
    busy: tuple[float, ...]
    period: float
    energy: float

    @property
    def throughput(self) -> float:
        return 1 / self.period if self.period else math.inf

    @property
    def devices(self) -> int:
        return sum(stage.devices for stage in self.stages)

    @property
    def bottleneck(self) -> int:
        """Return the number of the slowest stage."""
        return self.busy.index(self.period)


def speedup(group: DeviceGroup, devices: int) -> float:
    return 1 + group.scaling * (devices - 1)


def memory_limit(group: DeviceGroup) -> float:
    return math.inf if group.memory is None else group.memory


def plan_cost(stages: Sequence[Stage], kernels: Sequence[Kernel], pool: DevicePool) -> Plan:
    transfers = [0.0]
    for before, after in itertools.pairwise(stages):
        seconds = pool.transfer_seconds(kernels[before.stop - 1], before.model, after.model)
        transfers.append(math.inf if seconds is None else seconds / min(before.devices, after.devices))
    transfers.append(0.0)
    busy = tuple(
        _compute_seconds(kernels[stage.first : stage.stop], pool.groups[stage.model], stage.devices) + inward + outward
        for stage, (inward, outward) in zip(stages, itertools.pairwise(transfers), strict=True)
    )
    period = max(busy)
    if math.isinf(period):
        return Plan(tuple(stages), busy, period, math.inf)
    energy = sum(
        stage.devices * (group.watts * seconds + group.idle_watts * (period - seconds))
        for stage, seconds in zip(stages, busy, strict=True)
        for group in [pool.groups[stage.model]]
    )
    return Plan(tuple(stages), busy, period, energy)


def _compute_seconds(kernels: Sequence[Kernel], group: DeviceGroup, devices: int) -> float:
    if sum(kernel.memory for kernel in kernels) > memory_limit(group):
        return math.inf
    return sum(kernel.seconds.get(group.model, math.inf) for kernel in kernels) / speedup(group, devices)
