"""Scoring mappings within a budget of time or evaluations."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import MAX_LOAD, Floats, RateTargets, best_rates
from duetto.policies.colocation.estimator import CorrectedModel, Estimator

Score = Callable[[Mappings], tuple[Floats, Floats]]
"""A score function returns each mapping's score, and the fraction of each unit that the mapping leaves unused."""

_KEPT_MAPPINGS = 4

FLOOR_MARGIN = 1.08
"""Beyond the base model, loads are estimates, so a mapping is scored as if every floor were this many times higher.

That protects the floors, and also a network that depends on the little capacity that they leave on some unit.
"""


class WeightedThroughput:
    """The estimator is used only if transfers or contention are described, and every block has its layers."""

    def __init__(self, model: AnalyticModel, estimator: Estimator | None = None) -> None:
        self.model = model
        self.corrected = bool(estimator) and not model.is_base and all(block.layers for block in model.blocks)
        self.loads: Callable[[Mappings], Floats] = model.loads
        if estimator and self.corrected:
            self.loads = CorrectedModel(model, estimator).loads
        self._set_targets()

    def under(self, factors: Floats, demand: Floats | None = None) -> "WeightedThroughput":
        """Return the objective with its loads times `factors[unit, network]`, and its rates limited to `demand`."""
        other = copy.copy(self)
        other.loads = lambda mappings: self.loads(mappings) * factors
        if demand is not None:
            priorities, floors, ceilings = self.model.targets
            other.model = copy.copy(self.model)
            other.model.targets = RateTargets(priorities, np.minimum(floors, demand), np.minimum(ceilings, demand))
            other._set_targets()
        return other

    def _set_targets(self) -> None:
        priorities, floors, ceilings = self.model.targets
        self.safe_floor_load = MAX_LOAD if self.model.is_base else 1 / FLOOR_MARGIN
        raised = floors if self.model.is_base else floors * FLOOR_MARGIN
        self._targets = RateTargets(priorities, raised, ceilings + (raised - floors))

    def __call__(self, mappings: Mappings) -> tuple[Floats, Floats]:
        """Score by priority-weighted throughput. A mapping that endangers a floor scores its highest load, negated."""
        loads = self.loads(mappings)
        solution = best_rates(loads, self._targets)
        scores = np.where(solution.floor_load <= MAX_LOAD, solution.value, -solution.floor_load)
        return scores, 1 - (loads @ solution.rates[:, :, None])[:, :, 0]


@dataclass(frozen=True)
class Budget:
    """A search stops at whichever limit comes first. If that is `evaluations`, the same seed gives the same result."""

    seconds: float = math.inf
    evaluations: float = math.inf


class Evaluator:
    """This scores mappings, counts them against the budget, and remembers the best few."""

    def __init__(self, score: Score, budget: Budget, enough: float = math.inf) -> None:
        self._score, self._budget, self._start = score, budget, time.monotonic()
        self._enough = enough
        self.evaluations = 0
        self._best: dict[float, Mappings] = {}

    def __call__(self, mappings: Mappings) -> tuple[Floats, Floats]:
        scores, slack = self._score(mappings)
        self.evaluations += len(mappings)
        best = int(scores.argmax())
        self._best.setdefault(float(scores[best]), mappings[best].copy())
        if len(self._best) > _KEPT_MAPPINGS:
            del self._best[min(self._best)]
        return scores, slack

    @property
    def spent(self) -> float:
        """Return the fraction of the budget that is used, or 1 once a score is good enough."""
        if self._best and self.best_score >= self._enough:
            return 1.0
        return max((time.monotonic() - self._start) / self._budget.seconds, self.evaluations / self._budget.evaluations)

    @property
    def best_score(self) -> float:
        return max(self._best)

    @property
    def best_mappings(self) -> Mappings:
        return np.array([self._best[score] for score in sorted(self._best, reverse=True)])
