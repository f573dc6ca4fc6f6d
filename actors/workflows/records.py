"""Workflows and their tasks in the service's store."""

import os
from collections.abc import Collection, Iterable

from duetto.actors.scheduler.attempts import decode_shares
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.errors import NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.api.specs import STATES
from duetto.platform.store.database import Statement
from duetto.platform.store.queries import JobRow
from duetto.platform.workflows.spec import Task, Workflow

PAGE = 1000
_FIELDS = ("id", "name", "user", "policy", "state", "reason", "submitted", "ended", "total", "succeeded")
_TASK_FIELDS = ("name", "state", "job", "node", "device", "started", "ended", "reason")
_REASON_LENGTH = 500
_REOPEN = "UPDATE workflows SET state = 'running', reason = '', ended = NULL WHERE id = ?"
_UP_TO_DATE = "its command and files are unchanged since an earlier run"
_JOB_STATE = " ".join(f"WHEN {number} THEN '{state}'" for number, state in STATES.items())
_TASKS = (
    f"(SELECT t.*, coalesce(CASE j.state {_JOB_STATE} END, t.state) AS shown FROM workflow_tasks t"
    " LEFT JOIN jobs j ON t.state = 'open' AND j.id = t.job)"
)
"""Tasks with the state that users see, which is that of the job while a task is open."""


def job_tag(workflow: int) -> str:
    return f"workflow-{workflow}"


class WorkflowRecords:
    """Changes join the store's journal, and so become durable together with those to jobs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._store = scheduler.store
        self._queries = scheduler.queries
        self._clock = scheduler.clock
        self._workflow_of: dict[int, int] = {}  # by job, for the tasks whose jobs have not been seen to end
        self._open: dict[int, dict[int, str]] = {}  # the names of those tasks, by workflow and job
        for job, number, name in self._store.read(
            "SELECT job, workflow, name FROM workflow_tasks WHERE state = 'open'"
        ):
            self._remember_open(number, name, job)

    def recover(self) -> None:
        """Catches up with what a crash left unrecorded. A job whose id was never noted is found by its tag."""
        rows = self._store.read(
            "SELECT w.id, j.name, j.id FROM workflows w JOIN jobs j ON j.tag != '' AND j.tag = 'workflow-' || w.id"
            " WHERE w.state = 'running' AND j.user = w.user AND j.submitted >= w.submitted"
            " AND j.id > (SELECT coalesce(max(job), 0) FROM workflow_tasks WHERE workflow = w.id)"
        )
        waiting = "SELECT 1 FROM workflow_tasks WHERE workflow = ? AND name = ? AND state = 'waiting'"
        for number, name, job in rows:
            if self._store.read(waiting, (number, os.fsdecode(name))):
                self.note_submitted(number, os.fsdecode(name), job)
        self.note_ended(list(self._workflow_of))

    def add(self, user: str, request: wpb.SubmitWorkflowRequest, workflow: Workflow, done: Collection[str]) -> int:
        """The workflow is durable when this returns. `done` names the tasks that need not run."""
        number = self._store.read("SELECT coalesce(max(seq), 0) + 1 FROM sqlite_sequence WHERE name = 'workflows'")[0][
            0
        ]
        row = (number, workflow.name, user, request.policy, self._clock(), request.idempotency_key or None)
        insert = "INSERT INTO workflows (id, name, user, policy, submitted, key, total) VALUES (?, ?, ?, ?, ?, ?, 0)"
        self._store.commit([(insert, row), *_setting_tasks(number, request, workflow, done)])
        return int(number)

    def revise(
        self, number: int, request: wpb.SubmitWorkflowRequest, workflow: Workflow, done: Collection[str]
    ) -> None:
        """Replaces the workflow's tasks and lets it run again. Those in `done` keep the record of their success."""
        self._store.commit([*_setting_tasks(number, request, workflow, done), (_REOPEN, (number,))])

    def succeeded_on(self, number: int) -> dict[str, str]:
        """The kind of device on which each task that has succeeded ran."""
        query = (
            "SELECT name, rtrim(device, '0123456789') FROM workflow_tasks WHERE workflow = ? AND state = 'succeeded'"
        )
        return dict(self._store.read(query, (number,)))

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

    def tasks(self, number: int, first: int, count: int, state: str = "") -> list[wpb.WorkflowTask]:
        """A page of the workflow's tasks or, with a `state`, of those in that state."""
        query = f"SELECT {', '.join(_TASK_FIELDS)} FROM {_TASKS} WHERE workflow = ?1 AND "
        if state:
            rows = self._store.read(
                query + "shown = ?4 ORDER BY position LIMIT ?3 OFFSET ?2", (number, first, count, state)
            )
        else:
            rows = self._store.read(query + "position >= ?2 ORDER BY position LIMIT ?3", (number, first, count))
        tasks = [wpb.WorkflowTask(**dict(zip(_TASK_FIELDS, row, strict=True))) for row in rows]
        jobs = self._queries.jobs([task.job for task in tasks if task.state == "open"])
        return [_task_of(task.name, jobs[task.job]) if task.job in jobs else task for task in tasks]

    def count_tasks(self, number: int) -> dict[str, int]:
        return dict(self._store.read(f"SELECT shown, count(*) FROM {_TASKS} WHERE workflow = ? GROUP BY 1", (number,)))

    def task_states(self, number: int) -> dict[str, str]:
        """The stored states of the tasks that are not waiting."""
        query = "SELECT name, state FROM workflow_tasks WHERE workflow = ? AND state != 'waiting' ORDER BY position"
        return dict(self._store.read(query, (number,)))

    def open_jobs(self, number: int) -> dict[int, str]:
        """The workflow's jobs that have not been seen to end, with their tasks' names."""
        return self._open.get(number, {})

    def _remember_open(self, number: int, task: str, job: int) -> None:
        self._workflow_of[job] = number
        self._open.setdefault(number, {})[job] = task

    def note_submitted(self, number: int, task: str, job: int) -> None:
        self._remember_open(number, task, job)
        self._save_task(number, wpb.WorkflowTask(name=task, state="open", job=job))

    def note_refused(self, number: int, task: str, reason: str) -> None:
        self._save_task(number, wpb.WorkflowTask(name=task, state="failed", reason=reason[:_REASON_LENGTH]))

    def note_ended(self, jobs: Iterable[int]) -> bool:
        """Notes the outcomes of those of these jobs that are tasks and have ended. Says if there were any."""
        mine = [job for job in jobs if job in self._workflow_of]
        rows = self._queries.jobs(mine) if mine else {}
        ended = [job for job in mine if job not in rows or rows[job].state > pb.RUNNING]
        for job in ended:
            number = self._workflow_of.pop(job)
            name = self._open[number].pop(job)
            if not self._open[number]:
                del self._open[number]
            lost = wpb.WorkflowTask(name=name, state="failed", job=job, reason="its job is no longer kept")
            self._save_task(number, _task_of(name, rows[job]) if job in rows else lost)
        return bool(ended)

    def _save_task(self, number: int, task: wpb.WorkflowTask) -> None:
        job, started, ended = (getattr(task, f) if task.HasField(f) else None for f in ("job", "started", "ended"))
        self._store.write(
            "UPDATE workflow_tasks SET state = ?, job = coalesce(?, job), node = ?, device = ?, started = ?, ended = ?,"
            " reason = ? WHERE workflow = ? AND name = ?",
            (task.state, job, task.node, task.device, started, ended, task.reason, number, task.name),
        )

    def stop(self, number: int, state: str, reason: str = "") -> None:
        """Ends a running workflow, and cancels any jobs that it still has."""
        self._store.write(
            "UPDATE workflows SET state = ?, reason = ?, ended = ? WHERE id = ? AND state = 'running'",
            (state, reason[:_REASON_LENGTH], self._clock(), number),
        )
        why = f"its workflow was {reason}" if state == "cancelled" else "its workflow failed"
        for job in self._queries.summaries(list(self.open_jobs(number))).values():
            self._scheduler.cancel(job, why)

    def expire(self, ended_before: float) -> None:
        if self._store.read("SELECT 1 FROM workflows WHERE ended < ? LIMIT 1", (ended_before,)):
            self._store.commit([("DELETE FROM workflows WHERE ended < ?", (ended_before,))])


