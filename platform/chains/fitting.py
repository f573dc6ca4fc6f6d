"""Fitting formulas to measured times, and estimating their error by cross-validation."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from duetto.platform.chains.kernels import CONSTANT, Chain, Features, FittedKernel, Formula, evaluate_formula, factors
from duetto.platform.errors import InputError

MAX_FEATURES = 8
_MAX_TERMS = 3
_RESIDUAL_RATIO = 0.85  # Another term is added only if it cuts the residual to this fraction.
_CLOSE_ENOUGH = 3e-4  # No term is added to a fit whose residual is below this.
_FOLDS = 5


class Sample(Struct, frozen=True):
    """A sample is one timing of a kernel, on one device model and with one input."""

    kernel: str
    model: str
    features: Features
    seconds: float
    output_bytes: float = 0.0
    memory: float = 0.0


class Accuracy(Struct, frozen=True):
    """The errors are relative, on inputs left out of the fit. They are None if there were too few inputs."""

    kernel: str
    model: str
    inputs: int
    mean_error: float | None
    worst_error: float | None


def fit_formula(inputs: Sequence[Features], values: Sequence[float], degree: int = 3, batch: str = "") -> Formula:
    """Fit a constant and a few products of features, with no negative coefficient, for the least relative error.

    If a feature is known to be the size of a `batch`, every product has it exactly once.
    """
    from scipy.optimize import nnls  # SciPy is slow to import, and running a chain needs no fit.

    targets = np.array(values, dtype=float)
    if not targets.any():
        return {}
    varying = [name for name in inputs[0] if len({features[name] for features in inputs}) > 1]
    terms = [CONSTANT] + [
        "*".join(names)
        for size in range(1, degree + 1)
        for names in itertools.combinations_with_replacement(varying, size)
        if batch not in varying or names.count(batch) == 1
    ]
    scale = np.maximum(targets, targets[targets > 0].min())
    table = {name: np.array([features[name] for features in inputs], dtype=float) for name in varying}
    columns = np.stack([math.prod(table[name] for name in factors(term)) / scale for term in terms], axis=1)
    norms = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    columns /= norms

    def residual(chosen: list[int]) -> float:
        # A small penalty for factors, and a larger one for powers, favours the terms that grow more slowly.
        size = sum(names.count(name) for index in chosen for names in [factors(terms[index])] for name in names)
        return (float(nnls(columns[:, chosen], targets / scale)[1]) + 1e-9) * 1.02**size

    def extended(chosen: list[int]) -> list[int]:
        return min(([*chosen, index] for index in range(len(terms)) if index not in chosen), key=residual)

    chosen = [0]
    while len(chosen) <= min(_MAX_TERMS, len(terms) - 1, len(inputs) // 2) and residual(chosen) > _CLOSE_ENOUGH:
        wider = extended(chosen)
        for index in chosen[1:]:  # An earlier choice may have been a compromise between two true terms.
            wider = extended([other for other in wider if other != index])
        if residual(wider) > _RESIDUAL_RATIO * residual(chosen):
            break
        chosen = wider
    weights = nnls(columns[:, chosen], targets / scale)[0]
    return {
        terms[index]: float(f"{weight / norms[index]:.6g}")
        for index, weight in zip(chosen, weights, strict=True)
        if weight > 1e-7
    }


def held_out_errors(inputs: Sequence[Features], values: Sequence[float], batch: str = "") -> list[float]:
    """Return each value's relative error under a formula whose terms and weights were fitted without its input."""
    keys = [tuple(sorted(features.items())) for features in inputs]
    fold_of = {key: number % _FOLDS for number, key in enumerate(dict.fromkeys(keys))}
    if len(fold_of) < 3:
        return []
    errors = []
    for fold in set(fold_of.values()):
        kept = [number for number, key in enumerate(keys) if fold_of[key] != fold]
        formula = fit_formula([inputs[number] for number in kept], [values[number] for number in kept], batch=batch)
        errors += [
            abs(evaluate_formula(formula, features) / value - 1)
            for key, features, value in zip(keys, inputs, values, strict=True)
            if fold_of[key] == fold and value > 0
        ]
    return errors


def fit_chain(samples: Sequence[Sample], batch: str = "") -> Chain:
    """Build a chain of the samples' kernels, in the order in which they first appear."""
    kernels = []
    for name, by_model in _grouped(samples).items():
        seconds = {
            model: fit_formula([sample.features for sample in timed], [sample.seconds for sample in timed], batch=batch)
            or {CONSTANT: 0.0}
            for model, timed in by_model.items()
        }
        every = [sample for timed in by_model.values() for sample in timed]
        inputs = [sample.features for sample in every]
        output_bytes = fit_formula(inputs, [sample.output_bytes for sample in every], batch=batch)
        memory = fit_formula(inputs, [sample.memory for sample in every], batch=batch)
        kernels.append(FittedKernel(name, seconds, output_bytes, memory))
    values = {name: [sample.features[name] for sample in samples] for name in samples[0].features}
    typical = {name: statistics.median_low(seen) for name, seen in values.items()}
    return Chain(
        tuple(kernels), typical=typical, ranges={name: (min(seen), max(seen)) for name, seen in values.items()}
    )


def fit_accuracy(samples: Sequence[Sample], batch: str = "") -> list[Accuracy]:
    report = []
    for name, by_model in _grouped(samples).items():
        for model, timed in by_model.items():
            errors = held_out_errors([sample.features for sample in timed], [sample.seconds for sample in timed], batch)
            mean = statistics.fmean(errors) if errors else None
            report.append(Accuracy(name, model, len(timed), mean, max(errors, default=None)))
    return report


def _grouped(samples: Sequence[Sample]) -> dict[str, dict[str, list[Sample]]]:
    if not samples:
        raise InputError("there are no timings to fit")
    names = samples[0].features.keys()
    if len(names) > MAX_FEATURES:
        raise InputError(f"{len(names)} features are more than the limit of {MAX_FEATURES}")
    for name in names:
        if not name.isidentifier() or name == CONSTANT:
            raise InputError(f"{name!r} cannot name a feature; use letters, digits and underscores")
    groups: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.features.keys() != names:
            raise InputError(f"inputs have different features: {sorted(names)} and {sorted(sample.features)}")
        groups[sample.kernel][sample.model].append(sample)
    return groups
