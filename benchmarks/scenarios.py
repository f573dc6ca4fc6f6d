"""The scenarios on which policies are compared, built from public logs. A name is a family and a number from 0 to 7.

One replay is chaotic, so the eight scenarios of a family have the same jobs, with arrivals more or less far apart.
"""

import math
import random
from functools import cache

from msgspec.structs import replace

from benchmarks.data import PROFILES, TRACES
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.workloads.varied import Scenario

SCENARIOS_PER_FAMILY = 8
PRICES = {"v100": 0.74, "p100": 0.43, "k80": 0.135}
NODES_PER_MODEL = {"0e4a51": 3, "11cb48": 1, "6c71a0": 7}  # by Philly's virtual cluster
RESUMABLE_KINDS = ("resume", "blind", "progress")
_LOGS = {"kth": ("swf/KTH-SP2-1996-2.1-cln.swf", None, 100), "mira": ("alcf/data_mira.csv", "mira", 49152)}


def build(name: str) -> Scenario:
    """`known-11cb48-0`, `log-kth-3` and the like."""
    kind, source, number = name.split("-")
    if kind in ("log", "half"):
        return _supercomputer(source, 1 + int(number) / 50, 2 if kind == "half" else 1)
    stretch = round(0.8 + 0.05 * int(number), 2)
    trace = [_with(each, submitted=round(each.job.submitted * stretch, 3)) for each in _philly(source)]
    nodes = [
        Node(f"{model}-{index}", cpus=64.0, devices=(DeviceGroup("gpu", model, 8, price=price),))
        for model, price in PRICES.items()
        for index in range(NODES_PER_MODEL[source] + (kind == "uncertain"))
    ]
    if kind == "uncertain":
        nodes, trace = _blurred(nodes, trace, random.Random(int(source, 16) + int(number)))
    elif kind in RESUMABLE_KINDS:
        trace = [_resumable(each, kind) for each in trace]
    return Topology(tuple(nodes)), _numbered(trace)


@cache
def _philly(cluster: str) -> list[TraceJob]:
    """Philly's arrivals as Gavel's authors cut them, with the speeds that they measured."""
    settings = TraceSettings(throughputs=str(PROFILES / "gpu/gavel/simulation_throughputs.json"))
    trace = read_trace(TRACES / f"gavel/{cluster}.trace", settings).jobs()
    return [_with(each, speeds=tuple((model, dict(each.job.speeds)[model]) for model in PRICES)) for each in trace]


def _blurred(nodes: list[Node], trace: list[TraceJob], rng: random.Random) -> tuple[list[Node], list[TraceJob]]:
    """Four racks are secretly slow, and estimates are off by a bias for each program and by noise for each job."""
    racks = [rng.uniform(0.5, 1) for _ in range(4)]
    nodes = [
        replace(node, rack=f"rack-{at % 4}", hidden_speed=round(racks[at % 4] * rng.uniform(0.9, 1), 3))
        for at, node in enumerate(nodes)
    ]
    biases = {program: rng.gauss(0, 0.8) for program in sorted({each.job.name for each in trace})}
    errors = [math.exp(biases[each.job.name] + rng.gauss(0, 0.5)) for each in trace]
    return nodes, [_with(each, estimate=round(each.runtime * e, 3)) for each, e in zip(trace, errors, strict=True)]


def _resumable(traced: TraceJob, kind: str) -> TraceJob:
    traced = _with(traced, resumable=True, restart=120.0, estimate=traced.runtime if kind == "resume" else None)
    if kind != "progress":
        return traced
    # The scheduler is told only where the job cannot run.
    told, hidden = (tuple(pair for pair in traced.job.speeds if bool(pair[1]) == runs) for runs in (False, True))
    return replace(_with(traced, speeds=told), speeds=hidden, reports=60.0)


def _supercomputer(machine: str, stretch: float, spread: int) -> Scenario:
    path, format, cpus = _LOGS[machine]
    trace = read_trace(TRACES / path, TraceSettings(format=format)).jobs()
    first = min(each.job.submitted for each in trace)
    trace = [
        replace(
            _with(each, submitted=float(spread * round((each.job.submitted - first) * stretch))),
            runtime=min(each.runtime, each.job.limit),
        )
        for each in trace
        if each.runtime and each.job.limit
    ]
    return Topology((Node("pool", cpus=float(cpus)),)), _numbered(trace)


def _with(traced: TraceJob, **changes: object) -> TraceJob:
    return replace(traced, job=replace(traced.job, **changes))


def _numbered(trace: list[TraceJob]) -> list[TraceJob]:
    in_order = sorted(trace, key=lambda each: each.job.submitted)
    return [replace(_with(each, id=number), id=str(number)) for number, each in enumerate(in_order, 1)]
