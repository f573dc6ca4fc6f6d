"""What a supervisor waits on."""

import marshal
import os
import select
import signal
import socket
from contextlib import suppress
from typing import Any

from duetto.platform.launch.protocol import HEADER_BYTES, MemberKey, frame


class Channel:
    """The connection to the worker, or to the next one, and everything else that can wake the supervisor."""

    def __init__(self, listener: socket.socket, worker: socket.socket) -> None:
        self._listener = listener
        self.worker: socket.socket | None = worker
        self.running: MemberKey | None = None
        self.terminated = False
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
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

    def _receive(self) -> Any:
        if not self.worker:
            self.worker = self._listener.accept()[0]
            self.send(self.running)
            return None
        try:
            return marshal.loads(self._read(self.worker, int.from_bytes(self._read(self.worker, HEADER_BYTES))))
        except (EOFError, OSError):
            self.worker.close()
            self.worker = None
            return None

    @staticmethod
    def _read(worker: socket.socket, size: int) -> bytes:
        content = b""
        while len(content) < size:
            if not (part := worker.recv(size - len(content))):
                raise EOFError
            content += part
        return content
