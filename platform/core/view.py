"""The core as a policy sees it, and the one test of whether a job may start."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.backlog import JobQueue, MergedQueue, Ranked
from duetto.platform.core.jobs import Job, Request, Run
from duetto.platform.core.layout import Mask
from duetto.platform.core.machines import UNLIMITED, Pool
from duetto.platform.core.placement import nearest, one_per_node
from duetto.platform.core.policy import Proposal, Reservation, Site, StopProposal
from duetto.platform.core.progress import Progress
from duetto.platform.core.reasons import Reason
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import is_restricted, permitted_later, permitted_sites, site_refusal
from duetto.platform.core.state import Entry, Phase, State
from duetto.platform.core.stops import INTEGERS, is_being_stopped, room_refusal, stops_refusal
from duetto.platform.core.vacancy import Opening, find_opening

NO_JOBS = JobQueue()
_SEQUENCES = (tuple, list)


class CoreView:
    """Implements `View`, where its members are described."""

    def __init__(self, state: State, reservations: Reservations) -> None:
        self._state = state
        self._cluster = state.cluster
        self._reservations = reservations
        self.sites: Sequence[Site] = state.cluster.sites
        self.running: Mapping[int, Run] = state.running
        self.now = 0.0
        # Whose turn it is:
        self.waiting: JobQueue | MergedQueue = NO_JOBS
        self.priority: int | None = None
        self.users: Container[str] | None = None  # None: everybody's
        self.borrowing = False
        self.served_users: Container[str] = ()  # those whose turn at this priority came earlier
        self.stoppable: Mapping[int, Mapping[str, Collection[int]]] = {}  # by priority and user
        self.fetch_reports: Callable[[int], object] | None = None
        """Called with a job's id before its progress is read, for a driver that makes reports only on demand."""

    @property
    def layout_version(self) -> int:
        return self._cluster.layout_version

    @property
    def free(self) -> NDArray[np.int64]:
        return self._cluster.free

    @property
    def free_cpus(self) -> NDArray[np.int64]:
        return self._cluster.table().cpus

    @property
    def free_memory(self) -> NDArray[np.int64]:
        return self._cluster.table().memory

    @property
    def stamps(self) -> NDArray[np.int64]:
        return self._cluster.stamps()

    def free_parts(self, site: int) -> tuple[int, ...]:
        pool = self._cluster.pools[site]
        return tuple(pool.machine.free.parts(pool)) if pool.numbers else ()

    def speeds(self, job: Job) -> NDArray[np.float64]:
        return self._cluster.job_sites(job).speeds

    def has_room(self, request: Request) -> Mask:
        return self._cluster.has_room(request)

    def any_room(self, request: Request) -> bool:
        return self._cluster.any_room(request)

    def room_on(self, request: Request, sites: Iterable[int]) -> bool:
        pools, suited = self._cluster.pools, self._cluster.shape_sites(request).mask
        return any(suited.item(site) and pools[site].machine.free.holds(request, pools[site]) for site in sites)

    def with_room(self, requests: Iterable[Request]) -> list[Request]:
        return self._cluster.with_room(requests)

    def shapes_with_room(self) -> Iterator[Request]:
        seen = set()  # several users may wait with one shape
        for request, _ in self._state.shapes.with_room(self.waiting.parts):
            if request not in seen:
                seen.add(request)
                yield request

    def waiting_with_room(self, count: int) -> list[Job]:
        best: list[Ranked] = []
        for _, shape in islice(self._state.shapes.with_room(self.waiting.parts), count):
            jobs = list(islice(shape.ranked(), count))
            if len(best) == count and jobs[0] > best[-1]:
                break
            best = sorted(best + jobs)[:count]
        return [job for _, _, job in best]

    def fits(self, job: Job) -> Mask:
        mask = self._cluster.has_room(job.request)
        if self._state.quotas and not self._state.affords(job, self.borrowing):
            return np.zeros_like(mask)
        if job.speeds and (runs_on := self._cluster.job_sites(job).runs_on) is not None:
            mask = mask & runs_on
        if self._state.restricted:
            mask = permitted_sites(self._state, job, mask, self.borrowing)
        if self._reservations.by_machine:
            mask = mask.copy()
            for machine in self._reservations.by_machine:
                for pool in machine.pools:
                    if mask[pool.index] and not self._reservations.admits(job, pool, self.borrowing):
                        mask[pool.index] = False
        return mask

    def setup(self, job: Job) -> NDArray[np.float64]:
        seconds = np.zeros(len(self.sites))
        if job.request.bitstream is not None:
            for site in self.speeds(job).nonzero()[0].tolist():
                seconds[site] = self._setup(job.request, self._cluster.pools[site])
        return seconds

    @staticmethod
    def _setup(request: Request, pool: Pool) -> float:
        machine = pool.machine
        room = machine.free if machine.free.holds(request, pool) else machine.capacity
        return machine.setup(request, room.choose(request, pool))

    def movable(self) -> Sequence[int]:
        if self.priority is None or self.priority not in self.stoppable:
            return ()
        level, users = self.stoppable[self.priority], self.users
        return [job for user, jobs in level.items() if users is None or user in users for job in jobs]

    def displaceable(self) -> Sequence[int]:
        priority, users = self.priority, self.users
        if priority is None or not self.stoppable:
            return ()
        return [
            job
            for other, level in self.stoppable.items()
            if other <= priority
            for user, jobs in level.items()
            if other < priority or not (users is None or user in users or user in self.served_users)
            for job in jobs
        ]

    def stoppable_from(self, job: int) -> float:
        return self._state.stoppable.since.get(job, math.inf)

    def progress(self, job: Job) -> Progress:
        if self.fetch_reports is not None:
            self.fetch_reports(job.id)
        return self._state.progress(job)

    def reservations(self) -> Sequence[Reservation]:
        reservations = self._reservations.by_job.values()
        return [
            Reservation(reservation.job, reservation.sites, None if reservation.preempting else reservation.start)
            for reservation in reservations
        ]

    def admits(self, job: Job, site: int) -> bool:
        return self._reservations.admits(job, self._cluster.pools[site], self.borrowing)

    @property
    def restricted(self) -> bool:
        return self._state.restricted

    def permitted(self, job: Job) -> Mask | None:
        if not (self._state.restricted and is_restricted(self._state, job)):
            return None
        sites = self.has_room(job.request) if job.request.exclusive else self._cluster.shape_sites(job.request).mask
        return permitted_sites(self._state, job, sites, self.borrowing)

    def refusal(self, proposal: Proposal | StopProposal) -> Reason | None:
        if proposal is self._state.accepted:  # the policy, its guard and the core may each ask
            return None
        reason = self._refusal(proposal)
        if reason is None and type(proposal.sites) is tuple and not isinstance(proposal[2], list):
            self._state.accepted = proposal
        return reason

    def _refusal(self, proposal: Proposal | StopProposal) -> Reason | None:
        entry = self._state.entries.get(proposal.job.id)
        if entry is None:
            return Reason.NOT_WAITING
        if isinstance(proposal, StopProposal):
            if reason := self._stops_refusal(proposal, entry):
                return reason
        elif entry.phase is not Phase.READY:
            return Reason.NOT_WAITING
        # The core's own copy counts, whatever else the policy has changed in its own.
        job = entry.job.taking(proposal.job.request)
        if job.priority != self.priority:
            return Reason.PRIORITY
        if self._state.quotas and not (
            self._reservations.quota_allows(job)
            if isinstance(proposal, StopProposal)
            else self._state.affords(job, self.borrowing)
        ):
            return Reason.QUOTA
        if self.users is not None and job.user not in self.users:
            return Reason.FAIR_SHARE
        pools = self._usable_pools(job, proposal.sites)
        if pools is None:
            return Reason.BAD_SITES
        if isinstance(proposal, StopProposal):
            return room_refusal(self._state, self._reservations, job, pools, proposal.stops)
        for pool in pools:
            if not pool.machine.free.holds(job.request, pool):
                return Reason.RESOURCES
            if self._state.restricted and (reason := site_refusal(self._state, job, pool, self.borrowing)):
                return reason
            if pool.machine in self._reservations.by_machine and not self._reservations.admits(
                job, pool, self.borrowing
            ):
                return Reason.RESERVATION
        return None

    def _stops_refusal(self, proposal: StopProposal, entry: Entry) -> Reason | None:
        if not isinstance(proposal.stops, _SEQUENCES) or self.borrowing:
            return Reason.NOT_STOPPABLE
        is_moved = proposal.job.id in proposal.stops or is_being_stopped(entry)
        if not (entry.phase is Phase.READY or is_moved) or self._reservations.is_preempting(entry.job.id):
            return Reason.NOT_WAITING
        return stops_refusal(self._state, proposal, entry.job, self.served_users)

    def _usable_pools(self, job: Job, sites: Sequence[int]) -> list[Pool] | None:
        """None unless the job could run on each of the sites, and they are on as many nodes as it needs."""
        every, speeds, nodes = self._cluster.pools, self._cluster.job_sites(job).speeds, job.request.nodes
        if not isinstance(sites, _SEQUENCES) or len(sites) != nodes:
            return None
        pools = []
        for site in sites:
            if not (isinstance(site, INTEGERS) and 0 <= site < len(every) and speeds.item(int(site)) > 0):
                return None
            pools.append(every[site])
        return None if nodes > 1 and len({pool.machine for pool in pools}) < nodes else pools

    def place(self, job: Job, allowed: Callable[[int], bool] | None = None) -> tuple[int, ...] | None:
        request = job.request
        if self._state.quotas and not self._state.affords(job, self.borrowing):
            return None
        few = self._cluster.job_sites(job).fastest_first
        if few is not None and request.nodes == 1 and request.bitstream is None and not self._state.restricted:
            return self._place_among(few, job, allowed)
        if not self._cluster.any_room(request):
            return None
        if request.nodes > 1 or request.bitstream is not None:
            return self._place_in_general(job, allowed)
        speeds = self.speeds(job) * self.fits(job)
        while (fastest := speeds.max()) > 0:
            best = speeds == fastest
            if request.kind == "cpu" and (per_cpu := self._cluster.layout.accelerators_per_cpu) is not None:
                best &= per_cpu == per_cpu[best].min()
            site = int(np.where(best, self.free, UNLIMITED).argmin())
            if allowed is None or allowed(site):
                return (site,)
            speeds[site] = 0
        return None

    def _place_among(
        self, fastest_first: list[tuple[float, Pool]], job: Job, allowed: Callable[[int], bool] | None
    ) -> tuple[int, ...] | None:
        best, best_speed, least_free, least_per_cpu = None, 0.0, UNLIMITED, math.inf
        for speed, pool in fastest_first:
            if speed < best_speed or pool.accelerators_per_cpu > least_per_cpu:
                break
            if (
                pool.machine.free.holds(job.request, pool)
                and (free := self._cluster.free.item(pool.index)) < least_free
                and (not self._reservations.by_machine or self._reservations.admits(job, pool, self.borrowing))
                and (allowed is None or allowed(pool.index))
            ):
                best, best_speed, least_free, least_per_cpu = (pool.index,), speed, free, pool.accelerators_per_cpu
        return best

    def _place_in_general(self, job: Job, allowed: Callable[[int], bool] | None) -> tuple[int, ...] | None:
        count = job.request.nodes
        sites = self.fits(job).nonzero()[0]
        if len(sites) < count:
            return None
        seconds = self._state.expected_work(job) / self.speeds(job)[sites] + self.setup(job)[sites]
        by_site = dict(zip(sites.tolist(), seconds.tolist(), strict=True))
        per_cpu = self._cluster.layout.accelerators_per_cpu
        keys = (self.free[sites], seconds) if per_cpu is None else (self.free[sites], per_cpu[sites], seconds)
        preferred = sites[np.lexsort(keys)].tolist()
        preferred = one_per_node(self.sites, filter(allowed, preferred) if allowed else preferred)
        if len(preferred) < count:
            return None
        if count == 1:
            return (preferred[0],)
        slowest = by_site[preferred[count - 1]]  # it sets the gang's speed, so no member need be faster
        good = [site for site in preferred if by_site[site] <= slowest]
        if per_cpu is not None:
            most = np.sort(per_cpu[good])[count - 1]
            good = [site for site in good if per_cpu[site] <= most]
        return nearest(self.sites, good, count)

    def expected_end(self, run: Run) -> float:
        return self._state.expected_end(run)

    def only(self, wanted: Callable[[Request], bool]) -> "CoreView":
        narrowed = copy(self)
        narrowed.waiting = self.waiting.only(wanted)
        return narrowed

    def vacancy(self, job: Job, expected_end: Callable[[Run], float]) -> Opening | None:
        permitted = permitted_later(self._state, job, self.borrowing)
        return find_opening(self._cluster, self.running, job, self.now, expected_end, 0.0, permitted)
