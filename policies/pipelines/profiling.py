"""Timing steps on the devices at hand."""

import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, TypeVar

from duetto.platform.chains.fitting import Sample, fit_formula
from duetto.platform.chains.kernels import CONSTANT
from duetto.platform.errors import InputError
from duetto.platform.topology import Link
from duetto.platform.units import Seconds
from duetto.policies.pipelines.packing import Packed
from duetto.policies.pipelines.programs import Program, Step, described
from duetto.policies.pipelines.units import Unit

T = TypeVar("T")


@dataclass(frozen=True)
class Stopwatch:
    """Gives the median of some runs, after one to warm up. The fastest would promise more than a stream can keep up."""

    repeats: int = 3
    clock: Callable[[], float] = time.perf_counter

    def time(self, function: Callable[[Any], T], make_argument: Callable[[], Any]) -> tuple[T, float]:
        times = []
        for _ in range(self.repeats + 1):
            argument = make_argument()  # afresh, since a step may change its input
            start = self.clock()
            result = function(argument)
            times.append(self.clock() - start)
        return result, median(times[1:])


@dataclass(frozen=True)
class Timings:
    samples: list[Sample]
    links: tuple[Link, ...]  # what it costs a stage to hand an item on, or to take one in


def time_program(
    program: Program,
    items: Iterable[Any],
    units: Sequence[Unit],
    stopwatch: Stopwatch,
    progress: Callable[[float], None] = lambda _: None,
) -> Timings:
    """Every step on every unit that can really run it, for each item in turn."""
    for step in program.steps:
        if not any(unit.runs(step) for unit in units):
            raise InputError(f"no device at hand can run {step.name!r}, so it cannot be timed; import its times")
    functions = {(step.name, unit): unit.prepare(step) for step in program.steps for unit in units if unit.runs(step)}
    # The caller packs what the first stage unpacks, and unpacks what the last packs, on their cores if it has no other.
    crowded = os.sched_getaffinity(0) <= {cpu for unit in units if unit.kind == "cpu" for cpu in unit.cpus}
    samples = []
    handovers: dict[str, list[tuple[int, float]]] = {unit.model: [] for unit in units}
    for number, item in enumerate(items):
        features = {name: float(value) for name, value in program.features(item).items()}
        packed = units[0].pack(item)
        for step in program.steps:
            for unit in (unit for unit in units if unit.runs(step)):
                with _on(unit), _blaming(step, number):
                    result, unpacking, working, packing = _time_step(
                        functions[step.name, unit], packed, unit, stopwatch
                    )
                # Whatever the plan, the first stage takes the item in and the last hands the result out.
                ends = unpacking * (step is program.steps[0]) + packing * (step is program.steps[-1])
                working += ends * (2 if crowded and unit.kind == "cpu" else 1)
                memory = result.size + _weight_bytes(step)
                samples.append(Sample(step.name, unit.model, features, working, result.size, memory))
                handovers[unit.model] += [(packed.size, unpacking), (result.size, packing)]
            packed = result
        progress(number + 1)
    if not samples:
        raise InputError("there are no inputs to profile")
    return Timings(samples, _links({model: timed for model, timed in handovers.items() if timed}))


def _time_step(
    function: Callable[[Any], Any], packed: Packed, unit: Unit, stopwatch: Stopwatch
) -> tuple[Packed, float, float, float]:
    """The packed result, and the seconds to unpack, to work and to pack. Packing includes the copy that Ray makes."""
    value, working = stopwatch.time(function, lambda: unit.unpack(packed))
    brief = replace(stopwatch, repeats=1)
    _, unpacking = brief.time(unit.unpack, lambda: packed)
    result, packing = brief.time(lambda output: unit.pack(output).copy(), lambda: value)
    return result, unpacking, working, packing


def _links(handovers: dict[str, list[tuple[int, float]]]) -> tuple[Link, ...]:
    formulas = {
        model: fit_formula([{"size": size} for size, _ in timed], [seconds for _, seconds in timed], degree=1)
        for model, timed in handovers.items()
    }
    links = []
    for pair in itertools.combinations_with_replacement(formulas, 2):
        latency, per_byte = (max(formulas[model].get(term, 0.0) for model in pair) for term in (CONSTANT, "size"))
        links.append(Link(pair, float(f"{1 / max(per_byte, 1e-12):.3g}"), Seconds(latency)))
    return tuple(links)


def _weight_bytes(step: Step) -> int:
    state: dict[str, Any] = getattr(step.function, "state_dict", dict)()
    return sum(math.prod(tensor.shape) * tensor.element_size() for tensor in state.values())


@contextmanager
def _on(unit: Unit) -> Iterator[None]:
    torch = sys.modules.get("torch")
    before = replace(unit, cpus=tuple(os.sched_getaffinity(0)), threads=torch.get_num_threads() if torch else 1)
    unit.enter()
    try:
        yield
    finally:
        before.enter()


@contextmanager
def _blaming(step: Step, item: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{step.name} failed on input {item}: {described(error)}") from error
