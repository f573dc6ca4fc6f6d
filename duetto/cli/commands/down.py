"""`duetto down`"""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from duetto.client import Client
from duetto.platform.api.errors import UnavailableError, WaitTimeoutError
from duetto.platform.errors import InputError
from duetto.platform.home import Home

PANEL = "Service"

_ASK_SECONDS = 0.5


def command(
    drain: Annotated[bool, typer.Option("--drain", help="Start nothing more, and wait for running jobs.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel running jobs first.")] = False,
    leave: Annotated[bool, typer.Option("--leave", help="Leave running jobs to go on (the default).")] = False,
) -> None:
    """Stop the service. Waiting jobs are kept, and the next service adopts any that are left running."""
    if drain + cancel + leave > 1:
        raise InputError("choose one of --drain, --cancel and --leave")
    mode = "drain" if drain else "cancel" if cancel else "leave"
    home = Home()
    endpoint = home.endpoint()
    remote = os.environ.get("DUETTO_ADDRESS") not in (None, "", endpoint and endpoint.address)
    holder = home.holder()
    if not remote and holder is None:
        print(f"No service is running in {home.root}.", file=sys.stderr)
        return
    with Client(patience=0) as client:
        request = _StopRequest(client, mode)
        if remote or holder is None:
            _stop_remote(request)
        else:
            _stop_local(request, home, holder)
    left = f"; {request.running:,} running job(s) go on" if request.running and mode == "leave" else ""
    print(f"The service has stopped{left}.", file=sys.stderr)


class _StopRequest:
    """A scheduler that restarts forgets that it was stopping, so each new one is asked again."""

    def __init__(self, client: Client, mode: str) -> None:
        self.mode = mode
        self.running = 0
        self._client = client
        self._asked: float | None = None  # the start time of the scheduler that has the request

    def send(self) -> None:
        info = self._client.info()
        if info["started"] != self._asked:
            self._client.shutdown(self.mode)
            self._asked, self.running = info["started"], info["jobs"]["running"]
            if self.running and self.mode == "drain":
                print(f"Waiting for {self.running:,} running job(s) to end.", file=sys.stderr)


def _stop_remote(request: _StopRequest) -> None:
    request.send()
    with suppress(UnavailableError):
        while True:
            time.sleep(_ASK_SECONDS)
            request.send()


def _stop_local(request: _StopRequest, home: Home, holder: int) -> None:
    ask_at = 0.0
    while home.holder() == holder:
        if time.monotonic() >= ask_at:
            try:
                request.send()
            except (UnavailableError, WaitTimeoutError):  # it is starting, restarting or already stopping
                if request.mode == "leave":
                    with suppress(ProcessLookupError):
                        os.kill(holder, signal.SIGTERM)
            ask_at = time.monotonic() + _ASK_SECONDS
        time.sleep(0.05)
