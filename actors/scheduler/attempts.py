"""Converts between the core's runs, the store's attempts and the workers' launches."""

import os
import signal
from collections.abc import Mapping
from functools import lru_cache

import msgspec
from google.protobuf.message import DecodeError

from duetto.actors.http.uploads import uploads_of
from duetto.actors.job_ray.commands import with_ray_cluster
from duetto.actors.scheduler.job_tokens import JobTokens
from duetto.platform.api.core_jobs import as_run
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.output_paths import expand_path
from duetto.platform.api.specs import DEFAULT_GRACE, DEFAULT_WARNING, SCRIPT, shown_name
from duetto.platform.core.events import AttemptKey
from duetto.platform.core.jobs import Outcome, Run, Share
from duetto.platform.errors import DuettoError
from duetto.platform.launch.messages import INTERRUPTIONS, JOB_FOLDER, Launch, LimitWarning, StopRequest
from duetto.platform.launch.protocol import SignalTarget
from duetto.platform.store.queries import JobRow
from duetto.platform.topology import DeviceGroup, Node

_TARGETS: dict[int, SignalTarget] = {pb.MAIN: "main", pb.COMMANDS: "commands", pb.ALL: "all"}


@lru_cache(maxsize=64)
def parse_spec(serialised: bytes) -> pb.JobSpec:
    """Callers share the message, so they must not change it."""
    try:
        return pb.JobSpec.FromString(serialised)
    except DecodeError as error:
        raise DuettoError("a job's record in the store is damaged; restart the service to have it repaired") from error


def stop_request(row: JobRow, attempt: int, outcome: Outcome) -> StopRequest:
    spec = parse_spec(row.spec)
    if outcome in INTERRUPTIONS:
        target = signal_target(spec.stop_to, "all")
        return StopRequest(row.id, attempt, outcome, _grace(spec), _stop_signal(spec), target=target)
    return StopRequest(row.id, attempt, outcome, _grace(spec), only_if_waiting=outcome is Outcome.RETURNED)


def signal_target(target: int, usual: SignalTarget) -> SignalTarget:
    return _TARGETS.get(target, usual)


def file_path(pattern: bytes, row: JobRow, attempt: int, rank: int, node: str) -> bytes:
    """The path of one member's output or input, with its placeholders filled in."""
    numbers = {"id": row.id, "array": row.parent or row.id, "index": row.array_index or 0}
    texts = {"node": node.encode(), "name": row.name, "user": row.user.encode()}
    return expand_path(pattern, {**numbers, "rank": rank, "attempt": attempt, **texts})


def launch_of(
    row: JobRow, run: Run, environment: dict[bytes, bytes], prefetch_queue: AttemptKey | None, tokens: JobTokens | None
) -> Launch:
    spec = parse_spec(row.spec)
    variables = [(b"DUETTO_TOKEN", tokens.token(run).encode())] if tokens else []
    variables += [variable.partition(b"=")[::2] for variable in spec.environment]
    variables += [(b"DUETTO_JOB_NAME", shown_name(spec).replace(b"\0", b"")), (b"DUETTO_USER", row.user.encode())]
    if row.parent and row.array_index is not None:
        variables += [(b"DUETTO_ARRAY_ID", b"%d" % row.parent), (b"DUETTO_ARRAY_INDEX", b"%d" % row.array_index)]
    command = tuple(as_run(spec, run.shares[0]).command)
    files = [(name.encode(), content) for name, content in sorted(spec.files.items())] if spec.files else []
    if spec.script:
        command = (JOB_FOLDER + SCRIPT.encode(), *command[1:])
        files.append((SCRIPT.encode(), spec.script))
    if spec.HasField("ray"):
        command = with_ray_cluster(command)
    return Launch(
        job=row.id,
        attempt=run.attempt,
        request=run.job.request,
        shares=run.shares,
        command=command,
        directory=spec.directory,
        environment=environment,
        variables=tuple(variables),
        limit=run.limit,
        grace=_grace(spec),
        umask=row.umask,
        prefetch_queue=prefetch_queue,
        stop_signal=_stop_signal(spec),
        user=row.user,
        outputs=_paths(spec.output, row, run),
        errors=_paths(spec.error, row, run),
        append=spec.append,
        input=_paths(spec.input, row, run)[0] if spec.input else b"",
        files=tuple(files),
        first_node_only=spec.interactive or (spec.first_node_only and not spec.HasField("ray")),
        interactive=spec.interactive,
        image=os.fsdecode(spec.image),
        snapshot=spec.snapshot,
        uploads=uploads_of(spec),
        warning=_warning(spec.warning) if spec.HasField("warning") else None,
        limit_signal=_stop_signal(spec) if spec.requeue_at_limit else signal.SIGTERM.value,
    )


def encode_allocation(run: Run, nodes: Mapping[str, Node]) -> str:
    """The run's shares, with what was known of their devices at the time."""
    described = []
    for share in run.shares:
        node = nodes[share.node]
        group = device_group(node, share.model)
        speed = dict(run.job.speeds).get(share.model, group.speed if group else node.speed)
        emulated = node.emulated or bool(group and group.emulated)
        described.append({**msgspec.to_builtins(share), "emulated": emulated, "speed": speed})
    return msgspec.json.encode(described).decode()


def decode_shares(allocation: str) -> tuple[Share, ...]:
    return msgspec.json.decode(allocation, type=tuple[Share, ...])


def _paths(pattern: bytes, row: JobRow, run: Run) -> tuple[bytes, ...]:
    if not pattern:
        return ()
    return tuple(file_path(pattern, row, run.attempt, rank, share.node) for rank, share in enumerate(run.shares))


def _warning(warning: pb.LimitWarning) -> LimitWarning:
    seconds = warning.before if warning.HasField("before") else DEFAULT_WARNING
    return LimitWarning(warning.signal, seconds, signal_target(warning.to, "main"))


def _grace(spec: pb.JobSpec) -> float:
    return spec.grace if spec.HasField("grace") else DEFAULT_GRACE


def _stop_signal(spec: pb.JobSpec) -> int:
    return spec.stop_signal or signal.SIGTERM.value


def device_group(node: Node, model: str) -> DeviceGroup | None:
    return next((group for group in node.devices if group.model == model), None)
