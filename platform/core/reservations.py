"""Room that is kept for a job: one that has waited too long, or one for which others are being preempted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from duetto.platform.core.jobs import Job, Run
from duetto.platform.core.machines import Machine, Pool, Room
from duetto.platform.core.state import State
from duetto.platform.core.vacancy import as_whole


@dataclass(slots=True)
class ReservedRoom:
    job: Job
    pools: list[Pool]
    start: float  # when the room is expected to be free
    leaving: set[int]  # the running jobs that must end first
    urgency: float  # jobs of up to this priority must leave the room free
    preempting: bool = False
    proposed: bool = False  # by the policy, which chose these sites and no others
    postponed: bool = False  # its start was missed once, so other jobs are now judged by their limits alone

    @property
    def sites(self) -> tuple[int, ...]:
        return tuple([pool.index for pool in self.pools])


class Reservations:
    def __init__(self, state: State) -> None:
        self._state = state
        self.by_job: dict[int, ReservedRoom] = {}
        self.by_machine: dict[Machine, list[ReservedRoom]] = {}
        self._spare: dict[tuple[Machine, float], Room | None] = {}
        self._spare_version = -1

    def add(self, reservation: ReservedRoom) -> None:
        self.drop(reservation.job.id)
        self.by_job[reservation.job.id] = reservation
        for pool in reservation.pools:
            self.by_machine.setdefault(pool.machine, []).append(reservation)
        self._spare.clear()

    def drop(self, job: int) -> None:
        if reservation := self.by_job.pop(job, None):
            for pool in reservation.pools:
                self.by_machine[pool.machine].remove(reservation)
                if not self.by_machine[pool.machine]:
                    del self.by_machine[pool.machine]
            self._spare.clear()

    def forget_spare_room(self) -> None:
        """Call after changing a reservation."""
        self._spare.clear()

    def is_preempting(self, job: int) -> bool:
        return job in self.by_job and self.by_job[job].preempting

    def quota_allows(self, job: Job, pools: Sequence[Pool] = ()) -> bool:
        """Whether jobs may be stopped for this one. Other reserved jobs count, or some could then not start."""
        quotas, running = self._state.quotas, self._state.running
        account = quotas.account(job.user) if quotas else None
        if quotas is None or account is None:
            return True
        changes = [
            (account.amounts(each.job.request, each.pools), 1)
            for each in self.by_job.values()
            if each.job.id not in running and each.job.id != job.id and quotas.account(each.job.user) is account
        ]
        if job.id in running:
            changes.append((quotas.charges[job.id][1], -1))
        for amounts, sign in changes:
            account.add(amounts, sign)
        wanted = [job.request.totals, *(account.amounts_like(job.request, pool) for pool in pools)]
        allowed = all(account.excess(amounts, False) is None for amounts in wanted)
        for amounts, sign in changes:
            account.add(amounts, -sign)
        return allowed

    def binding(self, machine: Machine, priority: float) -> list[ReservedRoom]:
        return [reservation for reservation in self.by_machine.get(machine, ()) if reservation.urgency >= priority]

    def spare(self, machine: Machine, priority: float) -> Room | None:
        """The room left beside the reservations that this priority must respect; None if they do not fit."""
        if self._spare_version != self._state.cluster.version:
            self._spare_version = self._state.cluster.version
            self._spare.clear()
        if (machine, priority) not in self._spare:
            self._spare[machine, priority] = self.room_after(machine, self.binding(machine, priority), set())
        return self._spare[machine, priority]

    def room_after(self, machine: Machine, reservations: list[ReservedRoom], leaving: set[int]) -> Room | None:
        room = machine.free.copy()
        if reservations:
            leaving = leaving.union(*[reservation.leaving for reservation in reservations])
        for job in machine.holdings:
            if job in leaving:
                room.release(self._state.running[job], machine)
        for reservation in reservations:
            pools = reservation.pools
            pool = pools[0] if len(pools) == 1 else next(pool for pool in pools if pool.machine is machine)
            if not room.holds(reservation.job.request, pool):
                return None
            room.reserve(reservation.job.request, pool)
        return room

    def admits(self, job: Job, pool: Pool, borrowing: bool) -> bool:
        """Whether the job would end before the reserved jobs start, or use only what they leave spare."""
        priority: float = -math.inf if borrowing else job.priority
        if pool.machine not in self.by_machine:
            return True
        reservations = self.binding(pool.machine, priority)
        if own := next((reservation for reservation in reservations if reservation.job.id == job.id), None):
            priority = math.nextafter(own.urgency, math.inf)  # it yields only to more urgent reservations
            reservations = [reservation for reservation in reservations if reservation.urgency > own.urgency]
        if not reservations or all(self.ends_in_time(job, pool, reservation) for reservation in reservations):
            return True
        room = self.spare(pool.machine, priority)
        return room is not None and room.holds(as_whole(job.request), pool)

    def ends_in_time(self, job: Job, pool: Pool, reservation: ReservedRoom) -> bool:
        if reservation.preempting:
            return False
        seconds = job.limit or math.inf
        # A gang goes at the speed of its slowest member, which need not be this one.
        if job.estimate and not reservation.postponed and job.request.nodes == 1:
            seconds = min(seconds, job.estimate / (job.speed_on(pool.site.model, pool.site.speed) or 1e-9))
        seconds += job.restart
        if job.request.bitstream is not None:
            seconds += max(pool.machine.reconfiguration, default=0.0)
        return self._state.now + seconds <= reservation.start

    def note_start(self, run: Run) -> None:
        for site in run.sites:
            pool = self._state.cluster.pools[site]
            for reservation in self.by_machine.get(pool.machine, ()):
                if self.ends_in_time(run.job, pool, reservation):
                    reservation.leaving.add(run.job.id)
                else:
                    reservation.leaving.discard(run.job.id)  # an earlier attempt may have been in it
