"""Prometheus metrics, worked out when they are scraped. docs/monitoring.md lists them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from duetto.actors.http.calls import caller_of
from duetto.actors.scheduler.queue import Queue
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import JobState

_ENDED = [state for state in JobState if state not in (JobState.PENDING, JobState.RUNNING)]
_NODE_STATES = ("up", "drained", "set_aside", "down")


class Metrics:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self.scrape)]

    async def scrape(self, request: web.Request) -> web.Response:
        caller, queue = caller_of(request), self._queue
        info, nodes = await queue.info(caller, pb.Empty()), await queue.nodes(caller, pb.Empty())
        registry = CollectorRegistry()
        registry.register(_FixedCollector([*_service_metrics(info, queue.scheduler.totals), *_node_metrics(nodes)]))
        ProcessCollector(registry=registry)
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


class _FixedCollector(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _service_metrics(info: pb.ServiceInfo, totals: Mapping[str, float]) -> Iterator[Metric]:
    yield _gauge("info", "The version and the policy", ["version", "policy"], {(info.version, info.policy.name): 1})
    yield _gauge("warnings", "Problems that `duetto info` names", [], {(): len(info.warnings)})
    yield _gauge("jobs", "Jobs in the store", ["state"], {(state,): info.jobs.get(state, 0) for state in JobState})
    ended = CounterMetricFamily("duetto_jobs_ended", "Jobs that have ended since the service started", labels=["state"])
    for state in _ENDED:
        ended.add_metric([state], totals.get(state, 0))
    yield ended
    for name, meaning, value in (
        ("jobs_submitted", "Jobs accepted since the service started", totals.get("submitted", 0)),
        ("scheduling_rounds", "Rounds of deciding and committing", totals.get("rounds", 0)),
        ("scheduling_seconds", "Time spent in those rounds", totals.get("round_seconds", 0)),
        ("policy_fallbacks", "Decisions that the policy did not take itself", info.policy.fallbacks),
    ):
        yield CounterMetricFamily(f"duetto_{name}", meaning, value)


def _node_metrics(nodes: pb.NodeList) -> Iterator[Metric]:
    states = Counter(node.state for node in nodes.nodes)
    yield _gauge("nodes", "Nodes", ["state"], {(state,): states[state] for state in _NODE_STATES})
    present = [node for node in nodes.nodes if node.state != "down"]
    yield _gauge("cpus", "CPUs of nodes that are not down", ["node"], {(node.name,): node.cpus for node in present})
    held = {(node.name,): node.cpus - node.free_cpus for node in present}
    yield _gauge("cpus_allocated", "CPUs that jobs hold", ["node"], held)
    sized = [node for node in present if node.HasField("memory")]
    yield _gauge(
        "memory_bytes", "Memory that jobs may ask for", ["node"], {(node.name,): node.memory for node in sized}
    )
    held = {(node.name,): node.memory - node.free_memory for node in sized}
    yield _gauge("memory_allocated_bytes", "Memory that jobs hold", ["node"], held)

    devices: dict[tuple[str, ...], float] = defaultdict(float)
    allocated: dict[tuple[str, ...], float] = defaultdict(float)
    for node in present:
        for group in node.devices:
            key = node.name, group.kind, group.model, str(group.emulated).lower()
            devices[key] += group.count
            allocated[key] += group.count - group.free
    labels = ["node", "kind", "model", "emulated"]
    yield _gauge("devices", "Devices of nodes that are not down", labels, devices)
    yield _gauge("devices_allocated", "Devices that jobs hold, parts included", labels, allocated)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"duetto_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
