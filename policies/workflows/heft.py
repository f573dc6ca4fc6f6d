"""HEFT (Topcuoglu, Hariri and Wu, 2002): plan by upward rank, inserting each task where it ends first."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from duetto.platform.core.placement import one_per_node
from duetto.platform.units import MILLI
from duetto.platform.workflows.device_table import Floats
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState, TaskStart, WorkflowPolicy
from duetto.policies.workflows.bookings import amounts_by_site

MOST_PAIRS, LEAST_TASKS = 40_000, 100
"""These bound a plan's tasks times devices, and so how long it holds up a service. Other tasks are planned later."""

REPLAN_SECONDS = 5.0
"""How long a plan is kept while other jobs run, whose starts and ends it could not foresee."""


class _PlannedTask(NamedTuple):
    start: float
    end: float
    task: TaskNode
    devices: tuple[int, ...]  # the main one first


class Heft(WorkflowPolicy):
    """Plans all unstarted tasks when a workflow arrives, least work first. Each device keeps its planned order."""

    def attach(self, state: PlanningState) -> None:
        super().attach(state)
        self._version, self._planned_at, self._saw_others = -1, 0.0, False
        self._queues: dict[int, deque[_PlannedTask]] = {}

    def choose(self) -> TaskStart | None:
        state = self.state
        self._saw_others |= bool(state.other_runs)
        is_old = self._saw_others and state.now >= self._planned_at + REPLAN_SECONDS
        if self._version != state.version or is_old or not any(self._queues.values()):
            self._version, self._planned_at, self._saw_others = state.version, state.now, bool(state.other_runs)
            self._queues = {device: deque(booked) for device, booked in _HeftPlan(state).by_device.items()}
        taken = {device for run, _ in state.other_runs for device in state.devices.named_by(run)}
        for device, queue in self._queues.items():
            if queue and queue[0].devices[0] == device and not (state.busy[device] or device in taken):
                _, _, task, devices = queue[0]
                if (
                    state.may_start(task)
                    and all(self._queues[each][0].task is task for each in devices)
                    and state.fits(task, task.request_on(device))[state.devices.site_of[device]]
                ):
                    for each in devices:
                        self._queues[each].popleft()
                    return TaskStart(task, device, devices[1:])
        return None


