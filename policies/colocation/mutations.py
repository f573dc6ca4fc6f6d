"""Drawing and mutating mappings at random, for the tree search and the genetic search."""

import math

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import Floats


class Mutator:
    """Changes apply to runs of neighbouring blocks, because every move from one unit to another has a cost."""

    def __init__(self, model: AnalyticModel, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._model = model
        self._places = np.arange(len(model.blocks))
        self._runnable = np.isfinite(model.seconds)

    def random_mappings(self, count: int) -> Mappings:
        """Draw mappings in which each network is cut into a few runs."""
        model, shape = self._model, (count, len(self._places))
        begins = self.rng.random(shape) < self.rng.uniform(0, 0.25, (count, 1))
        begins[:, model.starts[:-1]] = True
        run_start = np.maximum.accumulate(np.where(begins, self._places, 0), axis=1)
        return self.repaired(np.take_along_axis(self.rng.integers(len(model.units), size=shape), run_start, axis=1))

    def mutate(self, mappings: Mappings, block_weights: Floats | None = None) -> Mappings:
        """Make one to three changes to each mapping. `block_weights` has the probability of choosing each block."""
        mappings = mappings.copy()
        for share in (1, 0.6, 0.25):
            rows = self.rng.permutation(len(mappings))[: math.ceil(share * len(mappings))]
            mappings[rows] = self._mutate_once(mappings[rows], block_weights)
        return self.repaired(mappings)

    def _mutate_once(self, mappings: Mappings, block_weights: Floats | None) -> Mappings:
        model, rng, count, units = self._model, self.rng, len(mappings), len(self._model.units)
        rows = np.arange(count)
        # `kind` sets how far a change reaches: a few blocks, the rest of the network, all of it, or the whole mix.
        # The widest changes move only the blocks on the chosen block's unit, or swap two units.
        place = rng.choice(len(self._places), count, p=block_weights)
        kind, forwards = rng.random(count), rng.random(count) < 0.5
        network = model.owner[place]
        first, last = model.starts[network], model.starts[network + 1] - 1
        extent = (rng.geometric(0.55, count) - 1) * np.where(forwards, 1, -1)
        extent[kind > 0.5] = (
            np.where(forwards, last - place, first - place)[kind > 0.5] * (rng.random(count) < 0.4)[kind > 0.5]
        )
        far = np.clip(place + extent, first, last)
        low, high = np.minimum(place, far), np.maximum(place, far)
        low, high = np.where(kind > 0.8, first, low), np.where(kind > 0.8, last, high)
        low, high = np.where(kind > 0.97, 0, low), np.where(kind > 0.97, self._places[-1], high)
        inside = (self._places >= low[:, None]) & (self._places <= high[:, None])
        old = mappings[rows, place][:, None]
        new = (old + rng.integers(1, max(units, 2), (count, 1))) % units
        moved = np.where((kind < 0.85)[:, None] | (mappings == old), new, mappings)
        swapped = np.where((kind > 0.9)[:, None] & (mappings == new), old, moved)
        return np.where(inside, swapped, mappings)

    def repaired(self, mappings: Mappings) -> Mappings:
        """Move any block that cannot run on its unit to its fastest unit."""
        if self._runnable.all():
            return mappings
        return np.where(self._runnable[self._places, mappings], mappings, self._model.seconds.argmin(axis=1))