def _setting_tasks(
    number: int, request: wpb.SubmitWorkflowRequest, workflow: Workflow, done: Collection[str]
) -> list[Statement]:
    """Stores the document and its tasks. Rows of other tasks go, and a task that is not done waits."""
    upsert = (
        "INSERT INTO workflow_tasks (workflow, name, position, state, reason) VALUES (?1, ?2, ?3, ?4, ?5)"
        " ON CONFLICT (workflow, name) DO UPDATE SET position = ?3, state = ?4, reason = iif(state = ?4, reason, ?5)"
    )

    def row(position: int, task: Task) -> tuple[object, ...]:
        return number, task.name, position, *(("succeeded", _UP_TO_DATE) if task.name in done else ("waiting", ""))

    return [
        ("INSERT OR REPLACE INTO workflow_requests VALUES (?, ?)", (number, request.SerializeToString())),
        ("UPDATE workflow_tasks SET position = -1 WHERE workflow = ?", (number,)),
        *((upsert, row(*numbered)) for numbered in enumerate(workflow.tasks)),
        ("DELETE FROM workflow_tasks WHERE workflow = ? AND position < 0", (number,)),
        (
            "UPDATE workflow_tasks SET node = '', device = '', started = NULL, ended = NULL"
            " WHERE workflow = ? AND state = 'waiting'",
            (number,),
        ),
        ("UPDATE workflows SET total = ?, succeeded = ? WHERE id = ?", (len(workflow.tasks), len(done), number)),
    ]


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
    if job.allocation:
        share = decode_shares(job.allocation)[0]
        task.node = share.node
        task.device = f"gpu{share.gpus[0]}" if share.gpus else f"fpga{share.fpgas[0]}" if share.fpgas else "cpu"
    return task
