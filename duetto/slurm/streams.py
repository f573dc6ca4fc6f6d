"""Connects a step's tasks to srun's own input and output, or to the files that its options name."""

import os
import select
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from duetto.client.job_process import JobProcess
from duetto.platform.errors import DuettoError
from duetto.slurm.file_names import filled, is_per_task
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options
from duetto.slurm.values import is_appending

_OPTIONS = ("input", "output", "error")  # by descriptor
_LONGEST_LINE = 1 << 16  # A longer one is passed on in pieces.
_writing = threading.Lock()


class Output:
    """One task's output on its way to a descriptor, in whole lines, so that those of several tasks do not mix."""

    def __init__(self, descriptor: int, label: bytes, *, is_buffered: bool) -> None:
        self._descriptor, self._label, self._is_buffered = descriptor, label, is_buffered or bool(label)
        self._rest = b""

    def write(self, data: bytes) -> None:
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # A progress bar ends its lines with \r.
        if not self._is_buffered or len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._rest = data[end:]
        self._send(data[:end])

    def close(self) -> None:
        self._send(self._rest and self._rest + b"\n" * bool(self._label))

    def _send(self, data: bytes) -> None:
        if self._label:
            data = b"".join(self._label + line for line in data.splitlines(keepends=True))
        with _writing:
            while data:
                select.select([], [self._descriptor], [])  # Another program may have left it non-blocking.
                with suppress(BlockingIOError):
                    data = data[os.write(self._descriptor, data) :]


class Streams:
    """A file that belongs to one task is opened on that task's node. srun opens the others."""

    def __init__(self, options: Options, tasks: int, directory: str) -> None:
        self._options, self._tasks, self._directory = options, tasks, directory
        self._choices = [options.get(name) or "all" for name in _OPTIONS]
        self._joins_errors = not options.get("error") and self._is_file(1)
        self._appends = is_appending(options)
        self._opened: dict[Path, int] = {}

    def task_variables(self, values: Mapping[str, str | int]) -> dict[str, str]:
        """These tell `launch` which files to open."""
        paths = {d: filled(self._choices[d], values) for d in (0, 1, 2) if self._is_on_node(d)}
        if self._joins_errors and 1 in paths:
            paths[2] = paths[1]
        variables = {f"DUETTO_SLURM_FILE_{descriptor}": path for descriptor, path in paths.items()}
        return {**variables, "DUETTO_SLURM_APPEND": "1" * self._appends}

    def outputs(self, values: Mapping[str, str | int]) -> dict[str, Output]:
        label = f"{values['t']:{len(str(self._tasks - 1))}}: ".encode() if "label" in self._options else b""
        output = self._descriptor(1, values)
        errors = output if self._joins_errors and not self._is_on_node(1) else self._descriptor(2, values)
        is_buffered = "unbuffered" not in self._options and self._tasks > 1
        return {
            "stdout": Output(output, label, is_buffered=is_buffered),
            "stderr": Output(errors, label, is_buffered=is_buffered),
        }

    def open_input(self, values: Mapping[str, str | int]) -> int:
        if not self._is_file(0) or self._is_on_node(0):
            return 0
        return self._open(filled(self._choices[0], values), os.O_RDONLY)

    def pass_input(self, source: int, processes: Sequence[JobProcess]) -> None:
        """Every task gets all of it, unless --input names one task."""
        readers = [p for rank, p in enumerate(processes) if self._includes(0, rank) and not self._is_on_node(0)]
        for process in set(processes) - set(readers):
            process.close_input()

        def copy() -> None:
            with suppress(OSError):
                while readers and (data := os.read(source, _LONGEST_LINE)):
                    for process in readers:
                        with suppress(DuettoError):
                            process.write(data)
            for process in readers:
                process.close_input()

        threading.Thread(target=copy, daemon=True).start()

    def _is_file(self, descriptor: int) -> bool:
        choice = self._choices[descriptor]
        return choice.lower() not in ("all", "none") and not choice.isdecimal()

    def _is_on_node(self, descriptor: int) -> bool:
        return is_per_task(self._choices[descriptor]) and not (descriptor and "label" in self._options)

    def _includes(self, descriptor: int, rank: int) -> bool:
        choice = self._choices[descriptor].lower()
        return int(choice) == rank if choice.isdecimal() else choice != "none"

    def _descriptor(self, descriptor: int, values: Mapping[str, str | int]) -> int:
        if not self._includes(descriptor, int(values["t"])):
            return self._open(os.devnull, os.O_WRONLY)
        if not self._is_file(descriptor) or self._is_on_node(descriptor):
            return descriptor
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self._appends else os.O_TRUNC)
        return self._open(filled(self._choices[descriptor], values), flags)

    def _open(self, name: str, flags: int) -> int:
        path = Path(self._directory, name)
        if path not in self._opened:
            try:
                self._opened[path] = os.open(path, flags, 0o666)
            except OSError as error:
                raise CommandError(f"Could not open {path}: {error.strerror}") from error
        return self._opened[path]
