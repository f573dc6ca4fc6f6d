"""How the queue's commands show jobs."""

import sys
import time
from collections.abc import Iterable

from duetto.cli.output import printable
from duetto.client.results import JobStatus, Share

_NOT_ZERO = {"cancelled": 143, "timed_out": 124}  # as after SIGTERM, and as `timeout` has it


def exit_status(job: JobStatus) -> int:
    """The job's own where it has one, and 0 only if it succeeded."""
    return 0 if job.state == "succeeded" else job.exit_code or _NOT_ZERO.get(job.state, 1)


def write_output(chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def state_text(job: JobStatus) -> str:
    return f"{job.state} (held)" if job.held and job.state == "pending" else job.state


def outcome_text(job: JobStatus) -> str:
    """Such as `failed with exit status 137: out of memory`."""
    status = f" with exit status {job.exit_code}" if job.exit_code else ""
    return f"{state_text(job)}{status}" + (f": {job.reason}" if job.reason else "")


def place_text(allocation: Iterable[Share]) -> str:
    """Such as `gpu-a (v100 0,1; emulated)`."""
    places = []
    for share in allocation:
        numbers = ",".join(map(str, share.gpus or share.fpgas or share.cpu_units))
        notes = "; ".join(filter(None, [numbers and f"{share.model} {numbers}", "emulated" * share.emulated]))
        places.append(f"{share.node} ({notes})" if notes else share.node)
    return ", ".join(places)


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """One line for each field that has a value."""
    shown = [(label, value) for label, value in fields if value not in (None, "")]
    width = max(len(label) for label, _ in shown)
    for label, value in shown:
        print(f"{label:{width}}  {printable(value)}")
