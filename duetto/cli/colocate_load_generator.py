"""The load generator of `duetto colocate run`, which keeps every network busy."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from duetto.cli.output import printable, warn
from duetto.platform.errors import DuettoError
from duetto.serving.mix import POLL_SECONDS, RunningMix

_MAX_WAITING = 16


class LoadGenerator:
    """It starts at once, and stops when the mix is closed."""

    def __init__(self, mix: RunningMix) -> None:
        self._mix = mix
        self._senders: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()
        self.failed = 0
        self._start_senders()

    def run_for(self, seconds: float, progress: Callable[[float], None], *, watch: bool) -> None:
        """Return when the time is over, or on Ctrl-C."""
        start = time.monotonic()
        with suppress(KeyboardInterrupt):
            while (passed := time.monotonic() - start) < seconds:
                progress(passed)
                time.sleep(min(POLL_SECONDS, seconds - passed))
                if watch:
                    try:
                        self._mix.follow_edits(lambda change: print(printable(change)))
                    except DuettoError as error:
                        warn(f"the edit was not applied: {error}")
                    self._start_senders()

    def _start_senders(self) -> None:
        for name in self._mix.runner.running():
            if not (name in self._senders and self._senders[name].is_alive()):
                self._senders[name] = threading.Thread(target=self._send_requests, args=(name,), daemon=True)
                self._senders[name].start()

    def _send_requests(self, name: str) -> None:
        with suppress(DuettoError):  # The network has been removed.
            while True:
                future = self._mix.runner.submit(name, self._mix.example(name), max_waiting=_MAX_WAITING)
                future.add_done_callback(self._count_failure)

    def _count_failure(self, future: Future[Any]) -> None:
        if error := future.exception():
            with self._lock:
                self.failed += 1
                if self.failed == 1:
                    warn(f"a request failed: {error}")
