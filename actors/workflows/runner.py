"""Submits each task of the running workflows as a job when its parents have succeeded. The core schedules the jobs.

The store holds the truth. The graphs in memory are built from it again after a restart, a new node or an error.
"""

import asyncio
import logging
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.workflows import task_jobs
from duetto.actors.workflows.records import WorkflowRecords, job_tag
from duetto.actors.workflows.utilization import CounterSampler, with_shared_resources
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import ExhaustedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.hardware import Links
from duetto.platform.topology import Topology
from duetto.platform.workflows.counters import CounterLayout
from duetto.platform.workflows.device_table import DeviceTable
from duetto.platform.workflows.dispatcher import TaskDispatcher
from duetto.platform.workflows.graph import TaskGraph, TaskNode
from duetto.platform.workflows.planning import PlanningState
from duetto.platform.workflows.reading import parse_workflow
from duetto.platform.workflows.spec import Workflow
from duetto.policies.workflows.loading import POLICIES, load_policy

log = logging.getLogger(__name__)

ROUND_SECONDS = 1.0  # the longest time between rounds, and between reports of the counters
FALLBACK_POLICY = "eft"

# These bound the work that is done before the service answers calls again.
_SUBMITTED_AT_ONCE = 500
_STARTED_AT_ONCE = 64
_CHECKED_AT_ONCE = 500


class _GroupKey(NamedTuple):
    """Workflows are planned together if they agree in all of this, so the core's turns never divide a plan."""

    user: str
    policy: str
    priority: int


class _LoadedWorkflow(NamedTuple):
    key: _GroupKey
    graph: TaskGraph
    context: pb.Context


