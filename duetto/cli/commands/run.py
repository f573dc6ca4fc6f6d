"""`duetto run`"""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from duetto.cli import terminal
from duetto.cli.job_options import with_job_options
from duetto.cli.output import printable
from duetto.cli.port_forwarding import PortForwarder, PortsOption
from duetto.cli.queueing import exit_status, outcome_text, place_text
from duetto.client import Client
from duetto.platform.errors import DuettoError

PANEL = "Queue"
CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # Options after the program's name are the program's.
# An interactive job has one attempt, whose input and output are the caller's.
_BATCH_ONLY = (
    *("--array", "--output", "--error", "--append", "--input", "--first-node-only", "--ray", "--ray-max-jobs"),
    *("--retries", "--retry-delay", "--retry-lost-only", "--resumable", "--preemptible", "--requeue-at-limit"),
    "--stop-signal",
)


@with_job_options(without=_BATCH_ONLY)
def command(
    options: dict[str, Any],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Default: your shell.", show_default=False)
    ] = None,
    ports: PortsOption = None,
) -> None:
    """Queue an interactive job, wait for it to start, and exit with its status.

    The command gets a terminal if this one has one. It runs on the job's first node. The job ends when this command
    does, and its output is not kept.
    """
    endings = dict.fromkeys((signal.SIGTERM, signal.SIGHUP), _exit_after_signal)
    with Client() as client, PortForwarder(client, ports or []) as forwarder, terminal.handling(endings):
        job = client.submit(words or [os.environ.get("SHELL") or "sh"], interactive=True, **options)
        process = None
        try:
            running = terminal.wait_until_running(client, job)
            if os.isatty(2):
                print(f"Job {job} is running on {printable(place_text(running.allocation))}.", file=sys.stderr)
            forwarder.start(job)
            process = client.exec(job, words or (), terminal=terminal.size(), main=True)
            status = terminal.attach(process)
        finally:
            if not process or process.exit_code is None:
                _cancel(job)
        if process.exit_code is not None:
            (ended,) = client.wait(job)
            if ended.state in ("cancelled", "timed_out") or ended.reason:
                print(f"Job {job} {printable(outcome_text(ended))}", file=sys.stderr)
            status = exit_status(ended)
    raise typer.Exit(status)


def _exit_after_signal(number: int) -> NoReturn:
    raise typer.Exit(128 + number)


def _cancel(job: int) -> None:
    """It does not wait for a service that is away. The job then ends by itself, for want of a caller."""
    with suppress(DuettoError), Client(patience=0) as client:
        client.cancel(job)
