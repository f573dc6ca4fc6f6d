"""The limits that a supervisor puts on a job: the size of its log, and its memory."""
# Importing pathlib would make every supervisor larger, and so slower to fork.
# ruff: noqa: PTH103, PTH120, PTH123

import os
from contextlib import suppress

from duetto.platform.launch import processes
from duetto.platform.launch.identity import as_service

_TAIL_BYTES = 64 * 1024


class CappedLog:
    """Keeps the start of a job's output and its very end, where the error usually is. A silent job gets no file.

    When the disk is full, output is dropped in the same way, so that the job goes on.
    """

    def __init__(self, path: str, limit: int) -> None:
        self._path = path
        self._room = limit
        self._tail_bytes = min(_TAIL_BYTES, limit)
        self._file: int | None = None
        self._tail = b""
        self._unwritten = 0

    def write(self, output: bytes) -> None:
        if self._room and self._unwritten:  # the disk was full
            self._write_tail()
        written = self._append(output[: self._room]) if self._room and not self._unwritten else 0
        self._room -= written
        if written < len(output):
            self._unwritten += len(output) - written
            self._tail = (self._tail + output[written:])[-self._tail_bytes :]

    def close(self) -> None:
        self._write_tail()
        if self._file is not None:
            os.close(self._file)

    def _write_tail(self) -> None:
        dropped = self._unwritten - len(self._tail)
        cause = b"the disk was full" if self._room else b"the log reached its limit"
        notice = b"\n[duetto: %d bytes of output were dropped here: %s]\n" % (dropped, cause) if dropped else b""
        if self._unwritten and (written := self._append(notice + self._tail)):
            self._room = max(0, self._room - written)
            self._tail = self._tail[max(0, written - len(notice)) :]
            self._unwritten = len(self._tail)

    def _append(self, content: bytes) -> int:
        try:
            if self._file is None:
                with as_service:
                    os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            return os.write(self._file, content)
        except OSError:
            return 0


class MemoryLimit:
    """The kernel enforces it if the job's cgroup has a limit. Otherwise the supervisor measures the job often."""

    def __init__(self, limit: int, cgroup: str | None) -> None:
        self.limit = limit
        self._cgroup = cgroup

    def exceeded(self) -> bool:
        if self._cgroup:
            with as_service:
                limit, counts = (processes.read(f"{self._cgroup}/memory.{name}") for name in ("max", "events"))
            if limit.strip().isdigit():
                events = dict(map(bytes.split, counts.splitlines()))
                # `oom_kill` also counts kills for a shortage on the whole machine. `oom` counts only this limit.
                return all(events.get(event, b"0") != b"0" for event in (b"oom", b"oom_kill"))
            # A restart of the systemd unit may remove the limit, and the kernel then forgets what the job has used.
            self._cgroup = None
        return processes.memory_in_use(self.limit) > self.limit


def kill_cgroup(cgroup: str) -> None:
    with suppress(OSError), as_service, open(f"{cgroup}/cgroup.kill", "w") as file:
        file.write("1")