class WorkflowRunner:
    def __init__(
        self, loop: SchedulerLoop, workers: WorkerManager, records: WorkflowRecords, topology: Topology | None
    ) -> None:
        self._loop, self._scheduler, self._records = loop, loop.scheduler, records
        self._links = Links(topology.links, topology.bandwidth) if topology else Links()
        self.sampler = CounterSampler(loop.scheduler, workers)
        self._devices: DeviceTable | None = None
        self._states: dict[_GroupKey, PlanningState] = {}
        self._loaded: dict[int, _LoadedWorkflow] = {}  # by id
        self._failed_policies: set[_GroupKey] = set()
        self._generation = 0  # rises when a graph that is being built may no longer match the store
        self._dispatcher = TaskDispatcher(self._policy_failed, _STARTED_AT_ONCE)
        self._scheduler.router.task_policy = self._dispatcher
        self._scheduler.before_decision.append(self._submit_due)
        self._woken = asyncio.Event()
        self._running = asyncio.create_task(self._run())
        self._sampling: asyncio.Task[None] | None = None

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        for task in filter(None, (self._running, self._sampling)):
            task.cancel()

    def forget(self, number: int) -> None:
        """The workflow's record has changed, so its graph no longer holds."""
        self._generation += 1
        self._unload(number)
        self.wake()

    async def check(self, caller: Caller, request: wpb.SubmitWorkflowRequest) -> Workflow:
        """The request's workflow, if every task of it can run here."""
        if request.policy not in POLICIES and not caller.admin:
            raise InputError(f"workflow policy {request.policy!r} is not one of {', '.join(POLICIES)}")
        if (await asyncio.to_thread(load_policy, request.policy)).sees_truth:
            raise InputError("the oracle sees the true contention, so it exists only in simulation")
        return await self.check_document(caller.user, request.document)

    async def check_document(self, user: str, document: str) -> Workflow:
        workflow = await asyncio.to_thread(parse_workflow, document)
        await asyncio.to_thread(task_jobs.check_commands, workflow)
        await self._build_graph(workflow, user, await self._build_devices())
        return workflow

    async def _build_devices(self) -> DeviceTable:
        if not (sites := list(self._scheduler.core.view.sites)):
            raise InputError("the cluster has no nodes yet")
        if self._devices and len(self._devices.sites) == len(sites):
            return self._devices
        nodes = {id(site.node): with_shared_resources(site.node) for site in sites}
        sites = [site._replace(node=nodes[id(site.node)]) for site in sites]
        return await asyncio.to_thread(DeviceTable, sites, self._links)

    async def _build_graph(self, workflow: Workflow, user: str, devices: DeviceTable) -> TaskGraph:
        refusals = {}
        for count, request in enumerate(await asyncio.to_thread(task_jobs.distinct_requests, workflow), 1):
            if refusal := task_jobs.refusal(self._scheduler.core, user, request):
                refusals[request] = refusal
            if not count % _CHECKED_AT_ONCE:
                await asyncio.sleep(0)
        return await asyncio.to_thread(TaskGraph, workflow, devices, self._scheduler.clock(), refusals)

    async def _run(self) -> None:
        active = True
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), ROUND_SECONDS if active else None)
            self._woken.clear()
            try:
                active = await self._round()
            except Exception as error:
                log.warning("workflows are put off: %s", error, exc_info=not isinstance(error, DuettoError))
                active = True
                await asyncio.sleep(ROUND_SECONDS)
            if self._loaded and (self._sampling is None or self._sampling.done()):
                self._sampling = asyncio.create_task(self._report_counters())

    async def _round(self) -> bool:
        """Loads the workflows that are not in memory, and ends those that are over. Says if any was running."""
        self._scheduler.store.commit()
        if not (running := self._records.running()) or not self._scheduler.core.view.sites:
            return bool(running)
        generation = self._generation
        if (devices := await self._build_devices()) is not self._devices:
            self._devices = devices
            for number in list(self._loaded):
                self._unload(number)
        for record in running:
            if record.id not in self._loaded:
                await self._load(record, devices, generation)
        for number, loaded in list(self._loaded.items()):
            if not loaded.graph.due and not self._records.open_jobs(number):
                self._finish(number, len(loaded.graph.tasks))
        return True

    async def _load(self, record: wpb.Workflow, devices: DeviceTable, generation: int) -> None:
        scheduler, records, request = self._scheduler, self._records, self._records.request(record.id)
        key = _GroupKey(record.user, record.policy, request.priority)
        try:
            workflow = await asyncio.to_thread(parse_workflow, request.document)
            graph = await self._build_graph(workflow, record.user, devices)
            policy = await asyncio.to_thread(
                load_policy, FALLBACK_POLICY if key in self._failed_policies else key.policy
            )
        except InputError as error:
            if generation == self._generation:
                records.stop(record.id, "failed", str(error))
                self._loop.wake()
            return
        if generation != self._generation:
            return

        # Nothing is awaited from here on, so the store and the core agree.
        scheduler.store.commit()
        records.note_ended(list(records.open_jobs(record.id)))
        scheduler.store.commit()
        graph.skip(records.task_states(record.id))
        if key not in self._states:
            self._states[key] = PlanningState(scheduler.core.view, devices, policy)
            self._dispatcher.states.append(self._states[key])
        self._states[key].add(graph)
        umask = request.umask if request.HasField("umask") else None
        context = pb.Context(directory=request.directory, environment=request.environment, umask=umask)
        self._loaded[record.id] = _LoadedWorkflow(key, graph, context)
        for job, name in records.open_jobs(record.id).items():
            if name in graph.by_name:
                self._link(key, graph.by_name[name], job)
        self._loop.wake()

    def _link(self, key: _GroupKey, task: TaskNode, job_id: int) -> None:
        if key in self._states and (job := self._scheduler.core.job(job_id)):
            self._dispatcher.link(self._states[key], task, job)

    def _unload(self, number: int) -> None:
        if loaded := self._loaded.pop(number, None):
            state = self._states[loaded.key]
            if all(other.key != loaded.key for other in self._loaded.values()):
                self._dispatcher.states.remove(self._states.pop(loaded.key))
            self._dispatcher.remove(state, loaded.graph)

    def _policy_failed(self, state: PlanningState) -> None:
        """Its graphs may be half updated, so they are loaded again."""
        for key in [key for key, each in self._states.items() if each is state]:
            log.exception("a workflow policy failed, and %s takes over", FALLBACK_POLICY, extra={"policy": key.policy})
            self._failed_policies.add(key)
            for number in [number for number, loaded in self._loaded.items() if loaded.key == key]:
                self._unload(number)
            # The pause keeps a failure that repeats from taking all of the service's time.
            asyncio.get_running_loop().call_later(ROUND_SECONDS, self.wake)

    def _finish(self, number: int, total: int) -> None:
        """A failed task stops only its descendants, so a workflow fails when nothing else of it can run."""
        self._scheduler.store.commit()
        states = self._records.task_states(number)
        failed = [name for name, state in states.items() if state != "succeeded"]
        if failed or len(states) == total:
            reason = f"these tasks did not succeed: {', '.join(failed)}" if failed else ""
            self._records.stop(number, "failed" if failed else "succeeded", reason)
            log.info("workflow ended", extra={"workflow": number, "reason": reason})
        self._unload(number)
        self._loop.wake()

    def _submit_due(self) -> None:
        """This runs just before each decision, which therefore sees the children of the tasks that have just ended."""
        room = _SUBMITTED_AT_ONCE
        for number, loaded in sorted(self._loaded.items(), key=lambda item: len(item[1].graph.due)):
            if tasks := list(islice(loaded.graph.due, room)):
                with suppress(ExhaustedError):  # The tasks stay due until the disk has room.
                    self._submit(number, loaded, tasks)
                    room -= len(tasks)
        if not room:
            asyncio.get_running_loop().call_later(0.01, self._loop.wake)

    def _submit(self, number: int, loaded: _LoadedWorkflow, tasks: list[TaskNode]) -> None:
        """`tasks` are the first of those that are due."""
        common = pb.JobSpec(
            tag=job_tag(number), priority=loaded.key.priority, environment=[b"DUETTO_WORKFLOW_ID=%d" % number]
        )
        specs = [task_jobs.job_spec(task) for task in tasks]
        for spec in specs:
            spec.MergeFrom(common)
        try:
            jobs = self._scheduler.submit(loaded.key.user, specs, loaded.context).ids
        except InputError as error:
            if len(tasks) == 1:
                self._records.note_refused(number, tasks[0].spec.name, str(error))
                loaded.graph.due.popleft().is_stalled = True
                self.wake()
            else:  # A batch is refused as a whole, and only the task that is at fault should fail.
                for task in tasks:
                    self._submit(number, loaded, [task])
            return
        for task, job in zip(tasks, jobs, strict=True):
            loaded.graph.due.popleft()
            self._records.note_submitted(number, task.spec.name, job)
            self._link(loaded.key, task, job)

    async def _report_counters(self) -> None:
        while self._loaded:
            samples, devices = await self.sampler.samples(), self._devices
            for index, node in enumerate(devices.nodes if devices else ()):
                if node.name in samples:
                    readings = CounterLayout(node).summarise(samples[node.name])
                    for state in [state for state in self._states.values() if state.devices is devices]:
                        with self._dispatcher.guarding(state):
                            state.policy.observe(index, readings)
                    await asyncio.sleep(0)
            self._loop.wake()
            await asyncio.sleep(ROUND_SECONDS)
