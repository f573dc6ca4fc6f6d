"""Running a stream of items through a pipeline's stages in order, and changing plan as the items change."""

import itertools
import queue
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from duetto.actors.stages.actor import ItemError, StaleRouteError, StepKey
from duetto.actors.stages.group import StageCall, StageGroup, StageHandle
from duetto.platform.chains.kernels import Chain, Kernel
from duetto.platform.chains.pipeline_cost import Plan, Stage, plan_cost
from duetto.platform.errors import DuettoError, InputError
from duetto.policies.inference.programs import Program, error_summary
from duetto.policies.pipelines.planner import NoPlanError
from duetto.policies.pipelines.replanning import Replanner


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
        self._max_in_flight = (buffer + 1) * len(stages.handles)
        self._lock = threading.Lock()
        self._installed: tuple[Stage, ...] = ()
        self._replicas: list[Iterator[StageHandle]] = []  # The devices of each stage take items in turn.
        self._warned: set[str] = set()
        self.switches: list[Switch] = []

    def map(self, items: Iterable[Any]) -> Generator[Result, None, None]:
        """Another thread reads the items, so that a source that pauses does not hold back finished results."""
        results: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()
        slots = threading.Semaphore(self._max_in_flight)
        abandoned = threading.Event()

        def read_items(executor: ThreadPoolExecutor) -> None:
            in_flight: set[Future[Result]] = set()
            try:
                for index, item in enumerate(items):
                    if abandoned.is_set():
                        return
                    in_flight = {future for future in in_flight if not future.done()}
                    in_flight.add(future := executor.submit(self._admit(index, item, in_flight)))
                    results.put(future)
                    slots.acquire()
                results.put(None)
            except BaseException as error:
                results.put(error)

        with ThreadPoolExecutor(self._max_in_flight, "duetto-item") as executor:
            slots.acquire()
            threading.Thread(target=read_items, args=(executor,), name="duetto-source", daemon=True).start()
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
                executor.shutdown(wait=False, cancel_futures=True)

    def _admit(self, index: int, item: Any, in_flight: set[Future[Result]]) -> Callable[[], Result]:
        """Choose the item's route, after switching plan if that is worthwhile, and return the call that runs it."""
        try:
            features = {name: float(value) for name, value in self._program.features(item).items()}
            kernels = self._chain.at(features)
        except Exception as error:
            return _failure(index, f"its features could not be read: {error_summary(error)}")
        for name, warning in self._chain.extrapolations(features).items():
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"item {index}: {warning}", OutOfRangeWarning, stacklevel=1)
        try:
            with self._lock:
                has_final_plan = self._replanner.stages and not self._chain.features
                changed = not has_final_plan and self._replanner.observe(kernels)
        except NoPlanError as error:
            return _failure(index, str(error))
        if changed:
            wait(in_flight)  # The old stages are about to unload their steps, so their items should finish first.
            with self._lock:
                self._install(index, kernels, drained=True)
        route, period = self._route(index, kernels)
        return lambda: self._run(index, item, kernels, route, period)

    def _run(self, index: int, item: Any, kernels: Sequence[Kernel], route: list[StageCall], period: float) -> Result:
        while True:
            try:
                return Result(index, self._stages.run(route, item)[0], predicted=period)
            except ItemError as error:
                return Result(index, error=error)
            except StaleRouteError:
                route, period = self._route(index, kernels)

    def _route(self, index: int, kernels: Sequence[Kernel]) -> tuple[list[StageCall], float]:
        with self._lock:
            if self._devices_lost() or self._installed != self._replanner.stages:
                self._install(index, kernels, drained=False)
            plan = plan_cost(self._installed, kernels, self._replanner.pool)
            route = []
            for stage, busy, replicas in zip(plan.stages, plan.busy, self._replicas, strict=True):
                handle, keys = next(replicas), _keys(stage)
                route.append(StageCall(handle, keys, busy * stage.devices if handle.emulates(keys) else 0.0))
            return route, plan.period

    def _devices_lost(self) -> bool:
        return self._stages.counts() != self._replanner.pool.counts

    def _install(self, index: int, kernels: Sequence[Kernel], *, drained: bool) -> None:
        start, self._installed = time.monotonic(), ()
        steps = {(0, position): step for position, step in enumerate(self._program.steps)}
        while True:
            handles = list(self._stages.handles)
            if self._devices_lost():
                self._plan_for_remaining(Counter(handle.group.model for handle in handles))
            assigned = _assign(self._replanner.stages, handles)
            needed = {each: {key: steps[key] for key in _keys(stage)} for stage, some in assigned for each in some}
            self._stages.load(needed, unload=steps if drained else ())
            if not self._devices_lost():
                break
        if self.switches:  # The first loading includes imports, which a switch does not repeat.
            self._replanner.loading_seconds = time.monotonic() - start
        self._installed, self._replicas = self._replanner.stages, [itertools.cycle(some) for _, some in assigned]
        emulated = tuple(any(each.emulates(_keys(stage)) for each in some) for stage, some in assigned)
        self.switches.append(Switch(index, plan_cost(self._installed, kernels, self._replanner.pool), emulated))

    def _plan_for_remaining(self, counts: Counter[str]) -> None:
        try:
            self._replanner.change_pool(self._replanner.pool.with_counts(counts))
        except InputError as error:
            raise DuettoError(f"a device was lost, and the chain cannot run on the rest: {error}") from error


def _keys(stage: Stage) -> list[StepKey]:
    return [(0, position) for position in range(stage.first, stage.stop)]


def _assign(stages: Iterable[Stage], handles: list[StageHandle]) -> list[tuple[Stage, list[StageHandle]]]:
    assigned = []
    for stage in stages:
        chosen = [handle for handle in handles if handle.group.model == stage.model][: stage.devices]
        handles = [handle for handle in handles if handle not in chosen]
        assigned.append((stage, chosen))
    return assigned


def _failure(index: int, cause: str) -> Callable[[], Result]:
    return lambda: Result(index, error=ItemError(cause))
