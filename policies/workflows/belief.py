"""What a policy believes about contention. All beliefs share one model, and differ in how they fill it in."""

import numpy as np

from duetto.platform.workflows.counters import COUNTER_TYPES, CounterLayout, Readings
from duetto.platform.workflows.device_table import MEAN_INTENSITY, Floats, Indices
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.planning import PlanningState

_OWN_COUNTERS = [COUNTER_TYPES.index(name) for name in ("busy", "cache_misses", "pcie_traffic")]


class Belief:
    """Expects no contention, and follows the progress of running tasks. Subclasses learn the tables."""

    def __init__(self, state: PlanningState) -> None:
        self.state = state
        self.table = table = state.devices
        self.background: Floats = np.zeros(len(table.share))  # by resource: utilisation by anything but tasks
        self.deviation: Floats = np.zeros(len(table.share))  # the deviation of each utilisation
        self.intensities: Floats = np.zeros((1, 3))  # by kernel; row 0 is for an idle device
        self.row_on: Indices = np.zeros(table.size, np.intp)
        self._rows: dict[str, int] = {}
        self._began = np.zeros(table.size)
        self._expected = np.zeros(table.size)  # seconds of each device's task, with no contention
        self._left = np.zeros(table.size)
        self._exposure = np.zeros((table.size, 3))  # interference × seconds
        self._time = state.now
        self._interference: Floats | None = None

    def row(self, kernel: str) -> int:
        if (row := self._rows.get(kernel)) is None:
            row = self._rows[kernel] = len(self._rows) + 1
            if row == len(self.intensities):
                self._grow(row)
            self.intensities[row] = self._prior_intensity(kernel)
        return row

    def _grow(self, rows: int) -> None:
        self.intensities = np.pad(self.intensities, ((0, rows), (0, 0)))

    def _prior_intensity(self, kernel: str) -> Floats:
        return np.zeros(3)

    def loads(self, rows: Indices | list[int]) -> Floats:
        """How much these kernels use each kind of resource. `intensities` is how much they suffer on it."""
        return self.intensities[rows]

    def own_demand(self) -> Floats:
        """The demand of the task on each device, by kind of resource."""
        return self.loads(self.row_on) * self.table.share_of

    def demand(self) -> Floats:
        """The demand on each resource. Its utilisation is this, up to 1."""
        return self.background + self.table.total(self.own_demand())

    def interference(self) -> Floats:
        if self._interference is None:
            self._interference = self.table.interference(self.demand()[self.table.resources_of] - self.own_demand())
        return self._interference

    def slowdowns(self) -> Floats:
        """The slowdown of the task on each device."""
        factors = 1 + self.intensities[self.row_on] * self.interference()
        return np.asarray(factors[:, 0] * factors[:, 1] * factors[:, 2])

    def free_in(self) -> Floats:
        """Seconds until each device is expected to be free of this policy's tasks.

        An overdue task is given half its overrun again, and a tenth of its estimate.
        """
        self._advance()
        left = np.where(self._left > 0, self._left, 0.1 * self._expected - 0.5 * self._left)
        ends = np.maximum(self._began - self._time, 0) + left * self.slowdowns()
        times = np.where(self.row_on > 0, ends, 0)
        for device, task in self.state.running.items():
            if len(task.held) > 1:
                times[task.held] = times[device]
        return times

    def _advance(self) -> None:
        if (now := self.state.now) > self._time:
            elapsed = np.maximum(0, now - np.maximum(self._began, self._time))
            self._left -= elapsed / self.slowdowns()
            self._exposure += elapsed[:, None] * self.interference()
            self._time = now

    def started(self, task: TaskNode, device: int) -> None:
        self._advance()
        self.row_on[device] = self.row(task.kernel)
        self._began[device] = task.start
        self._left[device] = self._expected[device] = task.durations[device]
        self._exposure[device] = 0
        self._interference = None

    def ended(self, task: TaskNode, device: int, succeeded: bool) -> None:
        self._advance()
        held, took, expected = self._time - self._began[device], self._time - task.start, self._expected[device]
        if succeeded and min(held, took, expected) > 0 and self.table.resources:
            interference = self._exposure[device] / held
            factors = 1 + self.intensities[self.row_on[device]] * interference
            log_error = float(np.log(took / expected / factors.prod()))
            if abs(log_error) < 1.5:  # A larger error is put down to the estimate, not to contention.
                self._learn_from_run(device, min(0.5, max(-0.5, log_error)), interference, factors)
        self.row_on[device] = 0
        self._interference = None

    def observe(self, node: int, readings: Readings) -> None:
        self._advance()
        self._learn_from_counters(node, readings)
        self._interference = None

    def _learn_from_run(self, device: int, log_error: float, interference: Floats, factors: Floats) -> None:
        """`log_error` is log(time taken / time believed), at this mean interference and these factors of slowdown."""

    def _learn_from_counters(self, node: int, readings: Readings) -> None:
        """Take in one node's report."""


