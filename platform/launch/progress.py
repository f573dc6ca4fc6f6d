"""Reads the file in which a job reports its progress. The job may have put anything there."""

import math
import os
import stat
from typing import NamedTuple

_TAIL_BYTES = 1024


class Reading(NamedTuple):
    done: float  # from 0 to 1
    written: float  # by this machine's wall clock


class ProgressFile:
    """The last line of the form `DONE TOTAL` counts, so a job may replace the file or append to it."""

    def __init__(self, path: str) -> None:
        self.latest: Reading | None = None
        self._path = path
        self._total: float | None = None

    def refresh(self) -> bool:
        """Read the file again, and say whether `latest` has changed."""
        try:
            lines, written = _read_tail(self._path)
        except OSError:
            return False
        *whole, unfinished = lines
        numbers = _parse(unfinished)
        # A line without a line ending may be cut short. It counts once two readings agree on its total.
        if numbers and numbers[1] != self._total:
            self._total, numbers = numbers[1], None
        numbers = numbers or next(filter(None, map(_parse, reversed(whole))), None)
        if numbers is None:
            return False
        done = numbers[0] / numbers[1]
        if self.latest and self.latest.done == done:
            return False
        self.latest = Reading(done, written)
        return True


def _read_tail(path: str) -> tuple[list[bytes], float]:
    """The last lines of the file, and when it was written. A pipe or a device in its place is never read."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status = os.fstat(file)
        start = max(0, status.st_size - _TAIL_BYTES)
        tail = os.pread(file, _TAIL_BYTES, start) if stat.S_ISREG(status.st_mode) else b""
    finally:
        os.close(file)
    lines = tail.replace(b"\r", b"\n").split(b"\n")
    if start:
        lines[0] = b""  # The beginning of this line was not read.
    return lines, status.st_mtime


def _parse(line: bytes) -> tuple[float, float] | None:
    try:
        done, total = map(float, line.split())
    except ValueError:
        return None
    return (done, total) if 0 <= done <= total and 0 < total < math.inf else None
