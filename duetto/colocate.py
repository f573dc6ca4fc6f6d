"""Several networks on one board, from Python: profile them, plan their mapping, and run them together."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from duetto.actors.stages.board_runner import BoardRunner, BoardSettings, Rate
from duetto.actors.stages.dispatcher import UnknownQueueError
from duetto.client import Client
from duetto.platform.chains.colocation_cost import board_pool
from duetto.platform.chains.files import read_mix, require_distinct, write_mix
from duetto.platform.chains.kernels import Network
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.topologies import as_topology
from duetto.platform.topology import Topology
from duetto.policies.colocation.estimator import SHIPPED_ESTIMATOR, Estimator
from duetto.policies.colocation.floors import FloorsError
from duetto.policies.colocation.planner import PLAN_BUDGET, MixPlan, Placement, plan_mix
from duetto.policies.colocation.profiling import profile_network
from duetto.policies.colocation.scoring import Budget
from duetto.policies.inference.local_devices import local_devices
from duetto.policies.inference.models import Model, steps_for
from duetto.policies.inference.profiling import MedianTimer
from duetto.policies.inference.programs import Step

if TYPE_CHECKING:
    from duetto.policies.inference.torch_graphs import TorchModel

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

_MAX_WAITING = 16


def profile(
    name: str,
    model: "Model | TorchModel",
    example: Any = None,
    *,
    topology: Topology | str | Path = "local",
    repeats: int = 3,
    priority: float = 1.0,
    min_throughput: float = 0.0,
    max_throughput: float = float("inf"),
    latency_target: float = float("inf"),
) -> Network:
    """Time a model's blocks on this machine. It comes from `duetto.models`, or is a torch module with an example."""
    network = profile_network(name, model, local_devices(as_topology(topology)), MedianTimer(repeats), example)
    return network.changed(
        priority=priority, min_throughput=min_throughput, max_throughput=max_throughput, latency_target=latency_target
    )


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
        self._first_networks, self._client = list(networks), client
        self._first_steps = {each.name: _steps_of(each, (models or {}).get(each.name)) for each in networks}
        learnt = Estimator.read(estimator) if estimator else None
        self._settings = BoardSettings(node, dynamic, budget, learnt, Path(keep_in) if keep_in else None, patience)
        self._changing = threading.Lock()
        self._resources = ExitStack()
        self._started: BoardRunner | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            client = self._client or stack.enter_context(Client())
            # A future's callback may submit a request and so block, which must not hold up the stages' replies.
            self._callbacks = stack.enter_context(ThreadPoolExecutor(32, "duetto-result"))
            runner = BoardRunner(client, self._first_networks, self._first_steps, self._settings)
            self._started = stack.enter_context(closing(runner))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._started = None
        self._resources.close()

    @property
    def plan(self) -> MixPlan:
        """The mapping in use, with the rates that its measured times give when every network is busy."""
        return self._runner.plan

    def submit(self, name: str, item: Any) -> Future[Any]:
        """Return a future of the network's output for the item. It blocks while 16 of its requests are waiting."""
        try:
            return self._runner.submit(name, item, deliver=self._callbacks.submit, max_waiting=_MAX_WAITING)
        except UnknownQueueError:
            raise _not_running(name) from None

    def rates(self) -> dict[str, Rate]:
        return self._runner.rates()

    def add(self, network: Network, model: Any = None) -> None:
        """Add a network and plan again. If the floors cannot be met, `FloorsError` is raised and nothing changes."""
        steps = _steps_of(network, model)
        with self._changing:
            running = self._runner.running()
            require_distinct([*running, network.name], "networks")
            self._runner.change([*running.values(), network], {network.name: steps})

    def remove(self, name: str) -> None:
        """Finish the network's requests, and give its share to the others."""
        with self._changing:
            self._running_with(name)
            self._runner.remove(name)

    def set_priority(self, name: str, priority: float) -> None:
        with self._changing:
            running = self._running_with(name)
            running[name] = running[name].changed(priority=priority)
            self._runner.change(list(running.values()), {})

    def settle(self, seconds: float = 2.0, mappings: int = 3) -> None:
        """Try each of the best few mappings for `seconds` on the current requests, and keep the best as measured."""
        self._runner.settle(seconds, mappings)

    @property
    def _runner(self) -> BoardRunner:
        if self._started is None:
            raise DuettoError("use the co-location in a `with` block, which leases its units")
        return self._started

    def _running_with(self, name: str) -> dict[str, Network]:
        if name not in (running := self._runner.running()):
            raise _not_running(name)
        return running


def _not_running(name: str) -> InputError:
    return InputError(f"no network named {name!r} is running")


def _steps_of(network: Network, model: Any) -> list[Step]:
    functions = [None] * len(network.kernels) if model is None else model
    if not isinstance(functions, list | tuple):
        return steps_for(network, model)
    if len(functions) != len(network.kernels):
        raise InputError(
            f"{network.name!r} has {len(functions)} blocks, its profile {len(network.kernels)}; profile it again"
        )
    return [Step(kernel.name, function) for kernel, function in zip(network.kernels, functions, strict=True)]
