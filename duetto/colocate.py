"""Several networks on one board, from Python: profile them, plan their mapping, and run them together."""

import itertools
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from duetto.actors.stages.actor import StepKey
from duetto.actors.stages.group import StageGroup
from duetto.actors.stages.leases import live_topology
from duetto.actors.stages.request_pacing import ActiveMapping, RequestPacer
from duetto.client import Client
from duetto.platform.chains.colocation_cost import board_pool
from duetto.platform.chains.files import read_mix, require_distinct, write_mix
from duetto.platform.chains.kernels import Network
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.topologies import as_topology
from duetto.platform.topology import Topology
from duetto.policies.colocation import measurements
from duetto.policies.colocation.estimator import SHIPPED_ESTIMATOR, Estimator
from duetto.policies.colocation.floors import FloorsError
from duetto.policies.colocation.planner import PLAN_BUDGET, REMAP_BUDGET, MixPlan, Placement, plan_for_mapping, plan_mix
from duetto.policies.colocation.scoring import Budget
from duetto.policies.inference.local_devices import local_devices
from duetto.policies.inference.profiling import MedianTimer
from duetto.policies.inference.programs import Step

if TYPE_CHECKING:
    from torch import Tensor

    from duetto.policies.inference.model_cutting import Model

__all__ = [
    "Budget",
    "Colocation",
    "FloorsError",
    "MixPlan",
    "Network",
    "Placement",
    "Rate",
    "plan",
    "profile",
    "read_mix",
    "write_mix",
]


def profile(
    name: str,
    model: "Model",
    example: "Tensor",
    *,
    topology: Topology | str | Path = "local",
    repeats: int = 3,
    priority: float = 1.0,
    min_throughput: float = 0.0,
    max_throughput: float = float("inf"),
) -> Network:
    """Cut a torch module or an exported program into blocks, record their layers, and time them on this machine."""
    from duetto.policies.colocation.profiling import profile_blocks
    from duetto.policies.inference.model_cutting import cut

    devices = local_devices(as_topology(topology))
    kernels = profile_blocks(cut(model, example, name), example, devices, MedianTimer(repeats))
    return Network(name, kernels, priority, min_throughput, max_throughput, input_shape=tuple(example.shape))


def plan(
    networks: Sequence[Network],
    topology: Topology | str | Path = "local",
    *,
    node: str | None = None,
    dynamic: bool = False,
    budget: Budget = PLAN_BUDGET,
    estimator: str | Path | None = SHIPPED_ESTIMATOR,
) -> MixPlan:
    """Return the best mapping found within the budget, or raise `FloorsError` if the floors cannot all be met."""
    _, pool = board_pool(networks, as_topology(topology), node)
    return plan_mix(networks, pool, Estimator.read(estimator) if estimator else None, budget=budget, dynamic=dynamic)


@dataclass(frozen=True)
class Rate:
    """The rates are one network's requests per second since the latest mapping was activated."""

    predicted: float
    measured: float
    completed: int
    emulated: bool


