"""All machines, what is free on them, and a cache of where each shape of job can go."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Request, Share
from duetto.platform.core.layout import Mask, RoomTable, SiteLayout
from duetto.platform.core.machines import Machine, Pool
from duetto.platform.core.policy import Site
from duetto.platform.topology import Node
from duetto.platform.units import MILLI

_FEW_SITES = 32
"""Up to this many sites, a loop is quicker than array operations."""

_CACHED_NUMBERS = 8_000_000  # per cache, which bounds its memory


class ShapeSites:
    """The open sites that suit a request, and which of them had room when last asked."""

    __slots__ = ("any_room", "any_room_version", "few", "mask", "need", "room", "room_version")

    def __init__(self, layout: SiteLayout, request: Request, mask: Mask) -> None:
        self.mask = self.room = mask
        self.need = layout.need(request)
        indices = self.mask.nonzero()[0]
        self.few = [layout.pools[index] for index in indices.tolist()] if len(indices) <= _FEW_SITES else None
        self.any_room = False
        self.room_version = self.any_room_version = -1


class JobSites:
    """The open sites that suit a request with a table of speeds, and the job's speed on each."""

    __slots__ = ("fastest_first", "runs_on", "shape", "speeds")

    def __init__(self, layout: SiteLayout, job: Job, shape: ShapeSites) -> None:
        self.shape = shape
        self.speeds = layout.speeds(job, shape.mask)
        self.speeds.flags.writeable = False
        self.runs_on = self.speeds > 0 if any(speed <= 0 for _, speed in job.speeds) else None  # None means all of them
        self.fastest_first: list[tuple[float, Pool]] | None = None
        if shape.few is not None:
            pairs = ((self.speeds.item(pool.index), pool) for pool in shape.few)
            self.fastest_first = sorted(
                (pair for pair in pairs if pair[0] > 0), key=lambda pair: (-pair[0], pair[1].accelerators_per_cpu)
            )


