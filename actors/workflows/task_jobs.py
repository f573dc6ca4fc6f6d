"""From a workflow's tasks to the jobs that the service stores."""

import os
from collections.abc import Iterable

from duetto.platform.api import specs
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Job, Request
from duetto.platform.errors import InputError
from duetto.platform.units import MILLI
from duetto.platform.workflows.graph import TaskNode
from duetto.platform.workflows.spec import Task, Workflow
from duetto.platform.workflows.task_cache import cached_command
from duetto.platform.workflows.task_requests import requests_of


def job_spec(task: TaskNode) -> pb.JobSpec:
    """The stored form of the job that a simulation would make of the task."""
    job = task.new_job(0, 0.0)
    spec = _spec(task.spec, job.request.alternatives)
    spec.MergeFrom(pb.JobSpec(estimate=job.estimate, speeds=dict(job.speeds)))
    return spec


def _spec(task: Task, requests: Iterable[Request]) -> pb.JobSpec:
    alternatives = [
        pb.Alternative(
            command=map(os.fsencode, cached_command(task, request.kind)),
            resources=pb.Resources(
                nodes=request.nodes,
                cpus=request.millicpus / MILLI,
                memory=request.memory,
                gpus=request.milligpus / MILLI,
                fpgas=request.fpgas,
                cpu_units=request.cpu_units,
                bitstream=request.bitstream or "",
                models=request.models,
            ),
        )
        for request in requests
    ]
    return pb.JobSpec(
        command=alternatives[0].command,
        resources=alternatives[0].resources,
        alternatives=alternatives,
        name=task.name.encode(),
        environment=[f"DUETTO_TASK={task.name}".encode()],
        time_limit=task.limit,
        retries=task.retries,
    )


def check_commands(workflow: Workflow) -> None:
    for task in workflow.tasks:
        for request in requests_of(task):
            try:
                specs.check_spec(_spec(task, [request]))
            except (InputError, UnicodeError) as error:
                raise InputError(f"task {task.name!r}, on a {request.kind.upper()}: {error}") from None


def distinct_requests(workflow: Workflow) -> set[Request]:
    return {request for task in workflow.tasks for request in requests_of(task)}


def refusal(core: Core, user: str, request: Request) -> str:
    """Why the user could never run such a job, as when the cluster lacks a device or a quota forbids it."""
    try:
        core.check(Job(0, request, 0.0, user))
    except InputError as error:
        return str(error)
    return ""
