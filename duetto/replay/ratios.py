"""How much better one policy or topology did than another, and how sure that is."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np

NEGLIGIBLE = 0.005
"""A change of less than this part is neither better nor worse."""


class Ratio(NamedTuple):
    """Of two policies' or topologies' figures.

    People are shown `unperturbed`, so that it agrees with the figures beside it however many replays there were.
    The replays say only whether to trust it.
    """

    value: float  # the geometric mean over the replays
    low: float | None  # its 95% interval, if there was more than one replay
    high: float | None
    unperturbed: float  # on the jobs as they are

    @property
    def is_clear(self) -> bool:
        """Whether the whole interval is on the same side of 1 as the unperturbed ratio."""
        if self.low is None or self.high is None:
            return False
        return max(self.high, self.unperturbed) < 1 or min(self.low, self.unperturbed) > 1

    @property
    def is_doubtful(self) -> bool:
        """Whether there were perturbed replays, and they do not bear the change out."""
        return self.low is not None and not self.is_clear

    @property
    def direction(self) -> str:
        """`better` or `worse`, for a figure that should be low; empty if the change is negligible or doubtful."""
        if abs(self.unperturbed - 1) < NEGLIGIBLE or self.is_doubtful:
            return ""
        return "better" if self.unperturbed < 1 else "worse"

    def change(self) -> str:
        return _as_change(self.unperturbed)

    def interval(self) -> str:
        return "" if self.low is None or self.high is None else f"{_as_change(self.low)} to {_as_change(self.high)}"


def format_ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.change()} ({ratio.interval()})" if ratio.low != ratio.high else ratio.change()


def mean_over_replays(values: Sequence[float]) -> float:
    """The geometric mean, so that two of them have the ratio that `paired_ratio` gives; the plain mean if one is 0."""
    if len(set(values)) == 1:
        return values[0]
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def paired_ratio(values: Sequence[float], references: Sequence[float]) -> Ratio | None:
    """Of each replay's value to the reference's in the same replay; None where a zero leaves it undefined.

    The first replay is the unperturbed one.
    """
    if list(values) == list(references):
        bound = 1.0 if len(values) > 1 else None
        return Ratio(1.0, bound, bound, 1.0)
    if not all(value > 0 for value in (*values, *references)):
        return None
    first = values[0] / references[0]
    if len(values) == 1:
        return Ratio(first, None, None, first)
    from scipy.special import stdtrit  # Student's t

    logs = np.log(values) - np.log(references)
    margin = stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / np.sqrt(len(logs))
    mean, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
    return Ratio(mean, low, high, first)


def _as_change(ratio: float) -> str:
    percent = (ratio - 1) * 100
    if ratio >= 10:
        return f"{ratio:,.0f}×"
    return "0%" if abs(percent) < 0.05 else f"{percent:+.{1 if abs(percent) < 10 or percent < -99 else 0}f}%"
