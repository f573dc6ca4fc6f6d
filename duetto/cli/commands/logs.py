"""`duetto logs`"""

import sys
from typing import Annotated

import typer

from duetto.cli.job_arguments import JobArgument
from duetto.cli.queueing import task_ids, write_outputs
from duetto.client import Client

PANEL = "Queue"


def command(
    job_id: JobArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, max=10**9, help="Default: the latest.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, max=10**9, help="Which member of a gang. Default: 0.")] = None,
) -> None:
    """Print a job's output, byte for byte. For an array, that of each task in turn."""
    with Client() as client:
        job = client.status(job_id)
        if rank is None and (size := job.resources["nodes"]) > 1:
            print(f"This is the output of rank 0; the job has {size} ranks, and --rank chooses one.", file=sys.stderr)
        for task in task_ids(job):
            write_outputs([client.stream_logs(task, follow=follow, attempt=attempt or 0, rank=rank or 0)])
