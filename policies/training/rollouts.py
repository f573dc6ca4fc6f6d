"""The one rollout path. Imitation, PPO, A3C and validation all send their calls to `Workers`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.components import build
from duetto.policies.training.batches import join
from duetto.policies.training.progress import TrainingBudget
from duetto.policies.training.task import Rollout, TrainingTask, Weights

T = TypeVar("T")


class Report(NamedTuple):
    """One update's points on the curves."""

    learner: dict[str, float]
    rollout: dict[str, float]


class RolloutWorker:
    """What a rollout actor holds. It keeps nothing between calls that matters, so any other can stand in for it."""

    def __init__(self, task_config: dict[str, Any]) -> None:
        self.task: TrainingTask = build(task_config, "task")
        if not isinstance(self.task, TrainingTask):
            raise InputError("task._target_ must name a subclass of duetto.policies.training.task.TrainingTask")

    @cached_property
    def network(self) -> nn.Module:
        return self.task.network()

    def collect(self, weights: Weights, seed: int, progress: float = 0.0) -> Rollout:
        torch.manual_seed(seed)
        self.task.progress = progress
        return self.task.collect(weights, seed)

    def demonstrate(self, weights: Weights, seed: int) -> Rollout:
        torch.manual_seed(seed)
        return self.task.demonstrate(weights, seed)

    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        torch.manual_seed(case)
        return self.task.validate(weights, case)


class Workers(ABC):
    size = 1
    replaced = 0  # how many were lost

    @abstractmethod
    def run(self, calls: Iterable[Callable[[RolloutWorker], T]]) -> Iterator[tuple[int, T]]:
        """Each call's number and result, as they finish. A call is drawn only once a worker is free for it."""


class InProcess(Workers):
    """One worker in this process, for `trainer.actors=0`."""

    def __init__(self, worker: RolloutWorker) -> None:
        self._worker = worker

    def run(self, calls: Iterable[Callable[[RolloutWorker], T]]) -> Iterator[tuple[int, T]]:
        return enumerate(call(self._worker) for call in calls)


def gather(
    workers: Workers, act: Callable[..., Rollout], weights: Weights, count: int, budget: TrainingBudget
) -> Rollout:
    """`count` rollouts, or one per worker if that is more, joined and charged to the budget.

    The order in which they finish makes no difference.
    """
    rollouts: dict[int, Rollout] = {}

    def calls() -> Iterator[Callable[[RolloutWorker], Rollout]]:
        for seed in budget.rollout_seeds(max(count, workers.size)):
            if sum(rollout.decisions for rollout in rollouts.values()) < budget.steps_left:
                yield partial(act, weights=weights, seed=seed)

    for number, rollout in workers.run(calls()):
        rollouts[number] = rollout
    joined = require_decisions(join([rollouts[number] for number in sorted(rollouts)], budget.steps_left))
    budget.progress.steps += joined.decisions
    return joined


def require_decisions(rollout: Rollout) -> Rollout:
    if not rollout.decisions or not rollout.weight.any():
        raise InputError("the workload leaves the policy nothing to decide on this topology, so it cannot learn")
    return rollout


def validate_on_all(workers: Workers, weights: Weights, cases: int) -> dict[str, float]:
    """The geometric mean of each ratio over the task's validation cases."""
    calls = (partial(RolloutWorker.validate, weights=weights, case=case) for case in range(cases))
    results = [result for _, result in sorted(workers.run(calls))]
    for case, result in enumerate(results):
        if "score" not in result or not all(0 < ratio < float("inf") for ratio in result.values()):
            raise DuettoError(f"validation case {case} must give a `score`, and only positive ratios: {result}")
    names = dict.fromkeys(name for result in results for name in result)
    return {name: geometric_mean([result[name] for result in results if name in result]) for name in names}
