"""The actor on each Ray node. It can die at any time: jobs and their results belong to supervisors and the spool."""

import asyncio
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import ray
from msgspec import Struct, structs

from duetto.actors import ray_start
from duetto.actors.http.uploads import Uploads
from duetto.actors.ray_node import HOME_VARIABLE
from duetto.actors.worker.commands import as_started, needs_preparation
from duetto.actors.worker.log_copies import COPIED_BYTES, LogCopy
from duetto.actors.worker.relays import RelayRequest, Relays
from duetto.actors.worker.upload_cache import UploadCache
from duetto.platform.api.errors import UnavailableError
from duetto.platform.devices.discovery import Inventory, take_inventory
from duetto.platform.devices.gpus import Gpu
from duetto.platform.errors import DuettoError
from duetto.platform.home import Home
from duetto.platform.launch.executor import Executor
from duetto.platform.launch.messages import (
    AttemptResult,
    LimitChange,
    Member,
    NodeSettings,
    ProgressReport,
    SignalRequest,
    StopRequest,
    UsageReport,
)
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node
from duetto.platform.units import Bytes
from duetto.platform.workflows.sampling import Sample, take_samples

HEARTBEAT_SECONDS = 2.0
_UPLOAD_POLL_SECONDS = 10.0


class Role(Struct, frozen=True):
    """The nodes that one machine runs."""

    name: str
    declared: tuple[Node, ...] = ()
    discover: bool = False  # If so, it is also a node under its own name, with the devices that it finds.
    labels: dict[str, str] = {}


class WorkerBatch(NamedTuple):
    """Its parts are applied in this order, so that an attempt that was taken back can be launched again."""

    acknowledged: list[MemberKey]
    launches: list[Member]
    stops: list[tuple[MemberKey, StopRequest]]
    requests: Sequence[tuple[MemberKey, LimitChange | SignalRequest]] = ()


class WorkerReply(NamedTuple):
    """A member's last progress report comes no later than its result."""

    progress: dict[MemberKey, ProgressReport]
    results: dict[MemberKey, AttemptResult]
    usage: Mapping[MemberKey, UsageReport] = {}
    logs: Mapping[MemberKey, LogCopy] = {}  # for the results, from a machine other than the service's


class Superseded(UnavailableError):
    """The call belongs to a session that a later one has replaced."""


