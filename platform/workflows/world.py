"""The simulated truth that policies must infer: kernels' appetites, outsiders' load, and noisy counters."""

import numpy as np

from duetto.platform.workflows.counters import READINGS_PER_REPORT, Readings, Wiring
from duetto.platform.workflows.graph import Step
from duetto.platform.workflows.machine import APPETITE_SHAPES, Floats, Machine

REPORT_PERIOD = 1.0
OUTSIDER_TICK = 5.0
OUTSIDER_DWELL = 30.0  # mean seconds between changes of one resource's outside load
OUTSIDER_LEVELS = (0.6, 1.0)

# Rows are counter types; columns are core, memory and PCIe. No policy reads these.
GAINS = np.array([[1, 0, 0], [0.8, 0, 0], [0, 0.7, 0.2], [0.25, 0.5, 0], [0, 0.3, 0], [0, 0, 0.85]])
THRESHOLDS = np.array([[0, 0, 0], [0.5, 0, 0], [0, 0.05, 0.1], [0.3, 0.25, 0], [0, 0.8, 0], [0, 0, 0.05]])
GAIN_SPREAD = 0.05  # between counters of one type
READING_NOISE = 0.15
MISSING_SHARE = 0.2


class World:
    """The same seed gives every policy the same appetites and the same outsiders."""

    def __init__(self, machine: Machine, seed: int = 0, time_noise: float = 0.0) -> None:
        self.machine = machine
        self.seed = seed
        self.time_noise = time_noise  # deviation of log(true time / estimate)
        self._outsider_random, self._counter_random = np.random.default_rng(seed).spawn(2)
        self._hidden_load = np.array([resource.hidden_load for resource in machine.resources] + [0.0])
        self._appetites: dict[str, Floats] = {}
        self._running = np.zeros(machine.resources_of.shape)  # the appetites of each unit's task
        self.has_outsiders = bool(self._hidden_load.any())
        self.outsiders = self._draw_outsiders()
        self.wirings = {index: Wiring(node) for index, node in enumerate(machine.nodes) if node.shared}
        self._responses = {index: self._response(wiring) for index, wiring in self.wirings.items()}

    def _response(self, wiring: Wiring) -> tuple[Floats, Floats]:
        spread = self._counter_random.lognormal(0, GAIN_SPREAD, (len(wiring.types), 1))
        return wiring.weights * wiring.per_arrow(GAINS) * spread, wiring.per_arrow(THRESHOLDS)

    def _draw_outsiders(self) -> Floats:
        size = len(self._hidden_load)
        present = self._outsider_random.random(size) < self._hidden_load / np.mean(OUTSIDER_LEVELS)
        return np.where(present, self._outsider_random.uniform(*OUTSIDER_LEVELS, size), 0)

    def move_outsiders(self, seconds: float) -> None:
        stays = self._outsider_random.random(len(self.outsiders)) < np.exp(-seconds / OUTSIDER_DWELL)
        self.outsiders = np.where(stays, self.outsiders, self._draw_outsiders())

    def appetite(self, kernel: str) -> Floats:
        """Drawn in the order in which kernels are first met, so that renaming one changes nothing."""
        if kernel not in self._appetites:
            random = np.random.default_rng([self.seed, len(self._appetites), 2])
            self._appetites[kernel] = random.beta(APPETITE_SHAPES[:, 0], APPETITE_SHAPES[:, 1])
        return self._appetites[kernel]

    def time_factors(self, tasks: int, number: int) -> Floats:
        """True time over estimate, for the tasks of the stream's `number`th graph."""
        return np.random.default_rng([self.seed, number, 1]).lognormal(0, self.time_noise, tasks)

    def occupy(self, unit: int, step: Step | None) -> None:
        self._running[unit] = self.appetite(step.kernel) if step else 0

    def utilisation(self) -> Floats:
        return np.minimum(1, self.outsiders + self.machine.total(self._running * self.machine.share_of))

    def slowdowns(self) -> Floats:
        """Of the task on each unit."""
        own = self._running * self.machine.share_of
        strain = self.machine.strain(self.outsiders + self.machine.total(own), own)
        return np.asarray((1 + self._running * strain).prod(axis=1))

    def report(self, node: int) -> Readings:
        gains, thresholds = self._responses[node]
        true = (gains * np.maximum(0, self.utilisation()[self.machine.node_resources[node]] - thresholds)).sum(axis=1)
        # The mean and deviation of normal readings, drawn directly.
        random, count, size = self._counter_random, READINGS_PER_REPORT, len(true)
        mean = true + random.normal(0, READING_NOISE / count**0.5, size)
        deviation = READING_NOISE * np.sqrt(random.chisquare(count - 1, size) / (count - 1))
        return Readings(mean, deviation, count * (random.random(size) >= MISSING_SHARE))
