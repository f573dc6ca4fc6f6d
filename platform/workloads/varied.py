"""Clusters and workloads drawn at random, so that a policy trained on them depends on no particular one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.platform.units import Seconds
from duetto.platform.workloads.sessions import Sessions

Scenario = tuple[Topology, list[TraceJob]]
Rng = np.random.Generator

_GPUS_PER_WINDOW, _GPUS_IF_NEARLY_FULL, _GPUS_IF_OVERLOADED = 96, 64, 32


def gpu_cluster(seed: int, jobs: int) -> Scenario:
    """Two to four GPU models and whole-GPU jobs. In half of them, estimates are off and racks secretly slow."""
    rng = np.random.default_rng(seed)
    uncertain = rng.random() < 0.5
    topology = Topology(_gpu_nodes(rng, slow_racks=uncertain))
    return _with_estimates(topology, _gpu_habits(rng, topology, jobs, _GPUS_PER_WINDOW), uncertain, seed)


def team_cluster(seed: int, jobs: int) -> Scenario:
    """CPUs, GPUs and FPGAs on one machine or many; gangs, part-GPUs, priorities, and users who may say little."""
    rng = np.random.default_rng(seed)
    nodes = _gpu_nodes(rng, slow_racks=rng.random() < 0.3)
    boards = DeviceGroup("fpga", "fpga", int(rng.integers(1, 4)), price=0.8, reconfiguration=Seconds(4))
    if rng.random() < 0.5:
        gpus = DeviceGroup("gpu", "gpu", int(rng.choice([1, 1, 2, 4])), price=1)
        topology = Topology((Node("alone", cpus=int(rng.choice([6, 8, 12, 16])), devices=(gpus, boards)),))
    else:
        topology = Topology((*nodes, Node("fpga", cpus=16, devices=(boards,))))
    habits = _habits(rng, jobs) | {
        "runtime": _log_uniform(rng, 300, 3e4),
        "told": str(rng.choice(["exact", "noisy", "noisy", "limits", "nothing"])),
        "speeds_told": bool(rng.random() < 0.6),
        "own_programs": 1,
        "gangs": rng.uniform(0, 0.1),
        "parts": rng.uniform(0, 0.3),
        "urgent": rng.uniform(0, 0.15),
    }
    return topology, Sessions(**habits).generate(topology, seed)


def batch_pool(seed: int, jobs: int) -> Scenario:
    """One flat pool, as on a supercomputer: wide jobs, generous limits and early crashes."""
    rng = np.random.default_rng(seed)
    topology = Topology((Node("pool", cpus=int(rng.integers(64, 200))),))
    habits = _habits(rng, jobs) | {
        "kinds": {"cpu": 1},
        "load": rng.uniform(0.8, 1.15),
        "projects": int(rng.integers(30, 90)),
        "wide_runs": rng.uniform(-0.1, 0.3),
        "runtime": _log_uniform(rng, 4000, 2e4),
        "told": "limits",
        "own_programs": 1,
        "narrowness": rng.uniform(0.3, 0.75),
        "spread_between": rng.uniform(1.1, 1.8),
        "spread_within": rng.uniform(0.3, 1.1),
        "session_tail": rng.uniform(1.1, 2),
        "scripted": rng.uniform(0.1, 0.5),
        "crashes": rng.uniform(0.1, 0.4),
    }
    return topology, Sessions(**habits).generate(topology, seed)


def overloaded(seed: int, jobs: int) -> Scenario:
    """A few GPU nodes, at which work mostly arrives faster than they can do it, and whose programs differ in speed."""
    rng = np.random.default_rng(seed)
    uncertain = rng.random() < 0.5
    topology = Topology(_gpu_nodes(rng, slow_racks=uncertain, sizes=((1, 1), (1, 2), (2, 3))))
    habits = _gpu_habits(rng, topology, jobs, _GPUS_IF_OVERLOADED)
    habits["load"] = _log_uniform(rng, 0.9, 3.5)
    habits.update(speed_spread=rng.uniform(0.3, 0.7), own_programs=0.0, users=int(rng.choice([1, 1, 20])))
    habits["narrowness"] = rng.uniform(0.3, 2)
    return _with_estimates(topology, habits, uncertain, seed)


def research_cluster(seed: int, jobs: int) -> Scenario:
    """A GPU cluster near its capacity, where most jobs are small and short, and a few run for weeks."""
    rng = np.random.default_rng(seed)
    uncertain = rng.random() < 0.5
    topology = Topology(_gpu_nodes(rng, slow_racks=uncertain))
    habits = _gpu_habits(rng, topology, jobs, _GPUS_IF_NEARLY_FULL)
    habits["load"] = _log_uniform(rng, 0.7, 1.4)
    habits.update(speed_spread=rng.uniform(0.3, 0.7), own_programs=0.0, users=int(rng.choice([1, 1, 1, 20])))
    habits.update(narrowness=rng.uniform(1, 3), spread_between=rng.uniform(1, 2.2), spread_within=rng.uniform(1.2, 2.2))
    return _with_estimates(topology, habits, uncertain, seed)


def resumable_jobs(seed: int, jobs: int) -> Scenario:
    """A few overloaded GPU nodes, with jobs that can be stopped. They tell their length, report, or do neither."""
    rng = np.random.default_rng(seed)
    topology = Topology(_gpu_nodes(rng, slow_racks=False, sizes=((1, 1), (1, 1), (1, 2))))
    habits = _gpu_habits(rng, topology, jobs, _GPUS_IF_OVERLOADED)
    habits.update(load=_log_uniform(rng, 1, 6), runtime=_log_uniform(rng, 1e4, 6e4))
    habits.update(speed_spread=rng.uniform(0.3, 0.7), users=int(rng.choice([1, 1, 20])))
    habits.update(resumable=1 if rng.random() < 0.85 else 0.6, restart=_log_uniform(rng, 20, 300))
    if rng.random() < 0.6:  # a job's name then says next to nothing of its length
        habits.update(spread_between=rng.uniform(0, 0.8), spread_within=rng.uniform(1.6, 2.8), own_programs=0.0)
    knowledge = rng.random()
    if knowledge < 0.3:
        habits.update(told="exact")
    elif knowledge < 0.72:
        habits.update(told="nothing")
    else:
        habits.update(told="nothing", speeds_told=False, reports=60, projects=int(rng.integers(5, 15)), own_programs=1)
    return topology, Sessions(**habits).generate(topology, seed)


def gang_cluster(seed: int, jobs: int) -> Scenario:
    """Like nodes, many jobs that span several of them, and mostly nothing known of run times."""
    rng = np.random.default_rng(seed)
    topology = Topology((Node("node", int(rng.integers(4, 12)), cpus=64, devices=(DeviceGroup("gpu", "gpu", 8),)),))
    habits = _habits(rng, jobs) | {
        "kinds": {"gpu": 1},
        "load": rng.uniform(0.8, 2),
        "told": str(rng.choice(["nothing", "nothing", "limits", "noisy"])),
        "gangs": rng.uniform(0.15, 0.5),
        "crashes": rng.uniform(0, 0.4),
        "own_programs": 1,
    }
    return topology, Sessions(**habits).generate(topology, seed)


def light_load(seed: int, jobs: int) -> Scenario:
    """A pool or a team's cluster on an ordinary day, when few jobs wait."""
    topology, trace = (batch_pool if seed % 2 else team_cluster)(seed, jobs)
    stretch = np.random.default_rng([seed, 1]).uniform(1.3, 2.5)
    for traced in trace:
        traced.job.submitted *= stretch
    return topology, trace


