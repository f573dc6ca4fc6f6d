"""How a supervisor starts a command."""
# Importing pathlib would slow the start of every supervisor.
# ruff: noqa: PTH112, PTH113

import errno
import os
import signal
from contextlib import suppress
from typing import Any

from duetto.platform.launch.protocol import ProcessSpec

_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


def spawn(command: Any, spec: ProcessSpec, output: int) -> int:
    """The job inherits its folder, CPUs and umask from this process, which is far cheaper than a fork."""
    try:
        os.chdir(spec["directory"])
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"working directory {os.fsdecode(spec['directory'])}") from error
    cpus, umask = os.sched_getaffinity(0), os.umask(spec["umask"])
    try:
        with suppress(OSError):  # The CPUs may have been taken offline.
            os.sched_setaffinity(0, spec["claim"]["cpus"] or cpus)
        return os.posix_spawn(
            _find_program(command[0], spec["environment"].get(b"PATH", os.defpath.encode())),
            command,
            spec["environment"],
            file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)],
            setpgroup=0,  # conda's Python lacks `setsid` here, and the supervisor's session has no terminal.
            setsigdef=_SIGNALS,
        )
    except OSError as error:
        causes = {errno.ENOENT: "command not found", errno.ENOEXEC: "not a program; a script needs a #! line"}
        if error.errno == errno.ENOENT and os.path.isfile(error.filename):
            causes[errno.ENOENT] = "its interpreter was not found; check the #! line and its line ending"
        raise OSError(error.errno, causes.get(error.errno or 0, error.strerror), os.fsdecode(command[0])) from error
    finally:
        os.sched_setaffinity(0, cpus)
        os.umask(umask)
        os.chdir("/")


def _find_program(name: bytes, path: bytes) -> bytes:
    """Search the job's own PATH. `posix_spawnp` would search that of this process."""
    if b"/" in name:
        return name
    for folder in path.split(b":"):
        program = (folder or b".") + b"/" + name
        if os.access(program, os.X_OK) and not os.path.isdir(program):
            return program
    raise OSError(errno.ENOENT, "command not found", "")
