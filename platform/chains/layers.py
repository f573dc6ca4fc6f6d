"""The kinds and shapes of a network's layers, which the co-location estimator takes as input."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

LayerKind = Literal["conv", "depthwise", "linear", "pool", "norm", "elementwise"]
Size = Annotated[int, Meta(ge=0, le=10**12)]
Shape = Annotated[tuple[Size, ...], Meta(max_length=8)]

DESCRIPTOR_SIZE = 22
_BYTES_PER_NUMBER = 4
_FLOPS_PER_BYTE = 8.0  # Below this ratio, a small board is limited by memory and not by arithmetic.


class Layer(Struct, frozen=True, array_like=True):
    """A layer is one operation. `depth` is the number of inputs that go into each output."""

    kind: LayerKind
    input: Shape
    output: Shape
    weights: Shape = ()
    stride: Size = 1
    depth: Size = 1

    @property
    def flops(self) -> float:
        return 2.0 * math.prod(self.output) * self.depth

    @property
    def bytes_moved(self) -> float:
        return float(_BYTES_PER_NUMBER * sum(map(math.prod, (self.input, self.output, self.weights))))

    @property
    def estimated_cost(self) -> float:
        """This is a rough cost in flops, which serves only to weigh the layers of one block against each other."""
        return self.flops + _FLOPS_PER_BYTE * self.bytes_moved + 1


def descriptors(layers: Sequence[Layer]) -> NDArray[np.float32]:
    """Describe each layer by 22 numbers, all roughly between 0 and 1."""
    rows = [
        [float(layer.kind == kind) for kind in get_args(LayerKind)]
        + [math.log1p(size) / 8 for shape in (layer.input, layer.output, layer.weights) for size in _as_4d(shape)]
        + [math.log1p(layer.stride), math.log1p(layer.depth) / 8]
        + [math.log1p(layer.flops) / 8 - 2, math.log1p(layer.bytes_moved) / 8 - 1.5]
        for layer in layers
    ]
    return np.array(rows, dtype=np.float32).reshape(-1, DESCRIPTOR_SIZE)


def memory_share(layers: Sequence[Layer]) -> float:
    """Return the fraction of a block's estimated cost that comes from memory traffic."""
    return _FLOPS_PER_BYTE * sum(layer.bytes_moved for layer in layers) / sum(layer.estimated_cost for layer in layers)


def _as_4d(shape: Shape) -> tuple[int, ...]:
    return (*shape[:3], math.prod(shape[3:])) if len(shape) > 4 else (*shape, *[0] * (4 - len(shape)))
