"""Grows a job's Ray cluster through further jobs in the queue, and gives them back."""

import math
import os
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import autoscaler_pb2
from ray.exceptions import RayError

from duetto.actors.job_ray.commands import DEFAULT_MAX_JOBS, JOB_LABEL, node_job
from duetto.actors.job_ray.demand import MODEL_PREFIX, Amounts, Demand, ScalingPlan, plan, total
from duetto.actors.ray_node import OBJECT_STORE_SHARE, NodeCapacity, RayNode
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.client import Client, JobStatus

IDLE_VARIABLE = "DUETTO_RAY_IDLE"

_ray: Any = autoscaler_pb2
_DEFAULT_IDLE_SECONDS = 30.0
_ROUND_SECONDS = 1.0
_MOST_FAILED_JOINS = 3  # in a row
_MOST_COPIES = 10_000  # of one demand, that a round looks at
_WAITING_JOBS_READ = 200
_WAITING_FOR_ROOM = ("resources", "reservation", "priority", "fair_share")
_RAY_OWN_BYTES = 512 * 1024**2  # for the processes of a Ray node
_IN_GROUP = "_group_"  # Ray puts this in the names of the resources that a placement group has reserved.


@dataclass
class _FurtherJob:
    size: Amounts
    needed_at: float
    joined_at: float | None = None
    is_leaving: bool = False  # It has been drained, and holds its resources until its job has ended.
    blocking_since: float | None = None  # It is being drained, and work waits for a bundle that it holds.


