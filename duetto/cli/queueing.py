"""How the queue's commands show jobs."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from duetto.cli.output import printable
from duetto.client.results import JobStatus, NodeShare
from duetto.platform.units import format_duration

_LONGEST_LINE = 1024**2  # A longer one is passed on in pieces.
_STATUS_BY_STATE = {"cancelled": 143, "timed_out": 124}  # These are what SIGTERM and `timeout` give.


def exit_status(job: JobStatus) -> int:
    """The job's own exit status where it has one. It is 0 only if the job succeeded."""
    return 0 if job.state == "succeeded" else job.exit_code or _STATUS_BY_STATE.get(job.state, 1)


def task_ids(job: JobStatus) -> Sequence[int]:
    """The ids of an array's tasks, or else the job's own."""
    return range(job.id + 1, job.id + 1 + sum(job.tasks.values())) or [job.id]


def write_outputs(outputs: Sequence[Iterable[bytes]]) -> None:
    """Copy one output byte for byte, or merge several line by line as they arrive."""
    for chunk in outputs[0] if len(outputs) == 1 else _merged(outputs):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _merged(outputs: Sequence[Iterable[bytes]]) -> Iterator[bytes]:
    import queue
    import threading

    arrived: queue.Queue[bytes | Exception | None] = queue.Queue(maxsize=16)

    def read(output: Iterable[bytes]) -> None:
        try:
            for lines in _whole_lines(output):
                arrived.put(lines)
        except Exception as error:
            arrived.put(error)
        arrived.put(None)

    for output in outputs:
        threading.Thread(target=read, args=(output,), daemon=True).start()
    for _ in outputs:
        while (item := arrived.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = len(rest) if len(rest) > _LONGEST_LINE else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        yield rest[:end]
        rest = rest[end:]
    yield rest and rest + b"\n"


def progress_text(done: float | None) -> str:
    """Such as `42%`. It is rounded down, so that only finished work shows as 100%."""
    return "" if done is None else f"{int(done * 100 + 1e-9)}%"


def forecast_text(moment: float) -> str:
    """Such as `2026-05-04 12:00:00, in about 3 min`."""
    return f"{time_text(moment)}, in about {format_duration(round(max(moment - time.time(), 0)))}"


def state_text(job: JobStatus) -> str:
    note = "held" if job.held else "stopped" if job.stops else ""
    return f"{job.state} ({note})" if note and job.state == "pending" else job.state


def outcome_text(job: JobStatus) -> str:
    """Such as `failed with exit status 137: out of memory`."""
    status = f" with exit status {job.exit_code}" if job.exit_code else ""
    return f"{state_text(job)}{status}" + (f": {job.reason}" if job.reason else "")


def place_text(allocation: Iterable[NodeShare]) -> str:
    """Such as `gpu-a (v100 0,1; emulated)`."""
    places = []
    for share in allocation:
        numbers = ",".join(map(str, share.gpus or share.fpgas or share.cpu_units or share.npus))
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
