"""Returns that are compared among several plays of the same arrivals, as in Decima (Mao et al., 2019).

Arrivals decide most of an episode's cost. Plays that share them differ only by their own decisions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.signal import lfilter

Floats = NDArray[np.float64]


class CostCurve(NamedTuple):
    """The cost that an episode has run up, which is linear between these times."""

    times: Floats
    costs: Floats

    @classmethod
    def of_spans(cls, begins: ArrayLike, ends: ArrayLike, rates: ArrayLike) -> "CostCurve":
        """Each span costs its rate per second, from its beginning to its end."""
        times, changes = np.concatenate((begins, ends)), np.concatenate((rates, np.negative(rates)))
        order = times.argsort(kind="stable")
        times, rate = times[order], changes[order].cumsum()
        return cls(times, np.concatenate(([0.0], (rate[:-1] * np.diff(times)).cumsum())))

    def to_come(self, times: Floats) -> Floats:
        return np.asarray(self.costs[-1] - np.interp(times, self.times, self.costs))


def same_arrival_advantages(curves: Sequence[CostCurve], times: Sequence[Floats]) -> list[Floats]:
    """For each play's decisions, at its `times`: how much less it has still to pay than the other plays have then."""
    advantages = []
    for play, own_times in enumerate(times):
        to_come = np.array([curve.to_come(own_times) for curve in curves])
        advantages.append((to_come.sum(0) - to_come[play]) / (len(curves) - 1) - to_come[play])
    return advantages


def same_arrival_gae(forecasts: Sequence[CostCurve], decay: float) -> list[Floats]:
    """Generalised advantage estimates (Schulman et al., 2016), with the other plays' mean as a further baseline.

    Each curve has, at each of its play's decisions and at a common last time, the cost so far plus the critic's value.
    """

    def discounted_surprises(costs: Floats) -> Floats:
        return np.asarray(lfilter([1.0], [1.0, -decay], -np.diff(costs)[::-1])[::-1])

    own = [discounted_surprises(curve.costs) for curve in forecasts]
    others = [
        discounted_surprises(
            np.mean([np.interp(curve.times, *each) for each in forecasts if each is not curve], axis=0)
        )
        for curve in forecasts
    ]
    # The other plays share the critic's errors, but bring noise of their own, so least squares sets their weight.
    ours, theirs = np.concatenate(own), np.concatenate(others)
    weight = np.clip(ours @ theirs / (theirs @ theirs + 1e-12), 0, 1)
    return [mine - weight * baseline for mine, baseline in zip(own, others, strict=True)]
