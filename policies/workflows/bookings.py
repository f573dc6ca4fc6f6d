"""What the list schedulers share: the most urgent waiting tasks, a forecast for each, and their bookings."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duetto.platform.core.jobs import Request, Run
from duetto.platform.units import MILLI
from duetto.platform.workflows.device_table import Flags, Floats
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState, TaskStart
from duetto.policies.heuristics.timeline import Timeline
from duetto.policies.workflows.belief import Belief

TASKS_PER_GROUP = 12
"""So many waiting tasks of each group are looked at, so a decision's cost does not grow with the backlog."""

OVERLAP_COST = 0.3
"""The share of its overlap with a reservation that a task pays for, since the reserving task may go elsewhere."""

_MOMENT = 1e-12  # What is held now comes free no sooner than this, so among equals a free device comes first.


def shortlist(state: PlanningState, by_arrival: bool = False) -> list[TaskNode]:
    """Waiting tasks in order of priority, or none if the cluster has room for none of them."""
    tasks: list[TaskNode] = []
    taken: dict[tuple[int, ...], int] = {}
    for graph in state.graphs if by_arrival else state.by_priority():
        first = len(tasks)
        for group, waiting in graph.waiting.items():
            if room := TASKS_PER_GROUP - taken.get(group, 0):
                head = list(filter(state.may_start, waiting[:TASKS_PER_GROUP]))[:room]
                taken[group] = taken.get(group, 0) + len(head)
                tasks += head
        if len(graph.waiting) > 1:
            tasks[first:] = sorted(tasks[first:], key=TaskNode.sort_key)
    return tasks if any(state.view.any_room(request) for task in tasks for request in task.requests) else []


def amounts_by_site(state: PlanningState, request: Request, site: int) -> list[tuple[int, int]]:
    """What one member of a job holds: its main devices and, if those are not plain CPUs, its CPUs too."""
    cpu_site = state.devices.cpu_site.item(site)
    return [(site, request.amount)] if site == cpu_site else [(site, request.amount), (cpu_site, request.millicpus)]


def with_other_runs(state: PlanningState, free_in: Floats) -> Floats:
    """`free_in` with the devices that other jobs hold, and those of nodes that are out of service."""
    free_in = np.where(state.in_service, np.maximum(free_in, _MOMENT * state.busy), np.inf)
    for run, end in state.other_runs:
        for device in state.devices.named_by(run):
            free_in[device] = max(free_in[device], end - state.now, _MOMENT)
    return free_in


class TaskForecast:
    """How a belief expects some tasks to run on every device. Arrays are [tasks, devices], and times count from now."""

    def __init__(self, state: PlanningState, belief: Belief, tasks: list[TaskNode], free_in: Floats) -> None:
        self.state, self.belief, self.tasks = state, belief, tasks
        self.own_free_in = free_in
        self.rows = [belief.row(task.kernel) for task in tasks]
        factors = 1 + belief.intensities[self.rows][:, None, :] * self.interference()
        self.slowdown: Floats = factors[:, :, 0] * factors[:, :, 1] * factors[:, :, 2]
        self.undisturbed: Floats = np.array([task.durations for task in tasks])
        self.seconds: Floats = self.undisturbed * self.slowdown
        self.data_in: Floats = np.array([self.data_at(task) for task in tasks]) - state.now

    def data_at(self, task: TaskNode) -> Floats:
        return task.data_at

    def interference(self) -> Floats:
        """The interference that a task would suffer on each device, by kind of resource."""
        return self.belief.interference()

    def sensitivity(self) -> Floats:
        """Per device and kind of resource, the share by which its task slows for each share that others add."""
        devices, belief = self.state.devices, self.belief
        intensities, interference = belief.intensities[belief.row_on], belief.interference()
        room = np.minimum(1, 3 * (1 - interference / np.maximum(devices.severity_of, 1e-9)))
        slope = intensities * devices.severity_of / devices.saturation_of
        return np.asarray(slope / (1 + intensities * interference) * room)

    @cached_property
    def imposed_delay(self) -> Floats:
        """The seconds that each start would cost the running tasks, for each second that they overlap."""
        devices, sensitivity = self.state.devices, self.sensitivity()
        neighbours = devices.total(sensitivity)[devices.resources_of] - sensitivity
        return self.belief.loads(self.rows) @ (neighbours * devices.share_of).T


