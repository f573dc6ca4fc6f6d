"""The devices that a chain may use, grouped by model, and the cost of transfers between them."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, structs

from duetto.platform.chains.kernels import Kernel
from duetto.platform.errors import InputError
from duetto.platform.hardware import Links, by_model
from duetto.platform.topology import DeviceGroup, Link, Node, Topology

CPU_CORE = "cpu-core"  # A node that declares no `cpu` devices offers its cores under this model name.
DEFAULT_CORES = 8


class DevicePool(Struct, frozen=True):
    groups: Mapping[str, DeviceGroup]
    links: Links

    @classmethod
    def of(
        cls,
        topology: Topology,
        limits: Mapping[str, int] | None = None,
        measured_links: Sequence[Link] = (),
        node: Node | None = None,
    ) -> "DevicePool":
        """Pool the devices of every node, or of one, with at most `limits` of the models named there."""
        groups = by_model(group for each in ([node] if node else topology.machines) for group in device_groups(each))
        for model, most in (limits or {}).items():
            if model not in groups:
                raise InputError(f"the topology has no {model!r}; it has {quoted(groups)}")
            if most < 0:
                raise InputError(f"the number of {model!r} devices is negative")
        pool = cls(groups, Links((*measured_links, *topology.links)))
        return pool.with_counts({**pool.counts, CPU_CORE: DEFAULT_CORES, **(limits or {})})

    @property
    def counts(self) -> dict[str, int]:
        return {model: group.count for model, group in self.groups.items()}

    def with_counts(self, counts: Mapping[str, int]) -> "DevicePool":
        """Keep at most these numbers of devices, and none of any model that is left out."""
        kept = {model: min(count, counts.get(model, 0)) for model, count in self.counts.items()}
        groups = {model: structs.replace(self.groups[model], count=count) for model, count in kept.items() if count}
        return DevicePool(groups, self.links)

    def only(self, models: Iterable[str]) -> "DevicePool":
        return self.with_counts({model: self.groups[model].count for model in models if model in self.groups})

    def __str__(self) -> str:
        return ", ".join(f"{count} {model}" for model, count in self.counts.items())

    def for_kernels(self, kernels: Sequence[Kernel], owner: str = "") -> "DevicePool":
        """Keep the devices that can run some of the kernels, and check that every kernel has one."""
        for kernel in kernels:
            if self.groups.keys().isdisjoint(kernel.seconds):
                raise InputError(
                    f"no device can run kernel {kernel.name!r}{owner}: it has times for {quoted(kernel.seconds)}, "
                    f"and the devices are {quoted(self.groups)}"
                )
        return self.only(model for kernel in kernels for model in kernel.seconds)

    def transfer_seconds(self, kernel: Kernel, source: str, target: str) -> float | None:
        """Return the time to move the kernel's output between two devices, or None if they have no link."""
        if (measured := kernel.transfers.get(source, {}).get(target)) is not None:
            return measured
        route = self.links.direct(source, target)
        return None if route is None else route.seconds(kernel.output_bytes)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def device_groups(node: Node) -> tuple[DeviceGroup, ...]:
    """Return the node's devices, with its plain cores if it declares no `cpu` devices."""
    if node.cpus < 1 or any(group.kind == "cpu" for group in node.devices):
        return node.devices
    return (*node.devices, DeviceGroup("cpu", CPU_CORE, int(node.cpus)))