class Colocation:
    """This runs networks on one node's devices, which are leased from the queue for the length of a `with` block.

    `models` has, by name, the model that each network was profiled from, or a list of one function for each block. A
    network without one is emulated. Real measurements are appended to `keep_in`, or else to a file in `DUETTO_HOME`.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        models: Mapping[str, Any] | None = None,
        *,
        node: str | None = None,
        dynamic: bool = False,
        budget: Budget = PLAN_BUDGET,
        estimator: str | Path | None = SHIPPED_ESTIMATOR,
        keep_in: str | Path | None = None,
        patience: float = 60.0,
        client: Client | None = None,
    ) -> None:
        require_distinct((network.name for network in networks), "networks")
        if not networks:
            raise InputError("a mix starts with at least one network")
        if unknown := (models or {}).keys() - {network.name for network in networks}:
            raise InputError(f"there is a model for {min(unknown)!r}, but no such network")
        self._networks = {network.name: network for network in networks}
        self._program_numbers = itertools.count()
        self._steps = {each.name: self._steps_of(each, (models or {}).get(each.name)) for each in networks}
        self._node, self._dynamic, self._budget, self._patience, self._client = node, dynamic, budget, patience, client
        self._estimator = Estimator.read(estimator) if estimator else None
        self._keep_in = Path(keep_in or measurements.default_path())
        self._lock = threading.RLock()
        self._pacers: dict[str, RequestPacer] = {}
        self._resources: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            client = self._client or stack.enter_context(Client())
            self._topology = live_topology(client)
            board, self._pool = board_pool(list(self._networks.values()), self._topology, self._node)
            self._node = board.name
            first = self._plan_for(self._networks, self._budget, None)
            self._stages = stack.enter_context(closing(StageGroup(client, "co-location", self._patience, [board.name])))
            self._active = self._load(first)
            for name in self._networks:
                self._start_pacer(name)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        held, self._resources = self._resources, None
        with held or ExitStack():
            self._save_measurements(self._active)
            while self._pacers:
                self._pacers.popitem()[1].close()

    @property
    def plan(self) -> MixPlan:
        with self._running():
            return self._active.plan

    def submit(self, name: str, item: Any) -> Future[Any]:
        """Return a future of the network's output for the item. It blocks while 16 of its requests are waiting."""
        return self._pacer(name).submit(item)

    def rates(self) -> dict[str, Rate]:
        with self._running():
            active = self._active
            seconds = time.monotonic() - active.began
            return {
                each.name: Rate(each.throughput, done / seconds, done, each.name in active.emulated)
                for each, done in zip(active.plan.networks, active.completed.tolist(), strict=True)
                if each.name in self._networks
            }

    def add(self, network: Network, model: Any = None) -> None:
        """Add a network and plan again. If the floors cannot be met, `FloorsError` is raised and nothing changes."""
        steps = self._steps_of(network, model)
        with self._running():
            require_distinct([*self._networks, network.name], "networks")
            self._steps[network.name] = steps
            self._remap({**self._networks, network.name: network})
            self._start_pacer(network.name)

    def remove(self, name: str) -> None:
        """Finish the network's requests, and give its share to the others."""
        self._pacer(name).close()
        with self._running():
            del self._pacers[name]
            steps = self._steps.pop(name)
            if remaining := {other: network for other, network in self._networks.items() if other != name}:
                self._remap(remaining)
            self._networks = remaining
            self._stages.load({}, unload=steps)

    def set_priority(self, name: str, priority: float) -> None:
        with self._running():
            self._pacer(name)
            self._remap({**self._networks, name: self._networks[name].changed(priority=priority)})

    def settle(self, seconds: float = 2.0, mappings: int = 3) -> None:
        """Try each of the best few mappings for `seconds` on the current requests, and keep the one that measures best.

        Its rates are then set from the measured loads, for the networks that had enough requests.
        """
        with self._running():
            first, trials = self._active.plan, []
        for mapping in [first.mapping, *first.runners_up][:mappings]:
            with self._running():
                if self._active.plan.objective is not first.objective:  # The mix has changed in the meantime.
                    return
                self._activate(plan_for_mapping(first.objective, mapping))
                active = self._active
            time.sleep(seconds)
            measured = active.measured_loads()
            loads = np.where(measured.any(axis=0), measured, first.objective.loads(mapping[None])[0])
            trials.append(plan_for_mapping(first.objective, mapping, loads))
        with self._running():
            if trials and self._active.plan.objective is first.objective:
                self._activate(max(trials, key=lambda trial: (trial.meets_floors, trial.value)))

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._resources is None:
            raise DuettoError("use the co-location in a `with` block, which leases its units")
        with self._lock:
            yield

    def _pacer(self, name: str) -> RequestPacer:
        if pacer := self._pacers.get(name):
            return pacer
        raise InputError(f"no network named {name!r} is running")

    def _start_pacer(self, name: str) -> None:
        self._pacers[name] = RequestPacer(name, self._stages, self._current)

    def _current(self, stale: ActiveMapping | None) -> ActiveMapping:
        if stale:
            with self._lock:
                if stale is self._active:
                    self._pool = self._pool.with_counts(self._stages.counts())
                    self._remap(self._networks)
        return self._active

    def _steps_of(self, network: Network, model: Any) -> dict[StepKey, Step]:
        functions = [None] * len(network.kernels) if model is None else model
        if not isinstance(functions, list | tuple):
            from duetto.policies.inference.model_cutting import cut
            from duetto.policies.inference.model_loading import example_for

            blocks = cut(model, example_for(model, network.input_shape, network.name), network.name)
            functions = [block.function for block in blocks]
        if len(functions) != len(network.kernels):
            raise InputError(
                f"{network.name!r} has {len(functions)} blocks, its profile {len(network.kernels)}; profile it again"
            )
        number, pairs = next(self._program_numbers), zip(network.kernels, functions, strict=True)
        return {(number, place): Step(kernel.name, function) for place, (kernel, function) in enumerate(pairs)}

    def _plan_for(self, networks: Mapping[str, Network], budget: Budget, previous: MixPlan | None) -> MixPlan:
        mix = list(networks.values())
        board_pool(mix, self._topology, self._node)  # This checks that they fit in memory.
        return plan_mix(mix, self._pool, self._estimator, budget=budget, dynamic=self._dynamic, previous=previous)

    def _remap(self, networks: dict[str, Network]) -> None:
        self._activate(self._plan_for(networks, REMAP_BUDGET, self._active.plan))
        self._networks = networks

    def _activate(self, plan: MixPlan) -> None:
        before, self._active = self._active, self._load(plan)
        self._save_measurements(before)
        for pacer in self._pacers.values():
            pacer.wake()

    def _load(self, plan: MixPlan) -> ActiveMapping:
        leased = self._stages.counts()
        self._stages.lease([unit for unit in plan.objective.model.units if unit.model not in leased])
        return ActiveMapping(plan, self._stages, self._steps)

    def _save_measurements(self, active: ActiveMapping) -> None:
        loads = active.measured_loads()
        if loads.any() and not active.emulated:
            try:
                measurements.append_measurement(self._keep_in, active.plan.objective.model, active.plan.mapping, loads)
            except OSError as error:
                warnings.warn(f"the measurements were not kept in {self._keep_in}: {error.strerror}", stacklevel=1)
