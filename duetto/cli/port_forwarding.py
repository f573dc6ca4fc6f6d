"""Makes ports on a job's node reachable on this machine's loopback address."""

import os
import re
import select
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Annotated, Self

import typer

from duetto.cli.output import printable
from duetto.client import Client
from duetto.client.job_process import JobProcess
from duetto.platform.errors import DuettoError, InputError

PORTS_HELP = "Make this port of the job's node reachable at localhost. With LOCAL 0, a free port is chosen."
PortsOption = Annotated[list[str] | None, typer.Option("--forward", metavar="[LOCAL:]PORT", help=PORTS_HELP)]

_PORTS = re.compile(r"(?:(\d{1,5}):)?(\d{1,5})", re.ASCII)
_PROBE_SECONDS = 30
_LAST_PORT = 65535
_READ_BYTES = 1 << 17


class PortForwarder:
    """It takes its ports when it is entered, so that a port that is in use is found before any job is queued."""

    def __init__(self, client: Client, ports: Iterable[str]) -> None:
        self._client = client
        self._ports = [_parse(text) for text in ports]
        self._listeners: list[tuple[socket.socket, int]] = []
        self._open = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for local, remote in self._ports:
                try:
                    listener = stack.enter_context(socket.create_server(("127.0.0.1", local)))
                except OSError as error:
                    raise InputError(
                        f"cannot listen on port {local} here: {os.strerror(error.errno or 0)}; "
                        f"choose another, as in {local % _LAST_PORT + 1}:{remote}"
                    ) from error
                stack.callback(_stop_accepting, listener)
                self._listeners.append((listener, remote))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def start(self, job: int | str, node: str = "") -> None:
        for listener, port in self._listeners:
            if listener.getsockname()[1] == port and self._leads_back(listener, job, node, port):
                listener.close()
                _tell(f"Job {job} runs on this machine, so its port {port} needs no forwarding.")
                continue
            _tell(f"Forwarding localhost:{listener.getsockname()[1]} to port {port} of job {job}.")
            threading.Thread(target=self._accept, args=(listener, job, node, port), daemon=True).start()

    def _leads_back(self, listener: socket.socket, job: int | str, node: str, port: int) -> bool:
        """Whether the job's port is this very one. The job could then not use it, and each connection would loop."""
        token = os.urandom(16)
        with suppress(DuettoError, OSError), self._client.connect(job, port, node=node) as probe:
            probe.wait_started()
            while select.select([listener], [], [], 0)[0]:
                probe.write(token)
                with listener.accept()[0] as arrived:
                    arrived.settimeout(_PROBE_SECONDS)
                    if arrived.recv(len(token)) == token:
                        return True
        return False

    def _accept(self, listener: socket.socket, job: int | str, node: str, port: int) -> None:
        with suppress(OSError):
            while True:
                local = listener.accept()[0]
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                remote = self._client.connect(job, port, node=node)
                threading.Thread(target=_copy_replies, args=(remote, local), daemon=True).start()


def _stop_accepting(listener: socket.socket) -> None:
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # Closing it would not wake the thread that accepts.


def _copy_replies(remote: JobProcess, local: socket.socket) -> None:
    threading.Thread(target=_copy_requests, args=(local, remote), daemon=True).start()
    with local, remote, suppress(OSError):
        try:
            for _, data in remote:
                local.sendall(data)
        except DuettoError as error:
            if not remote.attempt:
                _tell(f"duetto: {printable(error)}")
        local.shutdown(socket.SHUT_RDWR)


def _copy_requests(local: socket.socket, remote: JobProcess) -> None:
    try:
        while data := local.recv(_READ_BYTES):
            remote.write(data)
        remote.close_input()
    except (OSError, DuettoError):
        remote.close()


def _parse(text: str) -> tuple[int, int]:
    if match := _PORTS.fullmatch(text.strip()):
        local, remote = int(match[1] or match[2]), int(match[2])
        if remote and max(local, remote) <= _LAST_PORT:
            return local, remote
    raise InputError(f"{text!r:.100} is not a port; write it as in 8888, or as 9000:8888 to use another one here")


def _tell(text: str) -> None:
    """The terminal may be in raw mode, where a new line needs a carriage return too."""
    os.write(2, (text + ("\r\n" if os.isatty(2) else "\n")).encode())
