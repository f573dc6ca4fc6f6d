"""What `Client` returns: plain, read-only records. duetto.proto describes their fields."""

import os
from typing import Any, Literal, NamedTuple

from google.protobuf.message import Message

from duetto.platform.api.generated import duetto_pb2 as pb

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "timed_out"]
STATES: dict[int, Any] = {number: name.lower() for name, number in pb.State.items() if number}


class NodeShare(NamedTuple):
    """What an attempt holds on one node."""

    node: str
    model: str
    gpus: tuple[int, ...]
    fpgas: tuple[int, ...]
    cpu_units: tuple[int, ...]
    emulated: bool
    speed: float
    npus: tuple[int, ...] = ()


class AttemptStatus(NamedTuple):
    number: int
    started: float
    ended: float | None
    outcome: str
    exit_code: int | None
    reason: str
    allocation: tuple[NodeShare, ...]
    progress: float | None = None
    reports: int = 0
    restart: float | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpu_utilization: float | None = None


class JobStatus:
    """One job, as it was when asked. Fields are decoded on use, so that long lists are cheap."""

    __slots__ = ("_job",)

    id: int
    exit_code: int | None
    attempts: int
    user: str
    priority: int
    held: bool
    reason: str
    submitted: float
    started: float | None
    ended: float | None
    time_limit: float | None
    estimate: float | None
    speeds: dict[str, float]
    resources: dict[str, Any]
    tag: str
    array_id: int | None
    array_index: int | None
    tasks: dict[str, int]
    progress: float | None
    expected_end: float | None
    resumable: bool
    preemptible: bool
    stops: int
    not_stoppable: str
    eligible: float | None
    program: str
    name: str
    command: list[str]
    directory: str
    metadata: dict[str, str]
    not_before: float | None
    after: list[dict[str, Any]]
    singleton: bool
    retries: int
    retry_lost_only: bool
    requeue_at_limit: bool
    first_node_only: bool
    interactive: bool
    ray: dict[str, Any] | None
    array_throttle: int
    submitted_by: int | None
    waiting_for: str
    gpu_idle_since: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    gpu_utilization: float | None
    output: str
    error: str
    image: str
    snapshot: str

    def __init__(self, job: pb.Job) -> None:
        self._job = job

    def __getattr__(self, name: str) -> Any:
        if name not in pb.Job.DESCRIPTOR.fields_by_name:
            raise AttributeError(f"a job's status has no {name!r}")
        return _field(self._job, pb.Job.DESCRIPTOR.fields_by_name[name])

    @property
    def state(self) -> State:
        state: State = STATES[self._job.state]
        return state

    @property
    def done(self) -> bool:
        return self._job.state > pb.RUNNING

    @property
    def allocation(self) -> tuple[NodeShare, ...]:
        return _shares(self._job.allocation)

    @property
    def history(self) -> tuple[AttemptStatus, ...]:
        """Every attempt. `Client.status` fills it, and so does `Client.jobs` with `history=True`."""
        return tuple(
            AttemptStatus(**{**as_dict(attempt), "allocation": _shares(attempt.allocation)})
            for attempt in self._job.history
        )

    def as_dict(self) -> dict[str, Any]:
        """What `duetto status --json` prints."""
        return as_dict(self._job)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobStatus) and self._job == other._job

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._job.SerializeToString(),)

    def __repr__(self) -> str:
        return f"JobStatus(id={self.id}, name={self.name!r}, state={self.state!r}, exit_code={self.exit_code})"


def as_dict(message: Message) -> dict[str, Any]:
    """A message as JSON data: every field present, missing ones as None, and bytes as text like `os.fsdecode`'s."""
    return {field.name: _field(message, field) for field in message.DESCRIPTOR.fields}


def _field(message: Message, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.enum_type:
        return field.enum_type.values_by_number[getattr(message, field.name)].name.lower()
    return _plain(getattr(message, field.name))


def _plain(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return os.fsdecode(value)
    if isinstance(value, Message):
        return as_dict(value)
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in sorted(value.items())}
    return [_plain(item) for item in value]


def _shares(allocation: Any) -> tuple[NodeShare, ...]:
    return tuple(
        NodeShare(
            s.node, s.model, tuple(s.gpus), tuple(s.fpgas), tuple(s.cpu_units), s.emulated, s.speed, tuple(s.npus)
        )
        for s in allocation
    )


def _unpickle(data: bytes) -> JobStatus:
    return JobStatus(pb.Job.FromString(data))
