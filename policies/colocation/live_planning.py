"""Planning a running mix from measured times and demand: its rates, its order of service, and when to map it again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import Floats
from duetto.platform.errors import InputError
from duetto.platform.units import format_duration
from duetto.policies.colocation.floors import feasible_mapping
from duetto.policies.colocation.live_estimates import Estimates
from duetto.policies.colocation.ordering import Allowance
from duetto.policies.colocation.planner import STARVED_SHARE, MixPlan, plan_for_mapping
from duetto.policies.colocation.scoring import FLOOR_MARGIN, WeightedThroughput

# A network is guaranteed this many times its floor, so that a short delay does not miss it. It is planned as much above
# that again, so that it seldom falls behind, when it could not be interrupted.
_MARGIN = 1.01
_MIN_DEMAND = 1e-3
_TIME_CHANGE = 1.15  # The mapping is searched again when some time has changed by this factor,
_DEMAND_CHANGE = 0.15  # or some demand by this fraction of the board.
_MIN_GAIN = 0.05  # A smaller gain is within the error of the measurements, and is not worth loading blocks for.
_MIN_SEGMENT_SECONDS = 0.002  # Shorter segments would spend too much of their time on starting and stopping.
_WAIT_FRACTION = 0.25  # A network should wait for a less urgent one for at most this fraction of its own time.


class Conditions(NamedTuple):
    """What has been measured of a mix."""

    factors: Floats  # Entry `[unit, network]` is the measured over the predicted time.
    demand: Floats


class PlannedSegment(NamedTuple):
    """Consecutive blocks of one network on one unit, which run without interruption."""

    unit: int
    first: int
    stop: int
    profiled_seconds: float
    predicted_seconds: float
    fraction: float  # This is its part of the network's time on the unit.


def measured_factors(model: AnalyticModel, estimates: Estimates) -> Floats:
    return np.array([estimates[each.name].factors(list(model.pool.groups)) for each in model.networks]).T


def check_promises(objective: WeightedThroughput, plan: MixPlan, factors: Floats) -> None:
    """Raise an error if, at these measured times, the floors or a latency target cannot be met."""
    feasible_mapping(objective.under(factors * FLOOR_MARGIN), plan.mapping[None])
    seconds = LiveMapping(objective, plan.mapping).service_seconds(factors)
    for network, taken in zip(objective.model.networks, seconds, strict=True):
        if taken > network.latency_target:
            raise InputError(
                f"{network.name!r} takes {format_duration(taken)} with nothing else running, "
                f"so its latency target of {format_duration(network.latency_target)} cannot be met"
            )


def objective_under(objective: WeightedThroughput, conditions: Conditions) -> WeightedThroughput:
    return objective.under(conditions.factors, np.maximum(conditions.demand, _MIN_DEMAND))


def is_worth_switching(objective: WeightedThroughput, current: Mappings, other: Mappings) -> bool:
    now, then = objective(np.array([current, other]))[0]
    return bool(then > now + _MIN_GAIN * abs(now))


class LiveMapping:
    """A mapping of a mix, with what follows from it under given conditions."""

    def __init__(self, objective: WeightedThroughput, mapping: Mappings) -> None:
        self.objective, self.model, self.mapping = objective, objective.model, mapping
        self.counts = np.array([unit.count for unit in self.model.units])
        self._loads = objective.loads(mapping[None])[0]
        networks, priorities = self.model.networks, self.model.targets.priorities
        keys = [(each.latency_target, -priorities[n], self.model.least_seconds[n]) for n, each in enumerate(networks)]
        self._ranks = [sorted(keys).index(key) for key in keys]

    def conditions(self, estimates: Estimates) -> Conditions:
        factors = measured_factors(self.model, estimates)
        pairs = zip(self.model.networks, self.service_seconds(factors), strict=True)
        return Conditions(factors, np.array([estimates[each.name].demand(seconds) for each, seconds in pairs]))

    def service_seconds(self, factors: Floats) -> Floats:
        """Return the time that one request of each network takes if it never waits."""
        return np.asarray(self.counts @ (self._loads * factors))

    def plan(self, factors: Floats, demand: Floats | None = None) -> MixPlan:
        """Without `demand`, the rates are those that hold when every network is busy."""
        wanted = np.full(len(self.model.networks), math.inf) if demand is None else demand
        objective = objective_under(self.objective, Conditions(factors, wanted))
        return plan_for_mapping(objective, self.mapping, self._loads * factors)

    def allowances(self, conditions: Conditions) -> dict[str, Allowance]:
        """Each network may claim what the plan would give it if it asked for more, so a burst need not wait for one."""
        factors, demand = conditions
        networks, loads = self.model.networks, np.maximum(self._loads * factors, 1e-12)
        allowances = {}
        for number, network in enumerate(networks):
            raised = np.where(np.arange(len(networks)) == number, math.inf, demand)
            least = STARVED_SHARE / len(networks) / loads[:, number].max()
            guaranteed = min(max(network.min_throughput * _MARGIN, least), network.max_throughput)
            allowances[network.name] = Allowance(
                guaranteed=guaranteed,
                planned=max(self.plan(factors, raised).networks[number].throughput, guaranteed * _MARGIN),
                limit=network.max_throughput,
                rank=self._ranks[number],
                value=network.priority / float(self.counts @ loads[:, number]),
            )
        return allowances

    def differ(self, before: Conditions, after: Conditions) -> bool:
        """Return whether the conditions have changed enough for another mapping to be better."""
        if np.abs(np.log(after.factors / before.factors)).max() > math.log(_TIME_CHANGE):
            return True
        board_seconds = np.maximum(self.service_seconds(after.factors), 1e-9) / self.counts.sum()
        shares = [np.minimum(each.demand * board_seconds, 1) for each in (before, after)]
        return bool(np.abs(shares[1] - shares[0]).max() > _DEMAND_CHANGE)

    def segments(self, number: int) -> list[PlannedSegment]:
        """Cut one network wherever it changes unit, and often enough that a more urgent network need not wait long."""
        start, stop = self.model.starts[number : number + 2]
        units, seconds = self.mapping[start:stop], self.model.block_seconds(self.mapping[None])[0, start:stop]
        weights = seconds + 1e-12
        segments = []
        for unit, run in itertools.groupby(range(len(units)), units.__getitem__):
            blocks = list(run)
            for first, end in _even_parts(weights, blocks[0], blocks[-1] + 1, self._longest_wait(number, unit)):
                fraction = float(weights[first:end].sum() / weights[units == unit].sum())
                predicted = fraction * self._loads[unit, number] * self.counts[unit]
                segments.append(PlannedSegment(unit, first, end, float(seconds[first:end].sum()), predicted, fraction))
        return segments

    def _longest_wait(self, number: int, unit: int) -> float:
        """A network that shares the unit with no more urgent one is not cut there."""
        waits = [
            min(_WAIT_FRACTION * least, (other.latency_target - least) / 2)
            for other, rank, least, load in zip(
                self.model.networks, self._ranks, self.model.least_seconds, self._loads[unit], strict=True
            )
            if rank < self._ranks[number] and load > 0
        ]
        return float(max(min(waits, default=math.inf), _MIN_SEGMENT_SECONDS))


def _even_parts(seconds: Sequence[float] | Floats, first: int, stop: int, longest: float) -> Iterator[tuple[int, int]]:
    """Cut the blocks from `first` to `stop` into parts of about equal time, near `longest` where blocks allow it."""
    ends = np.cumsum(seconds[first:stop])
    count = max(math.ceil(ends[-1] / longest), 1)
    targets = ends[-1] * np.arange(1, min(count, 4 * len(ends))) / min(count, 4 * len(ends))
    cuts = {first + 1 + int(np.abs(ends - target).argmin()) for target in targets}
    return itertools.pairwise(sorted({first, *cuts, stop}))
