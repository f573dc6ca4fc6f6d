"""A workflow prepared for one machine: expected times, ranks, and the progress of each task."""

import math
from bisect import insort
from functools import cached_property

import numpy as np

from duetto.platform.errors import InputError
from duetto.platform.units import format_size
from duetto.platform.workflows.machine import Design, Floats, Machine
from duetto.platform.workflows.spec import KINDS, Task, Workflow

DEFAULT_ESTIMATE = 60.0
"""Seconds on a CPU, for a task with no estimate at all."""

DEFAULT_SPEED_UP = {"cpu": 1.0, "gpu": 4.0, "fpga": 4.0}
"""Fills in a variant's missing estimate from another's."""


class Step:
    """A task in a graph."""

    def __init__(self, graph: "Graph", task: Task, position: int) -> None:
        machine = graph.machine
        self.graph = graph
        self.task = task
        self.position = position  # parents come first
        self.kernel = task.kernel or f"{graph.name}/{task.name}"
        self.bitstream = task.fpga.bitstream if task.fpga else None
        self.seconds = [_expected_seconds(task, design) for design in machine.designs]
        self.shortest = min(self.seconds, default=math.inf)
        if self.shortest == math.inf:
            raise InputError(f"no device can run task {task.name!r}: it needs {_needs(task)}")
        self.group = tuple(0 if s == self.shortest else 1 if s < math.inf else 2 for s in self.seconds)
        self.favourite = KINDS.index(machine.designs[self.group.index(0)].kind)
        self.parents: list[tuple[Step, int]] = []  # with the bytes on the edge
        self.children: list[tuple[Step, int]] = []
        self.rank = 0.0  # HEFT's upward rank: the longest path to the end, at mean times
        self.tail = 0.0  # the same at shortest times, with half of the transfers avoided
        self.missing = 0  # parents that have not ended
        self.withheld = False  # it has failed, or it runs where no policy follows it
        self.unit: int | None = None
        self.start = math.inf
        self.end = math.inf

    @cached_property
    def durations(self) -> Floats:
        """Per unit, undisturbed; infinite where it cannot run."""
        machine = self.graph.machine
        seconds: Floats = np.array(self.seconds)[machine.design_of]
        return seconds + machine.latest_in_span(np.zeros(machine.size), self.cpus)

    @cached_property
    def data_at(self) -> Floats:
        """When the inputs of this ready task are at each unit. An output sets off as soon as it exists."""
        machine = self.graph.machine
        times = np.zeros(machine.size)
        for parent, size in self.parents:
            if size and parent.unit is not None:
                np.maximum(times, parent.end + machine.transfer(parent.unit, size), out=times)
        return times

    @cached_property
    def heir(self) -> "Step | None":
        """The child with the longest path ahead."""
        return max((child for child, _ in self.children), key=lambda child: child.tail, default=None)

    @property
    def cpus(self) -> int:
        return self.task.cpus

    def urgency(self) -> tuple[float, int]:
        return -self.rank, self.position


class Graph:
    """One run of a workflow."""

    def __init__(self, workflow: Workflow, machine: Machine, arrival: float = 0.0) -> None:
        self.name = workflow.name
        self.machine = machine
        self.arrival = arrival
        self.steps = [Step(self, workflow.tasks[index], position) for position, index in enumerate(workflow.order())]
        self.by_name = {step.task.name: step for step in self.steps}
        for step in self.steps:
            for name in step.task.parents:
                parent = self.by_name[name]
                size = step.task.bytes_from(parent.task)
                step.parents.append((parent, size))
                parent.children.append((step, size))
            step.missing = len(step.parents)
        self._rank()
        self.unfinished = len(self.steps)
        self.work_by_kind = [0.0] * len(KINDS)  # of the tasks that have not started, each on its fastest unit
        for step in self.steps:
            self.work_by_kind[step.favourite] += step.shortest
        self.typical = self.work / len(self.steps)
        self.ready: dict[tuple[int, ...], list[Step]] = {}  # by the designs that suit them, most urgent first

    @property
    def work(self) -> float:
        return sum(self.work_by_kind)

    def _rank(self) -> None:
        latency, per_byte = self.machine.mean_route
        counts = self.machine.design_count.tolist()
        for step in reversed(self.steps):
            able = [(seconds, count) for seconds, count in zip(step.seconds, counts, strict=True) if seconds < math.inf]
            mean = sum(seconds * count for seconds, count in able) / sum(count for _, count in able)
            edges = [(child, latency + size * per_byte if size else 0) for child, size in step.children]
            step.rank = mean + max((child.rank + transfer for child, transfer in edges), default=0)
            step.tail = step.shortest + max((child.tail + transfer / 2 for child, transfer in edges), default=0)

    def complete(self, step: Step, end: float) -> list[Step]:
        """Record a task's success; returns the children that it makes ready."""
        step.end = end
        for by_unit in ("durations", "data_at"):  # these would add up over a long stream
            vars(step).pop(by_unit, None)
        self.unfinished -= 1
        for child, _ in step.children:
            child.missing -= 1
        return [child for child, _ in step.children if not child.missing and not child.withheld]

    def offer(self, step: Step) -> None:
        insort(self.ready.setdefault(step.group, []), step, key=Step.urgency)

    def withdraw(self, step: Step) -> None:
        self.ready[step.group].remove(step)
        if not self.ready[step.group]:
            del self.ready[step.group]


def _expected_seconds(task: Task, design: Design) -> float:
    variant = getattr(task, design.kind)
    too_large = design.memory is not None and task.memory > design.memory
    if variant is None or too_large or (design.kind == "cpu" and task.cpus > design.cpus):
        return math.inf
    if design.model in variant.estimates:
        return float(variant.estimates[design.model])
    if variant.estimate is not None:
        return float(variant.estimate) / design.speed
    if variant.estimates:
        return math.inf
    on_a_cpu = (v.estimate * DEFAULT_SPEED_UP[kind] for kind, v in task.variants.items() if v.estimate is not None)
    return next(on_a_cpu, DEFAULT_ESTIMATE) / DEFAULT_SPEED_UP[design.kind] / design.speed


def _needs(task: Task) -> str:
    options = []
    for kind, variant in task.variants.items():
        count = task.cpus if kind == "cpu" else 1
        models = f" of model {' or '.join(variant.estimates)}" if variant.estimates and variant.estimate is None else ""
        options.append(f"{count} {kind.upper()}{'s' * (count > 1)}{models}")
    return ", or ".join(options) + (f", on a node with {format_size(task.memory)} of memory" if task.memory else "")
