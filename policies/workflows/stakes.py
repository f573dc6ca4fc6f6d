"""What a second's delay to each task would cost its workflow, and the outlook that counts it."""

import math
from functools import cached_property

import numpy as np

from duetto.platform.workflows.graph import Graph, Step
from duetto.platform.workflows.machine import Floats
from duetto.platform.workflows.state import State
from duetto.policies.workflows.belief import Belief
from duetto.policies.workflows.outlook import Outlook

USUAL_SLOWDOWN = 1.2
BLUR = 0.09  # paths within this share of the time that a workflow has left may yet prove its longest
LEAST_STAKE = 0.06
BACKLOG_WEIGHT = 1.6
DUE_WEIGHT = 0.6  # of a workflow's deadline, against a task's own path, in the order of tasks
RENT = 0.15  # for a second on a device that other tasks are waiting for
COMING = 3  # tasks that may reserve a unit before they are ready


class Stakes:
    """When each workflow could end, given its longest path and the work of smaller workflows, and who holds it up."""

    def __init__(self, state: State, belief: Belief, ready: list[Step]) -> None:
        self.free_in: Floats = belief.free_in()
        free_in = self.free_in.tolist()
        paths = {step: free_in[unit] + step.tail - step.shortest for unit, step in state.running.items()}
        paths |= {step: step.tail + (USUAL_SLOWDOWN - 1) * step.shortest for step in ready}
        longest = {graph: max((tasks[0].tail for tasks in graph.ready.values()), default=0.0) for graph in state.graphs}
        for step, path in paths.items():
            if path > longest[step.graph]:
                longest[step.graph] = path

        graphs, kind_count = state.by_priority(), state.machine.kind_count
        self.backlog: Floats = np.cumsum([graph.work_by_kind for graph in graphs], axis=0).clip(0) / kind_count
        self.place = {graph: place for place, graph in enumerate(graphs)}
        due_in = np.array([longest[graph] for graph in graphs]) + BACKLOG_WEIGHT * self.backlog.max(axis=1) + 1e-12
        self.due_in: dict[Graph, float] = dict(zip(graphs, due_in.tolist(), strict=True))
        self.scarcity: Floats = (self.backlog / due_in[:, None]).sum(axis=0) / kind_count  # by kind of device

        # A soft maximum shares one second of each workflow among its paths.
        weights = {s: math.exp((path - longest[s.graph]) / (BLUR * self.due_in[s.graph])) for s, path in paths.items()}
        totals = dict.fromkeys(graphs, 0.0)
        for step, weight in weights.items():
            totals[step.graph] += weight
        self.of = {step: LEAST_STAKE + weight / max(1.0, totals[step.graph]) for step, weight in weights.items()}
        self.coming = self._find_coming(state, free_in)

    def laxity(self, step: Step) -> float:
        """How long the task can wait without moving its workflow's deadline."""
        return self.due_in[step.graph] - step.tail

    def turn(self, step: Step) -> float:
        """Tasks are booked in rising order of this."""
        return DUE_WEIGHT * self.due_in[step.graph] - step.tail - self.coming.get(step, 0.0)

    def _find_coming(self, state: State, free_in: list[float]) -> dict[Step, float]:
        """The weightiest tasks whose parents have all started, with the seconds until they are ready."""
        parents: dict[Step, list[int]] = {}
        for unit, step in state.running.items():
            if heir := step.heir:
                parents.setdefault(heir, []).append(unit)
        coming = {}
        for heir, units in parents.items():
            unstarted = (parent.unit is None and parent.end == math.inf for parent, _ in heir.parents)
            if heir.missing <= len(state.running) and not any(unstarted):
                coming[heir] = max(free_in[unit] for unit in units)
                self.of[heir] = min(1.0, sum(self.of[state.running[unit]] for unit in units))
        return {step: coming[step] for step in sorted(coming, key=self.of.__getitem__, reverse=True)[:COMING]}


class WeighedOutlook(Outlook):
    """A neighbour counts only while it lasts, and by its stake. Coming tasks are among the steps."""

    def __init__(self, state: State, belief: Belief, ready: list[Step], stakes: Stakes) -> None:
        self.stakes = stakes
        super().__init__(state, belief, sorted([*ready, *stakes.coming], key=stakes.turn), stakes.free_in)
        self.stake: Floats = np.array([stakes.of[step] for step in self.steps])
        scarcity = stakes.scarcity[state.machine.kind_of] * state.machine.worth
        self.toll: Floats = (self.harm + RENT * scarcity) / self.stake[:, None]

    def data_at(self, step: Step) -> Floats:
        if step in self.stakes.coming:
            return np.full(self.state.machine.size, self.state.now + self.stakes.coming[step])
        return step.data_at

    @cached_property
    def _overlap(self) -> Floats:
        """The share of each task's time for which each unit's present task would still run."""
        seconds = USUAL_SLOWDOWN * np.array([step.shortest for step in self.steps]) + 1e-9
        return np.asarray(np.minimum(1, self.stakes.free_in / seconds[:, None]))

    def _of_neighbours(self, amounts: Floats) -> Floats:
        """[tasks, units, kinds]: sums amounts, by unit and kind, over the other units on each unit's resources."""
        machine = self.state.machine
        each = self._overlap[:, :, None] * amounts
        cells = machine.resources_of + len(machine.share) * np.arange(len(each))[:, None, None]
        return np.asarray(np.bincount(cells.ravel(), each.ravel())[cells] - each)

    def strain(self) -> Floats:
        machine, belief = self.state.machine, self.belief
        others = belief.outsiders[machine.resources_of] + self._of_neighbours(belief.own_demand())
        return np.asarray(machine.severity_of * (others / machine.knee_of).clip(0, 1))

    @cached_property
    def harm(self) -> Floats:
        """The seconds that each start would cost the running tasks' workflows, for each second that it runs."""
        stakes = np.zeros((self.state.machine.size, 1))
        stakes[list(self.state.running), 0] = [self.stakes.of[step] for step in self.state.running.values()]
        harms = self._of_neighbours(stakes * self.fragility()) * self.state.machine.share_of
        return np.asarray((harms @ self.belief.pressures(self.rows)[:, :, None])[:, :, 0])
