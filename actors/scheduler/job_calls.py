"""The calls that add and change jobs, over gRPC or HTTP. Each checks what its caller may do."""

import asyncio
import logging
from collections.abc import Sequence

from duetto.actors.scheduler.attempts import signal_target
from duetto.actors.scheduler.job_reads import JobReads
from duetto.actors.scheduler.reruns import requeue_jobs, rerun_spec
from duetto.actors.scheduler.submissions import Accepted
from duetto.actors.scheduler.updates import update_jobs
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import PermissionDeniedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES, check_signal
from duetto.platform.core.rules import EACH_USER
from duetto.platform.errors import InputError
from duetto.platform.launch.messages import SignalRequest
from duetto.platform.store.queries import JobRow, JobSummary

log = logging.getLogger(__name__)

_RECALL_WAIT_SECONDS = 3.0
_CANCELLED_AT_ONCE = 2000


class JobCalls(JobReads):
    """Each public method is the RPC of that name in duetto.proto."""

    async def submit(self, caller: Caller, request: pb.SubmitRequest) -> pb.SubmitReply:
        accepted = self._submit(caller, [request.job], request.context, request.idempotency_key)
        return pb.SubmitReply(id=accepted.ids[0], environment_digest=accepted.environment_digest)

    async def submit_many(self, caller: Caller, request: pb.SubmitManyRequest) -> pb.SubmitManyReply:
        accepted = self._submit(caller, request.jobs, request.context, request.idempotency_key)
        return pb.SubmitManyReply(ids=accepted.ids, environment_digest=accepted.environment_digest)

    async def cancel(self, caller: Caller, request: pb.JobIds) -> pb.Empty:
        jobs = self._own(caller, request.ids)
        for job in jobs:
            if job.state <= pb.RUNNING:
                self.scheduler.cancel(job, f"cancelled by {caller.user}")
        reply = self._changed("cancelled", caller, request.ids)
        await self._until_taken_back(jobs)
        return reply

    async def cancel_matching(self, caller: Caller, request: pb.ListRequest) -> pb.JobIds:
        """The newest go first, so that room which is freed meanwhile starts few jobs that are to be cancelled."""
        user = request.user or caller.user
        if not caller.owns(user):
            raise PermissionDeniedError(f"only an administrator may cancel the jobs of others than {caller.user}")
        if ended := [STATES[state] for state in request.states if state > pb.RUNNING and state in STATES]:
            raise InputError(f"a job that is {ended[0]} cannot be cancelled; choose from pending and running")
        wanted = pb.ListRequest(
            states=request.states or [pb.PENDING, pb.RUNNING],
            user="" if user == EACH_USER else user,
            name=request.name,
            tag=request.tag,
            node=request.node,
            newest_first=True,
        )
        cancelled: list[int] = []
        while True:
            self.scheduler.try_commit()
            rows, wanted.cursor = self._page(wanted, _CANCELLED_AT_ONCE)
            # A waiting job is on no node, wherever it last ran.
            rows = [row for row in rows if row.state == pb.RUNNING or not request.node]
            for row in rows:
                self.scheduler.cancel(row, f"cancelled by {caller.user}")
            cancelled += [row.id for row in rows]
            if not wanted.cursor:
                break
            await asyncio.sleep(0)
        self._changed("cancelled", caller, cancelled)
        await self._until_taken_back([*self._queries.summaries([*self.scheduler.prefetched() & {*cancelled}]).values()])
        return pb.JobIds(ids=cancelled[::-1])

    async def hold(self, caller: Caller, request: pb.JobIds) -> pb.Empty:
        jobs = self._waiting(caller, request.ids, "be held")
        for job in jobs:
            self.scheduler.hold(job.id, True)
        reply = self._changed("held", caller, request.ids)
        await self._until_taken_back(jobs)
        return reply

    async def release(self, caller: Caller, request: pb.JobIds) -> pb.Empty:
        jobs = self._own(caller, request.ids)
        for job in jobs:
            if job.parent and job.parent not in request.ids and self._queries.job(job.id).array_held:
                raise InputError(f"job {job.id} is held with its array; release {job.parent}")
        for job in jobs:
            for each in [job.id, *self._queries.held_tasks(job)]:
                self.scheduler.hold(each, False)
        return self._changed("released", caller, request.ids)

    async def set_priority(self, caller: Caller, request: pb.SetPriorityRequest) -> pb.Empty:
        jobs = self._waiting(caller, request.ids, "change priority")
        lowest = min((row.priority for row in self._queries.jobs(list(request.ids)).values()), default=0)
        if request.priority > lowest and not caller.admin:
            self.scheduler.core.rules.limits.check_priority(request.priority)
        for job in jobs:
            self.scheduler.set_priority(job.id, request.priority)
        return self._changed("priority changed", caller, request.ids)

    async def update(self, caller: Caller, request: pb.UpdateRequest) -> pb.Empty:
        rows = self._own_rows(caller, request.ids)
        update_jobs(self.scheduler, rows, request.changes.values, request.changes.fields, exempt=caller.admin)
        return self._changed("updated", caller, request.ids)

    async def rerun(self, caller: Caller, request: pb.RerunRequest) -> pb.SubmitReply:
        (row,) = self._own_rows(caller, [request.id])
        caller.require_submitter()
        spec = rerun_spec(self._queries, row, request.failed, request.changes.values, request.changes.fields)
        context = pb.Context(environment_digest=row.environment, umask=row.umask)
        accepted = self._submit(caller._replace(user=row.user), [spec], context, request.idempotency_key)
        log.info("run again", extra={"user": caller.user, "job": row.id, "as": accepted.ids[0]})
        return pb.SubmitReply(id=accepted.ids[0], environment_digest=accepted.environment_digest)

    async def requeue(self, caller: Caller, request: pb.RequeueRequest) -> pb.Empty:
        rows = self._own_rows(caller, request.ids)
        caller.require_submitter()
        requeue_jobs(self.scheduler, rows, request.hold, exempt=caller.admin)
        return self._changed("requeued", caller, request.ids)

    async def signal(self, caller: Caller, request: pb.SignalRequest) -> pb.Empty:
        jobs, running = self._own(caller, request.ids), self.scheduler.core.running
        check_signal(request.signal, request.to)
        runs = {}
        for job in jobs:
            own = [other for other in running if job.id < other <= job.id + job.tasks] if job.tasks else [job.id]
            if not own or own[0] not in running:
                what = "has no running task" if job.tasks else f"is {STATES[job.state]}"
                raise InputError(f"job {job.id} {what}; only a running job can get a signal")
            runs.update({other: running[other] for other in own})
        for job_id, run in runs.items():
            target = signal_target(request.to, "main")
            self.scheduler.runner.send_signal(SignalRequest(job_id, run.attempt, request.signal, target))
        log.info("signalled", extra={"user": caller.user, "jobs": request.ids[:20], "signal": request.signal})
        return pb.Empty()

    async def delete(self, caller: Caller, request: pb.JobIds) -> pb.Empty:
        for job in self._own(caller, request.ids):
            if job.state <= pb.RUNNING:
                raise InputError(f"job {job.id} is {STATES[job.state]}; only a job that has ended can be deleted")
            if job.parent:
                raise InputError(f"job {job.id} is a task of array {job.parent}, and can be deleted only with it")
        self.scheduler.writer.delete(request.ids)
        return self._changed("deleted", caller, request.ids)

    def _submit(self, caller: Caller, jobs: Sequence[pb.JobSpec], context: pb.Context, key: str) -> Accepted:
        caller.require_submitter()
        if any(job.alternatives for job in jobs):
            raise InputError("only the tasks of a workflow have alternatives")
        accepted = self.scheduler.submit(caller.user, jobs, context, key, caller.job)
        self.loop.wake()
        log.info("submitted", extra={"user": caller.user, "job": accepted.ids[0], "count": len(accepted.ids)})
        return accepted

    def _own(self, caller: Caller, ids: Sequence[int]) -> list[JobSummary]:
        """The jobs, if the caller may change all of them."""
        self.scheduler.try_commit()  # Reads see only what is committed.
        jobs = self._summaries(ids)
        for job in jobs:
            caller.require_owner(job.id, job.user)
        return jobs

    def _own_rows(self, caller: Caller, ids: Sequence[int]) -> list[JobRow]:
        """For changes that build on what is stored, which must therefore be up to date."""
        self.scheduler.store.commit()
        return [*self._queries.jobs([job.id for job in self._own(caller, ids)]).values()]

    def _waiting(self, caller: Caller, ids: Sequence[int], change: str) -> list[JobSummary]:
        jobs = self._own(caller, ids)
        for job in jobs:
            if job.state > (pb.RUNNING if job.tasks else pb.PENDING):
                raise InputError(f"job {job.id} is {STATES[job.state]}; only a waiting job can {change}")
        return jobs

    async def _until_taken_back(self, jobs: Sequence[JobSummary]) -> None:
        """A job in a prefetch queue could begin until its worker hears of the change, so the reply waits for that."""
        ahead = self.scheduler.prefetched()
        ours = {other for job in jobs for other in ahead if job.id <= other <= job.id + job.tasks}
        deadline = self.scheduler.clock() + _RECALL_WAIT_SECONDS
        while ours and self.scheduler.clock() < deadline:
            await asyncio.sleep(0.005)
            ours &= self.scheduler.prefetched()

    def _changed(self, how: str, caller: Caller, ids: Sequence[int]) -> pb.Empty:
        log.info(how, extra={"user": caller.user, "jobs": ids[:20], "count": len(ids)})
        self.loop.settle()
        return pb.Empty()
