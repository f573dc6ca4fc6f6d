"""Turns a job's options, as Python callers and the command line give them, into its gRPC message."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

from duetto.client.moments import parse_moment
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.units import parse_delay, parse_duration, parse_size

Word = str | bytes | os.PathLike[str]
JobId = int | str
SignalTarget = Literal["main", "commands", "all"]
"""A job's main process, the commands that were started inside it, or all its processes."""

_SECRETS = (b"DUETTO_TOKEN", b"RAY_AUTH_TOKEN", b"RAY_JOB_HEADERS")  # These are never stored with a job.
_ID_IN_LIST = re.compile(r"(?:\[[\d,:%-]*\]|[^,])+")  # A comma in `20_[1,3]` does not end it.
_TASKS = re.compile(r"(\d{1,18})_(?:(\d{1,18})|\[([\d,:%-]+)\])")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?")
CONDITIONS = {
    "after": pb.Dependency.SUCCESS,
    "after_failure": pb.Dependency.FAILURE,
    "after_any": pb.Dependency.ANY,
    "after_start": pb.Dependency.START,
    "after_corresponding": pb.Dependency.CORRESPONDING,
}
ALIASES = {"mem": "memory", "time": "time_limit"}  # as the command line spells them
_RESOURCES = {"nodes", "cpus", "fpgas", "bitstream", "cpu_units", "npus", "labels", "exclusive"}
_PLAIN = {
    *("speeds", "priority", "retries", "preemptible", "resumable", "held", "tag", "metadata", "append", "singleton"),
    *("requeue_at_limit", "retry_lost_only", "first_node_only", "interactive", "snapshot", "uploads"),
}
_BYTES = {"name", "output", "error", "input", "script", "image"}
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
    npus: int | None
    models: Sequence[str] | None
    labels: Mapping[str, str] | None
    hosts: Sequence[str] | None  # names, or ranges such as "gpu-[01-08]"
    excluded_hosts: Sequence[str] | None
    exclusive: bool | None  # No other job shares its nodes.
    time_limit: float | str | None
    estimate: float | str | None
    speeds: Mapping[str, float] | None
    priority: int | None
    after: JobId | Iterable[JobId] | None  # start once these have succeeded
    after_failure: JobId | Iterable[JobId] | None
    after_any: JobId | Iterable[JobId] | None
    after_start: JobId | Iterable[JobId] | None
    after_corresponding: JobId | Iterable[JobId] | None  # Each task waits for the task with its index in these arrays.
    singleton: bool | None  # It waits for every earlier job with its user and name.
    not_before: float | str | None  # a Unix time, or text such as "2h", "18:00" or "2027-01-05T08:00"
    retries: int | None
    retry_lost_only: bool | None  # Its retries are only for attempts that are lost with their node.
    retry_delay: float | str | None
    preemptible: bool | None
    resumable: bool | None  # It keeps its work when it is stopped, so the policy may stop it and run it again.
    stop_signal: int | str | None  # such as "USR1"; by default, SIGTERM
    stop_to: SignalTarget | None  # by default, all
    grace: float | str | None
    requeue_at_limit: bool | None  # A resumable job is stopped at its limit, and queued again with a fresh one.
    warn_signal: int | str | None  # sent some time before its limit
    warn_before: float | str | None  # by default, 60 s
    warn_to: SignalTarget | None  # by default, main
    held: bool | None
    array: str | int | range | None  # "0-99%4", "1,5-9:2", or a number of tasks
    tag: str | None
    metadata: Mapping[str, str] | None
    output: Word | None  # a file for its output, with placeholders such as {id} and {index:04}
    error: Word | None  # by default, errors go where the output goes
    input: Word | None
    append: bool | None
    script: str | bytes | None  # the text of a script, which runs in place of the command's first word
    files: Mapping[str, str | bytes] | None  # contents by name, which the job finds in $DUETTO_JOB_DIR
    snapshot: bool | str | None  # It runs in a copy of its directory as it is now, or else in the upload named.
    uploads: Sequence[str] | None
    image: Word | None  # a container image to run in
    first_node_only: bool | None  # A gang's command runs only on its first node.
    interactive: bool | None
    ray: bool | None  # It gets a Ray cluster of its own.
    ray_max_jobs: int | None  # the most further jobs that this cluster may queue
    notify: Sequence[str] | None  # destinations that the administrator allows
    notify_on: Sequence[str] | None  # start, end (the default), failure or requeue; with `tasks`, of each task


