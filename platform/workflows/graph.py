"""A workflow prepared for one cluster: each task's job, expected times, ranks and progress."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from msgspec import structs

from duetto.platform.core.jobs import Job, Request, Run
from duetto.platform.errors import InputError
from duetto.platform.workflows.device_table import DeviceTable, Flags, Floats
from duetto.platform.workflows.spec import KINDS, Task, Workflow
from duetto.platform.workflows.task_requests import describe_needs, requests_of, seconds_by_class

_LEAST_ESTIMATE = 1e-3
_MOST_SPEED_UP = 1000.0


class TaskNode:
    """A task in a graph. It becomes a job of the core when its parents have succeeded."""

    def __init__(self, graph: "TaskGraph", spec: Task, position: int, refusals: Mapping[Request, str]) -> None:
        self.graph = graph
        self.spec = spec
        self.position = position  # parents come first
        self.kernel = spec.kernel or f"{graph.name}/{spec.name}"
        self.bitstream = spec.fpga.bitstream if spec.fpga else None
        requests = requests_of(spec)
        self.use_requests(request for request in requests if request not in refusals)
        if not self.requests:
            causes = "; ".join(dict.fromkeys(refusals[request] for request in requests if request in refusals))
            raise InputError(f"no device can run task {spec.name!r}: {causes or f'it needs {describe_needs(spec)}'}")
        self.shortest = min(self.seconds)
        self.fastest_kind = KINDS.index(self.requests[0].kind)
        # Tasks of one group are fastest on the same classes of site, and can run on the same ones.
        self.group = tuple((seconds == self.shortest) + (seconds < math.inf) for seconds in self.seconds)
        self.parents: list[tuple[TaskNode, int]] = []  # with the bytes on the edge
        self.children: list[tuple[TaskNode, int]] = []
        self.upward_rank = 0.0  # as in HEFT: the longest path from its start to the workflow's end, at mean times
        self.path_length = 0.0  # the same at the shortest times, with half of the transfers avoided

        self.unfinished_parents = 0
        self.job: Job | None = None
        self.is_waiting = False  # the core would let its job start
        self.is_stalled = False  # its job is held, has failed, or runs where no policy follows it
        self.run: Run | None = None
        self.device: int | None = None  # the main one of its latest run, where it contends and leaves its output
        self.held: list[int] = []  # all the devices and CPUs of that run
        self.start = math.inf
        self.end = math.inf

    def use_requests(self, requests: Iterable[Request]) -> None:
        """Keeps those that some site can hold, fastest first, each naming the models on which the task can run."""
        devices, usable = self.graph.devices, []
        self.seconds = [math.inf] * len(devices.classes)  # by class of site
        self.request_of: list[Request | None] = [None] * len(devices.classes)
        for request in requests:
            seconds = seconds_by_class(self.spec, request, devices)
            classes = [index for index, each in enumerate(seconds) if each < math.inf]
            variant = getattr(self.spec, request.kind)
            if not request.models and (request.cpu_units or (variant.estimates and variant.estimate is None)):
                request = structs.replace(request, models=tuple(sorted({devices.classes[n].model for n in classes})))
            for index in classes:
                self.seconds[index], self.request_of[index] = seconds[index], request
            if classes:
                usable.append((min(seconds), request))
        self.requests = [request for _, request in sorted(usable, key=lambda pair: pair[0])]
        self._drop_arrays()

    def new_job(self, job_id: int, now: float) -> Job:
        """Its estimate and speeds let the core, and the queue's policy, foresee its end on any of its devices."""
        able = [pair for pair in zip(self.graph.devices.classes, self.seconds, strict=True) if pair[1] < math.inf]
        on_cpus = (seconds * site.speed for site, seconds in able if site.field == "cpus")
        estimate = max(next(on_cpus, self.shortest), _LEAST_ESTIMATE)
        speeds = {
            site.model: min(max(estimate / max(seconds, _LEAST_ESTIMATE), 1 / _MOST_SPEED_UP), _MOST_SPEED_UP)
            for site, seconds in able
            if site.field != "cpus"
        }
        request = structs.replace(self.requests[0], alternatives=tuple(self.requests))
        if all(variant.estimate is None and not variant.estimates for variant in self.spec.variants.values()):
            return Job(job_id, request, now, name=self.spec.name)
        return Job(job_id, request, now, name=self.spec.name, estimate=estimate, speeds=tuple(sorted(speeds.items())))

    @cached_property
    def durations(self) -> Floats:
        """By device, with no contention. It is infinite where the task cannot run."""
        return np.array(self.seconds)[self.graph.devices.class_of]

    @cached_property
    def sites(self) -> dict[Request, Flags]:
        """The sites that suit each of its requests."""
        class_of = self.graph.devices.class_of_site
        return {request: np.array([each is request for each in self.request_of])[class_of] for request in self.requests}

    @cached_property
    def data_at(self) -> Floats:
        """When the inputs of this ready task are at each device. An output is sent as soon as it exists."""
        devices = self.graph.devices
        times = np.zeros(devices.size)
        for parent, size in self.parents:
            if size and parent.device is not None:
                np.maximum(times, parent.end + devices.transfer(parent.device, size), out=times)
        return times

    @cached_property
    def critical_child(self) -> "TaskNode | None":
        return max((child for child, _ in self.children), key=lambda child: child.path_length, default=None)

    def request_on(self, device: int) -> Request:
        request = self.request_of[self.graph.devices.class_of.item(device)]
        assert request is not None
        return request

    def sort_key(self) -> tuple[float, int]:
        return -self.upward_rank, self.position

    def _drop_arrays(self) -> None:
        for name in ("durations", "sites", "data_at"):
            vars(self).pop(name, None)

    def succeed(self, now: float) -> None:
        """Records its success, once. Children that have no other parent left are then due to become jobs."""
        if self.end < math.inf:
            return
        self.end = now
        self._drop_arrays()  # Otherwise they would use ever more memory in a long stream.
        self.graph.unfinished -= 1
        for child, _ in self.children:
            child.unfinished_parents -= 1
            if not child.unfinished_parents:
                self.graph.due.append(child)


