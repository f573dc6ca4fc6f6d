"""For use inside a job: report its progress, and notice when it is asked to stop.

Outside Duetto, `progress` does nothing and `should_stop` is always false. Only the standard library is imported.
"""

import atexit
import os
import signal
from contextlib import suppress
from types import FrameType
from typing import Any, SupportsFloat

__all__ = ["progress", "should_stop"]

_signalled = False
_earlier_handler: Any = None


def progress(done: SupportsFloat, total: SupportsFloat) -> None:
    """Say how much of the job's work is done, counting its earlier runs too. A call takes a few microseconds."""
    line = b"%r %r\n" % (float(done), float(total))
    if path := os.environ.get("DUETTO_PROGRESS"):
        with suppress(OSError):  # A full disk must not end the job.
            # The file is overwritten before it is cut to length, so that a reader never finds it empty.
            file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.ftruncate(file, os.write(file, line))
            finally:
                os.close(file)


def should_stop() -> bool:
    """Whether the job's stop signal has come. When it has, save the job's work and exit.

    From the first call in the main thread, the signal no longer ends the process. A handler that the program had
    installed is still called.
    """
    global _earlier_handler
    number = int(os.environ.get("DUETTO_STOP_SIGNAL") or 0)
    if number and _earlier_handler is None:
        with suppress(ValueError):  # Only the main thread can install a handler.
            _earlier_handler = signal.signal(number, _note_signal) or signal.SIG_DFL
            atexit.register(_ignore_at_exit, number)
    return _signalled


def _note_signal(number: int, frame: FrameType | None) -> None:
    global _signalled
    _signalled = True
    if callable(_earlier_handler) and _earlier_handler is not signal.default_int_handler:
        _earlier_handler(number, frame)


def _ignore_at_exit(number: int) -> None:
    """Python removes its handlers well before it has shut down, so a late signal would still end the process."""
    if signal.getsignal(number) is _note_signal:
        signal.signal(number, signal.SIG_IGN)


def _restore_sigterm() -> None:
    """`multiprocessing` ends its workers with SIGTERM, so a forked child must not go on ignoring it."""
    global _earlier_handler
    if signal.getsignal(signal.SIGTERM) is _note_signal:
        signal.signal(signal.SIGTERM, _earlier_handler)
        _earlier_handler = None


os.register_at_fork(after_in_child=_restore_sigterm)
