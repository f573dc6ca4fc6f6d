"""Books each job, in order, where and when it costs least. A booking for now is a proposal."""

import math
from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Proposal, View
from duetto.platform.units import MILLI
from duetto.policies.estimators.ranking import Ranking
from duetto.policies.heuristics.site_rules import SiteRules
from duetto.policies.heuristics.timeline import SiteTimeline
from duetto.policies.priced.model_waits import ModelWaits
from duetto.policies.priced.pricing import PriceList
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.search import BookingSearch
from duetto.policies.priced.site_choice import FreeSite, Positions, SiteChooser
from duetto.policies.priced.site_groups import SiteGroup

_OVERDUE, _LEAST_SLEEP = 1.5, 1.0  # a job that has room is booked again after this many times its expected wait
# In a large group a device comes free soon, so of the jobs without room only a few wide or urgent ones are booked.
_RESERVATIONS, _URGENT = 2, 100.0
# If every leading job of a long backlog waited for its best model, the other models would be idle, so only one may.
_LONG_BACKLOG, _HOLDS_IF_LONG = 0.5, 1  # the former is in waiting jobs for each job that the group runs at once
# On more sites than this, each pass lists the shapes that have room, unless there are this many.
_FEW_SITES, _MOST_SHAPES = 64, 32


class Booker:
    """Call `begin` for each pass, and then `book` for any number of price lists."""

    def __init__(self, releases: Releases, chooser: SiteChooser, ranking: Ranking) -> None:
        self._releases, self._chooser, self._ranking = releases, chooser, ranking
        self.wake_at = math.inf  # when to book again, if nothing happens before
        self.seen: set[int] = set()  # the jobs that this pass has considered
        self._rules = SiteRules()
        self._models: dict[SiteGroup, ModelWaits] = {}
        self._timelines: dict[int, SiteTimeline] = {}
        self._reserved: list[int] = []  # the sites that have a booking for later
        self._deferred: list[tuple[PriceList, SiteGroup]] = []  # jobs whose sites are reserved but not yet booked
        self._holds = 0  # the jobs that have room, but are booked for later

    def forget_layout(self) -> None:
        self._models.clear()

    def begin(self, view: View) -> None:
        self._view, self._holds = view, 0
        self._releases.update(view.now)
        self._rules.survey(view)
        self._idle_types: set[int] | None = None
        self._with_room: set[Request] | None = None
        if len(view.sites) > _FEW_SITES:
            shapes = set(islice(view.shapes_with_room(), _MOST_SHAPES))
            self._with_room = shapes if len(shapes) < _MOST_SHAPES else None
        for bookings in (self.seen, self._timelines, self._reserved, self._deferred):
            bookings.clear()
        for models in self._models.values():
            models.clear_bookings()

    def book(self, group: SiteGroup, lists: list[PriceList]) -> Iterator[Proposal]:
        if not lists:
            return iter(())
        self.seen.update(prices.candidate.job.id for prices in lists)
        return self._book_by_model(group, lists) if group.large else self._book_by_site(group, lists)

    def has_room(self, request: Request) -> bool:
        """Room only shrinks during a pass, so a large cluster is searched only for the shapes that had some."""
        had_room = self._with_room is None or request.nodes > 1 or request in self._with_room
        return had_room and self._view.any_room(request)

    def leaves_room(self, group: SiteGroup, request: Request) -> bool:
        """Whether some site may still have enough unbooked devices for the request."""
        return group.large or any(self._timeline(site).unbooked >= request.amount for site in group.sites.tolist())

    def _book_by_site(self, group: SiteGroup, lists: list[PriceList]) -> Iterator[Proposal]:
        search = self._search(group, slice(None))
        smallest = list(accumulate((prices.candidate.job.request.amount for prices in reversed(lists)), min))
        most_free = max(timeline.free for timeline in search.timelines)
        for prices in lists:
            if most_free < smallest.pop():
                return  # The rest could only be booked for later, and the next pass starts afresh.
            has_room = most_free >= prices.candidate.job.request.amount
            if proposal := self._book_cheapest(search, self._chooser.adjusted(prices, group, self._view), has_room):
                most_free = max(timeline.free for timeline in search.timelines)
                yield proposal

    def _book_by_model(self, group: SiteGroup, lists: list[PriceList]) -> Iterator[Proposal]:
        view, without_room, reservations = self._view, [], _RESERVATIONS
        is_long = len(view.waiting) > _LONG_BACKLOG * group.slots()
        for prices in lists:
            request = prices.candidate.job.request
            wide = request.amount * request.nodes > MILLI
            if not self.has_room(request):
                if reservations and (wide or prices.weight > _URGENT):
                    reservations -= 1
                    without_room.append(prices)
                continue
            while without_room:  # They need no sites until a later job, such as this one, could take them.
                self._reserve(without_room.pop(0), group)
            may_wait = len(group.models) > 1 and not (is_long and self._holds >= _HOLDS_IF_LONG)
            if request.nodes == 1 and request.bitstream is None and not (wide and may_wait):
                free = self._chooser.best_free(prices, group, view, self._reserved)
                if free is None or (may_wait and self._waits_for_model(prices, group, free)):
                    continue
                if free.site not in self._reserved:
                    if proposal := self._start(prices, (free.site,), prices.seconds[free.model]):
                        yield proposal
                    continue
            if proposal := self._book_on_shortlist(prices, group, may_wait):
                yield proposal

    def _reserve(self, prices: PriceList, group: SiteGroup) -> None:
        """Keeps sites for a job that has no room. They stay the same for as long as its price list does."""
        candidate = prices.candidate
        if candidate.reserved_by is not prices:
            positions = self._chooser.shortlist(prices, group, self._view, self._reserved, may_wait=True)
            candidate.reserved_by, candidate.reserved = prices, positions[: candidate.job.request.nodes]
        self._deferred.append((prices, group))
        self._reserved += group.sites[candidate.reserved].tolist()

    def _book_on_shortlist(self, prices: PriceList, group: SiteGroup, may_wait: bool) -> Proposal | None:
        view, chooser = self._view, self._chooser
        while self._deferred:  # Most passes never come here, and so never need these timelines.
            earlier, its_group = self._deferred.pop(0)
            sites = earlier.candidate.reserved
            self._book_cheapest(
                self._search(its_group, sites), chooser.for_sites(earlier, its_group, view, sites), False
            )
        sites = chooser.shortlist(prices, group, view, self._reserved, may_wait)
        return self._book_cheapest(self._search(group, sites), chooser.for_sites(prices, group, view, sites), True)

    def _waits_for_model(self, prices: PriceList, group: SiteGroup, free: FreeSite) -> bool:
        """A job never waits for a model that has an idle site, however slow that site is believed to be."""
        if group not in self._models:
            self._models[group] = ModelWaits(group, self._releases)
        view, costs = self._view, free.by_model
        if min(costs) < free.cost:
            idle = view.fits(prices.candidate.job)[group.sites] & (view.free[group.sites] >= group.size)
            ruled_out = set(group.model[idle].tolist())
            if (permitted := view.permitted(prices.candidate.job)) is not None:
                ruled_out.update(set(range(len(costs))).difference(group.model[permitted[group.sites]].tolist()))
            costs = [math.inf if model in ruled_out else cost for model, cost in enumerate(costs)]
        booking = self._models[group].book_if_cheaper(prices, costs, free.cost, view.now)
        if booking:
            prices.candidate.booked_model, wait = booking
            self._note_hold(wait, prices.seconds[booking[0]])
        return booking is not None

    def _note_hold(self, wait: float, seconds: float) -> None:
        """A job that has room is to wait. It needs a wake-up, because the run that it waits for may overrun."""
        self._holds += 1
        self.wake_at = min(self.wake_at, self._view.now + max(_OVERDUE * wait, _LEAST_SLEEP, seconds / 20))

    def _search(self, group: SiteGroup, positions: Positions | slice) -> BookingSearch:
        view, sites, models = self._view, group.sites[positions], group.model[positions]
        speeds = group.typical_speed[models] * self._chooser.hidden_speeds(view)[sites]
        timelines = [self._timeline(site) for site in sites.tolist()]
        free, usual_amount = group.free_capacity(view), math.exp(group.arrivals.log_amount)
        return BookingSearch(view, sites.tolist(), models.tolist(), timelines, speeds.tolist(), free, usual_amount)

    def _timeline(self, site: int) -> SiteTimeline:
        timeline = self._timelines.get(site)
        if timeline is None:
            view = self._view
            timeline = self._timelines[site] = SiteTimeline(view.now, view.free.item(site), self._releases.on(site))
        return timeline

    def _book_cheapest(self, search: BookingSearch, prices: PriceList, has_room: bool) -> Proposal | None:
        """Returns a proposal if the cheapest booking is for now."""
        job, amount = prices.candidate.job, prices.candidate.job.request.amount
        wait, members = search.best(prices)
        if not members:
            return None
        prices.candidate.booked_model = search.models[members[0]]
        seconds = prices.seconds[members[0]] if len(members) == 1 else max(prices.seconds[at] for at in members)
        if wait and not (has_room and (twins := self._idle_twins(job, [search.sites[at] for at in members]))):
            for at in members:
                search.timelines[at].book_latest(amount, wait, seconds, prices.weight)
                self._reserved.append(search.sites[at])
            if has_room:
                self._note_hold(wait, seconds)
            return None
        for at in members:
            search.free_capacity -= amount * search.typical_speeds[at]
        return self._start(prices, twins if wait else tuple(search.sites[at] for at in members), seconds)

    def _idle_twins(self, job: Job, sites: list[int]) -> tuple[int, ...]:
        if self._idle_types is None:
            self._idle_types = self._rules.types_with_idle_sites(self._view.free)
        if self._idle_types.isdisjoint(map(self._rules.type_of, sites)):
            return ()
        return self._rules.idle_twins(job, sites, self._unbooked(), self._view) or ()

    def _unbooked(self) -> NDArray[np.int64]:
        unbooked = self._view.free.copy()
        unbooked[self._reserved] = 0
        for site, timeline in self._timelines.items():
            unbooked[site] = timeline.unbooked
        return unbooked

    def _start(self, prices: PriceList, sites: tuple[int, ...], seconds: float) -> Proposal | None:
        """Books the job for now. It is not proposed while it pauses for a burst."""
        view, job = self._view, prices.candidate.job
        if self._rules.may_strand(sites):
            sites = self._rules.sparing_accelerators(job, sites, self._unbooked(), view)
        proposal = Proposal(job, sites, self._chooser.part(job.request, sites[0], view))
        proposal = self._ranking.earliest_like(proposal, view)
        if len(sites) > 1 and view.refusal(proposal):  # A quota may allow each member, but not all of them.
            return None
        for site in sites:
            if timeline := self._timelines.get(site):
                timeline.start(job.request.amount, seconds)
        if prices.not_before > view.now:
            self.wake_at = min(self.wake_at, prices.not_before)
            self._reserved += sites
            return None
        return proposal
