"""The order in which waiting jobs are shown to the policy: by quota, then priority, then fair share."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from operator import itemgetter

import numpy as np

from duetto.platform.core.backlog import JobQueue, as_one
from duetto.platform.core.claims import Claims
from duetto.platform.core.jobs import Job
from duetto.platform.core.ledger import Ledger
from duetto.platform.core.preemption import Preempter
from duetto.platform.core.reserving import Reserver
from duetto.platform.core.state import State
from duetto.platform.core.view import NOBODY, CoreView

_MOST_IDLE_TURNS = 64  # in one round: turns in which something had room and the policy started nothing
_STANDING = itemgetter(0)
_MOST_SHAPES = 32  # of one turn that are looked at one by one


class Turns:
    def __init__(
        self, state: State, ledger: Ledger, claims: Claims, reserver: Reserver, preempter: Preempter, view: CoreView
    ) -> None:
        self._state = state
        self._ledger = ledger
        self._claims = claims
        self._reserver = reserver
        self._preempter = preempter
        self._view = view
        self._by_user = bool(state.usage or state.quotas)
        self._has_rules = bool(self._by_user or ledger.ages or state.rules.preemption)
        self._rivals: list[tuple[float, str]] = []  # the two least served users who have not had their turn
        self._margin = 0.0
        self._idle_turns = 0
        self._offered: set[int] = set()  # sites, as is the next
        self._passed_over: set[int] = set()
        self.cut_short = False  # a start has changed whose turn it is

    def round(self) -> Iterator[CoreView]:
        state, view = self._state, self._view
        if self._idle_turns >= _MOST_IDLE_TURNS:
            self._offered, self._passed_over = set(), set()
        self._idle_turns = 0
        if self._ledger.ages or self._claims.by_job:
            self._reserver.review()
            self._reserver.start_claimants(math.inf)
        if may_stop := self.may_stop():
            state.stoppable.offer(state.now)
        try:
            for view.borrowing in (False, True) if state.quotas and state.quotas.lends else (False,):
                view.stoppable = state.stoppable.offered if may_stop and not view.borrowing else {}
                priority = self._below(math.inf)
                while priority is not None:
                    yield from self._level(priority)
                    priority = self._below(priority)
        finally:
            self.close()

    def may_stop(self) -> bool:
        return bool(self._state.stoppable.since) and self._ledger.policy.stops_jobs

    def _below(self, priority: float) -> int | None:
        """The next priority at which jobs wait or could be moved."""
        best = self._state.ready.below(priority)
        for other in self._view.stoppable:
            if other < priority and (best is None or other > best):
                best = other
        return best

    def open_only_turn(self) -> bool:
        """A shortcut for long simulations: if no rule is in play, a round is a single turn, which this begins."""
        state, ledger = self._state, self._ledger
        if self._has_rules or len(state.ready.levels) != 1 or ledger.backoffs or ledger.arrays:
            return False
        if self._claims.by_job or self.may_stop():
            return False
        ((self._view.priority, level),) = state.ready.levels.items()
        self._view.waiting = level[""]
        return True

    def close(self) -> None:
        view = self._view
        view.waiting, view.priority, view.users, view.borrowing = NOBODY, None, None, False
        view.served_users, view.stoppable, self._state.accepted = (), {}, None

    def _level(self, priority: int) -> Iterator[CoreView]:
        state, view = self._state, self._view
        if self._claims.by_job and not view.borrowing:
            self._reserver.start_claimants(priority)
        view.priority = priority
        while True:
            if self._ledger.hungry:
                self._ledger.feed_arrays()
            level, movable = state.ready.levels.get(priority, {}), view.stoppable.get(priority, {})
            if not level and not movable:
                return
            self.cut_short = False
            for queues in self._bands(level, movable) if self._by_user else (list(level.values()),):
                view.waiting, version = as_one(queues), state.cluster.version
                if not self._is_worth_a_turn(crowded=len(state.ready.levels) > 1 or len(level) > 1):
                    continue
                yield view
                state.accepted = None
                if version == state.cluster.version:
                    self._idle_turns += 1
                    self._passed_over |= self._offered
                elif (self._ledger.hungry and self._ledger.feed_arrays()) or self.cut_short:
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

    def standings(self, users: Collection[str]) -> list[tuple[float, str]]:
        state = self._state
        if state.usage is None or len(users) == 1:
            return [(0.0, user) for user in users]
        return sorted((state.usage.standing(user, state.now, state.typical_runtime), user) for user in users)

    def _ceiling(self, standing: float) -> float:
        return standing * self._state.usage.settings.tolerance + self._margin if self._state.usage else math.inf

    def order(self, users: Collection[str]) -> dict[str, int]:
        """The number of each user's turn, if these users wait at one priority."""
        groups = self._groups(self.standings(users))
        return {user: number for number, group in enumerate(groups) for _, user in group}

    def _groups(self, standings: list[tuple[float, str]]) -> Iterator[list[tuple[float, str]]]:
        if self._state.usage and len(standings) > 1:
            self._margin = self._state.usage.margin(standings, self._state.now)
        first = 0
        while first < len(standings):
            last = bisect_right(standings, self._ceiling(standings[first][0]), first + 1, key=_STANDING)
            yield standings[first:last]
            first = last

    def _bands(self, level: dict[str, JobQueue], movable: Mapping[str, object]) -> Iterator[list[JobQueue]]:
        """The queues of users who rank as equals, the least served first."""
        users = list({**level, **movable} if movable else level)
        if len(users) == 1 and self._state.quotas is None:
            self._view.users, self._view.served_users, self._rivals = users, (), []
            yield list(level.values())
            return
        standings = self.standings(users)
        served = self._view.served_users = set[str]()
        for group in self._groups(standings):
            users = [user for _, user in group]
            self._view.users, self._rivals = set(users), standings[len(served) : len(served) + 2]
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
            return self._state.shapes.within(queue, account.left(borrowing), account.left(False) if borrowing else None)
        allowed = [
            shape
            for request, shape in shapes.items()
            if any(
                quotas.affords(user, each, borrowing) and not (borrowing and quotas.affords(user, each, False))
                for each in request.alternatives or (request,)
            )
        ]
        return [queue] if len(allowed) == len(shapes) else allowed

    def note_start(self, job: Job) -> None:
        state = self._state
        if state.quotas and state.quotas.account(job.user) and not state.affords(job, self._view.borrowing):
            self.cut_short = True
        if (
            state.usage
            and self._rivals
            and (rival := next((each for each in self._rivals if each[1] != job.user), None))
        ):
            standing = state.usage.standing(job.user, state.now, state.typical_runtime)
            self.cut_short |= standing > self._ceiling(rival[0])
