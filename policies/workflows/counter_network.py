"""The Bayesian network of one node: hidden utilisations, the counters that they drive, and inference between them."""

from typing import NamedTuple

import numpy as np

from duetto.platform.workflows.counters import COUNTER_TYPES, CounterLayout, Readings
from duetto.platform.workflows.device_table import RESOURCE_KINDS, Floats, Indices

LEVELS: Floats = np.linspace(0, 1, 11)
"""The values that a utilisation can take."""

MODEL_ERROR = 0.04
"""This is added to each counter's standard error, since readings that all agree may still be wrong."""


def initial_parameters() -> Floats:
    """Gains, then thresholds, by counter type and kind of resource, before any learning."""
    shape = (len(COUNTER_TYPES), len(RESOURCE_KINDS))
    return np.stack([np.full(shape, 0.5), np.full(shape, 0.2)])


def moments(marginals: Floats) -> tuple[Floats, Floats]:
    """The mean and deviation of each distribution over the levels."""
    mean = marginals @ LEVELS
    return mean, np.sqrt(np.maximum(0, marginals @ LEVELS**2 - mean**2))


class Posterior(NamedTuple):
    """Weighted samples of every resource's level."""

    levels: Indices  # [samples, resources]
    weights: Floats

    def marginals(self) -> Floats:
        """[resources, levels]"""
        resources = self.levels.shape[1]
        cells = (self.levels + np.arange(resources) * len(LEVELS)).ravel()
        sums = np.bincount(cells, np.repeat(self.weights, resources), resources * len(LEVELS))
        return np.asarray(sums, float).reshape(resources, -1)


class CounterNetwork:
    """A counter's true value is the sum over its parents of gain × max(0, utilisation − threshold).

    N readings with mean m and deviation s put that value at m + s/√N · Student-t(N − 1).
    """

    def __init__(self, layout: CounterLayout, parameters: Floats, samples: int = 128) -> None:
        self.layout = layout
        resources = len(layout.kinds)
        self._offsets = np.arange(resources) * len(LEVELS)
        self._single = np.count_nonzero(layout.weights, axis=1) == 1
        self._joint = ~self._single
        self._parent = (layout.weights[self._single] > 0).astype(float)
        # One Latin hypercube serves every inference, so the same evidence always gives the same belief.
        strata = np.tile((np.arange(samples)[:, None] + 0.5) / samples, resources)
        self._uniforms = np.random.default_rng(0).permuted(strata, axis=0)[:, :, None]
        self.set_parameters(parameters)

    def set_parameters(self, parameters: Floats) -> None:
        self._gains, self._thresholds = map(self.layout.per_edge, parameters)
        excess = np.maximum(0, LEVELS - self._thresholds[:, :, None])
        response = (self.layout.weights * self._gains)[:, :, None] * excess  # [counters, resources, levels]
        self._single_response = response[self._single].sum(axis=1)
        self._joint_response = response[self._joint].reshape(-1, len(self._offsets) * len(LEVELS)).T.copy()

    def infer(self, prior: Floats, readings: Readings) -> Posterior:
        """Likelihood weighting, given each resource's prior over the levels.

        A counter with one parent is multiplied into that parent's prior before sampling, which is exact and keeps
        the weights even. Counters with several parents give the weights.
        """
        direct = self._parent.T @ _log_likelihood(self._single_response.T, readings, self._single).T
        cumulative = np.cumsum(prior * np.exp(direct - direct.max(axis=1, keepdims=True)), axis=1)
        levels = np.count_nonzero(self._uniforms > cumulative[:, :-1] / cumulative[:, -1:], axis=2)
        values = self._joint_response[(levels + self._offsets).T].sum(axis=0)
        log_weights = _log_likelihood(values, readings, self._joint).sum(axis=1)
        weights = np.exp(log_weights - log_weights.max())
        return Posterior(levels, weights / weights.sum())

    def gradient(self, posterior: Posterior, readings: Readings) -> Floats:
        """The gradient of the readings' log probability, which is the posterior mean of the likelihood's gradient."""
        excess = np.maximum(0, LEVELS[posterior.levels][:, None, :] - self._thresholds)
        residual = readings.mean - (self.layout.weights * self._gains * excess).sum(axis=2)
        spread, exponent = _student(readings)
        slope = posterior.weights[:, None] * 2 * exponent * residual / (spread + residual**2)
        by_gain = np.einsum("sc,scr->cr", slope, excess)
        by_threshold = -np.einsum("sc,scr->cr", slope, excess > 0) * self._gains
        gradient = np.zeros_like(initial_parameters())
        for table, by_edge in zip(gradient, (by_gain, by_threshold), strict=True):
            np.add.at(table, (self.layout.types[:, None], self.layout.kinds), by_edge * self.layout.weights)
        return gradient


def _student(readings: Readings) -> tuple[Floats, Floats]:
    """Student's density is proportional to (1 + residual² / spread) ** −exponent; a missing counter's is flat."""
    number = np.maximum(readings.number, 2)
    return (number - 1) * (readings.deviation**2 / number + MODEL_ERROR**2), (readings.number > 1) * number / 2


def _log_likelihood(values: Floats, readings: Readings, which: np.ndarray) -> Floats:
    spread, exponent = _student(readings)
    return np.asarray(-exponent[which] * np.log1p((values - readings.mean[which]) ** 2 / spread[which]))
