"""`duetto signal`"""

from typing import Annotated, Literal

import typer

from duetto.cli.job_arguments import JobsArgument
from duetto.client import Client
from duetto.client.job_options import signal_number
from duetto.client.own_signals import ignore_inside_job

PANEL = "Queue"


def command(
    name: Annotated[str, typer.Argument(metavar="SIGNAL", help="Such as USR1 or 10.", show_default=False)],
    ids: JobsArgument,
    to: Annotated[
        Literal["main", "all", "commands"],
        typer.Option(help="On each node: the job's main process, all its processes, or those of `duetto exec`."),
    ] = "main",
) -> None:
    """Send a signal to running jobs."""
    ignore_inside_job(signal_number(name))
    with Client() as client:
        client.signal(ids, name, to=to)
