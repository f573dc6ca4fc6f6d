"""Running a mix on one board's stages, measuring it, and planning it again as it and its demand change."""

import itertools
import logging
import math
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from duetto.actors.stages.group import StageGroup
from duetto.actors.stages.leases import QueueClient, live_topology
from duetto.actors.stages.routes import Segment, StageRoute
from duetto.platform.chains.colocation_cost import Mappings, board_pool
from duetto.platform.chains.devices import quoted
from duetto.platform.chains.kernels import Network
from duetto.platform.errors import DuettoError
from duetto.policies.colocation import live_planning, measurements
from duetto.policies.colocation.estimator import Estimator
from duetto.policies.colocation.floors import feasible_mapping
from duetto.policies.colocation.live_estimates import Activity, NetworkEstimate
from duetto.policies.colocation.live_planning import Conditions, LiveMapping, measured_factors, objective_under
from duetto.policies.colocation.planner import PLAN_BUDGET, REMAP_BUDGET, MixPlan, mix_objective, search_mapping
from duetto.policies.colocation.scoring import Budget, WeightedThroughput
from duetto.policies.inference.programs import Step

log = logging.getLogger(__name__)

_UPDATE_SECONDS = 1.0
_SEARCH_INTERVAL = 3.0  # A search takes processor time from the networks, so it runs at most this often.
_CALIBRATION_SECONDS = 0.3


@dataclass(frozen=True)
class Rate:
    """One network's requests a second: predicted for the present demand, and measured since the mapping changed."""

    predicted: float
    measured: float
    completed: int
    emulated: bool


@dataclass(frozen=True)
class BoardSettings:
    node: str | None = None
    dynamic: bool = False
    budget: Budget = PLAN_BUDGET
    estimator: Estimator | None = None
    keep_in: Path | None = None  # Measurements are appended to this file, or else to one in `DUETTO_HOME`.
    patience: float = 60.0


