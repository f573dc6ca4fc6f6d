"""The state that the parts of the core share."""

import math
from enum import Enum, auto

from msgspec import Struct

from duetto.platform.core.accounts import Quotas, Usage
from duetto.platform.core.backlog import ReadyJobs
from duetto.platform.core.cluster import Cluster
from duetto.platform.core.events import AttemptKey, Command
from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.machines import Pool
from duetto.platform.core.maintenance import Maintenance
from duetto.platform.core.progress import JobHistory, Pace, Progress, Reports, progress_of, work_in
from duetto.platform.core.rules import Rules
from duetto.platform.core.shape_index import ShapeIndex
from duetto.platform.core.speeds import ProgramSpeeds
from duetto.platform.core.stoppable import StoppableJobs

_RECENT_RUNS = 50


class Phase(Enum):
    BLOCKED = auto()  # by a hold, another job, a time or its array; an array itself stays here
    READY = auto()  # a policy may start it
    PREFETCHED = auto()  # sent to a worker in advance, where it waits in a prefetch queue
    RUNNING = auto()


class Attempt(Struct, gc=False):
    """A run that has not ended."""

    run: Run
    done: tuple[str, ...] = ()  # members of a gang that have finished
    stopping: Outcome | None = None
    outcome: Outcome = Outcome.SUCCEEDED  # of the first member that did not succeed, as are the next two
    exit_code: int | None = None
    detail: str = ""
    prefetch_queue: AttemptKey | None = None
    recalled: bool = False
    stop_reason: str = ""
    killed: bool = False  # a member outlasted its grace period
    reports: Reports | None = None
    protected_until: float = -math.inf  # an overdue job is not stopped before this


class Entry(Struct, gc=False):
    """A job, task or array that has not ended."""

    job: Job
    phase: Phase = Phase.BLOCKED
    unmet: int = 0  # dependencies
    attempts: int = 0
    failures: int = 0
    not_before: float = -math.inf
    ready_at: float = 0.0
    attempt: Attempt | None = None
    history: JobHistory | None = None  # made at its first report or stop


class State:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.now = -math.inf
        self.cluster = Cluster()
        self.entries: dict[int, Entry] = {}
        self.ready = ReadyJobs(by_user=bool(rules.fair_share or rules.quotas))
        self.shapes = ShapeIndex(self.cluster, self.ready)
        self.running: dict[int, Run] = {}
        self.preemptible: dict[int, dict[int, Run]] = {}  # by priority and job, if preemption is on
        self.stoppable = StoppableJobs(self.ready.by_user)
        self.stopping: set[int] = set()  # running jobs that have been told to end
        self.speeds = ProgramSpeeds()
        self.quotas = Quotas(rules.quotas) if rules.quotas else None
        self.usage = Usage(rules.fair_share) if rules.fair_share else None
        self.counts_runs = bool(rules.quotas or rules.fair_share or rules.preemption)
        self.maintenance = Maintenance(self.cluster, self.shapes.reset)
        self.maintenance.set_windows(rules.maintenance, self.now)
        self._has_had_exclusive = False
        self.restricted = False  # whether `restrictions.py` could keep any job from a site
        self.review_restricted()
        self.accepted: object = None  # a proposal that has been checked, with nothing changed since
        self.commands: list[Command] = []
        self.typical_runtime = float(rules.default_runtime)
        self._runs_seen = 0

    def set_rules(self, rules: Rules) -> None:
        """The caller then counts the running jobs again. If `ready` has been replaced, it fills that too."""
        former, self.rules = self.rules, rules
        by_user = bool(rules.fair_share or rules.quotas)
        if by_user != self.ready.by_user:
            self.ready = ReadyJobs(by_user)
            self.shapes.follow(self.ready)
        self.stoppable, self.preemptible = StoppableJobs(by_user), {}
        self.quotas = Quotas(rules.quotas) if rules.quotas else None
        if self.usage and rules.fair_share:
            self.usage.set_settings(rules.fair_share, self.now)
        else:
            self.usage = Usage(rules.fair_share) if rules.fair_share else None
        self.counts_runs = bool(by_user or rules.preemption)
        if rules.maintenance != former.maintenance:
            self.maintenance.set_windows(rules.maintenance, self.now)
        if not self._runs_seen:
            self.typical_runtime = float(rules.default_runtime)
        self.review_restricted()

    def review_restricted(self, exclusive: bool = False) -> None:
        """Call when the windows or quotas have changed, and with `exclusive` for a job that wants whole nodes."""
        self._has_had_exclusive |= exclusive
        has_models = self.quotas is not None and self.quotas.has_models
        self.restricted = bool(self.maintenance.windows) or has_models or self._has_had_exclusive

    def pools_of(self, run: Run) -> list[Pool]:
        return [self.cluster.pools[site] for site in run.sites]

    def attempt_of(self, job: int) -> Attempt:
        attempt = self.entries[job].attempt
        assert attempt is not None
        return attempt

    def affords(self, job: Job, borrowing: bool) -> bool:
        return self.quotas is None or self.quotas.affords(job.user, job.request, borrowing)

    def pace(self, run: Run) -> Pace:
        job, sites = run.job, self.cluster.sites
        speed, model = math.inf, ""
        for index in run.sites:
            site = sites[index]
            if (each := job.speed_on(site.model, site.speed)) < speed:
                speed, model = each, site.model
        return Pace(model, speed if 0 < speed < math.inf else 1.0)  # an adopted run may be where it was said not to run

    def progress(self, job: Job) -> Progress:
        entry, run = self.entries.get(job.id), self.running.get(job.id)
        work_now = work_in(run, self.pace(run), self.now) if run else 0.0
        return progress_of(job, entry.history if entry else None, work_now, self.speeds)

    def note_runtime(self, seconds: float) -> None:
        self._runs_seen += self._runs_seen < _RECENT_RUNS
        self.typical_runtime += (seconds - self.typical_runtime) / self._runs_seen

    def expected_work(self, job: Job) -> float:
        """The core's own rough idea of the work that the job has left, at speed 1. Policies keep better ones."""
        whole, entry = job.told or self.typical_runtime, self.entries.get(job.id)
        if entry is None or entry.history is None:
            return whole
        if (left := self.progress(job).work_left) is not None:
            return left
        return whole - entry.history.work if whole > entry.history.work else entry.history.work

    def expected_end(self, run: Run) -> float:
        """A run that has outlived what was expected is given as long again as since its start or latest report."""
        job, pace, entry = run.job, self.pace(run), self.entries[run.job.id]
        reports = entry.attempt.reports if entry.attempt else None
        if entry.history and entry.history.lengths:
            progress = self.progress(job)
            since = reports.time - run.started if reports else run.setup + progress.restart
            seconds = since + (progress.work_left or 0.0) / (pace.speed * progress.factors.get(pace.model, 1.0))
        else:
            seconds = self.expected_work(job) / (pace.speed if job.estimate else 1.0) + run.setup + run.restart
        elapsed = self.now - run.started
        if seconds <= elapsed:
            seconds = elapsed + (self.now - reports.time if reports else elapsed)
        return max(run.started + min(seconds, run.limit or math.inf), self.now)
