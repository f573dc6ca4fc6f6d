"""`duetto submit`"""

import fcntl
import os
import re
import shlex
import shutil
import stat
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from duetto.cli.job_options import with_job_options
from duetto.cli.output import JsonFlag, print_json, printable, warn
from duetto.cli.queueing import exit_status, outcome_text, task_ids, write_outputs
from duetto.client import Client
from duetto.platform.api import limits
from duetto.platform.errors import InputError

PANEL = "Queue"
CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # Options after the program's name are the program's.
_READS_ITS_PROGRAM = re.compile(
    r"((ba|da|z|k|c|tc|fi)?sh|python[\d.]*|perl|ruby|node|julia)( -[eilsux]+)*( -| /dev/stdin)?"
)
_SCRIPT_BYTES_READ = 64 * 1024


@with_job_options()
def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="No shell reads it.", show_default=False)],
    options: dict[str, Any],
    wait: Annotated[bool, typer.Option("--wait", help="Stream its output, and exit with its status.")] = False,
    script: Annotated[
        bool,
        typer.Option("--script", help="The command is a script: store it now, so that later edits change nothing."),
    ] = False,
    idempotency_key: Annotated[str | None, typer.Option(metavar="KEY", help="A repeat makes no second job.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue a command, to run in this directory and environment. Prints its id once it is durable."""
    _check_input(words, "input" in options)
    if script:
        options["script"] = _read_script(Path(options.get("cwd", ""), words[0]))
    if name := _slurm_script(words, options.get("cwd", "")):
        warn(
            f"the #SBATCH lines in {name} are ignored here. To have them read, run: "
            f"PATH=$(duetto slurm path):$PATH sbatch {shlex.quote(name)}"
        )
    with Client() as client:
        job_id = client.submit(words, idempotency_key=idempotency_key, **options)
        if wait:
            raise typer.Exit(_follow(client, job_id, as_json))
    print_json({"id": job_id}) if as_json else print(job_id)


def _read_script(path: Path) -> bytes:
    from duetto.platform.formats.documents import read_bytes

    if not (content := read_bytes(path, limits.FILES_BYTES)):
        raise InputError(f"the script {path} is empty")
    return content


def _slurm_script(words: Sequence[str], directory: str) -> str | None:
    """The script that the command runs, directly or through an interpreter, if it has options for Slurm."""
    candidates = [words[0] if "/" in words[0] else shutil.which(words[0]) or words[0]]
    if _READS_ITS_PROGRAM.fullmatch(words[0].rpartition("/")[2]):
        candidates = [word for word in words[1:] if not word.startswith("-")][:1]
    for name in candidates:
        path = Path(directory, name)
        with suppress(OSError, ValueError):
            if path.is_file():  # Opening a pipe would wait for its writer.
                with path.open("rb") as file:
                    return name if re.search(rb"^#SBATCH\s", file.read(_SCRIPT_BYTES_READ), re.MULTILINE) else None
    return None


def _check_input(words: Sequence[str], has_input_file: bool) -> None:
    """A job's standard input is empty. Ours is never read, since a loop that calls us may be reading it."""
    reads_its_program = _READS_ITS_PROGRAM.fullmatch(" ".join([words[0].rpartition("/")[2], *words[1:]]))
    if reads_its_program and not has_input_file and _is_redirected():
        raise InputError(
            f"a job gets no standard input, so `{shlex.join(words)}` would run nothing; "
            f"name a script, or give the commands as an argument, as in: sh -c 'COMMANDS'"
        )
    if _has_unread_input():
        warn("the job does not get this standard input; give it a file with --input, or add </dev/null to silence this")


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
