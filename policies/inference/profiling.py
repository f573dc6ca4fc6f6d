"""Timing a program's steps on this machine's devices."""

import itertools
import math
import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple, TypeVar

from duetto.platform.chains.fitting import Sample, fit_formula
from duetto.platform.chains.kernels import CONSTANT
from duetto.platform.errors import InputError
from duetto.platform.topology import Link
from duetto.platform.units import Seconds
from duetto.policies.inference.backends import UnsupportedError
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.onnx_blocks import OnnxBlock
from duetto.policies.inference.programs import Program, Step, error_summary
from duetto.policies.inference.serialisation import Serialised

T = TypeVar("T")
_Functions = dict[LocalDevice, Callable[[Any], Any]]


class _Timing(NamedTuple):
    step: Step
    input_size: int
    output_size: int
    deserialising: float
    compute: float
    serialising: float
    cut_cost: float = 0.0  # A cut adds these seconds on each of its two sides, by keeping operations from being fused.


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
    functions = _prepare_each(program.steps, devices)
    uncut = _prepare_uncut(program.steps, functions)
    # The caller serialises items and deserialises results. If there is no spare core, it does so on the stages' cores.
    shares_cores = os.sched_getaffinity(0) <= {cpu for device in devices if device.kind == "cpu" for cpu in device.cpus}
    samples = []
    copy_times: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for number, item in enumerate(items):
        features = {name: float(value) for name, value in program.features(item).items()}
        first = serialised = devices[0].serialise(item)
        timings: dict[LocalDevice, list[_Timing]] = defaultdict(list)
        for step in program.steps:
            for device, function in functions[step.name].items():
                with _pinned_to(device), _naming_failures(step.name, number):
                    result, *seconds = _time_step(function, serialised, device, timer)
                timings[device].append(_Timing(step, serialised.size, result.size, *seconds))
            serialised = result
        for device, function in uncut.items():
            with _pinned_to(device), _naming_failures("the uncut model", number):
                whole = _time_step(function, first, device, replace(timer, repeats=2 * timer.repeats + 1))[2]
            timings[device] = _scaled_to(whole, timings[device])
        for device, timed in timings.items():
            for step, input_size, size, deserialising, compute, serialising, cut_cost in timed:
                # Under any plan, the first stage deserialises the item and the last serialises the result.
                ends = deserialising * (step is program.steps[0]) + serialising * (step is program.steps[-1])
                compute += ends * (2 if shares_cores and device.kind == "cpu" else 1)
                samples.append(Sample(step.name, device.model, features, compute, size, size + _weight_bytes(step)))
                copy_times[device.model] += [(input_size, deserialising + cut_cost), (size, serialising + cut_cost)]
        progress(number + 1)
    if not samples:
        raise InputError("there are no inputs to profile")
    places = {step.name: place for place, step in enumerate(program.steps)}
    return sorted(samples, key=lambda sample: places[sample.kernel]), _links(copy_times)


def _prepare_each(steps: Sequence[Step], devices: Sequence[LocalDevice]) -> dict[str, _Functions]:
    """A device that cannot run a step gets no time for it, so no plan will put the step there."""
    functions: dict[str, _Functions] = {step.name: {} for step in steps}
    refusals: dict[tuple[str, str], list[str]] = defaultdict(list)
    for step, device in itertools.product(steps, devices):
        try:
            if device.runs(step):
                functions[step.name][device] = device.prepare(step)
        except UnsupportedError as error:
            refusals[device.model, str(error)].append(step.name)
    for (model, cause), names in refusals.items():
        which = "any step" if len(names) == len(steps) else ", ".join(names)
        warnings.warn(f"{model!r} will not run {which}: {cause}", stacklevel=1)
    for name in (name for name, prepared in functions.items() if not prepared):
        raise InputError(f"no device of this machine can run {name!r}, so it cannot be timed; import its times")
    return functions


def _prepare_uncut(steps: Sequence[Step], functions: dict[str, _Functions]) -> _Functions:
    """Return the whole of an ONNX model as one session, on each device that runs all of its blocks."""
    if len(steps) == 1 or not all(isinstance(step.function, OnnxBlock) for step in steps):
        return {}
    devices = (device for device in functions[steps[0].name] if all(device in each for each in functions.values()))
    return {device: device.prepare(*steps) for device in devices}


def _scaled_to(whole: float, timings: Sequence[_Timing]) -> list[_Timing]:
    """Blocks on one device run as one session, so their times must add up to its time. The cuts cause any excess."""
    total = sum(timing.compute for timing in timings)
    cut_cost = max(total - whole, 0.0) / (2 * (len(timings) - 1))
    return [timing._replace(compute=timing.compute * whole / total, cut_cost=cut_cost) for timing in timings]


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
    if isinstance(step.function, OnnxBlock):
        return step.function.weight_bytes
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
def _naming_failures(name: str, item: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{name} failed on input {item}: {error_summary(error)}") from error
