"""Which jobs have waited too long."""

import math
from collections.abc import Iterator

from sortedcontainers import SortedList

from duetto.platform.core.jobs import Job
from duetto.platform.core.rules import Ageing
from duetto.platform.core.state import Entry, State
from duetto.platform.core.waiting_work import ExpectedWait, WaitingWork

_EASY_EXTRA = 4  # a job of no more than the mean size is allowed so many times more than the widest
_MOST_SHORTENED = 256  # jobs of one list whose times are worked out again at once
_MOST_GROWTH = 4  # a later burst of work lengthens the wait that a job is allowed, by up to this factor

_ListKey = tuple[int, str, bool]  # priority, kind of device, and whether the times are those at which jobs are due


class OverdueJobs:
    """Ready jobs in the order in which they fall overdue.

    A job that tells its run time is given the time at which it is due when it becomes ready. The others are kept in
    order of arrival, because the wait that they are allowed follows the run times seen lately.
    """

    def __init__(self, state: State, settings: Ageing) -> None:
        self._state = state
        self.settings = settings
        self.work = WaitingWork(state)
        self._new: dict[int, Entry] = {}
        self._sorted: dict[_ListKey, SortedList[tuple[float, int]]] = {}
        self._places: dict[int, tuple[_ListKey, float, ExpectedWait | None]] = {}  # no wait if it was put off
        self._overtaken: dict[str, tuple[int, float]] = {}  # by kind: the latest start ahead of a higher priority
        self._keyed_typical = 0.0  # the longest typical run time from which a time was worked out
        self._next_due = math.inf

    @property
    def next_due(self) -> float:
        """No job falls overdue much before this."""
        return self._next_due if 2 * self._state.typical_runtime >= self._keyed_typical else self._state.now

    def review_at(self, time: float) -> None:
        self._next_due = min(self._next_due, time)

    def _allowed_wait(self, job: Job, at_arrival: ExpectedWait, is_new: bool = False) -> float:
        settings, typical, wait = self.settings, self._state.typical_runtime, math.inf
        if settings.backlog is not None:
            request, wait = job.request, at_arrival.in_seconds(typical)
            if not is_new:
                wait = max(wait, min(self.work.peak(request.kind).in_seconds(typical), _MOST_GROWTH * wait))
            # A job that is easy to find room for waits by the policy's choice, so it is left to the policy for longer.
            ease = 1.0 if job.resumable else min(self.work.mean_size(request.kind) / request.size, 1.0)
            wait *= settings.backlog * (1.0 + _EASY_EXTRA * ease)
        if settings.stretch is not None:
            wait = min(wait, settings.stretch * (job.told or typical))
        if settings.most is not None:
            wait = min(wait, settings.most)
        return max(wait, settings.least)

    def add(self, entry: Entry) -> None:
        self.work.note_arrival(entry.job)
        self._new[entry.job.id] = entry

    def enter_new_jobs(self) -> None:
        """Call after each decision. Most jobs start in their first, and so never need a place in `_sorted`."""
        if self._new:
            for entry in self._new.values():
                self._enter(entry)
            self._new.clear()

    def _enter(self, entry: Entry) -> None:
        job = entry.job
        at_arrival = self.work.add(entry)
        due = entry.ready_at + self._allowed_wait(job, at_arrival, is_new=True)
        self._insert(job, bool(job.told), due if job.told else entry.ready_at, at_arrival)
        if due < self._next_due:
            self._next_due = due
        if self._state.typical_runtime > self._keyed_typical:
            self._keyed_typical = self._state.typical_runtime

    def _insert(self, job: Job, is_due_time: bool, time: float, at_arrival: ExpectedWait | None) -> None:
        key = (job.priority, job.request.kind, is_due_time)
        jobs = self._sorted.get(key)
        if jobs is None:
            jobs = self._sorted[key] = SortedList()
        jobs.add((time, job.id))
        self._places[job.id] = (key, time, at_arrival)

    def _take_out(self, job: int) -> None:
        key, time, _ = self._places.pop(job)
        jobs = self._sorted[key]
        jobs.remove((time, job))
        if not jobs and len(self._sorted) > 6:  # a few empty lists are kept, since they soon fill again
            del self._sorted[key]

    def remove(self, entry: Entry) -> None:
        if self._new.pop(entry.job.id, None) is None:
            self.work.remove(entry.job.id)
            self._take_out(entry.job.id)

    def put_off(self, entry: Entry) -> None:
        """Move a job for which nothing can be reserved behind the others, for longer the longer it has waited."""
        step = 2.0 ** math.ceil(math.log2(max(self._state.now - entry.ready_at, 1.0)))
        due = (self._state.now // step + 1) * step  # a round time, so that one wake-up serves many such jobs
        self._take_out(entry.job.id)
        self._insert(entry.job, True, due, None)
        self.review_at(due)

    def note_start(self, job: Job) -> None:
        ready = self._state.ready
        if len(ready.levels) > (job.priority in ready.levels) and (ready.below(math.inf) or 0) > job.priority:
            self._overtaken[job.request.kind] = (job.priority, self._state.now)
            self.review_at(self._state.now + self.settings.least)

    def urgency(self, entry: Entry) -> float:
        """The highest priority that must give way to an overdue job."""
        settings = self.settings
        wait = min(settings.ignore_priority_after, math.inf if settings.most is None else settings.most)
        return math.inf if self._state.now - entry.ready_at >= wait else entry.job.priority

    def _heads(self) -> Iterator[tuple[float, Entry]]:
        for (priority, kind, is_due_time), jobs in self._sorted.items():
            if jobs:
                if is_due_time:
                    self._lengthen_waits(jobs)
                due, job = jobs[0]
                entry, at_arrival = self._state.entries[job], self._places[job][2]
                if at_arrival is not None:
                    if not is_due_time:
                        due += self._allowed_wait(entry.job, at_arrival)
                    overtaker, overtaken_at = self._overtaken.get(kind, (priority, 0.0))
                    if priority > overtaker and entry.ready_at <= overtaken_at:
                        due = min(due, entry.ready_at + self.settings.least)
                yield due, entry

    def _lengthen_waits(self, jobs: SortedList[tuple[float, int]]) -> None:
        """Give the first jobs a later time, if the work that has come since their arrival allows them one."""
        now = self._state.now
        while jobs[0][0] <= now and (at_arrival := (place := self._places[jobs[0][1]])[2]):
            entry = self._state.entries[jobs[0][1]]
            due = entry.ready_at + self._allowed_wait(entry.job, at_arrival)
            if due <= now:
                return
            jobs.pop(0)
            jobs.add((due, entry.job.id))
            self._places[entry.job.id] = (place[0], due, at_arrival)

    def _shorten_waits(self) -> None:
        """Runs have proved much shorter than was thought, as they may when a service is new."""
        self._keyed_typical = self._state.typical_runtime
        for (_, _, is_due_time), jobs in list(self._sorted.items()):
            for _, job in jobs[:_MOST_SHORTENED] if is_due_time else ():
                entry, at_arrival = self._state.entries[job], self._places[job][2]
                if at_arrival:
                    self._take_out(job)
                    due = entry.ready_at + self._allowed_wait(entry.job, at_arrival)
                    self._insert(entry.job, True, due, at_arrival)

    def most_overdue(self) -> dict[str, Entry]:
        """The most urgent overdue job for each kind of device. `next_due` becomes the time at which that may change."""
        if 2 * self._state.typical_runtime < self._keyed_typical:
            self._shorten_waits()
        heads, now = list(self._heads()), self._state.now
        self._next_due = min((due for due, _ in heads if due > now), default=math.inf)
        overdue = [(self.urgency(e), e.job.priority, -due, -e.job.id, e) for due, e in heads if due <= now]
        return {entry.job.request.kind: entry for *_, entry in sorted(overdue)}
