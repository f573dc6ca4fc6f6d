"""Who gains and who loses when one policy replaces another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from duetto.platform.simulation.trace import TraceJob
from duetto.platform.units import MILLI
from duetto.replay.ratios import Ratio, paired_ratio
from duetto.replay.trials import Trial

_LENGTHS = ((600, "under 10 min"), (3600, "10 min to 1 h"), (21600, "1 to 6 h"), (86400, "6 to 24 h"))

Label = tuple[tuple[int, float], str]  # what to sort by, and what to show


class Group(NamedTuple):
    label: str
    jobs: int
    before: float  # mean JCT under the baseline
    after: float
    ratio: Ratio | None

    @property
    def direction(self) -> str:
        return self.ratio.direction if self.ratio else ""

    def as_dict(self) -> dict[str, Any]:
        ratio = self.ratio and self.ratio._asdict()
        return self._asdict() | {"ratio": ratio, "direction": self.direction or None}


class JobGroups:
    """One scenario's jobs, divided by `user`, by `size` and by `runtime`."""

    def __init__(self, baseline: Trial) -> None:
        self._baseline = baseline
        ways = {"user": _user, "size": _size, "runtime": _length}
        self._ways = {way: _numbered(baseline.scenario.jobs, label_of) for way, label_of in ways.items()}

    def under(self, trial: Trial) -> dict[str, list[Group]]:
        """For each way of dividing the jobs, what each group gains or loses against the baseline."""
        return {way: self._groups(trial, labels, group_of) for way, (labels, group_of) in self._ways.items()}

    def _groups(self, trial: Trial, labels: list[str], group_of: np.ndarray) -> list[Group]:
        counts = np.bincount(group_of[self._baseline.timings[0].jobs], minlength=len(labels))
        before, after = (
            np.array([np.bincount(group_of[t.jobs], t.jct, len(labels)) for t in each.timings]).T
            / np.maximum(counts, 1)[:, None]
            for each in (self._baseline, trial)
        )
        return [
            Group(label, int(count), old[0], new[0], paired_ratio(new, old))
            for label, count, old, new in zip(labels, counts, before.tolist(), after.tolist(), strict=True)
            if count
        ]


def losers(groups: Sequence[Group]) -> list[Group]:
    """Those whose mean JCT rises, the largest rise first."""
    return sorted((group for group in groups if group.direction == "worse"), key=lambda g: g.before / g.after)


def _numbered(jobs: Sequence[TraceJob], label_of: Callable[[TraceJob], Label]) -> tuple[list[str], np.ndarray]:
    """The groups' labels in order, and each job's group by the job's number."""
    labels = {entry.job.id: label_of(entry) for entry in jobs}
    index = {label: number for number, label in enumerate(sorted(set(labels.values())))}
    group_of = np.zeros(max(labels) + 1, dtype=np.int64)
    group_of[list(labels)] = [index[label] for label in labels.values()]
    return [text for _, text in index], group_of


def _user(entry: TraceJob) -> Label:
    return (0, 0), entry.job.user or "(no user)"


def _size(entry: TraceJob) -> Label:
    request = entry.job.request
    kind, unit = ("gpu", "fpga", "npu", "cpu").index(request.kind), request.kind.upper()
    amount = request.nodes * request.amount / MILLI
    if amount <= 1:
        return ((kind, 1), f"1 {unit}") if amount == 1 else ((kind, 0), f"under 1 {unit}")
    most = 4
    while most < amount:
        most *= 4
    return (kind, most), f"{most // 4 + 1:,} to {most:,} {unit}s"


def _length(entry: TraceJob) -> Label:
    return next((((0, most), text) for most, text in _LENGTHS if entry.runtime < most), ((1, 0), "a day or more"))
