"""Writes a live service's past jobs and its nodes in the forms that the simulator reads."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import yaml
from msgspec import structs

from duetto.client.client import Client
from duetto.client.results import AttemptStatus, JobStatus
from duetto.platform.api.core_jobs import core_job
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Job
from duetto.platform.errors import InputError
from duetto.platform.formats.outputs import check_outputs, output_file
from duetto.platform.formats.traces.writer import RecordedRun, write_trace
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.units import MILLI

Program = tuple[str, str, float]
"""A user, the name of a program, and how many devices its jobs hold."""


def export_history(client: Client, trace: Path, topology: Path | None = None, since: float = 0) -> tuple[int, int]:
    """Write the ended jobs that were submitted since that Unix time, and the nodes if a file is given for them.

    Returns how many jobs were written, and how many more had ended without running.
    """
    check_outputs([trace, topology])
    states = ["succeeded", "failed", "cancelled", "timed_out"]
    ended = [job for job in client.jobs(states=states, history=True) if job.submitted >= since]
    ran = [job for job in ended if job.history]
    if not ran:
        raise InputError("no job has run and ended yet, so there is nothing to export")
    info = client.info()
    nodes = [json.loads(node["description"]) for node in info["nodes"]]
    converter = _Converter(ran, client.speeds(), nodes)
    with output_file(trace) as file:
        write_trace([*map(converter.trace_job, ran)], file, runs={str(job.id): converter.runs(job) for job in ran})
    if topology:
        with output_file(topology) as file:
            yaml.safe_dump({"nodes": nodes, "links": json.loads(info["links"])}, file, sort_keys=False)
    return len(ran), len(ended) - len(ran)


class _Converter:
    def __init__(self, jobs: Sequence[JobStatus], learnt: Iterable[Mapping[str, Any]], nodes: Sequence[Any]) -> None:
        self._origin = min(map(_arrival, jobs))
        self._nominal = {one["model"]: one.get("speed", 1.0) for node in nodes for one in node.get("devices", ())}
        self._learnt: dict[Program, dict[str, float]] = defaultdict(dict)
        for row in learnt:
            self._learnt[row["user"], row["program"], row["devices"]][row["model"]] = row["speed"]
        restarts: dict[tuple[str, str], list[float]] = defaultdict(list)
        for job in jobs:
            if job.stops:
                restarts[job.user, job.program] += _restarts(job.history)
        self._restarts = {program: median(seconds) for program, seconds in restarts.items() if seconds}
        self._usual_restart = median(self._restarts.values()) if self._restarts else 0.0

    def trace_job(self, job: JobStatus) -> TraceJob:
        """A trace has no dependencies or holds, so the job arrives when it was first free to start."""
        known = structs.replace(_core_job(job), submitted=round(_arrival(job) - self._origin, 3))
        speeds, attempts = self._true_speeds(job, known), _attempts_that_count(job)
        if job.resumable:
            usual = self._restarts.get((job.user, job.program), self._usual_restart)
            known.restart = round(median(_restarts(attempts) or [usual]), 3)
        seconds = [(attempt.ended or attempt.started) - attempt.started for attempt in attempts]
        work = sum(
            max(length - (known.restart if number else 0), 0) * _slowest(attempt, speeds)[0]
            for number, (attempt, length) in enumerate(zip(attempts, seconds, strict=True))
        )
        reports = sum(attempt.reports for attempt in attempts)
        period = round(max(sum(seconds) / reports, 1e-3), 3) if reports else None
        return TraceJob(known, round(max(work, 1e-3), 3), str(job.id), tuple(sorted(speeds.items())), reports=period)

    def runs(self, job: JobStatus) -> list[RecordedRun]:
        return [
            RecordedRun(
                attempt.started - self._origin,
                (attempt.ended or attempt.started) - self._origin,
                _slowest(attempt, {})[1],
                attempt.outcome,
                attempt.progress,
            )
            for attempt in job.history
        ]

    def _true_speeds(self, job: JobStatus, known: Job) -> dict[str, float]:
        """Only ratios are learnt, so they are scaled to agree, on average, with the speeds that the job was told."""
        learnt = self._learnt.get((job.user, job.program, known.request.amount * known.request.nodes / MILLI), {})
        told = {model: known.speed_on(model, self._nominal.get(model, 1.0)) for model in learnt}
        usable = [model for model in learnt if told[model]]
        scale = geometric_mean([told[model] / learnt[model] for model in usable]) if usable else math.nan
        return {model: float(f"{learnt[model] * scale:.4g}") for model in usable}


def _core_job(job: JobStatus) -> Job:
    spec = pb.JobSpec(
        command=[os.fsencode(word) for word in job.command or [job.name]],
        resources=pb.Resources(**job.resources),
        time_limit=job.time_limit,
        estimate=job.estimate,
        speeds=job.speeds,
        priority=job.priority,
        preemptible=job.preemptible,
        resumable=job.resumable,
    )
    # A replay tells programs apart by name. The live policy told jobs without one apart by their commands.
    name = job.name if job.name == job.program else f"{job.name}-{job.program}"
    return structs.replace(core_job(spec, job.id, job.user, job.submitted, 0), name=name)


def _arrival(job: JobStatus) -> float:
    return min(job.eligible or job.submitted, job.history[0].started)


def _attempts_that_count(job: JobStatus) -> Sequence[AttemptStatus]:
    """A resumable job's work is spread over all its attempts. Any other job did all of it in its last."""
    return job.history if job.resumable else job.history[-1:]


def _restarts(attempts: Iterable[AttemptStatus]) -> list[float]:
    return [attempt.restart for attempt in attempts if attempt.restart is not None]


def _slowest(attempt: AttemptStatus, speeds: Mapping[str, float]) -> tuple[float, str]:
    """The speed and the model of the attempt's slowest member, which sets a gang's pace."""
    return min((speeds.get(share.model, share.speed), share.model) for share in attempt.allocation)
