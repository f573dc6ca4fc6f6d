"""The settings of a training run, as conf/train.yaml and conf/trainer/ give and explain them."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta

from duetto.platform.topology import Document, NonNegative, Positive
from duetto.platform.units import Seconds

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Schedule(Document, frozen=True):
    """How the learning rate moves through a phase, as a multiple of its setting."""

    shape: Literal["constant", "linear", "cosine"]
    warm_up: Annotated[float, Meta(ge=0, lt=1)]
    final: Share

    def at(self, done: float) -> float:
        """The multiple when this share of the phase is done."""
        if done < self.warm_up:
            return done / self.warm_up
        decayed = (done - self.warm_up) / (1 - self.warm_up)
        left = {"constant": 1.0, "linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2}[self.shape]
        return self.final + (1 - self.final) * left


class Imitation(Document, frozen=True):
    share: Share
    rollouts: Count
    epochs: Count
    minibatch: Count
    learning_rate: Positive
    value_weight: NonNegative


class Trainer(Document, frozen=True, tag_field="algorithm"):
    """What all trainers have in common."""

    steps: Count
    time: Seconds | None
    actors: Annotated[int, Meta(ge=0, le=10_000)] | None
    device: str
    threads: Count
    validate_every: Count
    validate_first: bool
    rollouts: Count
    minibatch: Count
    learning_rate: Positive
    schedule: Schedule
    averaging: Share
    max_gradient_norm: Positive
    normalize_advantages: Literal["standardize", "scale", "none"]
    value_weight: NonNegative
    entropy_weight: NonNegative
    imitation: Imitation


class PPO(Trainer, frozen=True, tag="ppo"):
    epochs: Count
    clip: Positive
    target_kl: Positive | None


class A3C(Trainer, frozen=True, tag="a3c"):
    pass


class ES(Trainer, frozen=True, tag="es"):
    deviation: Positive


class Settings(Document, frozen=True, forbid_unknown_fields=False):
    """The part of the config that trainers read. Its other keys are for the task, by interpolation."""

    task: dict[str, Any]
    trainer: PPO | A3C | ES
    seed: Annotated[int, Meta(ge=0)]
    start_from: str | None
