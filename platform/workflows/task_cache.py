"""Skips a task whose commands and files are the same as when it last succeeded.

A task that names outputs runs under this module, as a program on its own node and under its own account, so the
service never reads users' files. The client asks the same question first, so that such a task need not even queue.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from duetto.platform.topology import DeviceKind
    from duetto.platform.workflows.spec import Task, Variant

RECORDS = ".duetto-tasks"
"""The folder, in a workflow's directory, that holds a record of each task's last successful run."""

_LAUNCHER = ("sh", "-c", f'exec "$DUETTO_PYTHON" -E -P -m {__spec__.name} "$@"', "duetto")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Fingerprints = dict[str, tuple[list[int], str]]
"""By file: its size and times of change, which spare reading it again, and the digest of its content."""


class TaskFiles(NamedTuple):
    """What decides whether a task must run again. Each member of a gang keeps a record of its own."""

    commands: Sequence[str]  # a digest for each of its variants; in a job, the first is that of the one that runs
    inputs: Sequence[str]
    outputs: Sequence[str]
    directory: Path = Path()

    @classmethod
    def of(cls, task: "Task", directory: Path = Path()) -> "TaskFiles":
        return cls(
            list(map(_command_digest, task.variants.values())), task.input_files, sorted(task.output_sizes), directory
        )

    def record_file(self, rank: int) -> Path:
        return self.directory / RECORDS / f"{_digest(self.outputs)}.{rank}.json"

    def is_up_to_date(self) -> bool:
        try:
            records = [json.loads(self.record_file(0).read_bytes())]
            records += [json.loads(self.record_file(rank).read_bytes()) for rank in range(1, records[0]["nodes"])]
            return all(
                record["command"] in self.commands and self._match(self.inputs, record["inputs"]) for record in records
            ) and any(self._match(self.outputs, record["outputs"]) for record in records)
        except (OSError, ValueError, LookupError, TypeError):  # a missing file or a damaged record means another run
            return False

    def _match(self, names: Iterable[str], recorded: Fingerprints) -> bool:
        found = self.fingerprints(names, recorded)
        return found.keys() == recorded.keys() and all(found[name][1] == recorded[name][1] for name in found)

    def fingerprints(self, names: Iterable[str], known: Mapping[str, tuple[list[int], str]] = {}) -> Fingerprints:
        found: Fingerprints = {}
        for name in names:
            for file in files_under(self.directory / name):
                key, status = os.path.relpath(file, self.directory), file.stat()
                stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
                if key in known and known[key][0] == stamp:
                    found[key] = known[key]
                else:
                    with file.open("rb") as content:
                        found[key] = stamp, hashlib.file_digest(content, "sha256").hexdigest()
        return found


def files_under(path: Path) -> Iterator[Path]:
    """The file itself, or all the files in a folder. Raises `OSError` if there is neither."""
    path.stat()
    return (file for file in (path, *path.rglob("*")) if file.is_file() and RECORDS not in file.parts)


def cached_command(task: "Task", kind: "DeviceKind") -> tuple[str, ...]:
    """The command of the task's job on this kind of device."""
    variant = task.variants[kind]
    if not task.outputs or not variant.argv:
        return variant.argv
    files = TaskFiles.of(task)
    counts = map(str, (variant.nodes, len(files.inputs), len(files.outputs)))
    commands = ",".join([_command_digest(variant), *files.commands])
    return (*_LAUNCHER, commands, *counts, *files.inputs, *files.outputs, *variant.argv)


def _command_digest(variant: "Variant") -> str:
    return _digest([variant.argv, variant.bitstream])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _run(files: TaskFiles, command: Sequence[str], nodes: int) -> int:
    if files.is_up_to_date():
        print("duetto: the task was not run again, since its command and files are unchanged", file=sys.stderr)
        return 0
    record = files.record_file(int(os.environ["DUETTO_RANK"]) if nodes > 1 else 0)
    record.unlink(missing_ok=True)
    inputs = files.fingerprints(files.inputs)
    for output in (record, *map(Path, files.outputs)):
        output.parent.mkdir(parents=True, exist_ok=True)

    stopped: list[int] = []
    for number in _STOP_SIGNALS:  # The command gets the signal too, and must have its time to stop.
        signal.signal(number, lambda number, _: stopped.append(number))
    status = subprocess.call(command)
    if status or stopped:
        return 128 - status if status < 0 else status or 128 + stopped[0]

    # One member of a gang may end before another has written the outputs.
    outputs = files.fingerprints(name for name in files.outputs if nodes == 1 or Path(name).exists())
    record.write_text(json.dumps({"command": files.commands[0], "nodes": nodes, "inputs": inputs, "outputs": outputs}))
    return 0


def main(words: Sequence[str]) -> int | str:
    nodes, inputs, outputs = map(int, words[1:4])
    names, command = words[4 : 4 + inputs + outputs], words[4 + inputs + outputs :]
    try:
        return _run(TaskFiles(words[0].split(","), names[:inputs], names[inputs:]), command, nodes)
    except OSError as error:
        role = "input " if error.filename in names[:inputs] else "output " if error.filename in names else ""
        return f"duetto: {role}{error.filename}: {error.strerror}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
