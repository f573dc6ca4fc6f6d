"""Deciding when a running pipeline should change its plan."""

import math
from collections import deque
from collections.abc import Sequence

from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Kernel, mean_costs
from duetto.platform.chains.pipeline_cost import Plan, Stage, plan_cost
from duetto.policies.pipelines.planner import DEFAULT_BALANCE, NoPlanError, Objective, best_plan

WINDOW = 8  # The alternative plan is the best for this many of the latest items.

MARGIN = 0.1  # A gain of less than this fraction is within the error of the fitted times, and is ignored.

_DRIFT = 0.03  # The alternative is planned again only once some cost has changed by this fraction.


class Replanner:
    """This adds up the time lost to the best alternative plan, and switches once that exceeds the cost of switching.

    A brief change of input therefore causes no switch. A switch that is undone before it has paid for itself doubles
    the loss needed for the next, so an input that keeps alternating settles on one plan.
    """

    def __init__(self, pool: DevicePool, objective: Objective = "throughput", balance: float = DEFAULT_BALANCE) -> None:
        self.pool, self._objective, self._balance = pool, objective, balance
        self._recent: deque[Sequence[Kernel]] = deque(maxlen=WINDOW)
        self._planned_for: Sequence[Kernel] = ()
        self._since_planning = 0
        self._alternative: tuple[Stage, ...] = ()
        self._previous: tuple[Stage, ...] = ()
        self._lost_seconds = 0.0
        self._saved_seconds = self._last_switch_cost = 0.0  # Both refer to the latest switch.
        self._backoff = 1.0
        self.stages: tuple[Stage, ...] = ()
        self.loading_seconds = 0.0  # The latest switch took this long, not counting draining.

    def observe(self, kernels: Sequence[Kernel]) -> bool:
        """Record the next item's costs. Return whether `stages` changed, in which case the item takes the new plan."""
        current = plan_cost(self.stages, kernels, self.pool) if self.stages else None
        if current is None or math.isinf(current.period):  # The item may be too large for this plan's memory.
            self._switch(best_plan(kernels, self.pool, self._objective, self._balance).stages, 0.0)
            self._recent.append(kernels)
            return True
        self._recent.append(kernels)
        self._update_alternative()
        if self._previous:
            self._saved_seconds += max(0.0, self._advantage(current, plan_cost(self._previous, kernels, self.pool)))
        if self._alternative in ((), self.stages):
            self._lost_seconds = 0.0
            return False
        alternative = plan_cost(self._alternative, kernels, self.pool)
        self._lost_seconds = max(
            0.0, self._lost_seconds + self._advantage(alternative, current) - MARGIN * current.period
        )
        cost = self.switching_cost(current, alternative)
        if self._lost_seconds <= cost * self._backoff:
            return False
        self._backoff = (
            self._backoff * 2 if self._saved_seconds < 2 * self._last_switch_cost else max(1.0, self._backoff / 2)
        )
        self._switch(self._alternative, cost)
        return True

    def change_pool(self, pool: DevicePool) -> None:
        """Switch at once to the best plan for other devices."""
        stages = best_plan(mean_costs(self._recent), pool, self._objective, self._balance).stages
        self.pool, self._alternative, self._planned_for, self.stages = pool, (), (), ()
        self._switch(stages, 0.0)

    def switching_cost(self, old: Plan, new: Plan) -> float:
        """Return the time to drain the old stages, load the new ones and reconfigure their FPGAs."""
        draining = sum(busy * stage.devices for stage, busy in zip(old.stages, old.busy, strict=True))
        changed = [self.pool.groups[stage.model] for stage in new.stages if stage not in old.stages]
        return draining + self.loading_seconds + max((group.reconfiguration for group in changed), default=0.0)

    def _switch(self, stages: tuple[Stage, ...], cost: float) -> None:
        self._previous, self.stages = self.stages, stages
        self._lost_seconds, self._saved_seconds, self._last_switch_cost = 0.0, 0.0, cost

    def _update_alternative(self) -> None:
        self._since_planning += 1
        if self._since_planning < WINDOW // 2:
            return
        self._since_planning = 0
        kernels = mean_costs(self._recent)
        if self._planned_for and all(map(_nearly_equal, kernels, self._planned_for)):
            return
        self._planned_for = kernels
        try:
            self._alternative = best_plan(kernels, self.pool, self._objective, self._balance).stages
        except NoPlanError:  # Each item fits in some plan, but no one plan holds them all.
            self._alternative = ()

    def _advantage(self, plan: Plan, other: Plan) -> float:
        """Return what `plan` saves on one item. A saving in energy is converted to seconds of the other's running."""
        if math.isinf(plan.period) or math.isinf(other.period):
            return -math.inf if math.isinf(plan.period) else math.inf
        in_time = self._objective == "throughput" or not other.energy
        if self._objective == "balanced":
            # Energy decides only between plans that are both fast enough.
            in_time |= min(plan.period, other.period) < self._balance * max(plan.period, other.period)
        return other.period - plan.period if in_time else other.period * (1 - plan.energy / other.energy)


def _nearly_equal(one: Kernel, other: Kernel) -> bool:
    pairs = [(one.output_bytes, other.output_bytes), *zip(one.seconds.values(), other.seconds.values(), strict=True)]
    return all(math.isclose(first, second, rel_tol=_DRIFT) for first, second in pairs)
