"""`duetto exec`"""

from typing import Annotated

import typer

from duetto.cli import terminal
from duetto.cli.job_arguments import JobArgument
from duetto.cli.job_options import split_pairs
from duetto.client import Client

PANEL = "Queue"


def command(
    job: JobArgument,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Default: your shell.", show_default=False)
    ] = None,
    node: Annotated[str, typer.Option(metavar="NODE", help="Default: the job's first node.", show_default=False)] = "",
    rank: Annotated[int, typer.Option(metavar="N", help="The job's node by its position, from 0.")] = 0,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Add to the job's environment.")] = None,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="Default: the job's directory.")] = None,
) -> None:
    """Run a command inside a running job, with its devices and environment, and exit with its status.

    The command gets a terminal if this one has one. It ends when the job does, and when this command does.
    """
    variables = {**terminal.variables(), **split_pairs("--env", env or [])}
    with Client() as client:
        process = client.exec(job, words or (), node=node, rank=rank, env=variables, cwd=cwd, terminal=terminal.size())
        raise typer.Exit(terminal.attach(process))
