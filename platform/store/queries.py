"""Every read about jobs and their attempts."""

import heapq
import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Any, NamedTuple

from duetto.platform.api.errors import NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.store.store import Store

_MOST_SCANNED = 20_000  # for one page, so that a rare filter cannot hold up the scheduler
_MOST_LOADED = 32 * 1024**2  # bytes of specs for one page, since each may hold a long script


class JobRow(NamedTuple):
    id: int
    parent: int | None
    array_index: int | None
    tasks: int
    user: str
    name: bytes
    tag: str
    priority: int
    held: bool
    submitted: float
    state: Any  # pb.State
    attempts: int
    failures: int
    not_before: float | None
    ended: float | None
    reason: str
    environment: bytes
    umask: int
    spec: Any  # bytes; a task has its array's, unless an update has made them differ
    task_spec: bytes | None  # the digest of a task's own spec
    array_held: bool
    progress: float | None
    stops: int
    history: str | None
    released: float | None
    submitted_by: int | None
    cpu_seconds: float | None  # over its ended attempts
    peak_memory: int | None
    # Of its latest attempt:
    started: float | None
    exit_code: int | None
    allocation: str | None
    gpu_utilization: float | None


class AttemptRow(NamedTuple):
    job: int
    number: int
    started: float | None
    allocation: str
    prefetch_job: int | None
    prefetch_attempt: int
    stopping: str | None
    ended: float | None
    outcome: str
    exit_code: int | None
    reason: str
    progress: float | None
    reports: int
    restart: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    gpu_utilization: float | None
    limit_changed: bool

    @property
    def prefetch_queue(self) -> tuple[int, int] | None:
        return None if self.prefetch_job is None else (self.prefetch_job, self.prefetch_attempt)


class TaskSummary(NamedTuple):
    """Of all the tasks of an array."""

    counts: dict[int, int]  # by state
    started: float | None
    exit_code: int | None  # the highest of their last attempts
    cpu_seconds: float | None
    peak_memory: int | None
    gpu_utilization: float | None


class JobSummary(NamedTuple):
    id: int
    user: str
    state: Any  # pb.State
    tasks: int
    parent: int | None


_JOBS = (
    "SELECT j.id, j.parent, j.array_index, j.tasks, j.user, j.name, j.tag, j.priority, j.held, j.submitted, j.state,"
    " j.attempts, j.failures, j.not_before, j.ended, j.reason, coalesce(j.environment, p.environment),"
    " coalesce(j.umask, p.umask), j.spec, j.task_spec, coalesce(p.held, 0), j.progress, j.stops,"
    " j.history, coalesce(j.released, p.released), coalesce(j.submitted_by, p.submitted_by),"
    " iif(j.attempts > 1, (SELECT sum(cpu_seconds) FROM attempts WHERE job = j.id), a.cpu_seconds),"
    " iif(j.attempts > 1, (SELECT max(peak_memory) FROM attempts WHERE job = j.id), a.peak_memory),"
    " a.started, a.exit_code, a.allocation, a.gpu_utilization"
    " FROM jobs j LEFT JOIN jobs p ON p.id = j.parent LEFT JOIN attempts a ON a.job = j.id AND a.number = j.attempts"
)
_ATTEMPTS = f"SELECT {', '.join(AttemptRow._fields)} FROM attempts"
_ANY_ID = (1, 2**63 - 1)
_LISTED = "(SELECT value FROM json_each(?))"


