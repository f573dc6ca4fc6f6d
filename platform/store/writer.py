"""Every write about jobs and their attempts."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.store.damage import digest_of
from duetto.platform.store.database import Statement, saving
from duetto.platform.store.store import Store

_SCOPE = "id BETWEEN ?1 AND ?1 + (SELECT tasks FROM jobs WHERE id = ?1)"
"""A job, or an array with its tasks."""


class NewJob(NamedTuple):
    id: int
    spec: pb.JobSpec
    serialised: bytes
    name: bytes
    indices: Sequence[int]  # of its tasks, if it is an array


class NewSubmission(NamedTuple):
    user: str
    time: float
    jobs: list[NewJob]
    environment: bytes  # its digest
    variables: Sequence[bytes]  # empty if they are stored already
    umask: int
    key: str
    fingerprint: bytes
    submitted_by: int | None = None


class MeasuredUse(NamedTuple):
    """What an attempt has used. None stands for what is not known."""

    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpu_utilization: float | None = None


class JobWriter:
    """`add` and the deletions commit at once. The rest wait for the store's next commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._write = store.write
        self.next_id: int = store.setting("next_id", 1)
        self._turn: int = store.read("SELECT coalesce(max(turn), 0) FROM attempts WHERE ended IS NULL")[0][0]

    def add(self, submission: NewSubmission) -> None:
        user, time, jobs, digest, variables, umask, key, fingerprint, submitted_by = submission
        next_id = jobs[-1].id + len(jobs[-1].indices) + 1
        self._store.reserve_ids(next_id)
        statements: list[Statement] = [
            (
                "INSERT INTO jobs (id, tasks, user, name, tag, priority, held, submitted, environment, umask, spec,"
                " checksum, submitted_by) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(job_id, len(indices), user, name, spec.tag, spec.priority, spec.held, time, digest, umask),
                    *(serialised, zlib.crc32(serialised), submitted_by),
                ),
            )
            for job_id, spec, serialised, name, indices in jobs
        ]
        statements += [
            (
                "INSERT INTO jobs (id, parent, array_index, user, name, tag, priority, held, submitted)"
                " SELECT ?1 + 1 + task.key, ?1, task.value, user, name, tag, priority, 0, submitted"
                " FROM (SELECT * FROM jobs WHERE id = ?1 LIMIT 1) CROSS JOIN json_each(?2) AS task",
                (job.id, json.dumps(job.indices)),
            )
            for job in jobs
            if job.indices
        ]
        statements += [
            ("INSERT OR IGNORE INTO environments VALUES (?, ?, ?)", (digest, user, b"\0".join(variables))),
            (
                "INSERT INTO environment_uses VALUES (?1, ?2) ON CONFLICT (digest) DO UPDATE SET jobs = jobs + ?2",
                (digest, len(jobs)),
            ),
            ("UPDATE state_counts SET jobs = jobs + ? WHERE state = 1", (sum(len(job.indices) or 1 for job in jobs),)),
            saving("next_id", next_id),
        ]
        if key:
            statements.append(
                ("INSERT INTO idempotency_keys VALUES (?, ?, ?, ?)", (jobs[0].id, user, key, fingerprint))
            )
        self._store.commit(statements)
        self.next_id = next_id

    def launched(self, job: int, attempt: int, allocation: str, prefetch_queue: tuple[int, int] | None) -> None:
        self._turn += 1
        self._write(
            "INSERT INTO attempts (job, number, allocation, prefetch_job, prefetch_attempt, turn)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (job, attempt, allocation, *(prefetch_queue or (None, None)), self._turn),
        )

    def began(self, job: int, attempt: int, array: int | None, time: float) -> None:
        self._write("UPDATE attempts SET started = ? WHERE job = ? AND number = ?", (time, job, attempt))
        self._write("UPDATE jobs SET state = 2, attempts = ? WHERE id = ?", (attempt, job))
        if array:
            self._write("UPDATE jobs SET state = 2 WHERE id = ? AND state = 1", (array,))

    def stopping(self, job: int, attempt: int, outcome: str, reason: str) -> None:
        self._write(
            "UPDATE attempts SET stopping = ?, reason = ? WHERE job = ? AND number = ?",
            (outcome, storable(reason), job, attempt),
        )

    def last_progress(self, job: int, attempt: int, done: float, reports: int, restart: float | None) -> None:
        """Only an attempt's last report is stored. Until it ends, its node keeps the latest."""
        self._write(
            "UPDATE attempts SET progress = ?, reports = ?, restart = ? WHERE job = ? AND number = ?",
            (done, reports, restart, job, attempt),
        )
        self._write("UPDATE jobs SET progress = ? WHERE id = ?", (done, job))

    def count_stop(self, job: int) -> None:
        self._write("UPDATE jobs SET stops = stops + 1 WHERE id = ?", (job,))

    def never_ran(self, job: int, attempt: int) -> None:
        self._write("DELETE FROM attempts WHERE job = ? AND number = ?", (job, attempt))
        self._write(
            "UPDATE jobs SET attempts = (SELECT coalesce(max(number), 0) FROM attempts WHERE job = ?1) WHERE id = ?1",
            (job,),
        )

    def attempt_ended(
        self,
        job: int,
        attempt: int,
        span: tuple[float, float],
        outcome: str,
        exit_code: int | None,
        reason: str,
        use: MeasuredUse,
    ) -> None:
        self._write(
            "UPDATE attempts SET started = ?, ended = ?, outcome = ?, exit_code = ?, reason = ?, cpu_seconds = ?,"
            " peak_memory = ?, gpu_utilization = ? WHERE job = ? AND number = ?",
            (*span, outcome, exit_code, storable(reason), *use, job, attempt),
        )

    def requeued(self, job: int, failures: int, not_before: float, history: str | None) -> None:
        self._write(
            "UPDATE jobs SET state = 1, failures = ?, not_before = ?, history = ? WHERE id = ?",
            (failures, not_before, history, job),
        )

    def ended(self, job: int, state: int, time: float, reason: str) -> None:
        self._write(
            "UPDATE jobs SET state = ?, ended = ?, reason = iif(reason = '', ?, reason), held = 0"
            " WHERE id = ? AND ended IS NULL",
            (state, time, storable(reason), job),
        )

    def drop_waiting_tasks(self, array: int, time: float, reason: str) -> None:
        """Cancel the array's waiting tasks. A task that a worker has ends only when the worker reports that."""
        self._write(
            f"UPDATE jobs SET state = 5, ended = ?2, reason = ?3, held = 0 WHERE {_SCOPE} AND id > ?1 AND +state = 1"
            " AND id NOT IN (SELECT job FROM attempts WHERE ended IS NULL)",
            (array, time, storable(reason)),
        )

    def cancelling(self, job: int, reason: str) -> None:
        """Store why the job is cancelled. This reason is kept when the job ends."""
        self._write(f"UPDATE jobs SET reason = ?2 WHERE {_SCOPE} AND ended IS NULL", (job, storable(reason)))

    def set_held(self, job: int, held: bool, time: float) -> None:
        self._write(
            "UPDATE jobs SET released = iif(held AND NOT ?1, ?2, released), held = ?1 WHERE id = ?3 AND ended IS NULL",
            (held, time, job),
        )

    def set_priority(self, job: int, priority: int) -> None:
        self._write(f"UPDATE jobs SET priority = ?2 WHERE {_SCOPE} AND ended IS NULL", (job, priority))

    def replace_spec(self, job: int, array: int | None, spec: bytes) -> None:
        if array is None:
            self._write("UPDATE jobs SET spec = ?, checksum = ? WHERE id = ?", (spec, zlib.crc32(spec), job))
        else:
            self._write("UPDATE jobs SET task_spec = ? WHERE id = ?", (self._keep_task_spec(array, spec), job))

    def keep_spec_of_ended_tasks(self, array: int, spec: bytes) -> None:
        """Call it before the array's spec is replaced, so that these tasks go on showing how they ran."""
        self._write(
            f"UPDATE jobs SET task_spec = ?2 WHERE {_SCOPE} AND id > ?1 AND ended IS NOT NULL AND task_spec IS NULL",
            (array, self._keep_task_spec(array, spec)),
        )

    def _keep_task_spec(self, array: int, spec: bytes) -> bytes:
        digest = digest_of([spec])
        self._write("INSERT OR IGNORE INTO task_specs VALUES (?, ?, ?)", (array, digest, spec))
        return digest

    def rename(self, job: int, name: bytes | None, tag: str | None) -> None:
        self._write(
            f"UPDATE jobs SET name = coalesce(?2, name), tag = coalesce(?3, tag) WHERE {_SCOPE} AND ended IS NULL",
            (job, name, tag),
        )

    def limit_changed(self, job: int, attempt: int) -> None:
        self._write("UPDATE attempts SET limit_changed = 1 WHERE job = ? AND number = ?", (job, attempt))

    def reopen(self, jobs: Sequence[int], time: float) -> None:
        """Those of the jobs that had ended wait again. Their attempts are kept."""
        self._write(
            "UPDATE jobs SET state = 1, ended = NULL, reason = '', failures = 0, not_before = NULL, released = ?2,"
            " history = iif(json_valid(history), json_remove(history, '$.used', '$.losses', '$.renewals'), NULL)"
            " WHERE id IN (SELECT value FROM json_each(?1)) AND ended IS NOT NULL",
            (json.dumps(jobs), time),
        )

    def delete(self, jobs: Iterable[int]) -> None:
        self._store.commit([(f"DELETE FROM jobs WHERE {_SCOPE}", (job,)) for job in jobs])

    def expire(self, before: float, keep: int, most: int) -> bool:
        """Delete about `most` of the jobs that ended `before`, or beyond the latest `keep`. Say if any were due."""
        surplus = self._store.read("SELECT sum(jobs) FROM state_counts WHERE state > 2")[0][0] - keep
        oldest = self._store.read(
            "SELECT id, tasks, ended FROM jobs WHERE parent IS NULL AND ended IS NOT NULL ORDER BY ended LIMIT ?",
            (most,),
        )
        due, rows = [], 0
        for job, tasks, ended in oldest:
            if rows >= most or (ended >= before and rows + (tasks or 1) > surplus):
                break
            due.append(job)
            rows += tasks or 1
        self.delete(due)
        return bool(due)

    def logs_removed(self, node: str, jobs: Iterable[int]) -> None:
        self._store.commit([("DELETE FROM stale_logs WHERE node = ? AND job = ?", (node, job)) for job in jobs])


def storable(text: str) -> str:
    """A reason may quote a path in any bytes, and SQLite and protobuf take only UTF-8."""
    return text.encode(errors="backslashreplace").decode()
