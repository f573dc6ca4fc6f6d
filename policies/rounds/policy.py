"""A `Policy` that decides in rounds. Its subclasses differ only in their `Scorer`."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View
from duetto.platform.errors import InputError
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.ranking import Ranking
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.rounds.candidates import KINDS, RoundJob
from duetto.policies.rounds.expectations import Expectations
from duetto.policies.rounds.options import OptionFinder
from duetto.policies.rounds.packing import Packing
from duetto.policies.rounds.round import Round, Scorer
from duetto.policies.rounds.schedule import RoundSchedule
from duetto.policies.rounds.window import (
    FEW_JOBS,
    first_few_jobs,
    is_large,
    is_long_backlog_on_large_cluster,
    jobs_for_round,
)

_MOST_STOPPABLE = 512  # running jobs that one round looks at; with more, rounds take them in turn

Decision = Proposal | StopProposal


class RoundPolicy(Policy):
    """Up to `window` waiting jobs are looked at in a round. A scorer that `looks_ahead` may book jobs for later."""

    stops_jobs = True
    least_run = 0.0  # of a resumed job before it is stopped again, as a multiple of its restart

    def __init__(
        self,
        scorer: Scorer,
        window: int,
        looks_ahead: bool = False,
        default_runtime: float = DEFAULT_RUNTIME,
        gaussian_process: bool = False,
    ) -> None:
        if not 0 < default_runtime < math.inf:
            raise InputError("policy.default_runtime must be a positive number of seconds")
        self._scorer, self._window, self._looks_ahead = scorer, max(window, FEW_JOBS), looks_ahead
        self.beliefs = Beliefs(default_runtime, gaussian_process)
        self._schedule = RoundSchedule()
        self.expectations = Expectations(self.beliefs, self._schedule, self.least_run)
        self._ranking = Ranking(self._rank_now, self._window)
        self._packing: Packing | None = None  # made when a job first asks for part of a GPU
        self._layout_version: int | None = None
        self._planned: set[int] = set()  # jobs that the core will start where a round put them
        self._waiting: list[set[int]] = [set() for _ in KINDS]  # the jobs of all tiers
        self._rotation = 0

    def sort_key(self, candidate: RoundJob) -> float:
        """Chooses the jobs that a round looks at, when more wait than its window holds."""
        expected = candidate.expectation
        work = expected.left if expected.known or not candidate.resumable else expected.work_done
        return work / (expected.best_speed or 1.0) * candidate.size

    def note_arrival(self, candidate: RoundJob) -> None:
        """Called for each job that begins to wait, unless it has been stopped."""

    def note_layout(self) -> None:
        """Called when `round` has been made anew, because nodes have come or gone."""

    def rank(self, job: Job, view: View) -> float:
        self._follow_layout(view)
        if job.id in self._planned:
            return 0.0  # it is being moved, and the core holds its new room
        candidate = self.expectations.add_waiting(job, view)
        self._waiting[candidate.kind].add(job.id)
        has_run = candidate.expectation.work_done > 0
        if job.id != self.expectations.last_stopped:
            self._schedule.note_arrival()
            self.note_arrival(candidate)
            if candidate.is_part and self._looks_ahead:
                self._packing = self._packing or Packing()
            if self._packing:
                self._packing.fragmentation.observe(job.request)
        return self._ranking.add(job, view, has_run)

    def _rank_now(self, job: Job, view: View) -> float:
        candidate = self.expectations.waiting.get(job.id) or self.expectations.add_waiting(job, view)
        self.round.update(candidate)
        return self.sort_key(candidate)

    def revised_ranks(self, view: View) -> Iterable[tuple[int, float]]:
        self._follow_layout(view)
        return self._ranking.revised(view)

    def propose(self, view: View) -> Iterator[Decision]:
        self._follow_layout(view)
        schedule = self._schedule
        self.expectations.update(view)
        if schedule.is_due(view.now):
            # The core may end the turn at any proposal, and this generator with it.
            was_unfinished, schedule.is_unfinished, self._is_unfinished = schedule.is_unfinished, True, False
            yield from self._rounds(view)
            schedule.is_unfinished = was_unfinished or self._is_unfinished

    def _rounds(self, view: View) -> Iterator[Decision]:
        # A round sees so little of such a backlog that a device which one job turned down might stay idle.
        is_long = self.round.finder.must_start = is_long_backlog_on_large_cluster(view)
        if is_long and not (view.movable() or view.displaceable()):
            waiting = len(view.waiting)
            while (jobs := first_few_jobs(view)) and (yield from self._round_of(jobs, [], [], view)):
                pass
            # Room that is left goes to other jobs at a later event, which is never far off on such a cluster.
            if not jobs or len(view.waiting) < waiting:
                return
        could_start_more = True
        while could_start_more:
            movable, displaceable = self._stoppable(view.movable()), self._stoppable(view.displaceable())
            jobs = jobs_for_round(view, self._window, may_stop=bool(movable or displaceable))
            could_start_more = yield from self._round_of(jobs, movable, displaceable, view)

    def _round_of(
        self, jobs: list[Job], movable: list[RoundJob], displaceable: list[RoundJob], view: View
    ) -> Generator[Decision, None, bool]:
        """Returns whether another round could start more."""
        if not jobs and not (movable and self.expectations.has_choice_of_speed):
            return False
        known, add, is_exact = self.expectations.waiting, self.expectations.add_waiting, len(view.waiting) == len(jobs)
        reserved = [(known.get(job.id) or add(job, view), sites, start) for job, sites, start in view.reservations()]
        if reserved:
            self._is_unfinished |= any(start is None for *_, start in reserved)
            # The core starts these itself. Only a resumable job could be started sooner, by stopping others.
            promised = {each.id for each, _, start in reserved if start is None or not each.resumable}
            jobs = [job for job in jobs if job.id not in promised]
        waiting = [known.get(job.id) or add(job, view) for job in jobs]
        if view.restricted:
            waiting = [self.expectations.restrict(candidate, view) for candidate in waiting]
            movable = [self.expectations.restrict(candidate, view) for candidate in movable]
        plan = self.round.plan(
            self._scorer, view.now, view.free, waiting, movable, displaceable, reserved, self.waiting_by_kind(),
            self.expectations.fixed_runs > 0,
        )  # fmt: skip
        self._schedule.request_round(self.round.wake_at)
        has_started = has_stopped = False
        for candidate, sites, stops in plan:
            decision: Decision
            if stops is not None:
                decision = StopProposal(candidate.job, sites, stops)
                self._is_unfinished |= bool(displaceable)  # their own turn may come before they have stopped
            elif self._packing and candidate.nodes == 1 and not self.round.stops:
                # Another site might be booked for a job that comes earlier in the order.
                may_move = self.round.has_other_sites and (not self.round.bookings or is_large(view))
                hidden = self.beliefs.site_speeds(view.now)[0]
                decision = self._packing.proposal(candidate.job, sites[0], may_move, hidden, view)
                is_exact &= not candidate.is_part
            else:
                decision = Proposal(candidate.job, sites)
            if view.refusal(decision) is None:
                self._planned.add(candidate.id)
                has_started |= stops is None
                has_stopped |= stops is not None
                yield decision
            else:
                self._is_unfinished, is_exact = True, False
        return has_started and not (has_stopped or is_exact) and bool(view.waiting)

    def waiting_by_kind(self) -> list[int]:
        return [len(jobs) for jobs in self._waiting]

    def _stoppable(self, jobs: Sequence[int]) -> list[RoundJob]:
        if len(jobs) > _MOST_STOPPABLE:
            self._rotation = (self._rotation + _MOST_STOPPABLE) % len(jobs)
            jobs = list(islice(chain(jobs[self._rotation :], jobs), _MOST_STOPPABLE))
        running, now = self.expectations.running, self._view.now
        return [each for job in jobs if (each := running[job]).resumable and each.stoppable_from <= now]

    def _setup_seconds(self, candidate: RoundJob, site: int) -> float:
        """What the job would need there before its work begins, or -1 if the core would not start it."""
        view, job = self._view, candidate.job
        if not view.admits(job, site) or (candidate.needs_check and not view.room_on(job.request, (site,))):
            return -1.0
        return 0.0 if job.request.bitstream is None else view.setup(job).item(site)

    def started(self, run: Run, view: View) -> None:
        self._follow_layout(view)
        self._stop_waiting(run.job)
        self._schedule.has_news |= run.job.id not in self._planned
        self._planned.discard(run.job.id)
        self.expectations.add_run(run, view)

    def limit_changed(self, run: Run, view: View) -> None:
        self._follow_layout(view)
        self._schedule.has_news = True
        self.expectations.add_run(run, view)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self._follow_layout(view)
        self.expectations.end_run(run, outcome, view)
        self._schedule.note_end(run.job.id, was_planned=outcome is Outcome.STOPPED)
        if outcome is not Outcome.STOPPED:
            self._planned.discard(run.job.id)
            self._ranking.learnt_from(run.job)

    def withdrawn(self, job: Job, view: View) -> None:
        self._schedule.has_news = True
        self._planned.discard(job.id)
        self._stop_waiting(job)
        self.expectations.waiting.pop(job.id, None)

    def _stop_waiting(self, job: Job) -> None:
        self._ranking.remove(job)
        for waiting in self._waiting:  # A job with alternatives may start on another kind of device.
            waiting.discard(job.id)

    def wake_at(self, view: View) -> float | None:
        expectations = self.expectations
        may_stop = len(expectations.running) > expectations.fixed_runs
        return self._schedule.close_decision(view.now, may_stop, any_waiting=bool(expectations.waiting))

    def _follow_layout(self, view: View) -> None:
        self._view = view
        if view.layout_version == self._layout_version:
            return
        self._layout_version, self._schedule.has_news = view.layout_version, True
        expectations = self.expectations
        expectations.set_layout(view)
        groups = [(group.kind, group.price) for group in expectations.groups]
        finder = OptionFinder(expectations.timeline, groups, self._looks_ahead, self._setup_seconds)
        self.round = Round(finder, expectations.versions, lambda job: expectations.refresh(job, self._view))
        self.note_layout()

    def memory(self) -> dict[str, Any]:
        return {"beliefs": self.beliefs.dump()}

    def recall(self, memory: dict[str, Any]) -> None:
        if "beliefs" in memory:
            self.beliefs.load(memory["beliefs"])
            self.expectations.forget_forecasts()
