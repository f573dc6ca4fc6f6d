"""Symphony's belief: the Bayesian network run forward in time, with background load and intensities as unknowns."""

from collections.abc import Callable

import numpy as np

from duetto.platform.topology import Node
from duetto.platform.workflows.counters import CounterLayout, Readings
from duetto.platform.workflows.device_table import INTENSITY_SHAPES, MEAN_INTENSITY, Floats
from duetto.platform.workflows.planning import PlanningState
from duetto.policies.workflows.belief import Belief
from duetto.policies.workflows.counter_network import LEVELS, CounterNetwork, moments

MEMORY_SECONDS = 30.0  # how long the background load is expected to keep one level
AVERAGING_SECONDS = 300.0  # how long it takes to learn what is usual for a resource
RUN_VARIANCE = 0.2**2  # of log(time taken), were the intensities known
LEAST_VARIANCE = 0.05**2

_USUAL = 0.5 * (LEVELS == 0) + 0.5 / len(LEVELS)
_EDGES = (LEVELS[:-1] + LEVELS[1:]) / 2
_INTENSITY_VARIANCE = MEAN_INTENSITY * (1 - MEAN_INTENSITY) / (INTENSITY_SHAPES.sum(axis=1) + 1)


class NodeFilter:
    """A distribution over each resource's background load, carried from one report to the next."""

    def __init__(self, network: CounterNetwork, now: float) -> None:
        self.network = network
        self._usual = np.tile(_USUAL, (len(network.layout.kinds), 1))
        self.background = self._usual.copy()  # [resources, levels]
        self.utilisation = self._usual.copy()
        self._time = now

    def update(self, now: float, readings: Readings, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """Take a report, given the mean and variance of what known tasks add to each resource.

        Returns the slope and curvature of the log evidence in that mean.
        """
        elapsed, self._time = max(0.0, now - self._time), now
        self._usual += -np.expm1(-elapsed / AVERAGING_SECONDS) * (0.9 * self.background + 0.1 * _USUAL - self._usual)
        self.background += -np.expm1(-elapsed / MEMORY_SECONDS) * (self._usual - self.background)

        # The chance that utilisation is below each edge, by background level. A logistic approximates the normal.
        scale = (0.55 * np.sqrt(variance + 0.03**2))[:, None, None]
        below = 0.5 + 0.5 * np.tanh((_EDGES - LEVELS[:, None] - mean[:, None, None]) / (2 * scale))
        prior = np.diff(np.einsum("rj,rje->re", self.background, below), prepend=0, append=1) + 1e-4
        self.utilisation = self.network.infer(prior, readings).marginals()

        likelihood = self.utilisation / prior
        drops = (likelihood[:, :-1] - likelihood[:, 1:])[:, :, None]
        density = below * (1 - below) / scale
        slope = -(self.background * (density @ drops)[:, :, 0]).sum(axis=1)
        second = (self.background * ((density * (1 - 2 * below) / scale) @ drops)[:, :, 0]).sum(axis=1)
        self.background *= (below @ drops)[:, :, 0] + likelihood[:, -1:] + 1e-3
        self.background /= self.background.sum(axis=1, keepdims=True)
        return slope, second - slope**2


class BayesianBelief(Belief):
    """Each intensity is a Gaussian, narrowed by reports and by run times (assumed-density filtering)."""

    def __init__(
        self, state: PlanningState, parameters: Floats, make_layout: Callable[[Node], CounterLayout] = CounterLayout
    ) -> None:
        super().__init__(state)
        self._parameters, self._make_layout = parameters, make_layout
        self._variances = np.zeros((1, 3))
        self.filters: dict[int, NodeFilter] = {}

    def _grow(self, rows: int) -> None:
        super()._grow(rows)
        self._variances = np.vstack([self._variances, np.tile(_INTENSITY_VARIANCE, (rows, 1))])

    def _prior_intensity(self, kernel: str) -> Floats:
        return np.asarray(MEAN_INTENSITY)

    def _learn_from_counters(self, node: int, readings: Readings) -> None:
        table, now = self.table, self.state.now
        if node not in self.filters:
            self.filters[node] = NodeFilter(CounterNetwork(self._make_layout(table.nodes[node]), self._parameters), now)
        node_filter, resources = self.filters[node], table.node_resources[node]

        # Tasks of one kernel share their unknown, so their loads add before they are squared.
        devices = np.flatnonzero((table.node_of == node) & (self.row_on > 0))
        rows, row_of = np.unique(self.row_on[devices], return_inverse=True)
        loads = np.zeros((len(rows), len(table.share)))
        np.add.at(loads, (row_of[:, None], table.resources_of[devices]), table.share_of[devices])
        loads, kinds = loads[:, resources], node_filter.network.layout.kinds
        means, variances = self.intensities[rows], self._variances[rows]

        mean, variance = (loads * means[:, kinds]).sum(axis=0), (loads**2 * variances[:, kinds]).sum(axis=0)
        slope, curvature = node_filter.update(now, readings, mean, variance)
        self.background[resources] = node_filter.background @ LEVELS
        self.deviation[resources] = moments(node_filter.utilisation)[1]

        by_kind = np.eye(3)[kinds]
        variances = variances / (1 + variances * np.maximum(0, -(loads**2 * curvature) @ by_kind))
        self.intensities[rows] = np.clip(means + variances * ((loads * slope) @ by_kind), 0, 1)
        self._variances[rows] = np.maximum(variances, LEAST_VARIANCE)

    def _learn_from_run(self, device: int, log_error: float, interference: Floats, factors: Floats) -> None:
        row, slope = self.row_on[device], interference / factors
        variances = self._variances[row]
        gain = variances * slope / (RUN_VARIANCE + variances @ slope**2)
        self.intensities[row] = np.clip(self.intensities[row] + gain * log_error, 0, 1)
        self._variances[row] = np.maximum(variances * (1 - gain * slope), LEAST_VARIANCE)
