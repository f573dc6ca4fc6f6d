"""Stops preemptible jobs for more urgent ones, and takes back what was borrowed."""

import math
from collections import Counter
from itertools import islice

from duetto.platform.core.attempts import Attempts
from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.machines import Machine, Pool
from duetto.platform.core.reservations import Reservations, ReservedRoom
from duetto.platform.core.restrictions import meets_maintenance
from duetto.platform.core.state import State
from duetto.platform.core.view import CoreView

_MOST_SHAPES = 16  # tried at one priority in one decision
_MOST_RESERVATIONS = 64  # under way at once


class Preempter:
    def __init__(self, state: State, reservations: Reservations, attempts: Attempts, view: CoreView) -> None:
        self._state = state
        self._reservations = reservations
        self._attempts = attempts
        self._view = view

    def make_room(self, priority: int) -> None:
        """For the jobs of this priority that are within their quotas and fit nowhere."""
        state = self._state
        if priority <= min(state.preemptible) and not (state.quotas and state.quotas.lends):
            return
        tries = 0
        for user, queue in state.ready.levels.get(priority, {}).items():
            for request, shape in queue.shapes().items():
                if state.quotas and not state.quotas.affords(user, request, False):
                    continue
                unreserved = (job for job in shape.by_arrival() if not self._reservations.is_preempting(job.id))
                for job in islice(unreserved, max(_MOST_RESERVATIONS - len(self._reservations.by_job), 0)):
                    if not self._reservations.quota_allows(job) or self._view.place(job) or not self._preempt_for(job):
                        break
                tries += 1
                if tries >= _MOST_SHAPES:
                    return

    def _candidates(self, job: Job) -> dict[Machine, list[Run]]:
        """The runs that may be stopped for the job: the least urgent first, and then those with least work to lose."""
        state = self._state
        runs = [run for level in state.preemptible.values() for run in level.values()]
        runs.sort(key=lambda run: (run.job.priority, -run.started, -run.job.id))
        given_back = [run for run in runs if state.attempt_of(run.job.id).stopping]
        stopping = {run.job.id for run in given_back}
        borrowers = self._borrowers(job, given_back + [run for run in runs if run.job.id not in stopping])
        candidates: dict[Machine, list[Run]] = {}
        for run in runs:
            if run.job.priority < job.priority or run.job.id in borrowers or run.job.id in stopping:
                for site in run.sites:
                    candidates.setdefault(state.cluster.pools[site].machine, []).append(run)
        return candidates

    def _borrowers(self, job: Job, runs: list[Run]) -> set[int]:
        """As many of other accounts' runs, in the order given, as make up what those accounts have borrowed."""
        quotas = self._state.quotas
        borrowers: set[int] = set()
        if quotas is None:
            return borrowers
        returned: Counter[tuple[str, int]] = Counter()
        for run in runs:
            account, amounts = quotas.charges.get(run.job.id, (None, []))
            if account is not None and account is not quotas.account(job.user):
                totals = list(enumerate(amounts))
                if any(held and account.used[n] - returned[account.name, n] > account.own[n] for n, held in totals):
                    borrowers.add(run.job.id)
                    returned.update({(account.name, n): held for n, held in totals})
        return borrowers

    def _victims(self, job: Job, pool: Pool, candidates: list[Run]) -> list[Run] | None:
        """The runs whose end makes room in the pool, with those that are already stopping."""
        machine = pool.machine
        if self._state.restricted and (
            meets_maintenance(self._state, job, pool, self._state.now)
            or not self._reservations.quota_allows(job, (pool,))
        ):
            return None
        stopping = [self._state.running[each] for each in machine.holdings if self._state.attempt_of(each).stopping]
        leaving = {run.job.id for run in stopping}
        # A more urgent reservation is left alone. One of equal urgency is not, since it could preempt too.
        reservations = self._reservations.binding(machine, job.priority)
        if any(reservation.urgency > job.priority and not reservation.preempting for reservation in reservations):
            return None
        room = self._reservations.room_after(
            machine, [reservation for reservation in reservations if reservation.preempting], leaving
        )
        if room is None:
            return None
        victims = []
        for run in candidates:
            if run.job.id not in leaving and not room.holds(job.request, pool):
                room.release(run, machine)
                victims.append(run)
        if not room.holds(job.request, pool):
            return None
        for run in victims[::-1]:  # leave alone those that need not be stopped after all
            room.change(run.job.request, *machine.holdings[run.job.id], -1)
            if room.holds(job.request, pool):
                victims.remove(run)
            else:
                room.release(run, machine)
        return victims + stopping

    def _preempt_for(self, job: Job) -> bool:
        state = self._state
        candidates = self._candidates(job)
        if not candidates:
            return False
        speeds = self._view.speeds(job)
        with_room = (state.cluster.pools[site].machine for site in self._view.fits(job).nonzero()[0].tolist())
        options = []
        for machine in dict.fromkeys([*candidates, *with_room]):
            plans = [
                (self._cost(victims), -speeds[pool.index], pool.index, victims)
                for pool in machine.pools
                if speeds[pool.index] and (victims := self._victims(job, pool, candidates.get(machine, []))) is not None
            ]
            if plans:
                options.append(min(plans))
        chosen = sorted(options)[: job.request.nodes]
        leaving = {run.job.id for *_, victims in chosen for run in victims}
        if len(chosen) < job.request.nodes or not leaving:
            return False
        pools = [state.cluster.pools[site] for _, _, site, _ in chosen]
        self._reservations.add(ReservedRoom(job, pools, -math.inf, leaving, job.priority, preempting=True))
        for victim in sorted(leaving):
            self._attempts.stop(state.entries[victim], Outcome.PREEMPTED, f"to make room for job {job.id}")
        return True

    def _cost(self, victims: list[Run]) -> tuple[float, float, int]:
        """The highest priority that is disturbed, the work that is lost, and the number of jobs."""
        fresh = [run for run in victims if not self._state.attempt_of(run.job.id).stopping]
        lost = sum((self._state.now - run.started) * run.job.request.amount * len(run.sites) for run in fresh)
        return max((run.job.priority for run in fresh), default=-math.inf), lost, len(fresh)
