"""What the small programs that Duetto runs inside a job have in common: how they start, and how they hand over."""
# Importing pathlib would slow the start of each of them.
# ruff: noqa: PTH109, PTH120

import errno
import os
import signal
import sys
import warnings  # noqa: F401  # `os.execvpe` imports it, which it could not do from inside a container.
from typing import NoReturn

from duetto.platform.launch import processes

Environment = dict[bytes, bytes]

# This stands in for the packages, so that a helper starts without `site` and imports none of the rest of Duetto.
_BOOTSTRAP = (
    "import sys; package = type(sys)('duetto'); package.__path__ = [sys.argv.pop(1)];"
    "sys.modules['duetto'] = sys.modules['duetto.platform'] = package;"
    "from duetto.platform.launch.%s import main; main()"
)


def helper_command(module: str) -> tuple[bytes, ...]:
    """The command that runs `main` of a module in this folder, on this machine."""
    platform = os.path.dirname(os.path.dirname(__file__))
    return tuple(map(os.fsencode, (sys.executable, "-I", "-S", "-c", _BOOTSTRAP % module, platform)))


def original_environment() -> Environment:
    """This process's environment as it was given. Python itself adds LC_CTYPE in the C locale."""
    entries = processes.read("/proc/self/environ").split(b"\0")
    return dict(entry.partition(b"=")[::2] for entry in entries if entry)


def default_shell(environment: Environment) -> bytes:
    shells = (environment.get(b"SHELL", b""), b"/bin/bash")
    return next((shell for shell in shells if os.access(shell, os.X_OK)), b"/bin/sh")


def enter_directory(directory: bytes, environment: Environment) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        exit_with(126, f"working directory {os.fsdecode(directory)}: {error.strerror}")
    environment[b"PWD"] = directory if directory.startswith(b"/") else os.getcwdb()


def become(command: list[bytes], environment: Environment) -> NoReturn:
    """Replace this process with the command, by default a shell. If it cannot, it says why and exits as shells do."""
    command = command or [default_shell(environment)]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        causes = {errno.ENOENT: "command not found", errno.ENOEXEC: "not a program; a script needs a #! line"}
        cause = causes.get(error.errno or 0, error.strerror)
        exit_with(127 if error.errno == errno.ENOENT else 126, f"{os.fsdecode(command[0])}: {cause}")


def exit_with(status: int, problem: str) -> NoReturn:
    os.write(2, os.fsencode(f"duetto: {problem}\n"))
    os._exit(status)
