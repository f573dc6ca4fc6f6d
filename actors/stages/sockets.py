"""The connections between a stage and its owner: Unix sockets on one machine, and TCP between machines.

Messages are pickled, and unpickling can run any code, so both ends first prove that they know the lease's secret.
"""

import os
import pickle
import queue
import secrets
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

DISCONNECTED = (OSError, EOFError)

_LENGTH = struct.Struct("!Q")
_CONNECT_SECONDS = 10


class StageAddress(NamedTuple):
    unix: str
    host: str
    port: int


class StageChannel:
    """One thread may send while another receives. On one machine, a message can carry a file descriptor."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._readable = select.poll()
        self._readable.register(connected, select.POLLIN)
        self.is_local = connected.family == socket.AF_UNIX
        self._sender = None if self.is_local else ThreadPoolExecutor(1, "duetto-sender")
        if not self.is_local:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A machine that has vanished closes no connection, so it is noticed by half a minute of silence.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)

    def send(self, message: object, descriptor: int | None = None) -> None:
        content = pickle.dumps(message, protocol=5)
        framed = memoryview(_LENGTH.pack(len(content)) + content)
        sent = 0 if descriptor is None else socket.send_fds(self._socket, [framed], [descriptor])
        if sent < len(framed):
            self._socket.sendall(framed[sent:])

    def post(self, message: object, descriptor: int | None = None) -> None:
        """Send without waiting for the network. A broken connection is left for the receiving thread to notice."""
        with suppress(*DISCONNECTED):
            self._sender.submit(self.send, message) if self._sender else self.send(message, descriptor)

    def receive(self) -> tuple[Any, int | None]:
        """Return the next message and its descriptor, or raise one of `DISCONNECTED`."""
        start, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        [length] = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        return pickle.loads(self._read(length)), next(iter(descriptors), None)

    def has_message(self) -> bool:
        return bool(self._readable.poll(0))

    def disconnect(self) -> None:
        """End the connection, which wakes any thread that is receiving from it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest:
            if not (received := self._socket.recv_into(rest)):
                raise EOFError("the other process has closed the connection")
            rest = rest[received:]
        return content


class StageListener:
    """This accepts only connections that know the secret."""

    def __init__(self, host: str, secret: bytes) -> None:
        name = f"\0duetto-stage-{secrets.token_hex(16)}"
        self._secret = secret
        self._admitted: queue.SimpleQueue[StageChannel] = queue.SimpleQueue()
        self._servers = [
            socket.create_server(name, family=socket.AF_UNIX),
            socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET),
        ]
        self.address = StageAddress(name, host, self._servers[1].getsockname()[1])
        for server in self._servers:
            threading.Thread(target=self._listen, args=(server,), daemon=True).start()

    def accept(self, timeout: float) -> StageChannel:
        try:
            return self._admitted.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None

    def close(self) -> None:
        for server in self._servers:
            server.shutdown(socket.SHUT_RDWR)
            server.close()

    def _listen(self, server: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(server.accept()[0],), daemon=True).start()

    def _admit(self, caller: socket.socket) -> None:
        try:
            with Connection(os.dup(caller.fileno())) as connection:
                deliver_challenge(connection, self._secret)
                answer_challenge(connection, self._secret)
            channel = StageChannel(caller)
            self._admitted.put(channel)
            caller.sendall(b"\0")  # The caller waits for this, so its connections are accepted in the order made.
        except (*DISCONNECTED, AuthenticationError, AssertionError):
            caller.close()


def connect(address: StageAddress, secret: bytes) -> StageChannel:
    """Connect by the Unix socket if the stage shares this machine's network, and otherwise by TCP."""
    stage = _connect_locally(address) or socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
    stage.settimeout(None)
    try:
        with Connection(os.dup(stage.fileno())) as connection:
            answer_challenge(connection, secret)
            deliver_challenge(connection, secret)
        stage.recv(1)
    except (*DISCONNECTED, AuthenticationError, AssertionError) as error:
        stage.close()
        raise ConnectionRefusedError("the stage did not accept the lease's secret") from error
    return StageChannel(stage)


def _connect_locally(address: StageAddress) -> socket.socket | None:
    stage = socket.socket(socket.AF_UNIX)
    if stage.connect_ex(address.unix):
        stage.close()
        return None
    return stage
