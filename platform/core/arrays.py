"""An array's tasks, which get entries of their own only shortly before they start."""

from collections.abc import Collection

from sortedcontainers import SortedSet

from duetto.platform.core.jobs import Job, JobState

_MOST_READY = 64


class Array:
    def __init__(self, job: Job, taken: Collection[int] = (), worst: JobState = JobState.SUCCEEDED) -> None:
        self._next = job.id + 1
        self.last = job.id + job.tasks
        self._taken = {task for task in taken if job.id < task <= self.last}  # from `_next` on, those already made
        self.throttle = job.throttle or job.tasks
        # Later tasks are made only when a corresponding task of another array ends.
        self.in_order_until = self.last
        self.unmade = job.tasks - len(self._taken)
        self.made: set[int] = set()  # tasks that have an entry of their own
        self.deferred: SortedSet[int] = SortedSet()  # made tasks that wait only for their turn in the array
        self.ready = 0
        self.running = 0
        self.worst = worst

    def is_unmade(self, task: int) -> bool:
        return self.unmade > 0 and self._next <= task <= self.last and task not in self._taken

    def unmade_tasks(self) -> list[int]:
        return [task for task in range(self._next, self.last + 1) if self.is_unmade(task)]

    def first_unmade(self) -> int:
        while self._next in self._taken:
            self._taken.remove(self._next)
            self._next += 1
        return self._next

    def made_out_of_order(self) -> list[int]:
        """The tasks after `first_unmade` that have been made, or have ended."""
        self.first_unmade()
        return sorted(self._taken)

    def make(self, task: int) -> None:
        self._taken.add(task)
        self.unmade -= 1
        self.made.add(task)

    @property
    def throttled(self) -> bool:
        return self.ready + self.running >= self.throttle

    def next_task(self) -> int | None:
        """The next task to make ready. No more are ready than are running, which fills a cluster in a few turns."""
        if self.throttled or self.ready >= min(max(self.running, 1), _MOST_READY):
            return None
        may_make = self.first_unmade() <= self.in_order_until and self.unmade
        if self.deferred and not (may_make and self._next < self.deferred[0]):
            return self.deferred.pop(0)
        return self._next if may_make else None
