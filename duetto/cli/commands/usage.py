"""`duetto usage`"""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Annotated, Any

import typer

from duetto.cli.output import JsonFlag, print_json, print_table
from duetto.client import Client
from duetto.platform.errors import InputError
from duetto.platform.units import parse_duration

PANEL = "Service"
_CSV_COLUMNS = ["month", "user", "model", "attempts", "device_hours", "cpu_hours", "gpu_utilization", "fee"]
_COLUMNS = ["MONTH", "USER", "MODEL", "ATTEMPTS", "DEVICE-HOURS", "CPU-HOURS USED", "GPU USE", "FEE"]


def command(
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 7d; in whole days of UTC.")] = None,
    month: Annotated[str | None, typer.Option(metavar="YYYY-MM", help="Only this month, in UTC.")] = None,
    by_month: Annotated[bool, typer.Option("--by-month", help="Give each month its own rows.")] = False,
    user: Annotated[str, typer.Option(help="Only this user's.", show_default=False)] = "",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, which is safe to open in a spreadsheet.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the device-hours that were held, their fees and their measured use, by user and device model."""
    if since and month is not None:
        raise InputError("give either --since or --month")
    if as_csv and as_json:
        raise InputError("give either --csv or --json")
    start, end = (time.time() - parse_duration(since) if since else 0, None) if month is None else _month(month)
    by_month = by_month or month is not None
    with Client() as client:
        rows = client.usage(since=start, until=end, user=user, by_month=by_month)
    first = 0 if by_month else 1
    if as_json:
        print_json(rows)
    elif as_csv:
        from duetto.platform.formats.traces.writer import write_csv

        cells = ([_rounded(row[column]) for column in _CSV_COLUMNS[first:]] for row in rows)
        write_csv(sys.stdout, _CSV_COLUMNS[first:], cells)
    else:
        print_table(_COLUMNS[first:], (line[first:] for line in _lines(rows)), right=_COLUMNS[3:])


def _month(text: str) -> tuple[float, float]:
    try:
        start = datetime.strptime(text.strip(), "%Y-%m").replace(tzinfo=UTC)
        return start.timestamp(), (start + timedelta(days=31)).replace(day=1).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{text!r:.100} is not a month; write it as in 2027-01") from None


def _rounded(cell: Any) -> Any:
    return round(cell, 6) if isinstance(cell, float) else cell


def _lines(rows: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
    """A user who has used several models also gets a total. It has no device-hours, since models differ."""
    for (month, user), group in groupby(rows, lambda row: (row["month"], row["user"])):
        own = [*group]
        for row in own:
            busy = "" if row["gpu_utilization"] is None else f"{row['gpu_utilization']:.0%}"
            hours = [f"{row[column]:,.3f}" for column in ("device_hours", "cpu_hours")]
            yield [month, user, row["model"], f"{row['attempts']:,}", *hours, busy, f"{row['fee']:,.2f}"]
        if own[1:]:
            attempts, cpu_hours, fee = (sum(row[column] for row in own) for column in ("attempts", "cpu_hours", "fee"))
            yield [month, user, "(total)", f"{attempts:,}", "", f"{cpu_hours:,.3f}", "", f"{fee:,.2f}"]
