"""The dynamic program that finds a pipeline's optimal plans.

A plan's energy is `active + period × idle`. `active` adds up stage by stage, and `idle` follows from the devices in
use. Two prefixes can therefore be completed in the same ways, at the same costs, if they end at the same kernel, have
used the same devices, and agree on the stages at either side of their last transfer. The stage before the cut matters
because it sets a transfer that lengthens the next stage. Among such prefixes, the search keeps every label (period so
far, active) that no other label dominates.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel
from duetto.platform.chains.pipeline_cost import Stage, memory_limit, speedup
from duetto.platform.chains.rates import Floats
from duetto.platform.errors import InputError

MAX_STATES = 500_000
TOLERANCE = 1 + 1e-10
_TIE_BREAK = 1e-6  # These extra watts make the faster of two labels with equal energy win.
_CHUNK = 1 << 20  # At most this many extensions are compared at once.

Goal = Literal["period", "energy", "front"]
Indices = NDArray[np.intp]
Option = tuple[int, int]  # An option is a stage's model and its number of devices.


@dataclass(frozen=True)
class _Labels:
    """These prefixes are all followed by the same stage. Each extends one of `parents` by the stage `option`."""

    position: Indices  # Each prefix has done this many kernels.
    period: Floats
    active: Floats
    transfer: Floats  # The transfer into the next stage takes this long.
    parent: Indices  # This is a row of the concatenated `parents`.
    parents: Sequence["_Labels"] = ()
    option: Option = (0, 0)


@dataclass(frozen=True)
class PlanCandidate:
    """A complete plan, whose stages can be traced back from its row of `labels`."""

    period: float
    energy: float
    devices: int
    labels: _Labels
    row: int


class PlanSearch:
    def __init__(self, kernels: Sequence[Kernel], pool: DevicePool) -> None:
        self._size = len(kernels)
        self._groups = list(pool.groups.values())
        counts = pool.counts.values()
        if math.prod(count + 1 for count in counts) * sum(counts) ** 2 > MAX_STATES:
            raise InputError(f"{pool} are too many to plan for exactly; use fewer with --devices MODEL=N")
        self._work = [
            np.cumsum([0.0] + [kernel.seconds.get(model, 0.0) for kernel in kernels]) for model in pool.groups
        ]
        self._farthest_stops = [_farthest_stops(kernels, group.model, memory_limit(group)) for group in self._groups]
        self._transfers = [[_transfers(kernels, pool, one, other) for other in pool.groups] for one in pool.groups]
        self._max_idle_watts = sum(group.count * group.idle_watts for group in self._groups) + _TIE_BREAK

    def candidates(self, goal: Goal, floor: float = 0.0, cap: float = math.inf) -> list[PlanCandidate]:
        """Return plans with a period of at most `cap`, among which are the best for the goal.

        No plan is faster than `floor`, so a prefix gains nothing by being faster than that.
        """
        nothing = np.zeros(1)
        start = _Labels(np.zeros(1, np.intp), nothing + floor, nothing, nothing, np.zeros(1, np.intp))
        waiting: dict[int, dict[tuple[tuple[int, ...], Option], list[_Labels]]] = defaultdict(lambda: defaultdict(list))
        for option, used in self._options((0,) * len(self._groups)):
            waiting[sum(used)][used, option].append(start)
        candidates: list[PlanCandidate] = []
        for devices in range(1, sum(group.count for group in self._groups) + 1):
            for (used, option), parents in waiting.pop(devices, {}).items():
                idle = sum(count * group.idle_watts for count, group in zip(used, self._groups, strict=True))
                whole = self._extend(parents, option, None, goal, cap)
                energies = whole.active + whole.period * idle
                candidates += [
                    PlanCandidate(period, energy, devices, whole, row)
                    for row, (period, energy) in enumerate(zip(whole.period.tolist(), energies.tolist(), strict=True))
                ]
                if goal == "period" and len(energies):
                    cap = min(cap, whole.period.min())
                # The next stage matters only through its model and the narrower side of the transfer.
                shared: dict[Option, _Labels] = {}
                for (model, count), now_used in self._options(used):
                    link = (model, min(count, option[1]))
                    if link not in shared:
                        shared[link] = self._extend(parents, option, link, goal, cap)
                    if len(shared[link].position):
                        waiting[devices + count][now_used, (model, count)].append(shared[link])
        return candidates

    def stages(self, candidate: PlanCandidate) -> tuple[Stage, ...]:
        stages = []
        labels, row = candidate.labels, candidate.row
        while labels.parents:
            stop, (model, count), row = int(labels.position[row]), labels.option, int(labels.parent[row])
            for labels in labels.parents:  # noqa: B020
                if row < len(labels.position):
                    break
                row -= len(labels.position)
            stages.append(Stage(int(labels.position[row]), stop, self._groups[model].model, count))
        return tuple(reversed(stages))

    def _options(self, used: tuple[int, ...]) -> Iterator[tuple[Option, tuple[int, ...]]]:
        for model, group in enumerate(self._groups):
            for count in range(1, group.count - used[model] + 1):
                yield (model, count), (*used[:model], used[model] + count, *used[model + 1 :])

    def _extend(self, parents: list[_Labels], option: Option, link: Option | None, goal: Goal, cap: float) -> _Labels:
        """Find the best ways to add the stage `option`, when `link` follows it. None stands for the chain's end."""
        model, count = option
        group = self._groups[model]
        position = np.concatenate([labels.position for labels in parents])
        period = np.concatenate([labels.period for labels in parents])
        active = np.concatenate([labels.active for labels in parents])
        inward = np.concatenate([labels.transfer for labels in parents])
        work = self._work[model] / speedup(group, count)
        outward = np.zeros(self._size + 1) if link is None else self._transfers[model][link[0]] / link[1]
        extra_watts = count * (group.watts - group.idle_watts)

        first = np.full_like(position, self._size) if link is None else position + 1
        in_time = np.searchsorted(work, (work[position] + cap) * TOLERANCE - inward, side="right") - 1
        last = np.minimum(np.minimum(in_time, self._farthest_stops[model][position]), self._size - (link is not None))
        lengths = np.maximum(last - first + 1, 0)

        best = (position[:0], period[:0], active[:0], position[:0])
        for begin in range(0, len(position), step := max(1, _CHUNK // self._size)):
            some = lengths[begin : begin + step]
            rows = np.repeat(np.arange(begin, begin + len(some)), some)
            stops = first[rows] + np.arange(len(rows)) - np.repeat(np.cumsum(some) - some, some)
            busy = work[stops] - work[position[rows]] + inward[rows] + outward[stops]
            allowed = (busy <= cap * TOLERANCE) & (busy < math.inf)
            rows, stops, busy = rows[allowed], stops[allowed], busy[allowed]
            periods = np.concatenate([best[1], np.maximum(period[rows], busy)])
            actives = np.concatenate([best[2], active[rows] + extra_watts * busy])
            stops, rows = np.concatenate([best[0], stops]), np.concatenate([best[3], rows])
            kept = self._undominated(stops, periods, actives, goal)
            best = (stops[kept], periods[kept], actives[kept], rows[kept])
        return _Labels(best[0], best[1], best[2], outward[best[0]], best[3], parents, option)

    def _undominated(self, stops: Indices, period: Floats, active: Floats, goal: Goal) -> Indices:
        """Return the rows that no other row with the same stop dominates."""
        if len(stops) < 2:
            return np.arange(len(stops))
        if goal == "period":
            return self._least(period, stops)[np.unique(stops)]
        # A shorter period saves at most the idle power of every device, and nothing if a later stage is slower.
        worst_case = active + period * self._max_idle_watts
        fastest = self._least(worst_case if goal == "energy" else period, stops)[stops]
        least_active = self._least(active, stops)[stops]
        rows = np.flatnonzero(
            (period <= period[least_active]) & (active <= active[fastest])
        )  # This filter removes most rows before the sort.
        rows = rows[np.lexsort((active[rows], period[rows], stops[rows]))]
        rows = rows[_is_running_minimum(active[rows], stops[rows])]
        if goal == "energy":
            rows = rows[::-1]
            rows = rows[_is_running_minimum(worst_case[rows], -stops[rows])]
        return rows

    def _least(self, values: Floats, stops: Indices) -> Indices:
        """For each stop, return a row with the least value."""
        lowest = np.full(self._size + 1, math.inf)
        np.minimum.at(lowest, stops, values)
        winners = np.flatnonzero(values == lowest[stops])
        rows = np.zeros(self._size + 1, np.intp)
        rows[stops[winners]] = winners
        return rows


def _is_running_minimum(values: Floats, groups: Indices) -> NDArray[np.bool_]:
    """Mark the values that are below all those before them in their group. Groups must be in rising order."""
    ranks = np.empty(len(values), np.intp)
    ranks[np.argsort(values, kind="stable")] = np.arange(len(values))
    keys = ranks - groups * len(values)
    return np.asarray(keys == np.minimum.accumulate(keys))


def _farthest_stops(kernels: Sequence[Kernel], model: str, memory: float) -> Indices:
    """For each first kernel, return the farthest stop of a stage that the model can run and hold in memory."""
    needed = np.cumsum([0.0] + [kernel.memory for kernel in kernels])
    barred = np.cumsum([0] + [model not in kernel.seconds for kernel in kernels])
    held, runnable = np.searchsorted(needed, needed + memory, "right"), np.searchsorted(barred, barred, "right")
    return np.asarray(np.minimum(held, runnable) - 1)


def _transfers(kernels: Sequence[Kernel], pool: DevicePool, source: str, target: str) -> Floats:
    """For each stop, return the time to move the data that crosses there between two devices."""
    seconds = (pool.transfer_seconds(kernel, source, target) for kernel in kernels)
    return np.array([math.inf] + [math.inf if each is None else each for each in seconds])
