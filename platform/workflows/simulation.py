"""Runs workflows through the scheduling core on a simulated cluster, where tasks slow each other down."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import count
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from duetto.platform.core.events import Finished, Start, Submitted, Tick
from duetto.platform.core.jobs import Outcome, Run
from duetto.platform.hardware import Links
from duetto.platform.simulation.event_loop import Simulator
from duetto.platform.topology import Topology
from duetto.platform.workflows.contention import BACKGROUND_TICK, REPORT_PERIOD, SimulatedContention
from duetto.platform.workflows.device_table import DeviceTable, Floats
from duetto.platform.workflows.dispatcher import TaskDispatcher
from duetto.platform.workflows.graph import TaskGraph, TaskNode
from duetto.platform.workflows.planning import PlanningState, WorkflowPolicy
from duetto.platform.workflows.spec import Workflow

MAX_BACKGROUND_TICKS = 5000
"""The background load changes more slowly in a very long run, so that a run's cost follows its number of tasks."""


class WorkflowArrival(NamedTuple):
    time: float
    workflow: Workflow


class WorkflowScenario(NamedTuple):
    """All that a simulation needs but the policy."""

    arrivals: Sequence[WorkflowArrival]
    topology: Topology
    seed: int = 0  # draws the contention and the errors of the estimates
    time_noise: float = 0.0  # the deviation of log(true time / estimate)


