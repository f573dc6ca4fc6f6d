"""The worker's end of its supervisors: starting them, keeping some warm, and finding those of an earlier worker."""

import asyncio
import marshal
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from duetto.platform.launch.protocol import HEADER_BYTES, frame
from duetto.platform.launch.spool import Spool

IDLE_SECONDS = 5.0
# This stands in for the package, so that a supervisor starts without `site` and imports none of the rest of Duetto.
_BOOTSTRAP = (
    "import sys; package = type(sys)('duetto.platform.launch');"
    "sys.modules['duetto'] = sys.modules['duetto.platform.launch'] = package;"
    "package.__path__ = sys.argv[1:2]; from duetto.platform.launch.supervisor import main; main()"
)


class SupervisorGone(Exception):
    """The supervisor has ended, and so have all the processes that it could see."""


class SupervisorConnection:
    """A connection to one supervisor."""

    def __init__(self, spool: Spool, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = name
        self.idle_since = 0.0
        self.adopted = False  # An earlier worker started it, perhaps one of an earlier release.
        self._spool = spool
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        self._writer.write(frame(message))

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
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._idle: list[SupervisorConnection] = []

    async def take(self) -> SupervisorConnection:
        return self._idle.pop() if self._idle else await self._start()

    def give_back(self, supervisor: SupervisorConnection) -> None:
        if supervisor.adopted:
            supervisor.dismiss()
        else:
            supervisor.idle_since = time.monotonic()
            self._idle.append(supervisor)

    async def keep_one_warm(self) -> None:
        """Dismiss supervisors that have been idle for long, but keep one ready. Call it now and then."""
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > IDLE_SECONDS:
            self._idle.pop(0).dismiss()
        if not self._idle:
            self.give_back(await self._start())

    async def find_busy(self) -> dict[Any, SupervisorConnection]:
        """An earlier worker's supervisors, by what each is running. They have read all that it sent them."""
        busy = {}
        for path in list(self._spool.sockets.iterdir()):
            if connection := await _connect(self._spool, path.name):
                supervisor = SupervisorConnection(self._spool, path.name, *connection)
                supervisor.adopted = True
                try:
                    busy[await supervisor.receive()] = supervisor
                except SupervisorGone:
                    continue
        return busy

    def close(self) -> None:
        while self._idle:
            self._idle.pop().dismiss()

    async def _start(self) -> SupervisorConnection:
        name = secrets.token_hex(6)
        ours, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._spool.socket_address(name))
            listener.listen()
            descriptors = [listener.fileno(), theirs.fileno()]
            starter = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, Path(__file__).parent, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
            )
        asyncio.get_running_loop().run_in_executor(None, starter.wait)  # It forks, and exits at once.
        return SupervisorConnection(self._spool, name, *await asyncio.open_connection(sock=ours))


async def _connect(spool: Spool, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    try:
        return await asyncio.open_unix_connection(spool.socket_address(name))
    except (ConnectionError, FileNotFoundError):
        (spool.sockets / name).unlink(missing_ok=True)
        return None
