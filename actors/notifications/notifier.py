"""Turns the starts and ends of jobs into messages, after the scheduler has finished its round."""

import asyncio
import logging
import re
from collections import deque

from duetto.actors.notifications.outbox import Notification, Outbox
from duetto.actors.notifications.settings import MAIL, NotificationSettings
from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.recorder import JobChange
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.store.queries import JobRow
from duetto.platform.units import format_duration

log = logging.getLogger(__name__)

EVENTS = ("start", "end", "failure", "requeue")
EACH_TASK = "tasks"
MOST_DESTINATIONS = 10

_READ_AT_ONCE = 100
_GATHER_SECONDS = 0.2
_CLOSING_SECONDS = 4
_LONGEST_NAME = 80
_FAILURES = (pb.FAILED, pb.TIMED_OUT)


class Notifier:
    def __init__(self, settings: NotificationSettings, scheduler: Scheduler) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._changes: deque[JobChange] = deque()
        self._reading: asyncio.Task[None] | None = None
        self._outboxes: dict[str, Outbox] = {}
        self._started_arrays: set[int] = set()
        self._since = scheduler.clock()
        scheduler.spec_checks.append(self.check)
        if settings.mail_url or settings.destinations:
            scheduler.on_changes.append(self._note)

    def check(self, user: str, spec: pb.JobSpec) -> None:
        if not spec.HasField("notify"):
            return
        if unknown := set(spec.notify.events) - {*EVENTS, EACH_TASK}:
            raise InputError(f"{min(unknown)!r:.100} is not an event; choose from {', '.join(EVENTS)} and {EACH_TASK}")
        if len(spec.notify.destinations) > MOST_DESTINATIONS:
            raise InputError(f"a job can notify at most {MOST_DESTINATIONS} destinations")
        for destination in spec.notify.destinations or [MAIL]:
            self._settings.route(user, destination)

    async def close(self) -> None:
        """Messages are not stored, so those that are waiting get a moment to leave."""
        deadline = self._scheduler.clock() + _CLOSING_SECONDS
        while self._scheduler.clock() < deadline and (self._changes or any(map(len, self._outboxes.values()))):
            await asyncio.sleep(0.05)
        if self._reading:
            self._reading.cancel()
        for outbox in self._outboxes.values():
            outbox.close()

    def _note(self, changes: list[JobChange]) -> None:
        self._changes += changes
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read_changes())

    async def _read_changes(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        while self._changes:
            changes = [self._changes.popleft() for _ in range(min(len(self._changes), _READ_AT_ONCE))]
            try:
                rows = self._scheduler.queries.jobs([change.job for change in changes])
                for change in changes:
                    if change.job in rows:
                        self._consider(rows[change.job], change.kind)
            except DuettoError as error:
                log.warning("notifications are lost", extra={"reason": str(error)})
            await asyncio.sleep(0)

    def _consider(self, row: JobRow, kind: str) -> None:
        spec = parse_spec(row.spec)
        if not spec.HasField("notify"):
            return
        events = set(spec.notify.events) - {EACH_TASK} or {"end"}
        if kind == "end":
            self._started_arrays.discard(row.id)
        if not (kind in events or (kind == "end" and "failure" in events and row.state in _FAILURES)):
            return
        if row.parent and EACH_TASK not in spec.notify.events:
            if kind != "start" or row.parent in self._started_arrays:
                return
            row = self._scheduler.queries.job(row.parent)
            self._started_arrays.add(row.id)
            if (self._scheduler.queries.task_summary(row).started or self._since) < self._since:
                return  # It was announced before the service restarted.
        title, body = self._text(row, kind)
        outcome = "failure" if row.state in _FAILURES else "success" if row.state == pb.SUCCEEDED else "info"
        routes = set()
        for destination in spec.notify.destinations or [MAIL]:
            try:
                routes.add(self._settings.route(row.user, destination))
            except InputError as error:  # The settings have changed since the job was submitted.
                log.warning("notification not sent", extra={"job": row.id, "reason": str(error)})
        for name, url in routes:
            if name not in self._outboxes:
                self._outboxes[name] = Outbox(name)
            self._outboxes[name].add(
                Notification(row.id, row.user, url, title, body, outcome if kind == "end" else "info")
            )

    def _text(self, row: JobRow, kind: str) -> tuple[str, str]:
        """It holds only what every user may see: the reason for a failure can name private paths."""
        what = f"array {row.id}" if row.tasks else f"job {row.id}"
        what += f", task {row.array_index} of array {row.parent}" if row.parent else ""
        ending = STATES[row.state].value.replace("_", " ").replace("cancelled", "was cancelled")
        verb = {"start": "started", "requeue": "is back in the queue"}.get(kind, ending)
        title = f"Duetto {what} ({_plain(row.name.decode(errors='replace'))}) {verb}"
        lines = [f"{title}.", f"User: {_plain(row.user)}"]
        if kind == "end" and row.tasks:
            counts = self._scheduler.queries.task_summary(row).counts
            lines.append(f"Tasks: {', '.join(f'{n} {STATES[state].value}' for state, n in counts.items() if n)}")
        elif kind == "end" and row.started and row.ended:
            lines.append(f"Run time: {format_duration(row.ended - row.started)}")
            lines += [] if row.exit_code is None else [f"Exit status: {row.exit_code}"]
        return title, "\n".join([*lines, f"Details: duetto status {row.id}"])


def _plain(text: str) -> str:
    """A user's text with nothing that mail, chat or a web page reads as a header, a mention, a link or markup."""
    return re.sub(r"[^\w .,+=-]", "_", text[:_LONGEST_NAME])