class TaskBookings:
    """Each task in turn takes the device where it costs least, until one starts now and `further` more are booked.

    The cost is the wait, plus 1 + `surcharge` for each second of running. A task that is not ready only reserves its
    device, and later tasks pay for overlapping a reservation in proportion to the two tasks' `weights`.
    Arrays have a row for each task that was booked.
    """

    def __init__(
        self, forecast: TaskForecast, surcharge: Floats | float = 0.0, weights: Sequence[float] = (), further: int = 0
    ) -> None:
        self._state = state = forecast.state
        devices, loaded = state.devices, dict(state.bitstreams)
        self._free_in = with_other_runs(state, forecast.own_free_in)
        self._idle: Flags = self._free_in <= 0
        self._timeline = self._running_jobs(forecast.own_free_in)
        reserved: dict[int, tuple[float, float, float]] = {}  # by device: from, until, and the task's weight
        costs = forecast.seconds * (1 + surcharge)
        starts, waits, allowed = np.empty_like(costs), np.empty_like(costs), np.zeros(costs.shape, bool)
        self.first: TaskStart | None = None  # the first task that is booked for now
        last = len(costs)
        for index, task in enumerate(forecast.tasks):
            start, cost, seconds = starts[index], costs[index], forecast.seconds[index]
            start[:], allowed[index] = self._availability(task)
            waits[index] = start
            for device, bitstream in loaded.items() if task.bitstream else ():
                if bitstream != task.bitstream:
                    start[device] += devices.reconfiguration[device]
            np.maximum(start, forecast.data_in[index], out=start)
            for device, (since, until, weight) in reserved.items():
                if (begin := start[device]) < until:
                    cost[device] += max(0.0, begin + seconds[device] - since) * OVERLAP_COST * weight / weights[index]
            cost += start
            device = int((cost + _MOMENT * (waits[index] > 0)).argmin())
            if cost[device] == np.inf:
                continue
            end = max(start.item(device) + seconds.item(device), _MOMENT)
            if not task.is_waiting:
                reserved.setdefault(device, (start[device], end, weights[index]))
                continue
            if self.first is None and waits[index, device] <= 0:
                self.first, last = TaskStart(task, device), index + further
            if index >= last:
                break
            self._book(task, device, waits.item(index, device), end)
            if task.bitstream and device in loaded:
                loaded[device] = task.bitstream
        self.starts: Floats = starts[: index + 1]
        self.costs: Floats = costs[: index + 1]
        self.allowed: Flags = allowed[: index + 1]  # where the core would start each task now
        self.must_wait: Flags = waits[: index + 1] > 0  # for running jobs, or for the tasks booked before it

    def _running_jobs(self, free_in: Floats) -> Timeline:
        state = self._state
        runs: list[tuple[Run, float]] = [(run, end - state.now) for run, end in state.other_runs]
        runs += [(task.run, free_in.item(device)) for device, task in state.running.items() if task.run]
        self._next_end = max(min((end for _, end in runs), default=np.inf), _MOMENT)
        rows = [
            (site, max(end, _MOMENT), amount)
            for run, end in runs
            for main in run.sites
            for site, amount in amounts_by_site(state, run.job.request, main)
        ]
        sites, ends, amounts = np.array(rows).reshape(-1, 3).T
        return Timeline(0.0, state.view.free, sites.astype(np.int64), ends, amounts.astype(np.int64))

    def _ready(self, task: TaskNode, request: Request) -> Floats:
        """When each site has the devices and the CPUs for one member."""
        ready = self._timeline.ready(request.amount)
        if request.kind != "cpu" or request.cpu_units:
            ready = np.maximum(ready, self._timeline.ready(request.millicpus)[self._state.devices.cpu_site])
        return np.where(task.sites[request], ready, np.inf)

    def _availability(self, task: TaskNode) -> tuple[Floats, Flags]:
        """By device: when the task could have all that it needs there, and whether the core would start it now."""
        site_of = self._state.devices.site_of
        sites = len(self._state.devices.sites)
        soonest, fits = np.full(sites, np.inf), np.zeros(sites, bool)
        for request in task.requests:
            ready = self._ready(task, request)
            if request.nodes > 1:
                ready = np.maximum(ready, np.sort(ready)[request.nodes - 1])
            soonest = np.minimum(soonest, ready)
            if task.is_waiting:
                fits |= self._state.fits(task, request)
        if task.is_waiting:  # Memory, a quota or a reservation may be in the way, at least until some job ends.
            soonest = np.maximum(soonest, np.where(fits, 0, self._next_end))
        return np.maximum(soonest[site_of], self._free_in), fits[site_of] & self._idle

    def _book(self, task: TaskNode, device: int, begin: float, end: float) -> None:
        """The timeline fills no gaps, so a task that waits for one device does not take what is free meanwhile."""
        request, main = task.request_on(device), self._state.devices.site_of.item(device)
        self._free_in[device] = end
        members = [main]
        if request.nodes > 1:
            others = np.argsort(self._ready(task, request), kind="stable").tolist()
            members += [site for site in others if site != main][: request.nodes - 1]
        for member in members:
            for site, amount in amounts_by_site(self._state, request, member):
                is_several = site == member and (amount > MILLI or request.nodes > 1)
                if is_several or self._timeline.site(site).ready(amount) >= begin:
                    self._timeline.book(site, amount, end)
