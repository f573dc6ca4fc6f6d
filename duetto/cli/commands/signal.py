"""`duetto signal`"""

from typing import Annotated, Literal

import typer

from duetto.cli.job_arguments import JobsArgument
from duetto.client import Client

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
    with Client() as client:
        client.signal(ids, name, to=to)
