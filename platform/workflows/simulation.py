"""Runs workflows on a simulated machine, under any workflow policy."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from duetto.platform.workflows.graph import Graph
from duetto.platform.workflows.machine import Floats
from duetto.platform.workflows.spec import Workflow
from duetto.platform.workflows.state import State, WorkflowPolicy
from duetto.platform.workflows.world import OUTSIDER_TICK, REPORT_PERIOD, World

MAX_OUTSIDER_TICKS = 5000
"""Outsiders change more slowly in a very long run, so that its cost follows its tasks and not its seconds."""


class Arrival(NamedTuple):
    time: float
    workflow: Workflow


class Simulation:
    """After `run`, each step of `graphs` has its unit, start and end."""

    def __init__(self, stream: Sequence[Arrival], world: World, policy: WorkflowPolicy) -> None:
        machine = world.machine
        self.world = world
        self.graphs = [Graph(workflow, machine, time) for time, workflow in sorted(stream, key=lambda it: it.time)]
        for step in (step for graph in self.graphs for step in graph.steps) if machine.resources else ():
            world.appetite(step.kernel)  # now, so that every policy meets the same ones
        self.state = State(machine, policy, world)
        self.starts: Floats = np.zeros(machine.size)
        self.ends: Floats = np.full(machine.size, np.inf)  # at the present slowdowns
        self.slowdowns: Floats = np.ones(machine.size)
        self._arriving = deque(self.graphs)
        self._factors = {graph: world.time_factors(len(graph.steps), n) for n, graph in enumerate(self.graphs)}
        horizon = self.graphs[-1].arrival + sum(graph.work for graph in self.graphs)
        self._tick = max(OUTSIDER_TICK, horizon / MAX_OUTSIDER_TICKS) if world.has_outsiders else np.inf
        self._next_tick = self._tick
        self._next_report = 0.0

    def run(self, after_event: Callable[[], None] | None = None) -> "Simulation":
        while self._arriving or self.state.graphs:
            self._advance()
            self._decide()
            if after_event:
                after_event()
        return self

    def _advance(self) -> None:
        state, world = self.state, self.world
        arrival = self._arriving[0].arrival if self._arriving else np.inf
        event = min(float(self.ends.min()), arrival)
        if event == np.inf:
            raise RuntimeError("the policy waits although nothing is running")
        state.now = min(event, self._next_tick)
        for unit in np.flatnonzero(self.ends <= state.now).tolist():
            self.ends[unit] = np.inf
            world.occupy(unit, None)
            state.finish(state.running[unit])
        if state.now >= self._next_tick:
            world.move_outsiders(self._tick)
            self._next_tick += self._tick
        while self._arriving and self._arriving[0].arrival <= state.now:
            state.admit(self._arriving.popleft())
        if state.now >= self._next_report:
            self._next_report = state.now + REPORT_PERIOD
            for node in world.wirings:
                state.policy.observe(node, world.report(node))

    def _decide(self) -> None:
        state, machine = self.state, self.world.machine
        while choice := state.policy.choose():
            state.apply(choice)
            step, unit, preload = choice
            if not preload:
                seconds = step.durations[unit] * self._factors[step.graph][step.position]
                self.starts[unit] = step.start
                self.ends[unit] = step.start + seconds / machine.nodes[machine.node_of[unit]].hidden_speed
                self.slowdowns[unit] = 1
                self.world.occupy(unit, step)
        if machine.resources:
            slowdowns = self.world.slowdowns()
            since = np.maximum(self.starts, state.now)
            self.ends = since + (self.ends - since) * (slowdowns / self.slowdowns)
            self.slowdowns = slowdowns

    @property
    def completion_times(self) -> list[float]:
        """Of each workflow, from its arrival."""
        return [max(step.end for step in graph.steps) - graph.arrival for graph in self.graphs]

    @property
    def mean_completion_time(self) -> float:
        return fmean(self.completion_times)

    @property
    def makespan(self) -> float:
        return max(step.end for graph in self.graphs for step in graph.steps)

    def summary(self) -> dict[str, Any]:
        """JSON data. A task's `workflow` is an index into `workflows`, and `devices` are numbered within their kind."""
        machine, tasks = self.world.machine, []
        for number, graph in enumerate(self.graphs):
            for step in graph.steps:
                assert step.unit is not None
                units = machine.units[machine.span(step.unit, step.cpus)]
                tasks.append(
                    {
                        "id": step.task.name,
                        "workflow": number,
                        "kernel": step.task.kernel or step.task.name,
                        "node": machine.nodes[units[0].node].name,
                        "kind": units[0].kind,
                        "model": units[0].model,
                        "devices": [unit.number for unit in units],
                        "start": step.start,
                        "end": step.end,
                    }
                )
        return {
            "makespan": self.makespan,
            "mean_completion_time": self.mean_completion_time,
            "tasks_by_model": dict(Counter(task["model"] for task in tasks)),
            "workflows": [
                {"name": graph.name, "arrival": graph.arrival, "completion_time": seconds}
                for graph, seconds in zip(self.graphs, self.completion_times, strict=True)
            ],
            "tasks": sorted(tasks, key=itemgetter("start")),
        }
