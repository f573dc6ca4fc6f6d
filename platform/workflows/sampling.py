"""Reads a real machine's counters. A counter that it lacks is left out, so the belief about it is less certain."""

import ctypes
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

SAMPLES = 5
SAMPLE_SECONDS = 0.05
SATURATING_MISSES = 0.01
"""Last-level cache misses per cycle that are taken for a full memory bus."""

Sample = dict[str, float]
"""Shares from 0 to 1, by names such as `busy.3`. CPUs and GPUs are numbered among those that the worker may use."""

Meter = Callable[[], Sample]
"""Gives what happened since it was made or last called."""

PerfEvent = tuple[int, int]  # `type` and `config`, as in perf_event_open(2)
CYCLES, CACHE_MISSES, BACKEND_STALLS = (0, 0), (0, 3), (0, 8)
_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
_PERF_CLOSE_ON_EXEC = 8
_LANE_BYTES_PER_SECOND = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}  # by PCIe generation


def take_samples(gpu_uuids: Sequence[str] = ()) -> list[Sample]:
    """Blocks for a quarter of a second."""
    cpus = sorted(os.sched_getaffinity(0))
    with ExitStack() as opened:
        meters = [busy_meter(cpus), pressure_meter("cpu"), pressure_meter("memory")]
        meters.append(opened.enter_context(perf_meter("cache_misses", cpus, CACHE_MISSES, CYCLES, SATURATING_MISSES)))
        meters.append(opened.enter_context(perf_meter("stalls", cpus, BACKEND_STALLS, CYCLES)))
        if gpu_uuids:
            meters.append(opened.enter_context(pcie_meter(gpu_uuids)))
        samples = []
        for _ in range(SAMPLES):
            time.sleep(SAMPLE_SECONDS)
            samples.append({name: value for meter in meters for name, value in meter().items()})
        return samples


def _ratio_meter(totals: Callable[[], dict[str, tuple[float, float]]]) -> Meter:
    """The growth of each first total over that of its second."""
    last = totals()

    def meter() -> Sample:
        nonlocal last
        before, last = last, totals()
        growth = {
            name: (now[0] - before[name][0], now[1] - before[name][1]) for name, now in last.items() if name in before
        }
        return {name: min(1.0, max(0.0, part / whole)) for name, (part, whole) in growth.items() if whole > 0}

    return meter


def busy_meter(cpus: Sequence[int]) -> Meter:
    def totals() -> dict[str, tuple[float, float]]:
        times = psutil.cpu_times(percpu=True)
        found = {}
        for number, cpu in enumerate(cpus):
            if cpu < len(times):
                spent = times[cpu]
                whole = sum(spent) - spent.guest - spent.guest_nice  # those two are counted in user and nice as well
                found[f"busy.{number}"] = whole - spent.idle - spent.iowait, whole
        return found

    return _ratio_meter(totals)


def pressure_meter(resource: str, folder: Path = Path("/proc/pressure")) -> Meter:
    """The share of time in which some process was stalled on the resource."""

    def totals() -> dict[str, tuple[float, float]]:
        try:
            some = (folder / resource).read_text().splitlines()[0]
        except OSError:
            return {}
        return {f"{resource}_pressure": (int(some.rpartition("total=")[2]) / 1e6, time.monotonic())}

    return _ratio_meter(totals)


@contextmanager
def perf_meter(name: str, cpus: Sequence[int], event: PerfEvent, per: PerfEvent, full: float = 1.0) -> Iterator[Meter]:
    """One event over another, for every process on each CPU. It needs CAP_PERFMON, and hardware that counts them."""
    with ExitStack() as opened:
        files = {}
        for number, cpu in enumerate(cpus):
            with suppress(OSError):
                files[f"{name}.{number}"] = [_open_event(one, cpu, opened) for one in (event, per)]
        yield _ratio_meter(lambda: {key: (_count(part), full * _count(whole)) for key, (part, whole) in files.items()})


def _open_event(event: PerfEvent, cpu: int, opened: ExitStack) -> int:
    if (call := _PERF_EVENT_OPEN.get(os.uname().machine)) is None:
        raise OSError("perf_event_open is unknown on this architecture")
    attributes = struct.pack("IIQ48x", event[0], 64, event[1])  # the first published form of perf_event_attr
    arguments = map(ctypes.c_long, (-1, cpu, -1, _PERF_CLOSE_ON_EXEC))
    file: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(call), attributes, *arguments)
    if file < 0:
        raise OSError(ctypes.get_errno(), "perf_event_open")
    opened.callback(os.close, file)
    return file


def _count(file: int) -> int:
    return int(struct.unpack("Q", os.read(file, 8))[0])


@contextmanager
def pcie_meter(uuids: Sequence[str]) -> Iterator[Meter]:
    """The busier direction of each GPU's link, over what the link can carry."""
    import pynvml as nvml

    def meter() -> Sample:
        sample = {}
        for number, uuid in enumerate(uuids):
            with suppress(nvml.NVMLError, KeyError, ZeroDivisionError):
                gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
                lane = _LANE_BYTES_PER_SECOND[nvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu)]
                directions = nvml.NVML_PCIE_UTIL_TX_BYTES, nvml.NVML_PCIE_UTIL_RX_BYTES
                moved = 1024 * max(nvml.nvmlDeviceGetPcieThroughput(gpu, direction) for direction in directions)
                sample[f"pcie_traffic.{number}"] = min(1.0, moved / (lane * nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu)))
        return sample

    with ExitStack() as opened:
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            opened.callback(nvml.nvmlShutdown)
        yield meter
