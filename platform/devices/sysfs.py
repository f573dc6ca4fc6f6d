"""The CPUs and memory that this process may use, from sysfs and procfs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

ROOT = Path("/")
_CPU_FOLDER = "sys/devices/system/cpu"
_SERVICE_CGROUP = "service"
_KIND_GAP = 1.12  # cores of one kind differ by a few per cent, as some are binned higher


class CoreCluster(Struct, frozen=True):
    """Cores of one kind, on a machine that has several kinds."""

    model: str
    cpus: tuple[int, ...]
    speed: float  # of all its cores together, relative to the big cluster


class Processors(Struct, frozen=True):
    cpus: tuple[int, ...]
    quota: float  # CPUs' worth of time; less than `cpus` in a throttled container
    memory: int | None
    numa: dict[int, int] = {}  # the NUMA node of each CPU
    cores: dict[int, int] = {}  # the first hardware thread of each CPU's core
    clusters: tuple[CoreCluster, ...] = ()  # fastest cores first


def find_processors(root: Path = ROOT) -> Processors:
    """`root` is where `sys` and `proc` are, so that a snapshot of another machine can be read."""
    cpus = sorted(os.sched_getaffinity(0)) if root == ROOT else parse_cpu_list(_read(root / _CPU_FOLDER / "online"))
    numa = {
        cpu: int(listing.parent.name.removeprefix("node"))
        for listing in root.glob("sys/devices/system/node/node*/cpulist")
        for cpu in parse_cpu_list(_read(listing))
    }
    siblings = {cpu: _read(root / _CPU_FOLDER / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    return Processors(
        cpus=tuple(cpus),
        quota=min([float(len(cpus)), *_cpu_quotas(root)]),
        memory=min(_memory_limits(root), default=None),
        numa=numa,
        cores={cpu: min(parse_cpu_list(text), default=cpu) for cpu, text in siblings.items()},
        clusters=_clusters(root, cpus),
    )


def numa_node(pci_address: str, root: Path = ROOT) -> int | None:
    """The NUMA node that a PCI device is attached to, if the machine reports it."""
    text = _read(root / "sys/bus/pci/devices" / pci_address / "numa_node")
    return int(text) if text.isdigit() else None


def drm_devices(pci_address: str, root: Path = ROOT) -> tuple[tuple[int, int], ...]:
    """The major and minor numbers of a card's files in /dev/dri, through which graphics and XRT reach it."""
    numbers = (_read(path).split(":") for path in sorted(root.glob(f"sys/bus/pci/devices/{pci_address}/drm/*/dev")))
    return tuple((int(major), int(minor)) for major, minor in numbers)


def pci_devices(root: Path = ROOT) -> set[tuple[int, int]]:
    """The vendor and base class of each device on the PCI bus."""
    devices = root.glob("sys/bus/pci/devices/*")
    return {(int(_read(path / "vendor") or "0", 16), int(_read(path / "class") or "0", 16) >> 16) for path in devices}


def parse_cpu_list(text: str) -> list[int]:
    """The numbers in the kernel's list format, such as `0-3,8`."""
    spans = [part.split("-") for part in text.split(",") if part]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def delegated_cgroup(root: Path = ROOT) -> Path | None:
    """The cgroup v2 folder that systemd has handed to this service, if jobs can have cgroups of their own in it."""
    if not (folder := _own_delegated_cgroup(root)):
        return None
    for controller in ("memory", "cpu", "cpuset"):
        with suppress(OSError):  # This is refused while the folder itself holds processes.
            (folder / "cgroup.subtree_control").write_text(f"+{controller}")
    return folder if "memory" in _read(folder / "cgroup.subtree_control").split() else None


def make_room_for_job_cgroups() -> None:
    """A cgroup that limits those below it may hold no process, so the service moves down into one of its own."""
    if folder := _own_delegated_cgroup(ROOT):
        with suppress(OSError):
            (folder / _SERVICE_CGROUP).mkdir(exist_ok=True)
            (folder / _SERVICE_CGROUP / "cgroup.procs").write_text("0")


def _own_delegated_cgroup(root: Path) -> Path | None:
    """One that lies further above this process was delegated to some other program."""
    if own := next(_cgroups(root, ""), None):
        folder = own.parent if own.name == _SERVICE_CGROUP else own
        with suppress(OSError):
            os.getxattr(folder, "user.delegate")
            return folder
    return None


def _clusters(root: Path, cpus: list[int]) -> tuple[CoreCluster, ...]:
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        readings = {cpu: _read(root / _CPU_FOLDER / f"cpu{cpu}" / measure) for cpu in cpus}
        if not all(text.isdigit() for text in readings.values()):
            continue
        power = {cpu: int(text) for cpu, text in readings.items()}
        kinds: list[list[int]] = []
        for cpu in sorted(cpus, key=power.__getitem__, reverse=True):
            if not kinds or power[kinds[-1][-1]] > power[cpu] * _KIND_GAP:
                kinds.append([])
            kinds[-1].append(cpu)
        if len(kinds) > 1:
            middle = ["mid" if number == 1 else f"mid{number}" for number in range(1, len(kinds) - 1)]
            totals = [sum(map(power.__getitem__, kind)) for kind in kinds]
            return tuple(
                CoreCluster(model, tuple(sorted(kind)), round(total / totals[0], 3))
                for model, kind, total in zip(["big", *middle, "little"], kinds, totals, strict=True)
            )
    return ()


def _cpu_quotas(root: Path) -> Iterator[float]:
    pairs = [_read(folder / "cpu.max").split() for folder in _cgroups(root, "")]
    pairs += [[_read(old / "cpu.cfs_quota_us"), _read(old / "cpu.cfs_period_us")] for old in _cgroups(root, "cpu")]
    return (int(pair[0]) / int(pair[1]) for pair in pairs if pair and pair[0].isdigit())


def _memory_limits(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/meminfo").splitlines():
        if line.startswith("MemTotal:"):
            yield int(line.split()[1]) * 1024
    limits = [_read(folder / "memory.max") for folder in _cgroups(root, "")]
    limits += [_read(folder / "memory.limit_in_bytes") for folder in _cgroups(root, "memory")]
    yield from (int(limit) for limit in limits if limit.isdigit())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, any of which may set a limit. The controller "" means cgroup v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controller / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
