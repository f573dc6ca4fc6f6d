"""Workflows and their tasks in the service's store."""

import os
from collections.abc import Iterable

from duetto.actors.scheduler.attempts import decode_shares
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.errors import NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.api.specs import STATES
from duetto.platform.store.queries import JobRow
from duetto.platform.workflows.spec import Workflow

PAGE = 1000
_FIELDS = ("id", "name", "user", "policy", "state", "reason", "submitted", "ended", "total", "succeeded")
_TASK_FIELDS = ("name", "state", "job", "node", "device", "started", "ended", "reason")
_REASON_LENGTH = 500
MOVED = "its node went away before it started, so its task is placed again"


def job_tag(workflow: int) -> str:
    return f"workflow-{workflow}"


class Records:
    """Changes join the store's journal, and so become durable together with those to jobs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._store = scheduler.store
        self._queries = scheduler.queries
        self._clock = scheduler.clock
        rows = self._store.read("SELECT job, workflow, name FROM workflow_tasks WHERE state = 'open'")
        self.open: dict[int, tuple[int, str]] = {job: (workflow, name) for job, workflow, name in rows}  # by job

    def add(self, user: str, request: wpb.SubmitWorkflowRequest, workflow: Workflow) -> int:
        """Durable on return."""
        (number,) = self._store.read("SELECT coalesce(max(seq), 0) + 1 FROM sqlite_sequence WHERE name = 'workflows'")[
            0
        ]
        row = (
            number,
            workflow.name,
            user,
            request.policy,
            self._clock(),
            len(workflow.tasks),
            request.idempotency_key or None,
        )
        add_task = "INSERT INTO workflow_tasks (workflow, name, position) VALUES (?, ?, ?)"
        self._store.commit(
            [
                (
                    "INSERT INTO workflows (id, name, user, policy, submitted, total, key)"
                    " VALUES (?, ?, ?, ?, ?, ?, ?)",
                    row,
                ),
                ("INSERT INTO workflow_requests VALUES (?, ?)", (number, request.SerializeToString())),
                *((add_task, (number, task.name, position)) for position, task in enumerate(workflow.tasks)),
            ]
        )
        return int(number)

    def with_key(self, user: str, key: str) -> int | None:
        rows = self._store.read("SELECT id FROM workflows WHERE user = ? AND key = ?", (user, key))
        return rows[0][0] if rows else None

    def get(self, number: int) -> wpb.Workflow:
        if found := self._select("id = ?", number):
            return found[0]
        raise NotFoundError(f"there is no workflow {number}")

    def after(self, number: int) -> list[wpb.Workflow]:
        return self._select(f"id > ? ORDER BY id LIMIT {PAGE}", number)

    def running(self) -> list[wpb.Workflow]:
        return self._select("state = ? ORDER BY id", "running")

    def _select(self, condition: str, value: object) -> list[wpb.Workflow]:
        rows = self._store.read(f"SELECT {', '.join(_FIELDS)} FROM workflows WHERE {condition}", (value,))
        return [wpb.Workflow(**dict(zip(_FIELDS, row, strict=True))) for row in rows]

    def request(self, number: int) -> wpb.SubmitWorkflowRequest:
        rows = self._store.read("SELECT request FROM workflow_requests WHERE workflow = ?", (number,))
        return wpb.SubmitWorkflowRequest.FromString(rows[0][0])

    def tasks(self, number: int, first: int, count: int) -> list[wpb.WorkflowTask]:
        rows = self._store.read(
            f"SELECT {', '.join(_TASK_FIELDS)} FROM workflow_tasks WHERE workflow = ? AND position >= ?"
            " ORDER BY position LIMIT ?",
            (number, first, count),
        )
        tasks = [wpb.WorkflowTask(**dict(zip(_TASK_FIELDS, row, strict=True))) for row in rows]
        jobs = self._queries.jobs([task.job for task in tasks if task.state == "open"])
        return [_task_of(task.name, jobs[task.job]) if task.job in jobs else task for task in tasks]

    def begun(self, number: int) -> dict[str, str]:
        """The states of the tasks that are not waiting."""
        query = "SELECT name, state FROM workflow_tasks WHERE workflow = ? AND state != 'waiting'"
        return dict(self._store.read(query, (number,)))

    def open_jobs(self, number: int) -> list[int]:
        return [job for job, (workflow, _) in self.open.items() if workflow == number]

    def opened(self, number: int, task: str, job: int) -> None:
        self.open[job] = number, task
        self._save_task(number, wpb.WorkflowTask(name=task, state="open", job=job))

    def refused(self, number: int, task: str, reason: str) -> None:
        self._save_task(number, wpb.WorkflowTask(name=task, state="failed", reason=reason[:_REASON_LENGTH]))

    def close(self, jobs: Iterable[int]) -> list[tuple[int, wpb.WorkflowTask]]:
        """Note the outcomes of those of these jobs that are tasks and have ended."""
        closed = []
        mine = [job for job in jobs if job in self.open]
        rows = self._queries.jobs(mine) if mine else {}
        for job in mine:
            if job not in rows or rows[job].state > pb.RUNNING:
                number, name = self.open.pop(job)
                lost = wpb.WorkflowTask(name=name, state="failed", job=job, reason="its job is no longer kept")
                closed.append((number, _task_of(name, rows[job]) if job in rows else lost))
                self._save_task(*closed[-1])
        return closed

    def adopt_unrecorded(self) -> None:
        """After a crash between submitting a task's job and noting its id, the job is found by its tag."""
        rows = self._store.read(
            "SELECT w.id, j.name, j.id FROM workflows w JOIN jobs j ON j.tag != '' AND j.tag = 'workflow-' || w.id"
            " WHERE w.state = 'running' AND j.user = w.user AND j.submitted >= w.submitted"
            " AND j.id > (SELECT coalesce(max(job), 0) FROM workflow_tasks WHERE workflow = w.id)"
        )
        for number, name, job in rows:
            self.opened(number, os.fsdecode(name), job)

    def _save_task(self, number: int, task: wpb.WorkflowTask) -> None:
        job, started, ended = (getattr(task, f) if task.HasField(f) else None for f in ("job", "started", "ended"))
        self._store.write(
            "UPDATE workflow_tasks SET state = ?, job = coalesce(?, job), node = ?, device = ?, started = ?, ended = ?,"
            " reason = ? WHERE workflow = ? AND name = ?",
            (task.state, job, task.node, task.device, started, ended, task.reason, number, task.name),
        )

    def end(self, number: int, state: str, reason: str = "") -> None:
        self._store.write(
            "UPDATE workflows SET state = ?, reason = ?, ended = ? WHERE id = ? AND state = 'running'",
            (state, reason[:_REASON_LENGTH], self._clock(), number),
        )

    def reopen(self, number: int) -> None:
        self._store.write("UPDATE workflows SET state = 'running', reason = '', ended = NULL WHERE id = ?", (number,))
        self._store.write(
            "UPDATE workflow_tasks SET state = 'waiting' WHERE workflow = ? AND state NOT IN ('succeeded', 'open')",
            (number,),
        )

    def expire(self, ended_before: float) -> None:
        if self._store.read("SELECT 1 FROM workflows WHERE ended < ? LIMIT 1", (ended_before,)):
            self._store.commit([("DELETE FROM workflows WHERE ended < ?", (ended_before,))])


def _task_of(name: str, job: JobRow) -> wpb.WorkflowTask:
    reason = job.reason or (f"exit status {job.exit_code}" if job.exit_code else "")
    task = wpb.WorkflowTask(
        name=name,
        state=STATES[job.state],
        job=job.id,
        started=job.started,
        ended=job.ended,
        reason=reason[:_REASON_LENGTH],
    )
    if job.state == pb.CANCELLED and job.reason == MOVED:
        task.state = "waiting"
    elif job.allocation:
        share = decode_shares(job.allocation)[0]
        task.node = share.node
        task.device = f"gpu{share.gpus[0]}" if share.gpus else f"fpga{share.fpgas[0]}" if share.fpgas else "cpu"
    return task
