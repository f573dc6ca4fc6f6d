"""Jobs with the same user and name, for singletons: jobs that wait until all earlier ones of their name have ended."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from duetto.platform.core.jobs import Job


class Namesakes:
    """A singleton keeps its turn until it ends, so an earlier one that is reopened cannot run beside it."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._ids: dict[tuple[str, str], list[int]] = {}  # by user and name, in order; an array counts as one job
        self._turns: dict[tuple[str, str], int] = {}
        for job in jobs:
            self.add(job)

    def add(self, job: Job) -> None:
        if job.array is None:
            insort(self._ids.setdefault((job.user, job.name), []), job.id)

    def remove(self, job: Job) -> int | None:
        """Returns the job that is now the first of that name."""
        if job.array is not None:
            return None
        key = (job.user, job.name)
        ids = self._ids[key]
        del ids[bisect_left(ids, job.id)]
        if self._turns.get(key) == job.id:
            del self._turns[key]
        if not ids:
            del self._ids[key]
        return ids[0] if ids else None

    def next_to_run(self, job: Job) -> int:
        """The job of that name whose turn it is."""
        key = (job.user, job.name)
        return self._turns.get(key, self._ids[key][0])

    def give_turn(self, job: Job) -> int | None:
        """Returns the other job that had the turn, if one did."""
        former = self._turns.get((job.user, job.name))
        self._turns[job.user, job.name] = job.id
        return None if former == job.id else former
