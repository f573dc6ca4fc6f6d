"""The learnt numbers inside the inputs that combine several facts: a job's area, its bid and an option's total cost.

They have no gradient, because prices and sorting come after them. So PPO and A3C leave them near their starting values,
and the evolution strategy trains them.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from duetto.platform.simulation.trace import TraceJob


class Jobs(Enum):
    """The jobs to which a coefficient applies."""

    UNSTOPPABLE = auto()
    KNOWN_LENGTH = auto()
    UNKNOWN_LENGTH = auto()

    @classmethod
    def of(cls, traced: TraceJob) -> set["Jobs"]:
        if not traced.job.resumable:
            return {cls.UNSTOPPABLE}
        if traced.job.estimate is not None:
            return {cls.KNOWN_LENGTH}
        return {cls.UNKNOWN_LENGTH, cls.KNOWN_LENGTH} if traced.reports else {cls.UNKNOWN_LENGTH}


class Coefficient(NamedTuple):
    jobs: Jobs
    start: float
    step: float  # how far a weight of 1 moves it or, for a factor, its logarithm
    is_factor: bool = False

    def value(self, weight: float) -> float:
        change = self.step * min(max(weight, -_MOST_WEIGHT), _MOST_WEIGHT)
        return self.start * math.exp(change) if self.is_factor else self.start + change


_MOST_WEIGHT = 4.0  # keeps every power finite, whatever a policy file holds

# A policy file has one weight for each, in this order. inputs.pxd says what each one means.
COEFFICIENTS = {
    "area_size": Coefficient(Jobs.UNSTOPPABLE, 1, 0.35),
    "area_capacity": Coefficient(Jobs.UNSTOPPABLE, 0.5, 0.9),
    "area_part": Coefficient(Jobs.UNSTOPPABLE, 1, 0.35),
    "wait": Coefficient(Jobs.UNSTOPPABLE, 1.3, 0.35, is_factor=True),
    "doubt": Coefficient(Jobs.UNSTOPPABLE, 0, 0.7),
    "queue": Coefficient(Jobs.UNSTOPPABLE, 0.8, 1, is_factor=True),
    "contention": Coefficient(Jobs.UNSTOPPABLE, 0, 1.3),
    "arrivals": Coefficient(Jobs.UNSTOPPABLE, 0.5, 1.4, is_factor=True),
    "recent": Coefficient(Jobs.UNSTOPPABLE, 0.35, 1.4, is_factor=True),
    "long_run": Coefficient(Jobs.UNSTOPPABLE, 0, 0.6),
    "worth": Coefficient(Jobs.UNSTOPPABLE, 1.5, 0.7),
    "idle": Coefficient(Jobs.UNSTOPPABLE, 0.5, 1.6, is_factor=True),
    "outlast": Coefficient(Jobs.UNSTOPPABLE, 0.5, 1.6, is_factor=True),
    "overrun": Coefficient(Jobs.UNSTOPPABLE, 3, 1.8, is_factor=True),
    "known_length": Coefficient(Jobs.KNOWN_LENGTH, -0.4, 0.2),
    "known_size": Coefficient(Jobs.KNOWN_LENGTH, -0.4, 0.3),
    "known_capacity": Coefficient(Jobs.KNOWN_LENGTH, 0, 0.8),
    "known_staying": Coefficient(Jobs.KNOWN_LENGTH, 0.1, 1.2, is_factor=True),
    "restart": Coefficient(Jobs.KNOWN_LENGTH, 0.3, 2, is_factor=True),
    "unknown_level": Coefficient(Jobs.UNKNOWN_LENGTH, 1, 1.2, is_factor=True),
    "unknown_length": Coefficient(Jobs.UNKNOWN_LENGTH, -0.7, 0.3),
    "unknown_size": Coefficient(Jobs.UNKNOWN_LENGTH, -1, 0.4),
    "unknown_capacity": Coefficient(Jobs.UNKNOWN_LENGTH, 0, 0.6),
    "unknown_staying": Coefficient(Jobs.UNKNOWN_LENGTH, 0.1, 1.2, is_factor=True),
    "least_length": Coefficient(Jobs.UNKNOWN_LENGTH, 0.1, 1.5, is_factor=True),
    "siblings": Coefficient(Jobs.UNKNOWN_LENGTH, 0, 0.8),
}


def coefficient_values(weights: Iterable[float]) -> dict[str, float]:
    pairs = zip(COEFFICIENTS.items(), weights, strict=True)
    return {name: coefficient.value(float(weight)) for (name, coefficient), weight in pairs}
