"""Keeps what is expected of each job in a round up to date, from estimates, history and reports of progress."""

import heapq
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Site, View
from duetto.platform.core.progress import Progress
from duetto.platform.simulation.results import SLOWDOWN_FLOOR
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.estimators.ranking import likeness
from duetto.policies.heuristics.correction import name_of
from duetto.policies.rounds.candidates import KINDS, Expectation, RoundJob
from duetto.policies.rounds.schedule import RoundSchedule
from duetto.policies.rounds.timeline import CapacityTimeline

_SURE = 0.05  # a forecast with a smaller sigma is not revised until it is overdue
_AS_EXPECTED = 0.02  # a run that ends within this share of its expected length changes no other forecast
_NEWS = 0.1  # reports that move a run's end by this share of its time left call for a round
_UNTRIED = 1.4
_MANY_RUNS = 512  # among more runs than this, one forecast hardly matters, so none is revised until it is overdue
_MOST_KEPT = 4096  # waiting jobs, groups of like jobs, and shapes
_SOON = 1e-3
_EVERYTHING = None  # the source of every expectation
_RESUMABLE = ("resumable",)  # the source for resumable jobs, of which many may wait, each with its own expectation
_ALWAYS_FOLLOWED, _LATER_EVERY = 32, 8  # pieces of news for those jobs


class GroupTraits(NamedTuple):
    """What the sites of one group have in common."""

    kind: int  # its position in `KINDS`
    model: str
    speed: float
    price: float

    @classmethod
    def of(cls, site: Site) -> "GroupTraits":
        kind = site.kind if site.kind in ("gpu", "fpga") else "unit" if site.numbers else "cpu"
        return cls(KINDS.index(kind), site.model, site.speed, site.price)