FAMILIES = {
    "gpu": gpu_cluster,
    "team": team_cluster,
    "batch": batch_pool,
    "overloaded": overloaded,
    "research": research_cluster,
    "resumable": resumable_jobs,
    "gangs": gang_cluster,
    "light": light_load,
}


def _gpu_nodes(
    rng: Rng, slow_racks: bool, sizes: Sequence[tuple[int, int]] = ((1, 2), (2, 4), (4, 8))
) -> tuple[Node, ...]:
    """`sizes` has the fewest and the most nodes of a model in a small, a middling and a large cluster."""
    models, size = int(rng.choice([2, 3, 3, 3, 4])), int(rng.choice([4, 8, 8, 8]))
    fewest, most = rng.choice(sizes, p=[0.6, 0.3, 0.1])
    counts = rng.integers(fewest, most + 1, models)
    if rng.random() < 0.5:
        counts[:] = counts[0]
    speeds = np.sort([1, *np.exp(-rng.uniform(0, 1, models - 2)), rng.uniform(0.15, 0.5)])[::-1]
    prices = speeds ** rng.uniform(0.8, 1.6) * np.exp(rng.normal(0, 0.15, models))
    racks = rng.uniform(0.45, 1.05, rng.integers(2, 6))
    nodes = []
    for number, model in enumerate(np.repeat(np.arange(models), counts)):
        gpus = DeviceGroup("gpu", f"gpu-{model}", size, float(speeds[model]), price=float(prices[model]))
        rack = int(rng.integers(len(racks)))
        hidden = float(racks[rack] * rng.uniform(0.88, 1)) if slow_racks else 1.0
        nodes.append(Node(f"node-{number}", cpus=4 * size, rack=f"rack-{rack}", hidden_speed=hidden, devices=(gpus,)))
    return tuple(nodes)


def _habits(rng: Rng, jobs: int) -> dict[str, Any]:
    return {
        "jobs": jobs,
        "load": _log_uniform(rng, 0.55, 1.7),
        "runtime": _log_uniform(rng, 2e4, 2e5),
        "projects": int(rng.integers(15, 60)),
        "spread_between": rng.uniform(0.6, 2.2),
        "spread_within": rng.uniform(0.6, 2),
        "session_tail": rng.uniform(0.7, 1.8),
        "scripted": rng.uniform(0.2, 1),
        "clumping": rng.uniform(0, 1.2),
        "narrowness": rng.uniform(0.5, 2.5),
        "wide_runs": rng.uniform(-0.5, 0),
        "speed_spread": rng.uniform(0.2, 0.6),
        "own_programs": float(rng.random() < 0.3),
    }


def _gpu_habits(rng: Rng, topology: Topology, jobs: int, usual_gpus: int) -> dict[str, Any]:
    """A cluster with more than `usual_gpus` gets more jobs, or it would never fill."""
    gpus = sum(node.devices[0].count for node in topology.nodes)
    return _habits(rng, max(jobs, jobs * gpus // usual_gpus)) | {"kinds": {"gpu": 1}}


def _with_estimates(topology: Topology, habits: dict[str, Any], uncertain: bool, seed: int) -> Scenario:
    """Estimates are exact, unless the cluster is `uncertain` and so has secretly slow racks."""
    load = habits["load"] * (0.75 if uncertain else 1)  # the racks' mean speed
    sessions = Sessions(**habits | {"told": "noisy" if uncertain else "exact", "load": load})
    return topology, sessions.generate(topology, seed)


def _log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
