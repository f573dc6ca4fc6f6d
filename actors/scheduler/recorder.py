"""Turns the core's commands into writes to the store, and into messages that go to workers once those are durable."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

import msgspec

from duetto.actors.scheduler import attempts
from duetto.actors.scheduler.job_tokens import JobTokens
from duetto.actors.scheduler.usage import GpuIdleness, charges
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core import events
from duetto.platform.core.events import AttemptKey
from duetto.platform.core.jobs import JobState, Outcome, Run
from duetto.platform.launch.messages import (
    INTERRUPTIONS,
    AttemptResult,
    Launch,
    LimitChange,
    SignalRequest,
    StopRequest,
)
from duetto.platform.store.queries import AttemptRow, Queries
from duetto.platform.store.store import Store
from duetto.platform.store.writer import JobWriter, MeasuredUse
from duetto.platform.topology import Node

_STATE_NUMBERS = {state: pb.State.Value(state.name) for state in JobState}
_UNKNOWN_USE = MeasuredUse()


class AttemptRunner(Protocol):
    """Runs attempts, and reports each one's `AttemptResult` until it is acknowledged."""

    def launch(self, launch: Launch) -> None: ...

    def stop(self, stop: StopRequest) -> None: ...

    def change_limit(self, change: LimitChange) -> None: ...

    def send_signal(self, request: SignalRequest) -> None: ...

    def acknowledge(self, job: int, attempt: int) -> None: ...


class AttemptProgress(NamedTuple):
    """What is stored of an attempt's reports when it ends."""

    done: float
    reports: int
    restart: float | None


class JobChange(NamedTuple):
    """A job or a task has started, is back in the queue after an attempt, or has ended. An array only ends."""

    job: int
    kind: Literal["start", "requeue", "end"]


