"""What the scheduler asks of the machines, and what comes back."""

import signal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.launch.protocol import MemberKey, SignalTarget
from duetto.platform.topology import Document
from duetto.platform.units import Bytes, Seconds

INTERRUPTIONS = (Outcome.STOPPED, Outcome.PREEMPTED)
"""The outcomes for which a job gets its stop signal, and after which it runs again."""

JOB_FOLDER = b"$DUETTO_JOB_DIR/"
"""With the name of a file in the job's folder after it, a word of the command or a variable's value is that path."""

CERTIFICATES_VARIABLE = "DUETTO_TLS_CERTIFICATES"
"""Carries the service's certificates to the nodes. A job gets them as a file, which `DUETTO_TLS_CA` names."""

RunAs = Literal["service", "submitter"]


class LimitWarning(Struct, frozen=True, gc=False):
    """A signal that an attempt gets once, some time before its limit."""

    signal: int
    seconds: float
    target: SignalTarget = "main"


class Launch(Struct, frozen=True, gc=False):
    """Run one attempt. However often it is sent, it starts at most once."""

    job: int
    attempt: int
    request: Request
    shares: tuple[Share, ...]  # in order of rank
    command: tuple[bytes, ...]
    directory: bytes  # If it is empty, the job runs in the home directory on its node.
    environment: dict[bytes, bytes]  # Launches may share it, so it is never changed.
    variables: tuple[tuple[bytes, bytes], ...] = ()  # this job's own, such as its index in an array
    limit: float | None = None  # seconds from its real start
    grace: float = 10.0  # seconds between a signal to end and SIGKILL
    umask: int = 0o022
    # A prefetch queue is named after the job and attempt that opened it. Its attempts run one after another.
    prefetch_queue: tuple[int, int] | None = None
    stop_signal: int = signal.SIGTERM.value
    user: str = ""  # the job's owner
    # The files for standard output and error, one for each rank. Without them, both go to Duetto's log.
    outputs: tuple[bytes, ...] = ()
    errors: tuple[bytes, ...] = ()  # Without these, errors go where the output goes.
    append: bool = False
    input: bytes = b""
    files: tuple[tuple[bytes, bytes], ...] = ()  # the names and contents of files for the job's private folder
    first_node_only: bool = False  # If so, the other members run no command, and stay until they are stopped.
    warning: LimitWarning | None = None
    limit_signal: int = signal.SIGTERM.value
    interactive: bool = False
    image: str = ""
    snapshot: str = ""
    uploads: tuple[str, ...] = ()


class Member(Struct, frozen=True, gc=False):
    """The part of a launch that runs on one of its nodes."""

    launch: Launch
    rank: int = 0
    leader: str = ""  # the address of the node with rank 0
    copies: tuple[tuple[bytes, str], ...] = ()  # names in the job's folder, and the service's files to copy there

    @property
    def key(self) -> MemberKey:
        return self.launch.job, self.launch.attempt, self.rank

    @property
    def prefetch_queue(self) -> tuple[int, int]:
        return self.launch.prefetch_queue or (self.launch.job, self.launch.attempt)


class StopRequest(Struct, frozen=True, gc=False):
    """End an attempt and every process that it started. One that has not started never will."""

    job: int
    attempt: int
    outcome: Outcome = Outcome.CANCELLED  # This is reported, unless the attempt had already ended.
    grace: float = 10.0
    signal: int = signal.SIGTERM.value
    only_if_waiting: bool = False  # If so, an attempt that has started is left alone.
    target: SignalTarget = "all"  # SIGKILL, after the grace period, always goes to all.


class LimitChange(Struct, frozen=True, gc=False):
    """Give an attempt another time limit."""

    job: int
    attempt: int
    limit: float | None  # seconds from its real start


class SignalRequest(Struct, frozen=True, gc=False):
    """Send a signal to an attempt, if it is running."""

    job: int
    attempt: int
    signal: int
    target: SignalTarget = "main"


class UsageReport(Struct, frozen=True, gc=False):
    """What a running attempt has used so far."""

    job: int
    attempt: int
    cpu_seconds: float
    peak_memory: int
    gpu_utilization: float | None = None


class ProgressReport(Struct, frozen=True, gc=False):
    """The latest that an attempt has said about its progress."""

    job: int
    attempt: int
    done: float  # from 0 to 1
    age: float = 0.0  # Seconds since the job wrote it. An age needs no agreement between the machines' clocks.


class AttemptResult(Struct, frozen=True, gc=False):
    """How an attempt ended. None of its processes is left, unless its node is out of reach."""

    job: int
    attempt: int
    outcome: Outcome
    exit_code: int | None = None  # 128 + the signal if one ended it; 126 or 127 if the command could not be run
    reason: str = ""  # It is empty when the outcome and the exit code say it all.
    ran: bool = True  # It is false if the attempt was stopped before it started.
    started: float | None = None  # by the node's wall clock, where known
    seconds: float = 0.0  # by a monotonic clock
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    node_fault: bool = False  # The node is to blame, not the job.
    killed: bool = False  # Some of its processes had to be ended with SIGKILL.
    gpu_utilization: float | None = None  # from 0 to 1: the mean over its GPUs and its run, where they report it
    failed_checks: tuple[tuple[str, str], ...] = ()  # the nodes to drain, each with the reason


class NodeSettings(Document, frozen=True):
    """How every node runs jobs."""

    # The most that one attempt's log holds on each node. Past it, only the last 64 KiB are kept.
    max_log_bytes: Bytes = Bytes(1024**3)
    pin_cpus: bool = True  # Whether each job is held to CPUs of its own.
    # The command that loads a bitstream, as a list of words with {device} and {bitstream}. By default it is XRT's.
    bitstream_command: tuple[str, ...] = ()
    lost_after: Seconds = Seconds(120)  # When a node has been out of reach for this long, its attempts are lost.
    # The part of each node of an existing Ray cluster to reserve and use. With 0, Duetto reserves nothing and uses all.
    ray_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # Where each job gets its private folder under `run_as=submitter`. All users must be able to write and run there.
    job_folders: Annotated[str, Meta(pattern="^/")] = "/tmp"
    # A command, as a list of words, that runs before each job. If it fails, the node is drained and the job requeued.
    check_before: tuple[str, ...] = ()
    check_after: tuple[str, ...] = ()  # A command that runs after each job. If it fails, the node is drained.
    check_limit: Seconds = Seconds(60)  # A check that takes longer has failed.
    run_as: RunAs = "service"  # Duetto copies this from the setting of the same name at the top level.
