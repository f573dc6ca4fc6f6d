"""Checking that the networks' minimum throughputs, their floors, can be met, and explaining a conflict."""

import decimal
from collections.abc import Sequence

import numpy as np

from duetto.platform.chains.colocation_cost import Mappings
from duetto.platform.chains.devices import quoted
from duetto.platform.chains.rates import MAX_LOAD, Floats
from duetto.platform.errors import InputError
from duetto.policies.colocation.scoring import Budget, Evaluator, WeightedThroughput
from duetto.policies.colocation.tree_search import TreeSearch

_SEARCH_BUDGET = Budget(evaluations=9000)
_SOLVER_BELOW = 1.1  # If the search ends with a load between 1 and this, the exact solver is tried too.
_SOLVER_SECONDS = 2.0


class FloorsError(InputError):
    """The floors cannot all be met. `conflict` names the networks in conflict, and `nearest` has floors that hold."""

    def __init__(self, conflict: Sequence[str], nearest: dict[str, float]) -> None:
        floors = ", ".join(f"{name} {floor:g}" for name, floor in nearest.items())
        unmet = f"floors of {quoted(conflict)} cannot all" if conflict[1:] else f"floor of {quoted(conflict)} cannot"
        super().__init__(f"the {unmet} be met; the nearest floors that can are: {floors}")
        self.conflict, self.nearest = tuple(conflict), nearest


def feasible_mapping(objective: WeightedThroughput, starts: Mappings) -> Mappings:
    """Return a mapping that meets every floor, or raise `FloorsError`."""
    floors = objective.model.targets.floors
    mapping, floor_load = _least_loaded(objective, floors, starts)
    if floor_load <= MAX_LOAD:
        return mapping
    # Drop each floor, the least demanding first, and restore it if the rest can then be met.
    conflicting = floors.copy()
    for network in np.argsort(floors / objective.model.solo_gpu_rates()):
        conflicting[network] = 0
        if floors[network] and _least_loaded(objective, conflicting, mapping[None])[1] <= MAX_LOAD:
            conflicting[network] = floors[network]
    names = [network.name for network in objective.model.networks]
    nearest = zip(names, _nearest_floors(objective, floors, conflicting, mapping), strict=True)
    raise FloorsError([names[number] for number in np.flatnonzero(conflicting)], dict(nearest))


def _least_loaded(objective: WeightedThroughput, floors: Floats, starts: Mappings) -> tuple[Mappings, float]:
    """Return a mapping that meets these floors, or else the closest one, and its busiest unit's load."""
    model = objective.model

    def negated_load(mappings: Mappings) -> tuple[Floats, Floats]:
        busy = objective.loads(mappings) @ floors
        return -busy.max(axis=1), 1 - busy / (busy.max(axis=1, keepdims=True) + 1e-12)

    evaluator = Evaluator(negated_load, _SEARCH_BUDGET, enough=-MAX_LOAD)
    TreeSearch(model, evaluator).run(starts)
    if MAX_LOAD < -evaluator.best_score < _SOLVER_BELOW:
        from duetto.policies.colocation.exact_solver import least_loaded_mapping

        if (solved := least_loaded_mapping(model, floors, _SOLVER_SECONDS).mapping) is not None:
            evaluator(solved[None])
    return evaluator.best_mappings[0], -evaluator.best_score


def _nearest_floors(objective: WeightedThroughput, floors: Floats, conflicting: Floats, start: Mappings) -> list[float]:
    """Cut the conflicting floors by one factor, or cut all the floors if that leaves those twice as much."""

    def greatest_factor(cut: Floats) -> float:
        def factor(mappings: Mappings) -> tuple[Floats, Floats]:
            loads = objective.loads(mappings)
            room, needed = objective.safe_floor_load - loads @ (floors - cut), loads @ cut + 1e-12
            factors = (room / needed).min(axis=1)
            return factors, np.clip(room - needed * factors[:, None], 0, 1)

        evaluator = Evaluator(factor, _SEARCH_BUDGET)
        TreeSearch(objective.model, evaluator).run(start[None])
        return evaluator.best_score

    few, every = greatest_factor(conflicting), greatest_factor(floors)
    cut, factor = (conflicting, few) if few > every / 2 else (floors, every)
    rounding = decimal.Context(prec=3, rounding=decimal.ROUND_DOWN)
    return [
        float(rounding.create_decimal(f"{floor * factor:.9g}")) if lowered else float(floor)
        for floor, lowered in zip(floors, cut, strict=True)
    ]
