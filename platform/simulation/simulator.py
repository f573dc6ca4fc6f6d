"""Drives the scheduling core from a trace, one instant at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from operator import attrgetter

from msgspec import structs

from duetto.platform.core.core import Core
from duetto.platform.core.events import (
    AttemptEnded,
    Ended,
    Finished,
    NodeJoined,
    Progressed,
    Start,
    Stop,
    Submitted,
    Tick,
)
from duetto.platform.core.jobs import JobState
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.simulation.results import JobRecord, RunRecord, SimulationResult
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.simulation.world import World, hourly_price
from duetto.platform.topology import Topology
from duetto.platform.units import MILLI

_MOST_IDLE_TICKS = 100_000  # in a row, with nothing running and nothing to come
_ARRIVAL = attrgetter("job.submitted", "job.id")


class Simulation:
    """Call `advance`, then either `decide` or go through `tiers`, until `advance` returns False.

    A job that is told to stop does so at once. A resumable one keeps its work, and any other starts again.
    """

    def __init__(
        self,
        trace: Iterable[TraceJob],
        topology: Topology,
        policy: Policy,
        rules: Rules = NO_RULES,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        if rules.lanes:
            raise InputError("rules.lanes is for a live service only: a simulated worker has no round trip to save")
        self._to_come = sorted(trace, key=_ARRIVAL, reverse=True)
        self.now = self._to_come[-1].job.submitted if self._to_come else 0.0
        any_reports = any(traced.reports for traced in self._to_come)
        self.core = Core(policy, rules, self._send_reports if any_reports else None)
        for node in topology.machines:
            self.core.apply(NodeJoined(self.now, node))
        self.core.check_rules(rules, NO_RULES)
        self._default_limit = rules.limits.time_limit(None)
        self.world = World(topology, self.core.view.sites)
        self.ended: list[JobRecord] = []  # in the order of their ends
        self._progress = progress
        self._fallbacks_before = policy.fallbacks
        self._skipped: list[tuple[str, str]] = []
        self._live: dict[int, tuple[TraceJob, list[RunRecord]]] = {}  # by job, array and task
        self._awaited = {dependency.job for traced in self._to_come for dependency in traced.job.after}
        if any(each.on == "task" for traced in self._to_come for each in traced.job.after):
            arrays = [traced.job for traced in self._to_come if traced.job.id in self._awaited]
            self._awaited.update(*(range(job.id + 1, job.id + job.tasks + 1) for job in arrays))
        self._settled: dict[int, JobState] = {}
        self._ends: list[tuple[float, int, Finished]] = []
        self._ends_made = 0
        self._work_done: dict[int, float] = {}  # by job, in the runs that were stopped
        self._reported: dict[int, int] = {}  # by running job, the number of its latest report that the core has had
        self._void = False  # whether any attempt has been stopped
        self._priced = any(site.price for site in self.core.view.sites)
        self._idle_ticks = 0

    def advance(self) -> bool:
        """Apply all that happens at the next instant: ends, then arrivals. Returns False when every job has ended."""
        core, ends, to_come = self.core, self._ends, self._to_come
        self._carry_out()
        while self._void and ends and self._is_void(ends[0][2]):
            heappop(ends)
        now = to_come[-1].job.submitted if to_come else math.inf
        if ends and ends[0][0] < now:
            now = ends[0][0]
        if now == math.inf:
            if not self._live:
                return False
            self._check_not_stuck()
        else:
            self._idle_ticks = 0
        if core.wake_at is not None and core.wake_at <= now:
            now = core.wake_at
            core.apply(Tick(now))
        self.now = now
        if ends and ends[0][0] <= now:
            while ends and ends[0][0] <= now:
                core.apply(heappop(ends)[2])
            self._carry_out()
        while to_come and to_come[-1].job.submitted <= now:
            self._submit(to_come.pop())
        return True

    def decide(self) -> None:
        self.core.decide()

    def tiers(self) -> Iterator[View]:
        """The views that the policy would be given; `start` jobs in its place, and go on to the end."""
        return self.core.tiers()

    ranks = tiers  # its released name

    def start(self, proposal: Proposal | StopProposal) -> Reason | None:
        """Start a job of the present tier, or say why not."""
        return self.core.start(proposal)

    @property
    def turn_is_over(self) -> bool:
        return self.core.turn_is_over

    def result(self) -> SimulationResult:
        """Of the jobs that have ended so far."""
        self._carry_out()
        capacity = {"cpu": 0, "gpu": 0, "fpga": 0}
        for status in self.core.nodes():
            capacity["cpu"] += round(status.node.cpus * MILLI)
            capacity["gpu"] += len(status.free_gpus) * MILLI
            capacity["fpga"] += len(status.free_fpgas) * MILLI
        records = sorted(self.ended, key=_ARRIVAL)
        fallbacks = self.core.policy.fallbacks - self._fallbacks_before
        return SimulationResult(records, list(self._skipped), capacity, fallbacks)

    def _is_void(self, end: Finished) -> bool:
        """The end that a stopped attempt would have had."""
        run = self.core.running.get(end.job)
        return run is None or run.attempt != end.attempt

    def _check_not_stuck(self) -> None:
        self._idle_ticks += 1
        if self.core.wake_at is None or self._idle_ticks > _MOST_IDLE_TICKS:
            job, (traced, _) = next(iter(self._live.items()))
            raise DuettoError(
                f"{self.core.pending:,} jobs still wait, with nothing running and nothing to come; "
                f"job {traced.id}: {self.core.why(job).detail}"
            )

    def _submit(self, traced: TraceJob) -> None:
        job = traced.job
        if job.id in self._live:
            raise InputError(f"jobs {self._live[job.id][0].id} and {traced.id} of the trace have the same number")
        if self._default_limit and job.limit is None:
            job = structs.replace(job, limit=self._default_limit)
        try:
            self.core.check(job, self._settled)
        except InputError as error:
            self.core.apply(Tick(self.now))
            self._settled[job.id] = JobState.CANCELLED
            self._skipped.append((traced.id, str(error)))
            if self._progress:
                self._progress(1)
        else:
            self._live[job.id] = (traced, [])
            self.core.apply(Submitted(self.now, job, self._settled))

    def _carry_out(self) -> None:
        for command in self.core.commands():
            if isinstance(command, Start):
                run, job = command.run, command.run.job
                if job.array is not None and job.id not in self._live:
                    self._live[job.id] = (self._live[job.array][0], [])
                seconds, outcome = self.world.play(self._live[job.id][0], run, self._work_done.get(job.id, 0.0))
                self._schedule(Finished(run.started + seconds, job.id, run.attempt, outcome))
            elif isinstance(command, AttemptEnded):
                run = command.run
                price = hourly_price(run, self.core.view.sites) if self._priced else 0.0
                fee = price * (command.time - run.started) / 3600
                traced, runs = self._live[run.job.id]
                runs.append(RunRecord(run, command.time, command.outcome, fee))
                self._reported.pop(run.job.id, None)
                if run.job.resumable:
                    seconds = max(command.time - self.world.work_begins(traced, run), 0.0)
                    work = seconds * self.world.run_speed(traced, run)
                    self._work_done[run.job.id] = self._work_done.get(run.job.id, 0.0) + work
            elif isinstance(command, Ended):
                self._record(command)
            elif isinstance(command, Stop):
                self._void = True
                self._send_reports(command.job)
                self._schedule(Finished(self.now, command.job, command.attempt, command.outcome))

    def _send_reports(self, job: int) -> None:
        """Tell the core of the run's first and latest report. Its speed is steady, so those between add nothing."""
        run, traced = self.core.running.get(job), self._live[job][0] if job in self._live else None
        if run is None or traced is None or not traced.reports or not traced.runtime:
            return
        begins, sent = self.world.work_begins(traced, run), self._reported.get(job, 0)
        latest = int((self.now - begins) / traced.reports)
        if latest > sent:
            self._reported[job] = latest
            speed, before = self.world.run_speed(traced, run), self._work_done.get(job, 0.0)
            for number in (latest,) if sent or latest == 1 else (1, latest):
                done = min((before + number * traced.reports * speed) / traced.runtime, 1.0)
                self.core.apply(Progressed(min(begins + number * traced.reports, self.now), job, run.attempt, done))

    def _schedule(self, end: Finished) -> None:
        self._ends_made += 1
        heappush(self._ends, (end.time, self._ends_made, end))

    def _record(self, ended: Ended) -> None:
        if ended.job in self._awaited:
            self._settled[ended.job] = ended.state
        if ended.job not in self._live:  # a task that never started
            return
        traced, runs = self._live.pop(ended.job)
        self._work_done.pop(ended.job, None)
        if runs:
            job = runs[-1].run.job
            name = traced.id if job.array is None else f"{traced.id}_{job.id - job.array - 1}"
            self.ended.append(JobRecord(name, job, ended.state, runs))
        elif ended.detail:
            self._skipped.append((traced.id, ended.detail))
        if self._progress and ended.job == traced.job.id:
            self._progress(1)


def simulate(
    trace: Iterable[TraceJob],
    topology: Topology,
    policy: Policy,
    rules: Rules = NO_RULES,
    progress: Callable[[int], object] | None = None,
) -> SimulationResult:
    """Run the whole trace. `progress` is called with the number of its jobs that have just ended or been skipped."""
    simulation = Simulation(trace, topology, policy, rules, progress)
    while simulation.advance():
        simulation.core.decide()
    return simulation.result()
