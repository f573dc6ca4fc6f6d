"""Perturbs the network's outputs in the same way throughout an episode.

One booking changes an episode's cost far less than chance does, so noise drawn anew for each would teach nothing.
As in state-dependent exploration (Raffin et al., 2021), the noise is a random function of the inputs, drawn once
per episode. Each output is still Gaussian around the network's, so the usual likelihood ratios apply.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from duetto.policies.priced import spaces
from duetto.policies.priced.spaces import Actions, Agents, Array, Observation

_SHARED = 0.85  # the share of the noise's variance that is the same for all jobs or sites


class RecordedRound(NamedTuple):
    observation: Observation
    means: Actions
    actions: Actions


class Noise(NamedTuple):
    """For each kind of output, a row that is always added and a row for each feature."""

    ordering: Array
    placement: Array
    sites: Array

    @classmethod
    def draw(cls, rng: np.random.Generator, deviation: float) -> "Noise":
        def matrix(features: tuple[str, ...], terms: tuple[spaces.Term, ...]) -> Array:
            shares = np.array([_SHARED, *[1 - _SHARED] * len(features)])[:, None]
            drawn: Array = (rng.normal(0, deviation, (len(shares), len(terms))) * np.sqrt(shares)).astype(np.float32)
            return drawn

        return cls(
            matrix(spaces.JOB_FEATURES, spaces.ORDERING_TERMS),
            matrix(spaces.JOB_FEATURES, spaces.PLACEMENT_TERMS),
            matrix(spaces.SITE_FEATURES, spaces.SITE_TERMS),
        )

    def mirrored(self) -> "Noise":
        return Noise(*(-matrix for matrix in self))


class ExploringAgents:
    """Adds the noise to other agents' outputs, and records each round."""

    def __init__(self, agents: Agents, noise: Noise) -> None:
        self._agents, self._noise = agents, noise
        self.rounds: list[RecordedRound] = []

    def act(self, observation: Observation) -> Actions:
        means = self._agents.act(observation)
        jobs, sites = _directions(observation.jobs), _directions(observation.sites)
        parts = zip(means, (jobs, jobs, sites), self._noise, strict=True)
        actions = Actions(*(mean + noise[0] + features @ noise[1:] for mean, features, noise in parts))
        self.rounds.append(RecordedRound(observation, means, actions))
        return actions


def _directions(features: Array) -> Array:
    unit: Array = features / np.sqrt((features * features).sum(1, keepdims=True) + np.float32(1e-9))
    return unit


def log_density(actions: Any, means: Any, deviation: float) -> Any:
    """The log density of each row, for numpy arrays or torch tensors."""
    return -(((actions - means) / deviation) ** 2).sum(-1) / 2 - actions.shape[-1] * math.log(
        deviation * math.sqrt(2 * math.pi)
    )