class Recorder:
    def __init__(
        self, store: Store, writer: JobWriter, queries: Queries, nodes: Mapping[str, Node], runner: AttemptRunner
    ) -> None:
        self.arrays: dict[int, int] = {}  # how many tasks each unfinished array has
        self.queue_of: dict[int, AttemptKey] = {}  # the prefetch queue of every open attempt, by job
        self.began: dict[int, float] = {}  # by job, for open attempts that no longer wait in a prefetch queue
        self.progress: dict[int, AttemptProgress] = {}  # by job, for open attempts that have reported any
        self.use: dict[int, MeasuredUse] = {}  # by job, for open attempts whose nodes have reported any
        self.gpu_idleness: dict[int, GpuIdleness] = {}  # likewise, for those with GPUs
        self.job_tokens: JobTokens | None = None
        self.on_changes: list[Callable[[list[JobChange]], None]] = []
        self.totals: dict[str, float] = defaultdict(float)
        self._store = store
        self._writer = writer
        self._queries = queries
        self._nodes = nodes
        self._runner = runner
        self._queues: dict[AttemptKey, list[Run]] = defaultdict(list)  # The first of each is running.
        # These are kept back until the next commit.
        self._acknowledgements: list[AttemptKey] = []
        self._launches: list[tuple[Run, AttemptKey | None]] = []
        self._stops: list[tuple[int, int, Outcome]] = []
        self._limits: list[LimitChange] = []
        self._ended: list[int] = []
        self._changes: list[JobChange] = []

    def record(self, commands: list[events.Command], result: AttemptResult | None = None) -> None:
        """`result` is what led to these commands, if a result did."""
        really_ended: dict[int, float | None] = {}
        for command in commands:
            match command:
                case events.Start(run, queue):
                    allocation = attempts.encode_allocation(run, self._nodes)
                    self._writer.launched(run.job.id, run.attempt, allocation, queue)
                    self._queue_launch(run, queue)
                    if queue is None:
                        self._begin(run, run.started)
                case events.AttemptEnded(run):
                    really_ended[run.job.id] = self._end_attempt(command, result)
                case events.Ended(job):
                    self._end(command, really_ended.get(job) or command.time)
                case events.Requeued(job, failures, not_before, history):
                    encoded = None if history is None else msgspec.json.encode(history).decode()
                    self._writer.requeued(job, failures, not_before, encoded)
                    if really_ended.get(job) is not None:
                        self._note_change(job, "requeue")
                case events.Stop(job, attempt, _, outcome, reason):
                    self._writer.stopping(job, attempt, outcome, reason)
                    self._stops.append((job, attempt, outcome))
                case events.NewLimit(job, attempt, _, limit):
                    self._writer.limit_changed(job, attempt)
                    self._limits.append(LimitChange(job, attempt, limit))
                case events.Recall(job, attempt):
                    self._stops.append((job, attempt, Outcome.RETURNED))
        if result:
            self._acknowledgements.append((result.job, result.attempt))

    def adopt(self, run: Run, stored: AttemptRow) -> None:
        """Take over an attempt from before a restart. Call it in the order in which they were launched."""
        self._queue_launch(run, stored.prefetch_queue)
        if stored.started is not None:
            self.began[stored.job] = stored.started
        if stored.limit_changed:
            self._limits.append(LimitChange(stored.job, stored.number, run.limit))
        if stored.stopping:
            self._stops.append((stored.job, stored.number, Outcome(stored.stopping)))

    def open_run(self, job: int) -> Run | None:
        queue = self._queues[self.queue_of[job]] if job in self.queue_of else ()
        return next((run for run in queue if run.job.id == job), None)

    def drop_waiting_tasks(self, array: int, time: float, reason: str) -> None:
        if tasks := self.arrays.get(array):
            self._writer.drop_waiting_tasks(array, time, reason)
            self._ended.extend(range(array + 1, array + 1 + tasks))

    def recall_all(self) -> None:
        waiting = (run for queue in self._queues.values() for run in queue[1:])
        self._stops += [(run.job.id, run.attempt, Outcome.RETURNED) for run in waiting]

    def act(self) -> list[int]:
        """Call it after a commit. Returns every job that may have ended in it."""
        # Acknowledgements go first: an attempt that was taken back is launched again under the same number.
        for job, attempt in self._acknowledgements:
            self._runner.acknowledge(job, attempt)
        rows = self._queries.jobs([run.job.id for run, _ in self._launches]) if self._launches else {}
        for run, queue in self._launches:
            row = rows[run.job.id]
            environment = self._queries.environment(row.environment)
            self._runner.launch(attempts.launch_of(row, run, environment, queue, self.job_tokens))
        for change in self._limits:
            self._runner.change_limit(change)
        self._limits.clear()
        ended, self._acknowledgements, self._launches, self._ended = self._ended, [], [], []
        self.send_stops()
        changes, self._changes = self._changes, []
        for listener in self.on_changes if changes else ():
            listener(changes)
        return ended

    def send_stops(self) -> None:
        """Stopping what was launched needs no commit, so the job that fills the disk can still be cancelled."""
        unsent = {run.job.id for run, _ in self._launches}
        for job, attempt, outcome in self._stops:
            if job not in unsent and job in self.queue_of:
                self._runner.stop(attempts.stop_request(self._queries.job(job), attempt, outcome))
        self._stops = [stop for stop in self._stops if stop[0] in unsent]

    def _queue_launch(self, run: Run, queue: AttemptKey | None) -> None:
        self._launches.append((run, queue))
        self.queue_of[run.job.id] = queue = queue or (run.job.id, run.attempt)
        self._queues[queue].append(run)

    def _begin(self, run: Run, time: float) -> None:
        if run.job.id not in self.began:
            self.began[run.job.id] = time
            self._writer.began(run.job.id, run.attempt, run.job.array, time)
            self._note_change(run.job.id, "start")

    def _note_change(self, job: int, kind: Literal["start", "requeue", "end"]) -> None:
        if self.on_changes:
            self._changes.append(JobChange(job, kind))

    def _end_attempt(self, ended: events.AttemptEnded, result: AttemptResult | None) -> float | None:
        """Store the attempt's end. Returns the time at which it really ended, or None if it never ran."""
        run, job, end = ended.run, ended.run.job, None
        result = result or AttemptResult(job.id, run.attempt, ended.outcome)
        use = self.use.pop(job.id, _UNKNOWN_USE)
        if result.peak_memory or result.cpu_seconds:
            use = MeasuredUse(result.cpu_seconds, result.peak_memory or None, result.gpu_utilization)
        if result.ran or ended.outcome not in (Outcome.RETURNED, Outcome.CANCELLED):
            self._begin(run, ended.time)
            # The core moves `run.started` of a prefetched attempt to when it heard that the one before had ended.
            start, end = _span(result, (self.open_run(job.id) or run).started, self.began[job.id], ended.time)
            self._writer.attempt_ended(
                job.id, run.attempt, (start, end), ended.outcome, ended.exit_code, ended.detail, use
            )
            for charge in charges(run, start, end, use, self._nodes):
                self._store.add_usage(charge)
            if job.id in self.progress:
                self._writer.last_progress(job.id, run.attempt, *self.progress[job.id])
            if job.resumable and ended.outcome in INTERRUPTIONS:
                self._writer.count_stop(job.id)
        else:
            self._writer.never_ran(job.id, run.attempt)
        self.began.pop(job.id, None)
        self.gpu_idleness.pop(job.id, None)
        self.progress.pop(job.id, None)
        queue = self.queue_of.pop(job.id)
        if rest := [other for other in self._queues.pop(queue) if other.job.id != job.id]:
            self._queues[queue] = rest
            self._begin(rest[0], ended.time)
        return end

    def _end(self, ended: events.Ended, time: float) -> None:
        self.drop_waiting_tasks(ended.job, time, ended.detail)
        self._writer.ended(ended.job, _STATE_NUMBERS[ended.state], time, ended.detail)
        self._ended.append(ended.job)
        self._note_change(ended.job, "end")
        if not self.arrays.pop(ended.job, 0):
            self.totals[ended.state.value] += 1


def _span(result: AttemptResult, launched: float, began: float, now: float) -> tuple[float, float]:
    """When an attempt started and ended. Results can be late, so its node's times count if they are plausible."""
    start = result.started
    if start is None or not min(launched, began) <= start <= now:
        start = min(began, now - result.seconds)
    return start, min(now, start + result.seconds) if result.seconds else now
