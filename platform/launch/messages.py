"""What the scheduler asks of the machines, and what comes back."""

import signal
from typing import Annotated

from msgspec import Meta, Struct

from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.topology import Document
from duetto.platform.units import Bytes, Seconds


class Launch(Struct, frozen=True, gc=False):
    """Run one attempt. However often it is sent, it starts at most once."""

    job: int
    attempt: int
    request: Request
    shares: tuple[Share, ...]  # in order of rank
    command: tuple[bytes, ...]
    directory: bytes  # empty: the home directory on the node
    environment: dict[bytes, bytes]  # may be shared between launches; never changed
    variables: tuple[tuple[bytes, bytes], ...] = ()  # this job's own, such as its index in an array
    limit: float | None = None  # seconds from its real start
    grace: float = 10.0  # between SIGTERM and SIGKILL, at the limit
    umask: int = 0o022
    lane: tuple[int, int] | None = None  # begin after this job and attempt, and all sent to its lane before, have ended


class Member(Struct, frozen=True, gc=False):
    """The part of a launch that runs on one of its nodes."""

    launch: Launch
    rank: int = 0
    leader: str = ""  # the address of the node with rank 0

    @property
    def key(self) -> MemberKey:
        return self.launch.job, self.launch.attempt, self.rank

    @property
    def lane(self) -> tuple[int, int]:
        return self.launch.lane or (self.launch.job, self.launch.attempt)


class StopRequest(Struct, frozen=True, gc=False):
    """End an attempt and every process that it started. One that has not started never will."""

    job: int
    attempt: int
    outcome: Outcome = Outcome.CANCELLED  # reported unless the attempt had already ended
    grace: float = 10.0
    signal: int = signal.SIGTERM.value
    only_if_waiting: bool = False  # take it back from its lane; ignored once it has started


class AttemptResult(Struct, frozen=True, gc=False):
    """How an attempt ended. None of its processes is left, unless its node is out of reach."""

    job: int
    attempt: int
    outcome: Outcome
    exit_code: int | None = None  # 128 + the signal if one ended it; 126 or 127 if the command could not be run
    reason: str = ""  # for people; empty when the outcome and exit code say it all
    ran: bool = True  # false if it was stopped before it started
    started: float | None = None  # by the node's wall clock, where known
    seconds: float = 0.0  # by a monotonic clock
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    node_fault: bool = False  # the node is to blame, not the job


class NodeSettings(Document, frozen=True):
    """How every node runs jobs."""

    max_log_bytes: Bytes = Bytes(1024**3)  # for each attempt on each of its nodes
    pin_cpus: bool = True
    bitstream_command: tuple[str, ...] = ()  # words with {device} and {bitstream}; by default, XRT's own command
    lost_after: Seconds = Seconds(120)  # out of reach for this long, a node's attempts count as lost
    ray_share: Annotated[float, Meta(ge=0, le=1)] = 0.0  # of each node of a shared Ray cluster, to reserve and use
