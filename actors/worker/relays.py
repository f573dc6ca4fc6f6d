"""The worker's connections to relays. It passes their bytes on without reading them."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from duetto.platform.api.errors import ExhaustedError, UnavailableError
from duetto.platform.errors import DuettoError
from duetto.platform.launch.executor import Executor
from duetto.platform.launch.helpers import helper_command
from duetto.platform.launch.protocol import MemberKey
from duetto.platform.launch.relay_frames import HANG_UP, KEEP_ALIVE, WINDOW_BYTES, frame

READ_SECONDS = 30.0  # A read returns after this long even if nothing has come.
MOST_ON_A_MACHINE = 4096
MOST_IN_A_MEMBER = 512
_RELAY = helper_command("relay")


class RelayRequest(NamedTuple):
    key: MemberKey
    name: str
    may_start: bool  # It is false for a caller that has seen its command start.
    is_main: bool  # The relay takes the place of the job's command.


class _RelayConnection(NamedTuple):
    key: MemberKey
    path: Path
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Relays:
    """Each connection has a handle of its own, so a caller's old call cannot disturb the one that has replaced it."""

    def __init__(self, folder: Path, executor: Executor) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._executor = executor
        self._connections: dict[str, _RelayConnection] = {}
        self._handles: dict[Path, str] = {}
        self._counts: Counter[MemberKey] = Counter()

    async def connect(self, request: RelayRequest, handle: str) -> None:
        """Connect to the relay with this name, and start it if it is new."""
        key = request.key
        path = self._folder / f"{_prefix(key)}.{request.name}"
        self.disconnect(self._handles.get(path, ""), hang_up=False)
        if self._counts[key] >= MOST_IN_A_MEMBER or len(self._connections) >= MOST_ON_A_MACHINE:
            raise ExhaustedError(
                f"at most {MOST_IN_A_MEMBER} commands can run in one job on one node, "
                f"and {MOST_ON_A_MACHINE:,} in all the jobs on one machine"
            )
        address = f"/proc/self/fd/{self._descriptor}/{path.name}"  # A socket's address is limited to 107 bytes.
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        with socket.socket(socket.AF_UNIX) as listener:
            is_new = connection.connect_ex(address) != 0
            if is_new:
                path.unlink(missing_ok=True)
                if not request.may_start:
                    connection.close()
                    raise DuettoError("the command was ended while its caller was out of reach")
                listener.bind(address)
                listener.listen()
                connection.connect(address)
            self._counts[key] += 1
            streams = await asyncio.open_unix_connection(sock=connection, limit=WINDOW_BYTES)
            self._connections[handle], self._handles[path] = _RelayConnection(key, path, *streams), handle
            if is_new:
                await self._executor.start_process(key, _RELAY, listener.fileno(), replaces_command=request.is_main)

    async def read(self, handle: str) -> bytes | None:
        """What the relay has sent, which may be nothing yet. None means that it has ended."""
        connection = self._find(handle)
        if not connection.writer.transport.get_write_buffer_size():
            self._write(connection, frame(KEEP_ALIVE))
        try:
            async with asyncio.timeout(READ_SECONDS):
                data = await connection.reader.read(WINDOW_BYTES)
        except TimeoutError:
            return b""
        except ConnectionError:
            data = b""
        self._find(handle)
        return data or None

    async def write(self, handle: str, frames: bytes) -> None:
        connection = self._find(handle)
        self._write(connection, frames)
        with suppress(ConnectionError):  # The next read reports the end.
            await connection.writer.drain()

    def disconnect(self, handle: str, *, hang_up: bool) -> None:
        """Unless it is hung up on, the relay waits for its caller to come back."""
        if connection := self._connections.pop(handle, None):
            self._handles.pop(connection.path, None)
            self._counts -= Counter([connection.key])
            if hang_up:
                self._write(connection, frame(HANG_UP))
                connection.path.unlink(missing_ok=True)
            connection.writer.close()

    def reset(self, expected: Collection[MemberKey]) -> None:
        """Drop the connections of an earlier session, and the sockets of the attempts that are over."""
        for handle in list(self._connections):
            self.disconnect(handle, hang_up=False)
        prefixes = set(map(_prefix, expected))
        for path in self._folder.iterdir():
            if path.stem not in prefixes:
                path.unlink()

    def _find(self, handle: str) -> _RelayConnection:
        if handle not in self._connections:
            raise UnavailableError("the connection to the command was interrupted")
        return self._connections[handle]

    def _write(self, connection: _RelayConnection, frames: bytes) -> None:
        if not connection.writer.is_closing():
            connection.writer.write(frames)


def _prefix(key: MemberKey) -> str:
    return ".".join(map(str, key))
