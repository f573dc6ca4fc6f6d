"""A socket through which a caller on the same machine hands a stage a tray.

A Ray call takes milliseconds of processor time at both ends, and a small board has no core to spare.
"""

import os
import pickle
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from duetto.policies.pipelines.trays import Tray


class Hatch:
    """The stage's side. Callers wait their turn in the socket's queue."""

    def __init__(self) -> None:
        self.address = f"\0duetto-hatch-{secrets.token_hex(16)}"
        self._server = socket.create_server(self.address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._caller = self._server
        os.register_at_fork(after_in_child=self._close)  # or a step's child would hide the stage's death

    def serve(self, answer: Callable[[Tray, Any], Any]) -> NoReturn:
        while True:
            self._caller, _ = self._server.accept()
            with self._caller as caller, suppress(ConnectionError, EOFError):
                _check_user(caller)
                for descriptor in socket.recv_fds(caller, 1, 1)[1]:
                    try:
                        os.set_inheritable(descriptor, False)
                        caller.sendall(pickle.dumps(answer(Tray(descriptor), _received(caller))))
                    finally:
                        os.close(descriptor)

    def _close(self) -> None:
        self._server.close()
        self._caller.close()


def is_near(address: str) -> bool:
    """False on another machine, in another container, or for another Unix user."""
    with socket.socket(socket.AF_UNIX) as stage, suppress(ConnectionError):
        stage.connect(address)
        _check_user(stage)
        return True
    return False


def hand_over(address: str, tray: Tray, request: Any) -> Any:
    """The stage's answer. Raises `ConnectionError` or `EOFError` if the stage has died."""
    with socket.socket(socket.AF_UNIX) as stage:
        stage.connect(address)
        _check_user(stage)
        socket.send_fds(stage, [b"\0"], [tray.descriptor])
        stage.sendall(pickle.dumps(request))
        return _received(stage)


def _received(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:
        try:
            return pickle.load(stream)
        except pickle.UnpicklingError as error:
            raise EOFError("the other end died in mid-message") from error


def _check_user(peer: socket.socket) -> None:
    """Such a socket has no file permissions, and a pickle is code."""
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise ConnectionRefusedError("the other end is another Unix user's")
