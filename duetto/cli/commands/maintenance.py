"""`duetto maintenance`"""

import math
import time
from typing import Annotated, Any

import typer

from duetto.cli.output import JsonFlag, print_json, print_table, warn
from duetto.cli.queueing import time_text
from duetto.client import Client
from duetto.platform.errors import InputError

PANEL = "Service"
app = typer.Typer(help="Add, list and remove maintenance windows, which jobs are planned around.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The window's name, such as firmware.", show_default=False)]
_MOST_NAMED = 10


@app.command()
def add(
    name: Name,
    start: Annotated[str, typer.Option(metavar="TIME", help="Such as 2027-01-05T08:00, 18:00, 2h (from now) or now.")],
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Give either this or --duration.")] = None,
    duration: Annotated[str | None, typer.Option("--duration", metavar="DURATION", help="Such as 4h.")] = None,
    nodes: Annotated[
        list[str] | None, typer.Option(metavar="NODE,...", help="Such as gpu-[01-08]. Default: all.")
    ] = None,
    reason: Annotated[str, typer.Option(help="Shown to users whose jobs wait for it.", show_default=False)] = "",
    as_json: JsonFlag = False,
) -> None:
    """Keep nodes free for a time. No job starts there whose time limit would reach into it.

    Running jobs are left to run. From now on, a job with no time limit stays off these nodes until the window ends.
    """
    with Client() as client:
        if any(window["name"] == name for window in _windows(client)):
            raise InputError(f"there is a maintenance window {name!r} already; remove it first, or use another name")
        client.add_maintenance(name, start, end=end, duration=duration, nodes=nodes or (), reason=reason)
        windows = [window for window in _windows(client) if window["name"] == name]
        for window in windows:
            _warn_of_running_jobs(client, window)
    _print(windows, as_json)


@app.command("list")
def list_windows(as_json: JsonFlag = False) -> None:
    """List the windows that have not ended. Times are local."""
    with Client() as client:
        _print(_windows(client), as_json)


@app.command()
def remove(name: Name) -> None:
    """Call off a window, or end it early."""
    with Client() as client:
        client.remove_maintenance(name)


def _windows(client: Client) -> list[dict[str, Any]]:
    from duetto.platform.core.rules import Window
    from duetto.platform.formats.documents import validate

    windows = validate(client.rules().get("maintenance", {}), dict[str, Window], "the maintenance windows")
    return [
        {
            "name": name,
            "start": window.begins,
            "end": window.ends,
            "nodes": window.nodes if isinstance(window.nodes, str) else ",".join(window.nodes),
            "reason": window.reason,
        }
        for name, window in sorted(windows.items(), key=lambda item: item[1].begins)
        if window.ends > time.time()
    ]


def _warn_of_running_jobs(client: Client, window: dict[str, Any]) -> None:
    running = client.jobs(states="running", node=window["nodes"])
    ids = [str(job.id) for job in running if (job.started or 0) + (job.time_limit or math.inf) > window["start"]]
    if ids:
        more = f" and {len(ids) - _MOST_NAMED:,} more" if ids[_MOST_NAMED:] else ""
        warn(f"these jobs may run into the window, and are not stopped: {', '.join(ids[:_MOST_NAMED])}{more}")


def _print(windows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(windows)
        return
    rows = ([w["name"], time_text(w["start"]), time_text(w["end"]), w["nodes"] or "all", w["reason"]] for w in windows)
    print_table(["NAME", "START", "END", "NODES", "REASON"], rows)
