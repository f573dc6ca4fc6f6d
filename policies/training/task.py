"""What a learning problem gives to the trainers. PPO and A3C know nothing else about jobs or workflows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto import old_names

if TYPE_CHECKING:
    from torch import Tensor, nn

__getattr__ = old_names.lookup_in(__name__)

Weights = dict[str, NDArray[np.float32]]
"""A network's `state_dict`, as arrays."""

Nest = Any
"""Dicts of arrays that share their first dimension: one row per sample. dm-tree joins and splits them."""


@dataclass
class Rollout:
    """Experience gathered with one set of weights. A sample is one decision, or a padded sequence of them."""

    inputs: Nest  # observations and the actions taken
    log_prob: NDArray[np.float32]  # [samples] or [samples, steps, ...]; the next three have the same shape
    advantage: NDArray[np.float32]
    value_target: NDArray[np.float32]
    weight: NDArray[np.float32]  # of each decision in the loss; 0 for padding
    decisions: int  # taken to gather it, which is what `trainer.steps` counts
    metrics: dict[str, float] = field(default_factory=dict)


class Judgement(NamedTuple):
    """The network's present view of past decisions, shaped like `Rollout.log_prob`."""

    log_prob: "Tensor"
    entropy: "Tensor"
    value: "Tensor"
    auxiliary_loss: "Tensor | None" = None  # a scalar that is added to the loss


class TrainingTask(ABC):
    """A learning problem. Each rollout actor builds its own from the config."""

    kind: str
    """Names the policy in its file, such as `dual`."""

    progress: float = 0.0
    """The share of the training phase that is done. It is set before each `collect`, for a task that anneals."""

    @abstractmethod
    def network(self) -> "nn.Module":
        """A fresh network. Called on `Rollout.inputs`, as tensors, it returns a `Judgement`."""

    def upgraded(self, weights: Weights) -> Weights:
        """The weights of a policy file, in the shapes that the network has now."""
        return weights

    @abstractmethod
    def collect(self, weights: Weights, seed: int) -> Rollout:
        """Act with these weights on the training problem that `seed` draws."""

    def demonstrate(self, weights: Weights, seed: int) -> Rollout:
        """A teacher's decisions, to imitate before reinforcement learning."""
        raise NotImplementedError(f"{self.kind} has no teacher to imitate")

    def cost(self, weights: Weights, seed: int) -> tuple[float, int]:
        """For an evolution strategy: the logarithm of the cost of serving one training problem, and its decisions."""
        raise NotImplementedError

    def search_scales(self, weights: Weights, seed: int) -> Weights:
        """The weights that such a strategy varies on that problem, each with its scale; 0 leaves one as it is."""
        return {name: np.abs(array) + np.abs(array).mean() for name, array in weights.items()}

    @abstractmethod
    def validation_cases(self) -> int:
        """How many problems are kept apart from training, to choose the best checkpoint."""

    @abstractmethod
    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        """Positive ratios to the baselines on one such problem; the lowest geometric mean of `score` is best."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON data for the policy file: `network`, the settings that serving needs, and `training_data`."""