class BoardRunner:
    """It is thread-safe. `steps` has a step for each block of each network."""

    def __init__(
        self,
        queue: QueueClient,
        networks: Sequence[Network],
        steps: Mapping[str, Sequence[Step]],
        settings: BoardSettings,
    ) -> None:
        self._settings, self._topology = settings, live_topology(queue)
        board, self._whole_pool = board_pool(networks, self._topology, settings.node)
        self._node, self._leased = board.name, set[str]()
        self._stages = StageGroup(queue, "co-location", settings.patience, [board.name])
        self._dispatcher = self._stages.dispatcher
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._program_numbers = itertools.count()
        self._programs: dict[str, tuple[int, Sequence[Step]]] = {}
        self._estimates: dict[str, NetworkEstimate] = {}
        self._routes: dict[str, StageRoute] = {}
        self._failure: DuettoError | None = None
        self._at_activation: dict[str, Activity] = {}
        self._at_update: dict[str, Activity] = {}
        self._found: MixPlan | None = None
        self._missed: set[str] = set()
        self._settling = False
        self._networks: dict[str, Network] = {}
        self._mappings = 0  # This counts the mappings that have been put to use.
        try:
            self.change(networks, steps, settings.budget)
        except BaseException:
            self._stages.close()
            raise
        self._stages.on_change = self._follow_devices
        threading.Thread(target=self._update_periodically, name="duetto-planner", daemon=True).start()

    def submit(self, name: str, item: Any, **options: Any) -> Future[Any]:
        """The options are those of `Dispatcher.submit`."""
        return self._dispatcher.submit(name, item, partial(self._route, name), **options)

    @property
    def plan(self) -> MixPlan:
        """The mapping in use, with the rates that its measured times give when every network is busy."""
        with self._lock:
            assert self._found
            plan = self._live.plan(self._conditions.factors)
            return replace(plan, runners_up=self._found.runners_up, evaluations=self._found.evaluations)

    def rates(self) -> dict[str, Rate]:
        with self._lock:
            predicted = {each.name: each.throughput for each in self._live.plan(*self._conditions).networks}
            return {
                name: Rate(predicted[name], done.completed / (done.seconds or 1), done.completed, self._emulates(name))
                for name, done in self._activity_since(self._at_activation).items()
            }

    def running(self) -> dict[str, Network]:
        names = self._dispatcher.activity()
        return {name: network for name, network in self._networks.items() if name in names}

    def describe(self) -> dict[str, Any]:
        """Describe the plan and the last few seconds, as JSON data."""
        with self._lock:
            live, (factors, demand) = self._live, self._conditions
            parts = (self.plan.networks, live.plan(factors, demand).networks, live.service_seconds(factors))
            networks = [
                {
                    "name": network.name,
                    "priority": network.priority,
                    "min_throughput": network.min_throughput,
                    "latency_target": network.latency_target if math.isfinite(network.latency_target) else None,
                    "units": when_busy.units,
                    "emulated": self._emulates(network.name),
                    "seconds": float(seconds),
                    "throughput": when_busy.throughput,
                    "predicted": now.throughput,
                    "rate": self._estimates[network.name].rate(),
                    "misses_floor": network.name in self._missed,
                }
                for network, when_busy, now, seconds in zip(self._networks.values(), *parts, strict=True)
            ]
            return {"networks": networks, "mappings": self._mappings}

    def change(
        self, networks: Sequence[Network], steps: Mapping[str, Sequence[Step]], budget: Budget = REMAP_BUDGET
    ) -> None:
        """Plan for this mix, with `steps` for the networks whose code is new. If that fails, nothing changes.

        Every running network must be listed. Started requests finish under the mapping that they began in.
        """
        with self._lock:
            objective = self._objective_for(networks)
            programs = {name: (next(self._program_numbers), each) for name, each in steps.items()}
            programs = {each.name: programs.get(each.name) or self._programs[each.name] for each in networks}
            estimates = {name: NetworkEstimate() if name in steps else self._estimates[name] for name in programs}
            factors = measured_factors(objective.model, estimates)
            floors = {name: each.min_throughput for name, each in self._networks.items() if name not in steps}
            promises_more = any(each.min_throughput > floors.get(each.name, 0) for each in networks)
            if self._found and promises_more:
                feasible_mapping(objective.under(factors), objective.model.on_gpu()[None])
            if self._found:
                conditions = LiveMapping(objective, objective.model.on_gpu()).conditions(estimates)
                found = search_mapping(objective_under(objective, conditions), budget=budget, previous=self.plan)
            else:
                found = search_mapping(objective, budget=budget, require_floors=True)
            live = LiveMapping(objective, found.mapping)
            routes = self._load(live, programs)
            self._save_measurements()
            self._routes = routes  # A request may arrive as soon as its queue is open.
            for name in steps.keys() - self._dispatcher.activity().keys():
                self._dispatcher.open_queue(name)
            self._networks = {each.name: each for each in networks}
            self._programs, self._estimates, self._found = programs, estimates, found
            self._activate(live, routes)

    def remove(self, name: str) -> None:
        """Refuse the network's further requests, finish those that it has, and give its share to the others."""
        self._dispatcher.close_queue(name)
        with self._lock:
            if remaining := list(self.running().values()):
                self.change(remaining, {})

    def calibrate(self, examples: Mapping[str, Any]) -> None:
        """Warm the stages up with each network's example, and then measure its times there."""
        for name, example in examples.items():
            at_once = len(self._stages.handles)
            for future in [self.submit(name, example) for _ in range(2 * at_once)]:
                future.result()
            before, deadline, rounds = self._dispatcher.activity(), time.monotonic() + _CALIBRATION_SECONDS, 0
            while rounds < 2 or time.monotonic() < deadline:
                for future in [self.submit(name, example) for _ in range(2 * at_once)]:
                    future.result()
                rounds += 1
            with self._lock:
                self._estimates[name] = NetworkEstimate()
                self._estimates[name].observe_times(self._activity_since(before)[name])
                self._at_update = self._dispatcher.activity()
        with self._lock:
            self._set_rates()

    def check_promises(self) -> None:
        """Raise an error if the floors or a latency target cannot be met at the measured times."""
        with self._lock:
            live_planning.check_promises(self._live.objective, self.plan, self._conditions.factors)

    def settle(self, seconds: float, mappings: int) -> None:
        """Try each of the best few mappings on the current requests, and keep the one that measures best."""
        with self._lock:
            first, objective, trials = self.plan, self._live.objective, []
            self._settling = True
        try:
            for mapping in [first.mapping, *first.runners_up][:mappings]:
                with self._lock:
                    if self._live.objective is not objective:  # The mix has changed in the meantime.
                        return
                    self._switch(mapping)
                time.sleep(seconds)
                with self._lock:
                    self._observe()
                    trials.append(self._live.plan(*self._conditions))
            with self._lock:
                if trials and self._live.objective is objective:
                    self._switch(max(trials, key=lambda trial: (trial.meets_floors, trial.value)).mapping)
        finally:
            self._settling = False

    def close(self) -> None:
        """Finish every accepted request, and give the devices back."""
        try:
            self._stopping.set()
            with self._lock:
                self._save_measurements()
            for name in self._dispatcher.activity():
                self._dispatcher.close_queue(name)
        finally:
            self._stages.close()

    def _route(self, name: str) -> StageRoute:
        if self._failure:
            raise self._failure
        return self._routes[name]

    def _emulates(self, name: str) -> bool:
        return any(segment.emulating for segment in self._routes[name])

    def _objective_for(self, networks: Sequence[Network]) -> WeightedThroughput:
        board_pool(networks, self._topology, self._node)  # This checks that they fit in memory.
        held = self._stages.counts()
        pool = self._whole_pool.with_counts(self._whole_pool.counts | {model: held[model] for model in self._leased})
        return mix_objective(networks, pool, self._settings.estimator, dynamic=self._settings.dynamic)

    def _load(self, live: LiveMapping, programs: Mapping[str, tuple[int, Sequence[Step]]]) -> dict[str, StageRoute]:
        units = live.model.units
        self._stages.lease([unit for unit in units if unit.model not in self._leased])
        self._leased.update(unit.model for unit in units)
        stages = [[stage for stage in self._stages.handles if stage.group.model == unit.model] for unit in units]
        if not all(stages):
            raise DuettoError("a device was lost while the mix was being planned")
        routes: dict[str, StageRoute] = {}
        for number, network in enumerate(live.model.networks):
            program, steps = programs[network.name]
            routes[network.name] = [
                Segment.of((program, first, stop), steps, stages[unit], *times)
                for unit, first, stop, *times in live.segments(number)
            ]
        self._stages.load(list(routes.values()))
        return routes

    def _switch(self, mapping: Mappings) -> None:
        live = LiveMapping(self._live.objective, mapping)
        routes = self._load(live, self._programs)
        self._save_measurements()
        self._activate(live, routes)

    def _activate(self, live: LiveMapping, routes: dict[str, StageRoute]) -> None:
        self._live, self._routes, self._failure = live, routes, None
        self._dispatcher.reroute()
        self._at_activation = self._at_update = self._dispatcher.activity()
        self._set_rates()
        self._searched_for, self._searched_at = self._conditions, time.monotonic()
        self._mappings += 1

    def _set_rates(self) -> None:
        self._conditions: Conditions = self._live.conditions(self._estimates)
        self._dispatcher.allow(self._live.allowances(self._conditions))

    def _activity_since(self, earlier: Mapping[str, Activity]) -> dict[str, Activity]:
        return {name: now.since(earlier.get(name, Activity())) for name, now in self._dispatcher.activity().items()}

    def _observe(self) -> None:
        before, self._at_update = self._at_update, self._dispatcher.activity()
        for name, now in self._at_update.items():
            window = now.since(before.get(name, Activity()))
            self._estimates[name].observe_times(window)
            if window.seconds > _UPDATE_SECONDS / 4:
                self._estimates[name].observe_demand(window)
        self._set_rates()

    def _update_periodically(self) -> None:
        while not self._stopping.wait(_UPDATE_SECONDS):
            with self._lock:
                if self._stopping.is_set():
                    return
                try:
                    self._observe()
                    self._stages.unload_except(list(self._routes.values()))
                    self._search_if_needed(floor_missed=self._note_missed_floors())
                except DuettoError as error:
                    log.warning("the mix was not planned again: %s", error)

    def _note_missed_floors(self) -> bool:
        pairs = zip(self._networks.values(), self._live.service_seconds(self._conditions.factors), strict=True)
        missed = {each.name for each, taken in pairs if self._estimates[each.name].misses(each.min_throughput, taken)}
        for name in sorted(missed - self._missed):
            rate, floor = self._estimates[name].rate(), self._networks[name].min_throughput
            log.warning("%r gets %.3g requests a second, which is under its floor of %g", name, rate, floor)
        self._missed = missed
        return bool(missed)

    def _search_if_needed(self, *, floor_missed: bool) -> None:
        live, conditions = self._live, self._conditions
        has_choice = len(live.model.units) > 1 and not (self._settling or self._failure)
        is_due = has_choice and time.monotonic() > self._searched_at + _SEARCH_INTERVAL
        if not is_due or not (floor_missed or live.differ(self._searched_for, conditions)):
            return
        objective = objective_under(live.objective, conditions)
        found = search_mapping(objective, budget=REMAP_BUDGET, previous=self.plan)
        self._searched_for, self._searched_at = conditions, time.monotonic()
        if live_planning.is_worth_switching(objective, live.mapping, found.mapping):
            self._switch(found.mapping)
            self._found = found
            cause = f"the floor of {quoted(sorted(self._missed))} was missed" if floor_missed else "the load changed"
            log.info("the blocks were mapped again, because %s", cause)
        self._at_update = self._dispatcher.activity()  # The search has slowed the stages, so their times are left out.

    def _follow_devices(self) -> None:
        with self._lock:
            log.warning("the devices held are now: %s", dict(self._stages.counts()) or "none")
            try:
                if networks := list(self.running().values()):
                    self.change(networks, {})
            except DuettoError as error:
                self._failure = DuettoError(f"a device was lost, and the mix cannot run on the rest: {error}")
                self._dispatcher.reroute()

    def _save_measurements(self) -> None:
        if not self._found or any(map(self._emulates, self._routes)):
            return
        model, activity = self._live.model, self._activity_since(self._at_activation)
        seconds = [activity.get(network.name, Activity()).seconds_per_request() for network in model.networks]
        loads = np.array([[each.get(unit.model, 0.0) / unit.count for each in seconds] for unit in model.units])
        if loads.any():
            path = self._settings.keep_in or measurements.default_path()
            try:
                measurements.append_measurement(path, model, self._live.mapping, loads)
            except OSError as error:
                warnings.warn(f"the measurements were not kept in {path}: {error.strerror}", stacklevel=1)
