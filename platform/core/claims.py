"""Room that is kept for a job: one that has waited too long, or one for which others are being preempted."""

import math
from dataclasses import dataclass

from duetto.platform.core.jobs import Job, Run
from duetto.platform.core.machines import Machine, Pool, Room
from duetto.platform.core.state import State
from duetto.platform.core.vacancy import as_whole


@dataclass(slots=True)
class Claim:
    job: Job
    pools: list[Pool]
    start: float  # when the room is expected to be free
    leaving: set[int]  # the running jobs that must end first
    urgency: float  # it binds jobs up to this priority
    preempting: bool = False
    proposed: bool = False  # by the policy, which chose these sites and no others
    postponed: bool = False  # its start was once missed, so estimates no longer admit a job; only limits do

    @property
    def sites(self) -> tuple[int, ...]:
        return tuple([pool.index for pool in self.pools])


class Claims:
    def __init__(self, state: State) -> None:
        self._state = state
        self.by_job: dict[int, Claim] = {}
        self.by_machine: dict[Machine, list[Claim]] = {}
        self._spare: dict[tuple[Machine, float], Room | None] = {}
        self._spare_version = -1

    def add(self, claim: Claim) -> None:
        self.drop(claim.job.id)
        self.by_job[claim.job.id] = claim
        for pool in claim.pools:
            self.by_machine.setdefault(pool.machine, []).append(claim)
        self._spare.clear()

    def drop(self, job: int) -> None:
        if claim := self.by_job.pop(job, None):
            for pool in claim.pools:
                self.by_machine[pool.machine].remove(claim)
                if not self.by_machine[pool.machine]:
                    del self.by_machine[pool.machine]
            self._spare.clear()

    def forget_spare_room(self) -> None:
        """Call after changing a claim."""
        self._spare.clear()

    def is_preempting(self, job: int) -> bool:
        return job in self.by_job and self.by_job[job].preempting

    def quota_allows(self, job: Job) -> bool:
        """Whether jobs may be stopped for this one. Claims count too, or some of their jobs could then not start."""
        quotas, running = self._state.quotas, self._state.running
        if quotas is None:
            return True
        changes = [
            (each.job, 1) for each in self.by_job.values() if each.job.id not in running and each.job.id != job.id
        ]
        if job.id in running:
            changes.append((running[job.id].job, -1))
        for other, sign in changes:
            quotas.charge(other, sign)
        allowed = quotas.affords(job.user, job.request, False)
        for other, sign in changes:
            quotas.charge(other, -sign)
        return allowed

    def binding(self, machine: Machine, priority: float) -> list[Claim]:
        return [claim for claim in self.by_machine.get(machine, ()) if claim.urgency >= priority]

    def spare(self, machine: Machine, priority: float) -> Room | None:
        """What the claims that bind this priority will leave of the machine; None if not even they fit."""
        if self._spare_version != self._state.cluster.version:
            self._spare_version = self._state.cluster.version
            self._spare.clear()
        if (machine, priority) not in self._spare:
            self._spare[machine, priority] = self.imagine(machine, self.binding(machine, priority), set())
        return self._spare[machine, priority]

    def imagine(self, machine: Machine, claims: list[Claim], leaving: set[int]) -> Room | None:
        room = machine.free.copy()
        if claims:
            leaving = leaving.union(*[claim.leaving for claim in claims])
        for job in machine.holdings:
            if job in leaving:
                room.release(self._state.running[job], machine)
        for claim in claims:
            pools = claim.pools
            pool = pools[0] if len(pools) == 1 else next(pool for pool in pools if pool.machine is machine)
            if not room.holds(claim.job.request, pool):
                return None
            room.set_apart(claim.job.request, pool)
        return room

    def admits(self, job: Job, pool: Pool, borrowing: bool) -> bool:
        """Whether the job may start there: it ends before the claims start, or uses only what they leave spare."""
        priority: float = -math.inf if borrowing else job.priority
        if pool.machine not in self.by_machine:
            return True
        claims = self.binding(pool.machine, priority)
        if own := next((claim for claim in claims if claim.job.id == job.id), None):
            priority = math.nextafter(own.urgency, math.inf)  # it yields only to more urgent claims
            claims = [claim for claim in claims if claim.urgency > own.urgency]
        if not claims or all(self.ends_in_time(job, pool, claim) for claim in claims):
            return True
        room = self.spare(pool.machine, priority)
        return room is not None and room.holds(as_whole(job.request), pool)

    def ends_in_time(self, job: Job, pool: Pool, claim: Claim) -> bool:
        if claim.preempting:
            return False
        seconds = job.limit or math.inf
        # A gang goes at the speed of its slowest member, which need not be this one.
        if job.estimate and not claim.postponed and job.request.nodes == 1:
            seconds = min(seconds, job.estimate / (job.speed_on(pool.site.model, pool.site.speed) or 1e-9))
        seconds += job.restart
        if job.request.bitstream is not None:
            seconds += max(pool.machine.reconfiguration, default=0.0)
        return self._state.now + seconds <= claim.start

    def note_start(self, run: Run) -> None:
        for site in run.sites:
            pool = self._state.cluster.pools[site]
            for claim in self.by_machine.get(pool.machine, ()):
                if self.ends_in_time(run.job, pool, claim):
                    claim.leaving.add(run.job.id)
                else:
                    claim.leaving.discard(run.job.id)  # an earlier attempt may have been in it
