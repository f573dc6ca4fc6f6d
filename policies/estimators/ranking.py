"""Ranks for waiting jobs that follow their forecasts, and that keep like jobs in the order of their submission."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice

from sortedcontainers import SortedList

from duetto.platform.core.jobs import Job
from duetto.platform.core.policy import Proposal, View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.heuristics.correction import name_of

_TOLERANCE = 0.1  # a rank that has moved by less than this share is left as it is
_GROUPS_PER_END = 4  # of the ended job's user, and as many of its name, are ranked again
_MANY_GROUPS = 10_000  # among more, a few more revisions hardly change the order, so only one is ranked again
_REVISIONS_PER_DECISION = 32


def expected_area(beliefs: Beliefs, job: Job, view: View) -> float:
    """The job's expected run time on its fastest site, times the thousandths of a device that it holds."""
    speed = float(view.speeds(job).max(initial=0.0)) or 1.0
    return beliefs.run_times.forecast(job, speed).mean / speed * job.request.amount * job.request.nodes


def likeness(job: Job) -> Hashable:
    """Equal for jobs that a scheduler cannot tell apart before they have run."""
    return job.user, name_of(job), job.request, job.limit, job.estimate, job.speeds, job.priority


@dataclass(slots=True, eq=False)
class _LikeJobs:
    number: int
    key: Hashable
    rank: float  # which every member has, or is about to be given
    size: int = 0


_Member = tuple[int, float, int, Job, _LikeJobs]  # the group's number, and the job's rank and id, come first


class Ranking:
    """Implements `Policy.rank` and `Policy.revised_ranks` for a function that gives a job's rank as of now.

    Like jobs share one rank. The work for each arrival, end and decision is bounded, so a large group takes several
    decisions to move. While at most `window` jobs wait, a policy sees them all, and no rank is revised.
    """

    def __init__(self, rank_now: Callable[[Job, View], float], window: int = 0) -> None:
        self._rank_now, self._window = rank_now, window
        self._numbers = count()
        self._groups: dict[Hashable, _LikeJobs] = {}
        self._members: dict[int, _Member] = {}
        self._sorted: SortedList[tuple] = SortedList()  # type: ignore[type-arg]
        self._by_history: dict[tuple[str, str], OrderedDict[_LikeJobs, None]] = {}  # least recently ranked first
        self._changed_histories: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._moving: OrderedDict[_LikeJobs, None] = OrderedDict()  # groups whose members do not all have their rank

    def add(self, job: Job, view: View, has_run: bool = False) -> float:
        """The rank of a job that begins to wait. One that `has_run`, and kept its work, is like no other."""
        self.remove(job)
        key = job.id if has_run else likeness(job)
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _LikeJobs(next(self._numbers), key, self._rank_now(job, view))
            for history in _histories(job):
                self._by_history.setdefault(history, OrderedDict())[group] = None
        rank = group.rank
        if group in self._moving:
            first, last = next(self._members_of(group)), next(self._members_of(group, reverse=True))
            rank = max(rank, last[1]) if job.id > last[2] else min(rank, first[1])
        group.size += 1
        self._insert(job, rank, group)
        return rank

    def remove(self, job: Job) -> None:
        """Call when a job starts or is withdrawn."""
        if (member := self._members.pop(job.id, None)) is None:
            return
        self._sorted.remove(member)
        group = member[4]
        group.size -= 1
        if not group.size:
            del self._groups[group.key]
            self._moving.pop(group, None)
            for history in _histories(member[3]):
                del self._by_history[history][group]
                if not self._by_history[history]:
                    del self._by_history[history]
                    self._changed_histories.pop(history, None)

    def earliest_like(self, proposal: Proposal, view: View) -> Proposal:
        """The same start for the earliest waiting job that is like the proposal's, if the core allows that one."""
        group = self._groups.get(likeness(proposal.job))
        member = self._members.get(proposal.job.id)
        if group is None or (member is not None and (member[4] is not group or group.size == 1)):
            return proposal
        earliest = proposal._replace(job=next(self._members_of(group))[3])
        return proposal if earliest.job is proposal.job or view.refusal(earliest) else earliest

    def learnt_from(self, job: Job) -> None:
        """Call when the job has ended or reported progress, which changes forecasts for its user and its name."""
        histories = _histories(job)
        for history in histories if len(self._groups) <= _MANY_GROUPS else histories[-1:]:
            if history in self._by_history:
                self._changed_histories[history] = None

    def revised(self, view: View) -> list[tuple[int, float]]:
        """The ids and new ranks of waiting jobs."""
        if len(self._members) <= self._window:
            return []
        for _ in range(min(len(self._changed_histories), _REVISIONS_PER_DECISION // _GROUPS_PER_END)):
            self._rank_again(self._by_history[self._changed_histories.popitem(last=False)[0]], view)
        revisions: list[tuple[int, float]] = []
        while self._moving and (room := _REVISIONS_PER_DECISION - len(revisions)):
            group, _ = self._moving.popitem(last=False)
            members = list(islice(self._outdated(group), room))
            for member in members:
                self._sorted.remove(member)
                self._insert(member[3], group.rank, group)
                revisions.append((member[2], group.rank))
            if len(members) == room:
                self._moving[group] = None
        return revisions

    def _rank_again(self, groups: OrderedDict[_LikeJobs, None], view: View) -> None:
        for group in list(islice(groups, _GROUPS_PER_END if len(self._groups) <= _MANY_GROUPS else 1)):
            groups.move_to_end(group)
            rank = self._rank_now(next(self._members_of(group))[3], view)
            if abs(rank - group.rank) > _TOLERANCE * abs(group.rank):
                group.rank = rank
                self._moving[group] = None

    def _outdated(self, group: _LikeJobs) -> Iterator[_Member]:
        """Ranks are lowered from the earliest job on, and raised from the latest, so no job ever passes another."""
        too_high = self._sorted.irange((group.number, group.rank, math.inf), (group.number + 1,))
        too_low = self._sorted.irange((group.number,), (group.number, group.rank), reverse=True)
        return chain(too_high, too_low)

    def _members_of(self, group: _LikeJobs, reverse: bool = False) -> Iterator[_Member]:
        return self._sorted.irange((group.number,), (group.number + 1,), reverse=reverse)

    def _insert(self, job: Job, rank: float, group: _LikeJobs) -> None:
        member = self._members[job.id] = (group.number, rank, job.id, job, group)
        self._sorted.add(member)


def _histories(job: Job) -> tuple[tuple[str, str], ...]:
    """The records of past runs that the job's forecast is made from. The last says most about it."""
    name = name_of(job)
    return (("user", job.user), ("name", name)) if name else (("user", job.user),)
