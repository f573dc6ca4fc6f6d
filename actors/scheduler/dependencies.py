"""A job's dependencies as the core takes them, and what the store knows of those that have ended."""

from bisect import bisect_left
from collections.abc import Iterable

from duetto.actors.scheduler.attempts import parse_spec
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES, array_indices
from duetto.platform.core.jobs import Dependency, JobState
from duetto.platform.errors import InputError
from duetto.platform.store.queries import JobSummary, Queries

Settled = dict[int, JobState]


def check_dependencies_exist(queries: Queries, spec: pb.JobSpec) -> None:
    known = queries.summaries([one.job for one in spec.after])
    if unknown := next((one for one in spec.after if one.job not in known), None):
        raise InputError(f"cannot depend on job {unknown.job}: {queries.missing(unknown.job)}")


def dependencies_of(queries: Queries, spec: pb.JobSpec) -> tuple[tuple[Dependency, ...], Settled | None]:
    """A dependency that is no longer kept is left out. It was met, or else this job would have been cancelled."""
    if not spec.after:
        return (), None
    known = queries.summaries([one.job for one in spec.after])
    settled = {other.id: STATES[other.state] for other in known.values() if other.state > pb.RUNNING}
    after = []
    for one in spec.after:
        if (other := known.get(one.job)) is None:
            continue
        if one.on != pb.Dependency.CORRESPONDING:
            after.append(Dependency(other.id, pb.Dependency.Condition.Name(one.on).lower()))  # type: ignore[arg-type]
        elif other.tasks and spec.HasField("array"):
            after.append(Dependency(other.id, "task", _offset(queries, spec, other)))
            settled.update(_unsuccessful(queries.ended_tasks(other).items()))
        else:
            after.append(Dependency(other.id))
    return tuple(after), settled


def _offset(queries: Queries, spec: pb.JobSpec, other: JobSummary) -> int:
    """The position, in the other array, of this array's first index."""
    ours, theirs = array_indices(spec.array), array_indices(parse_spec(queries.job(other.id).spec).array)
    offset = bisect_left(theirs, ours[0])
    if theirs[offset : offset + len(ours)] != ours:
        raise InputError(
            f"the tasks cannot wait for those of array {other.id} that have their indices: "
            "give this array the same indices, or an unbroken part of them"
        )
    return offset


def _unsuccessful(tasks: Iterable[tuple[int, int]]) -> Settled:
    return {task: STATES[state] for task, state in tasks if state != pb.SUCCEEDED}
