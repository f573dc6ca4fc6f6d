"""The running jobs that a policy may stop."""

import math
from heapq import heappop, heappush

from duetto.platform.core.jobs import Job


class StoppableJobs:
    """A job is offered to the policy from the first decision after its time has come."""

    def __init__(self, by_user: bool) -> None:
        self._by_user = by_user
        self.since: dict[int, float] = {}  # by job, whether or not it is offered yet
        self.offered: dict[int, dict[str, dict[int, None]]] = {}  # by priority, then user as in `ReadyJobs`
        self._places: dict[int, tuple[int, str]] = {}  # of those that are offered
        self._to_offer: list[tuple[float, int, Job]] = []
        self._added = 0

    def __contains__(self, job: int) -> bool:
        """Whether the job may be stopped in the present decision."""
        return job in self._places

    def add(self, job: Job, since: float) -> None:
        self.discard(job.id)
        self.since[job.id] = since
        self._added += 1
        heappush(self._to_offer, (since, self._added, job))
        if len(self._to_offer) > 2 * len(self.since) + 1000:  # under a policy that stops nothing, none is taken off
            self._to_offer = sorted(each for each in self._to_offer if self.since.get(each[2].id) == each[0])

    def discard(self, job: int) -> None:
        if self.since.pop(job, None) is not None and (place := self._places.pop(job, None)):
            priority, user = place
            level = self.offered[priority]
            del level[user][job]
            if not level[user]:
                del level[user]
                if not level:
                    del self.offered[priority]

    def offer(self, now: float) -> None:
        """Call as a decision begins."""
        to_offer = self._to_offer
        while to_offer and to_offer[0][0] <= now:
            since, _, job = heappop(to_offer)
            if self.since.get(job.id, math.nan) == since:
                self.discard(job.id)  # if it was added again with a new priority, the later entry counts
                self.since[job.id] = since
                priority, user = self._places[job.id] = (job.priority, job.user if self._by_user else "")
                self.offered.setdefault(priority, {}).setdefault(user, {})[job.id] = None
