"""Prometheus metrics, worked out when they are scraped. docs/admin/monitoring.md lists them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from duetto.actors.http.calls import caller_of
from duetto.actors.http.idle_gpus import idle_gpus
from duetto.actors.scheduler.queue import Queue
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import JobState

_ENDED = [state for state in JobState if state not in (JobState.PENDING, JobState.RUNNING)]
_NODE_STATES = ("up", "drained", "set_aside", "maintenance", "down")
MOST_JOBS = 2000  # that have series of their own; the scheduler waits while they are worked out


class Metrics:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self.scrape)]

    async def scrape(self, request: web.Request) -> web.Response:
        caller, queue = caller_of(request), self._queue
        info, nodes = await queue.info(caller, pb.Empty()), await queue.nodes(caller, pb.Empty())
        registry = CollectorRegistry()
        families = [*_service_metrics(info, queue.scheduler.totals), *_node_metrics(nodes)]
        families += [*_job_metrics(queue.scheduler), *_maintenance_metrics(queue.scheduler)]
        registry.register(_FixedCollector(families))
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


def _job_metrics(scheduler: Scheduler) -> Iterator[Metric]:
    """Only running jobs have series, and those that have run for longest come first."""
    running, labels = scheduler.core.running, ["job_id", "user"]  # Prometheus has a label `job` of its own.
    measured = (((str(job), running[job].job.user), use) for job, use in scheduler.use.items() if job in running)
    uses = dict(islice(measured, MOST_JOBS))
    for name, field, meaning in (
        ("job_cpu_seconds", "cpu_seconds", "CPU time of a running attempt so far"),
        ("job_peak_memory_bytes", "peak_memory", "The most memory that a running attempt has used"),
        ("job_gpu_utilization", "gpu_utilization", "Mean utilisation of a running attempt's GPUs, from 0 to 1"),
    ):
        known = {key: value for key, use in uses.items() if (value := getattr(use, field)) is not None}
        yield _gauge(name, meaning, labels, known)

    idle, by_user = idle_gpus(scheduler), defaultdict[tuple[str], float](float)
    for one in idle:
        by_user[one.user,] += one.gpus
    seconds = {(str(one.job), one.user): one.seconds for one in idle[:MOST_JOBS]}
    yield _gauge("job_gpu_idle_seconds", "How long a running job's GPUs have been idle", labels, seconds)
    yield _gauge("gpus_idle", "GPUs that jobs hold and do not use", ["user"], by_user)


def _maintenance_metrics(scheduler: Scheduler) -> Iterator[Metric]:
    now = scheduler.clock()
    windows = {(name,): window for name, window in scheduler.core.rules.maintenance.items() if window.ends > now}
    starts, ends = ({key: getattr(window, edge) for key, window in windows.items()} for edge in ("begins", "ends"))
    yield _gauge("maintenance_start_time_seconds", "When a maintenance window begins", ["window"], starts)
    yield _gauge("maintenance_end_time_seconds", "When a maintenance window ends", ["window"], ends)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"duetto_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
