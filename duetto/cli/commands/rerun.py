"""`duetto rerun`"""

from typing import Annotated, Any

import typer

from duetto.cli.job_arguments import JobArgument
from duetto.cli.job_options import with_job_options
from duetto.cli.output import JsonFlag, print_json
from duetto.client import Client

PANEL = "Queue"


@with_job_options(without=["--array", "--snapshot"], for_update=True)
def command(
    job_id: JobArgument,
    options: dict[str, Any],
    failed: Annotated[bool, typer.Option("--failed", help="Of an array, only the tasks that did not succeed.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run an ended job again, as a new job. Prints the id to wait for.

    It has the old job's command, directory, environment and options, but not its dependencies.
    The options below change it, as in `duetto update`.
    """
    with Client() as client:
        new = client.rerun(job_id, failed=failed, **options)
    print_json({"id": new}) if as_json else print(new)
