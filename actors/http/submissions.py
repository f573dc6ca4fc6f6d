"""Ray's job submissions as Duetto's jobs, and back. What cannot be honoured is refused by name."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from duetto.actors.http.entrypoint import SETUP_VARIABLE
from duetto.actors.http.uploads import RAY_TAG, RUNTIME_ENV_KEY, Uploads
from duetto.actors.scheduler.queue import Queue
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.launch.messages import RunAs
from duetto.platform.topology import Document
from duetto.platform.units import MILLI, parse_duration

TAG = RAY_TAG

_SUPPORTED = ("working_dir", "py_modules", "env_vars", "excludes")  # the client itself applies `excludes`
_SET_BY_DUETTO = ("CUDA_VISIBLE_DEVICES", "DUETTO_MARKER")
_PACKAGE = "gcs://"
_MODEL_RESOURCE, _MODEL_LABEL = "accelerator_type:", "ray.io/accelerator-type"
_LAUNCHER = [b"/bin/sh", b"-c", b'exec "$DUETTO_PYTHON" -P -m duetto.actors.http.entrypoint "$1"', b"ray-job"]
# Ray's client sends no environment. A job gets these from the service's, and nothing that may be secret.
_INHERITED = re.compile(rb"PATH|LANG|LC_\w+|TZ|LD_LIBRARY_PATH|PYTHONPATH|VIRTUAL_ENV|CONDA_PREFIX|CUDA_HOME")
_ACCOUNT = (b"HOME", b"USER", b"LOGNAME", b"SHELL", b"TMPDIR")  # only if it runs under the service's account
_STATUS = {pb.PENDING: "PENDING", pb.RUNNING: "RUNNING", pb.SUCCEEDED: "SUCCEEDED", pb.CANCELLED: "STOPPED"}


class Submission(Document, frozen=True):
    """The body of `POST /api/jobs/`."""

    entrypoint: str
    submission_id: str | None = None
    job_id: str | None = None  # the older name of `submission_id`
    runtime_env: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: int | None = None
    entrypoint_resources: dict[str, float] | None = None
    entrypoint_label_selector: dict[str, str] | None = None


class RuntimeEnv(Document, frozen=True):
    working_dir: str | None = None
    py_modules: tuple[str, ...] = ()
    env_vars: dict[str, str] = msgspec.field(default_factory=dict)
    excludes: tuple[str, ...] = ()


def submit_request(
    submission: Submission, submission_id: str, user: str, uploads: Uploads, run_as: RunAs
) -> pb.SubmitRequest:
    if not submission.entrypoint.strip():
        raise InputError("the entrypoint is empty")
    env = _runtime_env(submission.runtime_env or {})
    setup = {
        "submission_id": submission_id,
        "working_dir": env.working_dir and _uploaded("working_dir", env.working_dir, user, uploads),
        "py_modules": [_uploaded("py_modules", uri, user, uploads) for uri in env.py_modules],
        "env_vars": env.env_vars,
    }
    shown = {**as_plain_data(env), **({"env_vars": dict.fromkeys(env.env_vars, "<hidden>")} if env.env_vars else {})}
    metadata = submission.metadata or {}
    try:
        job = pb.JobSpec(
            command=[*_LAUNCHER, os.fsencode(submission.entrypoint)],
            name=os.fsencode(_name(submission.entrypoint)),
            environment=[f"{SETUP_VARIABLE}={json.dumps(setup)}".encode()],
            resources=_resources(submission),
            tag=TAG + submission_id,
            ray=pb.RayCluster() if run_as == "submitter" else None,
            metadata={**metadata, RUNTIME_ENV_KEY: json.dumps(shown)},
        )
        for key, value in metadata.items():
            _apply_metadata(job, key, value)
    except (ValueError, OverflowError) as error:  # protobuf's refusal of a number or a text, or our own
        raise InputError(str(error)) from error
    names = [name for name in os.environb if _INHERITED.fullmatch(name) or (run_as == "service" and name in _ACCOUNT)]
    inherited = [b"%b=%b" % (name, os.environb[name]) for name in sorted(names)]
    return pb.SubmitRequest(job=job, context=pb.Context(environment=inherited))


def job_details(job: pb.Job, waiting_for: str = "", hint: str = "") -> dict[str, Any]:
    """Ray's `JobDetails`. Only the owner's view of a job has its command and metadata; others see its name."""
    metadata = dict(job.metadata)
    runtime_env = _shown_runtime_env(job)
    metadata.pop(RUNTIME_ENV_KEY, None)
    command = job.command[len(_LAUNCHER) :] if job.command[: len(_LAUNCHER)] == _LAUNCHER else job.command
    state = pb.State.Name(job.state).lower().replace("_", " ")
    exit_code = job.exit_code if job.HasField("exit_code") else None
    cause = waiting_for or job.reason or (f"exit code {exit_code}" if exit_code else "")
    return {
        "type": "SUBMISSION",
        "submission_id": job.tag.removeprefix(TAG) if job.tag.startswith(TAG) else str(job.id),
        "status": _STATUS.get(job.state, "FAILED"),
        "entrypoint": (b" ".join(command) or job.name).decode(errors="replace"),
        "message": f"Duetto job {job.id}, {state}"
        + (f": {cause}" if cause else "")
        + (f". Note: {hint}" if hint else ""),
        "error_type": None if job.state in _STATUS else "JOB_ENTRYPOINT_COMMAND_ERROR",
        "start_time": round(job.submitted * 1000),  # Ray too counts from submission
        "end_time": round(job.ended * 1000) or None,
        "metadata": metadata,
        "runtime_env": runtime_env,
        "driver_exit_code": exit_code,
    }


async def matching_jobs(queue: Queue, caller: Caller, wanted: pb.ListRequest) -> AsyncIterator[pb.Job]:
    """Reads page after page, and lets the scheduler run between them."""
    wanted.page_size = 200
    while True:
        page = await queue.list_jobs(caller, wanted)
        for job in page.jobs:
            yield job
        if not page.next_cursor:
            return
        wanted.cursor = page.next_cursor
        await asyncio.sleep(0)


def _shown_runtime_env(job: pb.Job) -> dict[str, Any]:
    try:
        return msgspec.json.decode(job.metadata.get(RUNTIME_ENV_KEY, "{}"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _name(entrypoint: str) -> str:
    """The program and its script, such as `python train.py`. Everybody sees a name, and arguments may be secret."""
    try:
        words = (word for word in shlex.split(entrypoint[:4096]) if "=" not in word)
    except ValueError:
        return "sh"
    program, script = next(words, "sh"), next(words, "")
    return " ".join(Path(word).name for word in (program, script)[: 1 + script.endswith((".py", ".sh"))])[:100]


def _runtime_env(fields: dict[str, Any]) -> RuntimeEnv:
    given = {field: value for field, value in fields.items() if value not in (None, [], {})}
    given.pop("_ray_commit", None)  # the client's own note beside `pip` or `conda`
    if unsupported := sorted(given.keys() - _SUPPORTED):
        raise InputError(
            f"Duetto does not support runtime_env's {', '.join(unsupported)}; only {', '.join(_SUPPORTED)}"
        )
    env = validate(given, RuntimeEnv, "runtime_env")
    for name, value in env.env_vars.items():
        if name in _SET_BY_DUETTO:
            raise InputError(f"env_vars cannot set {name}: Duetto sets it. Ask for GPUs with entrypoint_num_gpus")
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"env_vars: no process can be given the variable {name!r}")
    return env


def _uploaded(field: str, uri: str, user: str, uploads: Uploads) -> str:
    if not uri.startswith(_PACKAGE):
        scheme = uri.partition("://")[0][:20] if "://" in uri else "a path on the cluster"
        raise InputError(f"runtime_env's {field} must be a local folder or .zip file, and {scheme} is not supported")
    if not uploads.use(user, uri.removeprefix(_PACKAGE)):
        raise InputError(f"runtime_env's {field} names {uri}, which {user} has not uploaded")
    return uri.removeprefix(_PACKAGE)


def _resources(submission: Submission) -> pb.Resources:
    cpus = submission.entrypoint_num_cpus
    resources = pb.Resources(
        cpus=1 / MILLI if cpus == 0 else cpus,
        gpus=submission.entrypoint_num_gpus or 0,
        memory=submission.entrypoint_memory or 0,
    )
    for name, amount in (submission.entrypoint_resources or {}).items():
        if name.upper() == "FPGA":
            resources.fpgas = _whole(f"entrypoint_resources' {name}", f"{amount:g}")
        elif name.startswith(_MODEL_RESOURCE):
            resources.models.append(name.removeprefix(_MODEL_RESOURCE).lower())
        else:
            raise InputError(f"Duetto has no resource {name!r}; entrypoint_resources takes FPGA and {_MODEL_RESOURCE}X")
    for label, value in (submission.entrypoint_label_selector or {}).items():
        choices = value[3:-1].split(",") if value.startswith("in(") and value.endswith(")") else [value]
        if value.startswith("!") or (len(choices) > 1 and label != _MODEL_LABEL):
            raise InputError(f"entrypoint_label_selector: {label} must equal one value, and {value!r} is not supported")
        if label == _MODEL_LABEL:
            resources.models.extend(choice.strip().lower() for choice in choices)
        else:
            resources.labels[label] = choices[0]
    return resources


def _apply_metadata(job: pb.JobSpec, key: str, value: str) -> None:
    if key in ("priority", "duetto.priority"):
        job.priority = _whole(f"metadata's {key}", value)
    elif key == "duetto.name":
        job.name = os.fsencode(value)
    elif key == "duetto.time":
        job.time_limit = parse_duration(value)
    elif key == "duetto.retries":
        job.retries = _whole(f"metadata's {key}", value)
    elif key == "duetto.ray_max_jobs":
        job.ray.max_jobs = _whole(f"metadata's {key}", value)
    elif key.startswith("duetto."):
        known = "priority, duetto.name, duetto.time, duetto.retries, duetto.ray_max_jobs"
        raise InputError(f"metadata's {key} is unknown; Duetto reads {known}")


def _whole(what: str, text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?\d{1,9}\s*", text):
        raise InputError(f"{what} must be a whole number of at most nine digits, not {text!r}")
    return int(text)
