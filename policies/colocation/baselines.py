"""Two simpler ways to map blocks, for comparison with the tree search: a greedy split and a genetic search."""

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.policies.colocation.mutations import Mutator
from duetto.policies.colocation.scoring import Evaluator

_POPULATION = 192
_ELITE = 8


def greedy_split(model: AnalyticModel) -> Mappings:
    """Put each block in turn on the unit that it leaves least loaded, with the board shared out by priority."""
    priorities, floors, ceilings = model.targets
    seconds = np.maximum(model.least_seconds, 1e-9)
    spare = max(model.capacity.sum() - floors @ seconds, 0)
    rates = np.minimum(floors + spare * priorities / (priorities.sum() or 1) / seconds, ceilings)
    mapping, busy = np.zeros(len(model.blocks), np.intp), np.zeros(len(model.units))
    for network in np.argsort(-priorities, kind="stable"):
        for block in range(model.starts[network], model.starts[network + 1]):
            time = model.seconds[block] + model.transfers[block, mapping[block - 1]]
            after = busy + max(rates[network], 1e-9) * time * (1 + model.contention) / model.capacity
            mapping[block] = unit = after.argmin()
            busy[unit] = after[unit]
    return mapping


def genetic_search(model: AnalyticModel, evaluator: Evaluator, starts: Mappings, seed: int = 0) -> None:
    """Search with tournaments, two-point crossover and elitism, and the same mutations as the tree search."""
    mutator = Mutator(model, seed)
    rng, places = mutator.rng, np.arange(len(model.blocks))
    population = np.concatenate([starts, mutator.random_mappings(_POPULATION)])
    scores = evaluator(population)[0]
    while evaluator.spent < 1:
        entrants = rng.integers(len(population), size=(2, _POPULATION, 3))
        winners = np.take_along_axis(entrants, scores[entrants].argmax(axis=2, keepdims=True), axis=2)[..., 0]
        low, high = np.sort(rng.integers(len(places) + 1, size=(2, _POPULATION, 1)), axis=0)
        children = np.where((places >= low) & (places < high), *population[winners])
        children[::2] = mutator.mutate(children[::2])
        elite = np.argsort(-scores)[:_ELITE]
        population = np.concatenate([population[elite], children])
        scores = np.concatenate([scores[elite], evaluator(children)[0]])
