"""Books each job, in order, where and when its prices are lowest. A booking for now is a proposal."""

import math
from collections.abc import Iterator
from itertools import accumulate

from duetto.platform.core.jobs import Request
from duetto.platform.core.policy import Proposal, View
from duetto.platform.units import MILLI
from duetto.policies.priced.auction import Auction
from duetto.policies.priced.lanes import Lane
from duetto.policies.priced.market import Market
from duetto.policies.priced.outlook import ModelQueues
from duetto.policies.priced.pricing import Quote
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.room import RoomFinder
from duetto.policies.priced.siting import Offer, Positions, Siting

_OVERDUE, _LEAST_SLEEP = 1.5, 1.0
# In a large market a device comes free soon, so of the jobs with no room only a few wide or urgent ones are booked.
_RESERVATIONS, _URGENT = 2, 100.0
# The leading jobs would all rather wait for their best model. In a deep backlog only one may, or the others would idle.
_DEEP, _HOLDS_IF_DEEP = 0.5, 1  # waiting jobs for each that the market runs at once


class Plan:
    """The timeline of one pass. Several lists of quotes may be booked on it."""

    def __init__(self, view: View, releases: Releases, room: RoomFinder, siting: Siting) -> None:
        self._view, self._releases, self._room, self._siting = view, releases, room, siting
        self._lanes: dict[int, Lane] = {}
        self._claimed: list[int] = []  # sites with a booking for later
        self._promised: list[tuple[Quote, Market]] = []  # their sites are claimed, but their lanes not yet booked
        self._queues: dict[Market, ModelQueues] = {}
        self._free_worth = 0.0
        self._holds = 0
        self.seen: set[int] = set()  # jobs
        self.wake_at = math.inf  # to look again, if nothing happens before

    def book(self, market: Market, quotes: list[Quote]) -> Iterator[Proposal]:
        if not quotes:
            return iter(())
        self.seen.update(quote.candidate.job.id for quote in quotes)
        return self._book_by_model(market, quotes) if market.large else self._book_by_site(market, quotes)

    def leaves_room(self, market: Market, request: Request) -> bool:
        """Whether so much may still be free and promised to nobody."""
        return market.large or any(self._lane(site).unclaimed >= request.amount for site in market.sites.tolist())

    def _book_by_site(self, market: Market, quotes: list[Quote]) -> Iterator[Proposal]:
        auction, models = self._auction(market, slice(None))
        smallest = list(accumulate((quote.candidate.job.request.amount for quote in reversed(quotes)), min))
        most_free = max(lane.free for lane in auction.lanes)
        for quote in quotes:
            if most_free < smallest.pop():
                return  # the rest could only be booked for later, which the next pass does afresh
            fits = most_free >= quote.candidate.job.request.amount
            if proposal := self._settle(auction, models, self._siting.adjusted(quote, market, self._view), fits):
                most_free = max(lane.free for lane in auction.lanes)
                yield proposal

    def _book_by_model(self, market: Market, quotes: list[Quote]) -> Iterator[Proposal]:
        view, passed_over, reservations = self._view, [], _RESERVATIONS
        deep = len(view.waiting) > _DEEP * market.slots()
        for quote in quotes:
            request = quote.candidate.job.request
            wide = request.amount * request.nodes > MILLI
            if not self._room.exists(request, view):
                if reservations and (wide or quote.weight > _URGENT):
                    reservations -= 1
                    passed_over.append(quote)
                continue
            while passed_over:  # only now could a later job get in their way
                self._promise(passed_over.pop(0), market)
            patient = len(market.models) > 1 and not (deep and self._holds >= _HOLDS_IF_DEEP)
            if request.nodes == 1 and request.bitstream is None and not (wide and patient):
                offer = self._siting.best_free(quote, market, view, self._claimed)
                if offer is None or (patient and self._waits_for_model(quote, market, offer)):
                    continue
                if offer.site not in self._claimed:
                    yield self._start_at_once(quote, offer)
                    continue
            if proposal := self._book_on_shortlist(quote, market, patient):
                yield proposal

    def _promise(self, quote: Quote, market: Market) -> None:
        """Keep sites for a job that has no room. They stay the same while its quote does."""
        candidate = quote.candidate
        if candidate.promised_for is not quote:
            positions = self._siting.shortlist(quote, market, self._view, self._claimed, patient=True)
            candidate.promised_for, candidate.promised = quote, positions[: candidate.job.request.nodes]
        self._promised.append((quote, market))
        self._claimed += market.sites[candidate.promised].tolist()

    def _book_on_shortlist(self, quote: Quote, market: Market, patient: bool) -> Proposal | None:
        view, siting = self._view, self._siting
        while self._promised:  # most passes never come here, and so never need their lanes
            earlier, its_market = self._promised.pop(0)
            fitted = siting.fitted(earlier, its_market, view, earlier.candidate.promised)
            self._settle(*self._auction(its_market, earlier.candidate.promised), fitted, has_room=False)
        positions = siting.shortlist(quote, market, view, self._claimed, patient)
        fitted = siting.fitted(quote, market, view, positions)
        return self._settle(*self._auction(market, positions), fitted, has_room=True)

    def _waits_for_model(self, quote: Quote, market: Market, offer: Offer) -> bool:
        if market not in self._queues:
            self._queues[market] = ModelQueues(self._siting.outlook(market), self._view.now)
        booking = self._queues[market].book_if_cheaper(quote, offer.by_model, offer.cost)
        if booking:
            quote.candidate.booked_model, wait = booking
            self._note_hold(wait, quote.seconds[booking[0]])
        return booking is not None

    def _start_at_once(self, quote: Quote, offer: Offer) -> Proposal:
        job = quote.candidate.job
        if lane := self._lanes.get(offer.site):
            lane.start(job.request.amount, quote.seconds[offer.model])
        return Proposal(job, (offer.site,), self._siting.part(job.request, offer.site, self._view))

    def _note_hold(self, wait: float, seconds: float) -> None:
        """A job with room is to wait. What it waits for may never end."""
        self._holds += 1
        self.wake_at = min(self.wake_at, self._view.now + max(_OVERDUE * wait, _LEAST_SLEEP, seconds / 20))

    def _auction(self, market: Market, positions: Positions | slice) -> tuple[Auction, list[int]]:
        """Over these of the market's sites, and the model of each."""
        sites, models = market.sites[positions], market.model[positions]
        worth = market.worth[models] * self._siting.hidden_speeds(self._view)[sites]
        lanes = [self._lane(site) for site in sites.tolist()]
        self._free_worth = market.free_worth(self._view)
        usual_amount = math.exp(market.demand.log_amount)
        return Auction(self._view, sites.tolist(), lanes, worth.tolist(), usual_amount), models.tolist()

    def _lane(self, site: int) -> Lane:
        lane = self._lanes.get(site)
        if lane is None:
            lane = self._lanes[site] = Lane(self._view.now, self._view.free.item(site), self._releases.on(site))
        return lane

    def _settle(self, auction: Auction, models: list[int], quote: Quote, has_room: bool) -> Proposal | None:
        """Make the job's cheapest booking. Returns a proposal if that is for now."""
        view, job = self._view, quote.candidate.job
        amount = job.request.amount
        wait, members = auction.best(quote, self._free_worth)
        if not members:
            return None
        quote.candidate.booked_model = models[members[0]]
        seconds = quote.seconds[members[0]] if len(members) == 1 else max(quote.seconds[at] for at in members)
        if wait:
            for at in members:
                auction.lanes[at].book(amount, wait, seconds, quote.weight)
                self._claimed.append(auction.sites[at])
            if has_room:
                self._note_hold(wait, seconds)
            return None

        sites = tuple(auction.sites[at] for at in members)
        proposal = Proposal(job, sites, self._siting.part(job.request, sites[0], view))
        if len(sites) > 1 and view.refusal(proposal):  # a quota may allow each member, but not all
            return None
        for at in members:
            auction.lanes[at].start(amount, seconds)
            self._free_worth -= amount * auction.worth[at]
        if quote.not_before > view.now:
            self.wake_at = min(self.wake_at, quote.not_before)
            self._claimed += sites
            return None
        return proposal
