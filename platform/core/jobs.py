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
    LOST = "lost"
    RETURNED = "returned"  # sent to a worker in advance, and taken back unbegun; its number is used again


def worst_state(states: Iterable[JobState]) -> JobState:
    """The final state of an array whose tasks ended in these states."""
    order = (JobState.SUCCEEDED, JobState.TIMED_OUT, JobState.FAILED, JobState.CANCELLED)
    return max(states, key=order.index, default=JobState.SUCCEEDED)


class Request(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What a job needs on each of its nodes. Jobs with equal requests have the same shape."""

    nodes: int = 1
    millicpus: int = MILLI
    memory: int = 0
    milligpus: int = 0  # part of one GPU below 1000, otherwise whole GPUs
    gpu_memory: int = 0  # of each GPU
    fpgas: int = 0
    cpu_units: int = 0  # whole `cpu` devices, such as a board's big cores
    bitstream: str | None = None
    models: tuple[str, ...] = ()  # acceptable models of its main device; empty means any
    labels: tuple[tuple[str, str], ...] = ()
    hosts: tuple[str, ...] = ()  # acceptable nodes; empty means any
    device: int | None = None  # the number of a main device to prefer, if it is free
    # If there are any, each attempt holds one of these. The first is this request, which the core's rules go by.
    alternatives: tuple["Request", ...] = ()

    @property
    def kind(self) -> DeviceKind:
        """The kind of the main device, which sets the job's speed."""
        return "gpu" if self.milligpus else "fpga" if self.fpgas else "cpu"

    @property
    def amount(self) -> int:
        """Thousandths of its main device, per node."""
        return self.milligpus or (self.fpgas or self.cpu_units) * MILLI or self.millicpus

    @property
    def size(self) -> int:
        """Thousandths of its main device, over all its nodes."""
        return (self.milligpus or (self.fpgas or self.cpu_units) * MILLI or self.millicpus) * self.nodes

    @property
    def totals(self) -> tuple[int, int, int, int]:
        """Over all its nodes: thousandths of a CPU, bytes, thousandths of a GPU and thousandths of an FPGA."""
        nodes = self.nodes
        return nodes * self.millicpus, nodes * self.memory, nodes * self.milligpus, nodes * self.fpgas * MILLI

    def is_met_by(self, share: "Share") -> bool:
        """Whether the share has as many devices of each kind as are asked for."""
        devices = (-(-self.milligpus // MILLI), self.fpgas, self.cpu_units)
        return devices == (len(share.gpus), len(share.fpgas), len(share.cpu_units))


class Dependency(Struct, frozen=True):
    job: int
    on: Literal["success", "failure", "any"] = "success"


class Job(Struct, gc=False, omit_defaults=True):
    """What a scheduler can know about a job. Its true run time is never here."""

    id: int  # rises in order of submission
    request: Request
    submitted: float
    user: str = ""
    name: str = ""
    program: str = ""  # a short key for the command, so that estimates can recognise a rerun
    priority: int = 0
    limit: float | None = None
    estimate: float | None = None  # what the submitter expects at speed 1
    speeds: tuple[tuple[str, float], ...] = ()  # known speed by device model; 0 means that it cannot run there
    after: tuple[Dependency, ...] = ()
    retries: int = 0
    retry_delay: float = 0.0  # doubles with each retry
    preemptible: bool = False
    held: bool = False
    tasks: int = 0  # above 0, this is an array, and its tasks have the ids id + 1 to id + tasks
    throttle: int = 0  # the most tasks of the array that may be under way at once; 0 means any number
    array: int | None = None  # the array that this job is a task of
    resumable: bool = False  # it keeps its work when it is stopped, so a policy may stop it and run it again
    restart: float = 0.0  # seconds that each later run is said to take before its work goes on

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
        return structs.replace(self, id=task_id, tasks=0, throttle=0, after=(), held=False, array=self.id)


class Share(Struct, frozen=True, gc=False, omit_defaults=True):
    """What an attempt holds on one node. Devices are numbered from 0 within their kind."""

    node: str
    model: str  # of the main device
    gpus: tuple[int, ...] = ()
    fpgas: tuple[int, ...] = ()
    cpu_units: tuple[int, ...] = ()


class Run(Struct, frozen=True, gc=False):
    """One attempt at a job."""

    job: Job
    attempt: int  # from 1
    started: float
    sites: tuple[int, ...]  # one for each of its nodes
    shares: tuple[Share, ...]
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
