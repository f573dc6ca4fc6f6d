"""`duetto export`"""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli.output import JsonFlag, print_json
from duetto.client import Client
from duetto.platform.errors import InputError
from duetto.platform.units import parse_duration

PANEL = "Service"


def command(
    file: Annotated[Path, typer.Argument(metavar="TRACE.csv", help="Where to write it.", show_default=False)],
    topology: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the nodes, as YAML.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Only jobs submitted that lately.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the jobs that have run and ended as a trace, for `simulate`, `compare` and `finetune`."""
    from duetto.client.history import history, served_topology
    from duetto.platform.formats.traces.writer import output_file, write_trace

    with Client() as client:
        jobs, waits, never_ran = history(client, time.time() - parse_duration(since) if since else 0)
        nodes = served_topology(client) if topology else ""
    if not jobs:
        raise InputError("no job has run and ended yet, so there is nothing to export")
    with output_file(file) as output:
        write_trace(jobs, output, waits)
    if topology:
        with output_file(topology) as output:
            output.write(nodes)
    if as_json:
        print_json({"jobs": len(jobs), "skipped": never_ran})
    else:
        print(f"Wrote {len(jobs):,} job(s) to {file}; {never_ran:,} more ended without running.", file=sys.stderr)
