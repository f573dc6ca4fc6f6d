"""A live service's past and its nodes, in the forms that the simulator reads."""

import json

import yaml

from duetto.client.client import Client
from duetto.client.results import JobStatus
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import core_job
from duetto.platform.simulation.trace import TraceJob


def history(client: Client, since: float) -> tuple[list[TraceJob], dict[str, float], int]:
    """The jobs that ran and ended, how long each waited, and how many more ended without running."""
    jobs: list[TraceJob] = []
    waits = {}
    never_ran = 0
    for job in client.jobs(states=["succeeded", "failed", "cancelled", "timed_out"]):
        if job.submitted < since:
            continue
        if job.started is None or job.ended is None:
            never_ran += 1
            continue
        # A job cancelled between two attempts ended later than its last attempt did.
        ended = client.status(job.id).history[-1].ended if job.state == "cancelled" else job.ended
        jobs.append(_trace_job(job, (ended or job.ended) - job.started))
        waits[str(job.id)] = round(job.started - job.submitted, 3)
    origin = min((entry.job.submitted for entry in jobs), default=0)
    for entry in jobs:
        entry.job.submitted = round(entry.job.submitted - origin, 3)
    return jobs, waits, never_ran


def served_topology(client: Client) -> str:
    """As a topology file."""
    info = client.info()
    nodes = [json.loads(node["description"]) for node in info["nodes"]]
    return yaml.safe_dump({"nodes": nodes, "links": json.loads(info["links"])}, sort_keys=False)


def _trace_job(job: JobStatus, seconds: float) -> TraceJob:
    spec = pb.JobSpec(
        command=[word.encode(errors="surrogateescape") for word in job.command or [job.name]],
        resources=pb.Resources(**job.resources),
        time_limit=job.time_limit,
        estimate=job.estimate,
        speeds=job.speeds,
        priority=job.priority,
    )
    known = core_job(spec, job.id, job.user, job.submitted, 0)
    known.name = job.name
    speed = min(share.speed for share in job.allocation)  # a gang goes at the pace of its slowest member
    return TraceJob(known, round(max(seconds * speed, 1e-3), 3), str(job.id))