class TaskGraph:
    """One run of a workflow."""

    def __init__(
        self, workflow: Workflow, devices: DeviceTable, arrival: float = 0.0, refusals: Mapping[Request, str] = {}
    ) -> None:
        """`refusals` says why each of some requests may not be used, as when a quota forbids it."""
        self.name = workflow.name
        self.devices = devices
        self.arrival = arrival
        self.tasks = [TaskNode(self, workflow.tasks[index], n, refusals) for n, index in enumerate(workflow.order())]
        self.by_name = {task.spec.name: task for task in self.tasks}
        self.work_by_kind = [0.0] * len(KINDS)  # of the tasks that have not started, each on its fastest device
        for task in self.tasks:
            for name, size in workflow.edges[task.spec.name].items():
                task.parents.append((self.by_name[name], size))
                self.by_name[name].children.append((task, size))
            task.unfinished_parents = len(task.parents)
            self.work_by_kind[task.fastest_kind] += task.shortest
        self.mean_route = devices.mean_route(np.any(list({task.group for task in self.tasks}), axis=0))
        self._rank()
        self.by_rank = sorted(self.tasks, key=TaskNode.sort_key)
        self.mean_task_seconds = self.work / len(self.tasks)
        self.unfinished = len(self.tasks)
        self.due = deque(task for task in self.by_rank if not task.parents)  # ready, but not yet jobs
        self.waiting: dict[tuple[int, ...], list[TaskNode]] = {}  # by group, highest rank first

    @property
    def work(self) -> float:
        return sum(self.work_by_kind)

    def _rank(self) -> None:
        for task in reversed(self.tasks):
            able = [pair for pair in zip(task.seconds, self.devices.class_size, strict=True) if pair[0] < math.inf]
            mean = sum(seconds * count for seconds, count in able) / sum(count for _, count in able)
            edges = [(child, self.mean_route.seconds(size) if size else 0) for child, size in task.children]
            task.upward_rank = mean + max((child.upward_rank + transfer for child, transfer in edges), default=0)
            task.path_length = task.shortest + max((it.path_length + transfer / 2 for it, transfer in edges), default=0)

    def skip(self, states: Mapping[str, str]) -> None:
        """Takes up a run that began earlier. `states` has those tasks that have had a job, or need none."""
        for name, state in states.items():
            task = self.by_name[name]
            task.is_stalled = True
            if state == "succeeded":
                task.succeed(self.arrival)
                self.work_by_kind[task.fastest_kind] -= task.shortest
        self.due = deque(sorted((task for task in self.due if task.spec.name not in states), key=TaskNode.sort_key))

    def set_waiting(self, task: TaskNode, is_waiting: bool) -> None:
        if is_waiting and not task.is_waiting:
            insort(self.waiting.setdefault(task.group, []), task, key=TaskNode.sort_key)
        elif task.is_waiting and not is_waiting:
            tasks = self.waiting[task.group]
            del tasks[bisect_left(tasks, task.sort_key(), key=TaskNode.sort_key)]
            if not tasks:
                del self.waiting[task.group]
        task.is_waiting = is_waiting
