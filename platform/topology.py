"""The one description of a cluster or a board, for jobs, workflows, pipelines and co-located networks."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from duetto.platform.units import Bytes, Seconds

MAX_NODES = 100_000

DeviceKind = Literal["cpu", "gpu", "fpga", "npu"]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Positive = Annotated[float, Meta(gt=0, le=1e18)]
NonNegative = Annotated[float, Meta(ge=0, le=1e18)]
Numbers = tuple[Annotated[int, Meta(ge=0)], ...]


class Document(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part of an input file. A misspelt key is an error, never ignored."""


class DeviceGroup(Document, frozen=True):
    """Identical devices on one node. A `cpu` device is a cluster of identical cores that works as one unit."""

    kind: DeviceKind
    model: Name
    count: Annotated[int, Meta(ge=1, le=1024)] = 1
    speed: Positive = 1.0
    memory: Bytes | None = None
    price: NonNegative = 0.0  # per device-hour
    watts: NonNegative = 0.0
    idle_watts: NonNegative = 0.0
    cores: Annotated[int, Meta(ge=1)] = 1  # of each `cpu` unit
    cpu_ids: Numbers = ()  # the machine's CPUs that make up the `cpu` units: `cores` for each, in order
    scaling: Annotated[float, Meta(gt=0, le=1)] = 1.0  # k devices in a pipeline stage work as 1 + scaling × (k − 1)
    contention: NonNegative = 0.0  # kernels take this fraction longer while the node's other units are all busy
    reconfiguration: Seconds = Seconds(0)  # to load another bitstream into an FPGA
    emulated: bool = False  # declared, but not found on the machine
    torch_device: Name | None = None  # runs PyTorch models, as in `xpu`
    provider: Name | None = None  # the execution provider of ONNX Runtime that runs ONNX models
    provider_options: dict[Name, str | bool | int | float] = {}  # `{number}` in a value stands for the device's number
    cpu_fallback: bool = False  # whether operations that the provider lacks may run on the CPU

    def __post_init__(self) -> None:
        if (self.provider_options or self.cpu_fallback) and not self.provider:
            raise ValueError(f"{self.model!r} has provider_options or cpu_fallback, but names no provider")

    @property
    def names_backend(self) -> bool:
        return bool(self.provider or self.torch_device)


class SharedResource(Document, frozen=True):
    """A core, memory bus or PCIe link of a node, whose users slow each other down."""

    name: Name
    kind: Literal["core", "memory", "pcie"]
    cpus: Numbers = ()  # what shares it, numbered from 0 within each kind
    gpus: Numbers = ()
    fpgas: Numbers = ()
    slowdown: Annotated[float, Meta(ge=1, le=100)] | None = None  # when fully used; the default depends on the kind
    hidden_load: Annotated[float, Meta(ge=0, le=0.8)] = 0.0  # mean use by other programs, in simulation only


class Node(Document, frozen=True):
    """One machine or, with `count`, several identical ones."""

    name: Name
    count: Annotated[int, Meta(ge=1, le=MAX_NODES)] | None = None
    cpus: Annotated[float, Meta(gt=0, le=1e9)] = 1
    memory: Bytes | None = None
    rack: Name | None = None
    switch: Name | None = None
    labels: dict[str, str] = {}
    speed: Positive = 1.0
    cpu_price: NonNegative = 0.0  # per CPU-hour
    hidden_speed: Positive = 1.0  # known only to the simulator
    devices: tuple[DeviceGroup, ...] = ()
    shared: tuple[SharedResource, ...] = ()
    emulated: bool = False


class Link(Document, frozen=True):
    """The connection between one device and another, by model, both ways. The model `cpu` is the host."""

    between: tuple[Name, Name]
    bandwidth: Positive  # bytes/s
    latency: Seconds = Seconds(0)


class Topology(Document, frozen=True, dict=True):
    """Nodes and what joins them."""

    nodes: Annotated[tuple[Node, ...], Meta(min_length=1)]
    bandwidth: Positive | None = None  # bytes/s between two nodes
    links: tuple[Link, ...] = ()

    def __post_init__(self) -> None:
        if sum(node.count or 1 for node in self.nodes) > MAX_NODES:
            raise ValueError(f"more than the limit of {MAX_NODES:,} nodes")
        name, uses = Counter(node.name for node in self.machines).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{uses} nodes are named {name!r}")

    @cached_property
    def machines(self) -> tuple[Node, ...]:
        """Every machine, in the order listed: a node with `count: 2` gives NAME-0 and NAME-1."""
        return tuple(
            node if node.count is None else structs.replace(node, name=f"{node.name}-{number}", count=None)
            for node in self.nodes
            for number in range(node.count or 1)
        )