class Cluster:
    def __init__(self) -> None:
        self.machines: dict[str, Machine] = {}
        self.pools: list[Pool] = []
        self.sites: list[Site] = []
        self.layout_version = 0
        self.version = 0  # changes with anything that is free
        self._free = np.zeros(64, np.int64)
        self._stamps = np.zeros(64, np.int64)
        self.free = self._free[:0]
        self._unwritten: set[Machine] = set()  # the arrays are updated only when a policy reads them
        self.freed: dict[Machine, None] = {}  # machines on which a job has ended since `ShapeIndex` last looked
        self._shapes: dict[Request, ShapeSites] = {}
        self._jobs: dict[object, JobSites] = {}  # by request and speeds

    def add(self, node: Node) -> Machine:
        """A new machine, which replaces any of the same name. The former machine's sites stay in the list, closed."""
        machine = Machine(node, self.pools[-1].machine.number + 1 if self.pools else 0, len(self.pools))
        if former := self.machines.get(node.name):
            former.present = False
            machine.drained = former.drained
        self.machines[node.name] = machine
        self.pools += machine.pools
        self.sites += [pool.site for pool in machine.pools]
        if len(self.pools) > len(self._free):
            self._free = np.resize(self._free, 2 * len(self.pools))
            self._stamps = np.resize(self._stamps, 2 * len(self.pools))
        self._free[machine.pools[0].index : len(self.pools)] = [pool.site.size for pool in machine.pools]
        self.free = self._free[: len(self.pools)]
        self.free.flags.writeable = False
        for derived in ("layout", "_table", "size", "size_by_kind"):
            self.__dict__.pop(derived, None)
        self.layout_changed()
        return machine

    def layout_changed(self) -> None:
        """Call when a machine has opened or closed, or its maintenance has changed."""
        self.layout_version += 1
        self.version += 1
        self.__dict__.pop("open_sites", None)
        self.__dict__.pop("closing_times", None)
        self._shapes.clear()
        self._jobs.clear()

    @cached_property
    def layout(self) -> SiteLayout:
        return SiteLayout(self.pools, self.machines)

    @cached_property
    def open_sites(self) -> Mask:
        return np.array([pool.machine.open for pool in self.pools], np.bool_)

    @cached_property
    def closing_times(self) -> NDArray[np.float64]:
        """When each site's present or next maintenance window begins."""
        return np.array([pool.machine.closes_at for pool in self.pools], np.float64)

    def suited(self, request: Request) -> Mask:
        """Sites that could hold the request if they were empty, without those whose maintenance it would run into."""
        mask = self.layout.suited(request)
        if request.runs_past is not None:
            mask &= self.closing_times > request.runs_past
        return mask

    @cached_property
    def size(self) -> tuple[int, int, int, int]:
        """Of all known machines together, in the order of `Request.totals`."""
        rooms = [machine.capacity for machine in self.machines.values()]
        return (
            sum(room.cpus for room in rooms),
            sum(room.memory for room in rooms),
            sum(room.whole("gpu") for room in rooms) * MILLI,
            sum(room.whole("fpga") for room in rooms) * MILLI,
        )

    @cached_property
    def size_by_kind(self) -> dict[str, int]:
        """Thousandths of a CPU or of a device, on all known machines together."""
        npus = sum(machine.capacity.whole("npu") for machine in self.machines.values()) * MILLI
        return {"cpu": self.size[0], "gpu": self.size[2], "fpga": self.size[3], "npu": npus}

    @cached_property
    def _table(self) -> RoomTable:
        self._unwritten.update(self.machines.values())
        return RoomTable(len(self.pools))

    def table(self) -> RoomTable:
        table = self._table
        while self._unwritten:
            machine = self._unwritten.pop()
            table.write(machine.free)
            for pool in machine.pools:
                self._stamps[pool.index] = self.version
        return table

    def stamps(self) -> NDArray[np.int64]:
        self.table()
        return self._stamps[: len(self.pools)]

    def take(self, job: Job, pool: Pool, share: Share) -> None:
        machine = pool.machine
        machine.holdings[job.id] = (pool, share)
        if job.request.bitstream is not None:
            for number in share.fpgas:
                if number < len(machine.bitstreams):
                    machine.bitstreams[number] = job.request.bitstream
        self._change(job.request, pool, share, -1)

    def release(self, job: Job, machine: Machine) -> None:
        pool, share = machine.holdings.pop(job.id)
        self._change(job.request, pool, share, 1)
        self.freed[machine] = None

    def _change(self, request: Request, pool: Pool, share: Share, sign: int) -> None:
        machine = pool.machine
        room = machine.free
        room.change(request, pool, share, sign)
        self._free[machine.pools[0].index] = room.cpus
        if pool.numbers or request.exclusive:
            for each in machine.pools[1:]:
                self._free[each.index] = sum(room.parts(each))
        self._unwritten.add(machine)
        self.version += 1

    def shape_sites(self, request: Request) -> ShapeSites:
        shape = self._shapes.get(request)
        if shape is None:
            if len(self._shapes) > self._cache_limit():
                self._shapes.clear()
                self._jobs.clear()
            shape = self._shapes[request] = ShapeSites(self.layout, request, self.suited(request) & self.open_sites)
        return shape

    def job_sites(self, job: Job) -> JobSites:
        key = (job.request, job.speeds) if job.speeds else job.request
        sites = self._jobs.get(key)
        if sites is None:
            if len(self._jobs) > self._cache_limit():
                self._jobs.clear()
            sites = self._jobs[key] = JobSites(self.layout, job, self.shape_sites(job.request))
        return sites

    def _cache_limit(self) -> int:
        return _CACHED_NUMBERS // (len(self.pools) + 400)

    def has_room(self, request: Request) -> Mask:
        shape = self.shape_sites(request)
        if shape.room_version != self.version:
            shape.room = self.table().holds(request, shape.need, shape.mask)
            if request.exclusive:
                shape.room &= self.layout.on_empty_machines(self.table())
            shape.room.flags.writeable = False
            shape.room_version = self.version
        return shape.room

    def with_room(self, requests: Iterable[Request]) -> list[Request]:
        """Those that have room. Comparing with the most CPUs and GPUs free on any node rules most out cheaply."""
        if len(self.machines) == 1:
            room = self.pools[-1].machine.free
            cpus, gpus = room.cpus, sum(room.devices.get("gpu", ()))
        else:
            table, layout = self.table(), self.layout
            cpus = int(table.cpus.max(initial=0))
            gpus = int(table.largest.max(initial=0, where=layout.is_gpu))
        return [each for each in requests if each.millicpus <= cpus and each.milligpus <= gpus and self.any_room(each)]

    def any_room(self, request: Request) -> bool:
        shape = self._shapes.get(request) or self.shape_sites(request)
        if shape.any_room_version != self.version:
            shape.any_room_version = self.version
            if shape.few is None:
                shape.any_room = bool(self.has_room(request).any())
            else:
                shape.any_room = False
                for pool in shape.few:
                    if pool.machine.free.holds(request, pool):
                        shape.any_room = True
                        break
        return shape.any_room
