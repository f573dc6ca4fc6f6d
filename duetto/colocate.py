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

from duetto.actors.stages.crew import Crew
from duetto.actors.stages.leases import live_topology
from duetto.actors.stages.sharing import Lane, Period
from duetto.actors.stages.stage import Key
from duetto.client import Client
from duetto.platform.chains.devices import Pool
from duetto.platform.chains.files import read_mix, require_distinct, write_mix
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.sharing import board_of
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.topologies import as_topology
from duetto.platform.topology import Topology
from duetto.policies.colocation import measurements
from duetto.policies.colocation.estimator import SHIPPED, Estimator
from duetto.policies.colocation.floors import FloorsError
from duetto.policies.colocation.moves import Budget
from duetto.policies.colocation.planner import PLANNING, REMAPPING, MixPlan, Placement, paced_plan, plan_mix
from duetto.policies.pipelines.profiling import Stopwatch
from duetto.policies.pipelines.programs import Step
from duetto.policies.pipelines.units import units_at_hand

if TYPE_CHECKING:
    from torch import Tensor

    from duetto.policies.colocation.cutting import Model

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

_WORTH_KEEPING = 3  # requests of one network, before its measured load means something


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
    """Cut a torch module or an exported program into blocks, describe them, and time each on this machine's units."""
    from duetto.policies.colocation.cutting import cut
    from duetto.policies.colocation.profiling import profile_blocks

    units = units_at_hand(as_topology(topology))
    timed = profile_blocks(name, cut(model, example, name), example, units, Stopwatch(repeats))
    return Network(name, timed.kernels, priority, min_throughput, max_throughput, input_shape=timed.input_shape)


def plan(
    networks: Sequence[Network],
    topology: Topology | str | Path = "local",
    *,
    node: str | None = None,
    dynamic: bool = False,
    budget: Budget = PLANNING,
    estimator: str | Path | None = SHIPPED,
) -> MixPlan:
    """The best mapping found within the budget. Raises `FloorsError` if the floors cannot all be met."""
    topology = as_topology(topology)
    pool = Pool.of(topology, node=board_of(networks, topology, node))
    return plan_mix(networks, pool, Estimator.read(estimator) if estimator else None, budget=budget, dynamic=dynamic)


@dataclass(frozen=True)
class Rate:
    """One network's requests per second, since the latest mapping came into force."""

    predicted: float
    measured: float
    completed: int
    emulated: bool