class WorkflowSimulation(Simulator):
    """After `run`, each task of `graphs` has its devices, start and end."""

    def __init__(
        self,
        scenario: WorkflowScenario,
        policy: WorkflowPolicy,
        contention: Callable[[DeviceTable, int], SimulatedContention] = SimulatedContention,
    ) -> None:
        arrivals, topology, seed, time_noise = scenario
        self._dispatcher = TaskDispatcher()
        super().__init__(topology, self._dispatcher)
        core = self.core
        devices = DeviceTable(core.view.sites, Links(topology.links, topology.bandwidth))
        self._true_devices = DeviceTable.of(topology)  # The core's nodes have lost their hidden speeds and loads.
        self.contention = contention(self._true_devices, seed)
        self.state = PlanningState(core.view, devices, policy, self.contention)
        self._dispatcher.states.append(self.state)

        self.graphs = [TaskGraph(workflow, devices, time) for time, workflow in sorted(arrivals, key=itemgetter(0))]
        self._time_factors: dict[TaskGraph, Floats] = {}
        for number, graph in enumerate(self.graphs):
            random = np.random.default_rng([seed, number, 1])
            self._time_factors[graph] = random.lognormal(0, time_noise, len(graph.tasks))
            for task in graph.tasks if devices.resources else ():
                self.contention.intensity(task.kernel)  # They are drawn now, so that every policy gets the same ones.
        self._arriving = deque(self.graphs)
        self._job_ids = count(1)
        self._tasks: dict[int, TaskNode] = {}  # by job, until it starts

        # These are by main device. The ends hold as long as the slowdowns do.
        self.starts: Floats = np.zeros(devices.size)
        self.ends: Floats = np.full(devices.size, np.inf)
        self._slowdowns: Floats = np.ones(devices.size)
        horizon = self.graphs[-1].arrival + sum(graph.work for graph in self.graphs)
        self._tick = max(BACKGROUND_TICK, horizon / MAX_BACKGROUND_TICKS) if self.contention.has_background else np.inf
        self._next_tick = self._tick
        self._next_report = 0.0

    def run(self) -> "WorkflowSimulation":
        while self.advance():
            self.decide()
        return self

    def _next_event(self) -> float:
        event = min(float(self.ends.min()), self._arriving[0].arrival if self._arriving else np.inf)
        return min(event, self._next_tick) if event < np.inf else event

    def _is_over(self) -> bool:
        return not self.state.graphs

    def _why_stuck(self) -> str:
        return "the policy waits although nothing is running"

    def _apply_events(self, now: float) -> None:
        core, state, contention = self.core, self.state, self.contention
        core.apply(Tick(now))
        for device in np.flatnonzero(self.ends <= now).tolist():
            task = state.running[device]
            assert task.run is not None
            self.ends[device] = np.inf
            contention.occupy(device, None)
            core.apply(Finished(now, task.run.job.id, task.run.attempt, Outcome.SUCCEEDED, seconds=now - task.start))
            task.start = self.starts.item(device)  # The core has computed it from the length, with rounding errors.
        if now >= self._next_tick:
            contention.advance_background(self._tick)
            self._next_tick += self._tick
        while self._arriving and self._arriving[0].arrival <= now:
            state.add(self._arriving.popleft())
        if now >= self._next_report:
            self._next_report = now + REPORT_PERIOD
            for node in contention.layouts:
                state.policy.observe(node, contention.report(node))

    def decide(self) -> None:
        """The tasks that have become ready are submitted first. Each start or end then moves its neighbours' ends."""
        core, state = self.core, self.state
        for graph in state.graphs:
            while graph.due:
                task = graph.due.popleft()
                job = task.new_job(next(self._job_ids), state.now)
                core.apply(Submitted(state.now, job))
                self._dispatcher.link(state, task, job)
                self._tasks[job.id] = task
        core.decide()
        self._carry_out()
        if state.devices.resources:
            slowdowns = self.contention.slowdowns()
            since = np.maximum(self.starts, state.now)
            self.ends = since + (self.ends - since) * (slowdowns / self._slowdowns)
            self._slowdowns = slowdowns

    def _carry_out(self) -> None:
        for command in self.core.commands():
            if isinstance(command, Start):
                self._start(self._tasks.pop(command.run.job.id), command.run)

    def _start(self, task: TaskNode, run: Run) -> None:
        """The task holds its devices from now, and begins to work when it has its data and its bitstream."""
        devices, device = self._true_devices, task.device
        assert device is not None
        seconds = max(
            task.seconds[devices.class_of_site[site]] / devices.sites[site].node.hidden_speed for site in run.sites
        )
        self.starts[device] = task.start
        self.ends[device] = task.start + seconds * self._time_factors[task.graph][task.position]
        self._slowdowns[device] = 1
        if devices.resources:
            self.contention.occupy(device, task.kernel)

    @property
    def completion_times(self) -> list[float]:
        """The time from each workflow's arrival to its end."""
        return [max(task.end for task in graph.tasks) - graph.arrival for graph in self.graphs]

    @property
    def mean_completion_time(self) -> float:
        return fmean(self.completion_times)

    def summary(self) -> dict[str, Any]:
        """JSON data. A task's `workflow` is an index into `workflows`, and devices are numbered within their kind."""
        tasks = [self._describe(task, number) for number, graph in enumerate(self.graphs) for task in graph.tasks]
        return {
            "makespan": max(task["end"] for task in tasks),
            "mean_completion_time": self.mean_completion_time,
            "tasks_by_model": dict(Counter(task["model"] for task in tasks)),
            "workflows": [
                {"name": graph.name, "arrival": graph.arrival, "completion_time": seconds}
                for graph, seconds in zip(self.graphs, self.completion_times, strict=True)
            ],
            "tasks": sorted(tasks, key=itemgetter("start")),
        }

    def _describe(self, task: TaskNode, workflow: int) -> dict[str, Any]:
        devices, allocation = self.state.devices, dict[str, dict[str, list[int]]]()
        assert task.device is not None
        for device in sorted(task.held):
            node, field = devices.nodes[devices.node_of[device]], devices.classes[devices.class_of[device]].field
            allocation.setdefault(node.name, {}).setdefault(field, []).append(devices.numbers[device])
        site = devices.sites[devices.site_of[task.device]]
        return {
            "id": task.spec.name,
            "workflow": workflow,
            "kernel": task.spec.kernel or task.spec.name,
            "node": site.node.name,
            "kind": site.kind,
            "model": site.model,
            "devices": allocation[site.node.name][devices.classes[devices.class_of[task.device]].field],
            "allocation": allocation,
            "start": task.start,
            "end": task.end,
        }
