"""The loop that turns running workflows' tasks into jobs.

The store is the truth. Desks are only a view of it, and are built again after a restart, a change of nodes or an error.
Policies think in a thread, so that the queue never waits for them.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.workflows.desk import Desk
from duetto.actors.workflows.jobs import Permits, check_commands, job_spec, parse_workflow
from duetto.actors.workflows.monitor import Monitor, as_planned
from duetto.actors.workflows.records import MOVED, Records, job_tag
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.topology import Node, Topology
from duetto.platform.workflows.graph import Graph
from duetto.platform.workflows.machine import Machine
from duetto.platform.workflows.sampling import Sample
from duetto.platform.workflows.spec import Workflow
from duetto.platform.workflows.state import Choice
from duetto.policies.workflows.loading import POLICIES, load_policy

log = logging.getLogger(__name__)

ROUND_SECONDS = 1.0  # the longest between rounds, and between reports of the counters
FALLBACK_POLICY = "eft"
_TASKS_AT_ONCE = 1000

DeskKey = tuple[str, str]  # user and policy


class Conductor:
    def __init__(self, pump: SchedulerLoop, fleet: WorkerManager, records: Records, topology: Topology | None) -> None:
        self._pump, self._scheduler, self._records, self._declared = pump, pump.scheduler, records, topology
        self.monitor = Monitor(pump.scheduler, fleet)
        self._desks: dict[DeskKey, Desk] = {}
        self._seats: dict[int, tuple[DeskKey, wpb.SubmitWorkflowRequest]] = {}  # by workflow id
        self._faulty: set[DeskKey] = set()
        self._nodes: tuple[Node, ...] = ()
        self._ended: deque[tuple[int, wpb.WorkflowTask]] = deque()
        self._forgotten: set[int] = set()
        self._samples: dict[str, list[Sample]] = {}
        self._woken = asyncio.Event()
        self._loop = asyncio.create_task(self._run())
        self._watching: asyncio.Task[None] | None = None

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        for task in filter(None, (self._loop, self._watching)):
            task.cancel()

    def tasks_ended(self, tasks: list[tuple[int, wpb.WorkflowTask]]) -> None:
        self._ended += tasks
        self._forgotten.update(number for number, task in tasks if task.state == "waiting")
        self.wake()

    def forget(self, number: int) -> None:
        """The workflow's record has changed, so no choice that was made for it holds."""
        self._forgotten.add(number)
        self.wake()

    async def check(self, caller: Caller, request: wpb.SubmitWorkflowRequest) -> Workflow:
        """The request's workflow, if every task of it can run here."""
        if request.policy not in POLICIES and not caller.admin:
            raise InputError(f"workflow policy {request.policy!r} is not one of {', '.join(POLICIES)}")
        if (await asyncio.to_thread(load_policy, request.policy)).sees_truth:
            raise InputError("the oracle sees the true contention, so it exists only in simulation")
        workflow = await asyncio.to_thread(parse_workflow, request.document)
        await asyncio.to_thread(check_commands, workflow)
        await asyncio.to_thread(Graph, await self._permitted(workflow, caller.user), await self._machine())
        return workflow

    async def _machine(self) -> Machine:
        if not (nodes := tuple(map(as_planned, self._scheduler.nodes.values()))):
            raise InputError("the cluster has no nodes yet")
        declared = self._declared or Topology(nodes)
        return await asyncio.to_thread(Machine, Topology(nodes, declared.bandwidth, declared.links))

    async def _permitted(self, workflow: Workflow, user: str) -> Workflow:
        permits, tasks = Permits(self._scheduler.core, user), []
        for first in range(0, len(workflow.tasks), _TASKS_AT_ONCE):
            tasks += permits.restrict(workflow.tasks[first : first + _TASKS_AT_ONCE])
            await asyncio.sleep(0)
        return await asyncio.to_thread(Workflow, tuple(tasks), workflow.name)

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
                self._clear()
                active = True
                await asyncio.sleep(ROUND_SECONDS)
            if self._seats and (self._watching is None or self._watching.done()):
                self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while self._seats:
            self._samples = await self.monitor.samples()
            await asyncio.sleep(ROUND_SECONDS)

    def _clear(self) -> None:
        self._desks.clear()
        self._seats.clear()

    async def _round(self) -> bool:
        """Whether any workflow is still running."""
        scheduler = self._scheduler
        if (nodes := tuple(scheduler.nodes.values())) != self._nodes:
            self._nodes = nodes
            self._clear()
        while self._forgotten:
            self._unseat(self._forgotten.pop())
        scheduler.store.commit()
        self._release_stranded()
        running = self._records.running()
        for record in running:
            if record.id not in self._seats and nodes:
                await self._seat(record)
        samples, self._samples = self._samples, {}
        for key, desk in list(self._desks.items()):
            await self._serve(key, desk, samples)
        self._tell_ended()
        self._finish_idle()
        self._pump.wake()
        return bool(running)

    def _release_stranded(self) -> None:
        """Take back waiting jobs that are tied to a node which has been lost or drained."""
        scheduler = self._scheduler
        if gone := scheduler.away.keys() | {name for name, (closed, _) in scheduler.closed.items() if closed}:
            waiting = [job for job in self._records.open if job not in scheduler.core.running]
            for row in scheduler.queries.jobs(waiting).values():
                if row.state == pb.PENDING and gone & set(parse_spec(row.spec).resources.hosts):
                    scheduler.cancel(scheduler.queries.summaries([row.id])[row.id], MOVED)

    async def _seat(self, record: wpb.Workflow) -> None:
        key, request = (record.user, record.policy), self._records.request(record.id)
        try:
            workflow = await self._permitted(await asyncio.to_thread(parse_workflow, request.document), record.user)
            if key not in self._desks:
                policy = await asyncio.to_thread(load_policy, FALLBACK_POLICY if key in self._faulty else record.policy)
                self._desks[key] = Desk(await self._machine(), policy)
            self._tell_ended()  # what ends from here on is news to the desk, and what came before is in the store
            self._scheduler.store.commit()
            await asyncio.to_thread(self._desks[key].add, record.id, workflow, self._records.begun(record.id))
        except InputError as error:
            self._records.end(record.id, "failed", str(error))
            return
        request.ClearField("document")
        self._seats[record.id] = key, request

    def _unseat(self, number: int) -> None:
        if seat := self._seats.pop(number, None):
            desk = self._desks[seat[0]]
            desk.remove(number)
            if not desk.graphs:
                del self._desks[seat[0]]

    def _tell_ended(self) -> None:
        for desk in self._desks.values():
            desk.state.now = self._scheduler.clock()
        while self._ended:
            number, task = self._ended.popleft()
            if seat := self._seats.get(number):
                self._desks[seat[0]].ended(number, task.name, task.state == "succeeded", task.started)
                self.wake()

    async def _serve(self, key: DeskKey, desk: Desk, samples: dict[str, list[Sample]]) -> None:
        self._tell_ended()
        nodes = {status.node.name: status for status in self._scheduler.core.nodes()}

        def think() -> list[tuple[Choice, bool]]:
            desk.observe(samples)
            return desk.choose(nodes)

        try:
            choices = await asyncio.to_thread(think)
        except Exception:
            log.exception("a workflow policy failed, and %s takes over", FALLBACK_POLICY, extra={"policy": key[1]})
            self._faulty.add(key)
            raise
        numbers = {graph: number for number, graph in desk.graphs.items()}
        for choice, has_room in choices:
            if (number := numbers[choice.step.graph]) not in self._forgotten:
                self._submit(number, desk, choice, has_room)
                self.wake()
                await asyncio.sleep(0)

    def _submit(self, number: int, desk: Desk, choice: Choice, has_room: bool) -> None:
        """A job names its node only if it can start there now. Otherwise it waits its turn for any such device."""
        (user, _), request = self._seats[number]
        unit, task = desk.machine.units[choice.unit], choice.step.task
        spec = job_spec(task, unit.kind)
        spec.tag, spec.priority = job_tag(number), request.priority
        spec.environment.append(b"DUETTO_WORKFLOW_ID=%d" % number)
        if has_room:
            spec.resources.hosts.append(desk.machine.nodes[unit.node].name)
            if unit.kind != "cpu":
                spec.resources.models[:], spec.resources.device = [unit.model], unit.number
        umask = request.umask if request.HasField("umask") else None
        context = pb.Context(directory=request.directory, environment=request.environment, umask=umask)
        try:
            self._records.opened(number, task.name, self._scheduler.submit(user, [spec], context).ids[0])
        except InputError as error:
            self._records.refused(number, task.name, str(error))
            desk.ended(number, task.name, False, None)
        self._pump.wake()

    def _finish_idle(self) -> None:
        """A failed task stops only its descendants; the workflow fails once nothing else can run."""
        busy = {number for number, _ in self._records.open.values()}
        for number, (key, _) in list(self._seats.items()):
            graph = self._desks[key].graphs[number]
            if not graph.ready and number not in busy and number not in self._forgotten:
                failed = [step.task.name for step in graph.steps if step.withheld and step.end == float("inf")]
                reason = f"these tasks did not succeed: {', '.join(failed)}" if failed else ""
                self._records.end(number, "failed" if graph.unfinished else "succeeded", reason)
                log.info("workflow ended", extra={"workflow": number, "reason": reason})
                self._unseat(number)
