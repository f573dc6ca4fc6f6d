"""Proximal policy optimisation (Schulman et al., 2017): gather with all actors, then take several clipped steps."""

from collections.abc import Iterator
from functools import partial

import torch

from duetto.policies.training.batches import Batch, average
from duetto.policies.training.learner import Learner
from duetto.policies.training.losses import explained_variance, total_loss
from duetto.policies.training.progress import TrainingBudget
from duetto.policies.training.rollouts import Report, RolloutWorker, Workers, gather
from duetto.policies.training.settings import PPO

KL_TOLERANCE = 1.5  # one minibatch's estimate is noisy, so it may pass the target by this factor


def train_ppo(learner: Learner, workers: Workers, budget: TrainingBudget, ppo: PPO) -> Iterator[Report]:
    """Updates the learner until the budget asks for a pause, with a report after each update."""
    while not budget.pause():
        rollout = gather(
            workers, partial(RolloutWorker.collect, progress=budget.phase_done), learner.weights(), ppo.rollouts, budget
        )
        batch = Batch.of(rollout, learner.device).with_advantages(ppo.normalize_advantages)
        torch.manual_seed(budget.update_seed())
        learning_rate = ppo.learning_rate * ppo.schedule.at(budget.phase_done)
        yield Report(update(learner, batch, ppo, learning_rate), rollout.metrics)


def update(learner: Learner, batch: Batch, ppo: PPO, learning_rate: float) -> dict[str, float]:
    steps: list[dict[str, float]] = []
    for minibatch in (part for _ in range(ppo.epochs) for part in batch.minibatches(ppo.minibatch)):
        judgement = learner.network(minibatch.inputs)
        log_ratio = torch.where(minibatch.weight > 0, judgement.log_prob - minibatch.log_prob, 0)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - ppo.clip, 1 + ppo.clip)
        policy_loss = -minibatch.mean(torch.minimum(ratio * minibatch.advantage, clipped * minibatch.advantage))
        loss, report = total_loss(policy_loss, judgement, minibatch, ppo.value_weight, ppo.entropy_weight)

        with torch.no_grad():
            report["kl"] = minibatch.mean(ratio - 1 - log_ratio).item()
            report["clip_fraction"] = minibatch.mean((ratio != clipped).float()).item()
        if steps and ppo.target_kl is not None and report["kl"] > KL_TOLERANCE * ppo.target_kl:
            break
        report["gradient_norm"] = learner.descend(loss, learning_rate)
        steps.append(report)

    means = average(steps)
    return means | {
        "explained_variance": explained_variance(batch, means["value_loss"]),
        "first_kl": steps[0]["kl"],  # not 0 only if the actors' network and the learner's disagree
        "gradient_steps": len(steps),
        "learning_rate": learning_rate,
    }
