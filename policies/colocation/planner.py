"""Choosing a mapping for a mix of networks, and a request rate for each network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from msgspec import structs

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.rates import Floats, best_rates
from duetto.platform.errors import InputError
from duetto.policies.colocation.baselines import genetic_search, greedy_split
from duetto.policies.colocation.estimator import Estimator
from duetto.policies.colocation.floors import feasible_mapping
from duetto.policies.colocation.scoring import Budget, Evaluator, WeightedThroughput
from duetto.policies.colocation.tree_search import TreeSearch

Method = Literal["tree", "genetic", "greedy", "gpu", "exact"]
PLAN_BUDGET = Budget(seconds=1.5, evaluations=150_000)
REMAP_BUDGET = Budget(seconds=0.5, evaluations=50_000)
STARVED_SHARE = 0.01  # The others give up this fraction of their throughput above their floors to starved networks.


@dataclass(frozen=True)
class Placement:
    """A placement is one network's part of a plan. Throughputs are per second."""

    name: str
    units: tuple[str, ...]  # Each block runs on the device model given here.
    throughput: float  # The network gets this rate when every network is busy.
    potential: float  # This is that rate divided by the rate that it reaches alone on the GPU.
    priority: float
    starved: bool  # The optimum gives a starved network nothing, so it has been given a small share instead.


@dataclass(frozen=True)
class MixPlan:
    networks: tuple[Placement, ...]
    value: float  # This is the priority-weighted sum of the throughputs.
    utilization: Mapping[str, float]
    meets_floors: bool
    corrected: bool  # This says whether the estimator corrected the loads.
    objective: WeightedThroughput
    mapping: Mappings
    runners_up: Mappings
    evaluations: int = 0


def plan_mix(
    networks: Sequence[Network],
    pool: DevicePool,
    estimator: Estimator | None = None,
    *,
    method: Method = "tree",
    budget: Budget = PLAN_BUDGET,
    dynamic: bool = False,
    seed: int = 0,
    previous: MixPlan | None = None,
) -> MixPlan:
    """Return the best mapping that the method finds within the budget, or raise `FloorsError`."""
    if method not in get_args(Method):
        raise InputError(f"the method {method!r} is none of {', '.join(get_args(Method))}")
    objective = mix_objective(networks, pool, estimator, dynamic=dynamic)
    return search_mapping(objective, method=method, budget=budget, seed=seed, previous=previous, require_floors=True)


def mix_objective(
    networks: Sequence[Network], pool: DevicePool, estimator: Estimator | None = None, *, dynamic: bool = False
) -> WeightedThroughput:
    """With `dynamic`, each priority is multiplied by the network's time on the GPU, divided by the mix's mean."""
    model = AnalyticModel(networks, pool)
    if dynamic:
        seconds = 1 / model.solo_gpu_rates()
        demands = zip(networks, seconds / seconds.mean(), strict=True)
        model = AnalyticModel([structs.replace(each, priority=each.priority * share) for each, share in demands], pool)
    return WeightedThroughput(model, estimator)


def search_mapping(
    objective: WeightedThroughput,
    *,
    method: Method = "tree",
    budget: Budget = PLAN_BUDGET,
    seed: int = 0,
    previous: MixPlan | None = None,
    require_floors: bool = False,
) -> MixPlan:
    """If the floors cannot be met and are not required, return the mapping that comes nearest to them."""
    model = objective.model
    starts = np.array([model.on_gpu(), greedy_split(model), _previous_mapping(model, previous)])
    feasible = feasible_mapping(objective, starts)[None] if require_floors else starts[:0]
    evaluator = Evaluator(objective, budget)
    if len(model.units) == 1:  # There is only one mapping.
        evaluator(starts[:1])
    elif method == "tree":
        TreeSearch(model, evaluator, seed).run(np.concatenate([feasible, starts]))
    elif method == "genetic":
        genetic_search(model, evaluator, np.concatenate([feasible, starts]), seed)
    elif method == "exact":
        from duetto.policies.colocation.exact_solver import best_mapping

        solved = best_mapping(model, budget.seconds).mapping
        evaluator(feasible if solved is None else np.concatenate([feasible, solved[None]]))
    else:
        evaluator(starts[:1] if method == "gpu" else starts[1:2])
    best = evaluator.best_mappings
    plan = plan_for_mapping(objective, _consolidated(objective, best[0]))
    return replace(plan, runners_up=best[1:], evaluations=evaluator.evaluations)


def plan_for_mapping(objective: WeightedThroughput, mapping: Mappings, loads: Floats | None = None) -> MixPlan:
    """Give the mapping its best rates, for the predicted loads or for measured ones."""
    model = objective.model
    loads = objective.loads(mapping[None])[0] if loads is None else loads
    solution, alone = best_rates(loads[None], model.targets), model.solo_gpu_rates()
    rates, floors, ceilings = solution.rates[0], model.targets.floors, model.targets.ceilings
    if (starved := rates < 1e-9 * alone).any():
        rates = rates - STARVED_SHARE * np.maximum(rates - floors, 0)
        needs = loads @ (alone * starved)
        share = (np.maximum(1 - loads @ rates, 0) / np.maximum(needs, 1e-12))[needs > 0].min(initial=1)
        rates = np.where(starved, np.minimum(share * alone, ceilings), rates)
    placements = tuple(
        Placement(
            network.name,
            tuple(model.units[unit].model for unit in mapping[model.owner == number]),
            float(rates[number]),
            float(rates[number] / alone[number]),
            float(network.priority),
            bool(starved[number]),
        )
        for number, network in enumerate(model.networks)
    )
    return MixPlan(
        placements,
        float(rates @ model.targets.priorities),
        dict(zip(model.pool.groups, (loads @ rates).tolist(), strict=True)),
        bool((rates >= floors * (1 - 1e-9)).all()),
        objective.corrected,
        objective,
        mapping,
        runners_up=np.empty((0, len(mapping)), np.intp),
    )


def _consolidated(objective: WeightedThroughput, mapping: Mappings) -> Mappings:
    """Put each network on one unit where that loses nothing, because a search leaves idle networks scattered."""
    model = objective.model
    for number in range(len(model.networks)):
        own = model.owner == number
        totals = model.seconds[own].sum(axis=0)
        units = [unit for unit in np.argsort(totals) if np.isfinite(totals[unit])]
        options = np.array([*(np.where(own, unit, mapping) for unit in units), mapping])
        scores, _ = objective(options)
        if scores[-1] >= 0:
            mapping = options[np.argmax(np.isclose(scores, scores[-1], rtol=1e-12, atol=0))]
    return mapping


def _previous_mapping(model: AnalyticModel, previous: MixPlan | None) -> Mappings:
    """Keep the remaining networks on their previous units, where those still exist."""
    mapping, numbers = greedy_split(model), {name: number for number, name in enumerate(model.pool.groups)}
    before = {placement.name: placement.units for placement in previous.networks} if previous else {}
    for network, start in zip(model.networks, model.starts, strict=False):
        for place, (block, unit) in enumerate(zip(network.kernels, before.get(network.name, ()), strict=False)):
            if unit in numbers and unit in block.seconds:
                mapping[start + place] = numbers[unit]
    return mapping
