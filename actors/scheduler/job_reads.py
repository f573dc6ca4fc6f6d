"""The calls that read jobs, over gRPC or HTTP. Each checks what its caller may see."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from duetto.actors.scheduler.attempts import decode_shares, parse_spec
from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.scheduler.views import job_view, shown_reason
from duetto.actors.worker.manager import NodeUnreachable
from duetto.platform.api import limits
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES, array_indices, check_array, node_names
from duetto.platform.core.jobs import Outcome
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.launch.messages import INTERRUPTIONS
from duetto.platform.store.queries import AttemptRow, JobRow, JobSummary
from duetto.platform.store.writer import storable

_LOG_CHUNK = 1024**2
_LOG_PAUSES = (0.02, 0.5)  # the first and the longest pause between reads of a job's output
_NODE_WAIT_SECONDS = 15.0
_PAGE_EXPLANATIONS = 50  # More would hold up the scheduler.
_PAGE_BYTES = 3 * 1024**2  # By default, gRPC clients accept replies of up to 4 MiB.


class LogReader(Protocol):
    async def read_log(self, node: str, job: int, attempt: int, rank: int, offset: int, limit: int) -> bytes: ...


class JobReads:
    """Each public method is the RPC of that name in duetto.proto."""

    def __init__(self, loop: SchedulerLoop, logs: LogReader) -> None:
        self.loop = loop
        self.scheduler = loop.scheduler
        self._queries = loop.scheduler.queries
        self._logs = logs

    async def status(self, caller: Caller, request: pb.JobId) -> pb.Job:
        return job_view(self._queries.job(request.id), caller, self.scheduler, with_command=True, with_history=True)

    async def list_jobs(self, caller: Caller, request: pb.ListRequest) -> pb.JobList:
        if not 0 <= request.page_size <= limits.BATCH:
            raise InputError(f"a page holds at most {limits.BATCH:,} jobs")
        rows, cursor = self._page(request, request.page_size or 1000)
        page, size, reasons = pb.JobList(next_cursor=cursor), 0, dict[object, str]()
        for row in rows:
            if size > _PAGE_BYTES or len(reasons) >= _PAGE_EXPLANATIONS:
                page.next_cursor = page.jobs[-1].id
                break
            job = job_view(
                row, caller, self.scheduler, with_command=request.with_commands, with_history=request.with_history
            )
            if request.with_reasons and row.state == pb.PENDING:
                job.waiting_for = self._waiting_for(row, reasons)
            page.jobs.append(job)
            size += job.ByteSize()
        return page

    async def wait(self, caller: Caller, request: pb.WaitRequest) -> pb.JobList:
        if math.isnan(request.timeout):
            raise InputError("the timeout is not a number")
        ids, clock = list(request.ids), self.scheduler.clock
        deadline = clock() + request.timeout if request.HasField("timeout") else math.inf
        while (late := [job.id for job in self._summaries(ids) if job.state <= pb.RUNNING]) and clock() < deadline:
            await self.loop.until_ended(late, None if math.isinf(deadline) else deadline - clock())
        rows = self._queries.jobs(ids)
        return pb.JobList(jobs=[job_view(rows[job], caller, self.scheduler, with_command=False) for job in ids])

    async def logs(self, caller: Caller, request: pb.LogsRequest) -> AsyncIterator[pb.LogChunk]:
        row = self._queries.job(request.id)
        _check_logs_request(caller, request, row)
        number, offset, pause = request.attempt or max(row.attempts, 1), request.offset, _LOG_PAUSES[0]
        while True:
            # The state is read before the output, so that nothing written before the end is missed.
            over = self._queries.job(row.id).state > pb.RUNNING
            attempt = next((one for one in self._queries.attempts(row.id) if one.number >= number), None)
            if attempt:
                try:
                    data = await self._read(attempt, request, offset)
                except NodeUnreachable as error:
                    if not error.copy_start:
                        raise
                    notice = f"duetto: {error}; the service has all but its first {error.copy_start:,} bytes\n".encode()
                    offset = error.copy_start  # The notice ends where the copy begins, so a caller can resume.
                    yield pb.LogChunk(data=notice, attempt=attempt.number, offset=offset - len(notice))
                    continue
                if data:
                    yield pb.LogChunk(data=data, attempt=attempt.number, offset=offset)
                    offset, pause = offset + len(data), _LOG_PAUSES[0]
                    if len(data) == _LOG_CHUNK:
                        continue
            if not request.follow or (over and not attempt):
                return
            if attempt and attempt.ended:
                number, offset = attempt.number + 1, 0
            else:
                await self.loop.until_ended([row.id], pause)
                pause = min(2 * pause, _LOG_PAUSES[1])

    async def why(self, caller: Caller, request: pb.JobId) -> pb.Explanation:
        row = self._queries.job(request.id)
        answer = pb.Explanation(state=row.state, code="not_waiting")
        if row.state > pb.RUNNING:
            reason = shown_reason(row, caller)
            answer.message = f"it has ended: {STATES[row.state]}" + (f" ({reason})" if reason else "")
        elif row.state == pb.RUNNING and row.allocation:
            answer.message = f"it is running on {', '.join(share.node for share in decode_shares(row.allocation))}"
        elif self.scheduler.blocked:
            answer.code, answer.message = "disk_full", f"no job can start: {self.scheduler.blocked}"
        elif self.scheduler.paused:
            answer.code, answer.message = "stopping", "the service is stopping; it waits for the next one"
        else:
            found = self.scheduler.core.why(row.id)
            answer.MergeFrom(
                pb.Explanation(code=found.reason, message=storable(found.detail), expected_start=found.expected_start)
            )
        if row.state <= pb.RUNNING and row.attempts:
            _add_progress(answer, await self.status(caller, request))
        return answer

    async def find_tasks(self, caller: Caller, request: pb.FindTasksRequest) -> pb.JobIds:
        (array,) = self._summaries([request.array])
        if not array.tasks:
            raise NotFoundError(f"job {array.id} is not an array")
        check_array(pb.Array(ranges=request.indices))
        wanted = set(array_indices(pb.Array(ranges=request.indices)))
        tasks = [
            task for task, index in self._queries.tasks_between(array, min(wanted), max(wanted)) if index in wanted
        ]
        if not tasks:
            which = f"index {min(wanted)}" if len(wanted) == 1 else "any of those indices"
            raise NotFoundError(f"array {array.id} has no task with {which}")
        return pb.JobIds(ids=tasks)

    def _page(self, request: pb.ListRequest, size: int) -> tuple[list[JobRow], int]:
        if not set(request.states) <= STATES.keys():
            raise InputError("one of the states is unknown")
        if len(request.ids) > limits.BATCH:
            raise InputError(f"one call takes at most {limits.BATCH:,} ids, not {len(request.ids):,}")
        if math.isnan(request.since):
            raise InputError("`since` is not a time")
        return self._queries.page(request, size, self._node_names(request.node) if request.node else ())

    def _node_names(self, text: str) -> list[str]:
        return [text] if text in self.scheduler.nodes else node_names([text])

    def _waiting_for(self, row: JobRow, known: dict[object, str]) -> str:
        """A full explanation takes a millisecond or more, so jobs that wait alike share one."""
        job = self.scheduler.core.job(row.id)
        if job is None or self.scheduler.blocked or self.scheduler.paused:
            return "disk_full" if self.scheduler.blocked else "stopping" if self.scheduler.paused else ""
        blocks = (job.held, job.after, job.earliest_start, job.singleton and job.id, job.array, row.not_before)
        key = (job.request, job.speeds, job.user, job.priority, job.limit, *blocks)
        if key not in known:
            known[key] = self.scheduler.core.why(row.id).reason
        return known[key]

    async def _read(self, attempt: AttemptRow, request: pb.LogsRequest, offset: int) -> bytes:
        """Waits while a worker restarts. A caller who follows the job does without an absent node's output."""
        node = decode_shares(attempt.allocation)[request.rank].node
        deadline = self.scheduler.clock() + _NODE_WAIT_SECONDS
        while True:
            try:
                return await self._logs.read_log(node, attempt.job, attempt.number, request.rank, offset, _LOG_CHUNK)
            except DuettoError:
                if request.follow and attempt.outcome in ("", "lost"):
                    return b""
                if self.scheduler.clock() > deadline:
                    raise
            await asyncio.sleep(_LOG_PAUSES[1])

    def _summaries(self, ids: Sequence[int]) -> list[JobSummary]:
        if len(ids) > limits.BATCH:
            raise InputError(f"one call takes at most {limits.BATCH:,} ids, not {len(ids):,}")
        found = self._queries.summaries(list(ids))
        for job in ids:
            if job not in found:
                raise self._queries.missing(job)
        return list(found.values())