class Worker:
    """Calls that change jobs name their session, so one that was delayed past a reconnection changes nothing."""

    def __init__(self, home: Path | None, folder: str) -> None:
        """`home` is given on the service's own machine. `folder` ends with a dash and the start of the cluster's id."""
        self._is_beside_service = home is not None
        self._home = home or Path(os.environ.get(HOME_VARIABLE) or Home().root)
        self._folder = self._home / "nodes" / folder
        self._found: Inventory | None = None
        self._adopting = asyncio.Lock()
        self._session = ""

    @cached_property
    def _spool(self) -> Spool:
        """It is not opened in the constructor, where Ray would hide the cause of a failure."""
        return Spool(self._folder)

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self._spool)

    @cached_property
    def _relays(self) -> Relays:
        return Relays(self._folder / "relays", self._executor)

    @cached_property
    def _upload_cache(self) -> UploadCache:
        return UploadCache(self._folder / "uploads")

    async def open(self, role: Role, settings: NodeSettings, environment: dict[str, str]) -> tuple[str, list[Node]]:
        """Begin a session. Returns the nodes that this machine runs, with what it lacks marked as emulated."""
        self._session = session = secrets.token_hex(8)
        found = self._found = self._found or await asyncio.to_thread(take_inventory)
        self._check(session)
        if settings.ray_share:
            found = structs.replace(found, gpus=self._reserved_gpus(found))
        nodes = [found.confirm(node) for node in role.declared]
        if role.discover:
            node = structs.replace(found.describe(role.name), labels=role.labels, rack=role.labels.get("rack"))
            if share := settings.ray_share:
                node = structs.replace(node, cpus=node.cpus * share, memory=Bytes((node.memory or 0) * share) or None)
            nodes.append(node)
        own = {"DUETTO_PYTHON": sys.executable, HOME_VARIABLE: str(self._home)}
        own |= ray_start.job_environment(settings.run_as)
        self._executor.configure(found, nodes, settings, environment | own)
        return session, nodes

    async def adopt(self, session: str, expected: list[MemberKey]) -> list[MemberKey]:
        async with self._adopting:
            self._check(session)
            never_started = await self._executor.adopt(expected)
            self._relays.reset(expected)
            return never_started

    async def apply(self, session: str, batch: WorkerBatch) -> None:
        self._check(session)
        for key in batch.acknowledged:
            self._executor.acknowledge(key)
        for member in batch.launches:
            self._executor.launch(member, self._prepare if needs_preparation(member.launch) else None)
        for key, stop in batch.stops:
            self._executor.stop(key, stop)
        for key, request in batch.requests:
            if isinstance(request, LimitChange):
                self._executor.change_limit(key, request)
            else:
                self._executor.send_signal(key, request)

    async def collect(self, session: str) -> WorkerReply:
        """Returns as soon as there is something to report, or else as a heartbeat."""
        await self._executor.wait_for_change(HEARTBEAT_SECONDS)
        self._check(session)
        progress, results = self._executor.take_progress(), self._executor.take_results()
        logs = {} if self._is_beside_service else {key: self._end_of_log(key) for key in results}
        return WorkerReply(progress, results, self._executor.take_usage(), logs)

    async def wanted_uploads(self) -> list[str]:
        return await self._upload_cache.wanted(_UPLOAD_POLL_SECONDS)

    async def receive_upload(self, session: str, upload: str, offset: int, data: bytes) -> bool:
        self._check(session)
        return await self._upload_cache.receive(upload, offset, data)

    async def abandon_upload(self, upload: str, problem: str) -> None:
        self._upload_cache.finish(upload, problem)

    async def connect_relay(self, session: str, handle: str, request: RelayRequest) -> None:
        self._check(session)
        await self._relays.connect(request, handle)

    async def read_relay(self, handle: str) -> bytes | None:
        return await self._relays.read(handle)

    async def write_relay(self, handle: str, frames: bytes) -> None:
        await self._relays.write(handle, frames)

    async def disconnect_relay(self, handle: str, hang_up: bool) -> None:
        self._relays.disconnect(handle, hang_up=hang_up)

    async def read_log(self, key: MemberKey, offset: int, limit: int) -> bytes:
        return await asyncio.to_thread(self._spool.read_log, key, offset, limit)

    async def delete_logs(self, jobs: list[int]) -> None:
        await asyncio.to_thread(self._spool.delete_logs, jobs)

    async def counters(self) -> list[Sample]:
        return await asyncio.to_thread(take_samples, [gpu.uuid for gpu in self._found.gpus] if self._found else [])

    async def _prepare(self, member: Member) -> Member:
        copies = [(name.encode(), str(await self._upload(member.launch.user, name))) for name in member.launch.uploads]
        cluster = self._folder.name.rpartition("-")[2]
        return structs.replace(as_started(member, cluster), copies=tuple(copies))

    async def _upload(self, user: str, name: str) -> Path:
        if not self._is_beside_service:
            return await self._upload_cache.fetch(str(Uploads(Path()).path(user, name)))
        if not (path := Uploads(self._home / "uploads").path(user, name)).exists():
            raise DuettoError(f"the service no longer has the job's upload {name}")
        return path

    def _end_of_log(self, key: MemberKey) -> LogCopy:
        """An output that cannot be read must not hold up the results, so it counts as empty."""
        with suppress(OSError), open(self._spool.log_path(key), "rb", buffering=0) as file:  # noqa: PTH123
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - COPIED_BYTES))
            return LogCopy(start, file.readall())
        return LogCopy(0, b"")

    def _reserved_gpus(self, found: Inventory) -> tuple[Gpu, ...]:
        """The GPUs that Ray gave this actor. Ray hides the others, unless it gave none.

        Ray may give a new actor other GPUs than the last one, whose jobs are still running. Each GPU that stays keeps
        its number, so that it is not taken for a free one.
        """
        gpus = {gpu.uuid: gpu for gpu in found.gpus} if ray.get_gpu_ids() else {}
        return tuple(gpus[uuid] for uuid in self._spool.in_earlier_order(list(gpus)))

    def _check(self, session: str) -> None:
        if session != self._session:
            raise Superseded("another scheduler has taken this worker over")
