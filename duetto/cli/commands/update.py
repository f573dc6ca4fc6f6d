"""`duetto update`"""

from typing import Annotated, Any

import typer

from duetto.cli.job_arguments import JobsArgument
from duetto.cli.job_options import with_job_options
from duetto.client import Client
from duetto.platform.errors import InputError

PANEL = "Queue"


@with_job_options(without=["--array", "--snapshot", "--hold"], for_update=True)
def command(
    ids: JobsArgument,
    options: dict[str, Any],
    throttle: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The most tasks of an array that run at once; 0 is any.")
    ] = None,
) -> None:
    """Change waiting jobs in place, or a running job's time limit.

    `--time +1h` adds to the limit. An empty value clears an option, and new dependencies replace all the old ones.
    A running job can also change its name, tag, metadata, estimate, priority, retries and notifications.
    """
    if not options and throttle is None:
        raise InputError("give an option to change, such as --time 4h")
    with Client() as client:
        client.update(ids, throttle=throttle, **options)
