"""The order in which waiting jobs are shown to the policy: by quota, then priority, then fair share.

Jobs that these rules do not tell apart form a tier. A turn is one call of the policy, for one tier.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from operator import itemgetter

import numpy as np

from duetto.platform.core.backlog import JobQueue, as_one
from duetto.platform.core.jobs import Job
from duetto.platform.core.lifecycle import JobLifecycle
from duetto.platform.core.preemption import Preempter
from duetto.platform.core.reservation_planner import ReservationPlanner
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import within_quota
from duetto.platform.core.state import State
from duetto.platform.core.view import NO_JOBS, CoreView

_MOST_IDLE_TURNS = 64  # in one decision: turns in which something had room and the policy started nothing
_USED = itemgetter(0)
_MOST_SHAPES = 32  # of one turn that are looked at one by one


class Tiers:
    def __init__(
        self,
        state: State,
        lifecycle: JobLifecycle,
        reservations: Reservations,
        planner: ReservationPlanner,
        preempter: Preempter,
        view: CoreView,
    ) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._reservations = reservations
        self._planner = planner
        self._preempter = preempter
        self._view = view
        self._by_user = bool(state.usage or state.quotas)
        self._has_rules = bool(self._by_user or lifecycle.overdue or state.rules.preemption)
        self._rivals: list[tuple[float, str]] = []  # the two least served users who have not had their turn
        self._margin = 0.0
        self._idle_turns = 0
        self._offered: set[int] = set()  # the sites offered in this turn; `_passed_over` holds sites too
        self._passed_over: set[int] = set()
        self.turn_is_over = False  # a start has changed whose turn it is

    def turns(self) -> Iterator[CoreView]:
        state, view = self._state, self._view
        if self._idle_turns >= _MOST_IDLE_TURNS:
            self._offered, self._passed_over = set(), set()
        self._idle_turns = 0
        if self._lifecycle.overdue or self._reservations.by_job:
            self._planner.review()
            self._planner.start_reserved_jobs(math.inf)
        if may_stop := self.may_stop():
            state.stoppable.offer(state.now)
        try:
            for view.borrowing in (False, True) if state.quotas and state.quotas.lends else (False,):
                view.stoppable = state.stoppable.offered if may_stop and not view.borrowing else {}
                priority = self._below(math.inf)
                while priority is not None:
                    yield from self._turns_at(priority)
                    priority = self._below(priority)
        finally:
            self.close()

    def may_stop(self) -> bool:
        return bool(self._state.stoppable.since) and self._lifecycle.policy.stops_jobs

    def _below(self, priority: float) -> int | None:
        """The next priority at which jobs wait or could be moved."""
        best = self._state.ready.below(priority)
        for other in self._view.stoppable:
            if other < priority and (best is None or other > best):
                best = other
        return best

    def open_only_turn(self) -> bool:
        """A shortcut for long simulations: if no rule is in play, a decision is a single turn, which this begins."""
        state, lifecycle = self._state, self._lifecycle
        if self._has_rules or len(state.ready.levels) != 1 or lifecycle.delayed or lifecycle.arrays:
            return False
        if self._reservations.by_job or state.restricted or lifecycle.start_awaited or self.may_stop():
            return False
        ((self._view.priority, level),) = state.ready.levels.items()
        self._view.waiting = level[""]
        return True

    def close(self) -> None:
        view = self._view
        view.waiting, view.priority, view.users, view.borrowing = NO_JOBS, None, None, False
        view.served_users, view.stoppable, self._state.accepted = (), {}, None

    def _turns_at(self, priority: int) -> Iterator[CoreView]:
        state, view = self._state, self._view
        if self._reservations.by_job and not view.borrowing:
            self._planner.start_reserved_jobs(priority)
        view.priority = priority
        while True:
            if self._lifecycle.arrays_to_expand:
                self._lifecycle.expand_arrays()
            level, movable = state.ready.levels.get(priority, {}), view.stoppable.get(priority, {})
            if not level and not movable:
                return
            self.turn_is_over = False
            for queues in self._tiers_at(level, movable) if self._by_user else (list(level.values()),):
                view.waiting, version = as_one(queues), state.cluster.version
                if not self._is_worth_a_turn(crowded=len(state.ready.levels) > 1 or len(level) > 1):
                    continue
                yield view
                state.accepted = None
                if version == state.cluster.version:
                    self._idle_turns += 1
                    self._passed_over |= self._offered
                elif (self._lifecycle.arrays_to_expand and self._lifecycle.expand_arrays()) or self.turn_is_over:
                    break
            else:
                break
        if state.preemptible and not view.borrowing:
            self._preempter.make_room(priority)

    def _is_worth_a_turn(self, crowded: bool) -> bool:
        """Whether to ask the policy about the view's waiting jobs."""
        view = self._view
        if self._idle_turns < _MOST_IDLE_TURNS:
            return not crowded or bool(view.stoppable) or next(view.shapes_with_room(), None) is not None
        # The policy has let many turns pass. It is now asked only about sites that it has not passed over since.
        sites = np.zeros(len(view.sites), np.bool_)
        for _, shape in islice(self._state.shapes.with_room(view.waiting.parts), _MOST_SHAPES):
            job = next(shape.by_rank())
            if self._state.cluster.layout.count_machines(fits := view.fits(job)) >= job.request.nodes:
                sites |= fits
        self._offered = set(sites.nonzero()[0].tolist())
        return not self._offered <= self._passed_over

    def _usages(self, users: Collection[str]) -> list[tuple[float, str]]:
        """Each user's usage over their weight, the least first."""
        state = self._state
        if state.usage is None or len(users) == 1:
            return [(0.0, user) for user in users]
        return sorted((state.usage.per_weight(user, state.now, state.typical_runtime), user) for user in users)

    def _ceiling(self, used: float) -> float:
        """The most usage that shares a tier with this much."""
        return used * self._state.usage.settings.tolerance + self._margin if self._state.usage else math.inf

    def order(self, users: Collection[str]) -> dict[str, int]:
        """The number of each user's tier, if these users wait at one priority."""
        groups = self._groups(self._usages(users))
        return {user: number for number, group in enumerate(groups) for _, user in group}

    def _groups(self, usages: list[tuple[float, str]]) -> Iterator[list[tuple[float, str]]]:
        if self._state.usage and len(usages) > 1:
            self._margin = self._state.usage.margin(usages, self._state.now)
        first = 0
        while first < len(usages):
            last = bisect_right(usages, self._ceiling(usages[first][0]), first + 1, key=_USED)
            yield usages[first:last]
            first = last

    def _tiers_at(self, level: dict[str, JobQueue], movable: Mapping[str, object]) -> Iterator[list[JobQueue]]:
        """The queues of the users of each tier, the least served first."""
        users = list({**level, **movable} if movable else level)
        if len(users) == 1 and self._state.quotas is None:
            self._view.users, self._view.served_users, self._rivals = users, (), []
            yield list(level.values())
            return
        usages = self._usages(users)
        served: set[str] = set()
        self._view.served_users = served
        for group in self._groups(usages):
            users = [user for _, user in group]
            self._view.users, self._rivals = set(users), usages[len(served) : len(served) + 2]
            if self._state.quotas is None:
                queues = [level[user] for user in users if user in level]
            else:
                queues = [queue for user in users if user in level for queue in self._affordable(user, level[user])]
            if queues or any(user in movable for user in users):
                yield queues
            served.update(users)

    def _affordable(self, user: str, queue: JobQueue) -> list[JobQueue]:
        """The queue without the shapes that its quota bars, which would only crowd out others."""
        quotas, borrowing = self._state.quotas, self._view.borrowing
        if quotas is None or (account := quotas.account(user)) is None:
            return [] if borrowing else [queue]
        shapes = queue.shapes()
        if len(shapes) > _MOST_SHAPES:
            by_model = bool(account.models)
            beyond = account.left(False) if borrowing and not by_model else None
            parts = self._state.shapes.within(queue, account.left(borrowing), beyond, by_model)
            return list(filter(self._quota_leaves_sites, parts)) if by_model else parts
        allowed = [
            shape
            for request, shape in shapes.items()
            if any(
                quotas.affords(user, each, borrowing)
                and (not borrowing or account.depends_on_site(each) or not quotas.affords(user, each, False))
                for each in request.alternatives or (request,)
            )
            and (not account.depends_on_site(request) or self._quota_leaves_sites(shape))
        ]
        return [queue] if len(allowed) == len(shapes) else allowed

    def _quota_leaves_sites(self, shape: JobQueue) -> bool:
        """Whether the quota allows the shape on some site that has room or, if none has, on any site."""
        job, cluster = next(shape.by_rank()), self._state.cluster
        request = job.request
        sites = cluster.has_room(request) if cluster.any_room(request) else cluster.shape_sites(request).mask
        return bool(request.alternatives or within_quota(self._state, job, sites, self._view.borrowing).any())

    def note_start(self, job: Job) -> None:
        """End the turn if the job's user has run out of quota, or has left the tier."""
        state = self._state
        if state.quotas and job.id in state.quotas.charges:
            account, amounts = state.quotas.charges[job.id]
            self.turn_is_over |= account.excess(amounts, self._view.borrowing) is not None
        if (
            state.usage
            and self._rivals
            and (rival := next((each for each in self._rivals if each[1] != job.user), None))
        ):
            used = state.usage.per_weight(job.user, state.now, state.typical_runtime)
            self.turn_is_over |= used > self._ceiling(rival[0])
