"""The best request rates for networks that share units.

This is a small linear program. A search solves it for tens of thousands of mappings a second, which a general solver
cannot do, so the simplex method here works on a whole batch at once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_LOAD = 1 + 1e-9  # The excess over 1 allows for rounding.


class RateTargets(NamedTuple):
    """Each array has an entry for each network."""

    priorities: Floats
    floors: Floats
    ceilings: Floats


class RateSolution(NamedTuple):
    """Each array has an entry for each mapping."""

    rates: Floats  # If the floors cannot be met, all the rates are cut in proportion.
    floor_load: Floats  # This is the busiest unit's load when every network runs at its floor.
    value: Floats  # This is the priority-weighted sum of the rates.


def best_rates(loads: Floats, targets: RateTargets) -> RateSolution:
    """`loads[mapping, unit, network]` is the time that one request takes of the unit, in seconds."""
    at_floors = loads @ targets.floors
    floor_load = at_floors.max(axis=1)
    rates = targets.floors / np.maximum(floor_load, 1)[:, None]
    if len(able := np.flatnonzero(floor_load < 1)):
        limited = np.flatnonzero(np.isfinite(targets.ceilings))
        size, units, networks = len(able), *loads.shape[1:]
        tableau = np.zeros((size, units + len(limited) + 1, networks + 1))
        tableau[:, :units, :-1], tableau[:, :units, -1] = loads[able], 1 - at_floors[able]
        tableau[:, units + np.arange(len(limited)), limited] = 1
        tableau[:, units:-1, -1] = (targets.ceilings - targets.floors)[limited]
        tableau[:, -1, :-1] = -targets.priorities / (targets.priorities.max() or 1)
        rates[able] += _simplex(tableau)
    return RateSolution(rates, floor_load, rates @ targets.priorities)


def _simplex(tableau: Floats) -> Floats:
    """Maximise, starting from the origin. The last row is the negated objective, and the last column has the limits."""
    size, rows, columns = len(tableau), tableau.shape[1] - 1, tableau.shape[2] - 1
    outside = np.tile(np.arange(columns), (size, 1))
    basis = np.tile(np.arange(columns, columns + rows), (size, 1))
    active = np.arange(size)
    for _ in range(8 * (rows + columns)):  # Every step is feasible, so a rare cycle can be cut short.
        gains = tableau[active, -1, :-1]
        entering = gains.argmin(axis=1)
        improvable = gains[np.arange(len(active)), entering] < -1e-12
        active, entering = active[improvable], entering[improvable]
        if not len(active):
            break
        part, each = tableau[active], np.arange(len(active))
        column = part[each, :, entering]
        binding = column[:, :-1] > 1e-13
        leaving = np.where(binding, part[:, :-1, -1] / np.where(binding, column[:, :-1], 1), np.inf).argmin(axis=1)
        pivot = column[each, leaving, None]
        row = part[each, leaving] / pivot
        part -= column[:, :, None] * row[:, None, :]
        part[each, leaving] = row
        part[each, :, entering] = -column / pivot
        part[each, leaving, entering] = 1 / pivot[:, 0]
        tableau[active] = part
        basis[active, leaving], outside[active, entering] = outside[active, entering], basis[active, leaving]
    values = np.zeros((size, rows + columns))
    np.put_along_axis(values, basis, tableau[:, :-1, -1], axis=1)
    return np.maximum(values[:, :columns], 0)
