"""Seeded machines, workflows and streams of workflows, for training and evaluation."""

from collections.abc import Sequence
from itertools import accumulate, cycle
from typing import Literal

import numpy as np
from msgspec import structs
from numpy.random import Generator

from duetto.platform.topology import DeviceGroup, Link, Node, SharedResource, Topology
from duetto.platform.units import Bytes, Seconds
from duetto.platform.workflows.device_table import DeviceTable
from duetto.platform.workflows.graph import TaskGraph
from duetto.platform.workflows.simulation import WorkflowArrival
from duetto.platform.workflows.spec import Task, Variant, Workflow

TASK_SECONDS = (0.5, 3.0)
"""The range of a workflow's mean task time in a stream. Radio tasks take microseconds and genomics tasks minutes."""


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def random_workflow(random: Generator, name: str, *, accelerated: bool = True, small: bool = False) -> Workflow:
    """Layers of one kernel each, joined one to one, by forks and joins, or at random."""
    tasks: list[Task] = []
    earlier: list[str] = []
    widest, bytes_per_second = _log_uniform(random, 3, 10 if small else 24), _log_uniform(random, 1e5, 1e8)
    offloaded = random.choice([0, 0.4, 0.9]) * accelerated
    for layer in range(random.integers(3, 6 if small else 9)):
        parallel = bool(earlier) and random.random() < 0.4
        width = len(earlier) if parallel else int(_log_uniform(random, 1, widest) if layer % 2 else widest)
        typical, spread = _log_uniform(random, 0.3, 10), random.choice([0.05, 0.2, 0.6])
        on_gpu = _log_uniform(random, 0.7, 40) if random.random() < offloaded else 0
        on_fpga = _log_uniform(random, 2, 20) if random.random() < offloaded / 2 else 0
        kernel = f"{name}-{layer}"
        for number in range(width):
            seconds = typical * random.lognormal(0, spread) * max(1, on_gpu, on_fpga) ** 0.7
            parents = earlier[number::width] or earlier[number % max(1, len(earlier)) :][:1]
            if tasks and not parallel and random.random() < 0.3 and (other := tasks[random.integers(len(tasks))]):
                parents = [*parents, other.name]
            tasks.append(
                Task(
                    f"{layer}.{number}",
                    tuple(parents),
                    Bytes(typical * bytes_per_second * random.lognormal(0, 0.5)),
                    cpu=Variant(estimate=Seconds(seconds)),
                    gpu=Variant(estimate=Seconds(seconds / on_gpu)) if on_gpu else None,
                    fpga=Variant(estimate=Seconds(seconds / on_fpga), bitstream=kernel) if on_fpga else None,
                    kernel=kernel,
                )
            )
        earlier = [task.name for task in tasks[-width:]]
    return Workflow(tuple(tasks), name)


def random_server(random: Generator, *, small: bool = False) -> Topology:
    """One node of 6 to 64 threads, or up to 16 if it is small, with accelerators, and perhaps other tenants."""
    sockets, cores = int(random.choice([1, 2, 2, 4])), int(random.choice([3, 4, 8]))
    gpus, fpgas = int(random.choice([2, 3, 6, 8])), int(random.integers(0, 4))
    if small:
        sockets, cores, gpus = min(sockets, 2), min(cores, 4), min(gpus, 4)
    tenants = random.choice([0, 0.7, 1, 1.3])
    shared: list[SharedResource] = []

    def share(kind: Literal["core", "memory", "pcie"], load: float, device: str, total: int, each: int) -> None:
        for first in range(0, total, each):
            resource = SharedResource(f"{kind}-{len(shared)}", kind, hidden_load=float(load * tenants))
            shared.append(structs.replace(resource, **{device: tuple(range(first, min(first + each, total)))}))

    share("core", 0.2, "cpus", sockets * cores * 2, 2)
    share("memory", 0.3, "cpus", sockets * cores * 2, cores * 2)
    share("pcie", 0.3, "gpus", gpus, int(random.choice([1, 2, 2, 3])))
    share("pcie", 0.3, "fpgas", fpgas, int(random.integers(1, 3)))
    devices = [DeviceGroup("gpu", "gpu", gpus)]
    if fpgas:
        devices.append(DeviceGroup("fpga", "fpga", fpgas, reconfiguration=Seconds(_log_uniform(random, 0.2, 3))))
    links = tuple(Link(("cpu", group.model), _log_uniform(random, 4e9, 16e9)) for group in devices)
    return Topology(
        (Node("node", cpus=sockets * cores * 2, devices=tuple(devices), shared=tuple(shared)),), links=links
    )


def random_cluster(random: Generator) -> Topology:
    """A few small nodes of different speeds, with no shared resources."""
    nodes = tuple(
        Node(f"node-{number}", cpus=int(random.choice([1, 1, 2])), speed=_log_uniform(random, 0.7, 4))
        for number in range(random.integers(3, 8))
    )
    return Topology(nodes, bandwidth=_log_uniform(random, 3e7, 1e9))


def rescale(workflow: Workflow, factor: float) -> Workflow:
    """The same graph, with times and data sizes multiplied alike."""

    def scale(variant: Variant) -> Variant:
        estimate = None if variant.estimate is None else Seconds(variant.estimate * factor)
        by_model = {model: Seconds(seconds * factor) for model, seconds in variant.estimates.items()}
        return structs.replace(variant, estimate=estimate, estimates=by_model)

    tasks = []
    for task in workflow.tasks:
        after = (
            {name: Bytes(n * factor) for name, n in task.after.items()} if isinstance(task.after, dict) else task.after
        )
        variants = {kind: scale(variant) for kind, variant in task.variants.items()}
        tasks.append(structs.replace(task, after=after, output=Bytes(task.output * factor), **variants))
    return Workflow(tuple(tasks), workflow.name)


def spaced_stream(workflows: Sequence[Workflow], count: int, interval: float, seed: int) -> list[WorkflowArrival]:
    """The workflows in turn, at random times that are `interval` seconds apart on average. The first comes at 0."""
    gaps = np.random.default_rng(seed).exponential(interval, count - 1)
    return list(map(WorkflowArrival, accumulate(gaps.tolist(), initial=0.0), cycle(workflows)))


def poisson_stream(
    workflows: Sequence[Workflow], devices: DeviceTable, load: float, random: Generator
) -> list[WorkflowArrival]:
    """Random arrivals that would keep the busiest kind of device busy for the share `load` of the time.

    That counts each task on its fastest device, with no contention.
    """
    work = np.sum([TaskGraph(workflow, devices).work_by_kind for workflow in workflows], axis=0)
    span = (work / devices.kind_count).max() / load
    times = np.sort(random.uniform(0, span, len(workflows)))
    return [WorkflowArrival(float(time - times[0]), workflow) for time, workflow in zip(times, workflows, strict=True)]


def mixed_stream(
    workflows: Sequence[Workflow], topology: Topology, load: float, random: Generator
) -> list[WorkflowArrival]:
    """A Poisson stream of the workflows, rescaled to similar lengths so that they overlap."""
    devices = DeviceTable.of(topology)
    factors = [
        _log_uniform(random, *TASK_SECONDS) / TaskGraph(workflow, devices).mean_task_seconds for workflow in workflows
    ]
    return poisson_stream(list(map(rescale, workflows, factors)), devices, load, random)
