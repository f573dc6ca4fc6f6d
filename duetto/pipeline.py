"""Inference pipelines from Python: profile a program, plan its stages, and run items through them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import structs

from duetto.actors.stages.errors import ItemError
from duetto.actors.stages.group import StageGroup
from duetto.actors.stages.leases import live_topology
from duetto.actors.stages.pipeline_runner import OutOfRangeWarning, PipelineRunner, Result, Switch
from duetto.client import Client
from duetto.platform.chains.devices import DevicePool, quoted
from duetto.platform.chains.files import read_chain, write_chain
from duetto.platform.chains.fitting import Accuracy, Sample, fit_accuracy, fit_chain
from duetto.platform.chains.kernels import Chain, Features
from duetto.platform.chains.pipeline_cost import Plan, Stage
from duetto.platform.chains.timing_tables import read_samples
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.topologies import as_topology
from duetto.platform.topology import Topology
from duetto.policies.inference.local_devices import local_devices
from duetto.policies.inference.model_programs import ModelProgram, open_program
from duetto.policies.inference.models import Model
from duetto.policies.inference.profiling import MedianTimer, time_program
from duetto.policies.inference.programs import Program, Step, Steps, load_program
from duetto.policies.pipelines.planner import DEFAULT_BALANCE, Objective, best_plan
from duetto.policies.pipelines.replanning import Replanner

__all__ = [
    "Accuracy",
    "Chain",
    "ItemError",
    "OutOfRangeWarning",
    "Pipeline",
    "Plan",
    "Profile",
    "Program",
    "Result",
    "Sample",
    "Stage",
    "Step",
    "Switch",
    "load_program",
    "plan",
    "profile",
    "program_of",
    "read_chain",
    "read_samples",
    "write_chain",
]


class Profile(NamedTuple):
    chain: Chain
    accuracy: list[Accuracy]


def profile(
    program: Program | Steps | Model,
    items: Iterable[Any] | None = None,
    *,
    topology: Topology | str | Path = "local",
    imported: Sequence[Sample] = (),
    repeats: int = 3,
    progress: Callable[[float], None] = lambda _: None,
) -> Profile:
    """Time each step on this machine's devices, over `items` or the program's samples, and fit the times.

    A model's samples are its example at several batch and sequence lengths. `imported` adds timings from elsewhere,
    such as those of an FPGA that is not here.
    """
    program = _as_program(program)
    if items is None:
        if program.samples is None:
            raise InputError("give items to profile; the program has no samples of its own")
        items = program.samples()
    if repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    names = [step.name for step in program.steps]
    if unknown := {sample.kernel for sample in imported} - set(names):
        raise InputError(f"the imported times name {quoted(sorted(unknown))}; the program has {quoted(names)}")
    timed, links = time_program(program, items, local_devices(as_topology(topology)), MedianTimer(repeats), progress)
    samples = [*timed, *imported]
    batch = program.batch if isinstance(program, ModelProgram) else ""
    chain = structs.replace(fit_chain(samples, batch), links=links)
    if isinstance(program, ModelProgram):
        model = program.model
        chain = structs.replace(
            chain,
            program=model.source,
            typical={name: float(size) for name, size in program.features(model.example).items()},
            blocks=model.blocks,
            example=model.example_file,
            input_shape=model.input_shape,
        )
    return Profile(chain, fit_accuracy(samples, batch))


def program_of(chain: Chain, *, allow_pickle: bool = False) -> Program:
    """Load the program or the model that the chain names. A model is cut where it was when it was profiled."""
    if chain.program is None:
        raise InputError("the chain names no program or model; write it with `duetto pipeline profile`")
    return open_program(
        chain.program,
        example=chain.example,
        input_shape=chain.input_shape,
        allow_pickle=allow_pickle,
        blocks=chain.blocks or None,
    )


def plan(
    chain: Chain,
    topology: Topology | str | Path = "local",
    *,
    features: Features | None = None,
    objective: Objective = "throughput",
    balance: float = DEFAULT_BALANCE,
    devices: Mapping[str, int] | None = None,
) -> Plan:
    """Return the optimal stages for an input with these features, using at most `devices` of the models named there."""
    pool = DevicePool.of(as_topology(topology), devices, chain.links)
    return best_plan(chain.at(features or {}), pool, objective, balance)


class Pipeline:
    """This runs a program on devices that are leased from the queue for the length of a `with` block.

    `buffer` is the number of items that may wait for each device. `patience` is how many seconds to wait in the queue.
    """

    def __init__(
        self,
        program: Program | Steps | Model,
        chain: Chain,
        *,
        objective: Objective = "throughput",
        balance: float = DEFAULT_BALANCE,
        devices: Mapping[str, int] | None = None,
        buffer: int = 2,
        patience: float = 60.0,
        client: Client | None = None,
    ) -> None:
        self._program = _as_program(program)
        steps, kernels = [step.name for step in self._program.steps], [kernel.name for kernel in chain.kernels]
        if steps != kernels:
            raise InputError(f"the program's steps ({quoted(steps)}) are not the chain's kernels ({quoted(kernels)})")
        if not 0 <= buffer <= 64:
            raise InputError(f"the buffer holds 0 to 64 items, not {buffer}")
        self._chain, self._objective, self._balance, self._devices = chain, objective, balance, devices
        self._buffer, self._patience, self._client = buffer, patience, client
        self._resources = ExitStack()
        self._runner: PipelineRunner | None = None
        self.switches: list[Switch] = []  # This lists every plan that has been used, including the first.

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            client = self._client or stack.enter_context(Client())
            pool = self._devices_to_lease(DevicePool.of(live_topology(client), self._devices, self._chain.links))
            stages = stack.enter_context(closing(StageGroup(client, "pipeline stage", self._patience)))
            stages.lease(list(pool.groups.values()))
            replanner = Replanner(pool, self._objective, self._balance)
            self._runner = PipelineRunner(self._program, self._chain, replanner, stages, self._buffer)
            self.switches = self._runner.switches
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._runner = None
        self._resources.close()

    def map(self, items: Iterable[Any]) -> Iterator[Result]:
        """Yield a result for each item, in order. Another thread reads `items`, as far ahead as the buffers allow."""
        return self._running().map(items)

    def submit(self, item: Any) -> Future[Result]:
        """Return at once with a future of the item's result. The caller must limit how many items are in progress."""
        return self._running().submit(item)

    def _running(self) -> PipelineRunner:
        if self._runner is None:
            raise DuettoError("use the pipeline in a `with` block, which leases its devices")
        return self._runner

    def _devices_to_lease(self, pool: DevicePool) -> DevicePool:
        """A chain of fixed times needs only its one plan's devices. Any other needs all that a later plan could use."""
        kernels = self._chain.at({name: self._chain.typical.get(name, 0.0) for name in self._chain.features})
        first = best_plan(kernels, pool, self._objective, self._balance)  # This fails before anything is leased.
        if self._chain.features:
            return pool.for_kernels(kernels)
        counts = Counter(stage.model for stage in first.stages for _ in range(stage.devices))
        return pool.with_counts(counts)


def _as_program(program: Program | Steps | Model) -> Program:
    if isinstance(program, Model):
        return ModelProgram(program)
    return program if isinstance(program, Program) else Program(program)
