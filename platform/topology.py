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
    """Identical devices on one node. Devices are numbered from 0 within each kind."""

    kind: DeviceKind  # A `cpu` device is a cluster of identical cores that works as one unit.
    model: Name  # Jobs, links and profiles refer to the devices by this name.
    count: Annotated[int, Meta(ge=1, le=1024)] = 1  # The node has this many of them.
    speed: Positive = 1.0  # It applies to jobs that do not give their own speed on this model.
    memory: Bytes | None = None  # Each device has this much. Without it, memory is not limited.
    price: NonNegative = 0.0  # One device costs this much for an hour.
    watts: NonNegative = 0.0  # Each device draws this power while it is busy.
    idle_watts: NonNegative = 0.0  # Each device draws this power while it is idle.
    cores: Annotated[int, Meta(ge=1)] = 1  # Each `cpu` unit has this many cores.
    cpu_ids: Numbers = ()  # These CPUs of the machine make up the `cpu` units, in order, with `cores` for each.
    scaling: Annotated[float, Meta(gt=0, le=1)] = 1.0  # In a pipeline stage, k devices work as 1 + scaling × (k − 1).
    # In co-location, its kernels take this fraction longer while the node's other units are all busy.
    contention: NonNegative = 0.0
    reconfiguration: Seconds = Seconds(0)  # An FPGA takes this long to load another bitstream.
    emulated: bool = False  # A live service sets this on devices that are declared, but that it cannot find.
    # PyTorch models run on this device, such as `xpu:{number}`. The default is `cpu`, or CUDA for a GPU.
    torch_device: Name | None = None
    # ONNX models run on this execution provider of ONNX Runtime. The default is the CPU's, or CUDA's for a GPU.
    provider: Name | None = None
    # These are passed to the provider. In a value, `{number}` stands for the device's number.
    provider_options: dict[Name, str | bool | int | float] = {}
    cpu_fallback: bool = False  # If this is true, operations that the provider lacks may run on the CPU.

    def __post_init__(self) -> None:
        if (self.provider_options or self.cpu_fallback) and not self.provider:
            raise ValueError(f"{self.model!r} has provider_options or cpu_fallback, but names no provider")

    @property
    def names_backend(self) -> bool:
        return bool(self.provider or self.torch_device)


class SharedResource(Document, frozen=True):
    """A core, memory bus or PCIe link of a node, whose users slow each other down."""

    name: Name  # Reports call the resource by this name.
    kind: Literal["core", "memory", "pcie"]  # It is a physical core, a memory bus or a PCIe link.
    cpus: Numbers = ()  # The CPUs with these numbers share it.
    gpus: Numbers = ()  # The GPUs with these numbers share it.
    fpgas: Numbers = ()  # The FPGAs with these numbers share it.
    # Its users take this many times as long when it is fully used. The default depends on the kind.
    slowdown: Annotated[float, Meta(ge=1, le=100)] | None = None
    hidden_load: Annotated[float, Meta(ge=0, le=0.8)] = 0.0  # In simulation, other programs use this share on average.


class Node(Document, frozen=True):
    """One machine or, with `count`, several identical ones."""

    name: Name  # A live service matches it to the name of a machine.
    count: Annotated[int, Meta(ge=1, le=MAX_NODES)] | None = None  # There are this many nodes, named NAME-0 and so on.
    cpus: Annotated[float, Meta(gt=0, le=1e9)] = 1  # The node has this many CPUs.
    memory: Bytes | None = None  # The node has this much memory. Without it, memory is not limited.
    rack: Name | None = None  # When a node is found to be slow, others in its rack are suspected too.
    switch: Name | None = None  # When a node is found to be slow, others on its switch are suspected too.
    labels: dict[str, str] = {}  # `submit --label` selects by these. `partition.NAME: "yes"` puts it in a partition.
    speed: Positive = 1.0  # This is the known speed of its CPUs.
    cpu_price: NonNegative = 0.0  # One CPU costs this much for an hour.
    hidden_speed: Positive = 1.0  # In simulation, this multiplies the speed of all its jobs, and policies are not told.
    devices: tuple[DeviceGroup, ...] = ()  # Each entry is a group of identical devices.
    shared: tuple[SharedResource, ...] = ()  # The users of each of these resources slow each other down.
    emulated: bool = False  # A live service sets this on a node that is declared, but that it cannot find.


class Link(Document, frozen=True):
    """The connection between one device and another. It works both ways."""

    between: tuple[Name, Name]  # These are two models of device. The model `cpu` is the host.
    bandwidth: Positive  # It carries this many bytes a second.
    latency: Seconds = Seconds(0)  # Each transfer takes this much longer, whatever its size.


class Topology(Document, frozen=True, dict=True):
    """Nodes and what joins them."""

    nodes: Annotated[tuple[Node, ...], Meta(min_length=1)]  # Where nodes are equally good, the first listed is chosen.
    bandwidth: Positive | None = None  # Two nodes exchange this many bytes a second. Without it, there is no limit.
    links: tuple[Link, ...] = ()  # Each entry connects two models of device.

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
