"""Stored jobs and the core's nodes, as the messages that callers see."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES
from duetto.platform.core.nodes import NodeStatus
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.store.queries import AttemptRow, JobRow, Queries
from duetto.platform.store.writer import storable
from duetto.platform.topology import DeviceGroup, Node
from duetto.platform.units import MILLI


def job_view(row: JobRow, caller: Caller, queries: Queries, *, with_command: bool) -> pb.Job:
    job = pb.Job(
        id=row.id,
        state=row.state,
        exit_code=row.exit_code if row.state > pb.RUNNING else None,
        attempts=row.attempts,
        name=row.name,
        user=row.user,
        priority=row.priority,
        held=row.held or (row.array_held and row.state == pb.PENDING),
        reason=row.reason,
        submitted=row.submitted,
        started=row.started,
        ended=row.ended,
        tag=row.tag,
        array_id=row.parent,
        array_index=row.array_index,
    )
    job.MergeFrom(_from_spec(row.spec, caller.owns(row.user), with_command))
    if row.allocation and row.state != pb.PENDING:
        job.allocation.extend(_shares(row.allocation))
    if row.tasks:
        counts, started, exit_code = queries.task_summary(row)
        job.tasks.update({STATES[state].value: count for state, count in counts.items()})
        job.MergeFrom(pb.Job(started=started, exit_code=exit_code if row.ended else None))
    return job


def attempt_view(row: AttemptRow) -> pb.Attempt:
    return pb.Attempt(
        number=row.number,
        started=row.started or 0,
        ended=row.ended,
        outcome=row.outcome,
        exit_code=row.exit_code,
        reason=row.reason,
        allocation=_shares(row.allocation),
    )


def node_views(scheduler: Scheduler) -> list[pb.Node]:
    views = []
    for status in scheduler.core.nodes():
        node = scheduler.nodes[status.node.name]
        closed, reason = scheduler.closed.get(node.name, ("", ""))
        if node.name in scheduler.away:
            closed, reason = "down", scheduler.away[node.name] + (f"; also {closed}" if closed else "")
        views.append(
            pb.Node(
                name=node.name,
                state=closed or "up",
                reason=storable(reason),
                cpus=node.cpus,
                free_cpus=status.free_millicpus / MILLI,
                memory=node.memory,
                free_memory=None if node.memory is None else status.free_memory,
                devices=[
                    pb.Devices(
                        kind=group.kind,
                        model=group.model,
                        count=group.count,
                        free=free / MILLI,
                        memory=group.memory or 0,
                        emulated=group.emulated or node.emulated,
                    )
                    for group, free in _free_by_group(node, status)
                ],
                labels=node.labels,
                running=sum(scheduler.began_at(job) is not None for job in status.jobs),
                emulated=node.emulated,
                description=json.dumps(as_plain_data(node)),
            )
        )
    return views


def _free_by_group(node: Node, status: NodeStatus) -> Iterator[tuple[DeviceGroup, int]]:
    """Devices are numbered within their kind, group after group."""
    free = {
        "gpu": iter(status.free_gpus),
        "fpga": iter(status.free_fpgas),
        "cpu": iter(status.free_cpu_units),
    }
    return ((group, sum(islice(free[group.kind], group.count))) for group in node.devices)


@lru_cache(maxsize=64)
def _from_spec(serialised: bytes, private: bool, with_command: bool) -> pb.Job:
    spec = parse_spec(serialised)
    job = pb.Job(
        resources=pb.Resources(nodes=1, cpus=1),
        time_limit=spec.time_limit or None,
        estimate=spec.estimate or None,
        speeds=spec.speeds,
    )
    job.resources.MergeFrom(spec.resources)
    if private:
        job.metadata.update(spec.metadata)
    if private and with_command:
        job.command.extend(spec.command)
        job.directory = spec.directory
    return job


@lru_cache(maxsize=256)
def _shares(allocation: str) -> list[pb.Share]:
    return [pb.Share(**share) for share in json.loads(allocation)]
