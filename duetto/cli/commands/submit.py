"""`duetto submit`"""

import fcntl
import os
import re
import shlex
import stat
import sys
import termios
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from duetto.cli.output import JsonFlag, print_json, printable, warn
from duetto.cli.queueing import exit_status, outcome_text, task_ids, write_outputs
from duetto.client import Client
from duetto.platform.api import limits
from duetto.platform.errors import InputError
from duetto.platform.units import parse_size

PANEL = "Queue"
CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # Options after the program's name are the program's.
_READS_ITS_PROGRAM = re.compile(
    r"((ba|da|z|k|c|tc|fi)?sh|python[\d.]*|perl|ruby|node|julia)( -[eilsux]+)*( -| /dev/stdin)?"
)


def _option(panel: str, metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar or None, help=text, rich_help_panel=panel, show_default=False)


NEEDS, WHEN, STOPS = "What it needs, on each node", "When it runs", "How it is stopped"


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="No shell reads it.", show_default=False)],
    name: Annotated[str | None, typer.Option(help="Default: the program's name.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Stream its output, and exit with its status.")] = False,
    array: Annotated[str | None, typer.Option(metavar="0-99%4", help="A task for each index; 4 at a time.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Add to its environment.")] = None,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="Run there, not in this directory.")] = None,
    tag: Annotated[str | None, typer.Option(help="A group to find it by, in `duetto list`.")] = None,
    metadata: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Kept with the job.")] = None,
    idempotency_key: Annotated[str | None, typer.Option(metavar="KEY", help="A repeat makes no second job.")] = None,
    cpus: Annotated[float | None, _option(NEEDS, "N", "Default: 1.")] = None,
    mem: Annotated[str | None, _option(NEEDS, "SIZE", "Such as 512M or 16GiB; it is enforced.")] = None,
    gpus: Annotated[str | None, _option(NEEDS, "[MODEL:]N", "Such as 2, 0.5, v100:1 or v100,a100:4.")] = None,
    gpu_mem: Annotated[str | None, _option(NEEDS, "SIZE", "The least memory of each GPU.")] = None,
    fpgas: Annotated[int | None, _option(NEEDS, "N", "Whole FPGAs.")] = None,
    bitstream: Annotated[str | None, _option(NEEDS, "FILE", "Loaded into its FPGAs first.")] = None,
    cpu_units: Annotated[int | None, _option(NEEDS, "N", "Whole clusters of like cores.")] = None,
    model: Annotated[list[str] | None, _option(NEEDS, "MODEL,...", "Acceptable device models.")] = None,
    label: Annotated[list[str] | None, _option(NEEDS, "KEY=VALUE", "A label that its nodes must have.")] = None,
    host: Annotated[list[str] | None, _option(NEEDS, "NODE,...", "Acceptable nodes.")] = None,
    nodes: Annotated[int | None, _option(NEEDS, "N", "A gang: all of them, or none.")] = None,
    time: Annotated[str | None, _option(WHEN, "DURATION", "Its time limit, such as 90s, 2h or 1:30:00.")] = None,
    estimate: Annotated[str | None, _option(WHEN, "DURATION", "How long you expect it to run.")] = None,
    speed: Annotated[list[str] | None, _option(WHEN, "MODEL=N", "Its relative speed on a device model.")] = None,
    priority: Annotated[int | None, _option(WHEN, "N", "Higher goes first. Default: 0.")] = None,
    after: Annotated[list[str] | None, _option(WHEN, "ID,...", "Once these have succeeded.")] = None,
    after_failure: Annotated[list[str] | None, _option(WHEN, "ID,...", "Once these have ended otherwise.")] = None,
    after_any: Annotated[list[str] | None, _option(WHEN, "ID,...", "Once these have ended in any way.")] = None,
    retries: Annotated[int | None, _option(WHEN, "N", "Further attempts, if one fails or is lost.")] = None,
    retry_delay: Annotated[str | None, _option(WHEN, "DURATION", "Doubles each time. Default: 5s.")] = None,
    hold: Annotated[bool, _option(WHEN, "", "Wait for `duetto release`.", "--hold")] = False,
    resumable: Annotated[
        bool, _option(STOPS, "", "It saves its work when told to stop, so it may be paused or moved.", "--resumable")
    ] = False,
    preemptible: Annotated[
        bool, _option(STOPS, "", "A job of higher priority may stop it; it then runs again.", "--preemptible")
    ] = False,
    stop_signal: Annotated[str | None, _option(STOPS, "SIGNAL", "Tells it to stop. Default: TERM.")] = None,
    grace: Annotated[str | None, _option(STOPS, "DURATION", "From a signal to SIGKILL. Default: 10s.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue a command, to run in this directory and environment. Prints its id once it is durable."""
    _check_input(words)
    if gpu_mem and 0 < parse_size(gpu_mem) < limits.LEAST_MEMORY:
        warn(f"--gpu-mem {gpu_mem} is less than any GPU has; a bare number is bytes, so give a unit, as in 16G")
    with Client() as client:
        job_id = client.submit(
            words,
            idempotency_key=idempotency_key,
            name=name,
            array=array,
            env=_pairs("--env", env),
            cwd=cwd,
            tag=tag,
            metadata=_pairs("--metadata", metadata),
            cpus=cpus,
            memory=mem,
            gpus=gpus,
            gpu_memory=gpu_mem,
            fpgas=fpgas,
            bitstream=bitstream,
            cpu_units=cpu_units,
            models=_items(model),
            labels=_pairs("--label", label),
            hosts=_items(host),
            nodes=nodes,
            time_limit=time,
            estimate=estimate,
            speeds=_speeds(speed),
            priority=priority,
            after=_items(after),
            after_failure=_items(after_failure),
            after_any=_items(after_any),
            retries=retries,
            retry_delay=retry_delay,
            preemptible=preemptible,
            resumable=resumable,
            stop_signal=stop_signal,
            grace=grace,
            held=hold,
        )
        if wait:
            raise typer.Exit(_follow(client, job_id, as_json))
    print_json({"id": job_id}) if as_json else print(job_id)


def _check_input(words: Sequence[str]) -> None:
    """A job's standard input is empty. Ours is never read, since a loop that calls us may be reading it."""
    if _READS_ITS_PROGRAM.fullmatch(" ".join([words[0].rpartition("/")[2], *words[1:]])) and _is_redirected():
        raise InputError(
            f"a job gets no standard input, so `{shlex.join(words)}` would run nothing; "
            f"name a script, or give the commands as an argument, as in: sh -c 'COMMANDS'"
        )
    if _has_unread_input():
        warn("the job does not get this standard input; have it read a file, or add </dev/null to silence this")


def _is_redirected() -> bool:
    """Whether standard input is a pipe or a file, not a terminal or /dev/null."""
    with suppress(OSError):
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    return False


def _has_unread_input() -> bool:
    with suppress(OSError):
        return _is_redirected() and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _follow(client: Client, job_id: int, as_json: bool) -> int:
    print(f"Submitted job {job_id}.", file=sys.stderr)
    try:
        if not as_json:
            submitted = client.status(job_id)
            ranks = range(submitted.resources["nodes"])
            for task in task_ids(submitted):
                write_outputs([client.stream_logs(task, attempt=1, rank=rank) for rank in ranks])
        (job,) = client.wait(job_id)
    except KeyboardInterrupt:
        print(f"\nJob {job_id} goes on; `duetto cancel {job_id}` ends it.", file=sys.stderr)
        return 130
    if as_json:
        print_json(client.status(job_id).as_dict())
    elif job.state != "succeeded":
        print(f"Job {job_id} {printable(outcome_text(job))}", file=sys.stderr)
    return exit_status(job)


def _items(values: Iterable[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _pairs(option: str, values: Iterable[str] | None) -> dict[str, str]:
    for value in values or ():
        if value.find("=") < 1:
            raise InputError(f"{option} takes KEY=VALUE, not {value!r}")
    return dict(value.partition("=")[::2] for value in values or ())


def _speeds(values: Iterable[str] | None) -> dict[str, float]:
    pairs = _pairs("--speed", _items(values))
    try:
        return {model: float(speed) for model, speed in pairs.items()}
    except ValueError as error:
        raise InputError(f"--speed takes MODEL=NUMBER: {error}") from error
