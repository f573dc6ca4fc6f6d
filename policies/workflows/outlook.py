"""The most urgent ready tasks against every unit, as a belief expects them to run."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duetto.platform.workflows.graph import Step
from duetto.platform.workflows.machine import Floats
from duetto.platform.workflows.state import Choice, State
from duetto.policies.workflows.belief import Belief

CLASH = 0.3
"""The share of its overrun into a reservation that a task pays for, since the coming task may go elsewhere."""

TASKS_PER_GROUP = 12
"""Of the ready tasks that suit the same designs, so many are looked at. A decision's cost ignores the backlog."""


def shortlist(state: State, by_arrival: bool = False) -> list[Step]:
    """Ready tasks in order of priority, or none if no free unit can run any of them."""
    if state.busy.all():
        return []
    steps: list[Step] = []
    taken: dict[tuple[int, ...], int] = {}
    for graph in state.graphs if by_arrival else state.by_priority():
        first = len(steps)
        for group, ready in graph.ready.items():
            head = ready[: TASKS_PER_GROUP - taken.get(group, 0)]
            taken[group] = taken.get(group, 0) + len(head)
            steps += head
        if len(graph.ready) > 1:
            steps[first:] = sorted(steps[first:], key=Step.urgency)
    free = set(state.machine.design_of[~state.busy].tolist())
    return steps if any(group[design] < 2 for group in taken for design in free) else []


class Outlook:
    """Arrays are [tasks, units], and times count from now."""

    def __init__(self, state: State, belief: Belief, steps: list[Step], free_in: Floats) -> None:
        self.state, self.belief, self.steps = state, belief, steps
        self.free_in: Floats = np.maximum(free_in, state.usable_at - state.now)
        self.rows = [belief.row(step.kernel) for step in steps]
        factors = 1 + belief.appetites[self.rows][:, None, :] * self.strain()
        self.slowdown: Floats = factors[:, :, 0] * factors[:, :, 1] * factors[:, :, 2]
        self.undisturbed: Floats = np.array([step.durations for step in steps])
        self.seconds: Floats = self.undisturbed * self.slowdown
        self.data_in: Floats = np.array([self.data_at(step) for step in steps]) - state.now

    def data_at(self, step: Step) -> Floats:
        return step.data_at

    def strain(self) -> Floats:
        """What a task would meet on each unit, by kind of resource."""
        return self.belief.strain()

    def fragility(self) -> Floats:
        """Per unit and kind of resource: the share by which its task slows, for each share that others add."""
        machine, belief = self.state.machine, self.belief
        appetites, strain = belief.appetites[belief.row_on], belief.strain()
        room = np.minimum(1, 3 * (1 - strain / np.maximum(machine.severity_of, 1e-9)))
        return np.asarray(appetites * machine.severity_of / machine.knee_of / (1 + appetites * strain) * room)

    @cached_property
    def harm(self) -> Floats:
        """The seconds that each start would cost the running tasks, for each second that they overlap."""
        machine, fragility = self.state.machine, self.fragility()
        neighbours = machine.total(fragility)[machine.resources_of] - fragility
        return self.belief.pressures(self.rows) @ (neighbours * machine.share_of).T


class Bookings:
    """Each task in turn takes the unit where it would end first, until one starts now and `further` more are booked.

    A second of running costs 1 + `toll`. A task that is not ready yet only reserves its unit, and a later task pays
    for running into a reservation, by their `stakes`. Arrays have a row for each task that was booked.
    """

    def __init__(
        self, outlook: Outlook, toll: Floats | float = 0.0, stakes: Sequence[float] = (), further: int = 0
    ) -> None:
        state, machine = outlook.state, outlook.state.machine
        free_in, loaded = outlook.free_in.copy(), dict(state.bitstreams)
        reserved: dict[int, tuple[float, float, float]] = {}  # by unit: from, until, and the stake
        costs = outlook.seconds * (1 + toll) + 1e-12 * state.busy  # among equals, a free unit comes first
        starts = np.empty_like(costs)
        self.first_claim: list[int] = np.where(state.busy, -1, len(costs)).tolist()  # by unit: the first task booked
        self.immediate: tuple[int, int] | None = None  # the first task that is first on a free unit, with that unit
        for index, step in enumerate(outlook.steps):
            start, cost, seconds = starts[index], costs[index], outlook.seconds[index]
            start[:] = machine.latest_in_span(free_in, step.cpus)
            for unit, bitstream in loaded.items() if step.bitstream else ():
                if bitstream != step.bitstream:
                    start[unit] += machine.reconfiguration[unit]
            np.maximum(start, outlook.data_in[index], out=start)
            for unit, (since, until, stake) in reserved.items():
                if (begin := start[unit]) < until:
                    cost[unit] += max(0.0, begin + seconds[unit] - since) * CLASH * stake / stakes[index]
            cost += start
            unit = int(cost.argmin())
            if step.missing:
                reserved.setdefault(unit, (start[unit], start[unit] + seconds[unit], stakes[index]))
                continue
            span = machine.span(unit, step.cpus)
            if self.immediate is None and min(self.first_claim[span]) > index:
                self.immediate = index, unit
            self.first_claim[span] = [min(claim, index) for claim in self.first_claim[span]]
            free_in[span] = start[unit] + seconds[unit]
            if step.bitstream and unit in loaded:
                loaded[unit] = step.bitstream
            if self.immediate and index >= self.immediate[0] + further:
                break
        self.starts: Floats = starts[: index + 1]
        self.costs: Floats = costs[: index + 1]
        self.first = self.immediate and Choice(outlook.steps[self.immediate[0]], self.immediate[1])