class Queries:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._read = store.read
        self.environment = lru_cache(maxsize=32)(self._environment)

    def job(self, job_id: int) -> JobRow:
        rows = self._jobs("j.id = ?", job_id)
        if not rows:
            raise self.missing(job_id)
        return rows[0]

    def jobs(self, ids: Sequence[int]) -> dict[int, JobRow]:
        """The jobs with these ids that exist, by id."""
        return {row.id: row for row in self._jobs(f"j.id IN {_LISTED}", json.dumps(ids))}

    def summaries(self, ids: Sequence[int]) -> dict[int, JobSummary]:
        """The summaries of the jobs with these ids that exist, by id."""
        rows = self._read(f"SELECT id, user, state, tasks, parent FROM jobs WHERE id IN {_LISTED}", (json.dumps(ids),))
        return {row[0]: JobSummary(*row) for row in rows}

    def missing(self, job_id: int) -> NotFoundError:
        if 0 < job_id < self._store.setting("next_id", 1):
            return NotFoundError(f"job {job_id} is no longer kept")
        return NotFoundError(f"there is no job {job_id}")

    def attempts(self, job_id: int) -> list[AttemptRow]:
        """The job's attempts that have begun."""
        rows = self._read(f"{_ATTEMPTS} WHERE job = ? AND started IS NOT NULL ORDER BY number", (job_id,))
        return [AttemptRow(*row) for row in rows]

    def last_end(self, ids: Sequence[int]) -> float | None:
        """When the last of these jobs ended, among those that have."""
        ended: float | None = self._read(f"SELECT max(ended) FROM jobs WHERE id IN {_LISTED}", (json.dumps(ids),))[0][0]
        return ended

    def open_attempts(self) -> list[AttemptRow]:
        """The attempts that have not ended, in the order in which they were launched."""
        return [AttemptRow(*row) for row in self._read(f"{_ATTEMPTS} WHERE ended IS NULL ORDER BY turn")]

    def unfinished(self) -> Iterator[JobRow]:
        """Plain jobs and arrays, in order of id."""
        rows = self._store.scan(f"{_JOBS} WHERE +j.parent IS NULL AND +j.ended IS NULL ORDER BY j.id")
        return (JobRow(*row) for row in rows)

    def ended_tasks(self, array: JobRow | JobSummary) -> dict[int, int]:
        """The states of the array's ended tasks, by id."""
        span = (array.id + 1, array.id + array.tasks)
        return dict(self._read("SELECT id, state FROM jobs WHERE id BETWEEN ? AND ? AND +state > 2", span))

    def distinct_tasks(self, array: JobRow) -> list[JobRow]:
        """The unfinished tasks that differ from their array, because they have been started or changed one by one."""
        return self._jobs(
            "j.id BETWEEN ? AND ? AND j.ended IS NULL AND (j.attempts > 0 OR j.held OR j.task_spec IS NOT NULL"
            " OR j.priority != p.priority OR j.id IN (SELECT job FROM attempts WHERE ended IS NULL)) ORDER BY j.id",
            array.id + 1,
            array.id + array.tasks,
        )

    def unsuccessful_indices(self, array: JobRow) -> list[int]:
        span = (array.id + 1, array.id + array.tasks, pb.SUCCEEDED)
        rows = self._read("SELECT array_index FROM jobs WHERE id BETWEEN ? AND ? AND +state != ? ORDER BY id", span)
        return [index for (index,) in rows]

    def tasks_between(self, array: JobSummary, first: int, last: int) -> list[tuple[int, int]]:
        """The id and index of each of the array's tasks with an index from `first` to `last`."""
        ids = range(array.id + 1, array.id + array.tasks + 1)

        def index_of(task: int) -> int:
            return int(self._read("SELECT array_index FROM jobs WHERE id = ?", (task,))[0][0])

        span = (ids[0] + bisect_left(ids, first, key=index_of), ids[0] + bisect_right(ids, last, key=index_of) - 1)
        return self._read("SELECT id, array_index FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id", span)

    def held_tasks(self, array: JobSummary) -> list[int]:
        """The array's tasks that were held one by one."""
        span = (array.id + 1, array.id + array.tasks)
        return [task for (task,) in self._read("SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND held", span)]

    def task_summary(self, array: JobRow) -> TaskSummary:
        span = (array.id + 1, array.id + array.tasks)
        counts = dict(self._read("SELECT state, count(*) FROM jobs WHERE id BETWEEN ? AND ? GROUP BY +state", span))
        totals = self._read(
            "SELECT min(started), max(iif(number = attempts, exit_code, NULL)), sum(cpu_seconds), max(peak_memory),"
            " avg(gpu_utilization)"
            " FROM attempts CROSS JOIN jobs ON id = job WHERE job BETWEEN ? AND ?",
            span,
        )[0]
        return TaskSummary(counts, *totals)

    def counts(self) -> dict[int, int]:
        return dict(self._read("SELECT state, jobs FROM state_counts"))

    def page(self, wanted: pb.ListRequest, size: int, nodes: Collection[str] = ()) -> tuple[list[JobRow], int]:
        """The next matching jobs, and the cursor after them, which is 0 at the end. `nodes` stands for its `node`."""
        ids, cursor, loaded = [], 0, 0
        with closing(self._candidates(wanted, nodes)) as candidates:
            for scanned, (job_id, match, spec_bytes) in enumerate(candidates, 1):
                if match:
                    ids.append(job_id)
                    loaded += spec_bytes or 0
                if len(ids) == size or scanned == _MOST_SCANNED or loaded > _MOST_LOADED:
                    cursor = job_id
                    break
        rows = self.jobs(ids)
        return [rows[job_id] for job_id in ids], cursor

    def _candidates(self, wanted: pb.ListRequest, nodes: Collection[str]) -> Generator[Any, None, None]:
        """The jobs that the indexes select, in order, each with whether it matches, and its spec's size."""
        indexed, values = _tag_filters(wanted)
        matches = (
            "(?1 = '' OR user = ?1) AND (length(?2) = 0 OR name = ?2) AND (ended IS NULL OR ended >= ?4)"
            " AND (?3 = '[]' OR EXISTS (SELECT 1 FROM attempts, json_each(allocation) AS share WHERE job = jobs.id"
            " AND number = jobs.attempts AND json_extract(share.value, '$.node') IN (SELECT value FROM json_each(?3))))"
        )
        order = "DESC" if wanted.newest_first else "ASC"
        by_state = "+state" if wanted.tag or wanted.tag_prefix else "state"  # The index of tags selects fewer rows.
        states = [f"AND {by_state} = {state:d}" for state in set(wanted.states)] or [""]
        query = f"SELECT id, {matches}, length(spec) FROM jobs WHERE tasks = 0 AND id BETWEEN ?5 AND ?6 {indexed}"
        filters = (wanted.user, wanted.name, json.dumps([*nodes]), wanted.since)
        for span in self._spans(wanted):
            with ExitStack() as stack:
                scans = [
                    stack.enter_context(
                        closing(self._store.scan(f"{query} {state} ORDER BY id {order}", (*filters, *span, *values)))
                    )
                    for state in states
                ]
                yield from heapq.merge(*scans, reverse=wanted.newest_first)

    def _spans(self, wanted: pb.ListRequest) -> list[tuple[int, int]]:
        """The first and last id of each run of jobs that the ids, the array and the cursor leave, in order."""
        least, most = _ANY_ID
        if wanted.array_id:
            array = self.summaries([wanted.array_id]).get(wanted.array_id)
            least, most = (array.id + 1, array.id + array.tasks) if array else (1, 0)
        if wanted.cursor and wanted.newest_first:
            most = min(most, wanted.cursor - 1)
        elif wanted.cursor:
            least = max(least, wanted.cursor + 1)
        spans = [_ANY_ID]
        if wanted.ids:
            jobs = self.summaries(list(wanted.ids))
            spans = [(job.id, job.id + job.tasks) for job in jobs.values() if job.parent not in jobs]
        spans = [(max(first, least), min(last, most)) for first, last in sorted(spans, reverse=wanted.newest_first)]
        return [(first, last) for first, last in spans if first <= last]

    def submission(self, user: str, key: str) -> tuple[int, bytes] | None:
        """The first job and the fingerprint of what was submitted under this key."""
        rows = self._read("SELECT first_job, fingerprint FROM idempotency_keys WHERE user = ? AND key = ?", (user, key))
        return rows[0] if rows else None

    def has_environment(self, user: str, digest: bytes) -> bool:
        return bool(self._read("SELECT 1 FROM environments WHERE digest = ? AND user = ?", (digest, user)))

    def variables(self, digest: bytes) -> list[bytes]:
        """A stored environment, as NAME=value."""
        content: bytes = self._read("SELECT content FROM environments WHERE digest = ?", (digest,))[0][0]
        return [variable for variable in content.split(b"\0") if variable]

    def stale_logs(self, node: str, most: int) -> list[int]:
        return [job for (job,) in self._read("SELECT job FROM stale_logs WHERE node = ? LIMIT ?", (node, most))]

    def _jobs(self, condition: str, *values: object) -> list[JobRow]:
        rows = [JobRow(*row) for row in self._read(f"{_JOBS} WHERE {condition}", values)]
        # An array's spec is read separately, so that many tasks share one copy of a long command.
        shared = {(row.parent, row.task_spec) for row in rows if row.spec is None}
        specs = {key: self._spec_of_tasks(*key) for key in shared}
        return [row if row.spec is not None else row._replace(spec=specs[row.parent, row.task_spec]) for row in rows]

    def _spec_of_tasks(self, array: int | None, digest: bytes | None) -> bytes:
        if digest is None:
            return bytes(self._read("SELECT spec FROM jobs WHERE id = ?", (array,))[0][0])
        return bytes(self._read("SELECT spec FROM task_specs WHERE array = ? AND digest = ?", (array, digest))[0][0])

    def _environment(self, digest: bytes) -> dict[bytes, bytes]:
        return dict(variable.partition(b"=")[::2] for variable in self.variables(digest))


def _tag_filters(wanted: pb.ListRequest) -> tuple[str, list[object]]:
    filters: list[tuple[str, list[object]]] = []
    if wanted.tag:
        filters.append(("tag != '' AND tag = ?", [wanted.tag]))
    if wanted.tag_prefix:
        filters.append(("tag != '' AND tag >= ? AND tag < ?", [wanted.tag_prefix, wanted.tag_prefix + "\U0010ffff"]))
    return " ".join(f"AND {sql}" for sql, _ in filters), [value for _, values in filters for value in values]
