"""Scenarios from public logs that no agent was trained on."""

import ast
import json
import math
import random
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from benchmarks.data import PROFILES, TRACES
from benchmarks.scenarios import PRICES
from duetto.platform.formats.traces.drafting import draft_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.units import MILLI
from duetto.platform.workloads.varied import Scenario

PHILLY_CLUSTERS = ("6214e9", "7f04ca", "103959", "b436b2", "e13805", "ee9e8c", "ed69ec", "2869ce")  # not Gavel's three
PHILLY_JOBS, LOG_JOBS = 1500, 5000


def philly(number: int, told: bool) -> Scenario:
    """One virtual cluster's latest one-node jobs, on enough nodes of three models to be about full.

    The log has no speeds, so each job is given a random one of Gavel's measured programs. If `told`, estimates are
    exact; if not, the scheduler knows only each job's program and size.
    """
    log = read_trace(TRACES / "philly/philly.csv", TraceSettings(where={"cluster": (PHILLY_CLUSTERS[number],)}))
    table = json.loads((PROFILES / "gpu/gavel/simulation_throughputs.json").read_text())
    rates = {model: {ast.literal_eval(key): row["null"] for key, row in table[model].items()} for model in PRICES}
    rng, trace = random.Random(number), []
    for traced in log.jobs():
        request = traced.job.request
        if request.nodes == 1 and (programs := [key for key in rates["v100"] if key[1] * MILLI == request.milligpus]):
            key = rng.choice(programs)
            speeds = tuple((model, rates[model].get(key, 0) / rates["v100"][key]) for model in PRICES)
            job = replace(traced.job, name=key[0], speeds=speeds, estimate=traced.runtime if told else None)
            trace.append(replace(traced, job=job))
    trace = trace[-PHILLY_JOBS:]
    work = sum(each.runtime * each.job.request.milligpus / MILLI for each in trace)
    count = min(math.ceil(work / (trace[-1].job.submitted - trace[0].job.submitted) / (8 * 2.3)), 10)
    nodes = (Node(m, count, cpus=64, devices=(DeviceGroup("gpu", m, 8, price=price),)) for m, price in PRICES.items())
    return Topology(tuple(nodes)), trace


def window_of_log(name: str, format: str | None, number: int) -> Scenario:
    """Consecutive jobs, on the cluster that the log describes."""
    log = read_trace(TRACES / name, TraceSettings(format=format))
    topology = draft_topology(log).topology
    return topology, log.jobs(topology)[number * LOG_JOBS : (number + 1) * LOG_JOBS]


def crowded(name: str, nodes: int, number: int) -> Scenario:
    """A log in which little would wait on its own cluster, on a few 8-GPU nodes instead."""
    trace: list[TraceJob] = read_trace(TRACES / name).jobs()[-LOG_JOBS:]
    node = Node("node", nodes + number, cpus=96, devices=(DeviceGroup("gpu", "gpu", 8, price=1),))
    return Topology((node,)), trace


FAMILIES: dict[str, tuple[Callable[[int], Scenario], int]] = {
    "philly-told": (partial(philly, told=True), len(PHILLY_CLUSTERS)),
    "philly-untold": (partial(philly, told=False), len(PHILLY_CLUSTERS)),
    "helios": (partial(crowded, "helios/helios_venus_2vc_sept.csv", 20), 4),
    "alibaba": (partial(crowded, "alibaba-gpu-2023/openb_pod_list_default.csv", 2), 2),
    "log-thetagpu": (partial(window_of_log, "alcf/data_thetagpu.csv", "thetagpu"), 4),
}
"""How to build each family's scenarios, by number, and how many there are."""
