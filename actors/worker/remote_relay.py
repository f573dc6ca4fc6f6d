"""The scheduler's connection to one relay, through the worker on its node."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError, RayTaskError

from duetto.actors.worker.connection import WorkerConnection
from duetto.actors.worker.relays import READ_SECONDS, RelayRequest
from duetto.platform.api.errors import UnavailableError
from duetto.platform.errors import DuettoError

_CALL_SECONDS = READ_SECONDS + 20
_disconnecting: set[asyncio.Task[None]] = set()  # The event loop does not keep a task alive.


class RemoteRelay:
    """Its calls raise `UnavailableError` when the worker is out of reach. The relay itself then goes on."""

    def __init__(self, worker: WorkerConnection) -> None:
        self._worker = worker
        self._handle = secrets.token_hex(8)
        self._connecting: asyncio.Task[None] | None = None

    async def connect(self, request: RelayRequest) -> None:
        while self._worker.is_launching(request.key) and not self._worker.problem:
            await asyncio.sleep(0.005)
        self._connecting = asyncio.create_task(self._call("connect_relay", self._worker.session, self._handle, request))
        await asyncio.shield(self._connecting)

    async def read(self) -> bytes | None:
        """None means that the relay has ended."""
        data: bytes | None = await self._call("read_relay", self._handle)
        return data

    async def write(self, frames: bytes) -> None:
        await self._call("write_relay", self._handle, frames)

    def disconnect(self, *, hang_up: bool) -> None:
        """It returns at once, so that a call that is being cancelled can use it."""
        if self._connecting:
            task = asyncio.create_task(self._disconnect(self._connecting, hang_up))
            _disconnecting.add(task)
            task.add_done_callback(_disconnecting.discard)

    async def _disconnect(self, connecting: asyncio.Task[None], hang_up: bool) -> None:
        with suppress(DuettoError):
            await connecting
        with suppress(DuettoError):
            await self._call("disconnect_relay", self._handle, hang_up)

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            return await self._worker.call(method, *arguments, seconds=_CALL_SECONDS)
        except RayTaskError as error:
            if isinstance(error.cause, DuettoError):
                raise error.cause from None
            raise DuettoError(f"the worker on {self._worker.host.name} failed: {error.cause}") from error
        except (RayError, TimeoutError) as error:
            raise UnavailableError(f"node {self._worker.host.name} is out of reach") from error
