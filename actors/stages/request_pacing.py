"""Sending co-located networks' requests to their stages at the planned rates, and measuring the loads."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from duetto.actors.stages.actor import StaleRouteError, StepKey
from duetto.actors.stages.group import StageCall, StageGroup, StageHandle
from duetto.platform.chains.rates import Floats
from duetto.platform.errors import DuettoError
from duetto.policies.colocation.planner import MixPlan
from duetto.policies.inference.programs import Step

_MAX_WAITING = 16  # `submit` blocks while this many requests of one network are waiting.
_MAX_BURST = 2  # After a delay, a network may catch up by this many requests.
_MAX_IN_FLIGHT = 32
_MIN_MEASURED_REQUESTS = 3


class _BlockRun(NamedTuple):
    """Consecutive blocks of one network on one unit, whose stages take requests in turn."""

    unit: int
    stages: Iterator[StageHandle]
    keys: list[StepKey]
    seconds: float


class ActiveMapping:
    """A plan that is in use, with each network's route and the times measured since the plan was loaded.

    Blocks stay loaded until their network leaves, so a request that began under an older plan can finish under it.
    """

    def __init__(self, plan: MixPlan, stages: StageGroup, steps: Mapping[str, Mapping[StepKey, Step]]) -> None:
        model, mapping = plan.objective.model, plan.mapping
        self.plan = plan
        self.numbers = {network.name: number for number, network in enumerate(model.networks)}
        self.completed = np.zeros(len(model.networks), int)
        self.runs: dict[str, list[_BlockRun]] = {name: [] for name in self.numbers}
        self.emulated: set[str] = set()
        self._seconds = np.zeros((len(model.units), len(model.networks)))
        self._lock = threading.Lock()
        needed: dict[StageHandle, dict[StepKey, Step]] = {stage: {} for stage in stages.handles}
        block_seconds = model.block_seconds(mapping[None])[0]
        for name, number in self.numbers.items():
            keys = dict(enumerate(steps[name], model.starts[number]))
            for unit, run in itertools.groupby(keys, mapping.__getitem__):
                blocks = list(run)
                run_steps = {keys[block]: steps[name][keys[block]] for block in blocks}
                replicas = [stage for stage in needed if stage.group.model == model.units[unit].model]
                for stage in replicas:
                    needed[stage] |= run_steps
                    if not all(map(stage.device.runs, run_steps.values())):
                        self.emulated.add(name)
                seconds = float(block_seconds[blocks].sum())
                self.runs[name].append(_BlockRun(int(unit), itertools.cycle(replicas), list(run_steps), seconds))
        stages.load(needed)
        self.began = time.monotonic()

    def route(self, name: str) -> list[StageCall]:
        with self._lock:
            chosen = [(next(run.stages), run) for run in self.runs[name]]
        return [StageCall(stage, run.keys, run.seconds * stage.emulates(run.keys)) for stage, run in chosen]

    def record(self, name: str, seconds: Sequence[float]) -> None:
        with self._lock:
            self.completed[self.numbers[name]] += 1
            for run, taken in zip(self.runs[name], seconds, strict=True):
                self._seconds[run.unit, self.numbers[name]] += taken

    def measured_loads(self) -> Floats:
        """The loads are 0 for a network that has completed too few requests to be measured."""
        with self._lock:
            seconds = self._seconds / np.maximum(self.completed, 1) * (self.completed >= _MIN_MEASURED_REQUESTS)
        return np.asarray(seconds / self.plan.objective.model.capacity[:, None])


class RequestPacer:
    """Releases one network's requests at its planned rate. Each takes the route that is active when it is released.

    `current(None)` returns the active mapping. Given a mapping whose route was stale, it returns a newer one.
    """

    def __init__(self, name: str, stages: StageGroup, current: Callable[[ActiveMapping | None], ActiveMapping]) -> None:
        self._name, self._stages, self._current = name, stages, current
        self._waiting: queue.Queue[tuple[Any, Future[Any]] | None] = queue.Queue(_MAX_WAITING)
        self._changed = threading.Condition()
        self._admitting = threading.Lock()
        self._in_flight = 0
        self._closed = self._unpaced = False
        self._thread = threading.Thread(target=self._release, name="duetto-pacer", daemon=True)
        self._thread.start()

    def submit(self, item: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._admitting:
            if self._closed:
                raise DuettoError(f"network {self._name!r} has been removed")
            self._waiting.put((item, future))
        return future

    def wake(self) -> None:
        """Make the pacer read its rate again."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Finish every accepted request. They are not paced, because a slow network could take minutes."""
        self._unpaced = True
        self.wake()
        with self._admitting:
            self._closed = True
            self._waiting.put(None)
        self._thread.join()

    def _release(self) -> None:
        credit, then = 1.0, time.monotonic()
        with ThreadPoolExecutor(_MAX_IN_FLIGHT, "duetto-request") as executor:
            while request := self._waiting.get():
                if request[1].cancelled():
                    continue
                with self._changed:
                    while True:
                        active, now = self._current(None), time.monotonic()
                        rate = max(active.plan.networks[active.numbers[self._name]].throughput, 1e-3)
                        credit, then = min(credit + (now - then) * rate, _MAX_BURST), now
                        # This limit keeps every stage of the route busy, without crowding out the other networks.
                        has_room = self._in_flight <= len(active.runs[self._name]) * len(self._stages.handles)
                        if has_room and (credit >= 1 or self._unpaced):
                            break
                        self._changed.wait((1 - credit) / rate if has_room else None)
                    credit, self._in_flight = credit - 1, self._in_flight + 1
                executor.submit(self._complete, active, *request)

    def _complete(self, active: ActiveMapping, item: Any, future: Future[Any]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(self._run(active, item))
        except Exception as error:
            future.set_exception(error)
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def _run(self, active: ActiveMapping, item: Any) -> Any:
        while True:
            try:
                value, seconds = self._stages.run(active.route(self._name), item)
            except StaleRouteError:
                active = self._current(active)
            else:
                active.record(self._name, seconds)
                return value