class Expectations:
    """Has a `RoundJob` for each running job, and for the waiting jobs that were looked at lately."""

    def __init__(self, beliefs: Beliefs, schedule: RoundSchedule, least_run: float) -> None:
        """A resumed job is not stopped until it has run for `least_run` times its restart."""
        self._beliefs, self._schedule, self._least_run = beliefs, schedule, least_run
        self.waiting: dict[int, RoundJob] = {}
        self.running: dict[int, RoundJob] = {}
        self.fixed_runs = 0  # of jobs that no round stops
        self.last_stopped: int | None = None
        self.versions: dict[Hashable, int] = {_EVERYTHING: 0}  # by source of expectations, how often it has changed
        self.groups: list[GroupTraits] = []
        self.has_choice_of_speed = False
        self.timeline = CapacityTimeline([], [])
        self._news = 0
        self._runs: dict[int, Run] = {}
        self._shared: dict[Hashable, Expectation] = {}
        self._known_speeds: dict[Hashable, tuple[list[float], bytes]] = {}
        self._group_of_site = np.zeros(0, np.intp)
        self._revisions: list[tuple[float, int, int]] = []  # when, job, attempt
        self._hidden_speeds: tuple[Floats, Floats] | None = None
        self._sites_with_parts: set[int] = set()

    def set_layout(self, view: View) -> None:
        """Call when nodes have come or gone. It makes a new `timeline`."""
        groups = [GroupTraits.of(site) for site in view.sites]
        self.groups = list(dict.fromkeys(groups))
        self.has_choice_of_speed = len(groups) > len({group.kind for group in groups})
        number = {group: position for position, group in enumerate(self.groups)}
        self._group_of_site = np.array([number[group] for group in groups], np.intp)
        if len(view.sites) != self.timeline.site_count:
            self._beliefs.survey(view.sites)
        self.timeline = CapacityTimeline(view.sites, self._group_of_site.tolist())
        for cache in (self.waiting, self._shared, self._known_speeds, self._revisions, self.running, self._runs):
            cache.clear()
        self._sites_with_parts.clear()
        self._hidden_speeds, self.fixed_runs = None, 0
        self._follow_hidden_speeds(view.now)
        for run in view.running.values():
            self.add_run(run, view)

    def add_waiting(self, job: Job, view: View) -> RoundJob:
        """Like jobs that have not run share one expectation."""
        if len(self.waiting) > _MOST_KEPT or len(self._shared) > _MOST_KEPT:
            self.waiting.clear()
            self._shared.clear()
        progress = view.progress(job)
        key = None if progress.work_done or progress.done else (likeness(job), job.resumable, job.restart)
        shared = self._shared.get(key)
        candidate = self.waiting[job.id] = RoundJob(job, shared or Expectation())
        if shared is None:
            self._expect_waiting(candidate, progress, view)
            if key is not None:
                self._shared[key] = candidate.expectation
        return candidate

    def refresh(self, candidate: RoundJob, view: View) -> None:
        self._expect_waiting(candidate, view.progress(candidate.job), view)

    def restrict(self, candidate: RoundJob, view: View) -> RoundJob:
        """The job for one round, with only the sites that maintenance, quotas by model and exclusive use leave it."""
        job, permitted = candidate.job, view.permitted(candidate.job)
        if permitted is None:
            return candidate
        progress = view.progress(job)
        if not candidate.sites:  # A waiting job shares its expectation with others.
            candidate = RoundJob(job, Expectation())
            self._expect_waiting(candidate, progress, view)
        speeds, usable = self._speeds(job, self._factors(job, progress), view)
        sites = np.frombuffer(usable, np.bool_) & permitted
        sites[list(candidate.sites)] = True
        has_sites = np.bincount(self._group_of_site[sites], minlength=len(speeds)) > 0
        candidate.expectation.set_speeds((has_sites * speeds).tolist(), sites.tobytes())
        return candidate

    def add_run(self, run: Run, view: View) -> None:
        job, before = run.job, self.waiting.pop(run.job.id, None)
        self._remove_run(job.id, view)
        candidate = self.running[job.id] = RoundJob(job, Expectation())
        candidate.set_running(run.sites)
        candidate.placement_inputs = before.placement_inputs if before else None
        self._runs[job.id] = run
        self.fixed_runs += not candidate.resumable
        is_measured = self._revise(candidate, run, view)
        self.timeline.add_run(candidate)
        if candidate.is_part:
            self._sites_with_parts.update(run.sites)
        self._note_parts(candidate, view)
        if candidate.resumable:
            poll = is_measured or (job.estimate is None and not run.resumed)
            restart = max(job.restart, candidate.expectation.restart) if run.resumed else 0.0
            candidate.stoppable_from = run.started + self._least_run * restart
            stoppable_from = max(view.stoppable_from(job.id), candidate.stoppable_from)
            self._schedule.note_start(job.id, run.started, stoppable_from, poll)

    def end_run(self, run: Run, outcome: Outcome, view: View) -> None:
        job, candidate = run.job, self._remove_run(run.job.id, view)
        self.last_stopped = job.id if outcome is Outcome.STOPPED else None
        if outcome is Outcome.STOPPED:
            return
        self.waiting.pop(job.id, None)
        # Of resumable jobs with no estimate, only the short end in one run, which would make their nodes look fast.
        if not run.resumed and (job.estimate is not None or not job.resumable):
            self._beliefs.learn(run, outcome, view.now)
        elif outcome is Outcome.SUCCEEDED and candidate:
            self._beliefs.run_times.learn(job, candidate.work_done_at(view.now), complete=True)
        if (
            job.estimate is None
            or not candidate
            or abs(candidate.end - view.now) > _AS_EXPECTED * (view.now - run.started)
        ):
            self._touch(job.user)
            self._touch(name_of(job))
            self._touch_resumable()

    def update(self, view: View) -> None:
        """Revise the runs that are due for it."""
        now = view.now
        self._follow_hidden_speeds(now)
        while self._revisions and self._revisions[0][0] <= now:
            _, job_id, attempt = heapq.heappop(self._revisions)
            if self._is_current(job_id, attempt):
                candidate = self.running[job_id]
                end = candidate.end
                if self._revise(candidate, self._runs[job_id], view) and abs(candidate.end - end) > _NEWS * (end - now):
                    self._schedule.note_reports(job_id)
                    self._touch_resumable()

    def forget_forecasts(self) -> None:
        self._touch(_EVERYTHING)

    def _follow_hidden_speeds(self, now: float) -> None:
        if (hidden := self._beliefs.site_speeds(now)) is not self._hidden_speeds:
            self._hidden_speeds = hidden
            self.timeline.set_hidden_speeds(*hidden)

    def _remove_run(self, job_id: int, view: View) -> RoundJob | None:
        if candidate := self.running.pop(job_id, None):
            del self._runs[job_id]
            self.fixed_runs -= not candidate.resumable
            self.timeline.remove_run(candidate)
            self._note_parts(candidate, view)
            if len(self._revisions) > 4 * len(self._runs) + 1000:  # runs that end early leave their revisions behind
                self._revisions = sorted(each for each in self._revisions if self._is_current(*each[1:]))
        return candidate

    def _touch_resumable(self) -> None:
        self._news += 1
        if self._news <= _ALWAYS_FOLLOWED or not self._news % _LATER_EVERY:
            self._touch(_RESUMABLE)

    def _touch(self, source: Hashable) -> None:
        if len(self.versions) > 4 * _MOST_KEPT:
            total = sum(self.versions.values())
            self.versions.clear()
            self.versions[_EVERYTHING] = total + 1
        self.versions[source] = self.versions.get(source, 0) + 1

    def _is_current(self, job_id: int, attempt: int) -> bool:
        return job_id in self._runs and self._runs[job_id].attempt == attempt

    def _note_parts(self, candidate: RoundJob, view: View) -> None:
        for site in candidate.sites if self._sites_with_parts else ():
            if site in self._sites_with_parts:
                self.timeline.set_free_parts(site, view.free_parts(site))

    def _speeds(self, job: Job, factors: Mapping[str, float], view: View) -> tuple[list[float], bytes]:
        """By group, and where the job could run."""
        key = (job.request, job.speeds)
        known = self._known_speeds.get(key)
        if known is None:
            if len(self._known_speeds) > _MOST_KEPT:
                self._known_speeds.clear()
            by_site, by_group = view.speeds(job), np.zeros(len(self.groups))
            usable = by_site > 0
            by_group[self._group_of_site[usable]] = by_site[usable]
            known = self._known_speeds[key] = (by_group.tolist(), usable.tobytes())
        if not factors:
            return known
        speeds = [speed * factors.get(group.model, 1.0) for speed, group in zip(known[0], self.groups, strict=True)]
        return speeds, known[1]

    def _factors(self, job: Job, progress: Progress) -> Mapping[str, float]:
        """Reports measure a speed directly, so they count before what the lengths of whole runs suggest."""
        if progress.work_left is not None:
            # A model on which no job has been measured is taken to be fast, or none would ever be tried there.
            return {group.model: _UNTRIED for group in self.groups if group.model not in dict(job.speeds)} | dict(
                progress.factors
            )
        return progress.factors or self._beliefs.model_speeds(job)

    def _expect_waiting(self, candidate: RoundJob, progress: Progress, view: View) -> None:
        job, expected = candidate.job, candidate.expectation
        expected.set_speeds(*self._speeds(job, self._factors(job, progress), view))
        self._expect_work(candidate, progress, progress.work_done)
        history = (job.user, name_of(job)) if job.estimate is None else (name_of(job) or job.user,)
        expected.sources = (_EVERYTHING, _RESUMABLE) if job.resumable else (_EVERYTHING, *history)
        expected.version = sum([self.versions.get(source, 0) for source in expected.sources])

    def _expect_work(self, candidate: RoundJob, progress: Progress, done: float) -> None:
        job, expected = candidate.job, candidate.expectation
        expected.work_done, expected.restart = done, progress.restart
        expected.speed_deviation = progress.deviation if progress.done is not None else 0.0
        expected.known = job.estimate is not None or progress.work_left is not None
        if progress.work_left is not None:
            expected.left, expected.sigma, expected.ceiling = max(progress.work_left, _SOON), _SURE, 1 + 2 * _SURE
            expected.brevity = 1 / max(done + expected.left, SLOWDOWN_FLOOR)
        else:
            forecast = self._beliefs.run_times.forecast(job, expected.best_speed or 1.0)
            expected.left = max(forecast.remaining(done) if done or candidate.sites else forecast.mean, _SOON)
            expected.sigma, expected.brevity = forecast.sigma, forecast.brevity
            expected.ceiling = max((forecast.ceiling - done) / expected.left, 1.0)

    def _revise(self, candidate: RoundJob, run: Run, view: View) -> bool:
        """Set the run's expected end, and when to look again. Returns whether that end is measured from reports."""
        job, now, expected = run.job, view.now, candidate.expectation
        progress, hidden = view.progress(job), self._beliefs.site_speeds(now)[0]
        factors, is_measured = self._factors(job, progress), progress.work_left is not None
        expected.set_speeds(*self._speeds(job, factors, view))
        speed = math.inf
        for index in run.sites:
            site = view.sites[index]
            known = job.speed_on(site.model, site.speed) or 1.0  # an adopted run may be where it was said not to run
            speed = min(speed, known * factors.get(site.model, 1.0) * (1.0 if is_measured else hidden.item(index)))
        elapsed = now - run.started
        # The core counts work at the speeds that a job was said to have. A first run can be counted more exactly.
        self._expect_work(
            candidate, progress, progress.work_done if run.resumed else max(elapsed - run.setup, 0) * speed
        )
        left = max(run.setup + (expected.restart if run.resumed else 0.0) - elapsed, 0.0) + expected.left / speed
        if (limit := run.limit) is not None:
            left = min(left, limit + run.setup - elapsed)
        left = max(left, _SOON, 4 * math.ulp(now))
        candidate.end, candidate.speed, candidate.revised_at = now + left, speed, now
        if len(self._runs) > _MANY_RUNS or (expected.sigma < _SURE and job.estimate is not None and not is_measured):
            until = left
        elif job.resumable and (is_measured or job.estimate is None):
            until = min(left, 7 * elapsed)  # its first reports on a model tell the most
        else:
            until = min(left / 2, max(4 * elapsed, left / 50))  # outliving the chance of an early crash is news too
        heapq.heappush(self._revisions, (now + max(until, _SOON, 2 * math.ulp(now)), job.id, run.attempt))
        return is_measured
