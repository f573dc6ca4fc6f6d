"""The agent's choices at one decision, and the scale-free numbers that describe them."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from duetto.platform.workflows.graph import Step
from duetto.platform.workflows.machine import Floats, Indices
from duetto.platform.workflows.state import Choice, State
from duetto.policies.workflows.belief import Belief
from duetto.policies.workflows.outlook import Bookings, shortlist
from duetto.policies.workflows.stakes import Stakes, WeighedOutlook

PAIRS, NEIGHBOURS, CHILDREN = 8, 12, 3
WAIT, PRELOAD = PAIRS, PAIRS + 1
SHAPES = {
    "pairs": (PAIRS, 16),  # a task on a free unit
    "tasks": (PAIRS, 5),
    "children": (PAIRS, CHILDREN, 6),
    "resources": (PAIRS, 3, 5),  # of the pair's unit
    "neighbours": (NEIGHBOURS, 5),  # running tasks
    "edges": (PAIRS, 3, NEIGHBOURS),  # which of them are on each of those resources
    "context": (12,),
    "mask": (PAIRS + 2,),
}
FURTHER_TASKS = 4  # that are candidates, after the first that would start now
MAX_REGRET = 1.0
"""A pair is no candidate if the task would end later than elsewhere by more than this multiple of its run time."""

Observation = dict[str, NDArray[np.float32]]


class Decision:
    """Up to `PAIRS` ways to start a task, waiting, and perhaps loading a bitstream ahead of its task."""

    def __init__(self, state: State, belief: Belief) -> None:
        self.state, self.belief = state, belief
        self.choices: dict[int, Choice | None] = {}
        self.has_booking = False
        self.tasks: Indices = np.zeros(0, np.intp)
        steps = shortlist(state)
        claimed: set[int] = set()
        if steps:
            self.stakes = Stakes(state, belief, steps)
            self.outlook = WeighedOutlook(state, belief, steps, self.stakes)
            self.bookings = Bookings(self.outlook, self.outlook.toll, self.outlook.stake.tolist(), FURTHER_TASKS)
            self._find_pairs()
            claimed = {unit for unit in state.bitstreams if self.bookings.first_claim[unit] < len(self.outlook.steps)}
        if state.can_preload and (preload := _useful_preload(state, claimed)):
            self.choices[PRELOAD] = preload
        if state.running or not self.has_booking:
            self.choices[WAIT] = None

    def _find_pairs(self) -> None:
        state, outlook, bookings = self.state, self.outlook, self.bookings
        order = np.arange(len(bookings.costs))[:, None]
        best = bookings.costs.argmin(axis=1)[:, None]
        self._scale = outlook.seconds[order, best] + 1e-9
        regret = (bookings.costs - bookings.costs[order, best]) / (self._scale * (1 + outlook.toll[order, best]))
        displaces = np.array(bookings.first_claim) < order
        blocked = np.where(state.busy, np.inf, 0)
        merit = regret + 0.3 * displaces + 0.02 * order + blocked
        for index, step in enumerate(outlook.steps[: len(merit)]):
            if step.missing:
                merit[index] = np.inf
            elif step.cpus > 1:
                merit[index] += state.machine.latest_in_span(blocked, step.cpus)
        merit[regret > MAX_REGRET] = np.inf
        if bookings.immediate:
            self.has_booking = True
            merit[bookings.immediate] = -1
        cells = merit.argsort(axis=None, kind="stable")[:PAIRS]
        self.tasks, self.units = np.divmod(cells[merit.flat[cells] < np.inf], state.machine.size)
        self.regret: Floats = regret[self.tasks, self.units]
        self.displaces = displaces[self.tasks, self.units]
        for action, (task, unit) in enumerate(zip(self.tasks.tolist(), self.units.tolist(), strict=True)):
            self.choices[action] = Choice(outlook.steps[task], unit)

    def observe(self) -> Observation:
        seen = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
        seen["mask"][list(self.choices)] = 1
        seen["context"][:2] = self.has_booking, PRELOAD in self.choices
        if len(self.tasks):
            self._describe_pairs(seen)
            self._describe_machine(seen)
        return seen

    def _describe_pairs(self, seen: Observation) -> None:
        outlook, stakes, machine = self.outlook, self.stakes, self.state.machine
        cells = tasks, units = self.tasks, self.units
        steps = [outlook.steps[task] for task in tasks.tolist()]
        scale, kinds = self._scale[tasks, 0], machine.kind_of[units]
        shortest, due_in, laxity, place = np.array(
            [(s.shortest, stakes.due_in[s.graph], stakes.laxity(s), stakes.place[s.graph]) for s in steps]
        ).T
        seconds = outlook.seconds[cells]
        columns = (
            4 * self.regret,
            np.minimum(1, 20 * self.regret),
            2.0 * self.displaces,
            3 * np.log(outlook.slowdown[cells]),
            np.log1p(3 * outlook.toll[cells]),
            10 * outlook.harm[cells],
            np.log((outlook.undisturbed[cells] + 1e-9) / (shortest + 1e-9)),
            np.log1p(np.maximum(0, outlook.data_in[cells]) / scale),
            np.log1p(np.maximum(0, self.bookings.starts[cells]) / scale),
            np.log1p(4 * seconds / due_in),
            np.log1p(stakes.backlog[-1, kinds] / due_in),
            stakes.backlog[place.astype(int), kinds] / due_in,
            np.log1p(tasks),
            kinds == 1,
            kinds == 2,
            np.log1p(seconds / (outlook.steps[0].shortest + 1e-9)),
        )
        seen["pairs"][: len(steps)] = np.minimum(4, np.array(columns)).T
        behind = len(stakes.place) - 1 - place
        columns_of_tasks = (
            laxity / due_in,
            np.log1p(np.maximum(0, laxity) / scale) / 2,
            np.log1p(place),
            np.log1p(behind),
            2 * outlook.stake[tasks],
        )
        seen["tasks"][: len(steps)] = np.clip(np.array(columns_of_tasks), -1, 3).T
        seen["children"][: len(steps)] = [_describe_children(step) for step in steps]

    def _describe_machine(self, seen: Observation) -> None:
        state, belief, stakes, machine = self.state, self.belief, self.stakes, self.state.machine
        count, scale = len(self.units), float(self._scale[self.tasks[0], 0])
        resources = machine.resources_of[self.units]
        labels = np.array([np.minimum(1, belief.demand()), belief.outsiders, 4 * belief.doubt, machine.severity])
        seen["resources"][:count, :, :4] = labels.T[resources]
        seen["resources"][:count, :, 4] = belief.appetites[self.outlook.rows][self.tasks]
        seen["resources"][:count] *= (resources < len(machine.resources))[:, :, None]

        running = np.fromiter(state.running, np.intp)
        edges = (resources[:, :, None] == machine.resources_of[running].T) & (resources < len(machine.resources))[
            :, :, None
        ]
        near = np.flatnonzero(edges.any(axis=(0, 1)))[:NEIGHBOURS]
        if len(near):
            units = running[near]
            steps = [state.running[unit] for unit in units.tolist()]
            seen["edges"][:count, :, : len(near)] = edges[:, :, near] * machine.share[resources][:, :, None]
            seen["neighbours"][: len(near), :3] = belief.appetites[belief.row_on[units]]
            seen["neighbours"][: len(near), 3] = np.minimum(2, stakes.free_in[units] / scale)
            seen["neighbours"][: len(near), 4] = [2 * stakes.of[step] for step in steps]

        soonest = stakes.free_in[running].min() if len(running) else 0
        seen["context"][2:5] = np.bincount(machine.kind_of, state.busy, 3) / machine.kind_count
        seen["context"][5:8] = np.minimum(3, np.log1p(stakes.backlog[-1] / scale) / 2)
        seen["context"][8:] = (
            min(3, math.log(len(state.graphs))),
            math.log(len(self.outlook.steps)) / 2,
            min(2, soonest / scale),
            bool(machine.resources),
        )


@lru_cache(maxsize=256)
def _describe_children(step: Step) -> Floats:
    """The labels of a task's most urgent children, and of the edges to them."""
    labels = np.zeros(SHAPES["children"][1:])
    per_byte, scale = step.graph.machine.mean_route[1], step.shortest + 1e-9
    for row, (child, size) in zip(labels, sorted(step.children, key=lambda edge: edge[0].urgency()), strict=False):
        times = child.shortest / scale, size * per_byte / scale, len(child.parents) - 1, len(child.children)
        row[:] = 1, child.tail / (step.tail + 1e-9), *(min(2, math.log1p(value) / 2) for value in times)
    return labels


