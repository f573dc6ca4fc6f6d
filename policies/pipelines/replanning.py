"""When to change plan in mid-stream."""

import math
from collections import deque
from collections.abc import Sequence

from duetto.platform.chains.devices import Pool
from duetto.platform.chains.kernels import Chain, Features, Kernel
from duetto.platform.chains.stages import Plan, Stage, cost_of
from duetto.policies.pipelines.planner import DEFAULT_BALANCE, NoPlanError, Objective, best_plan

WINDOW = 8
"""The rival plan is the best for this many of the latest items."""

MARGIN = 0.1
"""A gain of less than this share is within the error of the fitted times, and counts for nothing."""

_DRIFT = 0.03  # of any cost, before it is worth planning again


class Replanner:
    """Keeps count of the time lost to the best rival plan, and switches once that exceeds the cost of switching.

    So a passing change of input causes no switch. A switch that is undone before it has paid for itself doubles the
    loss needed for the next, so an input that swings to and fro settles on one plan.
    """

    def __init__(
        self, chain: Chain, pool: Pool, objective: Objective = "throughput", balance: float = DEFAULT_BALANCE
    ) -> None:
        self._chain, self._objective, self._balance = chain, objective, balance
        self._pool = pool
        self._recent: deque[Features] = deque(maxlen=WINDOW)
        self._planned_for: Sequence[Kernel] = ()
        self._since_planning = 0
        self._rival: tuple[Stage, ...] = ()
        self._former: tuple[Stage, ...] = ()
        self._lost = 0.0
        self._saved = self._owed = 0.0  # by the latest switch
        self._caution = 1.0
        self.stages: tuple[Stage, ...] = ()
        self.loading_seconds = 0.0  # that the latest switch took, besides draining

    def observe(self, features: Features, kernels: Sequence[Kernel] = ()) -> bool:
        """Take note of the next item. Returns whether `stages` changed, in which case the item goes the new way.

        `kernels` are the chain at these features, if the caller has them already.
        """
        kernels = kernels or self._chain.at(features)
        current = cost_of(self.stages, kernels, self._pool) if self.stages else None
        if current is None or math.isinf(current.period):  # as when the item is too large for this plan's memory
            self._switch(best_plan(kernels, self._pool, self._objective, self._balance).stages, 0.0)
            self._recent.append(features)
            return True
        if not self._chain.features:
            return False
        self._recent.append(features)
        self._update_rival()
        if self._former:
            self._saved += max(0.0, self._advantage(current, cost_of(self._former, kernels, self._pool)))
        if self._rival in ((), self.stages):
            self._lost = 0.0
            return False
        rival = cost_of(self._rival, kernels, self._pool)
        self._lost = max(0.0, self._lost + self._advantage(rival, current) - MARGIN * current.period)
        cost = self.switching_cost(current, rival)
        if self._lost <= cost * self._caution:
            return False
        self._caution = self._caution * 2 if self._saved < 2 * self._owed else max(1.0, self._caution / 2)
        self._switch(self._rival, cost)
        return True

    def use(self, pool: Pool) -> None:
        """Plan at once for other devices."""
        stages = best_plan(self._chain.at(*self._recent), pool, self._objective, self._balance).stages
        self._pool, self._rival, self._planned_for, self.stages = pool, (), (), ()
        self._switch(stages, 0.0)

    def switching_cost(self, old: Plan, new: Plan) -> float:
        """Seconds to drain the old stages, load the new ones and give FPGAs their new bitstreams."""
        draining = sum(busy * stage.devices for stage, busy in zip(old.stages, old.busy, strict=True))
        changed = [self._pool.groups[stage.model] for stage in new.stages if stage not in old.stages]
        return draining + self.loading_seconds + max((group.reconfiguration for group in changed), default=0.0)

    def _switch(self, stages: tuple[Stage, ...], cost: float) -> None:
        self._former, self.stages = self.stages, stages
        self._lost, self._saved, self._owed = 0.0, 0.0, cost

    def _update_rival(self) -> None:
        self._since_planning += 1
        if self._since_planning < WINDOW // 2:
            return
        self._since_planning = 0
        kernels = self._chain.at(*self._recent)
        if self._planned_for and all(map(_alike, kernels, self._planned_for)):
            return
        self._planned_for = kernels
        try:
            self._rival = best_plan(kernels, self._pool, self._objective, self._balance).stages
        except NoPlanError:  # each item fits somehow, but no one plan holds them all
            self._rival = ()

    def _advantage(self, plan: Plan, other: Plan) -> float:
        """What `plan` saves on one item, in seconds of the other's running."""
        if math.isinf(plan.period) or math.isinf(other.period):
            return -math.inf if math.isinf(plan.period) else math.inf
        in_time = self._objective == "throughput" or not other.energy
        if self._objective == "balanced":
            # Energy decides only between plans that are both fast enough.
            in_time |= min(plan.period, other.period) < self._balance * max(plan.period, other.period)
        return other.period - plan.period if in_time else other.period * (1 - plan.energy / other.energy)


def _alike(one: Kernel, other: Kernel) -> bool:
    pairs = [(one.output_bytes, other.output_bytes), *zip(one.seconds.values(), other.seconds.values(), strict=True)]
    return all(math.isclose(first, second, rel_tol=_DRIFT) for first, second in pairs)