def job_spec(command: Sequence[Word], options: Mapping[str, Any]) -> pb.JobSpec:
    if isinstance(command, str | bytes):
        raise InputError(f"give the command as a list of words, such as ['sh', '-c', {command!r}]")
    option, value = "command", command
    try:
        spec = pb.JobSpec(command=[os.fsencode(word) for word in command])
        for option, value in options.items():
            if value is not None and option != "command":
                _set(spec, ALIASES.get(option, option), value)
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{option} cannot be {value!r:.100}: {error}") from error
    return spec


def job_ids(ids: JobId | Iterable[JobId]) -> list[int]:
    return [job_id(one) for one in split_ids(ids)]


def split_ids(ids: JobId | Iterable[JobId]) -> Iterator[JobId]:
    """Text may hold several ids, with commas between them."""
    for one in [ids] if isinstance(ids, int | str) else ids:
        parts = _ID_IN_LIST.findall(one) if isinstance(one, str) else []
        yield from parts if parts and ",".join(parts) == one else [one]


def job_id(value: JobId) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and len(text) <= 18):
        raise InputError(f"{text!r:.100} is not a job's id")
    return int(text)


def task_indices(text: str) -> pb.FindTasksRequest | None:
    """The array and the indices in `20_3` or `20_[1,3-5]`. It is None for any other text."""
    match = _TASKS.fullmatch(text.strip())
    return match and pb.FindTasksRequest(array=int(match[1]), indices=_array(match[2] or match[3]).ranges)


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
        setattr(spec, option, duration_seconds(value))
    elif option in ("memory", "gpu_memory"):
        setattr(spec.resources, option, parse_size(value) if isinstance(value, str) else value)
    elif option in ("models", "hosts", "excluded_hosts"):
        getattr(spec.resources, option).extend(_listed(value))
    elif option in CONDITIONS:
        spec.after.extend(pb.Dependency(job=job, on=CONDITIONS[option]) for job in job_ids(value))
    elif option in _BYTES:
        setattr(spec, option, os.fsencode(value))
    elif option in _SETTERS:
        _SETTERS[option](spec, value)
    else:
        raise InputError(f"a job has no option {option!r}; choose from {', '.join(JobOptions.__annotations__)}")


def _listed(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else [*value]


def duration_seconds(value: float | str) -> float:
    return parse_duration(value) if isinstance(value, str) else value


def _set_start(spec: pb.JobSpec, value: float | str) -> None:
    """A delay is sent as such, so that a repeat of the call is the same job."""
    if not isinstance(value, str):
        spec.not_before = value
    elif (delay := parse_delay(value)) is not None:
        spec.delay = delay
    else:
        spec.not_before = parse_moment(value)


def signal_target(name: str) -> "pb.SignalTarget.ValueType":
    if name not in ("main", "commands", "all"):
        raise InputError(f"{name!r:.100} does not name the processes to signal; choose from main, commands and all")
    return pb.SignalTarget.Value(name.upper())


def _variable(name: str | bytes, value: str | bytes) -> bytes:
    if b"=" in os.fsencode(name):
        raise InputError(f"{name!r} is not the name of an environment variable")
    return os.fsencode(name) + b"=" + os.fsencode(value)


def signal_number(value: int | str) -> int:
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


_SETTERS: dict[str, Callable[[pb.JobSpec, Any], object]] = {
    "cwd": lambda spec, path: setattr(spec, "directory", os.path.abspath(os.fsencode(path))),  # noqa: PTH100
    "env": lambda spec, variables: spec.environment.extend(_variable(*pair) for pair in variables.items()),
    "gpus": lambda spec, amount: _set_gpus(spec.resources, amount),
    "array": lambda spec, indices: spec.array.CopyFrom(_array(indices)),
    "files": lambda spec, files: spec.files.update({name: os.fsencode(content) for name, content in files.items()}),
    "not_before": _set_start,
    "stop_signal": lambda spec, name: setattr(spec, "stop_signal", signal_number(name)),
    "stop_to": lambda spec, name: setattr(spec, "stop_to", signal_target(name)),
    "warn_signal": lambda spec, name: setattr(spec.warning, "signal", signal_number(name)),
    "warn_before": lambda spec, duration: setattr(spec.warning, "before", duration_seconds(duration)),
    "warn_to": lambda spec, name: setattr(spec.warning, "to", signal_target(name)),
    "ray": lambda spec, wanted: spec.ray.SetInParent() if wanted else None,
    "ray_max_jobs": lambda spec, most: setattr(spec.ray, "max_jobs", most),
    "notify": lambda spec, places: spec.notify.destinations.extend(_listed(places)) if places else None,
    "notify_on": lambda spec, events: spec.notify.events.extend(_listed(events)) if events else None,
}
