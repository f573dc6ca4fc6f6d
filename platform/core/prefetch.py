"""Sends a worker its next short jobs in advance, so that it does not wait for the scheduler between them.

This is done only while there is nothing to decide: every ready job has the same priority, user and request, so any of
them would get the share that comes free. As soon as that changes, or a job proves slow, the rest are taken back.
"""

import math
from itertools import islice

from duetto.platform.core.attempts import Attempts
from duetto.platform.core.backlog import JobQueue
from duetto.platform.core.jobs import Job
from duetto.platform.core.lifecycle import JobLifecycle
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import meets_maintenance
from duetto.platform.core.rules import Prefetch
from duetto.platform.core.state import Attempt, State

_MOST_PROGRAMS = 1000
_MOST_QUEUES = 64


def _same_turn(one: Job, other: Job) -> bool:
    return (one.request, one.priority, one.user) == (other.request, other.priority, other.user)


class Prefetcher:
    def __init__(
        self, state: State, settings: Prefetch, lifecycle: JobLifecycle, reservations: Reservations, attempts: Attempts
    ) -> None:
        self._state = state
        self._settings = settings
        self._lifecycle = lifecycle
        self._reservations = reservations
        self._attempts = attempts
        self._short: dict[tuple[str, str], None] = {}  # by user and program, the most recently seen last
        self._longest_run = 4 * settings.short  # for a leader, whose end also takes time to be reported
        self.wake_at = math.inf

    def note_runtime(self, job: Job, seconds: float) -> None:
        self._short.pop((job.user, job.program), None)
        if job.program and seconds < self._settings.short:
            self._short[job.user, job.program] = None
            if len(self._short) > _MOST_PROGRAMS:
                del self._short[next(iter(self._short))]

    def _is_short(self, job: Job) -> bool:
        return (job.user, job.program) in self._short and (job.estimate or 0.0) < self._settings.short

    def _only_queue(self) -> JobQueue | None:
        queues = list(islice((queue for level in self._state.ready.levels.values() for queue in level.values()), 2))
        return queues[0] if len(queues) == 1 and len(queues[0].shapes()) == 1 else None

    def _may_prefetch_behind(self, attempt: Attempt) -> bool:
        run = attempt.run
        return (
            len(run.sites) == 1
            # A returned attempt gives its number back, so a queue that was named after it may have this one's name.
            and (attempt.prefetch_queue is not None or (run.job.id, run.attempt) not in self._attempts.prefetch_queues)
            and self._state.now < run.started + self._longest_run
            and self._state.cluster.pools[run.sites[0]].machine.open
            and not self._reservations.by_job
        )

    def review(self) -> None:
        """Call after each decision."""
        state = self._state
        self.wake_at = math.inf
        queue = self._only_queue()
        sample = next(queue.by_rank()) if queue else None
        if sample and self._is_short(sample) and not state.cluster.any_room(sample.request):
            self._fill(sample)
        for jobs in self._attempts.prefetch_queues.values():
            leader = state.attempt_of(jobs[0])
            job = leader.run.job
            if state.ready.count:
                is_uncontested = sample is not None and _same_turn(sample, job)
            else:  # with nothing else to run, a free share would stand idle while these wait
                is_uncontested = not state.cluster.any_room(job.request)
            if not is_uncontested or not self._may_prefetch_behind(leader):
                for follower in jobs[1:]:
                    self._attempts.recall(state.entries[follower])
            elif len(jobs) > 1:
                self.wake_at = min(self.wake_at, leader.run.started + self._longest_run)

    def _fill(self, sample: Job) -> None:
        state = self._state
        newest = (state.attempt_of(job) for job in islice(reversed(state.running), _MOST_QUEUES))
        leaders = [
            attempt
            for attempt in newest
            if _same_turn(attempt.run.job, sample)
            and self._is_short(attempt.run.job)
            and self._may_prefetch_behind(attempt)
        ]
        while leaders:
            leader = min(leaders, key=self._length)
            queue = state.ready.levels.get(sample.priority, {}).get(state.ready.user_key(sample))
            if self._length(leader) > self._settings.depth or queue is None:
                return
            job = next(queue.by_rank())
            if not (_same_turn(job, sample) and self._is_short(job)):
                return
            site, latest = leader.run.sites[0], state.now + self._length(leader) * self._longest_run
            if not state.cluster.job_sites(job).speeds[site] or (
                state.restricted and meets_maintenance(state, job, state.cluster.pools[site], latest)
            ):
                leaders.remove(leader)
                continue
            self._attempts.prefetch(state.entries[job.id], leader)
            if self._lifecycle.arrays_to_expand:
                self._lifecycle.expand_arrays()

    def _length(self, leader: Attempt) -> int:
        return len(self._attempts.prefetch_queues[leader.prefetch_queue]) if leader.prefetch_queue else 1
