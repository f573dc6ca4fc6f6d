"""Solving the base model, which has no transfers or contention, as a mixed-integer program."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.rates import Floats

_GAP = 1e-3
_FINE_GAP = 1e-6  # Floors may leave nothing to spare, so they are solved more precisely.


class SolverResult(NamedTuple):
    mapping: Mappings | None  # It is None if there is no mapping, or none was found in time.
    bound: float  # No mapping is better than this.


def best_mapping(model: AnalyticModel, seconds: float, gap: float = _GAP) -> SolverResult:
    """Maximise the weighted throughput. The variables are placed[block, unit], flow[block, unit] and rate[network]."""
    priorities, floors, ceilings = model.targets
    one_each, by_unit, runnable = _matrices(model, np.ones(len(model.networks)))
    least = np.maximum(model.least_seconds, 1e-9)
    spare = max(model.capacity.sum() - floors @ least, 0)
    longest = np.maximum.reduceat((model.seconds / model.capacity).min(axis=1), model.starts[:-1])
    most = np.maximum(np.minimum.reduce([ceilings, floors + spare / least, 1 / np.maximum(longest, 1e-9)]), floors)
    cells, owner = len(runnable), np.repeat(model.owner, len(model.units))
    owned = sparse.csr_array(np.eye(len(floors))[model.owner])
    same = sparse.eye_array(cells)
    matrix = sparse.block_array(
        [
            [one_each, None, None],
            [None, one_each, -owned],
            [-sparse.diags_array(most[owner]), same, None],
            [sparse.diags_array(floors[owner]), -same, None],
            [None, by_unit, None],
        ]
    )
    ones, zeros = np.ones(len(model.blocks)), np.zeros(len(model.blocks))
    lower = np.concatenate([ones, zeros, np.full(2 * cells + len(model.units), -np.inf)])
    upper = np.concatenate([ones, zeros, np.zeros(2 * cells), np.ones(len(model.units))])
    bounds = Bounds(np.concatenate([np.zeros(2 * cells), floors]), np.concatenate([runnable, most[owner], most]))
    costs = np.concatenate([np.zeros(2 * cells), -priorities])
    options = {"time_limit": seconds, "mip_rel_gap": gap}
    mapping, bound = _solve(model, costs, LinearConstraint(matrix, lower, upper), bounds, options)
    return SolverResult(mapping, -bound)


def least_loaded_mapping(model: AnalyticModel, rates: Floats, seconds: float) -> SolverResult:
    """Minimise the busiest unit's load at these rates. The variables are placed[block, unit] and that load."""
    one_each, by_unit, runnable = _matrices(model, rates)
    matrix = sparse.block_array([[one_each, None], [by_unit, sparse.csr_array(-np.ones((len(model.units), 1)))]])
    ones = np.ones(len(model.blocks))
    limits = np.append(ones, np.full(len(model.units), -np.inf)), np.append(ones, np.zeros(len(model.units)))
    costs = np.append(np.zeros(len(runnable)), 1)
    options = {"time_limit": seconds, "mip_rel_gap": _FINE_GAP}
    return _solve(model, costs, LinearConstraint(matrix, *limits), Bounds(0, np.append(runnable, np.inf)), options)


def _matrices(model: AnalyticModel, rates: Floats) -> tuple[sparse.sparray, sparse.sparray, Floats]:
    """Return matrices that sum the cells [block, unit] by block and their loads by unit, and mark the usable cells."""
    blocks, units = model.seconds.shape
    runnable = np.isfinite(model.seconds)
    loads = np.where(runnable, model.seconds, 0) / model.capacity * rates[model.owner, None]
    one_each = sparse.kron(sparse.eye_array(blocks), np.ones((1, units)))
    by_unit = sparse.kron(np.ones((1, blocks)), sparse.eye_array(units)) @ sparse.diags_array(loads.ravel())
    return one_each, by_unit, runnable.ravel().astype(float)


def _solve(model: AnalyticModel, cost: Floats, rules: LinearConstraint, bounds: Bounds, options: Any) -> SolverResult:
    cells = model.seconds.size
    result = milp(cost, constraints=rules, integrality=np.arange(len(cost)) < cells, bounds=bounds, options=options)
    if result.x is None:
        return SolverResult(None, -np.inf)
    return SolverResult(result.x[:cells].reshape(model.seconds.shape).argmax(axis=1), result.mip_dual_bound)
