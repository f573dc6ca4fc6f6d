"""When and where room for a job will first come free, if running jobs end as expected."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter

from msgspec import structs

from duetto.platform.core.cluster import Cluster
from duetto.platform.core.jobs import Job, Request, Run
from duetto.platform.core.machines import Machine, Pool, Room
from duetto.platform.units import MILLI

_Option = tuple[float, float, float, int, float]  # end, minus speed, accelerators per CPU, site, start
_FIRST = itemgetter(0)


def as_whole(request: Request) -> Request:
    """A part of a GPU could land on any GPU, so a forecast of room must have a whole one to spare for it."""
    return structs.replace(request, milligpus=MILLI) if 0 < request.milligpus < MILLI else request


class Opening:
    """Implements `Vacancy`."""

    def __init__(self, pools: list[Pool], start: float, sites: tuple[int, ...], spare: dict[Machine, Room]) -> None:
        self._pools = pools
        self.start = start
        self.sites = sites
        self._spare = spare

    def spares(self, request: Request, site: int) -> bool:
        pool = self._pools[site]
        room = self._spare.get(pool.machine)
        return room is None or room.holds(as_whole(request) if request.milligpus else request, pool)

    def take(self, request: Request, site: int) -> None:
        pool = self._pools[site]
        if pool.machine in self._spare and self.spares(request, site):
            self._spare[pool.machine].reserve(as_whole(request), pool)


def find_opening(
    cluster: Cluster,
    running: Mapping[int, Run],
    job: Job,
    now: float,
    expected_end: Callable[[Run], float],
    work: float = 0.0,
    permitted: Callable[[Pool, float], bool] | None = None,
) -> Opening | None:
    """The earliest opening or, given a one-node job's `work` in seconds at speed 1, the one where it ends first.

    In the second case only the opening's start and sites are meaningful. `permitted` tells whether the job may
    start on a site at a given time.
    """
    request, pools, speeds = job.request, cluster.pools, cluster.job_sites(job).speeds
    work *= request.nodes == 1
    shortest = work / speeds.max() if work and speeds.any() else 0.0
    found: dict[Machine, _Option] = {}
    horizon = math.inf  # a run that ends later cannot give a better opening

    def offer(pool: Pool, start: float) -> None:
        nonlocal horizon
        if (speed := speeds.item(pool.index)) and (permitted is None or permitted(pool, start)):
            option = (start + work / speed, -speed, pool.accelerators_per_cpu, pool.index, start)
            if pool.machine not in found or option < found[pool.machine]:
                found[pool.machine] = option
                if len(found) >= request.nodes:
                    horizon = min(horizon, option[0] - shortest)

    if cluster.any_room(request):
        for site in cluster.has_room(request).nonzero()[0].tolist():
            offer(pools[site], now)
    rooms: dict[Machine, Room] = {}
    runs = running.values()
    for end, run in sorted(zip(map(expected_end, runs), runs, strict=True), key=_FIRST):
        if end > horizon:
            break
        for site in run.sites:
            machine = pools[site].machine
            room = rooms.get(machine) or rooms.setdefault(machine, machine.free.copy())
            room.release(run, machine)
            if room.cpus >= request.millicpus:
                for pool in machine.pools:
                    if room.holds(request, pool):
                        offer(pool, end if end > now else now)
    return _best_opening(request, pools, sorted(found.values()), rooms) if len(found) >= request.nodes else None


def _best_opening(request: Request, pools: list[Pool], options: list[_Option], rooms: dict[Machine, Room]) -> Opening:
    start, sites, spare = -math.inf, [], {}
    for *_, site, ready in options[: request.nodes]:
        machine = pools[site].machine
        spare[machine] = rooms.get(machine) or machine.free.copy()
        spare[machine].reserve(request, pools[site])
        start = max(start, ready)
        sites.append(site)
    return Opening(pools, start, tuple(sites), spare)
