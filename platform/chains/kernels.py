"""Kernels with known costs, chains whose costs depend on the input, and networks for co-location."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any

from msgspec import Struct, structs

from duetto.platform.chains.layers import Layer
from duetto.platform.errors import InputError
from duetto.platform.topology import Link

CONSTANT = "constant"
EXTRAPOLATION_LIMIT = 2.0  # A feature gives a warning when it is this many times beyond the profiled range.

Features = Mapping[str, float]  # Features describe an input by numbers, such as `rows` and `width`.

Formula = Mapping[str, float]  # A formula is a sum of terms, as in {"constant": 2e-5, "nonzeros*width": 1e-11}.


@lru_cache(maxsize=4096)  # Formulas are evaluated for every item of a stream.
def factors(term: str) -> tuple[str, ...]:
    return () if term == CONSTANT else tuple(factor.strip() for factor in term.split("*"))


def evaluate_formula(formula: Formula, features: Features) -> float:
    return sum((size * math.prod(map(features.__getitem__, factors(term))) for term, size in formula.items()), 0.0)


class Kernel(Struct, frozen=True):
    """The costs of one step of a chain. A device model that is missing from `seconds` cannot run it."""

    name: str
    seconds: Mapping[str, float]
    output_bytes: float = 0.0
    memory: float = 0.0  # The kernel needs this many bytes on each device that runs it.
    transfers: Mapping[str, Mapping[str, float]] = {}  # These are measured seconds to move its output between models.
    layers: tuple[Layer, ...] = ()


class FittedKernel(Struct, frozen=True):
    """The kernel's costs are formulas of the input's features."""

    name: str
    seconds: Mapping[str, Formula]
    output_bytes: Formula = {}
    memory: Formula = {}
    transfers: Mapping[str, Mapping[str, float]] = {}

    def at(self, features: Features) -> Kernel:
        seconds = {model: evaluate_formula(formula, features) for model, formula in self.seconds.items()}
        output_bytes, memory = (evaluate_formula(formula, features) for formula in (self.output_bytes, self.memory))
        return Kernel(self.name, seconds, output_bytes, memory, self.transfers)


def mean_costs(items: Collection[Sequence[Kernel]]) -> tuple[Kernel, ...]:
    """Given one chain's kernels for several items, return each kernel's mean time and output, and its peak memory."""
    return tuple(
        structs.replace(
            costs[0],
            seconds={model: fmean(each.seconds[model] for each in costs) for model in costs[0].seconds},
            output_bytes=fmean(each.output_bytes for each in costs),
            memory=max(each.memory for each in costs),
        )
        for costs in zip(*items, strict=True)
    )


class Chain(Struct, frozen=True, dict=True):
    """Every item passes through the kernels in order."""

    kernels: tuple[FittedKernel, ...]
    program: str | None = None  # This names the code that the chain describes.
    typical: Features = {}  # These apply where an input gives no value for a feature.
    ranges: Mapping[str, tuple[float, float]] = {}  # The features were profiled over these ranges.
    links: tuple[Link, ...] = ()  # These were measured by profiling. The topology's own links take precedence.
    blocks: tuple[int, ...] = ()  # If the program is a model, each kernel holds this many of its operations.
    example: str | None = None  # This names the file with an example of the model's inputs.
    input_shape: tuple[int, ...] = ()  # Without that file, the example's first input has this shape.
    name: str | None = None  # An endpoint serves the chain under this name.

    @cached_property
    def features(self) -> list[str]:
        """List the features that the chain's costs depend on."""
        formulas = (
            formula
            for kernel in self.kernels
            for formula in (*kernel.seconds.values(), kernel.output_bytes, kernel.memory)
        )
        return sorted({name for formula in formulas for term in formula for name in factors(term)})

    def at(self, *inputs: Features) -> tuple[Kernel, ...]:
        """Return the kernels' mean costs over these inputs. A feature that is left out takes its typical value."""
        if len(inputs) > 1:
            return mean_costs([self.at(features) for features in inputs])
        features = {**self.typical, **(inputs[0] if inputs else {})}
        for name in self.features:
            if name not in features:
                raise InputError(f"the chain's times depend on the feature {name!r}, and the input gives none")
            if not 0 <= features[name] <= 1e18:
                raise InputError(f"the feature {name!r} is {features[name]}; it must lie between 0 and 1e18")
        return tuple(kernel.at(features) for kernel in self.kernels)

    def extrapolations(self, features: Features) -> dict[str, str]:
        """Return a warning for each feature that lies far outside the profiled range."""
        return {
            name: f"{name} = {features[name]:,.0f} is far outside the profiled range, {low:,.0f} to {high:,.0f}; "
            "the predicted times may be wrong"
            for name, (low, high) in self.ranges.items()
            if name in features and not low / EXTRAPOLATION_LIMIT <= features[name] <= high * EXTRAPOLATION_LIMIT
        }


class Network(Struct, frozen=True):
    """A network is a chain of kernels, called blocks, that shares a board with others. Throughputs are per second."""

    name: str
    kernels: tuple[Kernel, ...]
    priority: float = 1.0
    min_throughput: float = 0.0
    max_throughput: float = math.inf  # No more than this is asked of it, as with a camera's frame rate.
    source: str | None = None  # This names the file or the code that its model is loaded from.
    input_shape: tuple[int, ...] = ()
    example: str | None = None  # This names the file with an example of the model's inputs.
    blocks: tuple[int, ...] = ()  # Each kernel holds this many of the model's operations.
    sizes: Mapping[str, int] = {}  # The model's varying dimensions had these sizes when it was profiled.
    latency_target: float = math.inf  # A request should be answered within this many seconds.

    def __post_init__(self) -> None:
        for field in ("priority", "min_throughput"):
            if not 0 <= getattr(self, field) <= 1e12:
                raise InputError(f"network {self.name!r}: {field} is {getattr(self, field)}, not between 0 and 1e12")
        if not self.max_throughput >= self.min_throughput or self.max_throughput == 0:
            raise InputError(f"network {self.name!r}: max_throughput must be above 0 and at least min_throughput")
        if not self.latency_target > 0:
            raise InputError(f"network {self.name!r}: latency_target must be above 0")

    def changed(self, **fields: Any) -> "Network":
        """Return a validated copy with other values, such as another priority."""
        return Network(**structs.asdict(self) | fields)