def _add_progress(answer: pb.Explanation, job: pb.Job) -> None:
    """Say how far a job that has begun has come, and why it was last stopped."""
    for field in ("progress", "expected_end"):
        if job.HasField(field):
            setattr(answer, field, getattr(job, field))
    last = job.history[-1] if job.history else pb.Attempt()
    if last.outcome in (*INTERRUPTIONS, Outcome.REQUEUED):
        answer.message += f"; it was {last.outcome} in attempt {last.number}" + (last.reason and f": {last.reason}")
    elif last.reason and not last.outcome:
        answer.message += f", and is being stopped: {last.reason}"
    if job.not_stoppable:
        answer.message += f"; {job.not_stoppable}"


def _check_logs_request(caller: Caller, request: pb.LogsRequest, row: JobRow) -> None:
    caller.require_owner(row.id, row.user)
    if row.tasks:
        raise InputError(f"job {row.id} is an array; its output is that of jobs {row.id + 1} to {row.id + row.tasks}")
    if not 0 <= request.rank < max(parse_spec(row.spec).resources.nodes, 1):
        raise NotFoundError(f"job {row.id} has no rank {request.rank}")
    if not 0 <= request.attempt <= max(row.attempts, 1):
        raise NotFoundError(f"job {row.id} has no attempt {request.attempt}")
    if request.offset < 0:
        raise InputError("the offset is negative")
