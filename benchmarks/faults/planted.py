"""Bugs to plant in the real code, to show that the simulation would catch them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from benchmarks.faults.machines import SimulatedMachine
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.worker.manager import WorkerManager
from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import AttemptResult, StopRequest
from duetto.platform.store.queries import Queries
from duetto.platform.store.writer import JobWriter

_add, _flush, _ended = JobWriter.add, Scheduler.flush, Scheduler.ended
_stop, _requeued = WorkerManager.stop, JobWriter.requeued


def _add_without_commit(writer: JobWriter, submission: Any) -> None:
    with patch.object(writer._store, "commit", writer._store._journal.extend):
        _add(writer, submission)


def _act_before_commit(scheduler: Scheduler) -> None:
    with patch.object(scheduler, "try_commit", lambda: True):
        _flush(scheduler)
    scheduler.try_commit()


def _acknowledge_at_once(scheduler: Scheduler, results: Any) -> None:
    _ended(scheduler, results)
    for result in results:
        scheduler._recorder._runner.acknowledge(result.job, result.attempt)


def _report_a_stop_at_once(workers: WorkerManager, stop: StopRequest) -> None:
    _stop(workers, stop)
    if stop.outcome is Outcome.STOPPED:
        workers._listener.ended([AttemptResult(stop.job, stop.attempt, Outcome.STOPPED)])


def _requeue_without_failures(writer: JobWriter, job: int, _: int, not_before: float, history: str | None) -> None:
    _requeued(writer, job, 0, not_before, history)


def _requeue_without_history(writer: JobWriter, job: int, failures: int, not_before: float, _: str | None) -> None:
    _requeued(writer, job, failures, not_before, None)


PLANTED: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "a job is acknowledged before it is durable": lambda: patch.object(JobWriter, "add", _add_without_commit),
    "an attempt is launched before it is durable": lambda: patch.object(Scheduler, "flush", _act_before_commit),
    "a result is acknowledged before it is durable": lambda: patch.object(Scheduler, "ended", _acknowledge_at_once),
    "idempotency keys are not stored": lambda: patch.object(
        JobWriter, "add", lambda s, new: _add(s, new._replace(key=""))
    ),
    "a restart forgets what was running": lambda: patch.object(Queries, "open_attempts", lambda _: []),
    "the cancelling of a running job is not stored": lambda: patch.object(JobWriter, "stopping"),
    "a hold is not stored": lambda: patch.object(JobWriter, "set_held"),
    "retries used are not stored": lambda: patch.object(JobWriter, "requeued", _requeue_without_failures),
    "a stopped job runs again before its processes are gone": lambda: patch.object(
        WorkerManager, "stop", _report_a_stop_at_once
    ),
    "a job's earlier runs are not stored": lambda: patch.object(JobWriter, "requeued", _requeue_without_history),
    "stale attempts are not stopped": lambda: patch.object(SimulatedMachine, "drop_unexpected"),
}
