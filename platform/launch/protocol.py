"""What a worker and a supervisor tell each other, and write down.

A supervisor loads only the standard library, so these are plain dicts, and `marshal` carries them. Running jobs
outlive an upgrade, so the keys keep their names. Raise `FORMAT` with any change that the last release could not read.
"""

import marshal
from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 2
HEADER_BYTES = 4
PROGRESS_FILE = ".progress"  # in the job's private folder

MemberKey = tuple[int, int, int]
"""Job, attempt and rank: one attempt's processes on one of its nodes."""

SignalTarget = Literal["main", "commands", "all"]
"""Who gets a signal: the job's own command, the further commands that were started in the job, or every process."""


class Setup(TypedDict):
    """A command that must succeed before the job's own starts."""

    command: list[bytes]
    what: str
    mark: str  # a file that gets `content` once it has succeeded
    content: bytes


class StartRecord(TypedDict):
    """Written to the attempt's record before anything starts, so that nothing starts twice."""

    key: MemberKey
    supervisor: str
    lane: tuple[int, int]  # its prefetch queue
    cpus: dict[int, int]  # the CPUs that it is pinned to, with the thousandths that it takes of each
    # Format 1 lacks the rest.
    millicpus: NotRequired[int]  # what its cgroup holds it to, or 0
    gpus: NotRequired[list[str]]  # the UUIDs of its real GPUs
    variables: NotRequired[dict[str, str]]  # for the check after it


class Redirection(TypedDict):
    """A file of the user's choice, in place of some of a command's standard descriptors."""

    path: bytes
    flags: int
    descriptors: tuple[int, ...]


class WarningSpec(TypedDict):
    signal: int
    seconds: float  # before the limit
    target: SignalTarget


class ProcessSpec(TypedDict):
    """The worker's message that tells a supervisor what to run."""

    claim: StartRecord
    record: str
    log: str
    max_log_bytes: int
    setup: list[Setup]
    command: tuple[bytes, ...]  # If it is empty, the member runs nothing until it is stopped.
    redirections: list[Redirection]
    files: tuple[tuple[bytes, bytes], ...]
    copies: tuple[tuple[bytes, str], ...]
    directory: bytes
    environment: dict[bytes, bytes]
    umask: int
    memory: int
    cgroup: str | None
    limit: float | None
    limit_signal: int
    warning: WarningSpec | None
    grace: float


class StopMessage(TypedDict):
    """The worker's message that tells a supervisor to stop a member, if it is still running."""

    halt: MemberKey
    outcome: str
    signal: int
    grace: float
    target: SignalTarget


class SignalMessage(TypedDict):
    signal_for: MemberKey
    signal: int
    target: SignalTarget


class LimitMessage(TypedDict):
    limit_for: MemberKey
    limit: float | None


class StartMessage(TypedDict):
    """Start a further command in a member."""

    start_in: MemberKey
    command: tuple[bytes, ...]
    replaces_command: bool
    stdin: int  # The descriptor travels beside the message, and gets another number when it arrives.


class Status(TypedDict):
    """What a supervisor says now and then about a running member. Unlike an `ExitRecord`, it has no outcome."""

    progress: tuple[float, float] | None  # the part that is done, and when the job wrote that
    usage: tuple[float, int] | None  # CPU seconds and peak memory


class ExitRecord(TypedDict, total=False):
    """What a supervisor sends and records at the end. All but `progress` are fields of `messages.AttemptResult`."""

    outcome: str
    exit_code: int | None
    reason: str
    ran: bool
    started: float
    seconds: float
    cpu_seconds: float
    peak_memory: int
    node_fault: bool
    # Format 1 lacks the rest.
    killed: bool
    progress: tuple[float, float] | None


def encode(message: Any) -> bytes:
    return marshal.dumps(message)


def frame(message: object) -> bytes:
    body = encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body