class Autoscaler:
    """It does what Ray's own autoscaler does, through the same calls, with the queue in place of a cloud."""

    def __init__(self, head: RayNode, capacity: NodeCapacity) -> None:
        self._head = head
        self._capacity = capacity
        self._jobs: dict[int, _FurtherJob] = {}
        self._refused: list[Amounts] = []  # the sizes that the queue will never run
        self._failed_joins = 0
        self._said: set[str] = set()
        self._idle_seconds = _DEFAULT_IDLE_SECONDS

    def run(self) -> None:
        while True:
            time.sleep(_ROUND_SECONDS)
            try:
                self._idle_seconds = _idle_seconds()
                self._adjust()
            except DuettoError as error:
                self._say_once(f"the Ray cluster cannot change its size: {error}")
            except RayError:
                if not self._head.is_alive():
                    return

    @cached_property
    def _client(self) -> "Client":
        """A cluster that never outgrows its job does not load the client."""
        from duetto.client import Client

        return Client()

    def _adjust(self) -> None:
        state = get_cluster_resource_state(self._head.gcs)
        waiting, asked_for = list(_waiting(state)), list(_asked_for(state))
        if not (waiting or asked_for or self._jobs):
            return
        nodes = [node for node in state.node_states if node.status != _ray.DEAD]
        by_job = _by_job(state)
        for job in self._jobs.keys() & {int(node.labels.get(JOB_LABEL, 0)) for node in state.node_states}:
            self._jobs[job].joined_at = self._jobs[job].joined_at or time.monotonic()
            self._failed_joins = 0
        self._forget_ended(self._jobs.keys() - by_job.keys())
        own = self._client.status(os.environ["DUETTO_JOB_ID"])
        wanted = self._plan(own, nodes, waiting, asked_for)
        for job in self._jobs.keys() & wanted.needed:
            self._jobs[job].needed_at = time.monotonic()
        for size in wanted.new:
            self._submit(own, size)
        self._shrink(own, by_job)

    def _plan(self, own: "JobStatus", nodes: list[Any], waiting: list[Demand], asked_for: list[Demand]) -> ScalingPlan:
        """The job's own nodes come first, so that further jobs are needed only for what does not fit there."""
        limit = (own.ray or {}).get("max_jobs")
        limit = DEFAULT_MAX_JOBS if limit is None else limit
        room = limit - len(self._jobs) if self._failed_joins < _MOST_FAILED_JOINS else 0
        capacity = self._capacity
        memory = capacity.memory * (1 - OBJECT_STORE_SHARE) if capacity.memory else math.inf
        largest = {"CPU": capacity.cpus or 0, "GPU": capacity.gpus or 0, "memory": memory}

        usable: dict[Hashable, Any] = {}
        for node in sorted(nodes, key=lambda node: int(node.labels.get(JOB_LABEL, 0))):
            job = int(node.labels.get(JOB_LABEL, 0))
            if node.status != _ray.DRAINING:
                usable[job if job in self._jobs else node.node_id] = node
        coming: dict[Hashable, Amounts] = {job: it.size for job, it in self._jobs.items() if it.joined_at is None}
        totals = {key: dict(node.total_resources) for key, node in usable.items()}
        first = plan(asked_for, totals | coming, largest, room)
        coming |= {("new", number): size for number, size in enumerate(first.new)}
        free = {key: dict(node.available_resources) for key, node in usable.items()}
        waiting = [demand for demand in waiting if not self._is_refused(demand)]
        second = plan(waiting, free | coming, largest, room - len(first.new))

        for demand in first.impossible + second.impossible:
            if not plan([demand._replace(copies=1)], totals, largest, 0).needed:
                self._say_once(f"no job can give what Ray is waiting for: {_described(total(demand.bundles))}")
        if limit and (first.over_limit or second.over_limit) and self._failed_joins < _MOST_FAILED_JOINS:
            self._say_once(f"Ray wants more than {limit} further jobs can give; --ray-max-jobs raises that limit")
        return ScalingPlan(first.new + second.new, first.needed | second.needed)

    def _is_refused(self, demand: Demand) -> bool:
        """Such a demand must not take the place of one that can be met."""
        return any(size in self._refused for size in plan([demand._replace(copies=1)], {}, {}, len(demand.bundles)).new)

    def _submit(self, own: "JobStatus", size: Amounts) -> None:
        if size in self._refused:
            return
        models = {name: 1.0 for name in size if name.startswith(MODEL_PREFIX)}
        memory = math.ceil(size["memory"] / (1 - OBJECT_STORE_SHARE)) + _RAY_OWN_BYTES if "memory" in size else 0
        resources, options = own.resources, node_job(models, own.snapshot)
        if size.get("GPU"):
            inherited = resources["models"] if resources["gpus"] else []
            options["models"] = [name.removeprefix(MODEL_PREFIX).lower() for name in models] or inherited
            options["gpu_memory"] = resources["gpu_memory"]
        try:
            job = self._client.submit(
                name=f"ray-node-of-{own.id}",
                cpus=size["CPU"],
                gpus=size.get("GPU"),
                memory=max(memory, self._capacity.memory or 0),
                labels=resources["labels"],
                hosts=resources["hosts"],
                excluded_hosts=resources["excluded_hosts"],
                priority=own.priority,
                time_limit=own.time_limit,
                **options,
            )
        except InputError as error:
            self._refused.append(size)
            self._say(f"the queue refused a further job with {_described(size)}: {error}")
        else:
            self._jobs[job] = _FurtherJob(size, time.monotonic())
            self._say(f"submitted job {job} to add {_described(size)} to the Ray cluster")

    def _forget_ended(self, absent: Iterable[int]) -> None:
        ids = list(absent)
        found = {status.id: status for status in self._client.jobs(ids=ids)} if ids else {}
        for job in ids:
            if job not in found or found[job].done:
                never_joined = self._jobs.pop(job).joined_at is None
                if never_joined and job in found and found[job].state == "failed":
                    self._failed_joins += 1
                    outlook = "; no more are submitted" * (self._failed_joins == _MOST_FAILED_JOINS)
                    self._say(f"job {job} failed to join the Ray cluster (see `duetto logs {job}`){outlook}")

    def _shrink(self, own: "JobStatus", nodes: dict[int, Any]) -> None:
        now, idle = time.monotonic(), self._idle_seconds
        busy = []
        for job, further in self._jobs.items():
            node, unneeded = nodes.get(job), now - further.needed_at > idle
            if node is None:
                if unneeded and further.joined_at is None:
                    self._client.cancel(job)
            elif further.is_leaving:
                self._end_if_blocking(job, node)
            elif unneeded and node.idle_duration_ms > idle * 1000:
                self._drain(job, node, _ray.DRAIN_NODE_REASON_IDLE_TERMINATION, "it is idle")
            elif now - (further.joined_at or now) > idle:
                busy.append(job)
        if busy:
            self._give_way(own.user, busy)

    def _give_way(self, user: str, busy: list[int]) -> None:
        """Work that follows without a gap would hold a node for ever, and fair share would never get to decide."""
        wanted = self._others_waiting(user) - sum(further.is_leaving for further in self._jobs.values())
        if wanted > 0:
            # An actor that is on its way to a drained node is lost with it, so this look must be fresh.
            nodes = _by_job(get_cluster_resource_state(self._head.gcs))
            for job in [job for job in busy if job in nodes and _uses_all_it_has_reserved(nodes[job])][:wanted]:
                self._drain(job, nodes[job], _ray.DRAIN_NODE_REASON_PREEMPTION, "another user is waiting")

    def _others_waiting(self, user: str) -> int:
        """How many jobs of other users wait for room."""
        waiting = self._client.jobs(states="pending", reasons=True, newest_first=True, limit=_WAITING_JOBS_READ)
        return sum(job.user != user and job.waiting_for in _WAITING_FOR_ROOM for job in waiting)

    def _drain(self, job: int, node: Any, reason: int, why: str) -> None:
        """The node takes no new work, and leaves when it has none. Ray refuses the first reason for a busy node."""
        accepted, _ = self._head.gcs.drain_node(node.node_id.hex(), reason, why, 0)
        if accepted:
            self._jobs[job].is_leaving = True
            self._say(f"job {job} takes no new work and leaves the Ray cluster, because {why}")

    def _end_if_blocking(self, job: int, node: Any) -> None:
        """Ray starts nothing in a bundle on a drained node, and moves the bundle only when that node has gone."""
        load = self._head.gcs.get_all_resource_usage().resource_usage_data.resource_load_by_shape
        wanted = {name for demand in load.resource_demands for name in demand.shape if _IN_GROUP in name}
        further, now = self._jobs[job], time.monotonic()
        is_blocking = any(node.available_resources.get(name, 0) for name in wanted if not name.startswith("bundle"))
        further.blocking_since = (further.blocking_since or now) if is_blocking else None
        if further.blocking_since and now - further.blocking_since > self._idle_seconds:
            self._client.cancel(job)

    def _say(self, text: str) -> None:
        """The head may have no output of its own, so the text goes to the drivers, as that of a task does."""
        source = {"ip": self._head.address.rpartition(":")[0], "pid": "duetto", "is_err": True}
        with suppress(RayError):
            self._head.gcs.publish_logs({**source, "lines": [text]})

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _by_job(state: Any) -> dict[int, Any]:
    return {int(node.labels.get(JOB_LABEL, 0)): node for node in state.node_states if node.status != _ray.DEAD}


