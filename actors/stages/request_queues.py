"""The requests of one network or pipeline that have been accepted and have not finished, and their statistics."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duetto.actors.stages.routes import StageRoute
from duetto.actors.stages.shared_buffers import SharedBuffer
from duetto.policies.colocation.live_estimates import Activity
from duetto.policies.colocation.ordering import Allowance, RateAccount
from duetto.policies.inference.serialisation import Serialised

_TURNAROUND_SECONDS = 0.02  # A client that sends its next request within this time counts as busy meanwhile.

Deliver = Callable[[Callable[[], None]], object]
"""This runs the function that completes a request's future, on a thread of its choice."""


class Hop(NamedTuple):
    """The next segments of a route that the same stages run."""

    segments: StageRoute
    unit: str
    fraction: float

    def first_part(self, fraction: float) -> "Hop":
        """Return the fewest leading segments that do this much of a request."""
        for count, total in enumerate(itertools.accumulate(segment.fraction for segment in self.segments), 1):
            if total >= fraction:
                return Hop(self.segments[:count], self.unit, total)
        return self


@dataclass(eq=False)
class QueuedRequest:
    item: Serialised  # It is kept, so that the request can start again if a stage dies.
    choose_route: Callable[[], StageRoute]
    deliver: Deliver
    future: Future[Any] = field(default_factory=Future)
    route: StageRoute = ()
    position: int = 0  # This many of the route's segments have run.
    hop: Hop | None = None
    value: Serialised | None = None  # This is the input of the next segment, or None if that is in the buffer.
    buffer: SharedBuffer | None = None
    running: bool = False
    deaths: int = 0

    def restart(self) -> None:
        self.route, self.position, self.hop, self.value = (), 0, None, self.item

    def next_hop(self) -> Hop:
        if self.hop is None:
            self.route = self.route or self.choose_route()
            stages = self.route[self.position].stages
            segments = list(itertools.takewhile(lambda each: each.stages == stages, self.route[self.position :]))
            self.hop = Hop(segments, stages[0].group.model, sum(segment.fraction for segment in segments))
        return self.hop


class RequestQueue:
    """The dispatcher's lock guards it."""

    def __init__(self, now: float) -> None:
        self.waiting: deque[QueuedRequest] = deque()
        self.started: list[QueuedRequest] = []
        self.undelivered = 0  # This many have ended, but their futures are not yet done.
        self.allowance = Allowance()
        self.activity = Activity()
        self.closing = False
        self._accounts: dict[str, RateAccount] = {}
        self._updated = self._last_busy = self._next_start = now

    def account(self, unit: str) -> RateAccount:
        if unit not in self._accounts:
            self._accounts[unit] = RateAccount(self.allowance)
        return self._accounts[unit]

    def allow(self, allowance: Allowance) -> None:
        self.allowance = allowance
        for account in self._accounts.values():
            account.allowance = allowance

    def advance(self, now: float) -> None:
        """Account for the time since the last call, during which the requests have not changed."""
        seconds, activity = now - self._updated, self.activity
        if present := len(self.waiting) + len(self.started):
            self._last_busy = now
            activity.request_seconds += present * seconds
            if self.waiting or not all(request.running for request in self.started):
                activity.waiting_seconds += seconds
        busy_seconds = max(0.0, min(now, self._last_busy + _TURNAROUND_SECONDS) - self._updated)
        for account in self._accounts.values():
            account.advance(seconds, busy_seconds)
        activity.seconds += seconds
        self._updated = now

    def ready(self, now: float, max_started: int) -> Iterator[QueuedRequest]:
        """List the requests that could run now, the oldest first."""
        yield from [request for request in self.started if not request.running]
        if self.waiting and len(self.started) < max_started and self.next_start <= now:
            yield self.waiting[0]

    def start_next(self, now: float) -> None:
        self.started.append(self.waiting.popleft())
        interval = 1 / self.allowance.limit
        self._next_start = max(self._next_start, now - interval) + interval  # After a delay, it may catch up by one.

    @property
    def next_start(self) -> float:
        """A queue that is closing ignores its limit, at which its last requests could take minutes."""
        return -math.inf if self.closing else self._next_start
