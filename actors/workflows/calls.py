"""The RPCs of workflows.proto. The policies and their libraries are loaded only when a call needs them."""

import asyncio
import importlib
import logging
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.workflows.records import PAGE, WorkflowRecords
from duetto.platform.api import limits, specs
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import PermissionDeniedError
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.errors import InputError
from duetto.platform.topology import Topology
from duetto.platform.workflows.reading import parse_workflow
from duetto.platform.workflows.spec import Task, Workflow

if TYPE_CHECKING:
    from duetto.actors.workflows.runner import WorkflowRunner

log = logging.getLogger(__name__)

WORKFLOWS = wpb.DESCRIPTOR.services_by_name["Workflows"]


class WorkflowCalls:
    def __init__(self, loop: SchedulerLoop, workers: WorkerManager, topology: Topology | None) -> None:
        self._loop, self._workers, self._topology = loop, workers, topology
        self._scheduler = loop.scheduler
        self._runner: WorkflowRunner | None = None
        self.records = WorkflowRecords(loop.scheduler)
        self.records.recover()
        self._scheduler.try_commit()
        self._scheduler.on_ended.append(self._jobs_ended)

    async def start(self) -> None:
        """Go on with the workflows that were running when the service stopped."""
        if self.records.running():
            await self._started_runner()

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    async def _started_runner(self) -> "WorkflowRunner":
        module = await asyncio.to_thread(importlib.import_module, "duetto.actors.workflows.runner")
        self._runner = self._runner or module.WorkflowRunner(self._loop, self._workers, self.records, self._topology)
        self._runner.wake()
        return self._runner

    def _jobs_ended(self, jobs: list[int]) -> None:
        if self.records.note_ended(jobs):
            self._loop.wake()
            if self._runner:
                self._runner.wake()

    async def submit_workflow(self, caller: Caller, request: wpb.SubmitWorkflowRequest) -> wpb.WorkflowId:
        caller.require_submitter()
        request.policy = request.policy or "symphony"
        specs.check_names("the idempotency key or the policy", [request.idempotency_key, request.policy])
        specs.check_environment(request.environment)
        specs.check_words("the directory or the file's name", [request.directory, request.file], limits.COMMAND_BYTES)
        runner = await self._started_runner()
        workflow, up_to_date = await runner.check(caller, request), set(request.up_to_date)
        done = await asyncio.to_thread(workflow.done_with_ancestors, lambda task: task.name in up_to_date)
        number = self.records.with_key(caller.user, request.idempotency_key)
        if number is None:
            number = self.records.add(caller.user, request, workflow, done)
            log.info("workflow submitted", extra={"user": caller.user, "workflow": number})
        elif not await asyncio.to_thread(_is_repeat, self.records.request(number).document, workflow):
            raise InputError(f"the idempotency key was used for workflow {number}, which is a different one")
        runner.wake()
        return wpb.WorkflowId(id=number)

    async def get_workflow(self, caller: Caller, request: wpb.GetWorkflowRequest) -> wpb.Workflow:
        if not 0 <= request.tasks <= PAGE:
            raise InputError(f"a page holds at most {PAGE:,} tasks")
        workflow = self.records.get(request.id)
        workflow.tasks.extend(self.records.tasks(request.id, request.first_task, request.tasks))
        return workflow

    async def list_workflows(self, caller: Caller, request: wpb.ListWorkflowsRequest) -> wpb.WorkflowList:
        return wpb.WorkflowList(workflows=self.records.after(request.after))

    async def cancel_workflow(self, caller: Caller, request: wpb.WorkflowId) -> wpb.Workflow:
        self._own(caller, request.id)
        self.records.stop(request.id, "cancelled", f"cancelled by {caller.user}")
        return self._changed("workflow cancelled", caller, request.id)

    async def get_workflow_source(self, caller: Caller, request: wpb.WorkflowId) -> wpb.WorkflowSource:
        workflow, stored = self._own(caller, request.id), self.records.request(request.id)
        file = stored.file if caller.user == workflow.user else b""
        return wpb.WorkflowSource(document=stored.document, directory=stored.directory, file=file)

    async def resume_workflow(self, caller: Caller, request: wpb.WorkflowId) -> wpb.Workflow:
        self._own(caller, request.id)
        stored, succeeded = self.records.request(request.id), self.records.succeeded_on(request.id)
        revision = wpb.WorkflowRevision(id=request.id, document=stored.document, file=stored.file, up_to_date=succeeded)
        return await self.revise_workflow(caller, revision)

    async def revise_workflow(self, caller: Caller, request: wpb.WorkflowRevision) -> wpb.Workflow:
        caller.require_submitter()
        specs.check_words("the file's name", [request.file], limits.COMMAND_BYTES)
        runner, record = await self._started_runner(), self._resumable(caller, request.id)
        stored, succeeded_on = self.records.request(request.id), self.records.succeeded_on(request.id)
        workflow = await runner.check_document(record.user, request.document)
        earlier = await asyncio.to_thread(parse_workflow, stored.document)
        done = await asyncio.to_thread(_still_done, earlier, workflow, succeeded_on, set(request.up_to_date))
        if self._resumable(caller, request.id) != record:
            raise InputError(f"workflow {record.id} was resumed by another call meanwhile")
        stored.document, stored.file = request.document, request.file or stored.file
        self.records.revise(request.id, stored, workflow, done)
        return self._changed("workflow resumed", caller, request.id)

    async def infer_utilization(self, caller: Caller, request: wpb.UtilizationRequest) -> wpb.UtilizationList:
        return await (await self._started_runner()).sampler.utilization()

    def _resumable(self, caller: Caller, number: int) -> wpb.Workflow:
        workflow = self._own(caller, number)
        if workflow.state not in ("failed", "cancelled"):
            raise InputError(f"workflow {number} has not failed or been cancelled; its state is {workflow.state}")
        if jobs := self.records.open_jobs(number):
            raise InputError(f"job {min(jobs)} of workflow {number} is still stopping; try again when it has ended")
        return workflow

    def _own(self, caller: Caller, number: int) -> wpb.Workflow:
        self._scheduler.try_commit()
        workflow = self.records.get(number)
        if not caller.owns(workflow.user):
            raise PermissionDeniedError(f"workflow {number} belongs to {workflow.user}, not to {caller.user}")
        return workflow

    def _changed(self, how: str, caller: Caller, number: int) -> wpb.Workflow:
        log.info(how, extra={"user": caller.user, "workflow": number})
        if self._runner:
            self._runner.forget(number)
        self._loop.settle()
        return self.records.get(number)


def _is_repeat(document: str, workflow: Workflow) -> bool:
    """The sizes of outputs do not count, since the first submission may have written those files meanwhile."""
    first, second = (
        (each.name, [structs.replace(task, outputs=tuple(task.output_sizes)) for task in each.tasks])
        for each in (parse_workflow(document), workflow)
    )
    return first == second


def _still_done(
    earlier: Workflow, revised: Workflow, succeeded_on: Mapping[str, str], up_to_date: Container[str]
) -> set[str]:
    """A task with outputs is judged by its files. Any other is done if the command that succeeded is unchanged."""
    before = {task.name: task for task in earlier.tasks}

    def is_done(task: Task) -> bool:
        if task.outputs:
            return task.name in up_to_date
        if not (kind := succeeded_on.get(task.name)):
            return False
        old, new = getattr(before[task.name], kind), getattr(task, kind)
        return new is not None and (old.argv, old.bitstream) == (new.argv, new.bitstream)

    return revised.done_with_ancestors(is_done)