def _waiting(state: Any) -> Iterator[Demand]:
    for counted in state.pending_resource_requests:
        if not any(_IN_GROUP in name for name in counted.request.resources_bundle):  # Its group is counted below.
            yield Demand((_bundle(counted.request),), min(counted.count, _MOST_COPIES))
    for group in state.pending_gang_resource_requests:
        requests = group.bundle_selectors[0].resource_requests if group.bundle_selectors else group.requests
        rules = [rule for request in requests for rule in request.placement_constraints]
        bundles = tuple(map(_bundle, requests))
        if any(rule.HasField("affinity") for rule in rules):
            bundles = (total(bundles),)
        yield Demand(bundles, spread=any(rule.HasField("anti_affinity") for rule in rules))


def _asked_for(state: Any) -> Iterator[Demand]:
    """What `request_resources` has asked the whole cluster to have, as Ray Data and Ray Train do."""
    for constraint in state.cluster_resource_constraints:
        for counted in constraint.resource_requests:
            yield Demand((_bundle(counted.request),), min(counted.count, _MOST_COPIES))


def _bundle(request: Any) -> Amounts:
    """A label that a request selects becomes a resource that no job has, so that no job is submitted for it."""
    amounts = {name: amount for name, amount in request.resources_bundle.items() if name != "object_store_memory"}
    labels = [rule.label_key for selector in request.label_selectors for rule in selector.label_constraints]
    return {name: amount for name, amount in amounts.items() if amount} | {f"label {key}": 1.0 for key in labels}


def _uses_all_it_has_reserved(node: Any) -> bool:
    """If not, a placement group may yet start something there, which a drained node would refuse."""
    reserved = (f"CPU{_IN_GROUP}", f"GPU{_IN_GROUP}")
    return not any(amount for name, amount in node.available_resources.items() if name.startswith(reserved))


def _described(size: Amounts) -> str:
    return ", ".join(f"{amount:.12g} {name}" for name, amount in sorted(size.items()))


def _idle_seconds() -> float:
    return parse_duration(os.environ[IDLE_VARIABLE]) if IDLE_VARIABLE in os.environ else _DEFAULT_IDLE_SECONDS
