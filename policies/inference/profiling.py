"""Timing a program's steps on this machine's devices."""

import itertools
import math
import os
import sys
import time
from collections import defaultdict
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
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.programs import Program, Step, error_summary
from duetto.policies.inference.serialisation import Serialised

T = TypeVar("T")


@dataclass(frozen=True)
class MedianTimer:
    """The median is taken, after one run to warm up, because a stream cannot sustain the speed of the fastest run."""

    repeats: int = 3
    clock: Callable[[], float] = time.perf_counter

    def time(self, function: Callable[[Any], T], make_argument: Callable[[], Any]) -> tuple[T, float]:
        times = []
        for _ in range(self.repeats + 1):
            argument = make_argument()  # A step may change its input, so each run gets a new one.
            start = self.clock()
            result = function(argument)
            times.append(self.clock() - start)
        return result, median(times[1:])


def time_program(
    program: Program,
    items: Iterable[Any],
    devices: Sequence[LocalDevice],
    timer: MedianTimer,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[list[Sample], tuple[Link, ...]]:
    """Time each step on each device that can really run it. The links give the cost of passing an item on."""
    functions = {
        step.name: {device: device.prepare(step) for device in devices if device.runs(step)} for step in program.steps
    }
    for name in (name for name, prepared in functions.items() if not prepared):
        raise InputError(f"no device of this machine can run {name!r}, so it cannot be timed; import its times")
    # The caller serialises items and deserialises results. If there is no spare core, it does so on the stages' cores.
    shares_cores = os.sched_getaffinity(0) <= {cpu for device in devices if device.kind == "cpu" for cpu in device.cpus}
    samples = []
    copy_times: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for number, item in enumerate(items):
        features = {name: float(value) for name, value in program.features(item).items()}
        serialised = devices[0].serialise(item)
        for step in program.steps:
            for device, function in functions[step.name].items():
                with _pinned_to(device), _naming_failures(step, number):
                    result, deserialising, compute, serialising = _time_step(function, serialised, device, timer)
                # Under any plan, the first stage deserialises the item and the last serialises the result.
                ends = deserialising * (step is program.steps[0]) + serialising * (step is program.steps[-1])
                compute += ends * (2 if shares_cores and device.kind == "cpu" else 1)
                memory = result.size + _weight_bytes(step)
                samples.append(Sample(step.name, device.model, features, compute, result.size, memory))
                copy_times[device.model] += [(serialised.size, deserialising), (result.size, serialising)]
            serialised = result
        progress(number + 1)
    if not samples:
        raise InputError("there are no inputs to profile")
    return samples, _links(copy_times)


def _time_step(
    function: Callable[[Any], Any], serialised: Serialised, device: LocalDevice, timer: MedianTimer
) -> tuple[Serialised, float, float, float]:
    """Return the result and the seconds to deserialise, to compute, and to serialise and copy."""
    value, compute = timer.time(function, lambda: device.deserialise(serialised))
    single_run = replace(timer, repeats=1)
    _, deserialising = single_run.time(device.deserialise, lambda: serialised)
    result, serialising = single_run.time(lambda output: device.serialise(output).copy(), lambda: value)
    return result, deserialising, compute, serialising


def _links(copy_times: dict[str, list[tuple[int, float]]]) -> tuple[Link, ...]:
    formulas = {
        model: fit_formula([{"size": size} for size, _ in timed], [seconds for _, seconds in timed], degree=1)
        for model, timed in copy_times.items()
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
def _pinned_to(device: LocalDevice) -> Iterator[None]:
    torch = sys.modules.get("torch")
    before = replace(device, cpus=tuple(os.sched_getaffinity(0)), threads=torch.get_num_threads() if torch else 1)
    device.pin()
    try:
        yield
    finally:
        before.pin()


@contextmanager
def _naming_failures(step: Step, item: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{step.name} failed on input {item}: {error_summary(error)}") from error
