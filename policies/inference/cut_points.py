"""Choosing where to cut a model's list of operations. ONNX and torch models both use this."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from duetto.platform.errors import InputError

T = TypeVar("T")

MAX_ONE_TENSOR_CUTS = 64
_LARGEST_SHARE = 1 / 7  # A block is split if it has more than this share of the estimated cost.
_LEAST_COST = 1e5  # A block of fewer flops takes less time than any transfer, so it is not split.
_LEAST_PART = 0.2  # Each part of a split block should have at least this share of it.


class UncutWarning(UserWarning):
    """A model cannot be cut, and runs whole."""


class Crossing(NamedTuple):
    """This counts the tensors that a cut would have to carry, and their bytes."""

    tensors: int
    size: int


class Operation(NamedTuple):
    """`crossing` describes a cut just after the operation. It is None if no cut can be made there."""

    cost: float
    has_weights: bool
    crossing: Crossing | None


def one_tensor_cuts(operations: Sequence[Operation]) -> list[int]:
    """Return the places between layers where exactly one tensor crosses. A place is the number of operations before."""
    cuts = [
        single[-1]
        for gap in _gaps(operations)
        if (single := [place for place, crossing in gap.items() if crossing.tensors == 1])
    ]
    return [0, *cuts][:: -(-(len(cuts) + 1) // MAX_ONE_TENSOR_CUTS)][1:]


def choose_cuts(operations: Sequence[Operation]) -> list[int]:
    """Cut wherever one tensor crosses, and then split each costly block where the fewest tensors and bytes cross."""
    candidates = dict(min(reversed(gap.items()), key=lambda item: item[1]) for gap in _gaps(operations) if gap)
    cost_before = [0.0, *itertools.accumulate(operation.cost for operation in operations)]
    limit = max(_LARGEST_SHARE * cost_before[-1], _LEAST_COST)
    cuts = one_tensor_cuts(operations)
    blocks = list(itertools.pairwise([0, *cuts, len(operations)]))
    while blocks:
        first, stop = blocks.pop()
        cost = cost_before[stop] - cost_before[first]
        if cost <= limit:
            continue
        choices = []
        for place in (place for place in candidates if first < place < stop):
            part = min(cost_before[place] - cost_before[first], cost_before[stop] - cost_before[place]) / cost
            choices.append((-min(part, _LEAST_PART), candidates[place], -part, place))
        if choices:
            cuts.append(place := min(choices)[-1])
            blocks += [(first, place), (place, stop)]
    return sorted(cuts)


def block_sizes(cuts: Sequence[int], operations: int) -> tuple[int, ...]:
    return tuple(stop - first for first, stop in itertools.pairwise([0, *cuts, operations]))


def recorded_cuts(blocks: Sequence[int], operations: int, name: str) -> list[int]:
    """Return the cuts that a profile recorded, if it is a profile of a model with this many operations."""
    if sum(blocks) != operations:
        raise InputError(f"{name} has {operations} operations, and its profile {sum(blocks)}; profile it again")
    return list(itertools.accumulate(blocks))[:-1]


def live_values(
    inputs: Iterable[T], operations: Sequence[tuple[Iterable[T], Iterable[T]]], outputs: Iterable[T]
) -> Iterator[list[T]]:
    """Given what each operation reads and writes, yield the values that are still needed after each."""
    last_use = {value: place for place, (read, _) in enumerate(operations) for value in read}
    last_use |= dict.fromkeys(outputs, len(operations))
    live = list(inputs)
    for place, (_, written) in enumerate(operations):
        live = [value for value in (*live, *written) if last_use.get(value, -1) > place]
        yield live


def _gaps(operations: Sequence[Operation]) -> Iterator[dict[int, Crossing]]:
    """Yield the possible cuts between each operation that has weights and the next."""
    weighted = [place for place, operation in enumerate(operations) if operation.has_weights]
    for before, after in itertools.pairwise(weighted):
        crossings = ((place + 1, operations[place].crossing) for place in range(before, after))
        yield {place: crossing for place, crossing in crossings if crossing is not None}
