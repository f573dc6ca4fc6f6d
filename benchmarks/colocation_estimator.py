"""Trains the shipped estimator on the simulated board: python -m benchmarks.colocation_estimator [OUT]"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.colocation_board import SimulatedBoard, members, random_mix, unseen_mixes
from duetto.platform.chains.colocation_cost import AnalyticModel
from duetto.policies.colocation.estimator import KIND, SHIPPED_ESTIMATOR, Estimator
from duetto.policies.colocation.estimator_training import fit_correction, initial_estimator
from duetto.policies.colocation.measurements import MeasuredLoads
from duetto.policies.colocation.mutations import Mutator
from duetto.policies.colocation.scoring import Budget, Evaluator, WeightedThroughput
from duetto.policies.colocation.tree_search import TreeSearch
from duetto.policies.files import Description, write_policy_file

MIXES, STEPS = 120, 1000


def train(board: SimulatedBoard, left_out: str | None = None) -> Estimator:
    """Train on random mappings, and on good ones and their neighbours, since those are what a search asks about."""
    networks = [network for name, network in board.networks.items() if name != left_out]
    reserved = {members(mix) for mix in unseen_mixes(board)}
    rng, observations = np.random.default_rng(0), []
    while len(observations) < MIXES:
        if members(mix := random_mix(networks, rng)) in reserved:
            continue
        model = AnalyticModel(mix, board.pool)
        evaluator = Evaluator(WeightedThroughput(model), Budget(evaluations=1000))
        mutator = Mutator(model, len(observations))
        TreeSearch(model, evaluator, len(observations)).run(model.on_gpu()[None])
        good = evaluator.best_mappings[rng.integers(len(evaluator.best_mappings), size=48)]
        mappings = np.concatenate([evaluator.best_mappings, mutator.mutate(good), mutator.random_mappings(32)])
        observations.append(MeasuredLoads(model, mappings, board.loads(model, mappings)))
    data = {
        "board": "simulated: Rock Pi layer tables (LW-GA), with contention from BetterTogether's measurements",
        "networks": [network.name for network in networks],
        "mixes": MIXES,
        "mappings": sum(len(observed.mappings) for observed in observations),
    }
    description = Description(KIND, training_data=data, command="python -m benchmarks.colocation_estimator")
    layers = [layer for network in networks for block in network.kernels for layer in block.layers]
    return fit_correction(initial_estimator(layers), observations, description, STEPS)


if __name__ == "__main__":
    write_policy_file(Path(sys.argv[1]) if sys.argv[1:] else SHIPPED_ESTIMATOR, train(SimulatedBoard()).file)
