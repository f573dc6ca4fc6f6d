"""The worker's end of its supervisors: starting them, reusing them, and finding those of an earlier worker."""

import asyncio
import marshal
import os
import secrets
import socket
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from duetto.platform.launch.launcher_client import Launcher
from duetto.platform.launch.protocol import HEADER_BYTES, frame
from duetto.platform.launch.spool import Spool

IDLE_SECONDS = 5.0
_REUSE_SECONDS = 60.0  # A user's groups are looked up when a supervisor starts, so a change waits no longer than this.


class SupervisorGone(Exception):
    """The supervisor has ended, and so have all the processes that it could see."""


class SupervisorConnection:
    """A connection to one supervisor."""

    def __init__(self, spool: Spool, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = name
        self.user = ""  # It is empty if jobs run as the service.
        self.home = ""  # the user's home directory
        self.folder = ""  # its job's private folder
        self.idle_since = 0.0
        self.reusable_until = 0.0  # One that an earlier worker started, perhaps of an earlier release, is not reused.
        self._spool = spool
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        self._writer.write(frame(message))

    async def send_with_descriptor(self, message: object, descriptor: int) -> None:
        """The descriptor travels with the first byte, so all that was sent before it must have left."""
        content = frame(message)
        while not self._writer.is_closing():
            if not self._writer.transport.get_write_buffer_size():
                with self._writer.get_extra_info("socket").dup() as raw, suppress(BlockingIOError):
                    socket.send_fds(raw, [content[:1]], [descriptor])
                    self._writer.write(content[1:])
                    return
            await asyncio.sleep(0.01)
        raise ConnectionResetError

    async def receive(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            return marshal.loads(await self._reader.readexactly(size))
        except (EOFError, ConnectionError) as error:
            self._writer.close()
            while connection := await _connect(self._spool, self.name):  # Its guard is still killing what it left.
                connection[1].close()
                await asyncio.sleep(0.05)
            raise SupervisorGone from error

    def dismiss(self) -> None:
        """End a supervisor that is idle."""
        self._writer.close()
        (self._spool.sockets / self.name).unlink(missing_ok=True)

    def disconnect(self) -> None:
        self._writer.close()


class SupervisorPool:
    """A supervisor serves one user for its whole life."""

    def __init__(self, spool: Spool, launcher: Launcher) -> None:
        self._spool = spool
        self._launcher = launcher
        self._idle: dict[str, list[SupervisorConnection]] = defaultdict(list)

    async def take(self, user: str, folders: Path) -> SupervisorConnection:
        """A new supervisor makes its jobs' private folder in `folders`."""
        idle = self._idle[user]
        return idle.pop() if idle else await self._start(user, folders)

    def give_back(self, supervisor: SupervisorConnection) -> None:
        supervisor.idle_since = time.monotonic()
        if supervisor.idle_since < supervisor.reusable_until:
            self._idle[supervisor.user].append(supervisor)
        else:
            supervisor.dismiss()

    def dismiss_idle(self, seconds: float = IDLE_SECONDS) -> None:
        """Dismiss those that have been idle for this long. Call it now and then."""
        for idle in self._idle.values():
            while idle and time.monotonic() - idle[0].idle_since >= seconds:
                idle.pop(0).dismiss()

    async def find_busy(self) -> dict[Any, SupervisorConnection]:
        """An earlier worker's supervisors, by what each is running. They have read all that it sent them."""
        busy = {}
        for path in list(self._spool.sockets.iterdir()):
            if connection := await _connect(self._spool, path.name):
                supervisor = SupervisorConnection(self._spool, path.name, *connection)
                try:
                    busy[await supervisor.receive()] = supervisor
                except SupervisorGone:
                    continue
        return busy

    async def _start(self, user: str, folders: Path) -> SupervisorConnection:
        name = secrets.token_hex(6)
        folder = os.fspath(folders / f"duetto-job-{name}")
        ours, theirs = socket.socketpair()
        try:
            with theirs, socket.socket(socket.AF_UNIX) as listener:
                listener.bind(self._spool.socket_address(name))
                listener.listen()
                home = await self._launcher.start_supervisor(user, folder, listener, theirs)
            supervisor = SupervisorConnection(self._spool, name, *await asyncio.open_connection(sock=ours))
        except BaseException:
            ours.close()
            (self._spool.sockets / name).unlink(missing_ok=True)
            raise
        supervisor.user, supervisor.home, supervisor.folder = user, home, folder
        supervisor.reusable_until = time.monotonic() + _REUSE_SECONDS
        return supervisor


async def _connect(spool: Spool, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    try:
        return await asyncio.open_unix_connection(spool.socket_address(name))
    except (ConnectionError, FileNotFoundError):
        (spool.sockets / name).unlink(missing_ok=True)
        return None
