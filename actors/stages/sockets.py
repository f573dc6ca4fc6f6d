"""The Unix socket through which a caller on the same machine sends a stage a shared buffer.

A Ray call would take milliseconds of processor time at both ends, and a small board has no core to spare.
"""

import os
import pickle
import secrets
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from duetto.actors.stages.shared_buffers import SharedBuffer


class StageSocket:
    """The stage serves one caller at a time, and the others wait in the socket's backlog."""

    def __init__(self) -> None:
        self.address = f"\0duetto-stage-{secrets.token_hex(16)}"
        self._server = socket.create_server(self.address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._caller = self._server
        # If a step's child process kept the sockets open, callers would not notice the stage's death.
        os.register_at_fork(after_in_child=self._close)

    def serve(self, handle: Callable[[SharedBuffer, Any], Any]) -> NoReturn:
        while True:
            self._caller, _ = self._server.accept()
            with self._caller as caller, suppress(ConnectionError, EOFError):
                _require_same_user(caller)
                for descriptor in socket.recv_fds(caller, 1, 1)[1]:
                    try:
                        os.set_inheritable(descriptor, False)
                        caller.sendall(pickle.dumps(handle(SharedBuffer(descriptor), _receive(caller))))
                    finally:
                        os.close(descriptor)

    def _close(self) -> None:
        self._server.close()
        self._caller.close()


def is_reachable(address: str) -> bool:
    """A stage is unreachable if it is on another machine, in another container, or run by another Unix user."""
    with suppress(ConnectionError), _connection(address):
        return True
    return False


def call_stage(address: str, buffer: SharedBuffer, request: Any) -> Any:
    """Return the stage's reply, or raise `ConnectionError` or `EOFError` if the stage has died."""
    with _connection(address) as stage:
        socket.send_fds(stage, [b"\0"], [buffer.descriptor])
        stage.sendall(pickle.dumps(request))
        return _receive(stage)


@contextmanager
def _connection(address: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as stage:
        stage.connect(address)
        _require_same_user(stage)
        yield stage


def _receive(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:
        try:
            return pickle.load(stream)
        except pickle.UnpicklingError as error:
            raise EOFError("the other process died while it was sending a message") from error


def _require_same_user(peer: socket.socket) -> None:
    """An abstract socket has no file permissions, and unpickling a message can run any code."""
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise ConnectionRefusedError("the other process belongs to another Unix user")
