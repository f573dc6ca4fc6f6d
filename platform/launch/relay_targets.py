"""What a relay connects its caller to: a command on pipes, a command on a terminal, or a TCP port."""

import fcntl
import os
import signal
import socket
import termios
from contextlib import suppress
from typing import NoReturn

from duetto.platform.launch.helpers import become, enter_directory, helper_command, original_environment
from duetto.platform.launch.relay_frames import STDERR, STDOUT, RelayStart

_IUTF8 = 0o40000  # With it, the terminal erases a whole UTF-8 character. Python 3.11's termios lacks the name.
_CONTROL_D = b"\x04"


class Target:
    """Its descriptors never block."""

    pid = 0
    input: int | None
    outputs: dict[int, int]  # the kind of frame for each descriptor that is still open
    hang_up_signal = signal.SIGTERM

    def close_input(self) -> None:
        raise NotImplementedError

    def resize(self, rows: int, columns: int) -> None:
        """Only a terminal has a size."""


class PipedCommand(Target):
    def __init__(self, start: RelayStart) -> None:
        (stdin, self.input), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self.outputs = {from_stdout: STDOUT, from_stderr: STDERR}
        self.pid = os.fork() or _become_command(start, (stdin, stdout, stderr))
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        for descriptor in (self.input, *self.outputs):
            os.set_blocking(descriptor, False)

    def close_input(self) -> None:
        if self.input is not None:
            os.close(self.input)
        self.input = None


class TerminalCommand(Target):
    """The terminal's own side stays open here, so that a command may close it and open /dev/tty later."""

    hang_up_signal = signal.SIGHUP

    def __init__(self, start: RelayStart, size: tuple[int, int]) -> None:
        self._master, terminal = os.openpty()
        modes = termios.tcgetattr(terminal)
        modes[0] |= _IUTF8
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        self.resize(*size)
        self.input, self.outputs = self._master, {self._master: STDOUT}
        self.pid = os.fork() or _become_command(start, (terminal, terminal, terminal))
        os.set_blocking(self._master, False)

    def close_input(self) -> None:
        if self.input is not None:
            with suppress(OSError):
                os.write(self._master, _CONTROL_D)
        self.input = None

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self._master, (rows, columns))


class Port(Target):
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((b"localhost", port))  # type: ignore[arg-type]  # Text would load a codec.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)
        self.input, self.outputs = self._socket.fileno(), {self._socket.fileno(): STDOUT}

    def close_input(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self.input = None


def open_target(start: RelayStart) -> Target:
    if start["port"]:
        return Port(start["port"])
    return TerminalCommand(start, start["terminal"]) if start["terminal"] else PipedCommand(start)


def _become_command(start: RelayStart, standard: tuple[int, int, int]) -> NoReturn:
    try:
        os.setsid()
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        if start["terminal"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if start["cpus"]:
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [allowed[position % len(allowed)] for position in start["cpus"]])
        environment = original_environment()
        if start["directory"] and not start["startup"]:
            enter_directory(start["directory"], environment)
        for name, is_set, value in (entry.partition(b"=") for entry in start["environment"]):
            environment.pop(name, None)
            if is_set:
                environment[name] = value
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        first_step = [*helper_command("startup"), start["startup"]] if start["startup"] else []
        become([*first_step, *start["command"]], environment)
    finally:
        os._exit(126)
