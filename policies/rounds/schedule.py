"""When a round is worth holding, and when the policy must be woken for one."""

import math
from collections import deque

LONGEST_PAUSE = 6 * 3600.0
"""While jobs could be stopped, a round is held at least this often."""

_POLL_GROWTH = 8
_FIRST_POLL = 1.0


class RoundSchedule:
    """A round is held at every decision, except one that is caused only by planned stops, or by a poll for reports."""

    def __init__(self) -> None:
        self.has_news = True
        self.is_unfinished = False  # the latest round's plan was not all carried out
        self._has_stops = self._has_arrivals = self._held_round = False
        self._next_round = self._requested = math.inf
        self._polls: dict[int, tuple[float, float]] = {}  # by job: when to look for its reports, and when it started
        self._next_poll = math.inf
        self._unlocks: deque[float] = deque()  # when the jobs that started last may first be stopped

    def is_due(self, now: float) -> bool:
        is_routine = (self._has_stops or now >= self._next_poll) and not (self.has_news or self.is_unfinished)
        if not self._held_round and (not is_routine or now >= self._next_round):
            self._held_round, self.is_unfinished = True, False
        return self._held_round

    def note_arrival(self) -> None:
        self.has_news = self._has_arrivals = True

    def note_start(self, job: int, now: float, stoppable_from: float, poll: bool) -> None:
        if now < stoppable_from < math.inf:
            self._unlocks.append(stoppable_from)
        if poll and stoppable_from < math.inf:
            self._polls[job] = (max(stoppable_from, now + _FIRST_POLL), now)

    def note_end(self, job: int, was_planned: bool) -> None:
        self._polls.pop(job, None)
        self._has_stops |= was_planned
        self.has_news |= not was_planned

    def note_reports(self, job: int) -> None:
        self.has_news = True
        self._polls.pop(job, None)

    def request_round(self, time: float) -> None:
        self._requested = min(self._requested, time)

    def close_decision(self, now: float, may_stop: bool, any_waiting: bool) -> float | None:
        """Returns when to wake."""
        while self._unlocks and self._unlocks[0] <= now:
            self._unlocks.popleft()
        if self._held_round or self._next_round <= now:
            self._next_round = min(self._requested, now + LONGEST_PAUSE if may_stop else math.inf)
            if self._has_arrivals and any_waiting and self._unlocks:
                self._next_round = min(self._next_round, self._unlocks[0])  # a new job may deserve that one's room
        if now >= self._next_poll:
            for job, (time, started) in list(self._polls.items()):
                if time <= now and now - started < LONGEST_PAUSE / _POLL_GROWTH:
                    self._polls[job] = (started + _POLL_GROWTH * (now - started), started)
                elif time <= now:
                    del self._polls[job]
        self._next_poll = min(self._polls.values())[0] if self._polls else math.inf
        self.has_news = self._has_stops = self._has_arrivals = self._held_round = False
        self._requested = math.inf
        wake_at = min(self._next_round, self._next_poll)
        return wake_at if wake_at < math.inf else None
