"""Keeps room for the job that has waited too long, and starts the jobs whose room has come free."""

import math

from duetto.platform.core.ageing import Ages
from duetto.platform.core.attempts import Attempts
from duetto.platform.core.claims import Claim, Claims
from duetto.platform.core.state import Entry, Stage, State
from duetto.platform.core.vacancy import find_opening
from duetto.platform.core.view import CoreView

_MOST_TRIES = 16  # in one round, to find an overdue job for which room can be kept


class Reserver:
    def __init__(self, state: State, ages: Ages | None, claims: Claims, attempts: Attempts, view: CoreView) -> None:
        self._state = state
        self._ages = ages
        self._claims = claims
        self._attempts = attempts
        self._view = view
        self._claim: Claim | None = None  # there is one such claim at a time
        self._next_review = -math.inf
        self._rest_until = -math.inf
        self._layout_version = -1

    @property
    def _held(self) -> Claim | None:
        claim = self._claim
        return claim if claim and self._claims.by_job.get(claim.job.id) is claim else None

    def wake_at(self) -> float:
        if self._ages is None:
            return math.inf
        self._rest_if_done(self._ages)
        if not self._state.ready.count:
            return math.inf
        if claim := self._held:
            return claim.start
        return max(self._ages.next_due, self._rest_until)

    def _rest_if_done(self, ages: Ages) -> None:
        """Resting between claims leaves a long backlog, in which every job is overdue, in the policy's hands."""
        if self._claim and not self._held:
            self._claim = None
            self._rest_until = ages.next_due = self._state.now + max(ages.settings.least, 1e-3)

    def review(self) -> None:
        """Drop the claims that can no longer be met, and make or renew the one for an overdue job."""
        state = self._state
        for claim in list(self._claims.by_job.values()):
            affordable = claim.job.id in state.running or state.affords(claim.job, False)
            if not affordable or not all(pool.machine.open for pool in claim.pools):
                self._claims.drop(claim.job.id)
        if self._ages is None:
            return
        self._rest_if_done(self._ages)
        if (held := self._held) and (held.start <= state.now or self._layout_version != state.cluster.layout_version):
            self._reserve(state.entries[held.job.id], postponed=held.postponed or held.start <= state.now)
        if state.now >= self._rest_until and state.now >= min(self._ages.next_due, self._next_review):
            self._choose(self._ages)

    def _choose(self, ages: Ages) -> None:
        self._next_review = self._state.now + ages.settings.least
        for _ in range(_MOST_TRIES):
            entry, held = ages.most_overdue(), self._held
            if entry is None or (held and held.urgency >= self._urgency(entry)):
                return
            preempting = self._claims.is_preempting(entry.job.id)
            if not preempting and self._state.affords(entry.job, False) and self._reserve(entry, postponed=False):
                return
            ages.put_off(entry)
        ages.next_due = self._state.now + 1.0

    def _urgency(self, entry: Entry) -> float:
        return math.inf if self._ages and self._ages.is_ancient(entry) else entry.job.priority

    def _reserve(self, entry: Entry, postponed: bool) -> bool:
        state, job = self._state, entry.job
        self._layout_version = state.cluster.layout_version
        work = state.expected_work(job)
        opening = find_opening(state.cluster, state.running, job, state.now, state.expected_end, work)
        if (held := self._held) and (opening or held.job.id == job.id):
            self._claims.drop(held.job.id)
        if opening is None:
            return False
        pools = [state.cluster.pools[site] for site in opening.sites]
        runs = (state.running[each] for pool in pools for each in pool.machine.holdings)
        leaving = {run.job.id for run in runs if state.expected_end(run) <= opening.start}
        self._claim = Claim(job, pools, opening.start, leaving, self._urgency(entry), postponed=postponed)
        self._claims.add(self._claim)
        return True

    def start_claimants(self, urgency: float) -> None:
        state = self._state
        for claim in [claim for claim in self._claims.by_job.values() if claim.urgency == urgency]:
            entry = state.entries[claim.job.id]
            if entry.attempt is not None:
                continue  # it is being moved, and has not stopped yet
            if entry.stage is not Stage.READY or not state.affords(claim.job, False):
                self._claims.drop(claim.job.id)
            elif sites := self._sites_for(claim):
                self._attempts.start(entry, sites)
                if not claim.preempting and claim.job.id in state.stoppable:
                    # An overdue job would gain nothing from its reservation if the policy could stop it at once.
                    state.stoppable[claim.job.id] = max(state.stoppable[claim.job.id], 2 * state.now - entry.ready_at)
            elif claim.preempting and claim.leaving.isdisjoint(state.stopping):
                self._claims.drop(claim.job.id)  # a more urgent job took the room

    def _sites_for(self, claim: Claim) -> tuple[int, ...] | None:
        """Its own sites if they are free, or others where it would end no later."""
        job = claim.job
        if all(
            pool.machine.free.holds(job.request, pool) and self._claims.admits(job, pool, False) for pool in claim.pools
        ):
            return claim.sites
        if not claim.proposed and (sites := self._view.place(job)):
            work, speeds = self._state.expected_work(job), self._view.speeds(job)
            there = max(claim.start, self._state.now) + work / speeds[list(claim.sites)].min()
            if claim.preempting or self._state.now + work / speeds[list(sites)].min() <= there:
                return sites
        return None
