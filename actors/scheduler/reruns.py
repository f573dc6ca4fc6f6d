"""Runs jobs again: as new jobs, or under their own ids."""

from collections.abc import Collection, Iterator, Sequence

from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.dependencies import dependencies_of
from duetto.actors.scheduler.recovery import array_task, stored_history, stored_job
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.spec_changes import changed_spec, check_fields
from duetto.platform.api.specs import STATES, is_workflow_task
from duetto.platform.core import events
from duetto.platform.core.jobs import worst_state
from duetto.platform.errors import InputError
from duetto.platform.store.queries import JobRow, Queries


def rerun_spec(queries: Queries, row: JobRow, failed: bool, changes: pb.JobSpec, fields: Collection[str]) -> pb.JobSpec:
    """The spec of a new job that does what this ended one did. It waits for nothing that the old one waited for."""
    check_fields(fields)
    _check_can_run_again(row)
    if row.state <= pb.RUNNING:
        raise InputError(f"job {row.id} is {STATES[row.state]}; only a job that has ended can be run again")
    if failed and row.state == pb.SUCCEEDED:
        raise InputError(f"job {row.id} succeeded, so nothing has failed that could be run again")
    spec = changed_spec(
        parse_spec(row.spec), pb.JobSpec(priority=row.priority), ["after", "held", "not_before", "priority"]
    )
    if row.array_index is not None or (failed and row.tasks):
        indices = queries.unsuccessful_indices(row) if row.array_index is None else [row.array_index]
        del spec.array.ranges[:]
        spec.array.ranges.extend(_ranges(indices))
    return changed_spec(spec, changes, fields)


def requeue_jobs(scheduler: Scheduler, rows: Sequence[JobRow], hold: bool, exempt: bool) -> None:
    """Put all the jobs back in the queue, or none. One that had ended must be within the limits, unless `exempt`."""
    queries = scheduler.queries
    tasks: dict[int, set[int]] = {}  # those that have ended, by array
    plain = []
    for row in rows:
        if row.state == pb.PENDING and not row.tasks:
            continue
        _check_can_run_again(row, is_running=row.state <= pb.RUNNING and not row.tasks)
        if row.tasks:
            tasks.setdefault(row.id, set()).update(queries.ended_tasks(row))
        elif row.state > pb.RUNNING and row.parent:
            tasks.setdefault(row.parent, set()).add(row.id)
        elif row.state > pb.RUNNING:
            plain.append(row)
    arrays = queries.jobs(list(tasks))
    ended = sorted([*plain, *(row for row in arrays.values() if tasks[row.id])], key=lambda row: row.id)
    for row in ended:
        if row.state <= pb.RUNNING and row.reason:
            raise InputError(f"array {row.id} is being cancelled; its tasks can be requeued once it has ended")
        job = stored_job(row)
        job.after, settled = dependencies_of(queries, parse_spec(row.spec))
        scheduler.core.check(job, settled, exempt=exempt)

    again = {row.id for row in ended}.union(*tasks.values())
    for row in ended:
        reopened = [*_reopened(scheduler, row, tasks.get(row.id, set()), again)]
        scheduler.reopen(row, sorted(tasks.get(row.id, ())), reopened)
    for row in rows:
        if hold:
            scheduler.hold(row.id, True)
        if row.state == pb.RUNNING:
            scheduler.apply(events.PutBack(scheduler.clock(), row.id))


def _reopened(scheduler: Scheduler, row: JobRow, tasks: set[int], again: set[int]) -> Iterator[events.Reopened]:
    """The events for an ended job, or for these ended tasks of an array. All the jobs in `again` will wait again."""
    queries, now, job = scheduler.queries, scheduler.clock(), stored_job(row)
    job.after, settled = dependencies_of(queries, parse_spec(row.spec))
    settled = {other: state for other, state in (settled or {}).items() if other not in again}
    if not row.tasks:
        yield events.Reopened(now, job, settled, row.attempts, history=stored_history(row))
        return
    staying = {task: state for task, state in queries.ended_tasks(row).items() if task not in tasks}
    worst = worst_state(STATES[state] for state in set(staying.values()))
    separate = [*queries.jobs(sorted(tasks)).values()]
    if row.state > pb.RUNNING:
        separate = [
            task for task in separate if task.attempts or (task.spec, task.priority) != (row.spec, row.priority)
        ]
        yield events.Reopened(now, job, settled, taken={*staying, *(task.id for task in separate)}, worst=worst)
    for task in separate:
        history = stored_history(task)
        yield events.Reopened(now, array_task(job, row, task), settled, task.attempts, worst=worst, history=history)


def _check_can_run_again(row: JobRow, is_running: bool = False) -> None:
    spec = parse_spec(row.spec)
    if not spec.command:
        raise InputError(f"the record of job {row.id} was damaged, so it cannot run again")
    if spec.interactive:
        raise InputError(f"job {row.id} is interactive, so it cannot run again; use `duetto run`")
    if is_workflow_task(spec) and not is_running:
        raise InputError(f"job {row.id} is a task of a workflow; `duetto workflow resume` runs it again")


def _ranges(indices: Sequence[int]) -> list[pb.IndexRange]:
    ranges: list[pb.IndexRange] = []
    for index in indices:
        if ranges and ranges[-1].last == index - 1:
            ranges[-1].last = index
        else:
            ranges.append(pb.IndexRange(first=index, last=index))
    return ranges
