"""What a supervisor waits on."""

import marshal
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from duetto.platform.launch.identity import private_pipe
from duetto.platform.launch.protocol import HEADER_BYTES, MemberKey, Status, frame

_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4)


class Channel:
    """The connection to the worker, or to the next one, and everything else that can wake the supervisor."""

    def __init__(self, listener: socket.socket, worker: socket.socket) -> None:
        self._listener = listener
        self.worker: socket.socket | None = worker
        self.running: MemberKey | None = None
        self.status: Status | None = None
        self.terminated = False
        self._signals, wake = private_pipe()
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def wait(self, seconds: float, output: int | None = None) -> tuple[Any, bool]:
        """Returns a message if one came, and whether `output` can be read."""
        # A new worker is accepted only once all that the old one sent has been read.
        peer = (self.worker or self._listener).fileno()
        sources = [peer, self._signals] if output is None else [peer, self._signals, output]
        poll = select.poll()
        for source in sources:
            poll.register(source, select.POLLIN)
        ready = dict(poll.poll(min(max(seconds, 0), 3600) * 1000))
        if self._signals in ready:
            self.terminated |= signal.SIGTERM in os.read(self._signals, 4096)
        return self._receive() if peer in ready else None, output in ready

    def send(self, message: object) -> bool:
        with suppress(OSError):
            if self.worker:
                self.worker.sendall(frame(message))
                return True
        return False

    def report(self, status: Status) -> None:
        """A worker that has stopped reading misses it, so that it cannot hold the supervisor up."""
        self.status = status
        if self.worker and select.select([], [self.worker], [], 0)[1]:
            self.send(status)

    def _receive(self) -> Any:
        if not self.worker:
            self.worker = self._listener.accept()[0]
            self.send(self.running)
            if self.status:
                self.send(self.status)
            return None
        try:
            header, attached, _, _ = self.worker.recvmsg(HEADER_BYTES, _DESCRIPTOR_SPACE, socket.MSG_CMSG_CLOEXEC)
            header += _read(self.worker, HEADER_BYTES - len(header))
            message = marshal.loads(_read(self.worker, int.from_bytes(header)))
        except (EOFError, OSError):
            self.worker.close()
            self.worker = None
            return None
        if "stdin" in message:
            if not attached:  # This process has too many open files.
                return None
            message["stdin"] = int.from_bytes(attached[0][2], sys.byteorder)
        return message


def _read(worker: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (part := worker.recv(size - len(content))):
            raise EOFError
        content += part
    return content
