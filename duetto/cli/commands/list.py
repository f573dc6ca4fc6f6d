"""`duetto list`"""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Annotated

import typer

from duetto.cli.output import JsonFlag, print_table
from duetto.cli.queueing import place_text, progress_text, state_text
from duetto.client import Client
from duetto.client.results import JobStatus
from duetto.platform.units import format_duration

PANEL = "Queue"
_TABLE_ROWS = 1000


def command(
    everything: Annotated[bool, typer.Option("--all", "-a", help="Include jobs that have ended.")] = False,
    state: Annotated[list[str] | None, typer.Option(metavar="STATE,...", help="Only in these states.")] = None,
    user: Annotated[str, typer.Option(help="Only this user's.", show_default=False)] = "",
    name: Annotated[str, typer.Option(help="Only with this name.", show_default=False)] = "",
    tag: Annotated[str, typer.Option(help="Only with this tag.", show_default=False)] = "",
    node: Annotated[
        str, typer.Option(help="Only those last placed there; also a range, such as gpu-[01-08].", show_default=False)
    ] = "",
    array: Annotated[str, typer.Option(metavar="ID", help="Only this array's tasks.", show_default=False)] = "0",
    newest: Annotated[bool, typer.Option("--newest", help="Newest first.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="At most so many. Default: 1,000; with --json, all.")] = None,
    after: Annotated[str, typer.Option(metavar="ID", help="Go on from this job.", show_default=False)] = "0",
    as_json: JsonFlag = False,
) -> None:
    """List waiting and running jobs. An array is listed as its tasks."""
    states = [one.strip().lower() for value in state or () for one in value.split(",")]
    limit = limit or (None if as_json else _TABLE_ROWS)
    with Client() as client:
        jobs = client.jobs(
            states=states or ([] if everything else ["pending", "running"]),
            user=user,
            name=name,
            tag=tag,
            node=node,
            array=array,
            newest_first=newest,
            after=after,
            limit=limit and limit + 1,
        )
        if as_json:
            _print_json_list(islice(jobs, limit))
            return
        shown = [*islice(jobs, limit)]
        _print_jobs(shown)
        if next(jobs, None):
            print(f"There are more: add --after {shown[-1].id}, or a larger --limit.", file=sys.stderr)


def _print_json_list(jobs: Iterable[JobStatus]) -> None:
    """Print them one by one, since there may be a million."""
    separator = "["
    for job in jobs:
        sys.stdout.write(separator + json.dumps(job.as_dict()))
        separator = ", "
    print("[]" if separator == "[" else "]")


def _print_jobs(jobs: Sequence[JobStatus]) -> None:
    """The columns about progress appear only when some job has reported any."""
    columns = ["ID", "NAME", "USER", "STATE", "PRIORITY", "TIME", "WHERE"]
    if any(job.progress is not None or job.stops for job in jobs):
        columns[-1:-1] = ["PROGRESS", "LEFT", "STOPS"]
    rows = ([row[column] for column in columns] for row in map(_row, jobs))
    print_table(columns, rows, right=["ID", "TIME", "PROGRESS", "LEFT", "STOPS"])


def _row(job: JobStatus) -> dict[str, object]:
    """TIME is how long it has run or, if it is waiting, waited."""
    since = job.submitted if job.state == "pending" else job.started
    elapsed = format_duration(max((job.ended or time.time()) - since, 0)) if since else ""
    name = f"{job.name}[{job.array_index}]" if job.array_id else job.name
    state = state_text(job) + (f" ({job.exit_code})" if job.state == "failed" and job.exit_code else "")
    return {
        "ID": job.id,
        "NAME": name,
        "USER": job.user,
        "STATE": state,
        "PRIORITY": job.priority,
        "TIME": elapsed,
        "PROGRESS": progress_text(job.progress),
        "LEFT": format_duration(round(max(job.expected_end - time.time(), 0))) if job.expected_end else "",
        "STOPS": job.stops or "",
        "WHERE": place_text(job.allocation),
    }
