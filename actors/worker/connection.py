"""The scheduler's connection to one machine's worker. It starts the actor, restarts it, and batches the calls."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.actors.worker.relays import MOST_ON_A_MACHINE
from duetto.actors.worker.roles import Host
from duetto.actors.worker.worker import Role, Worker, WorkerBatch, WorkerReply
from duetto.platform.launch.messages import LimitChange, Member, NodeSettings, SignalRequest, StopRequest
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.topology import Node

log = logging.getLogger(__name__)

_CALL_SECONDS = 20.0
_START_SECONDS = 120.0
_FIRST_CONNECTION_SECONDS = 15.0
_RETRY_SECONDS = 0.5
_ACKNOWLEDGE_SECONDS = 0.05  # An acknowledgement waits this long, in case it can share a call with a launch.
_UPLOAD_PART_BYTES = 2 * 1024**2
_WorkerActor = ray.remote(Worker)


class ConnectionOwner(Protocol):
    async def expected_on(self, nodes: list[Node]) -> list[MemberKey]: ...

    def connected(self, connection: "WorkerConnection", never_started: list[MemberKey]) -> None: ...

    def disconnected(self, connection: "WorkerConnection") -> None: ...

    def reported(self, reply: WorkerReply) -> None: ...


class WorkerConnection:
    def __init__(
        self,
        owner: ConnectionOwner,
        host: Host,
        role: Role,
        home: Path,
        cluster_id: str,
        settings: NodeSettings,
        environment: dict[str, str],
    ) -> None:
        self.host, self.role = host, role
        self.nodes: list[Node] = []
        self.problem = ""
        self._tried, self._connected = asyncio.Event(), asyncio.Event()
        self._owner = owner
        self._settings = settings
        self._environment = environment
        self._uploads = home / "uploads"
        self._home = home if host.is_own else None
        self._folder = f"{'local' if host.is_own else host.name}-{cluster_id[:8]}"
        self._actor: Any = None
        self.session = ""
        self._acknowledged: list[MemberKey] = []
        self._launches: list[Member] = []
        self._stops: dict[MemberKey, StopRequest] = {}
        self._requests: list[tuple[MemberKey, LimitChange | SignalRequest]] = []
        self._launches_in_flight: list[Member] = []
        self._has_batch = asyncio.Event()
        self._task = asyncio.create_task(self._stay_connected())

    def launch(self, member: Member) -> None:
        self._launches.append(member)
        self._has_batch.set()

    def stop(self, key: MemberKey, stop: StopRequest) -> None:
        self._stops[key] = stop
        self._has_batch.set()

    def request(self, key: MemberKey, request: LimitChange | SignalRequest) -> None:
        self._requests.append((key, request))
        self._has_batch.set()

    def is_launching(self, key: MemberKey) -> bool:
        """Whether the worker has yet to hear of this member."""
        return any(member.key == key for member in (*self._launches, *self._launches_in_flight))

    def acknowledge(self, key: MemberKey) -> None:
        if not self._acknowledged:
            asyncio.get_running_loop().call_later(_ACKNOWLEDGE_SECONDS, self._has_batch.set)
        self._acknowledged.append(key)
        self._stops.pop(key, None)

    async def call(self, method: str, *arguments: object, seconds: float = _CALL_SECONDS) -> Any:
        if not self._actor:
            raise TimeoutError
        async with asyncio.timeout(seconds):
            return await getattr(self._actor, method).remote(*arguments)

    async def wait_until_connected(self) -> None:
        """Wait for the first connection. The wait is limited if a try fails, or if the worker is on another machine."""
        if self.host.is_own:
            await self._tried.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected.wait(), _FIRST_CONNECTION_SECONDS)

    def cancel(self) -> None:
        self._task.cancel()
        self._tried.set()

    async def end_worker(self) -> None:
        """End the actor. Its jobs go on."""
        actor, self._actor = self._actor, None
        if actor:
            with suppress(RayError):
                await asyncio.to_thread(ray.kill, actor)

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._connect()
                await _first_failure(self._send(), self._collect(), self._send_uploads())
            except Exception as error:
                problem = _describe(error)
                if problem != self.problem:
                    log.warning(
                        "node %s: %s", self.host.name, problem, exc_info=not isinstance(error, RayError | TimeoutError)
                    )
                self.problem = problem
                self._owner.disconnected(self)
                self._tried.set()
                if isinstance(error, RayActorError | TimeoutError):
                    await self.end_worker()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> None:
        self._actor = self._actor or await asyncio.to_thread(self._find_or_make_actor)
        arguments = self.role, self._settings, self._environment
        self.session, self.nodes = await self.call("open", *arguments, seconds=_START_SECONDS)
        expected = await self._owner.expected_on(self.nodes)
        never_started = await self.call("adopt", self.session, expected, seconds=_START_SECONDS)
        self._take_batch()
        self.problem = ""
        self._owner.connected(self, never_started)
        self._tried.set()
        self._connected.set()

    def _find_or_make_actor(self) -> Any:
        share = self._settings.ray_share
        return _WorkerActor.options(
            name=f"worker-{self._folder}-{self.host.node_id}",
            get_if_exists=True,
            lifetime="detached",
            enable_task_events=False,
            max_concurrency=3 * MOST_ON_A_MACHINE,  # Each relay may have a read and a write waiting.
            num_cpus=self.host.cpus * share,
            num_gpus=int(self.host.gpus * share),
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.host.node_id, soft=False),
        ).remote(self._home, self._folder)

    async def _send(self) -> None:
        """One batch is in flight at a time, which keeps them in order and lets the next one grow."""
        while True:
            await self._has_batch.wait()
            self._has_batch.clear()
            if any(batch := self._take_batch()):
                self._launches_in_flight = batch.launches
                try:
                    await self.call("apply", self.session, batch)
                finally:
                    self._launches_in_flight = []

    def _take_batch(self) -> WorkerBatch:
        batch = WorkerBatch(self._acknowledged, self._launches, list(self._stops.items()), self._requests)
        self._acknowledged, self._launches, self._stops, self._requests = [], [], {}, []
        return batch

    async def _collect(self) -> None:
        while True:
            self._owner.reported(await self.call("collect", self.session))

    async def _send_uploads(self) -> None:
        """The worker on the service's own machine reads uploads where they are."""
        while not self.host.is_own:
            for upload in await self.call("wanted_uploads"):
                await self._send_upload(upload)

    async def _send_upload(self, upload: str) -> None:
        offset, is_wanted = 0, True
        while is_wanted:
            try:
                data = await asyncio.to_thread(_read_part, self._uploads / upload, offset)
            except OSError as error:
                await self.call("abandon_upload", upload, f"the service cannot read it: {error.strerror}")
                return
            is_wanted = await self.call("receive_upload", self.session, upload, offset, data)
            offset += len(data)


def _read_part(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_UPLOAD_PART_BYTES)


async def _first_failure(*loops: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(loop) for loop in loops]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "its worker does not answer"
    if isinstance(error, RayTaskError):
        return f"its worker failed: {error.cause}"
    return "its worker died" if isinstance(error, RayActorError) else f"its worker is out of reach: {error}"
