"""The RPCs of workflows.proto. The policies and their libraries are loaded only when a call needs them."""

import asyncio
import importlib
import logging
from typing import TYPE_CHECKING

from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.workflows.records import PAGE, Records
from duetto.platform.api import specs
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import PermissionDeniedError
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.errors import InputError
from duetto.platform.topology import Topology

if TYPE_CHECKING:
    from duetto.actors.workflows.conductor import Conductor

log = logging.getLogger(__name__)

WORKFLOWS = wpb.DESCRIPTOR.services_by_name["Workflows"]


class WorkflowCalls:
    def __init__(self, pump: SchedulerLoop, fleet: WorkerManager, topology: Topology | None) -> None:
        self._pump, self._fleet, self._topology = pump, fleet, topology
        self._scheduler = pump.scheduler
        self._conductor: Conductor | None = None
        self.records = Records(pump.scheduler)
        self.records.adopt_unrecorded()
        self.records.close(list(self.records.open))
        self._scheduler.try_commit()
        self._scheduler.on_ended.append(self._jobs_ended)

    async def start(self) -> None:
        """Go on with the workflows that were running when the service stopped."""
        if self.records.running():
            await self._woken()

    def close(self) -> None:
        if self._conductor:
            self._conductor.close()

    async def _woken(self) -> "Conductor":
        module = await asyncio.to_thread(importlib.import_module, "duetto.actors.workflows.conductor")
        self._conductor = self._conductor or module.Conductor(self._pump, self._fleet, self.records, self._topology)
        self._conductor.wake()
        return self._conductor

    def _jobs_ended(self, jobs: list[int]) -> None:
        if closed := self.records.close(jobs):
            self._pump.wake()
            if self._conductor:
                self._conductor.tasks_ended(closed)

    async def submit_workflow(self, caller: Caller, request: wpb.SubmitWorkflowRequest) -> wpb.WorkflowId:
        request.policy = request.policy or "symphony"
        specs.check_names("the idempotency key or the policy", [request.idempotency_key, request.policy])
        specs.check_environment(request.environment)
        conductor = await self._woken()
        workflow = await conductor.check(caller, request)
        number = self.records.with_key(caller.user, request.idempotency_key)
        if number is None:
            number = self.records.add(caller.user, request, workflow)
            log.info("workflow submitted", extra={"user": caller.user, "workflow": number})
        elif self.records.request(number).document != request.document:
            raise InputError(f"the idempotency key was used for workflow {number}, which is a different one")
        conductor.wake()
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
        self.records.end(request.id, "cancelled", f"cancelled by {caller.user}")
        for job in self._scheduler.queries.summaries(self.records.open_jobs(request.id)).values():
            self._scheduler.cancel(job, f"its workflow was cancelled by {caller.user}")
        return self._changed("workflow cancelled", caller, request.id)

    async def resume_workflow(self, caller: Caller, request: wpb.WorkflowId) -> wpb.Workflow:
        await self._woken()
        workflow = self._own(caller, request.id)
        if workflow.state not in ("failed", "cancelled"):
            raise InputError(f"workflow {workflow.id} has not failed or been cancelled; its state is {workflow.state}")
        if workflow.state == "cancelled" and (jobs := self.records.open_jobs(request.id)):
            raise InputError(f"job {jobs[0]} of workflow {workflow.id} is still stopping; try again when it has ended")
        self.records.reopen(request.id)
        return self._changed("workflow resumed", caller, request.id)

    async def infer_utilization(self, caller: Caller, request: wpb.UtilizationRequest) -> wpb.UtilizationList:
        return await (await self._woken()).monitor.utilization()

    def _own(self, caller: Caller, number: int) -> wpb.Workflow:
        self._scheduler.try_commit()
        workflow = self.records.get(number)
        if not caller.owns(workflow.user):
            raise PermissionDeniedError(f"workflow {number} belongs to {workflow.user}, not to {caller.user}")
        return workflow

    def _changed(self, how: str, caller: Caller, number: int) -> wpb.Workflow:
        log.info(how, extra={"user": caller.user, "workflow": number})
        if self._conductor:
            self._conductor.forget(number)
        self._pump.settle()
        return self.records.get(number)
