"""Runs the scheduler on an event loop. It flushes once for each batch of events, and when the core asks to be woken."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.errors import ExhaustedError
from duetto.platform.launch.messages import AttemptResult, ProgressReport, UsageReport
from duetto.platform.topology import Node

_RETRY_SECONDS = 1.0  # before a commit that failed is tried again


def steady_clock() -> Callable[[], float]:
    """A clock that starts at the present Unix time, and ignores later changes to the system's clock."""
    offset = time.time() - time.monotonic()
    return lambda: offset + time.monotonic()


class SchedulerLoop:
    """It is also the worker manager's listener. `fail` gets any error that makes the core and the store disagree."""

    scheduler: Scheduler

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail
        self._event_loop = asyncio.get_running_loop()
        self._soon: asyncio.Handle | None = None
        self._later: asyncio.Handle | None = None
        self._waiters: dict[int, list[tuple[set[int], asyncio.Event]]] = defaultdict(list)

    def attach(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        scheduler.on_ended.append(self._wake_waiters)

    def node_up(self, node: Node) -> None:
        self._deliver(lambda: self.scheduler.node_up(node))

    def node_down(self, name: str, reason: str) -> None:
        self._deliver(lambda: self.scheduler.node_down(name, reason))

    def progressed(self, reports: list[ProgressReport]) -> None:
        """A report needs no decision and no commit, so it wakes nothing."""
        try:
            self.scheduler.progressed(reports)
        except Exception as error:
            self._fail(error)

    def measured(self, reports: list[UsageReport]) -> None:
        self.scheduler.measured(reports)

    def ended(self, results: list[AttemptResult]) -> None:
        self._deliver(lambda: self.scheduler.ended(results))

    def wake(self) -> None:
        self._soon = self._soon or self._event_loop.call_soon(self._flush)

    def settle(self) -> None:
        """Make a caller's change durable before the reply."""
        self._flush()
        if self.scheduler.blocked:
            raise ExhaustedError(f"{self.scheduler.blocked}; the change is in force, but not saved until there is room")

    async def until_ended(self, jobs: Collection[int], timeout: float | None) -> None:
        """Returns at the timeout, or when all these unfinished jobs may have ended. The caller must check."""
        waiter = (set(jobs), asyncio.Event())
        for job in waiter[0]:
            self._waiters[job].append(waiter)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter[1].wait(), timeout)
        finally:
            for job in waiter[0]:
                self._waiters[job] = [other for other in self._waiters[job] if other is not waiter]
                if not self._waiters[job]:
                    del self._waiters[job]

    def _wake_waiters(self, ended: list[int]) -> None:
        for job in ended:
            for remaining, done in self._waiters.pop(job, ()):
                remaining.discard(job)
                if not remaining:
                    done.set()

    def _deliver(self, event: Callable[[], None]) -> None:
        try:
            event()
        except Exception as error:
            self._fail(error)
        self.wake()

    def _flush(self) -> None:
        for handle in (self._soon, self._later):
            if handle:
                handle.cancel()
        self._soon = self._later = None
        try:
            self.scheduler.flush()
        except Exception as error:
            self._fail(error)
            return
        if self.scheduler.blocked:
            self._later = self._event_loop.call_later(_RETRY_SECONDS, self._flush)
        elif (wake_at := self.scheduler.core.wake_at) is not None and not self.scheduler.paused:
            self._later = self._event_loop.call_later(max(wake_at - self.scheduler.clock(), 1e-3), self._flush)
