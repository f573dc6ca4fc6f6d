"""Stored jobs and the core's nodes, as the messages that callers see."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from duetto.actors.scheduler.attempts import decode_shares, file_path, parse_spec
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.access import Caller
from duetto.platform.api.core_jobs import as_run, program_of
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.nodes import NodeStatus
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.store.queries import AttemptRow, JobRow
from duetto.platform.store.writer import storable
from duetto.platform.topology import DeviceGroup, Node
from duetto.platform.units import MILLI


def job_view(
    row: JobRow, caller: Caller, scheduler: Scheduler, *, with_command: bool, with_history: bool = False
) -> pb.Job:
    queries, is_owner = scheduler.queries, caller.owns(row.user)
    job = pb.Job(
        id=row.id,
        state=row.state,
        exit_code=row.exit_code if row.state > pb.RUNNING else None,
        attempts=row.attempts,
        name=row.name,
        user=row.user,
        priority=row.priority,
        held=row.held or (row.array_held and row.state == pb.PENDING),
        reason=shown_reason(row, caller),
        submitted=row.submitted,
        started=row.started,
        ended=row.ended,
        tag=row.tag,
        array_id=row.parent,
        array_index=row.array_index,
        progress=row.progress,
        stops=row.stops,
        submitted_by=row.submitted_by,
        cpu_seconds=row.cpu_seconds,
        peak_memory=row.peak_memory,
        gpu_utilization=row.gpu_utilization,
    )
    job.MergeFrom(_from_spec(row.spec, is_owner, with_command))
    if row.allocation and row.state != pb.PENDING:
        if (spec := parse_spec(row.spec)).alternatives:
            chosen = as_run(spec, decode_shares(row.allocation)[0])
            job.resources.CopyFrom(chosen.resources)
            job.command[:] = chosen.command if job.command else ()
        job.allocation.extend(_shares(row.allocation))
    if job.output or job.error:
        job.output, job.error = (path and _output_path(path, row, job) for path in (job.output, job.error))
    if use := scheduler.use.get(row.id):
        job.cpu_seconds += use.cpu_seconds or 0
        job.peak_memory = max(job.peak_memory, use.peak_memory or 0)
        job.MergeFrom(pb.Job(gpu_utilization=use.gpu_utilization))
        if idleness := scheduler.gpu_idleness.get(row.id):
            job.MergeFrom(pb.Job(gpu_idle_since=idleness.idle_since))
    if row.attempts and row.state <= pb.RUNNING and (now := scheduler.core.progress(row.id)):
        job.MergeFrom(pb.Job(progress=now.done, expected_end=now.expected_end, not_stoppable=now.not_stoppable))
    if row.tasks:
        tasks = queries.task_summary(row)
        job.MergeFrom(
            pb.Job(
                tasks={STATES[state].value: count for state, count in tasks.counts.items()},
                started=tasks.started,
                exit_code=tasks.exit_code if row.ended else None,
                cpu_seconds=tasks.cpu_seconds,
                peak_memory=tasks.peak_memory,
                gpu_utilization=tasks.gpu_utilization,
            )
        )
    if with_history and row.attempts:
        job.history.extend(_attempt_view(attempt, is_owner) for attempt in queries.attempts(row.id))
        if use and job.history:
            job.history[-1].MergeFrom(pb.Attempt(**use._asdict()))
        after = [dependency.job for dependency in job.after if dependency.on <= pb.Dependency.ANY]
        last_end = (queries.last_end(after) or 0) if after else 0
        job.eligible = max(row.submitted, row.released or 0, job.not_before, last_end)
    return job


def _output_path(pattern: bytes, row: JobRow, job: pb.Job) -> bytes:
    node = job.allocation[0].node if job.allocation else "{node}"
    attempt = row.attempts + (row.state == pb.PENDING or not row.attempts)
    return os.path.join(parse_spec(row.spec).directory, file_path(pattern, row, attempt, 0, node))  # noqa: PTH118


def shown_reason(row: JobRow, caller: Caller) -> str:
    """The reason for a failure may name the job's program, directory or bitstream, so only its owner gets it."""
    return row.reason if caller.owns(row.user) or row.state != pb.FAILED else ""


def _attempt_view(row: AttemptRow, is_owner: bool) -> pb.Attempt:
    return pb.Attempt(
        number=row.number,
        started=row.started or 0,
        ended=row.ended,
        outcome=row.outcome,
        exit_code=row.exit_code,
        reason=row.reason if is_owner or row.outcome not in (Outcome.FAILED, Outcome.LOST) else "",
        allocation=_shares(row.allocation),
        progress=row.progress,
        reports=row.reports,
        restart=row.restart,
        cpu_seconds=row.cpu_seconds,
        peak_memory=row.peak_memory,
        gpu_utilization=row.gpu_utilization,
    )


def node_views(scheduler: Scheduler) -> list[pb.Node]:
    views = []
    for status in scheduler.core.nodes():
        node = scheduler.nodes[status.node.name]
        closed, reason = scheduler.closed.get(node.name, ("", ""))
        if not closed and status.state == "maintenance":
            closed, reason = status.state, status.reason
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
        "npu": iter(status.free_npus),
        "cpu": iter(status.free_cpu_units),
    }
    return ((group, sum(islice(free[group.kind], group.count))) for group in node.devices)


@lru_cache(maxsize=64)
def _from_spec(serialised: bytes, is_owner: bool, with_command: bool) -> pb.Job:
    spec = parse_spec(serialised)
    job = pb.Job(
        resources=pb.Resources(nodes=1, cpus=1),
        time_limit=spec.time_limit or None,
        estimate=spec.estimate or None,
        speeds=spec.speeds,
        resumable=spec.resumable,
        preemptible=spec.preemptible,
        program=spec.name or program_of(spec).encode(),
        not_before=spec.not_before or None,
        after=spec.after,
        singleton=spec.singleton,
        retries=spec.retries,
        retry_lost_only=spec.retry_lost_only,
        requeue_at_limit=spec.requeue_at_limit,
        first_node_only=spec.first_node_only,
        interactive=spec.interactive,
        ray=spec.ray if spec.HasField("ray") else None,
        array_throttle=spec.array.throttle,
    )
    job.resources.MergeFrom(spec.resources)
    if is_owner:
        job.metadata.update(spec.metadata)
        job.output, job.error, job.image, job.snapshot = spec.output, spec.error, spec.image, spec.snapshot
    else:
        job.resources.bitstream = spec.resources.bitstream.rpartition("/")[2]
    if is_owner and with_command:
        job.command.extend(spec.command)
        job.directory = spec.directory
    return job


@lru_cache(maxsize=256)
def _shares(allocation: str) -> list[pb.Share]:
    return [pb.Share(**share) for share in json.loads(allocation)]
