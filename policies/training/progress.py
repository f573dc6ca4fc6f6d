"""How far a training run has come, and what is left of its budget."""

import time
from typing import Literal

import numpy as np
from msgspec import Struct

from duetto.policies.training.settings import Trainer

FIRST_TRAINING_SEED = 1_000_000
"""Lower seeds never reach `TrainingTask.collect`, so they are safe for validation and for reports."""

Phase = Literal["start", "imitation", "reinforcement"]


class Validation(Struct, frozen=True):
    """A checkpoint, and its geometric means over the validation cases."""

    phase: Phase
    steps: int
    validation: dict[str, float]

    @property
    def score(self) -> float:
        return self.validation["score"]


class TrainingProgress(Struct):
    """All that a checkpoint holds besides tensors."""

    phase: Phase = "start"
    steps: int = 0
    seconds: float = 0.0
    rollouts: int = 0
    updates: int = 0
    validated_at: int = 0  # steps
    first: Validation | None = None
    best: Validation | None = None
    curves_bytes: int = 0


class TrainingBudget:
    """Divides the run's decisions and time between its phases, and draws its seeds."""

    def __init__(self, trainer: Trainer, seed: int, progress: TrainingProgress) -> None:
        self.progress = progress
        self._trainer = trainer
        self._seed = seed
        self._began = time.monotonic() - progress.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def done(self) -> float:
        """The share of the whole run that is done, by decisions or by time."""
        by_time = self.seconds / self._trainer.time if self._trainer.time else 0.0
        return min(1.0, max(self.progress.steps / self._trainer.steps, by_time))

    @property
    def phase_done(self) -> float:
        start, end = self._phase_span
        return max(0.0, min(1.0, (self.done - start) / (end - start))) if end > start else 1.0

    @property
    def steps_left(self) -> int:
        """In this phase."""
        return round(self._phase_span[1] * self._trainer.steps) - self.progress.steps

    def phase_over(self) -> bool:
        return self.steps_left <= 0 or self.phase_done >= 1

    def pause(self) -> bool:
        """Whether the trainer should hand back, for a validation."""
        return self.phase_over() or self.progress.steps - self.progress.validated_at >= self._trainer.validate_every

    def rollout_seeds(self, count: int) -> list[int]:
        """Seeds depend on the rollout's number alone, so neither resuming nor the number of actors changes them."""
        first, self.progress.rollouts = self.progress.rollouts, self.progress.rollouts + count
        return [self._draw(0, number) for number in range(first, first + count)]

    def update_seed(self) -> int:
        return self._draw(1, self.progress.updates)

    @property
    def _phase_span(self) -> tuple[float, float]:
        share = self._trainer.imitation.share
        return (0.0, share) if self.progress.phase == "imitation" else (share, 1.0)

    def _draw(self, stream: int, number: int) -> int:
        return int(np.random.default_rng([self._seed, stream, number]).integers(FIRST_TRAINING_SEED, 2**31))
