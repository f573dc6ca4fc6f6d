"""Corrects submitters' run times by a ridge regression of log(actual / stated) on the job's name and its node."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job
from duetto.platform.core.policy import Site

DEFAULT_RUNTIME = 3600.0

_MOST_EXACT = 256  # names and nodes; an exact update takes their number squared
_MOST_FEATURES = 200_000
_DECIMALS = 6  # factors are rounded, so that ties stay ties
_LARGEST_LOG = 30.0


def told_runtime(job: Job, default: float) -> float:
    told = job.limit if job.estimate is None else job.estimate
    return default if told is None else told


def name_of(job: Job) -> str:
    return job.name or job.program


class RidgeCorrection:
    """Kept up to date by recursive least squares, which gives exactly the ridge solution.

    Beyond `_MOST_EXACT` names and nodes it drops their covariances, so that an update takes constant time.
    """

    def __init__(self, penalty: float = 0.5) -> None:
        self.penalty = penalty
        self._clear()

    def _clear(self) -> None:
        self._features: dict[str, int] = {"": 0}  # 0 stands for whatever has not been seen, and keeps weight 0
        self._weights = np.zeros(_MOST_EXACT)
        self._variances = np.full(_MOST_EXACT, 1 / self.penalty)
        self._covariance: NDArray[np.float64] | None = np.diag(self._variances)
        self._site_features = np.zeros(0, np.int64)
        self._sites_of: dict[str, list[int]] = {}
        self._site_factors: NDArray[np.float64] | None = None
        self._name_factors: dict[str, float] = {}

    def _feature(self, key: str) -> int:
        if key not in self._features:
            index = self._features[key] = len(self._features)
            self._site_features[self._sites_of.get(key, [])] = index
            if index == len(self._weights):
                self._covariance = None
                self._weights = np.pad(self._weights, (0, index))
                self._variances = np.pad(self._variances, (0, index), constant_values=1 / self.penalty)
        return self._features[key]

    def observe(self, name: str, nodes: Sequence[str], ratio: float) -> None:
        """A job ran `ratio` times as long as its submitter said.

        A gang's nodes count equally; with no nodes, only the name is corrected.
        """
        if len(self._features) > _MOST_FEATURES:
            self._clear()
        indices = [self._feature(f"name:{name}"), *(self._feature(f"node:{node}") for node in nodes)]
        row = np.full(len(indices), 1 / max(len(nodes), 1))
        row[0] = 1.0
        error = min(max(math.log(ratio), -_LARGEST_LOG), _LARGEST_LOG) - self._weights[indices] @ row
        if self._covariance is None:
            spread = self._variances[indices] * row
            gain = spread / (1 + spread @ row)
            self._weights[indices] += gain * error
            self._variances[indices] -= gain * spread
        else:
            size = len(self._features)
            covariance = self._covariance[:size, :size]
            spread = row @ covariance[indices]
            gain = spread / (1 + spread[indices] @ row)
            self._weights[:size] += gain * error
            covariance -= gain[:, None] * spread
            self._variances[:size] = covariance.diagonal()
        self._site_factors = None
        self._name_factors.clear()

    def name_factor(self, name: str) -> float:
        factor = self._name_factors.get(name)
        if factor is None:
            index = self._features.get(f"name:{name}")
            if index is None:
                return 1.0
            factor = self._name_factors[name] = round(math.exp(self._weights[index]), _DECIMALS)
        return factor

    def site_factors(self, sites: Sequence[Site]) -> NDArray[np.float64]:
        """The factor of each site's node."""
        if len(sites) != len(self._site_features):
            keys = [f"node:{site.node.name}" for site in sites]
            self._site_features = np.array([self._features.get(key, 0) for key in keys], np.int64)
            self._sites_of = {}
            for index, key in enumerate(keys):
                self._sites_of.setdefault(key, []).append(index)
            self._site_factors = None
        if self._site_factors is None:
            factors = np.exp(self._weights[self._site_features]).round(_DECIMALS)
            self._site_factors = np.maximum(factors, 10.0**-_DECIMALS)
        return self._site_factors

    def dump(self) -> dict[str, Any]:
        size = len(self._features)
        return {
            "features": list(self._features),
            "weights": self._weights[:size].tolist(),
            "variances": self._variances[:size].tolist(),
            "covariance": None if self._covariance is None else self._covariance[:size, :size].tolist(),
        }

    def load(self, data: dict[str, Any]) -> None:
        self._clear()
        for key in data["features"]:
            self._feature(key)
        size = len(self._features)
        self._weights[:size] = data["weights"]
        self._variances[:size] = data["variances"]
        if self._covariance is not None:
            self._covariance[:size, :size] = data["covariance"]
