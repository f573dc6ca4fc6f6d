"""A stream of items through a chain's stages: in order, once each, and re-planned as the items change."""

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

from duetto.actors.stages.crew import Crew, DeviceLostError, Hop, Member
from duetto.actors.stages.stage import ItemError
from duetto.platform.chains.devices import Pool
from duetto.platform.chains.kernels import Chain, Kernel
from duetto.platform.chains.stages import Plan, Stage, cost_of
from duetto.platform.errors import DuettoError, InputError
from duetto.policies.pipelines.planner import NoPlanError
from duetto.policies.pipelines.programs import Program, described
from duetto.policies.pipelines.replanning import Replanner


class OutOfRangeWarning(UserWarning):
    """An input is far outside the range that was profiled."""


@dataclass(frozen=True)
class Result:
    """What became of item number `index`: a `value`, or an `error`."""

    index: int
    value: Any = None
    error: ItemError | None = None
    predicted: float = 0.0  # the period of its plan, for this item


@dataclass(frozen=True)
class Switch:
    """A plan that came into force at item number `index`."""

    index: int
    plan: Plan
    emulated: tuple[bool, ...]  # for each stage


class Stream:
    """Runs on a crew that holds every device of the pool."""

    def __init__(
        self, program: Program, chain: Chain, pool: Pool, replanner: Replanner, crew: Crew, buffer: int
    ) -> None:
        self._program, self._chain, self._pool, self._replanner, self._crew = program, chain, pool, replanner, crew
        self._window = (buffer + 1) * len(crew.members)
        self._lock = threading.Lock()
        self._turns: list[Iterator[Member]] = []  # for each stage, its devices in turn
        self._warned: set[str] = set()
        self.switches: list[Switch] = []

    def map(self, items: Iterable[Any]) -> Generator[Result, None, None]:
        """Another thread reads the items, so that a source that pauses does not hold back finished results."""
        results: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()
        room = threading.Semaphore(self._window)
        abandoned = threading.Event()

        def feed(carriers: ThreadPoolExecutor) -> None:
            moving: set[Future[Result]] = set()
            try:
                for index, item in enumerate(items):
                    if abandoned.is_set():
                        return
                    moving = {future for future in moving if not future.done()}
                    moving.add(future := carriers.submit(self._admit(index, item, moving)))
                    results.put(future)
                    room.acquire()
                results.put(None)
            except BaseException as error:
                results.put(error)

        with ThreadPoolExecutor(self._window, "duetto-item") as carriers:
            room.acquire()
            threading.Thread(target=feed, args=(carriers,), name="duetto-feed", daemon=True).start()
            try:
                while (entry := results.get()) is not None:
                    if isinstance(entry, BaseException):
                        raise entry
                    result = entry.result()
                    room.release()
                    yield result
            finally:
                abandoned.set()
                room.release()
                carriers.shutdown(wait=False, cancel_futures=True)

    def _admit(self, index: int, item: Any, moving: set[Future[Result]]) -> Callable[[], Result]:
        """Choose the item's way, switching plan first if that pays. Returns the call that carries it."""
        try:
            features = {name: float(value) for name, value in self._program.features(item).items()}
            kernels = self._chain.at(features)
        except Exception as error:
            return _failing(index, f"its features could not be read: {described(error)}")
        for name, warning in self._chain.extrapolations(features).items():
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"item {index}: {warning}", OutOfRangeWarning, stacklevel=1)
        try:
            with self._lock:
                changed = self._replanner.observe(features, kernels)
        except NoPlanError as error:
            return _failing(index, str(error))
        if changed:
            wait(moving)  # the old stages give up their kernels, so they must be empty
            with self._lock:
                self._install(index, kernels, drained=True)
        route, predicted = self._route(index, kernels)
        return lambda: self._carry(index, item, kernels, route, predicted)

    def _carry(self, index: int, item: Any, kernels: Sequence[Kernel], route: list[Hop], predicted: float) -> Result:
        while True:
            try:
                return Result(index, self._crew.carry(route, item).value, predicted=predicted)
            except ItemError as error:
                return Result(index, error=error)
            except DeviceLostError:
                route, predicted = self._route(index, kernels)

    def _route(self, index: int, kernels: Sequence[Kernel]) -> tuple[list[Hop], float]:
        with self._lock:
            if self._devices_lost() or self.switches[-1].plan.stages != self._replanner.stages:
                self._install(index, kernels, drained=False)
            plan = cost_of(self._replanner.stages, kernels, self._pool)
            route = []
            for stage, busy, turns in zip(plan.stages, plan.busy, self._turns, strict=True):
                member, keys = next(turns), _keys(stage)
                route.append(Hop(member, keys, busy * stage.devices if member.emulates(keys) else 0.0))
            return route, plan.period

    def _devices_lost(self) -> bool:
        return self._crew.counts() != Counter({model: group.count for model, group in self._pool.groups.items()})

    def _install(self, index: int, kernels: Sequence[Kernel], *, drained: bool) -> None:
        start = time.monotonic()
        while True:
            members = list(self._crew.members)
            if self._devices_lost():
                self._plan_for_fewer(Counter(member.group.model for member in members))
            teams = _teams(self._replanner.stages, members)
            steps = {
                member: {key: self._program.steps[key[1]] for key in _keys(stage)}
                for stage, team in teams
                for member in team
            }
            self._crew.load(steps, exactly=drained)
            if not self._devices_lost():
                break
        if self.switches:  # the first loading includes imports, which a switch does not repeat
            self._replanner.loading_seconds = time.monotonic() - start
        self._turns = [itertools.cycle(team) for _, team in teams]
        emulated = tuple(any(member.emulates(_keys(stage)) for member in team) for stage, team in teams)
        plan = cost_of(self._replanner.stages, kernels, self._pool)
        self.switches.append(Switch(index, plan, emulated))

    def _plan_for_fewer(self, counts: Counter[str]) -> None:
        pool = self._pool.only(counts).limited(counts)
        try:
            self._replanner.use(pool)
        except InputError as error:
            raise DuettoError(f"a device was lost, and the chain cannot run on the rest: {error}") from error
        self._pool = pool


def _keys(stage: Stage) -> list[tuple[int, int]]:
    return [(0, place) for place in range(stage.first, stage.stop)]


def _teams(stages: Iterable[Stage], members: list[Member]) -> list[tuple[Stage, list[Member]]]:
    teams = []
    for stage in stages:
        team = [member for member in members if member.group.model == stage.model][: stage.devices]
        members = [member for member in members if member not in team]
        teams.append((stage, team))
    return teams


def _failing(index: int, cause: str) -> Callable[[], Result]:
    return lambda: Result(index, error=ItemError(cause))
