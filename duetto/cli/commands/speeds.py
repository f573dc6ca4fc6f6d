"""`duetto speeds`"""

import math
import sys
from typing import Any

from duetto.cli.output import JsonFlag, print_json, print_table
from duetto.client import Client

PANEL = "Queue"


def command(as_json: JsonFlag = False) -> None:
    """Show what has been learnt from jobs' progress: each program's relative speed on each device model."""
    with Client() as client:
        rows = client.speeds()
    if as_json:
        print_json(rows)
        return
    numbers = ["DEVICES", "SPEED", "90% RANGE", "JOBS"]
    print_table(["USER", "PROGRAM", "DEVICES", "MODEL", *numbers[1:]], map(_row, rows), right=numbers)
    if not rows:
        print("Nothing has been learnt yet. That takes a job that reports progress on two models.", file=sys.stderr)


def _row(row: dict[str, Any]) -> list[object]:
    speed, factor = row["speed"], math.exp(1.645 * row["uncertainty"])
    likely = f"{speed / factor:.2f} to {speed * factor:.2f}" if row["uncertainty"] else "(fastest)"
    program = row["command"] or row["program"]
    return [row["user"], program, f"{row['devices']:g}", row["model"], f"{speed:.2f}", likely, row["jobs"]]
