"""Imitating the task's teacher, so that reinforcement learning starts from a sensible policy and critic."""

from collections.abc import Iterator

import torch

from duetto.policies.training.batches import Batch, average
from duetto.policies.training.learner import Learner
from duetto.policies.training.losses import explained_variance, total_loss
from duetto.policies.training.progress import TrainingBudget
from duetto.policies.training.rollouts import Report, RolloutWorker, Workers, gather
from duetto.policies.training.settings import Trainer


def imitate(learner: Learner, workers: Workers, budget: TrainingBudget, trainer: Trainer) -> Iterator[Report]:
    """Raises the likelihood of the teacher's decisions until the budget asks for a pause."""
    imitation = trainer.imitation
    while not budget.pause():
        rollout = gather(workers, RolloutWorker.demonstrate, learner.weights(), imitation.rollouts, budget)
        batch = Batch.of(rollout, learner.device)
        torch.manual_seed(budget.update_seed())
        learning_rate = imitation.learning_rate * trainer.schedule.at(budget.phase_done)
        steps = []
        for minibatch in (part for _ in range(imitation.epochs) for part in batch.minibatches(imitation.minibatch)):
            judgement = learner.network(minibatch.inputs)
            policy_loss = -minibatch.mean(judgement.log_prob)
            loss, report = total_loss(policy_loss, judgement, minibatch, imitation.value_weight, entropy_weight=0)
            report["teacher_probability"] = minibatch.mean(judgement.log_prob.detach().exp()).item()
            report["gradient_norm"] = learner.descend(loss, learning_rate)
            steps.append(report)

        means = average(steps)
        means.update(explained_variance=explained_variance(batch, means["value_loss"]), learning_rate=learning_rate)
        yield Report(means, rollout.metrics)
