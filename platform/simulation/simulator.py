"""Simulates a trace of jobs."""

import math
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from operator import attrgetter

from msgspec import structs

from duetto.platform.core.events import (
    AttemptEnded,
    Ended,
    Finished,
    Progressed,
    Start,
    Stop,
    Submitted,
    Tick,
)
from duetto.platform.core.jobs import JobState
from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.simulation.event_loop import Simulator
from duetto.platform.simulation.results import JobRecord, RunRecord, SimulationResult
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.simulation.world import World, hourly_price
from duetto.platform.topology import Topology
from duetto.platform.units import MILLI

_ARRIVAL = attrgetter("job.submitted", "job.id")


class Simulation(Simulator):
    """A job that is told to stop does so at once. A resumable one keeps its work, and any other starts again."""

    def __init__(
        self,
        trace: Iterable[TraceJob],
        topology: Topology,
        policy: Policy,
        rules: Rules = NO_RULES,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        self._to_come = sorted(trace, key=_ARRIVAL, reverse=True)
        first = self._to_come[-1].job.submitted if self._to_come else 0.0
        any_reports = any(traced.reports for traced in self._to_come)
        super().__init__(topology, policy, rules, first, self._send_reports if any_reports else None)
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

    ranks = Simulator.tiers  # its released name

    def _next_event(self) -> float:
        ends, to_come = self._ends, self._to_come
        while self._void and ends and self._is_void(ends[0][2]):
            heappop(ends)
        arrival = to_come[-1].job.submitted if to_come else math.inf
        return ends[0][0] if ends and ends[0][0] < arrival else arrival

    def _apply_events(self, now: float) -> None:
        ends, to_come = self._ends, self._to_come
        if ends and ends[0][0] <= now:
            while ends and ends[0][0] <= now:
                self.core.apply(heappop(ends)[2])
            self._carry_out()
        while to_come and to_come[-1].job.submitted <= now:
            self._submit(to_come.pop())

    def result(self) -> SimulationResult:
        """The result for the jobs that have ended so far."""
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
        """Whether this is the end that an attempt would have had if it had not been stopped."""
        run = self.core.running.get(end.job)
        return run is None or run.attempt != end.attempt

    def _is_over(self) -> bool:
        return not self._live

    def _why_stuck(self) -> str:
        job, (traced, _) = next(iter(self._live.items()))
        return (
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
