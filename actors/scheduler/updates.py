"""Changes jobs in place: any option of a waiting job, and the limit and description of a running one."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.dependencies import Settled, check_dependencies_exist, dependencies_of
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.core_jobs import with_changes
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.spec_changes import changed_spec, check_fields
from duetto.platform.api.specs import STATES, is_workflow_task, shown_name
from duetto.platform.core.events import Changed
from duetto.platform.core.jobs import Job
from duetto.platform.errors import InputError
from duetto.platform.store.queries import JobRow
from duetto.platform.units import format_duration

_WHILE_RUNNING = {
    *("time_limit", "estimate", "name", "tag", "metadata", "priority", "retries", "retry_delay", "retry_lost_only"),
    *("not_before", "delay", "notify", "notify.destinations", "notify.events"),
}
_OF_WHOLE_ARRAYS = {"after", "singleton", "array.throttle"}
_OF_WORKFLOW_TASKS = {"time_limit", "priority"}


class _PlannedUpdate(NamedTuple):
    row: JobRow
    spec: pb.JobSpec
    job: Job
    settled: Settled | None


def update_jobs(
    scheduler: Scheduler, rows: Sequence[JobRow], changes: pb.JobSpec, fields: Collection[str], exempt: bool
) -> None:
    """Change all the jobs, or none. With `exempt`, the limits on time and priority do not apply."""
    check_fields(fields)
    if not fields:
        raise InputError("nothing to change is given")
    if "held" in fields:
        raise InputError("use hold or release to change whether a job is held")
    planner = _UpdatePlanner(scheduler, changes, exempt)
    arrays = {row.id for row in rows if row.tasks}
    updates = [update for row in rows if row.parent not in arrays for update in planner.plan(row, set(fields))]
    for row, spec, job, settled in updates:
        if row.tasks:
            scheduler.writer.keep_spec_of_ended_tasks(row.id, row.spec)
        scheduler.writer.replace_spec(row.id, row.parent, spec.SerializeToString(deterministic=True))
        if "name" in fields or "tag" in fields:
            name, tag = shown_name(spec) if "name" in fields else None, spec.tag if "tag" in fields else None
            scheduler.writer.rename(row.id, name, tag)
        if "priority" in fields:
            scheduler.set_priority(row.id, spec.priority)
            job.priority = spec.priority
        scheduler.apply(Changed(scheduler.clock(), job, settled))


class _UpdatePlanner:
    """Checks each change, and works out its result, before anything is changed."""

    def __init__(self, scheduler: Scheduler, changes: pb.JobSpec, exempt: bool) -> None:
        self._scheduler = scheduler
        self._queries = scheduler.queries
        self._changes = changes
        self._exempt = exempt
        self._specs: dict[tuple[bytes, bytes, int, frozenset[str]], pb.JobSpec] = {}  # Many jobs share a spec.

    def plan(self, row: JobRow, fields: set[str]) -> list[_PlannedUpdate]:
        """For an array, this also covers the tasks that cannot simply follow it: those under way, or changed before."""
        if row.state > pb.RUNNING:
            raise InputError(f"job {row.id} has ended ({STATES[row.state]}); `duetto rerun` runs it again with changes")
        if row.parent and (refused := fields & _OF_WHOLE_ARRAYS):
            raise InputError(f"{_listed(refused)} can be changed only for the whole of array {row.parent}")
        if is_workflow_task(parse_spec(row.spec)) and (refused := fields - _OF_WORKFLOW_TASKS):
            raise InputError(f"job {row.id} is a task of a workflow, so its {_listed(refused)} cannot be changed")
        if self._scheduler.open_run(row.id) and (refused := fields - _WHILE_RUNNING):
            raise InputError(f"job {row.id} has started, so its {_listed(refused)} cannot be changed")
        updates = [self._plan_one(row, fields)]
        for task in self._queries.distinct_tasks(row) if row.tasks else ():
            own = fields & _WHILE_RUNNING if self._scheduler.open_run(task.id) else fields - _OF_WHOLE_ARRAYS
            updates.append(self._plan_one(task, own))
        return updates

    def _plan_one(self, row: JobRow, fields: set[str]) -> _PlannedUpdate:
        core, spec = self._scheduler.core, self._changed(row, fields)
        former = core.job(row.id)
        if former is None:
            raise InputError(f"job {row.id} is being cancelled")
        job, settled = with_changes(former, parse_spec(row.spec), spec), None
        job.priority = spec.priority if "priority" in fields else former.priority
        if "array.throttle" in fields:
            job.throttle = spec.array.throttle
        if "singleton" in fields:
            job.singleton = spec.singleton
        if "after" in fields:
            check_dependencies_exist(self._queries, spec)
            job.after, settled = dependencies_of(self._queries, spec)
        core.check_change(job, settled, exempt=self._exempt)
        self._check_not_past_limit(row, former, job)
        return _PlannedUpdate(row, spec, job, settled)

    def _changed(self, row: JobRow, fields: set[str]) -> pb.JobSpec:
        key = (row.spec, row.environment, row.priority, frozenset(fields))
        if key not in self._specs:
            spec = changed_spec(parse_spec(row.spec), self._changes, fields)
            inherited = self._queries.variables(row.environment)
            self._scheduler.submissions.complete(
                spec, row.user, inherited, self._scheduler.clock(), "time_limit" in fields
            )
            self._specs[key] = spec
        return self._specs[key]

    def _check_not_past_limit(self, row: JobRow, former: Job, job: Job) -> None:
        """Someone who types the time that they want to add must not end their job by that."""
        began, run = self._scheduler.began_at(row.id), self._scheduler.core.running.get(row.id)
        if began is not None and run and job.limit and job.limit != former.limit:
            used = self._scheduler.clock() - began + run.used - run.restart
            if job.limit <= used:
                raise InputError(
                    f"job {row.id} has run for {format_duration(used)} already, which is past that limit; "
                    "give its whole limit, or the time to add, as in +1h"
                )


def _listed(fields: Collection[str]) -> str:
    return ", ".join(sorted(field.removeprefix("resources.").replace("_", " ").replace(".", " ") for field in fields))
