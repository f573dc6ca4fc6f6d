"""One node's resources: what it has, what is free, and which devices a request gets."""

import math
from collections.abc import Sequence

from msgspec import structs

from duetto.platform.core.jobs import Request, Run, Share
from duetto.platform.hardware import CPU_MODEL, Site, reconfiguration_times, sites_of
from duetto.platform.topology import DeviceKind, Node
from duetto.platform.units import MILLI

UNLIMITED = 2**62
_NONE: tuple[int, ...] = ()


class Pool:
    """A site as the core keeps it: like devices on one machine or, with no `numbers`, its plain CPUs."""

    __slots__ = ("accelerators_per_cpu", "index", "kind", "machine", "memory", "numbers", "position", "site")

    def __init__(self, machine: "Machine", index: int, site: Site) -> None:
        self.machine = machine
        self.index = index
        self.position = len(machine.pools)
        self.site = site
        self.accelerators_per_cpu = site.accelerators_per_cpu
        self.kind = site.kind
        self.numbers = site.numbers
        self.memory = site.memory or UNLIMITED  # of each device

    def need(self, request: Request) -> int:
        """Thousandths of a device that the request takes here. A part of a GPU grows to cover its GPU memory."""
        if request.gpu_memory and 0 < request.milligpus < MILLI:
            return max(request.milligpus, -(-request.gpu_memory * MILLI // self.memory))
        return request.milligpus or request.amount


class Room:
    """What is free on a machine, now or at some later time."""

    __slots__ = ("cpus", "devices", "largest", "memory", "pools")

    def __init__(
        self, pools: Sequence[Pool], cpus: int, memory: int, devices: dict[DeviceKind, list[int]], largest: list[int]
    ) -> None:
        self.pools = pools
        self.cpus = cpus
        self.memory = memory
        self.devices = devices  # free thousandths, by kind and device number
        self.largest = largest  # by pool: its whole free devices together or, with none, its largest free part

    def copy(self) -> "Room":
        devices = self.devices and {kind: free.copy() for kind, free in self.devices.items()}
        return Room(self.pools, self.cpus, self.memory, devices, self.largest.copy())

    def whole(self, kind: DeviceKind) -> int:
        return self.devices[kind].count(MILLI) if kind in self.devices else 0

    def holds(self, request: Request, pool: Pool) -> bool:
        """Whether one node's worth of the request is free, given that the pool suits it."""
        if request.millicpus > self.cpus or request.memory > self.memory:
            return False
        if request.exclusive:  # every job takes some CPU or device, so only an empty machine has all of them free
            return self.largest == pool.machine.capacity.largest
        return not pool.numbers or (
            pool.need(request) <= self.largest[pool.position]
            and (not request.fpgas or request.fpgas <= self.whole("fpga"))
            and (not request.cpu_units or request.cpu_units <= self.whole("cpu"))
        )

    def choose(self, request: Request, pool: Pool, device: int | None = None) -> Share:
        """The devices for a request that this room holds; `device` is a main device to prefer."""
        machine = pool.machine
        if not pool.numbers:
            return machine.plain_share
        gpus = fpgas = units = _NONE
        preferred = request.device if device is None else device
        if request.npus:
            return Share(
                machine.name, pool.site.model, npus=self._first(self._unused("npu", pool), request.npus, preferred)
            )
        if request.milligpus >= MILLI:
            gpus = self._first(self._unused("gpu", pool), request.milligpus // MILLI, preferred)
        elif request.milligpus:
            # The tightest fit leaves the most GPUs whole, and the largest parts of the others.
            free, need = self.devices["gpu"], pool.need(request)
            fitting = sorted((n for n in pool.numbers if free[n] >= need), key=free.__getitem__)
            gpus = self._first(fitting, 1, preferred)
        if request.fpgas:
            # Those that have the bitstream, then empty ones, so that others' bitstreams stay loaded.
            loaded = machine.bitstreams
            unused = self._unused("fpga", pool)
            unused.sort(key=lambda n: (loaded[n] != request.bitstream, loaded[n] is not None))
            fpgas = self._first(unused, request.fpgas, preferred if pool.kind == "fpga" else None)
        if request.cpu_units:
            units = self._first(self._unused("cpu", pool), request.cpu_units, preferred if pool.kind == "cpu" else None)
        return Share(machine.name, pool.site.model, gpus, fpgas, units)

    def _unused(self, kind: DeviceKind, pool: Pool) -> list[int]:
        free = self.devices[kind]
        return [n for n in (pool.numbers if pool.kind == kind else range(len(free))) if free[n] == MILLI]

    @staticmethod
    def _first(numbers: list[int], count: int, preferred: int | None) -> tuple[int, ...]:
        if preferred is not None:
            numbers.sort(key=lambda n: n != preferred)
        return tuple(sorted(numbers[:count]))

    def change(self, request: Request, pool: Pool, share: Share, sign: int) -> None:
        """Take the share (sign -1), or give it back (sign 1)."""
        if request.exclusive:
            self._change_all(pool.machine.capacity, sign)
            return
        self.cpus += sign * request.millicpus
        self.memory += sign * request.memory
        self.largest[0] = self.cpus
        if not pool.numbers:
            return
        if share.gpus:
            self._change_devices(
                "gpu", share.gpus, sign * (MILLI if request.milligpus >= MILLI else min(pool.need(request), MILLI))
            )
        if share.fpgas:
            self._change_devices("fpga", share.fpgas, sign * MILLI)
        if share.cpu_units:
            self._change_devices("cpu", share.cpu_units, sign * MILLI)
        if share.npus:
            self._change_devices("npu", share.npus, sign * MILLI)

    def _change_all(self, capacity: "Room", sign: int) -> None:
        self.cpus += sign * capacity.cpus
        self.memory += sign * capacity.memory
        self.largest[0] = self.cpus
        for kind, devices in capacity.devices.items():
            self._change_devices(kind, tuple(range(len(devices))), sign * MILLI)

    def _change_devices(self, kind: DeviceKind, numbers: tuple[int, ...], amount: int) -> None:
        free = self.devices.get(kind, [])
        for number in numbers:
            if number < len(free):  # an adopted attempt may name a device that its node has since lost
                free[number] += amount
        for pool in self.pools:
            if pool.kind == kind and pool.numbers:
                parts = free if len(free) == len(pool.numbers) else self.parts(pool)
                self.largest[pool.position] = parts.count(MILLI) * MILLI or max(parts)

    def parts(self, pool: Pool) -> list[int]:
        free = self.devices[pool.kind]
        return free if len(free) == len(pool.numbers) else [free[number] for number in pool.numbers]

    def reserve(self, request: Request, pool: Pool) -> None:
        """Take the request from wherever it would go; for a forecast of room that holds it."""
        self.change(request, pool, self.choose(request, pool), -1)

    def release(self, run: Run, machine: "Machine") -> None:
        pool, share = machine.holdings[run.job.id]
        self.change(run.job.request, pool, share, 1)


class Machine:
    """A node, its sites and its attempts."""

    def __init__(self, node: Node, number: int, first_site: int) -> None:
        self.node = node
        self.name = node.name
        self.number = number
        self.plain_share = Share(node.name, CPU_MODEL)
        self.holdings: dict[int, tuple[Pool, Share]] = {}  # by job
        self.present = True
        self.drained: str | None = None  # the reason
        self.closes_at = math.inf  # when its present or next maintenance window begins
        self.maintenance: str | None = None  # the description of the window that it is in
        self.stale: set[tuple[int, int]] = set()  # given-up attempts that may still use its devices

        self.pools: list[Pool] = []
        devices: dict[DeviceKind, list[int]] = {}
        for index, site in enumerate(sites_of(node), first_site):
            self.pools.append(Pool(self, index, site))
            if site.numbers:
                devices.setdefault(site.kind, []).extend([MILLI] * len(site.numbers))
        cpus = self.pools[0].site.size
        self.reconfiguration = reconfiguration_times(node)
        self.bitstreams: list[str | None] = [None] * len(self.reconfiguration)
        memory = UNLIMITED if node.memory is None else int(node.memory)
        self.capacity = Room(self.pools, cpus, memory, devices, [pool.site.size for pool in self.pools])
        self.free = self.capacity.copy()

    @property
    def open(self) -> bool:
        return self.present and self.drained is None and self.maintenance is None and not self.stale

    def setup(self, request: Request, share: Share) -> float:
        """Seconds to load the request's bitstream into the share's FPGAs, which load side by side."""
        if request.bitstream is None:
            return 0.0
        stale = (n for n in share.fpgas if self.bitstreams[n] != request.bitstream)
        return max((self.reconfiguration[n] for n in stale), default=0.0)

    def pool_of(self, request: Request, share: Share) -> Pool:
        """The pool that a stored share was taken from, or the nearest that the node has now."""
        main = share.gpus or share.fpgas or share.cpu_units or share.npus
        if not main:
            return self.pools[0]
        of_kind = [pool for pool in self.pools[1:] if pool.kind == request.kind]
        return next((pool for pool in of_kind if main[0] in pool.numbers), (of_kind or self.pools)[0])


def totals_held(request: Request, pools: Sequence[Pool]) -> Sequence[int]:
    """What the request keeps from others on these sites, in the order of `Request.totals`."""
    if not request.exclusive:
        return [amount // request.nodes * len(pools) for amount in request.totals]
    rooms = [pool.machine.capacity for pool in pools]
    return (
        sum(room.cpus for room in rooms),
        sum(request.memory if room.memory == UNLIMITED else room.memory for room in rooms),
        sum(room.whole("gpu") for room in rooms) * MILLI,
        sum(room.whole("fpga") for room in rooms) * MILLI,
    )


def as_told(node: Node) -> Node:
    """The node without what only the simulator's world may know."""
    shared = tuple(structs.replace(resource, hidden_load=0.0) for resource in node.shared)
    return structs.replace(node, hidden_speed=1.0, shared=shared)
