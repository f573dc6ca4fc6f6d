"""The simulated truth that policies must infer: kernels' intensities, background load, and noisy counters."""

import numpy as np

from duetto.platform.workflows.counters import READINGS_PER_REPORT, CounterLayout, Readings
from duetto.platform.workflows.device_table import INTENSITY_SHAPES, DeviceTable, Floats

REPORT_PERIOD = 1.0
BACKGROUND_TICK = 5.0
BACKGROUND_DWELL = 30.0  # mean seconds between changes of one resource's background load
BACKGROUND_LEVELS = (0.6, 1.0)

# Rows are counter types; columns are core, memory and PCIe. No policy reads these.
GAINS = np.array([[1, 0, 0], [0.8, 0, 0], [0, 0.7, 0.2], [0.25, 0.5, 0], [0, 0.3, 0], [0, 0, 0.85]])
THRESHOLDS = np.array([[0, 0, 0], [0.5, 0, 0], [0, 0.05, 0.1], [0.3, 0.25, 0], [0, 0.8, 0], [0, 0, 0.05]])
GAIN_SPREAD = 0.05  # between counters of one type
READING_NOISE = 0.15
MISSING_SHARE = 0.2


class SimulatedContention:
    """The same seed gives every policy the same intensities and the same background load from other tenants."""

    def __init__(self, devices: DeviceTable, seed: int = 0) -> None:
        self.devices = devices
        self._seed = seed
        self._background_random, self._counter_random = np.random.default_rng(seed).spawn(2)
        self._hidden_load = np.array([resource.hidden_load for resource in devices.resources] + [0.0])
        self._intensities: dict[str, Floats] = {}
        self._running = np.zeros(devices.resources_of.shape)  # the intensities of each device's task
        self.has_background = bool(self._hidden_load.any())
        self.background = self._draw_background()
        self.layouts = {index: CounterLayout(node) for index, node in enumerate(devices.nodes) if node.shared}
        self._responses = {index: self._response(layout) for index, layout in self.layouts.items()}

    def _response(self, layout: CounterLayout) -> tuple[Floats, Floats]:
        spread = self._counter_random.lognormal(0, GAIN_SPREAD, (len(layout.types), 1))
        return layout.weights * layout.per_edge(GAINS) * spread, layout.per_edge(THRESHOLDS)

    def _draw_background(self) -> Floats:
        size = len(self._hidden_load)
        present = self._background_random.random(size) < self._hidden_load / np.mean(BACKGROUND_LEVELS)
        return np.where(present, self._background_random.uniform(*BACKGROUND_LEVELS, size), 0)

    def advance_background(self, seconds: float) -> None:
        stays = self._background_random.random(len(self.background)) < np.exp(-seconds / BACKGROUND_DWELL)
        self.background = np.where(stays, self.background, self._draw_background())

    def intensity(self, kernel: str) -> Floats:
        """Intensities are drawn in the order in which kernels are first met, so renaming one changes nothing."""
        if kernel not in self._intensities:
            random = np.random.default_rng([self._seed, len(self._intensities), 2])
            self._intensities[kernel] = random.beta(INTENSITY_SHAPES[:, 0], INTENSITY_SHAPES[:, 1])
        return self._intensities[kernel]

    def occupy(self, device: int, kernel: str | None) -> None:
        self._running[device] = 0 if kernel is None else self.intensity(kernel)

    def utilisation(self) -> Floats:
        return np.minimum(1, self.background + self.devices.total(self._running * self.devices.share_of))

    def slowdowns(self) -> Floats:
        """The slowdown of the task on each device."""
        devices, own = self.devices, self._running * self.devices.share_of
        others = (self.background + devices.total(own))[devices.resources_of] - own
        return np.asarray((1 + self._running * devices.interference(others)).prod(axis=1))

    def report(self, node: int) -> Readings:
        gains, thresholds = self._responses[node]
        true = (gains * np.maximum(0, self.utilisation()[self.devices.node_resources[node]] - thresholds)).sum(axis=1)
        # The mean and deviation of normal readings are drawn directly.
        random, count, size = self._counter_random, READINGS_PER_REPORT, len(true)
        mean = true + random.normal(0, READING_NOISE / count**0.5, size)
        deviation = READING_NOISE * np.sqrt(random.chisquare(count - 1, size) / (count - 1))
        return Readings(mean, deviation, count * (random.random(size) >= MISSING_SHARE))
