"""How a node finds the head of a job's cluster, and learns that the cluster has ended.

Ray's nodes show their token to whatever listens at the head's address, and run what it tells them to. Another user
could take that port, so the two sides first prove to each other that they hold the token, without sending it.
"""

import socket
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from struct import pack

from duetto.platform.errors import DuettoError

_HANDSHAKE_SECONDS = 60
_LONGEST_ADDRESS = 256


class Rendezvous:
    """The head's side. Each node keeps its connection open, and leaves when that is closed."""

    def __init__(self, host: str, port: int, token: str) -> None:
        try:
            self._listener = socket.create_server((host, port))
        except OSError as error:
            raise DuettoError(f"the job's Ray cluster cannot listen on {host}:{port}: {error.strerror}") from error
        self._token = token.encode()
        self._nodes: set[socket.socket] = set()
        self.address: tuple[str, int] = self._listener.getsockname()

    def announce(self, ray_address: str) -> None:
        threading.Thread(target=self._accept, args=(ray_address,), daemon=True).start()

    def close(self) -> None:
        for link in (self._listener, *self._nodes):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, ray_address: str) -> None:
        with suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(link, ray_address), daemon=True).start()

    def _serve(self, link: socket.socket, ray_address: str) -> None:
        self._nodes.add(link)
        with link, suppress(OSError, EOFError, AuthenticationError, AssertionError), _connection(link) as node:
            deliver_challenge(node, self._token)
            answer_challenge(node, self._token)
            node.send_bytes(ray_address.encode())
            node.poll(None)
        self._nodes.discard(link)


def find_head(host: str, port: int, token: str, patience: float) -> tuple[str, Connection]:
    """Ray's address, and a connection that becomes readable when the cluster ends."""
    deadline = time.monotonic() + patience
    while True:
        try:
            with socket.create_connection((host, port), _HANDSHAKE_SECONDS) as link:
                head = _connection(link)
            answer_challenge(head, token.encode())
            deliver_challenge(head, token.encode())
            return head.recv_bytes(_LONGEST_ADDRESS).decode(), head
        except (AuthenticationError, AssertionError) as error:  # Python 3.11 asserts that a challenge is well formed.
            raise DuettoError(f"what listens at {host}:{port} is not the head of this job's Ray cluster") from error
        except (OSError, EOFError) as error:
            if time.monotonic() > deadline:
                cause = getattr(error, "strerror", None) or "it did not answer"
                raise DuettoError(f"cannot reach the head of the Ray cluster at {host}:{port}: {cause}") from error
        time.sleep(0.2)


def _connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, pack("ll", _HANDSHAKE_SECONDS, 0))
    return Connection(link.dup().detach())
