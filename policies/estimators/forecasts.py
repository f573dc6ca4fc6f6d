"""Distributions of a job's run time at speed 1."""

import math
from abc import ABC, abstractmethod
from statistics import NormalDist

from duetto.platform.simulation.results import SLOWDOWN_FLOOR

_OVERDUE = 0.5  # a job that has outlived all that was thought possible runs on for this share of its time so far
_NORMAL = NormalDist()


class Forecast(ABC):
    __slots__ = ("brevity", "ceiling", "informed", "log_mean", "mean", "sigma")

    mean: float
    log_mean: float
    sigma: float  # of the logarithm
    brevity: float  # the mean of 1 / run time: how much a second's wait adds to its slowdown
    ceiling: float  # a time that it will hardly pass
    informed: bool  # by the submitter's estimate or by like jobs, and not by a default

    @abstractmethod
    def remaining(self, elapsed: float) -> float:
        """The time that it is still expected to need, given that it has not ended yet."""


class LogNormal(Forecast):
    __slots__ = ()

    def __init__(self, log_mean: float, sigma: float, informed: bool = True) -> None:
        self.log_mean, self.sigma, self.informed = log_mean, sigma, informed
        self.mean = math.exp(log_mean + sigma**2 / 2)
        self.brevity = 1 / max(math.exp(log_mean - sigma**2 / 2), SLOWDOWN_FLOOR)
        self.ceiling = self.mean * math.exp(2 * sigma)

    def remaining(self, elapsed: float) -> float:
        """The median: a waiting job takes whichever of many runs ends first, which their means would put too late."""
        if elapsed <= 0:
            return math.exp(self.log_mean)
        z = (math.log(elapsed) - self.log_mean) / max(self.sigma, 1e-6)
        if z > 3:
            return _OVERDUE * elapsed
        return math.exp(self.log_mean - self.sigma * _NORMAL.inv_cdf(_NORMAL.cdf(-z) / 2)) - elapsed


class Precedents(Forecast):
    """Earlier run times, each with a weight. It can say that a job either crashes at once or runs for hours."""

    __slots__ = ("_cases",)

    def __init__(self, cases: list[tuple[float, float]], ceiling: float | None, informed: bool) -> None:
        self._cases, self.informed = cases, informed
        total = mean = brevity = logs = squares = 0.0
        for seconds, weight in cases:
            logarithm = math.log(seconds)
            total += weight
            mean += weight * seconds
            brevity += weight / (seconds if seconds > SLOWDOWN_FLOOR else SLOWDOWN_FLOOR)
            logs += weight * logarithm
            squares += weight * logarithm * logarithm
        self.mean, self.brevity, self.log_mean = mean / total, brevity / total, logs / total
        self.sigma = math.sqrt(max(squares / total - self.log_mean**2, 0))
        self.ceiling = ceiling or max(cases)[0]

    def remaining(self, elapsed: float) -> float:
        total = left = 0.0
        for seconds, weight in self._cases:
            if seconds > elapsed:
                total += weight
                left += weight * (seconds - elapsed)
        return left / total if total else _OVERDUE * elapsed