class Colocation:
    """Networks on one node's units, which are leased from the live queue for the length of a `with` block.

    `models` has, by name, the model that each network was profiled from, or a list of one function for each block.
    A network without one is emulated. Real measurements are added to `keep_in`; by default, a file in `DUETTO_HOME`.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        models: Mapping[str, Any] | None = None,
        *,
        node: str | None = None,
        dynamic: bool = False,
        budget: Budget = PLANNING,
        estimator: str | Path | None = SHIPPED,
        keep_in: str | Path | None = None,
        patience: float = 60.0,
        client: Client | None = None,
    ) -> None:
        require_distinct((network.name for network in networks), "networks")
        if not networks:
            raise InputError("a mix starts with at least one network")
        if strays := (models or {}).keys() - {network.name for network in networks}:
            raise InputError(f"there is a model for {min(strays)!r}, but no such network")
        self._networks = {network.name: network for network in networks}
        self._serial = itertools.count()
        self._steps = {each.name: self._steps_of(each, (models or {}).get(each.name)) for each in networks}
        self._node, self._dynamic, self._budget, self._patience, self._client = node, dynamic, budget, patience, client
        self._estimator = Estimator.read(estimator) if estimator else None
        self._keep_in = Path(keep_in or measurements.default_path())
        self._lock = threading.RLock()
        self._lanes: dict[str, Lane] = {}
        self._held: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            client = self._client or stack.enter_context(Client())
            self._topology = live_topology(client)
            self._board = board_of(list(self._networks.values()), self._topology, self._node)
            self._pool = Pool.of(self._topology, node=self._board)
            first = self._planned(self._networks, self._budget, None)
            self._crew = stack.enter_context(closing(Crew(client, "co-location", self._patience, [self._board.name])))
            self._period = self._prepared(first)
            for name in self._networks:
                self._open(name)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        held, self._held = self._held, None
        with held or ExitStack():
            self._keep(self._period)
            while self._lanes:
                self._lanes.popitem()[1].close()

    @property
    def plan(self) -> MixPlan:
        with self._running():
            return self._period.plan

    def submit(self, name: str, item: Any) -> Future[Any]:
        """The network's output for the item, when its turn has come. Blocks while 16 of its requests are waiting."""
        return self._lane(name).submit(item)

    def rates(self) -> dict[str, Rate]:
        with self._running():
            period = self._period
            seconds = time.monotonic() - period.began
            return {
                each.name: Rate(each.throughput, done / seconds, done, each.name in period.emulated)
                for each, done in zip(period.plan.networks, period.completed.tolist(), strict=True)
                if each.name in self._networks
            }

    def add(self, network: Network, model: Any = None) -> None:
        """Admit a network, and re-map. If the floors cannot be met, `FloorsError` is raised and nothing changes."""
        steps = self._steps_of(network, model)
        with self._running():
            require_distinct([*self._networks, network.name], "networks")
            self._steps[network.name] = steps
            self._remap({**self._networks, network.name: network})
            self._open(network.name)

    def remove(self, name: str) -> None:
        """Finish the network's requests, and give its share to the others."""
        lane = self._lane(name)
        lane.close()
        with self._running():
            del self._lanes[name], self._steps[name]
            if remaining := {other: network for other, network in self._networks.items() if other != name}:
                self._remap(remaining)
            self._networks = remaining
            self._crew.unload(lane.steps.keys())

    def set_priority(self, name: str, priority: float) -> None:
        with self._running():
            self._lane(name)
            self._remap({**self._networks, name: self._networks[name].changed(priority=priority)})

    def settle(self, seconds: float = 2.0, mappings: int = 3) -> None:
        """Try each of the best few mappings for `seconds` on the requests that flow, and keep the best as measured.

        Its rates are then set from its measured loads, where all networks have had some requests.
        """
        with self._running():
            first, trials = self._period.plan, []
        for mapping in [first.mapping, *first.runners_up][:mappings]:
            with self._running():
                if self._period.plan.objective is not first.objective:  # the mix has changed meanwhile
                    return
                self._enact(paced_plan(first.objective, mapping))
                period = self._period
            time.sleep(seconds)
            loads = first.objective.loads(mapping[None])[0]
            seen = period.completed >= _WORTH_KEEPING
            loads[:, seen] = period.loads()[:, seen]
            trials.append(paced_plan(first.objective, mapping, loads))
        with self._running():
            if trials and self._period.plan.objective is first.objective:
                self._enact(max(trials, key=lambda trial: (trial.meets_floors, trial.value)))

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._held is None:
            raise DuettoError("use the co-location in a `with` block, which leases its units")
        with self._lock:
            yield

    def _lane(self, name: str) -> Lane:
        if lane := self._lanes.get(name):
            return lane
        raise InputError(f"no network named {name!r} is running")

    def _open(self, name: str) -> None:
        self._lanes[name] = Lane(name, self._steps[name], self._crew, self._current)

    def _current(self, broken: Period | None) -> Period:
        if broken:
            with self._lock:
                if broken is self._period:
                    counts = self._crew.counts()
                    self._pool = self._pool.only(counts).limited(counts)
                    self._remap(self._networks)
        return self._period

    def _steps_of(self, network: Network, model: Any) -> dict[Key, Step]:
        functions = [None] * len(network.kernels) if model is None else model
        if not isinstance(functions, list | tuple):
            from duetto.policies.colocation.cutting import cut
            from duetto.policies.colocation.loading import example_for

            blocks = cut(model, example_for(model, network.input_shape, network.name), network.name)
            functions = [block.function for block in blocks]
        if len(functions) != len(network.kernels):
            raise InputError(
                f"{network.name!r} has {len(functions)} blocks, its profile {len(network.kernels)}; profile it again"
            )
        serial, pairs = next(self._serial), zip(network.kernels, functions, strict=True)
        return {(serial, place): Step(kernel.name, function) for place, (kernel, function) in enumerate(pairs)}

    def _planned(self, networks: Mapping[str, Network], budget: Budget, previous: MixPlan | None) -> MixPlan:
        mix = list(networks.values())
        board_of(mix, self._topology, self._board.name)  # checks their memory
        return plan_mix(mix, self._pool, self._estimator, budget=budget, dynamic=self._dynamic, previous=previous)

    def _remap(self, networks: dict[str, Network]) -> None:
        self._enact(self._planned(networks, REMAPPING, self._period.plan))
        self._networks = networks

    def _enact(self, plan: MixPlan) -> None:
        before, self._period = self._period, self._prepared(plan)
        self._keep(before)
        for lane in self._lanes.values():
            lane.wake()

    def _prepared(self, plan: MixPlan) -> Period:
        """Blocks stay loaded until their network leaves, so requests on their way can finish as they began."""
        held = self._crew.counts()
        self._crew.hire([unit for unit in plan.objective.model.units if unit.model not in held])
        period = Period(plan, self._crew, self._steps)
        steps = {key: step for each in self._steps.values() for key, step in each.items()}
        self._crew.load(
            {member: {key: steps[key] for key in keys} for member, keys in period.needs.items()}, exactly=False
        )
        period.began = time.monotonic()
        return period

    def _keep(self, period: Period) -> None:
        loads = period.loads() * (period.completed >= _WORTH_KEEPING)
        if loads.any() and not period.emulated:
            try:
                measurements.keep(self._keep_in, period.plan.objective.model, period.plan.mapping, loads)
            except OSError as error:
                warnings.warn(f"the measurements were not kept in {self._keep_in}: {error.strerror}", stacklevel=1)
