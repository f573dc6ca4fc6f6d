"""`duetto requeue`"""

from typing import Annotated

import typer

from duetto.cli.job_arguments import JobsArgument
from duetto.client import Client
from duetto.client.own_signals import ignore_inside_job

PANEL = "Queue"


def command(
    ids: JobsArgument,
    hold: Annotated[bool, typer.Option("--hold", help="They wait for `duetto release`.")] = False,
) -> None:
    """Put running or ended jobs back in the queue, under their own ids.

    A running one gets SIGTERM and, after its grace period, SIGKILL. No retry is used.
    """
    ignore_inside_job()
    with Client() as client:
        client.requeue(ids, hold=hold)
