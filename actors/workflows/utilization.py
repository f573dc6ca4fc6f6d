"""The shared resources of live nodes, and what their workers' counters say about them."""

import asyncio
import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.worker.manager import WorkerManager
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.topology import Node, SharedResource
from duetto.platform.workflows.counters import COUNTER_TYPES, CounterLayout
from duetto.platform.workflows.sampling import Sample
from duetto.policies.workflows.counter_network import LEVELS, CounterNetwork, moments
from duetto.policies.workflows.symphony import shipped_weights


def with_shared_resources(node: Node) -> Node:
    """Unless its topology lists them, a node's CPUs share one pool of cores and one bus, and each GPU has a link."""
    cpus = tuple(range(math.floor(node.cpus)))
    gpus = range(sum(group.count for group in node.devices if group.kind == "gpu"))
    shared = node.shared or (
        SharedResource("cores", "core", cpus),
        SharedResource("memory", "memory", cpus),
        *(SharedResource(f"pcie-{gpu}", "pcie", gpus=(gpu,)) for gpu in gpus),
    )
    return structs.replace(node, shared=shared)


class CounterSampler:
    def __init__(self, scheduler: Scheduler, workers: WorkerManager) -> None:
        self._scheduler, self._workers = scheduler, workers
        self._sampling: asyncio.Task[dict[str, list[Sample]]] | None = None

    async def samples(self) -> dict[str, list[Sample]]:
        """The samples of each node that answers. Callers that overlap share one measurement."""
        if self._sampling is None or self._sampling.done():
            self._sampling = asyncio.create_task(self._workers.counters())
        return await asyncio.shield(self._sampling)

    async def utilization(self) -> wpb.UtilizationList:
        return await asyncio.to_thread(_infer, list(self._scheduler.nodes.values()), await self.samples())


def _infer(nodes: Sequence[Node], samples: dict[str, list[Sample]]) -> wpb.UtilizationList:
    """It starts from a flat prior, so that a resource with no counters stays as unknown as it is."""
    parameters = shipped_weights()["counters"].astype(float)
    reply = wpb.UtilizationList()
    for node in map(with_shared_resources, nodes):
        layout = CounterLayout(node)
        readings = layout.summarise(samples.get(node.name, ()))
        posterior = CounterNetwork(layout, parameters).infer(np.ones((len(node.shared), len(LEVELS))), readings)
        for resource, mean, deviation, edges in zip(
            node.shared, *moments(posterior.marginals()), layout.weights.T, strict=True
        ):
            seen, missing = (
                [COUNTER_TYPES[kind] for kind in np.unique(layout.types[(edges > 0) & chosen])]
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
