"""An evolution strategy (Salimans et al., 2017), to polish a trained policy as it serves: without sampling.

Each problem is played with the weights moved one way, and then the opposite way. No gradient passes through a network.
"""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from duetto.policies.training.learner import Learner
from duetto.policies.training.progress import TrainingBudget
from duetto.policies.training.rollouts import Report, RolloutWorker, Workers
from duetto.policies.training.settings import ES
from duetto.policies.training.task import Weights

_CLEAR_GAP = 0.02  # a gap in the logarithm of the cost counts no more beyond this, so chaotic problems drown no others


class MirroredTrial(NamedTuple):
    gradient: Weights
    gap: float
    decisions: int


def train_es(learner: Learner, workers: Workers, budget: TrainingBudget, es: ES) -> Iterator[Report]:
    """Updates the learner until the budget asks for a pause, with a report after each update."""
    while not budget.pause():
        weights, seeds = learner.weights(), budget.rollout_seeds(max(es.rollouts, workers.size))
        calls = (partial(try_both_ways, weights=weights, seed=seed, deviation=es.deviation) for seed in seeds)
        trials = [trial for _, trial in sorted(workers.run(calls), key=lambda pair: pair[0])]
        budget.progress.steps += min(sum(trial.decisions for trial in trials), budget.steps_left)
        gradient = {name: np.mean([trial.gradient[name] for trial in trials], axis=0) for name in trials[0].gradient}
        learning_rate = es.learning_rate * es.schedule.at(budget.phase_done)
        report = {"gradient_norm": learner.apply(gradient, learning_rate), "learning_rate": learning_rate}
        yield Report(report, {"cost_gap": fmean(abs(trial.gap) for trial in trials)})


def try_both_ways(worker: RolloutWorker, weights: Weights, seed: int, deviation: float) -> MirroredTrial:
    """Runs in the actor."""
    rng, scales = np.random.default_rng([seed, 3]), worker.task.search_scales(weights, seed)
    noise = {
        name: (rng.standard_normal(scale.shape) * (scale > 0)).astype(np.float32) for name, scale in scales.items()
    }
    (more, decisions), (less, others) = (
        worker.task.cost(weights | {name: weights[name] + step * scales[name] * noise[name] for name in noise}, seed)
        for step in (deviation, -deviation)
    )
    slope = (more - less) / (abs(more - less) + _CLEAR_GAP)
    return MirroredTrial(
        {name: np.float32(slope) * each for name, each in noise.items()}, more - less, decisions + others
    )
