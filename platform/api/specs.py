"""Checks a submitted `JobSpec`, and gives the core its view of it."""

import math
import os
import signal
import zlib
from collections.abc import Collection, Iterable, Sized
from functools import lru_cache
from itertools import chain

from msgspec import structs

from duetto.platform.api import limits
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Dependency, Job, JobState, Request, Share
from duetto.platform.errors import InputError
from duetto.platform.units import MILLI, format_size

STATES: dict[int, JobState] = {number: JobState(name.lower()) for name, number in pb.State.items() if number}
DEFAULT_GRACE = 10.0
DEFAULT_RETRY_DELAY = 5.0
_NOT_STOP_SIGNALS = {signal.Signals[f"SIG{name}"] for name in ("KILL", "STOP", "CONT", "TSTP", "TTIN", "TTOU", "CHLD")}
_POINTER_BYTES = 8
_CONDITIONS = ("success", "failure", "any")


def check_spec(spec: pb.JobSpec) -> None:
    """Refuse what is malformed or too large. Whether any node could hold it is for the core to say."""
    if not spec.command or not spec.command[0]:
        raise InputError("the job has no command")
    check_words("the command", spec.command, limits.COMMAND_BYTES)
    check_words("the directory", [spec.directory], limits.WORD_BYTES)
    check_environment(spec.environment)
    check_names("the job's name", [spec.name])
    check_names("the tag", [spec.tag])
    check_names("a model's name", spec.speeds)
    _check_count("speeds", spec.speeds, limits.CHOICES)
    _check_count("dependencies", spec.after, limits.DEPENDENCIES)
    if sum(len(text.encode()) for text in chain(*spec.metadata.items())) > limits.METADATA_BYTES:
        raise InputError(f"the metadata is larger than the limit of {format_size(limits.METADATA_BYTES)}")
    for field, least in (("time_limit", 1e-3), ("estimate", 1e-6), ("retry_delay", 0), ("grace", 0)):
        if spec.HasField(field):  # type: ignore[arg-type]
            _check_range(f"the {field.replace('_', ' ')}, in seconds,", getattr(spec, field), least, limits.LONGEST)
    _check_range("retries", spec.retries, 0, limits.RETRIES)
    for model, speed in spec.speeds.items():
        _check_range(f"the speed on {model}", speed, 0, 1e9)
    if any(dependency.on not in range(len(_CONDITIONS)) for dependency in spec.after):
        raise InputError("a dependency has an unknown condition")
    if spec.HasField("array"):
        _check_array(spec.array)
    if 0 < spec.resources.memory < limits.LEAST_MEMORY:
        amount = spec.resources.memory
        raise InputError(
            f"no process can start in {amount:,} bytes of memory; a bare number is bytes, "
            f"so give a unit (K, M, G or T), as in {amount}M"
        )
    if spec.stop_signal:
        _check_stop_signal(spec)


def check_startable(spec: pb.JobSpec, inherited: Collection[bytes]) -> None:
    """The kernel has one limit for a process's arguments and environment together, and counts a pointer to each."""
    parts = (spec.command, spec.environment, inherited)
    size = sum(sum(map(len, words)) + len(words) * (1 + _POINTER_BYTES) for words in parts) + len(spec.directory)
    if size > limits.START_BYTES:
        raise InputError(
            f"the command and its environment take {size:,} bytes, and no process can start with more than "
            f"{limits.START_BYTES:,}; pass the rest in a file"
        )


def _check_stop_signal(spec: pb.JobSpec) -> None:
    if not 0 < spec.stop_signal <= signal.SIGSYS or spec.stop_signal in _NOT_STOP_SIGNALS:
        raise InputError(f"signal {spec.stop_signal} cannot ask a job to stop; use one such as TERM, INT or USR1")
    if not (spec.resumable or spec.preemptible):
        raise InputError("a stop signal is given, but the job is neither resumable nor preemptible")


def check_environment(variables: Iterable[bytes]) -> None:
    check_words("the environment", variables, limits.ENVIRONMENT_BYTES)
    if any(variable.find(b"=") < 1 for variable in variables):
        raise InputError("each entry of an environment is written NAME=value")


def check_words(what: str, words: Iterable[bytes], limit: int) -> None:
    """Check what is passed to a process. Errors never quote it, because it may be secret."""
    total = 0
    for word in words:
        total += len(word) + 1
        if b"\0" in word:
            raise InputError(f"{what} holds a NUL byte, which no process can be given")
        if len(word) > limits.WORD_BYTES:
            raise InputError(f"{what} has a part longer than the limit of {format_size(limits.WORD_BYTES + 1)}")
        if total > limit:
            raise InputError(f"{what} is larger than the limit of {format_size(limit)}")


def check_names(what: str, names: Iterable[str | bytes]) -> None:
    for name in names:
        if len(os.fsencode(name)) > limits.NAME_BYTES:
            raise InputError(f"{what} is longer than the limit of {limits.NAME_BYTES:,} bytes")


def array_indices(array: pb.Array) -> list[int]:
    return sorted(set(chain(*_ranges(array))))


