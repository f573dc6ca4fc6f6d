"""How much better one policy or topology did than another, and how sure that is."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np


class Ratio(NamedTuple):
    """A geometric mean over replays, with its 95% interval if there was more than one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 1."""
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high

    def change(self) -> str:
        return _as_change(self.value)

    def interval(self) -> str:
        return "" if self.low is None or self.high is None else f"{_as_change(self.low)} to {_as_change(self.high)}"


def spelt(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.change()} ({ratio.interval()})" if ratio.interval() else ratio.change()


def typical(values: Sequence[float]) -> float:
    """The geometric mean, so that two of them have the ratio that `paired_ratio` gives; the plain mean if one is 0."""
    if len(set(values)) == 1:
        return values[0]
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def paired_ratio(values: Sequence[float], references: Sequence[float]) -> Ratio | None:
    """Of each replay's value to the reference's in the same replay; None where a zero leaves it undefined."""
    if list(values) == list(references):
        return Ratio(1.0, *[1.0, 1.0] if len(values) > 1 else [])
    if not all(value > 0 for value in (*values, *references)):
        return None
    logs = np.log(values) - np.log(references)
    if len(logs) == 1:
        return Ratio(float(np.exp(logs[0])))
    from scipy.special import stdtrit  # Student's t

    margin = stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / np.sqrt(len(logs))
    return Ratio(*np.exp(logs.mean() + np.array([0, -margin, margin])).tolist())


def _as_change(ratio: float) -> str:
    percent = (ratio - 1) * 100
    if ratio >= 10:
        return f"{ratio:,.0f}×"
    return "0%" if abs(percent) < 0.05 else f"{percent:+.{1 if abs(percent) < 10 or percent < -99 else 0}f}%"
