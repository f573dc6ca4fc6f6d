"""The agent's choices at one decision, and the scale-free numbers that describe them."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from duetto.platform.workflows.device_table import Floats
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState, TaskStart
from duetto.policies.workflows.belief import Belief
from duetto.policies.workflows.critical_path import WeightedForecast

MOST_PAIRS, MOST_NEIGHBOURS, MOST_CHILDREN = 32, 12, 3
FURTHER_TASKS = 3
"""The tasks that are candidates are those up to the first that is booked for now, and so many more."""

FEATURES = {"pairs": 16, "tasks": 5, "children": 6, "resources": 5, "neighbours": 5, "context": 12}
WAIT = 0
"""The action that waits for the next event. Action N starts the Nth pair."""

Observation = dict[str, NDArray[np.float32]]


class Candidates:
    """Pairs of a waiting task and a device on which the core would start it now.

    If there are more than `MOST_PAIRS`, each task keeps the devices on which it would end first.
    """

    def __init__(self, state: PlanningState, belief: Belief, waiting: list[TaskNode]) -> None:
        self._state, self._belief = state, belief
        self._forecast = forecast = WeightedForecast(state, belief, waiting)
        self.bookings = bookings = forecast.book(FURTHER_TASKS)
        self._rows, self._devices = np.nonzero(bookings.allowed)
        if len(self._rows) > MOST_PAIRS:
            ends = (bookings.starts + forecast.seconds[: len(bookings.starts)])[self._rows, self._devices]
            order = np.lexsort((ends, self._rows))
            places = np.arange(len(order)) - self._rows.searchsorted(self._rows)
            kept = order[places.argsort(kind="stable")[:MOST_PAIRS]]
            self._rows, self._devices = self._rows[kept], self._devices[kept]
        self.pairs = len(self._rows)
        # With none of its own tasks running, the policy might never be asked again.
        self.may_wait = bool(state.running) or bookings.first is None

    def start(self, action: int) -> TaskStart | None:
        if action == WAIT:
            return None
        return TaskStart(self._forecast.tasks[self._rows[action - 1]], int(self._devices[action - 1]))

    def rule_action(self) -> int | None:
        """What `critical-path` would do, if that is among the actions. The network is never told."""
        return next((action for action in range(self.pairs + 1) if self.start(action) == self.bookings.first), None)

    def observe(self) -> Observation:
        """All arrays but `neighbours`, `context` and `mask` have a row for each pair."""
        forecast, costs = self._forecast, self.bookings.costs
        best = costs.argmin(axis=1)[self._rows]
        # Times are given in multiples of the task's run time where it is booked, up to that of the slowest pair.
        scale = np.minimum(forecast.seconds[self._rows, best], forecast.seconds[self._rows, self._devices].max()) + 1e-9
        seen = self._describe_pairs(best, scale) | self._describe_machine(float(scale[0]))
        seen["mask"] = np.ones(self.pairs + 1)
        seen["mask"][WAIT] = self.may_wait
        return {name: array.astype(np.float32) for name, array in seen.items()}

    def _describe_pairs(self, best: NDArray[np.intp], scale: Floats) -> dict[str, Floats]:
        forecast, bookings, paths = self._forecast, self.bookings, self._forecast.paths
        cells = rows, devices = self._rows, self._devices
        tasks = forecast.tasks[: len(bookings.costs)]
        facts = [(it.shortest, paths.due_in[it.graph], paths.slack(it), paths.place[it.graph]) for it in tasks]
        shortest, due_in, slack, place = np.array(facts)[rows].T
        seconds, kinds = forecast.seconds[cells], self._state.devices.kind_of[devices]
        # The regret is what a pair costs beyond the task's cheapest booking, in multiples of its run time there.
        regret = (bookings.costs[cells] - bookings.costs[rows, best]) / (scale * (1 + forecast.surcharge[rows, best]))
        of_pairs = (
            4 * np.minimum(regret, 1) + np.log(np.maximum(regret, 1)),
            np.minimum(1, 20 * regret),
            2.0 * bookings.must_wait[cells],
            3 * np.log(forecast.slowdown[cells]),
            np.log1p(3 * forecast.surcharge[cells]),
            10 * forecast.imposed_delay[cells],
            np.log((forecast.undisturbed[cells] + 1e-9) / (shortest + 1e-9)),
            np.log1p(np.maximum(0, forecast.data_in[cells]) / scale),
            np.log1p(np.maximum(0, bookings.starts[cells]) / scale),
            np.log1p(4 * seconds / due_in),
            np.log1p(paths.backlog[-1, kinds] / due_in),
            paths.backlog[place.astype(int), kinds] / due_in,
            np.log1p(rows),
            kinds == 1,
            kinds == 2,
            np.log1p(seconds / (tasks[0].shortest + 1e-9)),
        )
        of_tasks = (
            slack / due_in,
            np.log1p(np.maximum(0, slack) / scale) / 2,
            np.log1p(place),
            np.log1p(len(paths.place) - 1 - place),
            2 * forecast.criticality[rows],
        )
        return {
            "pairs": np.minimum(4, np.array(of_pairs)).T,
            "tasks": np.minimum(3, np.maximum(-1, np.array(of_tasks))).T,
            "children": np.array([_describe_children(task) for task in tasks])[rows],
        }

    def _describe_machine(self, scale: float) -> dict[str, Floats]:
        state, belief, paths, table = self._state, self._belief, self._forecast.paths, self._state.devices
        resources = table.resources_of[self._devices]
        exists = (resources < len(table.resources))[:, :, None]
        labels = np.array([np.minimum(1, belief.demand()), belief.background, 4 * belief.deviation, table.severity])
        intensities = belief.intensities[self._forecast.rows][self._rows, :, None]

        # The neighbours are running tasks, and the edges say which of them are on each resource of a pair's device.
        running = np.fromiter(state.running, np.intp)
        edges = (resources[:, :, None] == table.resources_of[running].T) & exists
        near = np.flatnonzero(edges.any(axis=(0, 1)))[:MOST_NEIGHBOURS]
        devices, neighbours = running[near], np.empty((len(near), FEATURES["neighbours"]))
        neighbours[:, :3] = belief.intensities[belief.row_on[devices]]
        neighbours[:, 3] = np.minimum(2, paths.free_in[devices] / scale)
        neighbours[:, 4] = [2 * paths.criticality[state.running[device]] for device in devices.tolist()]

        context = (
            self.bookings.first is not None,
            0,  # Policy files have a weight for this input, which once told whether a bitstream could be loaded ahead.
            *np.bincount(table.kind_of, state.busy, 3) / table.kind_count,
            *np.minimum(3, np.log1p(paths.backlog[-1] / scale) / 2),
            min(3, math.log(len(state.graphs))),
            math.log(len(self._forecast.tasks)) / 2,
            min(2, paths.free_in[running].min() / scale) if len(running) else 0,
            bool(table.resources),
        )
        return {
            "resources": np.concatenate((labels.T[resources], intensities), axis=2) * exists,
            "neighbours": neighbours,
            "edges": edges[:, :, near] * table.share[resources][:, :, None],
            "context": np.array(context),
        }


@lru_cache(maxsize=256)
def _describe_children(task: TaskNode) -> Floats:
    """The labels of a task's children of highest rank, and of the edges to them."""
    labels = np.zeros((MOST_CHILDREN, FEATURES["children"]))
    per_byte, scale = task.graph.mean_route.seconds_per_byte, task.shortest + 1e-9
    for row, (child, size) in zip(labels, sorted(task.children, key=lambda edge: edge[0].sort_key()), strict=False):
        amounts = child.shortest / scale, size * per_byte / scale, len(child.parents) - 1, len(child.children)
        row[:] = 1, child.path_length / (task.path_length + 1e-9), *(min(2, math.log1p(it) / 2) for it in amounts)
    return labels