def core_job(spec: pb.JobSpec, job_id: int, user: str, submitted: float, tasks: int) -> Job:
    program = program_of(spec)
    return Job(
        id=job_id,
        request=_with_alternatives(spec) if spec.alternatives else _request_of(spec.resources),
        submitted=submitted,
        user=user,
        name=os.fsdecode(spec.name) or program,
        program=program,
        priority=spec.priority,
        limit=spec.time_limit or None,
        estimate=spec.estimate or None,
        speeds=tuple(sorted(spec.speeds.items())) if spec.speeds else (),
        after=tuple(map(_dependency, spec.after)) if spec.after else (),
        retries=spec.retries,
        retry_delay=spec.retry_delay if spec.HasField("retry_delay") else DEFAULT_RETRY_DELAY,
        preemptible=spec.preemptible,
        resumable=spec.resumable,
        held=spec.held,
        tasks=tasks,
        throttle=spec.array.throttle if tasks else 0,
    )


def program_of(spec: pb.JobSpec) -> str:
    """Commands that differ only in their numbers, such as seeds, count as one program."""
    return f"{zlib.crc32(b' '.join(spec.command).translate(None, b'0123456789')):08x}"


def as_run(spec: pb.JobSpec, share: Share) -> pb.JobSpec | pb.Alternative:
    """The command and resources of the attempt that was given this share."""
    return next((each for each in spec.alternatives if _request_of(each.resources).is_met_by(share)), spec)


def _with_alternatives(spec: pb.JobSpec) -> Request:
    alternatives = tuple(_request_of(each.resources) for each in spec.alternatives)
    return structs.replace(alternatives[0], alternatives=alternatives)


def _request_of(resources: pb.Resources) -> Request:
    return _request(resources.SerializeToString(deterministic=True))


def _dependency(one: pb.Dependency) -> Dependency:
    return Dependency(one.job, _CONDITIONS[one.on])  # type: ignore[arg-type]


def shown_name(spec: pb.JobSpec) -> bytes:
    return spec.name or spec.command[0].rpartition(b"/")[2][: limits.NAME_BYTES]


@lru_cache(maxsize=1024)  # A million waiting jobs share a few requests.
def _request(serialised: bytes) -> Request:
    wanted = pb.Resources.FromString(serialised)
    nodes = wanted.nodes if wanted.HasField("nodes") else 1
    cpus = wanted.cpus if wanted.HasField("cpus") else 1
    _check_range("nodes", nodes, 1, 1e9)
    _check_range("cpus", cpus, 1 / MILLI, 1e9)
    for field in ("memory", "gpu_memory", "fpgas", "cpu_units"):
        _check_range(field.replace("_", " "), getattr(wanted, field), 0, 2**62)
    if wanted.gpus:
        _check_range("gpus", wanted.gpus, 1 / MILLI, 1e9)
    if wanted.gpus > 1 and not wanted.gpus.is_integer():
        raise InputError(f"gpus is {wanted.gpus:g}; ask for a part of one GPU, or for whole GPUs")
    if wanted.gpu_memory and not wanted.gpus:
        raise InputError("GPU memory is asked for, but no GPU")
    if wanted.bitstream and not wanted.fpgas:
        raise InputError("a bitstream is given, but no FPGA is asked for")
    check_words("the bitstream's path", [wanted.bitstream.encode()], 4096)
    for field in ("models", "labels", "hosts"):
        _check_count(field, getattr(wanted, field), limits.CHOICES)
    check_names("a model, label or host", chain(wanted.models, wanted.hosts, *wanted.labels.items()))
    return Request(
        nodes=nodes,
        millicpus=round(cpus * MILLI),
        memory=wanted.memory,
        milligpus=round(wanted.gpus * MILLI),
        gpu_memory=wanted.gpu_memory,
        fpgas=wanted.fpgas,
        cpu_units=wanted.cpu_units,
        bitstream=wanted.bitstream or None,
        models=tuple(sorted(set(wanted.models))),
        labels=tuple(sorted(wanted.labels.items())),
        hosts=tuple(sorted(set(wanted.hosts))),
        device=wanted.device if wanted.HasField("device") else None,
    )


def _ranges(array: pb.Array) -> list[range]:
    return [range(part.first, part.last + 1, part.step or 1) for part in array.ranges]


def _check_array(array: pb.Array) -> None:
    if not array.ranges:
        raise InputError("an array needs at least one task")
    for part in array.ranges:
        if not 0 <= part.first <= part.last < 2**62 or part.step < 0:
            raise InputError(f"the array's indices {part.first}-{part.last} must rise, from 0 or more")
    _check_range("the array's throttle", array.throttle, 0, 2**31)
    if (tasks := sum(map(len, _ranges(array)))) > limits.ARRAY_TASKS:
        raise InputError(f"the array has {tasks:,} tasks; the limit is {limits.ARRAY_TASKS:,}")


def _check_count(what: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise InputError(f"the job has {len(items):,} {what}; the limit is {limit:,}")


def _check_range(what: str, value: float, least: float, most: float) -> None:
    if math.isnan(value) or value < least:
        raise InputError(f"{what} must be at least {least:g}, not {value:g}")
    if value > most:
        raise InputError(f"{what} must be at most {most:,.0f}, not {value:g}")
