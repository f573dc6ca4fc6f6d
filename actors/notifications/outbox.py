"""The messages that wait for one destination. Each destination has its own thread, so a dead one delays no other."""

import json
import logging
import queue
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

log = logging.getLogger(__name__)

MOST_WAITING = 1000  # of one user, for one destination
RETRY_SECONDS: tuple[float, ...] = (10, 60, 300)

_SENT_AT_ONCE = 20
_SENDER_SECONDS = 120
_SENDER = [sys.executable, "-P", "-m", "duetto.actors.notifications.sender"]


class Notification(NamedTuple):
    job: int
    user: str
    url: str
    title: str
    body: str
    kind: str  # Apprise's info, success or failure
    failures: int = 0


class Outbox:
    def __init__(self, name: str) -> None:
        self._name = name
        self._due: queue.SimpleQueue[Notification | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting: Counter[str] = Counter()  # by user, with those that wait to be tried again
        self._overflowing: set[str] = set()
        threading.Thread(target=self._deliver, name=f"notify-{name}", daemon=True).start()

    def __len__(self) -> int:
        with self._lock:
            return self._waiting.total()

    def add(self, message: Notification) -> None:
        with self._lock:
            if self._waiting[message.user] < MOST_WAITING:
                self._waiting[message.user] += 1
                self._due.put(message)
            elif message.user not in self._overflowing:
                self._overflowing.add(message.user)
                self._warn(message, f"{MOST_WAITING:,} messages of {message.user} are waiting, so more are dropped")

    def close(self) -> None:
        self._due.put(None)

    def _deliver(self) -> None:
        while True:
            taken = [self._due.get()]
            while len(taken) < _SENT_AT_ONCE and not self._due.empty():
                taken.append(self._due.get())
            if None in taken:
                return
            batch = list(filter(None, taken))
            again: dict[float, list[Notification]] = {}
            for message, error in zip(batch, _send(batch), strict=True):
                if error:
                    is_last = message.failures == len(RETRY_SECONDS)
                    self._warn(message, f"{error} ({'given up' if is_last else 'it is tried again'})")
                    if not is_last:
                        later = again.setdefault(RETRY_SECONDS[message.failures], [])
                        later.append(message._replace(failures=message.failures + 1))
                        continue
                with self._lock:
                    self._waiting[message.user] -= 1
                    if not self._waiting[message.user]:
                        self._overflowing.discard(message.user)
            for seconds, messages in again.items():
                timer = threading.Timer(seconds, self._put, [messages])
                timer.daemon = True
                timer.start()

    def _put(self, messages: list[Notification]) -> None:
        for message in messages:
            self._due.put(message)

    def _warn(self, message: Notification, reason: str) -> None:
        log.warning("notification not sent", extra={"job": message.job, "destination": self._name, "reason": reason})


def _send(batch: list[Notification]) -> list[str]:
    """Why each message was not sent, or nothing if it was. URLs go through a pipe, where no user can see them."""
    request, output = json.dumps([message._asdict() for message in batch]).encode(), b""
    try:
        output = subprocess.run(_SENDER, input=request, capture_output=True, timeout=_SENDER_SECONDS).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    except OSError as error:
        return [f"cannot start a process: {error.strerror}"] * len(batch)
    errors = ["the sender stopped, or ran out of time"] * len(batch)
    for line in output.splitlines():
        with suppress(ValueError, TypeError):
            position, reason = json.loads(line)
            errors[position] = reason
    return errors
