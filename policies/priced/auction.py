"""Finds one job's cheapest booking among some sites, on the timeline as it stands."""

import math
from collections.abc import Iterable

from duetto.platform.core.jobs import Job
from duetto.platform.core.placement import nearest, one_per_node
from duetto.platform.core.policy import View
from duetto.policies.priced.lanes import Lane
from duetto.policies.priced.pricing import Quote

Offer = tuple[float, float, int]  # cost, seconds to wait, and the site's position in the auction

_NO_OFFER: Offer = (math.inf, math.inf, -1)
_AS_GOOD = 1.1  # a gang may take a site that is this much dearer, to stay close together


class Auction:
    """A quote's lists must be in the order of `sites`."""

    def __init__(
        self, view: View, sites: list[int], lanes: list[Lane], worth: list[float], usual_amount: float
    ) -> None:
        self._view, self.sites, self.lanes, self.worth, self._usual_amount = view, sites, lanes, worth, usual_amount
        self._size = [view.sites[site].size for site in sites]
        self._free_worth = 0.0

    def best(self, quote: Quote, free_worth: float) -> tuple[float, tuple[int, ...]]:
        """Seconds to wait, and a position for each of the job's nodes; none if it cannot be booked."""
        job, self._free_worth = quote.candidate.job, free_worth
        return self._gang(job, quote) if job.request.nodes > 1 else self._single(job, quote)

    def _single(self, job: Job, quote: Quote) -> tuple[float, tuple[int, ...]]:
        amount, everywhere = job.request.amount, range(len(self.lanes))
        later = self._best_later(amount, quote, everywhere)
        now = self._best_now(amount, quote, everywhere, later[0])
        if now is not _NO_OFFER:
            # The timeline knows the main device alone; the core also minds CPUs, memory, quotas and reservations.
            fits = self._view.fits(job)
            if not fits.item(self.sites[now[2]]):
                now = self._best_now(amount, quote, [at for at in everywhere if fits.item(self.sites[at])], later[0])
        _, wait, at = later if now is _NO_OFFER else now
        return wait, (at,) if at >= 0 else ()

    def _gang(self, job: Job, quote: Quote) -> tuple[float, tuple[int, ...]]:
        """A gang starts with its last member and goes at the pace of its slowest, so the dearest one sets its cost."""
        amount, count, fits = job.request.amount, job.request.nodes, self._view.fits(job)
        places = range(len(self.lanes))
        now = [self._best_now(amount, quote, (at,), math.inf) for at in places if fits.item(self.sites[at])]
        spare = {at: (quote.fixed[at], 0.0, at) for at in places if self.lanes[at].unclaimed >= amount}
        later = [spare.get(at) or self._best_later(amount, quote, (at,)) for at in places]
        now, later = self._distinct_nodes(now), self._distinct_nodes(later)[:count]
        wait = max((offer[1] for offer in later), default=0) if len(later) == count else 0
        if len(now) >= count and (not wait or now[count - 1][0] <= later[-1][0]):
            good = {self.sites[at]: at for cost, _, at in now if cost <= _AS_GOOD * now[count - 1][0]}
            return 0, tuple(good[site] for site in nearest(self._view.sites, list(good), count))
        return wait, tuple(offer[2] for offer in later) if wait else ()

    def _distinct_nodes(self, offers: list[Offer]) -> list[Offer]:
        by_site = {self.sites[offer[2]]: offer for offer in sorted(offers) if offer[0] < math.inf}
        return [by_site[site] for site in one_per_node(self._view.sites, by_site)]

    def _best_later(self, amount: int, quote: Quote, places: Iterable[int]) -> Offer:
        _, lengths, fixed, _, per_wait, per_idle, per_drain, _, _, per_hold = quote[:10]
        lanes, size, worth = self.lanes, self._size, self.worth
        best, least = _NO_OFFER, math.inf
        for at in places:
            cost = fixed[at]
            if cost < least:
                lane = lanes[at]
                wait, idle = lane.openings.get(amount) or lane.opening(amount)
                cost += per_wait * wait
                if cost < least:
                    seconds = lengths[at]
                    cost += per_hold * seconds + per_idle * idle * worth[at]
                    if wait + seconds > lane.drained:
                        cost += per_drain * (wait + seconds - lane.drained) * (1 - amount / size[at])
                    if cost < least:
                        best, least = (cost, wait, at), cost
        return best

    def _best_now(self, amount: int, quote: Quote, places: Iterable[int], least: float) -> Offer:
        """The cheapest start that costs less than `least`."""
        lanes, fixed, best = self.lanes, quote.fixed, _NO_OFFER
        for at in places:
            lane = lanes[at]
            if lane.free >= amount and fixed[at] < least:
                seconds, size, worth = quote.seconds[at], self._size[at], self.worth[at]
                left = max(self._free_worth - amount * worth, 0) / self._usual_amount
                cost = fixed[at] + seconds * (
                    quote.last_free * worth / (1 + left) + quote.loose_fit * (lane.free - amount) / size
                )
                if seconds > lane.drained:
                    cost += quote.drain * (seconds - lane.drained) * (1 - amount / size)
                if amount > lane.unclaimed:
                    cost += quote.overrun * lane.overrun(amount, seconds * quote.caution, seconds * quote.ceiling)
                if cost < least:
                    best, least = (cost, 0.0, at), cost
        return best
