"""How a supervisor starts a command."""
# Importing pathlib would make every supervisor larger, and so slower to fork.
# ruff: noqa: PTH112, PTH113

import errno
import marshal
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from duetto.platform.launch import identity
from duetto.platform.launch.protocol import ProcessSpec, Redirection

_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)
_MACHINE_ERRORS = (errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE)
_MOST_BYTES = 2048  # of a reason, so that one write to a pipe carries it
_FOLDER_SECONDS = 5.0  # for which a job waits for the folder of its output


class StartFailure(NamedTuple):
    """Why a command did not start."""

    reason: str
    status: int  # as a shell would give it
    node_fault: bool = False

    @classmethod
    def of(cls, error: OSError | ValueError) -> "StartFailure":
        if not isinstance(error, OSError):
            return cls(str(error), 126)
        if error.errno in _MACHINE_ERRORS:  # Every user sees why a node was set aside, so the reason names no path.
            return cls(f"cannot start a process: {error.strerror}", 126, node_fault=True)
        subject = os.fsencode(error.filename or "cannot start")[:_MOST_BYTES].decode(errors="backslashreplace")
        return cls(f"{subject}: {error.strerror}", 127 if error.errno == errno.ENOENT else 126)


class Spawner:
    """Starts the processes of a supervisor's jobs."""

    def __init__(self) -> None:
        self._failures, self._failures_input = identity.private_pipe()
        for number in _SIGNALS:  # A forked child need not reset a signal that is caught: exec does it.
            signal.signal(number, lambda *_: None)

    def start(
        self,
        command: Sequence[bytes],
        spec: ProcessSpec,
        log: int,
        stdin: int = 0,
        redirections: Sequence[Redirection] = (),
    ) -> int:
        """Returns the process id. A failure is raised here, or else given by `failures` once the process has ended."""
        if not (identity.has_two_accounts() or spec["cgroup"] or redirections):
            return _spawn(command, spec, log, stdin)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            return os.fork() or self._execute(command, spec, log, stdin, redirections)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def failures(self) -> dict[int, StartFailure]:
        """By process id, since the last call."""
        found = {}
        with open(self._failures, "rb", closefd=False) as pipe, suppress(EOFError):
            while pipe.peek(1):
                pid, *failure = marshal.load(pipe)
                found[pid] = StartFailure(*failure)
        return found

    def _execute(
        self, command: Sequence[bytes], spec: ProcessSpec, log: int, stdin: int, redirections: Sequence[Redirection]
    ) -> NoReturn:
        """The child. It uses no path of the user's choice until it has the user's account alone."""
        status = 126
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.setpgid(0, 0)
            if spec["cgroup"]:
                with identity.as_service:
                    os.write(os.open(f"{spec['cgroup']}/cgroup.procs", os.O_WRONLY), b"0")
            identity.keep_only_user()
            for source, target in ((stdin, 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            _enter(spec)
            for redirection in redirections:
                _redirect(redirection)
            try:
                os.execve(_find_program(command[0], spec), [*command], spec["environment"])
            except OSError as error:
                raise _explained(error, command[0]) from error
        except (OSError, ValueError) as error:
            failure = StartFailure.of(error)
            status = failure.status
            os.write(self._failures_input, marshal.dumps((os.getpid(), *failure)))
            os.write(2, f"duetto: {failure.reason}\n".encode())
        finally:
            os._exit(status)


def _spawn(command: Sequence[bytes], spec: ProcessSpec, log: int, stdin: int) -> int:
    """The job inherits its folder, CPUs and umask from this process, which is far cheaper than a fork."""
    cpus, umask = os.sched_getaffinity(0), os.umask(0o077)
    try:
        _enter(spec)
        try:
            return os.posix_spawn(
                _find_program(command[0], spec),
                [*command],
                spec["environment"],
                file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in ((stdin, 0), (log, 1), (log, 2))],
                setpgroup=0,  # conda's Python lacks `setsid` here, and the supervisor's session has no terminal.
                setsigdef=_SIGNALS,
            )
        except OSError as error:
            raise _explained(error, command[0]) from error
    finally:
        os.sched_setaffinity(0, cpus)
        os.umask(umask)
        os.chdir("/")


def _enter(spec: ProcessSpec) -> None:
    try:
        os.chdir(spec["directory"])
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"working directory {os.fsdecode(spec['directory'])}") from error
    os.umask(spec["umask"])
    if cpus := spec["claim"]["cpus"]:
        with suppress(OSError):  # The CPUs may have been taken offline.
            os.sched_setaffinity(0, cpus)


def _redirect(redirection: Redirection) -> None:
    try:
        file = _open(redirection["path"], redirection["flags"])
    except OSError as error:
        raise OSError(errno.EACCES, error.strerror, f"cannot open {os.fsdecode(redirection['path'])}") from error
    for target in redirection["descriptors"]:
        os.dup2(file, target)


def _open(path: bytes, flags: int) -> int:
    """A tool such as submitit names the output's folder after the job, so it makes it only after submitting."""
    deadline = time.monotonic() + _FOLDER_SECONDS
    while True:
        try:
            return os.open(path, flags | os.O_NOCTTY, 0o666)
        except FileNotFoundError:
            if not flags & os.O_CREAT or time.monotonic() >= deadline:
                raise
        time.sleep(0.05)


def _explained(error: OSError, name: bytes) -> OSError:
    causes = {errno.ENOENT: "command not found", errno.ENOEXEC: "not a program; a script needs a #! line"}
    if error.errno == errno.ENOENT and os.path.isfile(error.filename):
        causes[errno.ENOENT] = "its interpreter was not found; check the #! line and its line ending"
    return OSError(error.errno, causes.get(error.errno or 0, error.strerror), os.fsdecode(name))


def _find_program(name: bytes, spec: ProcessSpec) -> bytes:
    """Search the job's own PATH. `posix_spawnp` would search that of this process."""
    if b"/" in name:
        return name
    for folder in spec["environment"].get(b"PATH", os.defpath.encode()).split(b":"):
        program = (folder or b".") + b"/" + name
        if os.access(program, os.X_OK) and not os.path.isdir(program):
            return program
    raise OSError(errno.ENOENT, "command not found", "")
