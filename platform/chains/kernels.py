"""Kernels with known times, chains whose times depend on the input, and mixes of networks."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct, structs

from duetto.platform.chains.layers import Layer
from duetto.platform.errors import InputError
from duetto.platform.topology import Link

CONSTANT = "constant"
FAR = 2.0
"""A feature is far outside the profiled range when it is this many times beyond either end."""

Features = Mapping[str, float]
"""What an input is like: `rows`, `nonzeros`, `width`, `sequence`, `window`, or any names of the user's."""

Formula = Mapping[str, float]
"""A sum of terms, such as `{"constant": 2e-5, "nonzeros*width": 1e-11}`."""


@lru_cache(maxsize=4096)  # a stream prices every item
def factors(term: str) -> tuple[str, ...]:
    return () if term == CONSTANT else tuple(factor.strip() for factor in term.split("*"))


def value_of(formula: Formula, inputs: Sequence[Features]) -> float:
    """The formula's mean over the inputs."""
    total = 0.0
    for term, coefficient in formula.items():
        for features in inputs:
            total += coefficient * math.prod(map(features.__getitem__, factors(term)))
    return total / len(inputs)


class Kernel(Struct, frozen=True):
    """One step of a chain. A device model that is missing from `seconds` cannot run it."""

    name: str
    seconds: Mapping[str, float]
    output_bytes: float = 0.0
    memory: float = 0.0  # that it needs on each device that runs it
    transfers: Mapping[str, Mapping[str, float]] = {}  # measured seconds to move its output, from model to model
    layers: tuple[Layer, ...] = ()


class FittedKernel(Struct, frozen=True):
    """A kernel whose amounts are formulas of the input's features."""

    name: str
    seconds: Mapping[str, Formula]
    output_bytes: Formula = {}
    memory: Formula = {}
    transfers: Mapping[str, Mapping[str, float]] = {}

    def at(self, inputs: Sequence[Features]) -> Kernel:
        seconds = {model: value_of(formula, inputs) for model, formula in self.seconds.items()}
        memory = max(value_of(self.memory, [features]) for features in inputs)
        return Kernel(self.name, seconds, value_of(self.output_bytes, inputs), memory, self.transfers)


class Chain(Struct, frozen=True, dict=True):
    """The kernels that every item passes through, in order."""

    kernels: tuple[FittedKernel, ...]
    program: str | None = None  # the code that it describes
    typical: Features = {}  # the input to plan for when none is given
    ranges: Mapping[str, tuple[float, float]] = {}  # of the features that were profiled
    links: tuple[Link, ...] = ()  # measured while profiling; the topology's own come first

    @cached_property
    def features(self) -> list[str]:
        """The names of the features that its costs depend on."""
        formulas = (
            formula
            for kernel in self.kernels
            for formula in (*kernel.seconds.values(), kernel.output_bytes, kernel.memory)
        )
        return sorted({name for formula in formulas for term in formula for name in factors(term)})

    def at(self, *inputs: Features) -> tuple[Kernel, ...]:
        """The kernels' mean costs over these inputs. Features that an input leaves out are the typical ones."""
        complete = [{**self.typical, **features} for features in inputs or [{}]]
        for name in self.features:
            for features in complete:
                if name not in features:
                    raise InputError(f"the chain's times depend on the feature {name!r}, and the input gives none")
                if not 0 <= features[name] <= 1e18:
                    raise InputError(f"the feature {name!r} is {features[name]}; it must lie between 0 and 1e18")
        return tuple(kernel.at(complete) for kernel in self.kernels)

    def extrapolations(self, features: Features) -> dict[str, str]:
        """A warning for each feature that lies far outside the profiled range."""
        return {
            name: f"{name} = {features[name]:,.0f} is far outside the profiled range, {low:,.0f} to {high:,.0f}; "
            "the predicted times may be wrong"
            for name, (low, high) in self.ranges.items()
            if name in features and not low / FAR <= features[name] <= high * FAR
        }


class Network(Struct, frozen=True):
    """A chain of blocks that shares a board with others. Throughputs are per second."""

    name: str
    kernels: tuple[Kernel, ...]
    priority: float = 1.0
    min_throughput: float = 0.0
    max_throughput: float = math.inf  # what is asked of it, such as a camera's frame rate
    source: str | None = None  # where its model comes from
    input_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for field in ("priority", "min_throughput"):
            if not 0 <= getattr(self, field) <= 1e12:
                raise InputError(f"network {self.name!r}: {field} is {getattr(self, field)}, not between 0 and 1e12")
        if not self.max_throughput >= self.min_throughput or self.max_throughput == 0:
            raise InputError(f"network {self.name!r}: max_throughput must be above 0 and at least min_throughput")

    def changed(self, **fields: Any) -> "Network":
        """A copy with other values, such as another priority."""
        return Network(**structs.asdict(self) | fields)
