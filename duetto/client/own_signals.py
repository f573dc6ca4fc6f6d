"""For commands that a job may use on itself, such as `scontrol requeue $SLURM_JOB_ID`."""

import os
import signal
from contextlib import suppress


def ignore_inside_job(number: int = signal.SIGTERM) -> None:
    """Call this before asking the service to signal jobs.

    The command is one of its job's processes, so the signal may reach it before it has exited. Its caller would
    then see a request that was carried out as one that failed.
    """
    if "DUETTO_JOB_ID" in os.environ:
        with suppress(OSError, ValueError, OverflowError):  # Some cannot be ignored. The service refuses unknown ones.
            signal.signal(number, signal.SIG_IGN)
