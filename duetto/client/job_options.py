"""Turns a job's options, as Python callers and the command line give them, into its gRPC message."""

import os
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.units import parse_duration, parse_size

Word = str | bytes | os.PathLike[str]
JobId = int | str

_SECRETS = (b"DUETTO_TOKEN", b"RAY_AUTH_TOKEN", b"RAY_JOB_HEADERS")  # These are never stored with a job.
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?")
_CONDITIONS = {"after": pb.Dependency.SUCCESS, "after_failure": pb.Dependency.FAILURE, "after_any": pb.Dependency.ANY}
_ALIASES = {"mem": "memory", "time": "time_limit"}  # as the command line spells them
_RESOURCES = {"nodes", "cpus", "fpgas", "bitstream", "cpu_units", "labels"}
_PLAIN = {"speeds", "priority", "retries", "preemptible", "resumable", "held", "tag", "metadata"}
_DURATIONS = {"time_limit", "estimate", "retry_delay", "grace"}


class JobOptions(TypedDict, total=False):
    """Amounts are per node. Sizes are bytes, or text such as `16GiB`; durations are seconds, or text such as `2h`."""

    name: str | bytes | None
    cwd: Word | None  # default: the caller's
    env: Mapping[str, str] | Mapping[bytes, bytes] | None  # on top of the caller's
    nodes: int | None
    cpus: float | None
    memory: int | str | None
    gpus: float | str | None  # a part of one, whole ones, or "MODEL[,MODEL...]:N"
    gpu_memory: int | str | None
    fpgas: int | None
    bitstream: str | None
    cpu_units: int | None
    models: Sequence[str] | None
    labels: Mapping[str, str] | None
    hosts: Sequence[str] | None
    time_limit: float | str | None
    estimate: float | str | None
    speeds: Mapping[str, float] | None
    priority: int | None
    after: JobId | Iterable[JobId] | None  # start once these have succeeded
    after_failure: JobId | Iterable[JobId] | None
    after_any: JobId | Iterable[JobId] | None
    retries: int | None
    retry_delay: float | str | None
    preemptible: bool | None
    resumable: bool | None  # It keeps its work when it is stopped, so the policy may stop it and run it again.
    stop_signal: int | str | None  # such as "USR1"; by default, SIGTERM
    grace: float | str | None
    held: bool | None
    array: str | int | range | None  # "0-99%4", "1,5-9:2", or a number of tasks
    tag: str | None
    metadata: Mapping[str, str] | None


def job_spec(command: Sequence[Word], options: Mapping[str, Any]) -> pb.JobSpec:
    if isinstance(command, str | bytes):
        raise InputError(f"give the command as a list of words, such as ['sh', '-c', {command!r}]")
    option, value = "command", command
    try:
        spec = pb.JobSpec(command=[os.fsencode(word) for word in command])
        for option, value in options.items():
            if value is not None and option != "command":
                _set(spec, _ALIASES.get(option, option), value)
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{option} cannot be {value!r:.100}: {error}") from error
    return spec


def job_ids(ids: JobId | Iterable[JobId]) -> list[int]:
    return [job_id(one) for one in ([ids] if isinstance(ids, int | str) else ids)]


def job_id(value: JobId) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and len(text) <= 18):
        raise InputError(f"{text!r:.100} is not a job's id")
    return int(text)


def caller_context(inherit_env: bool) -> pb.Context:
    """The directory, environment and umask of this process."""
    try:
        directory = os.getcwdb()  # noqa: PTH109
    except OSError as error:
        raise InputError("the current directory no longer exists") from error
    variables = sorted(os.environb.items()) if inherit_env else []
    with open("/proc/self/status", "rb") as status:  # noqa: PTH123  # os.umask cannot read it without changing it
        umask = next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), None)
    environment = [name + b"=" + value for name, value in variables if name not in _SECRETS]
    return pb.Context(directory=directory, environment=environment, umask=umask)


def _set(spec: pb.JobSpec, option: str, value: Any) -> None:
    if option in _PLAIN:
        spec.MergeFrom(pb.JobSpec(**{option: value}))
    elif option in _RESOURCES:
        spec.resources.MergeFrom(pb.Resources(**{option: value}))
    elif option in _DURATIONS:
        setattr(spec, option, parse_duration(value) if isinstance(value, str) else value)
    elif option in ("memory", "gpu_memory"):
        setattr(spec.resources, option, parse_size(value) if isinstance(value, str) else value)
    elif option in ("models", "hosts"):
        getattr(spec.resources, option).extend([value] if isinstance(value, str) else value)
    elif option in _CONDITIONS:
        spec.after.extend(pb.Dependency(job=job, on=_CONDITIONS[option]) for job in job_ids(value))
    elif option == "name":
        spec.name = os.fsencode(value)
    elif option == "cwd":
        spec.directory = os.path.abspath(os.fsencode(value))  # noqa: PTH100
    elif option == "env":
        spec.environment.extend(_variable(name, text) for name, text in value.items())
    elif option == "stop_signal":
        spec.stop_signal = _signal_number(value)
    elif option == "gpus":
        _set_gpus(spec.resources, value)
    elif option == "array":
        spec.array.CopyFrom(_array(value))
    else:
        raise InputError(f"a job has no option {option!r}; choose from {', '.join(JobOptions.__annotations__)}")


def _variable(name: str | bytes, value: str | bytes) -> bytes:
    if b"=" in os.fsencode(name):
        raise InputError(f"{name!r} is not the name of an environment variable")
    return os.fsencode(name) + b"=" + os.fsencode(value)


def _signal_number(value: int | str) -> int:
    if isinstance(value, int) or value.strip().isdecimal():
        return int(value)
    try:
        return signal.Signals["SIG" + value.strip().upper().removeprefix("SIG")]
    except KeyError:
        raise InputError(f"{value!r:.100} is not a signal; write it as in TERM, SIGUSR1 or 10") from None


def _set_gpus(resources: pb.Resources, value: float | str) -> None:
    models, _, count = str(value).rpartition(":")
    try:
        resources.gpus = float(count)
    except ValueError:
        raise InputError(f"{value!r} is not an amount of GPUs; write it as in 2, 0.5, v100:1 or v100,a100:4") from None
    resources.models.extend(model.strip() for model in models.split(",") if model.strip())


def _array(value: str | int | range) -> pb.Array:
    if isinstance(value, int | range):
        indices = range(value) if isinstance(value, int) else value
        if not indices:
            raise InputError("an array needs at least one task")
        first, last = sorted((indices[0], indices[-1]))
        return pb.Array(ranges=[pb.IndexRange(first=first, last=last, step=abs(indices.step))])
    listed, has_throttle, throttle = value.replace(" ", "").partition("%")
    matches = [_RANGE.fullmatch(part) for part in listed.split(",")]
    ranges = [(int(match[1]), int(match[2] or match[1]), int(match[3] or 1)) for match in matches if match]
    bad_throttle = has_throttle and not (throttle.isdecimal() and int(throttle) > 0)
    if len(ranges) < len(matches) or bad_throttle or not all(step for _, _, step in ranges):
        raise InputError(f"{value!r} is not an array; write it as in 0-99, 1,3,5-9:2 or 0-99%4")
    return pb.Array(
        ranges=[pb.IndexRange(first=first, last=last, step=step) for first, last, step in ranges],
        throttle=int(throttle or 0),
    )
