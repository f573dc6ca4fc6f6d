"""Works out which further jobs would meet what a Ray cluster is waiting for. It has no I/O and does not load Ray."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Amounts = Mapping[str, float]
"""Ray's resources, by name."""

MODEL_PREFIX = "accelerator_type:"
_COUNTED = ("CPU", "GPU", "memory")
_TOLERANCE = 1e-6


class Demand(NamedTuple):
    """A task or an actor, or the bundles of a placement group, which are of use only all together."""

    bundles: tuple[Amounts, ...]
    copies: int = 1
    spread: bool = False  # Each bundle needs a node of its own.


@dataclass
class ScalingPlan:
    new: list[dict[str, float]] = field(default_factory=list)  # the size of each job to submit
    needed: set[Hashable] = field(default_factory=set)  # the given nodes that the demand would use
    impossible: list[Demand] = field(default_factory=list)  # No job can give what these ask for.
    over_limit: bool = False


def plan(demands: Iterable[Demand], free: Mapping[Hashable, Amounts], largest: Amounts, most_new: int) -> ScalingPlan:
    """Places each demand on the first nodes with room, and else on new ones.

    A new node takes bundles of one kind until it has the size `largest`. A larger bundle gets a node to itself.
    """
    result, placer = ScalingPlan(), _Placer(free, largest, most_new)
    for demand in demands:
        for _ in range(demand.copies):
            if not placer.place(demand):
                if all(map(_can_be_given, demand.bundles)):
                    result.over_limit = True
                else:
                    result.impossible.append(demand)
                break
    result.new = [_whole(size) for size in placer.new]
    result.needed = placer.needed
    return result


class _Placer:
    def __init__(self, free: Mapping[Hashable, Amounts], largest: Amounts, most_new: int) -> None:
        self._free = dict(free)
        self._largest = largest
        self._most_new = most_new
        self.new: list[Amounts] = []
        self.needed: set[Hashable] = set()

    def place(self, demand: Demand) -> bool:
        """Places all its bundles, or none."""
        free, new = dict(self._free), list(self.new)
        used_nodes: set[Hashable] = set()
        used_new: set[int] = set()
        for bundle in demand.bundles:
            nodes = (node for node in free if not (demand.spread and node in used_nodes))
            numbers = (number for number in range(len(new)) if not (demand.spread and number in used_new))
            if (node := next((node for node in nodes if _fits(bundle, free[node])), None)) is not None:
                free[node] = {name: amount - bundle.get(name, 0) for name, amount in free[node].items()}
                used_nodes.add(node)
            elif (number := next((number for number in numbers if self._joins(bundle, new[number])), None)) is not None:
                new[number] = total([new[number], bundle])
                used_new.add(number)
            elif len(new) < self._most_new and _can_be_given(bundle):
                used_new.add(len(new))
                new.append(bundle)
            else:
                return False
        self._free, self.new = free, new
        self.needed |= used_nodes
        return True

    def _joins(self, bundle: Amounts, size: Amounts) -> bool:
        rounded = _whole(size)
        room = {name: max(amount, self._largest.get(name, 0)) for name, amount in rounded.items()}
        return _kind(bundle) == _kind(size) and _fits(total([size, bundle]), room)


def total(bundles: Iterable[Amounts]) -> dict[str, float]:
    amounts: Counter[str] = Counter()
    for bundle in bundles:
        amounts.update(bundle)
    return dict(amounts)


def _fits(bundle: Amounts, room: Amounts) -> bool:
    return all(amount <= room.get(name, 0) + _TOLERANCE for name, amount in bundle.items())


def _kind(bundle: Amounts) -> set[str]:
    """A job that holds GPUs is not kept for work that needs none."""
    return {name for name, amount in bundle.items() if amount and name != "CPU"}


def _can_be_given(bundle: Amounts) -> bool:
    models = [name for name in bundle if name not in _COUNTED]
    return not models or (len(models) == 1 and models[0].startswith(MODEL_PREFIX) and bool(bundle.get("GPU")))


def _whole(size: Amounts) -> dict[str, float]:
    """A Ray node has whole amounts, and a job has at least one CPU."""
    rounded: dict[str, float] = {name: math.ceil(amount - _TOLERANCE) for name, amount in size.items()}
    return rounded | {"CPU": max(1, rounded.get("CPU", 0))}