class _HeftPlan:
    """A plan for each device. It does not use `Timeline`, because HEFT inserts tasks into gaps between bookings."""

    def __init__(self, state: PlanningState) -> None:
        self._state = state
        self.by_device: dict[int, list[_PlannedTask]] = defaultdict(list)  # by device, in order of time
        self._busy_periods: dict[int, list[_PlannedTask]] = defaultdict(list)  # the same, with tasks that touch merged
        self._outputs: dict[TaskNode, tuple[float, int]] = {}  # when and where, for tasks that have not ended
        self._free_at = self._after_running_jobs()
        tasks = (task for graph in state.by_priority() for task in graph.by_rank if self._can_plan(task))
        for task in islice(tasks, max(LEAST_TASKS, MOST_PAIRS // state.devices.size)):
            self._plan(task)

    def _after_running_jobs(self) -> Floats:
        state, devices = self._state, self._state.devices
        free_at = np.full(devices.size, state.now)
        for device, task in state.running.items():
            free_at[task.held] = end = max(state.now, task.start + task.durations[device])
            self._outputs[task] = end, device
        for run, end in state.other_runs:
            held = devices.named_by(run)
            for site in run.sites:
                cpus = devices.of_site[devices.cpu_site[site]]
                held += sorted(cpus, key=lambda cpu: (free_at[cpu], -cpu))[: -(-run.job.request.millicpus // MILLI)]
            free_at[held] = np.maximum(free_at[held], end)
        return np.where(state.in_service, free_at, np.inf)

    def _can_plan(self, task: TaskNode) -> bool:
        if task.run or task.is_stalled:
            return False
        return all(parent.end < np.inf or parent in self._outputs for parent, _ in task.parents)

    def _data_at(self, task: TaskNode) -> Floats:
        times = np.zeros(self._state.devices.size)
        for parent, size in task.parents:
            end, device = self._outputs.get(parent, (parent.end, parent.device))
            times = np.maximum(times, end if device is None else end + self._state.devices.transfer(device, size))
        return times

    def _plan(self, task: TaskNode) -> None:
        earliest = np.maximum(self._data_at(task), self._free_at)
        bounds = earliest + task.durations
        best = _PlannedTask(np.inf, np.inf, task, ())
        for device in np.argsort(bounds, kind="stable").tolist():
            if bounds[device] == np.inf or (bounds[device], (device,)) > (best.end, best.devices):
                break
            planned = self._first_gap(task, device, earliest.item(device), bounds)
            best = min(best, planned, key=lambda it: (it.end, it.devices))
        for device in best.devices:
            booked = self.by_device[device]
            # It goes after equal times, so that tasks that take no time stay behind their parents.
            booked.insert(bisect_left(booked, True, key=lambda it: it[:2] > best[:2]), best)
            _merge(self._busy_periods[device], best)
            self._outputs[task] = best.end, best.devices[0]

    def _needs(self, task: TaskNode, device: int, bounds: Floats) -> list[tuple[Sequence[int], int]]:
        """Sets of devices, each with the number of them that the task needs if this is its main device."""
        devices, request = self._state.devices, task.request_on(device)
        sites = [devices.site_of.item(device)]
        if request.nodes > 1:
            by_end = devices.site_of[np.argsort(bounds, kind="stable")]
            sites = one_per_node(devices.sites, [*sites, *by_end[task.sites[request][by_end]].tolist()])[
                : request.nodes
            ]
        needs: list[tuple[Sequence[int], int]] = [((device,), 1)]
        for member in sites:
            for site, amount in amounts_by_site(self._state, request, member):
                if count := amount // MILLI - (device in devices.of_site[site]):
                    needs.append(([each for each in reversed(devices.of_site[site]) if each != device], count))
        return needs

    def _first_gap(self, task: TaskNode, device: int, start: float, bounds: Floats) -> _PlannedTask:
        needs, seconds = self._needs(task, device, bounds), task.durations.item(device)
        taken = self._busy_periods if seconds else self.by_device  # A task that takes no time fits between any two.

        def blocked_until(each: int) -> float:
            booked = taken.get(each, ())
            at = _first_ending_after(booked, start)
            clash = booked[at].end if at < len(booked) and booked[at].start < end else start
            return max(clash, self._free_at.item(each))

        while True:
            end = start + seconds + self._loading(task, device, start)
            chosen = tuple(each for pool, count in needs for each in sorted(pool, key=blocked_until)[:count])
            if (later := max(map(blocked_until, chosen))) <= start:
                return _PlannedTask(start, end, task, chosen)
            start = later

    def _loading(self, task: TaskNode, device: int, start: float) -> float:
        if not task.bitstream or device not in self._state.bitstreams:
            return 0.0
        booked = self.by_device.get(device, [])
        before = _first_ending_after(booked, start)
        loaded = booked[before - 1].task.bitstream if before else self._state.bitstreams[device]
        return 0.0 if loaded == task.bitstream else self._state.devices.reconfiguration[device]


def _merge(periods: list[_PlannedTask], new: _PlannedTask) -> None:
    first = bisect_left(periods, True, key=lambda it: it.end >= new.start)
    last = bisect_left(periods, True, key=lambda it: it.start > new.end)
    touching = [new, *periods[first:last]]
    periods[first:last] = [new._replace(start=min(it.start for it in touching), end=max(it.end for it in touching))]


def _first_ending_after(booked: Sequence[_PlannedTask], time: float) -> int:
    return bisect_left(booked, True, key=lambda planned: planned.end > time)
