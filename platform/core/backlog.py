"""Jobs that are ready to run, indexed so that the work per event does not grow with their number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import chain
from operator import attrgetter, itemgetter

from sortedcontainers import SortedList

from duetto.platform.core.jobs import Job, Request

Ranked = tuple[float, int, Job]  # rank, id, job; ids differ, so jobs are never compared

_SORTED_ON_DEMAND = 12
_IDS_SORTED_ON_DEMAND = 256  # they are nearly in order already
_JOB = itemgetter(2)


class JobQueue:
    """A set of jobs. Each index is built when a policy first uses it, and kept up from then on."""

    __slots__ = ("_by_arrival", "_by_rank", "_jobs", "_shapes")

    def __init__(self) -> None:
        self._jobs: dict[int, Ranked] = {}
        self._by_arrival: SortedList[int] | None = None
        self._by_rank: SortedList[Ranked] | None = None
        self._shapes: dict[Request, JobQueue] | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job: Job) -> bool:
        return job.id in self._jobs

    @property
    def parts(self) -> "Sequence[JobQueue]":
        return (self,)

    def only(self, wanted: Callable[[Request], bool]) -> "MergedQueue":
        return MergedQueue([self]).only(wanted)

    def add(self, item: Ranked) -> None:
        self._jobs[item[1]] = item
        if self._by_arrival is not None:
            self._by_arrival.add(item[1])
        if self._by_rank is not None:
            self._by_rank.add(item)
        if self._shapes is not None:
            self._add_to_shape(self._shapes, item)

    @staticmethod
    def _add_to_shape(shapes: "dict[Request, JobQueue]", item: Ranked) -> None:
        shape = shapes.get(item[2].request)
        if shape is None:
            shape = shapes[item[2].request] = JobQueue()
        shape.add(item)

    def remove(self, job: Job) -> None:
        item = self._jobs.pop(job.id)
        if self._by_arrival is not None:
            self._by_arrival.remove(job.id)
        if self._by_rank is not None:
            self._by_rank.remove(item)
        if self._shapes is not None:
            shape = self._shapes[job.request]
            shape.remove(job)
            if not shape._jobs:
                del self._shapes[job.request]

    def by_arrival(self) -> Iterator[Job]:
        if self._by_arrival is None and len(self._jobs) > _IDS_SORTED_ON_DEMAND:
            self._by_arrival = SortedList(self._jobs)
        ids = sorted(self._jobs) if self._by_arrival is None else self._by_arrival
        return map(_JOB, map(self._jobs.__getitem__, ids))

    def ranked(self) -> Iterator[Ranked]:
        if self._by_rank is None and len(self._jobs) > _SORTED_ON_DEMAND:
            self._by_rank = SortedList(self._jobs.values())
        return iter(sorted(self._jobs.values()) if self._by_rank is None else self._by_rank)

    def by_rank(self) -> Iterator[Job]:
        return map(_JOB, self.ranked())

    def item(self, job: Job) -> Ranked:
        return self._jobs[job.id]

    def count_before(self, item: Ranked) -> int:
        """The jobs that rank before one of this or another queue."""
        self.ranked()
        if self._by_rank is None:
            return sum(each[:2] < item[:2] for each in self._jobs.values())
        return self._by_rank.bisect_left(item)

    def shapes(self) -> "Mapping[Request, JobQueue]":
        if self._shapes is None:
            self._shapes = {}
            for item in self._jobs.values():
                self._add_to_shape(self._shapes, item)
        return self._shapes


class MergedQueue:
    """Several queues seen as one."""

    def __init__(self, parts: Sequence[JobQueue]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __contains__(self, job: Job) -> bool:
        return any(job in part for part in self.parts)

    def only(self, wanted: Callable[[Request], bool]) -> "MergedQueue":
        return MergedQueue(
            [shape for part in self.parts for request, shape in part.shapes().items() if wanted(request)]
        )

    def by_arrival(self) -> Iterator[Job]:
        return iter(merge(*(part.by_arrival() for part in self.parts), key=attrgetter("id")))

    def by_rank(self) -> Iterator[Job]:
        return map(_JOB, merge(*(part.ranked() for part in self.parts)))

    def shapes(self) -> "Mapping[Request, JobQueue | MergedQueue]":
        return _MergedShapes([part.shapes() for part in self.parts])


class _MergedShapes(Mapping[Request, JobQueue | MergedQueue]):
    """Looking one shape up does not go through the others."""

    def __init__(self, parts: list[Mapping[Request, JobQueue]]) -> None:
        self._parts = parts

    def __getitem__(self, request: Request) -> JobQueue | MergedQueue:
        if queues := [part[request] for part in self._parts if request in part]:
            return as_one(queues)
        raise KeyError(request)

    def __iter__(self) -> Iterator[Request]:
        return iter(dict.fromkeys(chain.from_iterable(self._parts)))

    def __len__(self) -> int:
        return len(set().union(*self._parts))


def as_one(parts: Sequence[JobQueue]) -> JobQueue | MergedQueue:
    return parts[0] if len(parts) == 1 else MergedQueue(parts)


class ReadyJobs:
    """A queue for each priority and, where the rules tell users apart, each user."""

    def __init__(self, by_user: bool) -> None:
        self.by_user = by_user
        self.levels: dict[int, dict[str, JobQueue]] = {}
        self._priorities: SortedList[int] = SortedList()  # the priorities of `levels`, and `_emptied`
        self._emptied: int | None = None
        self.count = 0
        self.changed: dict[tuple[JobQueue, Request], None] | None = None  # the shapes to update in a `ShapeIndex`
        self.queues_opened = 0  # counts the times that a user has begun to wait at a priority

    def user_key(self, job: Job) -> str:
        return job.user if self.by_user else ""

    def add(self, job: Job, rank: float) -> None:
        level = self.levels.get(job.priority)
        if level is None:
            level = self.levels[job.priority] = {}
            if job.priority == self._emptied:
                self._emptied = None
            else:
                self._priorities.add(job.priority)
        user = job.user if self.by_user else ""
        queue = level.get(user)
        if queue is None:
            queue = level[user] = JobQueue()
            self.queues_opened += 1
        queue.add((rank, job.id, job))
        self.count += 1
        if self.changed is not None:
            self._note_change(self.changed, queue, job)

    def _note_change(self, changed: dict[tuple[JobQueue, Request], None], queue: JobQueue, job: Job) -> None:
        changed[queue, job.request] = None
        if len(changed) > self.count + 1000:
            self.changed = None  # the index is no longer asked, and would be quicker to make anew

    def remove(self, job: Job) -> None:
        level = self.levels[job.priority]
        user = job.user if self.by_user else ""
        queue = level[user]
        queue.remove(job)
        self.count -= 1
        if self.changed is not None:
            self._note_change(self.changed, queue, job)
        if not queue:
            del level[user]
            if not level:
                del self.levels[job.priority]
                if self._emptied is not None:
                    self._priorities.remove(self._emptied)
                self._emptied = job.priority  # a level that empties is usually the next to fill

    def below(self, priority: float) -> int | None:
        """The highest priority under this one at which jobs wait."""
        if len(self.levels) <= 1:
            for only in self.levels:
                return only if only < priority else None
            return None
        lower = self._priorities.irange(maximum=priority, inclusive=(True, False), reverse=True)  # type: ignore[arg-type]
        return next((each for each in lower if each != self._emptied), None)
