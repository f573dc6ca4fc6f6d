"""Starting mappings for the tree search's rollouts, from a relaxation in which units can share a block."""

import itertools

import numpy as np

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import Floats, best_rates
from duetto.policies.colocation.mutations import Mutator

_SPLITS_TRIED = 6561  # This many splits of one network are tried, which is all of them for 8 blocks on 3 units.
_SPLITS_KEPT = 24
_DOMINANT_NETWORKS = 3


class RolloutStarts:
    def __init__(self, model: AnalyticModel, mutator: Mutator) -> None:
        self._model, self._mutator, self._rng = model, mutator, mutator.rng
        self._scale = (1 + model.contention) / model.capacity
        self.prices = self._dual_prices()  # A price is what a unit is worth, as a fraction of the board.
        self._costs = self.prices * self._scale * model.seconds
        least = np.bincount(model.owner, self._costs.min(axis=1)) + 1e-12
        priorities, floors, ceilings = model.targets
        # The other networks' floors leave this much for each.
        room = np.maximum(1 - floors @ least, 0) + floors * least
        worth = priorities * np.minimum(room / least, ceilings)
        dominant = np.argsort(-worth)[:_DOMINANT_NETWORKS]
        self._splits = {int(network): self._best_splits(network, room[network]) for network in dominant}
        weights = (worth[dominant] / (worth.max() or 1)) ** 6 + 1e-3
        self._probabilities = weights / weights.sum()

    def by_price(self, count: int) -> Mappings:
        """Put each block on the unit where it is cheapest, after adding noise that neighbouring blocks share."""
        model, rng = self._model, self._rng
        drift = rng.standard_normal((count, *self._costs.shape), np.float32).cumsum(axis=1)
        drift -= drift[:, model.starts[model.owner]] * rng.uniform(0.7, 1, (count, 1, 1))
        return np.asarray((np.log(self._costs + 1e-12) + drift * rng.uniform(0, 0.06, (count, 1, 1))).argmin(axis=2))

    def by_dominant_network(self, count: int) -> Mappings:
        """Give one network that may take most of the board one of its best splits, and put each other on one unit."""
        model, rng = self._model, self._rng
        mappings = rng.integers(len(model.units), size=(count, len(model.networks)))[:, model.owner]
        dominant = rng.choice(list(self._splits), count, p=self._probabilities)
        for network, splits in self._splits.items():
            rows = np.flatnonzero(dominant == network)
            chosen = (rng.random(len(rows)) ** 2 * len(splits)).astype(np.intp)
            mappings[rows, model.starts[network] : model.starts[network + 1]] = splits[chosen]
        return self._mutator.repaired(mappings)

    def _dual_prices(self) -> Floats:
        """Solve the dual: find the prices at which the whole board would buy the least weighted throughput."""
        model, prices = self._model, np.ones(len(self._model.units))
        for spread in (1.5, 0.5, 0.15, 0.05):
            tries = prices * np.exp(spread * self._rng.normal(size=(96, len(prices))) * (np.arange(96) > 0)[:, None])
            tries /= tries.sum(axis=1, keepdims=True)
            cheapest = (tries[:, None] * self._scale * model.seconds).min(axis=2)
            bought = best_rates(np.add.reduceat(cheapest, model.starts[:-1], axis=1)[:, None] + 1e-12, model.targets)
            prices = tries[np.argmin(bought.value / np.maximum(bought.floor_load, 1))]
        return prices

    def _best_splits(self, network: int, room: float) -> Mappings:
        """Find the fastest ways to split one network, assuming that the others can use whatever capacity it leaves."""
        model, rng, units = self._model, self._rng, len(self._model.units)
        blocks = np.arange(model.starts[network], model.starts[network + 1])
        if units ** len(blocks) <= _SPLITS_TRIED:
            splits = np.array(list(itertools.product(range(units), repeat=len(blocks))))
        else:
            shape = (min(_SPLITS_TRIED, 60_000 // len(blocks)), len(blocks))
            changes = rng.random(shape) < rng.random((shape[0], 1)) ** 2
            changes[:, 0] = True
            splits = (changes * rng.integers(units, size=shape)).cumsum(axis=1) % units
        seconds = model.seconds[blocks, splits] + model.transfers[blocks, np.roll(splits, 1, axis=1), splits]
        loads = np.stack([np.where(splits == unit, seconds, 0).sum(axis=1) for unit in range(units)], 1) * self._scale
        periods = np.maximum(loads.max(axis=1), loads @ self.prices / max(room, 1e-9))
        return np.asarray(splits[np.unique(periods, return_index=True)[1][:_SPLITS_KEPT]])
