"""What a worker and a supervisor tell each other, and write down.

A supervisor loads only the standard library, so these are plain dicts, and `marshal` carries them. Running jobs
outlive an upgrade, so the keys keep their names. Raise `FORMAT` with any change that the last release could not read.
"""

import marshal
from typing import Any, Literal, TypedDict

FORMAT = 2
HEADER_BYTES = 4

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


class ProcessSpec(TypedDict):
    """The worker's message that tells a supervisor what to run."""

    claim: StartRecord
    record: str
    log: str
    max_log_bytes: int
    setup: list[Setup]
    command: tuple[bytes, ...]
    directory: bytes
    environment: dict[bytes, bytes]
    umask: int
    memory: int
    cgroup: str | None
    limit: float | None
    grace: float


class StopMessage(TypedDict):
    """The worker's message that tells a supervisor to stop a member, if it is still running."""

    halt: MemberKey
    outcome: str
    signal: int
    grace: float


class ExitRecord(TypedDict, total=False):
    """What a supervisor sends and records at the end. These are fields of `messages.AttemptResult`."""

    outcome: str
    exit_code: int | None
    reason: str
    ran: bool
    started: float
    seconds: float
    cpu_seconds: float
    peak_memory: int
    node_fault: bool
    killed: bool  # Format 1 lacks it.


def encode(message: Any) -> bytes:
    return marshal.dumps(message)


def frame(message: object) -> bytes:
    body = encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body
