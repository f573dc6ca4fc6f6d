"""What a workflow policy sees and may decide. The simulator and the live service keep this state with the same code."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np

from duetto.platform.core.jobs import Request, Run
from duetto.platform.core.placement import one_per_node
from duetto.platform.core.policy import Proposal, View
from duetto.platform.units import MILLI
from duetto.platform.workflows.counters import Readings
from duetto.platform.workflows.device_table import DeviceTable, Flags, Floats
from duetto.platform.workflows.graph import TaskGraph, TaskNode


class TaskStart(NamedTuple):
    """Start a waiting task now, with this as its main device."""

    task: TaskNode
    device: int
    others: tuple[int, ...] = ()  # further CPUs and devices to prefer, if it needs more than one


class TrueContention(Protocol):
    """The simulated contention, which only an oracle is shown."""

    @property
    def background(self) -> Floats: ...

    def intensity(self, kernel: str) -> Floats: ...


class WorkflowPolicy(ABC):
    """Chooses the device of each task, and when it starts."""

    sees_truth = False
    state: "PlanningState"

    def attach(self, state: "PlanningState") -> None:
        """Begin afresh on this state, which is for reading only."""
        self.state = state

    @abstractmethod
    def choose(self) -> TaskStart | None:
        """The next task to start now, or None to wait for an event. With nothing running, a policy must not wait."""

    def started(self, task: TaskNode, device: int) -> None:  # noqa: B027
        """The task now holds the device."""

    def ended(self, task: TaskNode, device: int, succeeded: bool) -> None:  # noqa: B027
        """The task has left the device."""

    def observe(self, node: int, readings: Readings) -> None:  # noqa: B027
        """A node has reported its counters."""


class PlanningState:
    """The graphs that one policy plans together, beside the core's view of the whole cluster."""

    def __init__(
        self, view: View, devices: DeviceTable, policy: WorkflowPolicy, truth: TrueContention | None = None
    ) -> None:
        self.view = view
        self.devices = devices
        self.policy = policy
        self.truth = truth if policy.sees_truth else None
        self.graphs: list[TaskGraph] = []
        self.version = 0  # rises when a plan that was made earlier may no longer hold
        self.running: dict[int, TaskNode] = {}  # by main device
        self.busy: Flags = np.zeros(devices.size, bool)  # held by a task in `running`
        self.in_service: Flags = np.ones(devices.size, bool)
        self.bitstreams: dict[int, str | None] = dict.fromkeys(devices.reconfiguration)
        self._layout_version = -1
        self._proposed: TaskStart | None = None
        policy.attach(self)

    @property
    def now(self) -> float:
        return self.view.now

    @cached_property
    def other_runs(self) -> list[tuple[Run, float]]:
        """Every other job that runs, with its expected end. It is worked out at most once in a turn."""
        own = {task.run.job.id for task in self.running.values() if task.run}
        return [(run, self.view.expected_end(run)) for job, run in self.view.running.items() if job not in own]

    def by_priority(self) -> list[TaskGraph]:
        """Least work left first, which favours the mean completion time."""
        return sorted(self.graphs, key=lambda graph: graph.work)

    def may_start(self, task: TaskNode) -> bool:
        """Whether the core's rules of priority and fair share let the task start in the present turn."""
        return task.job is not None and task.job in self.view.waiting

    def fits(self, task: TaskNode, request: Request) -> Flags:
        """The sites on which the core would now start the waiting task with this one of its requests."""
        assert task.job is not None
        sites: Flags = self.view.fits(task.job.taking(request)) & task.sites[request]
        if request.nodes > 1 and len(set(self.devices.cpu_site[sites].tolist())) < request.nodes:
            return np.zeros_like(sites)
        return sites

    def add(self, graph: TaskGraph) -> None:
        self.graphs.append(graph)
        self.version += 1

    def remove(self, graph: TaskGraph) -> None:
        for task in [task for task in self.running.values() if task.graph is graph]:
            self.ended(task, task.start, succeeded=False)
        if graph in self.graphs:
            self.graphs.remove(graph)

    def begin_turn(self) -> None:
        """Drop what was cached, since other jobs may have started or ended since the last turn."""
        view, self._proposed = self.view, None
        vars(self).pop("other_runs", None)
        if self._layout_version != view.layout_version:
            self._layout_version = view.layout_version
            self.version += 1
            self.in_service = view.has_room(Request(millicpus=0))[self.devices.cpu_site][self.devices.site_of]

    def proposal(self, start: TaskStart) -> Proposal:
        """A gang's other members go to the preferred sites, or else to the fastest that have room."""
        task, device, others = self._proposed = start
        assert task.job is not None
        devices, request = self.devices, task.request_on(device)
        sites = [devices.site_of.item(device)]
        if request.nodes > 1:
            preferred, seconds = set(devices.site_of[list(others)]), np.array(task.seconds)[devices.class_of_site]
            fitting = np.flatnonzero(self.fits(task, request)).tolist()
            fitting.sort(key=lambda site: (site not in preferred, seconds[site]))
            sites = one_per_node(devices.sites, [*sites, *fitting])[: request.nodes]
        return Proposal(task.job.taking(request), tuple(sites), device - devices.of_site[sites[0]].start)

    def note_bitstream(self, run: Run) -> None:
        for device in self.devices.named_by(run) if run.job.request.bitstream else ():
            if device in self.bitstreams:
                self.bitstreams[device] = run.job.request.bitstream

    def started(self, task: TaskNode, run: Run) -> None:
        """The core has started the task's job, whoever chose it."""
        start, self._proposed = self._proposed, None
        if start is None or start.task is not task:
            self.version += 1
        preferred = (start.device, *start.others) if start and start.task is task else ()
        task.graph.set_waiting(task, False)
        task.graph.work_by_kind[task.fastest_kind] -= task.shortest
        task.run, task.held = run, self._held_by(run, preferred)
        device = next((it for it in (*preferred[:1], *task.held) if it in task.held), None)
        task.is_stalled = device is None or task.durations[device] == np.inf
        if device is None or task.is_stalled:
            return
        task.device = device
        task.start = max(run.started + run.setup, task.data_at.item(device))
        self.busy[task.held] = True
        self.running[device] = task
        self.policy.started(task, device)

    def _held_by(self, run: Run, preferred: tuple[int, ...]) -> list[int]:
        """The core only counts plain CPUs, so they are named here: the preferred ones, or else the last idle ones."""
        held = self.devices.named_by(run)
        for site in run.sites:
            cpus = self.devices.of_site[self.devices.cpu_site.item(site)]
            idle = (cpu for cpu in reversed(cpus) if not self.busy[cpu] and cpu not in preferred)
            wanted = (cpu for cpu in preferred if cpu in cpus and not self.busy[cpu])
            held += islice(chain(wanted, idle), run.job.request.millicpus // MILLI)
        return held

    def ended(self, task: TaskNode, started: float, succeeded: bool) -> None:
        """An attempt has ended now. `started` is when it began to work, so that a delay is not taken for contention."""
        if task.device is not None and self.running.get(task.device) is task:
            del self.running[task.device]
            self.busy[task.held] = False
            task.start = started
            self.policy.ended(task, task.device, succeeded)
        self.version += task.is_stalled or not succeeded
        if succeeded:
            task.succeed(self.now)
            if not task.graph.unfinished:
                self.graphs.remove(task.graph)
        else:
            task.graph.work_by_kind[task.fastest_kind] += task.shortest
            task.is_stalled, task.device, task.run = True, None, None

    def set_waiting(self, task: TaskNode, is_waiting: bool) -> None:
        """The task's job has become ready to run, or has been held or cancelled."""
        self.version += task.is_stalled == is_waiting
        task.is_stalled = not is_waiting
        task.graph.set_waiting(task, is_waiting)
