"""`salloc`: holds nodes while a command, by default a shell, runs on this machine."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from duetto.client import Client
from duetto.client.job_options import signal_number
from duetto.platform.errors import DuettoError
from duetto.slurm.allocation import Allocation, allocated, cancelled_on_failure, wait_for_start
from duetto.slurm.environment import prepare_for_new_job
from duetto.slurm.job_options import SALLOC, merged, refuse_heterogeneous, salloc_variables
from duetto.slurm.messages import CommandError, tell
from duetto.slurm.parsing import Options
from duetto.slurm.submission import SlurmSubmission

_ENDING = (signal.SIGTERM, signal.SIGHUP)


def run(words: list[str]) -> int:
    given, command = SALLOC.parse(words)
    refuse_heterogeneous(command)
    options = SALLOC.checked(merged(salloc_variables(), given))
    on_revoking = signal_number(options["kill-command"] or "TERM") if "kill-command" in options else None
    for number in _ENDING:
        signal.signal(number, signal.default_int_handler)
    with Client() as client:
        submission = SlurmSubmission(client, options, Path(command[0]).name if command else "interactive")
        prepare_for_new_job()
        if "no-shell" in options:
            with cancelled_on_failure(job_id := submission.submit(["sleep", "infinity"])):
                wait_for_start(client, job_id, options)
            _tell(options, f"Granted job allocation {job_id}")
            return 0
        command = command or [os.environ.get("SHELL") or "/bin/sh"]
        with allocated(client, submission, options, command) as allocation:
            _tell(options, f"Granted job allocation {allocation.job.id}")
            allocation.status = _run_here(command, options, allocation, on_revoking)
            _tell(options, f"Relinquishing job allocation {allocation.job.id}")
    return allocation.status


def _run_here(command: list[str], options: Options, allocation: Allocation, on_revoking: int | None) -> int:
    try:
        process = subprocess.Popen(command, cwd=options.get("chdir") or None)
    except OSError as error:
        raise CommandError(f"Unable to exec command {error.filename}: {error.strerror}") from error

    def watch() -> None:
        with suppress(DuettoError):
            allocation.holder.wait()
        if process.returncode is None:
            tell(f"Job allocation {allocation.job.id} has been revoked.")
            if on_revoking:
                process.send_signal(on_revoking)

    for number in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the command as well.
        signal.signal(number, signal.SIG_IGN)
    for number in _ENDING:
        signal.signal(number, lambda received, _: process.send_signal(received))
    threading.Thread(target=watch, daemon=True).start()
    status = process.wait()
    return 128 - status if status < 0 else status


def _tell(options: Options, message: str) -> None:
    if "quiet" not in options:
        tell(message)
