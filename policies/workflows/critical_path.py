"""The hand-written rule `critical-path`, which weighs each task by how much its delay would delay its workflow."""

import math
from functools import cached_property

import numpy as np

from duetto.platform.workflows.device_table import Floats
from duetto.platform.workflows.graph import TaskGraph, TaskNode
from duetto.platform.workflows.planning import PlanningState, TaskStart
from duetto.policies.workflows.belief import Belief
from duetto.policies.workflows.bookings import TaskBookings, TaskForecast, shortlist
from duetto.policies.workflows.earliest_finish import BeliefPolicy

USUAL_SLOWDOWN = 1.2
PATH_TOLERANCE = 0.09  # Paths within this share of a workflow's remaining time may yet prove to be its longest.
LEAST_CRITICALITY = 0.06
BACKLOG_WEIGHT = 1.6
DEADLINE_WEIGHT = 0.6  # of a workflow's expected end, against a task's own path, in the order of tasks
SCARCITY_PRICE = 0.15  # of a second on a device that other tasks are waiting for
MOST_UPCOMING = 3  # tasks that may reserve a device before they are ready


class CriticalPaths:
    """When each workflow could end, given its longest path and smaller workflows' work, and which tasks delay it."""

    def __init__(self, state: PlanningState, belief: Belief, waiting: list[TaskNode]) -> None:
        self.free_in: Floats = belief.free_in()
        free_in = self.free_in.tolist()
        paths = {task: free_in[device] + task.path_length - task.shortest for device, task in state.running.items()}
        paths |= {task: task.path_length + (USUAL_SLOWDOWN - 1) * task.shortest for task in waiting}
        longest = {
            graph: max((tasks[0].path_length for tasks in graph.waiting.values()), default=0.0)
            for graph in state.graphs
        }
        for task, path in paths.items():
            if path > longest[task.graph]:
                longest[task.graph] = path

        graphs, kind_count = state.by_priority(), state.devices.kind_count
        self.backlog: Floats = np.maximum(0, np.cumsum([graph.work_by_kind for graph in graphs], axis=0)) / kind_count
        self.place = {graph: place for place, graph in enumerate(graphs)}
        due_in = np.array([longest[graph] for graph in graphs]) + BACKLOG_WEIGHT * self.backlog.max(axis=1) + 1e-12
        self.due_in: dict[TaskGraph, float] = dict(zip(graphs, due_in.tolist(), strict=True))
        self.scarcity: Floats = (self.backlog / due_in[:, None]).sum(axis=0) / kind_count  # by kind of device

        # A soft maximum gives each path its share in delaying its workflow.
        weights = {
            task: math.exp((path - longest[task.graph]) / (PATH_TOLERANCE * self.due_in[task.graph]))
            for task, path in paths.items()
        }
        totals = dict.fromkeys(graphs, 0.0)
        for task, weight in weights.items():
            totals[task.graph] += weight
        self.criticality = {
            task: LEAST_CRITICALITY + weight / max(1.0, totals[task.graph]) for task, weight in weights.items()
        }
        self.upcoming = self._find_upcoming(state, free_in)

    def slack(self, task: TaskNode) -> float:
        """How long the task can wait without moving its workflow's expected end."""
        return self.due_in[task.graph] - task.path_length

    def sort_key(self, task: TaskNode) -> float:
        return DEADLINE_WEIGHT * self.due_in[task.graph] - task.path_length - self.upcoming.get(task, 0.0)

    def _find_upcoming(self, state: PlanningState, free_in: list[float]) -> dict[TaskNode, float]:
        """The most critical tasks whose parents have all started, with the seconds until they are ready."""
        parents: dict[TaskNode, list[int]] = {}
        for device, task in state.running.items():
            if child := task.critical_child:
                parents.setdefault(child, []).append(device)
        upcoming = {}
        for child, devices in parents.items():
            unstarted = (parent.device is None and parent.end == math.inf for parent, _ in child.parents)
            if child.unfinished_parents <= len(state.running) and not any(unstarted):
                upcoming[child] = max(free_in[device] for device in devices)
                self.criticality[child] = min(1.0, sum(self.criticality[state.running[it]] for it in devices))
        most_critical = sorted(upcoming, key=self.criticality.__getitem__, reverse=True)[:MOST_UPCOMING]
        return {task: upcoming[task] for task in most_critical}


class WeightedForecast(TaskForecast):
    """A neighbour counts only until it ends, weighted by its criticality. Upcoming tasks are forecast too."""

    def __init__(self, state: PlanningState, belief: Belief, waiting: list[TaskNode]) -> None:
        self.paths = paths = CriticalPaths(state, belief, waiting)
        super().__init__(state, belief, sorted([*waiting, *paths.upcoming], key=paths.sort_key), paths.free_in)
        self.criticality: Floats = np.array([paths.criticality[task] for task in self.tasks])
        scarcity = paths.scarcity[state.devices.kind_of] * state.devices.relative_speed
        self.surcharge: Floats = (self.imposed_delay + SCARCITY_PRICE * scarcity) / self.criticality[:, None]

    def book(self, further: int = 0) -> TaskBookings:
        return TaskBookings(self, self.surcharge, self.criticality.tolist(), further)

    def data_at(self, task: TaskNode) -> Floats:
        if task in self.paths.upcoming:
            return np.full(self.state.devices.size, self.state.now + self.paths.upcoming[task])
        return task.data_at

    @cached_property
    def _overlap(self) -> Floats:
        """The share of each task's time for which each device's present task would still run."""
        seconds = USUAL_SLOWDOWN * np.array([task.shortest for task in self.tasks]) + 1e-9
        return np.asarray(np.minimum(1, self.paths.free_in / seconds[:, None]))

    def _of_neighbours(self, amounts: Floats) -> Floats:
        """Sums amounts, by device and kind, over the other devices on each resource. Gives [tasks, devices, kinds]."""
        devices = self.state.devices
        each = self._overlap[:, :, None] * amounts
        cells = devices.resources_of + len(devices.share) * np.arange(len(each))[:, None, None]
        return np.asarray(np.bincount(cells.ravel(), each.ravel())[cells] - each)

    def interference(self) -> Floats:
        devices, belief = self.state.devices, self.belief
        return devices.interference(belief.background[devices.resources_of] + self._of_neighbours(belief.own_demand()))

    @cached_property
    def imposed_delay(self) -> Floats:
        """The seconds that each start would cost the running tasks' workflows, for each second that it runs."""
        state, weights = self.state, np.zeros((self.state.devices.size, 1))
        weights[list(state.running), 0] = [self.paths.criticality[task] for task in state.running.values()]
        delays = self._of_neighbours(weights * self.sensitivity()) * state.devices.share_of
        return np.asarray((delays @ self.belief.loads(self.rows)[:, :, None])[:, :, 0])


class CriticalPath(BeliefPolicy):
    """A task goes where its own end, and the delay to its neighbours, cost least when weighted by criticality."""

    def choose(self) -> TaskStart | None:
        waiting = shortlist(self.state)
        return WeightedForecast(self.state, self.belief, waiting).book().first if waiting else None
