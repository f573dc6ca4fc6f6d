"""Checks a submitted `JobSpec`."""

import codecs
import math
import os
import signal
from collections.abc import Collection, Iterable, Sized
from itertools import chain

from duetto.platform.api import limits
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.output_paths import check_path
from duetto.platform.core.jobs import JobState
from duetto.platform.errors import InputError
from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.units import format_size

STATES: dict[int, JobState] = {number: JobState(name.lower()) for name, number in pb.State.items() if number}
DEFAULT_GRACE = 10.0
DEFAULT_WARNING = 60.0
SCRIPT = "script"  # the name of the file that holds a job's script
_NOT_STOP_SIGNALS = {signal.Signals[f"SIG{name}"] for name in ("KILL", "STOP", "CONT", "TSTP", "TTIN", "TTOU", "CHLD")}
_POINTER_BYTES = 8
_LATEST_TIME = 1e11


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
    check_count("speeds", spec.speeds, limits.CHOICES)
    check_count("dependencies", spec.after, limits.DEPENDENCIES)
    if sum(len(text.encode()) for text in chain(*spec.metadata.items())) > limits.METADATA_BYTES:
        raise InputError(f"the metadata is larger than the limit of {format_size(limits.METADATA_BYTES)}")
    for field, least in (("time_limit", 1e-3), ("estimate", 1e-6), ("retry_delay", 0), ("grace", 0), ("delay", 0)):
        if spec.HasField(field):  # type: ignore[arg-type]
            check_range(f"the {field.replace('_', ' ')}, in seconds,", getattr(spec, field), least, limits.LONGEST)
    check_range("retries", spec.retries, 0, limits.RETRIES)
    for model, speed in spec.speeds.items():
        check_range(f"the speed on {model}", speed, 0, 1e9)
    if any(dependency.on not in pb.Dependency.Condition.values() for dependency in spec.after):
        raise InputError("a dependency has an unknown condition")
    if spec.HasField("array"):
        check_array(spec.array)
    if 0 < spec.resources.memory < limits.LEAST_MEMORY:
        amount = spec.resources.memory
        raise InputError(
            f"no process can start in {amount:,} bytes of memory; a bare number is bytes, "
            f"so give a unit (K, M, G or T), as in {amount}M"
        )
    if spec.HasField("not_before"):
        check_range("the earliest start, as a Unix time,", spec.not_before, 0, _LATEST_TIME)
    _check_signals(spec)
    _check_paths(spec)
    if spec.script or spec.files:
        _check_stored_files(spec)
    if spec.HasField("ray"):
        check_range("the most jobs that its Ray cluster may add", spec.ray.max_jobs, 0, limits.BATCH)
    if spec.HasField("notify"):
        check_count("destinations", spec.notify.destinations, limits.DESTINATIONS)
        check_names("a destination or an event", [*spec.notify.destinations, *spec.notify.events])


def check_startable(spec: pb.JobSpec, inherited: Collection[bytes]) -> None:
    """The kernel has one limit for a process's arguments and environment together, and counts a pointer to each."""
    parts = (spec.command, spec.environment, inherited)
    size = sum(sum(map(len, words)) + len(words) * (1 + _POINTER_BYTES) for words in parts) + len(spec.directory)
    if size > limits.START_BYTES:
        raise InputError(
            f"the command and its environment take {size:,} bytes, and no process can start with more than "
            f"{limits.START_BYTES:,}; pass the rest in a file"
        )


def check_signal(number: int, target: int) -> None:
    if not 0 < number <= signal.SIGRTMAX:
        raise InputError(f"there is no signal {number}")
    if target not in pb.SignalTarget.values():
        raise InputError("the processes that are to get the signal are of an unknown kind")


def _check_signals(spec: pb.JobSpec) -> None:
    if spec.stop_signal:
        _check_stop_signal(spec)
    if spec.stop_to:
        check_signal(signal.SIGTERM, spec.stop_to)
    if spec.requeue_at_limit and not spec.resumable:
        raise InputError("only a resumable job can be queued again at its limit; any other would never finish")
    if spec.HasField("warning"):
        if not spec.warning.signal:
            raise InputError("a warning before the limit needs a signal, such as USR1")
        check_signal(spec.warning.signal, spec.warning.to)
        check_range("the time from the warning to the limit, in seconds,", spec.warning.before, 0, limits.LONGEST)


