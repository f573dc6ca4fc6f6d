"""Keeps room for the job that has waited too long, and starts the jobs whose room has come free."""

import math

from duetto.platform.core.accounts import Usage
from duetto.platform.core.ageing import OverdueJobs
from duetto.platform.core.attempts import Attempts
from duetto.platform.core.newcomers import kept_out
from duetto.platform.core.reservations import Reservations, ReservedRoom
from duetto.platform.core.restrictions import permitted_later, site_refusal
from duetto.platform.core.state import Entry, Phase, State
from duetto.platform.core.vacancy import find_opening
from duetto.platform.core.view import CoreView

_MOST_TRIES = 16  # in one decision, to find an overdue job for which room can be kept
_SOON = 1e-3
_PROTECTED = 0.25  # an overdue job cannot be stopped for this share of the time that it waited
_SEARCHES_PER_RUN = 8  # searches for jobs that are kept out, in one typical run time


class ReservationPlanner:
    """There is one reservation at a time for each kind of device."""

    def __init__(
        self, state: State, overdue: OverdueJobs | None, reservations: Reservations, attempts: Attempts, view: CoreView
    ) -> None:
        self._state = state
        self._overdue = overdue
        self._reservations = reservations
        self._attempts = attempts
        self._view = view
        self._held: dict[str, ReservedRoom] = {}  # by kind of device
        self._paused_until: dict[str, float] = {}
        self._next_review = math.inf  # when to look again at overdue jobs that have no reservation
        self._next_search = -math.inf  # when to look again for jobs that are kept out
        self._queues_opened = 0
        self._layout_version = -1

    def wake_at(self) -> float:
        if self._overdue is None:
            return math.inf
        if self._held:
            self._pause_after_starts(self._overdue)
        if not self._state.ready.count:
            return math.inf
        self._overdue.enter_new_jobs()
        now = self._state.now
        first = max(self._overdue.next_due, now + _SOON)
        for reservation in self._held.values():
            if now < reservation.start < first:
                first = reservation.start
        return first

    def _pause_after_starts(self, overdue: OverdueJobs) -> None:
        """Pause between two reservations, so that the policy still chooses most starts when many jobs are overdue."""
        for kind, reservation in list(self._held.items()):
            if self._reservations.by_job.get(reservation.job.id) is not reservation:
                del self._held[kind]
                self._paused_until[kind] = self._state.now + max(overdue.settings.least, _SOON)
                overdue.review_at(self._paused_until[kind])
                self._next_search = -math.inf

    def review(self) -> None:
        """Drop the reservations that can no longer be met, and make or renew those for overdue jobs."""
        state, overdue = self._state, self._overdue
        layout_changed = self._layout_version != state.cluster.layout_version
        self._layout_version = state.cluster.layout_version
        for reservation in list(self._reservations.by_job.values()) if layout_changed or state.quotas else ():
            affordable = reservation.job.id in state.running or state.affords(reservation.job, False)
            if not affordable or (layout_changed and not all(pool.machine.open for pool in reservation.pools)):
                self._reservations.drop(reservation.job.id)
        if overdue is None:
            return
        if self._held:
            self._pause_after_starts(overdue)
            for held in list(self._held.values()):
                missed = held.start <= state.now
                if missed or layout_changed:
                    self._reserve(overdue, state.entries[held.job.id], postponed=held.postponed or missed)
        if state.usage and (state.now >= self._next_search or state.ready.queues_opened != self._queues_opened):
            self._reserve_for_newcomers(overdue, state.usage)
        if state.now >= overdue.next_due or state.now >= self._next_review:
            self._reserve_for_overdue(overdue)

    def _reserve_for_newcomers(self, overdue: OverdueJobs, usage: Usage) -> None:
        state = self._state
        self._next_search = state.now + state.typical_runtime / _SEARCHES_PER_RUN
        self._queues_opened = state.ready.queues_opened
        for entry in kept_out(state, usage):
            if self._is_free_for(overdue, entry) and self._is_eligible(entry) and not self._view.place(entry.job):
                self._reserve(overdue, entry, postponed=False)

    def _reserve_for_overdue(self, overdue: OverdueJobs) -> None:
        now, self._next_review = self._state.now, math.inf
        for _ in range(_MOST_TRIES):
            settled = True
            for kind, entry in overdue.most_overdue().items():
                if now < self._paused_until.get(kind, now):
                    overdue.review_at(self._paused_until[kind])
                elif self._is_free_for(overdue, entry) and not (
                    self._is_eligible(entry) and self._reserve(overdue, entry, postponed=False)
                ):
                    overdue.put_off(entry)
                    settled = False
                self._next_review = now + overdue.settings.least  # by then it may have become more urgent
            if settled:
                return
        overdue.review_at(now + 1.0)

    def _is_free_for(self, overdue: OverdueJobs, entry: Entry) -> bool:
        """Whether the reservation for the job's kind of device is unused, or held with less urgency."""
        held = self._held.get(entry.job.request.kind)
        return held is None or held.urgency < overdue.urgency(entry)

    def _is_eligible(self, entry: Entry) -> bool:
        return not self._reservations.is_preempting(entry.job.id) and self._state.affords(entry.job, False)

    def _reserve(self, overdue: OverdueJobs, entry: Entry, postponed: bool) -> bool:
        state, job = self._state, entry.job
        work = state.expected_work(job)
        permitted = permitted_later(state, job, borrowing=False)
        opening = find_opening(state.cluster, state.running, job, state.now, state.expected_end, work, permitted)
        if (held := self._held.get(job.request.kind)) and (opening or held.job.id == job.id):
            self._reservations.drop(held.job.id)
        if opening is None:
            return False
        pools = [state.cluster.pools[site] for site in opening.sites]
        runs = (state.running[each] for pool in pools for each in pool.machine.holdings)
        leaving = {run.job.id for run in runs if state.expected_end(run) <= opening.start}
        reservation = ReservedRoom(job, pools, opening.start, leaving, overdue.urgency(entry), postponed=postponed)
        self._held[job.request.kind] = reservation
        self._reservations.add(reservation)
        return True

    def start_reserved_jobs(self, urgency: float) -> None:
        state = self._state
        for reservation in [
            reservation for reservation in self._reservations.by_job.values() if reservation.urgency == urgency
        ]:
            entry = state.entries[reservation.job.id]
            if entry.attempt is not None:
                continue  # it is being moved, and has not stopped yet
            if entry.phase is not Phase.READY or not state.affords(reservation.job, False):
                self._reservations.drop(reservation.job.id)
            elif sites := self._sites_for(reservation):
                # An overdue job would gain nothing from its reservation if the policy could stop it at once.
                protection = 0.0 if reservation.preempting else _PROTECTED * (state.now - entry.ready_at)
                self._attempts.start(entry, sites, None, reservation.job.request, state.now + protection)
            elif reservation.preempting:
                # A job that started meanwhile may have left this one the room of those that were stopped for it.
                reservation.leaving = {
                    job for pool in reservation.pools for job in pool.machine.holdings if job in state.stopping
                }
                self._reservations.forget_spare_room()
                if not reservation.leaving:
                    self._reservations.drop(reservation.job.id)  # a more urgent job took the room

    def _sites_for(self, reservation: ReservedRoom) -> tuple[int, ...] | None:
        """Its own sites if they are free, or others where it would end no later."""
        job = reservation.job
        if all(
            pool.machine.free.holds(job.request, pool)
            and self._reservations.admits(job, pool, False)
            and not (self._state.restricted and site_refusal(self._state, job, pool, False))
            for pool in reservation.pools
        ):
            return reservation.sites
        if not reservation.proposed and (sites := self._view.place(job)):
            work, speeds = self._state.expected_work(job), self._view.speeds(job)
            there = max(reservation.start, self._state.now) + work / speeds[list(reservation.sites)].min()
            if reservation.preempting or self._state.now + work / speeds[list(sites)].min() <= there:
                return sites
        return None
