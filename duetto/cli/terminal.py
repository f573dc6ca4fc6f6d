"""Connects this process's terminal, or its pipes, to a command inside a job."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from duetto.cli.output import printable
from duetto.cli.queueing import outcome_text
from duetto.client import Client, JobStatus
from duetto.client.job_process import JobProcess
from duetto.platform.errors import DuettoError

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_CONTROL_C = b"\x03"
_READ_BYTES = 1 << 17
_QUIET_SECONDS = 1.0  # A job that starts this soon needs no explanation.
_LONGEST_PAUSE = 0.5


def size() -> tuple[int, int] | None:
    """The terminal's rows and columns, if standard input, output and error are all a terminal."""
    if not all(map(os.isatty, (0, 1, 2))):
        return None
    columns, rows = os.get_terminal_size(1)
    return rows, columns


def variables() -> dict[str, str | None]:
    """What a command needs to know about this terminal. Its job may have been submitted from another one."""
    return {name: os.environ.get(name) for name in ("TERM", "COLORTERM")} if size() else {}


def wait_until_running(client: Client, job: int) -> JobStatus:
    """Says on standard error why the job waits, whenever the reason changes."""
    began, told, pause = time.monotonic(), "", 0.01
    while (status := client.status(job)).state == "pending":
        if time.monotonic() - began > _QUIET_SECONDS:
            why = client.why(job)
            if why["state"] == "pending" and why["code"] != told:
                told = why["code"]
                print(f"Job {job} is waiting: {printable(why['message'])}", file=sys.stderr)
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    if status.state != "running":
        raise DuettoError(f"job {job} did not start; it {printable(_ending(status))}")
    return status


def attach(process: JobProcess) -> int:
    """Pass on input, output, signals and the terminal's size until the command ends. Returns its exit status.

    Call it from the main thread. SIGTERM and SIGHUP end the command, and so does Ctrl-C while the service is away.
    """
    ended_by: list[int] = []

    def end(number: int) -> None:
        ended_by.append(number)
        process.close()

    def pass_on(number: int) -> None:
        process.send_signal(number) if process.attempt and process.is_connected else end(number)

    def resize(_: int) -> None:
        if present := size():
            process.resize(*present)

    handlers = {**dict.fromkeys(_PASSED_ON, pass_on), **dict.fromkeys(_ENDING, end), signal.SIGWINCH: resize}
    with process, handling(handlers), ExitStack() as stack:
        try:
            process.on_connection = _tell_of_connection
            process.wait_started()
            if process.has_terminal:
                stack.enter_context(_raw_terminal())
                resize(signal.SIGWINCH)
            stack.enter_context(_copying_input(process, end))
            for stream, data in process:
                _write_all(1 if stream == "stdout" else 2, data)
            return process.wait()
        except DuettoError:
            if not ended_by:
                raise
            return 128 + ended_by[0]


@contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[[int], object]]) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays ignored."""
    earlier = {number: signal.getsignal(number) for number in handlers}
    try:
        for number in handlers:
            if earlier[number] is not signal.SIG_IGN:
                signal.signal(number, lambda received, _: handlers[signal.Signals(received)](received))
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def _raw_terminal() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)  # What was typed ahead is kept.
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


@contextmanager
def _copying_input(process: JobProcess, end: Callable[[int], None]) -> Iterator[None]:
    """Once the command has ended, no more input is taken from whatever reads it next."""
    stopped, stop = os.pipe()

    def copy() -> None:
        with suppress(OSError, DuettoError):
            while stopped not in select.select([0, stopped], [], [])[0] and (data := os.read(0, _READ_BYTES)):
                if process.has_terminal and _CONTROL_C in data and not process.is_connected:
                    end(signal.SIGINT)
                process.write(data)
        process.close_input()
        os.close(stopped)

    threading.Thread(target=copy, daemon=True).start()
    try:
        yield
    finally:
        os.close(stop)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [descriptor], [])  # Another program may have left the descriptor non-blocking.
        with suppress(BlockingIOError):
            rest = rest[os.write(descriptor, rest) :]


def _tell_of_connection(is_connected: bool) -> None:
    text = "connected again" if is_connected else "the connection was lost; the command goes on. Ctrl-C stops waiting"
    with suppress(OSError):
        os.write(2, (f"\r\nduetto: {text}\r\n" if os.isatty(2) else f"duetto: {text}\n").encode())


def _ending(job: JobStatus) -> str:
    return f"was {outcome_text(job)}" if job.state == "cancelled" else outcome_text(job)
