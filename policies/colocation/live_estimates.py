"""Estimating, from what runs, each network's demand and how far its predicted times are from the real ones."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean

import numpy as np

from duetto.platform.chains.rates import Floats

_WINDOWS = 4  # Rates are taken over this many of the latest updates.
_DECAY = 0.8  # Each update that measures a unit multiplies the weight of its earlier times by this.
_SHIFT = 1.5  # If times change by this factor, the inputs have changed, and the earlier times are dropped.
_MIN_REQUESTS = 3
_FORGET_SECONDS = 300.0  # After this long off a unit, a network is judged there by its times on the other units.
_FLOOR_TOLERANCE = 0.95


@dataclass
class Activity:
    """These are one network's totals over some time."""

    seconds: float = 0.0
    arrived: int = 0
    completed: int = 0
    request_seconds: float = 0.0  # This is the number of requests present, summed over time.
    waiting_seconds: float = 0.0  # For this long, some request was waiting for a stage.
    work: dict[str, Floats] = field(default_factory=dict)  # By unit: requests done, seconds taken, seconds predicted.

    def add_work(self, unit: str, requests: float, seconds: float, predicted: float) -> None:
        self.work[unit] = np.array([requests, seconds, predicted]) + self.work.get(unit, 0.0)

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(
            self.seconds - earlier.seconds,
            self.arrived - earlier.arrived,
            self.completed - earlier.completed,
            self.request_seconds - earlier.request_seconds,
            self.waiting_seconds - earlier.waiting_seconds,
            {unit: work - earlier.work.get(unit, 0.0) for unit, work in self.work.items()},
        )

    def seconds_per_request(self) -> dict[str, float]:
        """Leave out the units that have run too few requests to tell."""
        return {unit: work[1] / work[0] for unit, work in self.work.items() if round(work[0], 6) >= _MIN_REQUESTS}

    @property
    def is_backlogged(self) -> bool:
        return self.waiting_seconds > self.seconds / 2


class NetworkEstimate:
    def __init__(self) -> None:
        self._windows: deque[Activity] = deque(maxlen=_WINDOWS)
        self._work: dict[str, Floats] = {}
        self._unused_seconds: dict[str, float] = {}

    def observe_times(self, window: Activity) -> None:
        measured = {unit: work for unit, work in window.work.items() if work[0] > 0 and work[2] > 0}
        for unit, work in measured.items():
            earlier = self._work.get(unit, np.zeros(3))
            if work[0] >= _MIN_REQUESTS and unit in self._work:
                change = work[1] / work[2] / (earlier[1] / earlier[2])
                earlier = earlier * (1 / _SHIFT < change < _SHIFT)
                if change <= 1 / _SHIFT:  # Otherwise the old, longer times would keep it off the other units.
                    self._work = {other: times for other, times in self._work.items() if other in measured}
            self._work[unit], self._unused_seconds[unit] = earlier * _DECAY + work, 0.0
        for unit in self._work.keys() - measured.keys() if measured else ():
            self._unused_seconds[unit] += window.seconds
            if self._unused_seconds[unit] > _FORGET_SECONDS:
                del self._work[unit]

    def observe_demand(self, window: Activity) -> None:
        latest = self._windows[-1] if self._windows else window
        stopped = not window.request_seconds and latest.arrived >= _MIN_REQUESTS
        if stopped or window.is_backlogged != latest.is_backlogged:
            self._windows.clear()
        self._windows.append(window)

    def factors(self, units: list[str]) -> list[float]:
        """Return the measured over the predicted time on each unit.

        A unit that is not measured is taken to be like the others, unless those are far slower than predicted. That
        may be their own fault, which only a move to this unit can show.
        """
        known = {unit: work[1] / work[2] for unit, work in self._work.items() if round(work[0], 6) >= _MIN_REQUESTS}
        usual = min(geometric_mean(known.values()), _SHIFT) if known else 1.0
        return [known.get(unit, usual) for unit in units]

    def demand(self, service_seconds: float) -> float:
        """Return the rate that the network would take if it had the board to itself. It is unlimited until measured.

        Clients that wait for their answers send less when they are kept waiting, so the arrivals of a backlogged
        network say too little. By Little's law, it could take the number of requests present, each `service_seconds`.
        """
        if not (seconds := sum(window.seconds for window in self._windows)):
            return math.inf
        arrivals = sum(window.arrived for window in self._windows) / seconds
        if not self._windows[-1].is_backlogged:
            return arrivals
        present = sum(window.request_seconds for window in self._windows) / seconds
        return max(arrivals, present / max(service_seconds, 1e-9))

    def rate(self) -> float:
        seconds = sum(window.seconds for window in self._windows)
        return sum(window.completed for window in self._windows) / seconds if seconds else 0.0

    def misses(self, floor: float, service_seconds: float) -> bool:
        """A floor is missed only by a network that has kept asking for more than it got."""
        if len(self._windows) < _WINDOWS or not self._windows[-1].is_backlogged:
            return False
        rounding = 1 / sum(window.seconds for window in self._windows)
        return self.rate() + rounding < _FLOOR_TOLERANCE * min(floor, self.demand(service_seconds))


Estimates = Mapping[str, NetworkEstimate]
