"""The live nodes as a machine with shared resources, and what their workers' counters say about those."""

import asyncio
import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.worker.manager import WorkerManager
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.topology import Node, SharedResource
from duetto.platform.workflows.counters import COUNTER_TYPES, Wiring
from duetto.platform.workflows.sampling import Sample
from duetto.policies.files import read_policy_file
from duetto.policies.workflows.bayes import LEVELS, CounterNetwork, moments
from duetto.policies.workflows.symphony import KIND, WEIGHTS


def as_planned(node: Node) -> Node:
    """The node without its clusters of cores, since the worker picks a job's CPUs, and with shared resources.

    Unless its topology says what they are, the CPUs share one pool of cores and one bus, and each GPU has a link.
    """
    devices = tuple(group for group in node.devices if group.kind != "cpu")
    cpus = tuple(range(math.floor(node.cpus)))
    gpus = range(sum(group.count for group in devices if group.kind == "gpu"))
    shared = node.shared or (
        SharedResource("cores", "core", cpus),
        SharedResource("memory", "memory", cpus),
        *(SharedResource(f"pcie-{gpu}", "pcie", gpus=(gpu,)) for gpu in gpus),
    )
    return structs.replace(node, devices=devices, shared=shared, hidden_speed=1.0)


class Monitor:
    def __init__(self, scheduler: Scheduler, fleet: WorkerManager) -> None:
        self._scheduler, self._fleet = scheduler, fleet
        self._sampling: asyncio.Task[dict[str, list[Sample]]] | None = None

    async def samples(self) -> dict[str, list[Sample]]:
        """By node; one that does not answer is left out. Callers that overlap share one measurement."""
        if self._sampling is None or self._sampling.done():
            self._sampling = asyncio.create_task(self._fleet.counters())
        return await asyncio.shield(self._sampling)

    async def utilization(self) -> wpb.UtilizationList:
        return await asyncio.to_thread(_infer, list(self._scheduler.nodes.values()), await self.samples())


def _infer(nodes: Sequence[Node], samples: dict[str, list[Sample]]) -> wpb.UtilizationList:
    """From a flat prior, so that a resource with no counters stays as unknown as it is."""
    parameters = read_policy_file(WEIGHTS / "symphony.safetensors", KIND).weights["counters"].astype(float)
    reply = wpb.UtilizationList()
    for node in map(as_planned, nodes):
        wiring = Wiring(node)
        readings = wiring.summarise(samples.get(node.name, ()))
        posterior = CounterNetwork(wiring, parameters).infer(np.ones((len(node.shared), len(LEVELS))), readings)
        for resource, mean, deviation, arrows in zip(
            node.shared, *moments(posterior.marginals()), wiring.weights.T, strict=True
        ):
            seen, missing = (
                [COUNTER_TYPES[kind] for kind in np.unique(wiring.types[(arrows > 0) & chosen])]
                for chosen in (readings.number > 1, readings.number <= 1)
            )
            reply.resources.add(
                node=node.name,
                name=resource.name,
                kind=resource.kind,
                mean=mean,
                deviation=deviation,
                counters=seen,
                missing=missing,
            )
    return reply
