"""The events that rebuild the core from the store."""

import sys
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import structs

from duetto.actors.scheduler.attempts import decode_shares, parse_spec
from duetto.actors.scheduler.dependencies import dependencies_of
from duetto.platform.api.core_jobs import core_job, with_changes
from duetto.platform.api.specs import STATES
from duetto.platform.core.events import Cancelled, Restored, Underway
from duetto.platform.core.jobs import Job, JobState, Outcome, worst_state
from duetto.platform.core.progress import JobHistory
from duetto.platform.store.queries import AttemptRow, JobRow, Queries


def restored_jobs(
    queries: Queries, open_attempts: Mapping[int, AttemptRow], now: float
) -> Iterator[Restored | Cancelled]:
    previous: tuple[bytes, Job] | None = None
    for row in queries.unfinished():
        if previous is None or previous[0] != row.spec:
            previous = (row.spec, stored_job(row))
        job = _as_stored(previous[1], row)
        job.after, settled = dependencies_of(queries, parse_spec(row.spec))
        if not row.tasks:
            yield _restored(job, row, settled, open_attempts.get(row.id), now)
            continue
        ended, distinct = queries.ended_tasks(row), queries.distinct_tasks(row)
        worst = worst_state(STATES[state] for state in set(ended.values()))
        taken = {*ended, *(task.id for task in distinct)}
        yield Restored(now, job, settled, taken=taken, worst=worst)
        for task in distinct:
            yield _restored(array_task(job, row, task), task, settled, open_attempts.get(task.id), now)
        if row.reason:  # An unfinished array has a reason only once it is cancelled.
            yield Cancelled(now, row.id)


def stored_job(row: JobRow) -> Job:
    """A plain job or an array, without its dependencies."""
    return _as_stored(core_job(parse_spec(row.spec), row.id, row.user, row.submitted, row.tasks), row)


def array_task(array: Job, array_row: JobRow, row: JobRow) -> Job:
    task = _as_stored(array.task(row.id), row)
    return with_changes(task, parse_spec(array_row.spec), parse_spec(row.spec)) if row.task_spec else task


def _as_stored(job: Job, row: JobRow) -> Job:
    return structs.replace(
        job, id=row.id, user=sys.intern(row.user), submitted=row.submitted, priority=row.priority, held=bool(row.held)
    )


def _restored(
    job: Job, row: JobRow, settled: Mapping[int, JobState] | None, attempt: AttemptRow | None, now: float
) -> Restored:
    if attempt is None:
        return Restored(
            now, job, settled, row.attempts, row.failures, row.not_before or 0.0, history=stored_history(row)
        )
    underway = Underway(
        started=attempt.started or now,
        shares=decode_shares(attempt.allocation),
        # RETURNED only keeps an attempt from beginning, so for the core it is not a stop.
        stopping=Outcome(attempt.stopping) if attempt.stopping not in (None, Outcome.RETURNED) else None,
        prefetch_queue=attempt.prefetch_queue,
        stop_reason=attempt.reason,
    )
    return Restored(now, job, settled, attempt.number, row.failures, underway=underway, history=stored_history(row))


def stored_history(row: JobRow) -> JobHistory | None:
    """A job whose history cannot be read still runs, and its progress is learnt afresh."""
    try:
        return msgspec.json.decode(row.history, type=JobHistory) if row.history else None
    except msgspec.DecodeError:
        return None
