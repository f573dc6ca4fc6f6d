"""Running a stream of items through a pipeline's stages in order, and changing plan as the items change."""

import queue
import threading
import time
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from duetto.actors.stages.errors import ItemError
from duetto.actors.stages.group import StageGroup
from duetto.actors.stages.routes import Segment, StageHandle, StageRoute
from duetto.platform.chains.kernels import Chain, Kernel
from duetto.platform.chains.pipeline_cost import Plan, Stage, plan_cost
from duetto.platform.errors import DuettoError, InputError
from duetto.policies.inference.programs import Program, error_summary
from duetto.policies.pipelines.planner import NoPlanError
from duetto.policies.pipelines.replanning import Replanner

_QUEUE = "pipeline"


class OutOfRangeWarning(UserWarning):
    """An input is far outside the range that was profiled."""


@dataclass(frozen=True)
class Result:
    """Item number `index` gave either a `value` or an `error`. `predicted` is its plan's period for this item."""

    index: int
    value: Any = None
    error: ItemError | None = None
    predicted: float = 0.0


@dataclass(frozen=True)
class Switch:
    """The plan came into use at item number `index`. `emulated` has an entry for each of its stages."""

    index: int
    plan: Plan
    emulated: tuple[bool, ...]


class PipelineRunner:
    """The stage group must hold every device of the replanner's pool."""

    def __init__(self, program: Program, chain: Chain, replanner: Replanner, stages: StageGroup, buffer: int) -> None:
        self._program, self._chain, self._replanner, self._stages = program, chain, replanner, stages
        self._whole_pool = replanner.pool
        self._max_in_flight = (buffer + 1) * len(stages.handles)
        self._admission = ThreadPoolExecutor(1, "duetto-admission")
        self._lock = threading.Lock()
        self._in_flight: set[Future[Any]] = set()
        self._installed: tuple[tuple[Stage, ...], StageRoute] = (), ()
        self._failure: DuettoError | None = None
        self._admitted = 0
        self._latest: tuple[int, Sequence[Kernel]] | None = None  # These are the latest item's index and costs.
        self._warned: set[str] = set()
        self.switches: list[Switch] = []
        stages.dispatcher.open_queue(_QUEUE)
        stages.on_change = self._follow_devices

    def submit(self, item: Any, index: int | None = None) -> Future[Result]:
        """Return at once. The caller must limit how many items are in progress. By default they are counted from 0."""
        result: Future[Result] = Future()
        self._admission.submit(self._admit, item, index, result)
        return result

    def map(self, items: Iterable[Any]) -> Generator[Result, None, None]:
        """Another thread reads the items, so that a source that pauses does not hold back finished results."""
        results: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()
        slots = threading.Semaphore(self._max_in_flight - 1)  # The item that is being read has the other one.
        abandoned = threading.Event()

        def read_items() -> None:
            try:
                for index, item in enumerate(items):
                    if abandoned.is_set():
                        return
                    results.put(self.submit(item, index))
                    slots.acquire()
                results.put(None)
            except BaseException as error:
                results.put(error)

        threading.Thread(target=read_items, name="duetto-source", daemon=True).start()
        try:
            while (entry := results.get()) is not None:
                if isinstance(entry, BaseException):
                    raise entry
                result = entry.result()
                slots.release()
                yield result
        finally:
            abandoned.set()
            slots.release()

    def _admit(self, item: Any, index: int | None, result: Future[Result]) -> None:
        if not result.set_running_or_notify_cancel():
            return
        index = self._admitted if index is None else index
        self._admitted += 1
        try:
            kernels = self._costs(index, item)
            period = self._plan_for(index, kernels)
            output = self._stages.dispatcher.submit(_QUEUE, item, partial(self._route, kernels))
        except ItemError as error:
            result.set_result(Result(index, error=error))
        except BaseException as error:
            result.set_exception(error)
        else:
            self._in_flight = {future for future in self._in_flight if not future.done()} | {output}
            output.add_done_callback(partial(_report, result, index, period))

    def _costs(self, index: int, item: Any) -> Sequence[Kernel]:
        try:
            features = {name: float(value) for name, value in self._program.features(item).items()}
            kernels = self._chain.at(features)
        except Exception as error:
            raise ItemError(f"its features could not be read: {error_summary(error)}") from error
        for name, warning in self._chain.extrapolations(features).items():
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"item {index}: {warning}", OutOfRangeWarning, stacklevel=1)
        return kernels

    def _plan_for(self, index: int, kernels: Sequence[Kernel]) -> float:
        """Switch plan if that is worthwhile, and return the item's period under the plan that it will take."""
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                if self._chain.features or not self._replanner.stages:
                    self._replanner.observe(kernels)
            except NoPlanError as error:
                raise ItemError(str(error)) from error
            self._latest = index, kernels
        if self._installed[0] != self._replanner.stages:
            wait(self._in_flight)  # A device may not have room for the old steps beside the new ones.
        with self._lock:
            if self._installed[0] != self._replanner.stages:
                self._installed = (), ()
                self._stages.unload_except([self._route_of(self._replanner.stages)])
                self._install(index, kernels)
            return plan_cost(self._installed[0], kernels, self._replanner.pool).period

    def _route(self, kernels: Sequence[Kernel]) -> StageRoute:
        """An emulated stage takes the time that this item's own features give."""
        if self._failure:
            raise self._failure
        stages, route = self._installed
        if not any(segment.emulating for segment in route):
            return route
        parts = zip(route, stages, plan_cost(stages, kernels, self._whole_pool).busy, strict=True)
        return [segment._replace(profiled_seconds=busy * stage.devices) for segment, stage, busy in parts]

    def _follow_devices(self) -> None:
        with self._lock:
            try:
                if self._latest:
                    self._install(*self._latest)
                self._failure = None
            except DuettoError as error:
                self._failure = error
        self._stages.dispatcher.reroute()

    def _install(self, index: int, kernels: Sequence[Kernel]) -> None:
        start, route = time.monotonic(), None
        while route is None or self._stages.counts() != self._replanner.pool.counts:
            if (counts := self._stages.counts()) != self._replanner.pool.counts:
                self._plan_for_devices(counts)
            route = self._route_of(self._replanner.stages)
            self._stages.load([route])
        if self.switches:  # The first loading includes imports, which a switch does not repeat.
            self._replanner.loading_seconds = time.monotonic() - start
        self._installed = self._replanner.stages, route
        plan = plan_cost(self._replanner.stages, kernels, self._replanner.pool)
        self.switches.append(Switch(index, plan, tuple(bool(segment.emulating) for segment in route)))

    def _route_of(self, stages: Iterable[Stage]) -> StageRoute:
        free: list[StageHandle] = self._stages.handles
        route = []
        for stage in stages:
            chosen = [handle for handle in free if handle.group.model == stage.model][: stage.devices]
            free = [handle for handle in free if handle not in chosen]
            route.append(Segment.of((0, stage.first, stage.stop), self._program.steps, chosen, 0.0))
        return route

    def _plan_for_devices(self, counts: Counter[str]) -> None:
        try:
            self._replanner.change_pool(self._whole_pool.with_counts(counts))
        except InputError as error:
            raise DuettoError(f"a device was lost, and the chain cannot run on the rest: {error}") from error


def _report(result: Future[Result], index: int, period: float, output: Future[Any]) -> None:
    error = output.exception()
    if error is None:
        result.set_result(Result(index, output.result(), predicted=period))
    elif isinstance(error, ItemError):
        result.set_result(Result(index, error=error))
    else:
        result.set_exception(error)
