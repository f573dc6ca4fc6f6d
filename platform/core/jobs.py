"""Jobs, their attempts and what an attempt is given: all that the core and policies know about work."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal

from msgspec import Struct, structs

from duetto.platform.topology import DeviceKind
from duetto.platform.units import MILLI

_LEAST_LIMIT = 1e-3  # a limit of 0 could be taken for none


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"


class Outcome(StrEnum):
    """How one attempt ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    PREEMPTED = "preempted"
    STOPPED = "stopped"  # by the policy; the job keeps its work and waits for its next run
    REQUEUED = "requeued"  # put back in the queue on request
    LOST = "lost"
    RETURNED = "returned"  # taken back from a worker before it began; its number is used again


def worst_state(states: Iterable[JobState]) -> JobState:
    """The final state of an array whose tasks ended in these states."""
    order = (JobState.SUCCEEDED, JobState.TIMED_OUT, JobState.FAILED, JobState.CANCELLED)
    return max(states, key=order.index, default=JobState.SUCCEEDED)


class Request(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What a job needs on each of its nodes. Jobs with equal requests have the same shape."""

    nodes: int = 1  # a job on more than one is a gang, which starts on all or none
    millicpus: int = MILLI  # thousandths of a CPU
    memory: int = 0  # bytes
    milligpus: int = 0  # part of one GPU below 1000, otherwise whole GPUs
    gpu_memory: int = 0  # bytes on each GPU
    fpgas: int = 0  # whole FPGAs
    cpu_units: int = 0  # whole `cpu` devices, such as a board's big cores
    bitstream: str | None = None  # what its FPGAs must have loaded
    models: tuple[str, ...] = ()  # acceptable models of its main device; empty means any
    labels: tuple[tuple[str, str], ...] = ()  # names and values that each node must have
    hosts: tuple[str, ...] = ()  # acceptable nodes; empty means any
    device: int | None = None  # the number of a main device to prefer, if it is free
    # If there are any, each attempt holds one of these. The first is this request, which the core's rules go by.
    alternatives: tuple["Request", ...] = ()
    excluded_hosts: tuple[str, ...] = ()  # nodes that it must not use
    exclusive: bool = False  # no other job may share its nodes
    # The core sets this on a waiting job that could still be running at this time, when some maintenance begins.
    # The job then has a shape of its own, so it does not hide shorter jobs from a policy.
    runs_past: float | None = None
    npus: int = 0  # whole NPUs; a job that has them has no other device

    @property
    def kind(self) -> DeviceKind:
        """The kind of the main device, which sets the job's speed."""
        return "gpu" if self.milligpus else "fpga" if self.fpgas else "npu" if self.npus else "cpu"

    @property
    def amount(self) -> int:
        """Thousandths of its main device, per node."""
        return self.milligpus or (self.fpgas or self.cpu_units or self.npus) * MILLI or self.millicpus

    @property
    def size(self) -> int:
        """Thousandths of its main device, over all its nodes."""
        return (self.milligpus or (self.fpgas or self.cpu_units or self.npus) * MILLI or self.millicpus) * self.nodes

    @property
    def totals(self) -> tuple[int, int, int, int]:
        """Over all its nodes: thousandths of a CPU, bytes, thousandths of a GPU and thousandths of an FPGA."""
        nodes = self.nodes
        return nodes * self.millicpus, nodes * self.memory, nodes * self.milligpus, nodes * self.fpgas * MILLI

    def is_met_by(self, share: "Share") -> bool:
        """Whether the share has as many devices of each kind as are asked for."""
        devices = (-(-self.milligpus // MILLI), self.fpgas, self.cpu_units, self.npus)
        return devices == (len(share.gpus), len(share.fpgas), len(share.cpu_units), len(share.npus))


class Dependency(Struct, frozen=True):
    """On how a job ends, on its `start`, or, between two arrays, on the success of each corresponding `task`."""

    job: int
    on: Literal["success", "failure", "any", "start", "task"] = "success"
    offset: int = 0  # for `task`: the position of the corresponding task in its array, less that of the waiting one


class Job(Struct, gc=False, omit_defaults=True):
    """What a scheduler can know about a job. Its true run time is never here."""

    id: int  # rises in order of submission
    request: Request  # what it needs on each node
    submitted: float  # seconds on the clock of `View.now`
    user: str = ""  # its owner
    name: str = ""  # jobs with the same name are expected to take similar times
    program: str = ""  # a short key for the command, so that estimates can recognise a rerun
    priority: int = 0  # higher goes first
    limit: float | None = None  # the most seconds for which it may run
    estimate: float | None = None  # the seconds that the submitter expects at speed 1
    speeds: tuple[tuple[str, float], ...] = ()  # known speed by device model; 0 means that it cannot run there
    after: tuple[Dependency, ...] = ()  # all must be met before it may start
    retries: int = 0  # further attempts after failures
    retry_delay: float = 0.0  # seconds before the first retry; it doubles with each one
    preemptible: bool = False  # the core may stop it for a more urgent job
    held: bool = False  # it does not start until it is released
    tasks: int = 0  # above 0, this is an array, and its tasks have the ids id + 1 to id + tasks
    throttle: int = 0  # the most tasks of the array that may be under way at once; 0 means any number
    array: int | None = None  # the array that this job is a task of
    resumable: bool = False  # it keeps its work when it is stopped, so a policy may stop it and run it again
    restart: float = 0.0  # seconds that each later run is said to take before its work goes on
    earliest_start: float | None = None  # it does not start before this time
    singleton: bool = False  # it waits until all earlier jobs with its user and name have ended
    renewable: bool = False  # it is resumable, and goes back in the queue when it reaches its limit
    retry_lost_only: bool = False  # its retries are only for attempts that are lost with their node

    @property
    def told(self) -> float | None:
        """Its run time at speed 1, as far as the submitter has said: the estimate, or else the limit."""
        return self.limit if self.estimate is None else self.estimate

    def speed_on(self, model: str, default: float) -> float:
        for each, speed in self.speeds:
            if each == model:
                return speed
        return default

    def taking(self, request: Request | None) -> "Job":
        """The job as it runs with this one of its request's alternatives, or else with the first."""
        if not (alternatives := self.request.alternatives):
            return self
        return structs.replace(self, request=request if request in alternatives else alternatives[0])

    def holding(self, share: "Share") -> "Job":
        """The job as it runs with the alternative for which it was given this share."""
        return self.taking(next((each for each in self.request.alternatives if each.is_met_by(share)), None))

    def task(self, task_id: int) -> "Job":
        """One task of this array."""
        position = task_id - self.id
        after = tuple(Dependency(each.job + position + each.offset) for each in self.after if each.on == "task")
        return structs.replace(
            self,
            id=task_id,
            tasks=0,
            throttle=0,
            after=after,
            held=False,
            array=self.id,
            earliest_start=None,
            singleton=False,
        )

    def running_past(self, time: float | None) -> "Job":
        """The job with this `Request.runs_past`."""
        if self.request.runs_past == time:
            return self
        return structs.replace(self, request=structs.replace(self.request, runs_past=time))


class Share(Struct, frozen=True, gc=False, omit_defaults=True):
    """What an attempt holds on one node. Devices are numbered from 0 within their kind."""

    node: str
    model: str  # of the main device
    gpus: tuple[int, ...] = ()
    fpgas: tuple[int, ...] = ()
    cpu_units: tuple[int, ...] = ()
    npus: tuple[int, ...] = ()


class Run(Struct, frozen=True, gc=False):
    """One attempt at a job."""

    job: Job  # with the request that this attempt holds
    attempt: int  # counts from 1
    started: float  # seconds on the clock of `View.now`
    sites: tuple[int, ...]  # an index into `View.sites` for each of its nodes
    shares: tuple[Share, ...]  # the devices that it holds on each of those nodes
    setup: float = 0.0  # seconds that loading its bitstream is expected to take, before its work begins
    resumed: bool = False  # it goes on from an earlier run, so its length is not the job's
    used: float = 0.0  # seconds of the job's time limit that earlier runs took

    @property
    def restart(self) -> float:
        """Seconds that it is said to take before its work goes on. They do not count against the job's limit."""
        return self.job.restart if self.resumed else 0.0

    @property
    def limit(self) -> float | None:
        """The longest that this run may take."""
        limit = self.job.limit
        return limit if limit is None or not self.resumed else max(limit - self.used, _LEAST_LIMIT) + self.job.restart