def _useful_preload(state: State, claimed: set[int]) -> Choice | None:
    """An idle FPGA whose bitstream nothing is about to need, with a coming task whose bitstream no FPGA has."""
    idle = [u for u in state.bitstreams if not (u in claimed or state.busy[u] or state.usable_at[u] > state.now)]
    coming = list(state.coming()) if idle else []
    wanted = {step.bitstream for step in coming}
    for step in coming:
        if step.bitstream not in state.bitstreams.values():
            for unit in idle:
                if state.bitstreams[unit] not in wanted and step.durations[unit] == step.shortest:
                    return Choice(step, unit, preload=True)
    return None


def teacher_logits(decision: Decision) -> Floats:
    """The list scheduler that training starts from, softened so that near ties stay open to exploration."""
    logits = np.full(PAIRS + 2, -np.inf)
    if count := len(decision.tasks):
        logits[:count] = -12 * decision.regret - 1.5 * np.minimum(1, 20 * decision.regret) - 4 * decision.displaces
        logits[:count] -= 0.5 * np.log1p(decision.tasks)
    if WAIT in decision.choices:
        logits[WAIT] = -4 if decision.has_booking else 0
    if PRELOAD in decision.choices:
        logits[PRELOAD] = -3 if decision.has_booking else 2
    return logits
