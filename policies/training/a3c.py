"""Asynchronous advantage actor-critic (Mnih et al., 2016): actors compute gradients, and none waits for another."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from duetto.policies.training.batches import Batch, average, join
from duetto.policies.training.learner import Learner, load_weights
from duetto.policies.training.losses import explained_variance, total_loss
from duetto.policies.training.progress import TrainingBudget
from duetto.policies.training.rollouts import Report, RolloutWorker, Workers, require_decisions
from duetto.policies.training.settings import A3C
from duetto.policies.training.task import Weights


class Gradient(NamedTuple):
    arrays: Weights
    decisions: int
    report: Report


def train_a3c(learner: Learner, workers: Workers, budget: TrainingBudget, a3c: A3C) -> Iterator[Report]:
    """Applies each gradient as it arrives and sends its actor the newest weights, until the budget asks for a pause."""
    progress = budget.progress
    sent_at: list[int] = []

    def calls() -> Iterator[Callable[[RolloutWorker], Gradient]]:
        while not budget.pause():
            sent_at.append(progress.updates)
            seeds = budget.rollout_seeds(a3c.rollouts)
            yield partial(
                compute_gradient,
                weights=learner.weights(),
                seeds=seeds,
                at_most=budget.steps_left,
                a3c=a3c,
                progress=budget.phase_done,
            )

    for number, gradient in workers.run(calls()):
        if gradient.decisions > budget.steps_left:
            continue  # other actors have used up the budget meanwhile
        progress.steps += gradient.decisions
        learning_rate = a3c.learning_rate * a3c.schedule.at(budget.phase_done)
        gradient.report.learner.update(
            gradient_norm=learner.apply(gradient.arrays, learning_rate),
            staleness=progress.updates - sent_at[number],
            learning_rate=learning_rate,
        )
        yield gradient.report


def compute_gradient(
    worker: RolloutWorker, weights: Weights, seeds: list[int], at_most: int, a3c: A3C, progress: float = 0.0
) -> Gradient:
    """Runs in the actor: act with these weights, then differentiate the loss at the same weights."""
    rollout = require_decisions(join([worker.collect(weights, seed, progress) for seed in seeds], at_most))
    batch = Batch.of(rollout, torch.device("cpu")).with_advantages(a3c.normalize_advantages)
    network = worker.network
    load_weights(network, weights)
    network.zero_grad()
    reports = []
    for part in batch.minibatches(a3c.minibatch):  # only to bound memory: the gradients add up
        judgement = network(part.inputs)
        policy_loss = -part.mean(judgement.log_prob * part.advantage)
        loss, report = total_loss(policy_loss, judgement, part, a3c.value_weight, a3c.entropy_weight)
        (loss * part.samples / batch.samples).backward()
        reports.append(report)

    means = average(reports)
    means["explained_variance"] = explained_variance(batch, means["value_loss"])
    arrays = {name: tensor.grad.numpy() for name, tensor in network.named_parameters() if tensor.grad is not None}
    return Gradient(arrays, rollout.decisions, Report(means, rollout.metrics))
