"""`duetto export`"""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli.output import JsonFlag, print_json
from duetto.client import Client
from duetto.platform.units import parse_duration

PANEL = "Service"


def command(
    file: Annotated[Path, typer.Argument(metavar="TRACE.csv", help="Where to write it.", show_default=False)],
    topology: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the nodes, as YAML.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Only jobs submitted that lately.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the jobs that have run and ended as a trace, for `simulate`, `compare` and `finetune`."""
    from duetto.client.history import export_history

    with Client() as client:
        jobs, never_ran = export_history(client, file, topology, time.time() - parse_duration(since) if since else 0)
    if as_json:
        print_json({"jobs": jobs, "skipped": never_ran})
    else:
        print(f"Wrote {jobs:,} job(s) to {file}; {never_ran:,} more ended without running.", file=sys.stderr)