def _check_paths(spec: pb.JobSpec) -> None:
    for path in filter(None, (spec.output, spec.error, spec.input)):
        check_words("a file's path", [path], limits.PATH_BYTES)
        check_path(path)
    if spec.image or spec.snapshot or spec.uploads:
        check_words("the image's name", [spec.image], limits.PATH_BYTES)
        check_count("uploads", spec.uploads, limits.FILES)
        check_names("an upload's name", [spec.snapshot, *spec.uploads])


def _check_stored_files(spec: pb.JobSpec) -> None:
    if spec.script and not spec.script.startswith(b"#!"):
        mark = ", and not with a byte-order mark" if spec.script.startswith(codecs.BOM_UTF8) else ""
        raise InputError(f"the script must begin with #! and its interpreter, as in #!/bin/sh{mark}")
    if spec.script.partition(b"\n")[0].endswith(b"\r"):
        raise InputError("the script has Windows line endings, so it cannot run; convert it, as with dos2unix")
    check_count("files", spec.files, limits.FILES)
    for name in spec.files:
        if name in ("", ".", "..") or "/" in name or "\0" in name or len(name.encode()) > limits.FILE_NAME_BYTES:
            raise InputError(f"{name!r:.100} cannot name a stored file; give a plain name, with no folder")
        if name == SCRIPT and spec.script:
            raise InputError(f"the job's script is stored as {SCRIPT!r}, so no other file can have that name")
    if len(spec.script) + sum(map(len, spec.files.values())) > limits.FILES_BYTES:
        raise InputError(f"the script and files are larger than the limit of {format_size(limits.FILES_BYTES)}")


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


def node_names(ranges: Collection[str]) -> list[str]:
    """The nodes that names and ranges such as `gpu-[01-08]` stand for, each once."""
    if not ranges:
        return []
    text = ",".join(ranges)
    if len(text) > limits.COMMAND_BYTES:
        raise InputError(f"the list of nodes is longer than the limit of {format_size(limits.COMMAND_BYTES)}")
    names = expand_hosts(text) if "[" in text or "]" in text else [name.strip() for name in text.split(",")]
    if not names or not all(names):
        raise InputError(f"{text!r:.100} has an empty name among its nodes")
    check_names("a node's name", names)
    return [*dict.fromkeys(names)]


def array_indices(array: pb.Array) -> list[int]:
    return sorted(set(chain(*_ranges(array))))


def is_workflow_task(spec: pb.JobSpec) -> bool:
    return any(variable.startswith(b"DUETTO_WORKFLOW_ID=") for variable in spec.environment)


def shown_name(spec: pb.JobSpec) -> bytes:
    return spec.name or spec.command[0].rpartition(b"/")[2][: limits.NAME_BYTES]


def _ranges(array: pb.Array) -> list[range]:
    return [range(part.first, part.last + 1, part.step or 1) for part in array.ranges]


def check_array(array: pb.Array) -> None:
    if not array.ranges:
        raise InputError("an array needs at least one task")
    for part in array.ranges:
        if not 0 <= part.first <= part.last < 2**62 or part.step < 0:
            raise InputError(f"the array's indices {part.first}-{part.last} must rise, from 0 or more")
    check_range("the array's throttle", array.throttle, 0, 2**31)
    if (tasks := sum(map(len, _ranges(array)))) > limits.ARRAY_TASKS:
        raise InputError(f"the array has {tasks:,} tasks; the limit is {limits.ARRAY_TASKS:,}")


def check_count(what: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise InputError(f"the job has {len(items):,} {what}; the limit is {limit:,}")


def check_range(what: str, value: float, least: float, most: float) -> None:
    if math.isnan(value) or value < least:
        raise InputError(f"{what} must be at least {least:g}, not {value:g}")
    if value > most:
        raise InputError(f"{what} must be at most {most:,.0f}, not {value:g}")