class CounterBelief(Belief):
    """With no network, a resource's utilisation is the last value of its own counter, and all kernels are average."""

    def __init__(self, state: PlanningState) -> None:
        super().__init__(state)
        self._own_counters: dict[int, tuple[Indices, Indices]] = {}

    def _prior_intensity(self, kernel: str) -> Floats:
        return np.asarray(MEAN_INTENSITY)

    def _learn_from_counters(self, node: int, readings: Readings) -> None:
        if node not in self._own_counters:
            layout = CounterLayout(self.table.nodes[node])
            own = (layout.weights > 0) & (layout.types[:, None] == np.take(_OWN_COUNTERS, layout.kinds))
            counters, resources = np.nonzero(own)
            self._own_counters[node] = counters, resources + self.table.node_resources[node].start
        counters, resources = self._own_counters[node]
        present = readings.number[counters] > 1
        counters, resources = counters[present], resources[present]
        self.background[resources] = readings.mean[counters] - self.table.total(self.own_demand())[resources]


class TrueBelief(Belief):
    """The oracle is told the simulator's present background load and intensities, and nothing of the future."""

    def __init__(self, state: PlanningState) -> None:
        super().__init__(state)
        assert state.truth is not None
        self._truth = state.truth

    def _prior_intensity(self, kernel: str) -> Floats:
        return self._truth.intensity(kernel)

    def _advance(self) -> None:
        super()._advance()
        if self.background is not self._truth.background:
            self.background, self._interference = self._truth.background, None


class CollaborativeBelief(Belief):
    """Completes the table of who slows whom from the runs so far, after Paragon (Delimitrou and Kozyrakis, 2013).

    For each kind of resource the table is the product of a sensitivity and a pressure per kernel, with a bias per
    resource, fitted by stochastic gradient descent. It reads no counters.
    """

    def __init__(self, state: PlanningState, kernel_rate: float = 0.3, bias_rate: float = 0.6) -> None:
        super().__init__(state)
        self._kernel_rate, self._bias_rate = kernel_rate, bias_rate
        self._loads = np.zeros((1, 3))

    def _grow(self, rows: int) -> None:
        super()._grow(rows)
        self._loads = np.vstack([self._loads, np.tile(MEAN_INTENSITY, (rows, 1))])

    def _prior_intensity(self, kernel: str) -> Floats:
        return np.asarray(MEAN_INTENSITY)

    def loads(self, rows: Indices | list[int]) -> Floats:
        return self._loads[rows]

    def _learn_from_run(self, device: int, log_error: float, interference: Floats, factors: Floats) -> None:
        table, row = self.table, self.row_on[device]
        resources = table.resources_of[device]
        by_demand = (
            log_error * self.intensities[row] / factors * table.severity_of[device] / table.saturation_of[device]
        )
        self.intensities[row] = np.clip(
            self.intensities[row] + self._kernel_rate * log_error * interference / factors, 0.01, 1
        )
        self.background[resources] = np.clip(self.background[resources] + self._bias_rate * by_demand, 0, 1)
        neighbours = (table.resources_of == resources) & (self.row_on > 0)[:, None]
        neighbours[device] = False
        devices, kinds = np.nonzero(neighbours)
        cells = self.row_on[devices], kinds
        change = self._kernel_rate * (by_demand * table.share_of[device])[kinds]
        self._loads[cells] = np.clip(self._loads[cells] + change, 0, 1)
