"""Finds one job's cheapest booking among some sites, given the bookings so far."""

import math
from collections.abc import Iterable

from duetto.platform.core.jobs import Job
from duetto.platform.core.placement import nearest, one_per_node
from duetto.platform.core.policy import View
from duetto.policies.heuristics.timeline import SiteTimeline
from duetto.policies.priced.pricing import PriceList

_Option = tuple[float, float, int]  # the cost, the seconds to wait, and the position in `sites`

_NO_OPTION: _Option = (math.inf, math.inf, -1)
_AS_GOOD = 1.1  # a gang may take a site that costs this much more, to stay close together


class BookingSearch:
    """The other lists, and those of each `PriceList`, are in the order of `sites`."""

    def __init__(
        self,
        view: View,
        sites: list[int],
        models: list[int],
        timelines: list[SiteTimeline],
        typical_speeds: list[float],
        free_capacity: float,
        usual_amount: float,
    ) -> None:
        self._view, self.sites, self.models, self.timelines = view, sites, models, timelines
        self.typical_speeds, self.free_capacity, self._usual_amount = typical_speeds, free_capacity, usual_amount
        self._sizes = [view.sites[site].size for site in sites]

    def best(self, prices: PriceList) -> tuple[float, tuple[int, ...]]:
        """The seconds to wait, and a position for each of the job's nodes; none if it cannot be booked."""
        job = prices.candidate.job
        return self._gang(job, prices) if job.request.nodes > 1 else self._single(job, prices)

    def _single(self, job: Job, prices: PriceList) -> tuple[float, tuple[int, ...]]:
        amount, everywhere = job.request.amount, range(len(self.sites))
        later = self._best_later(amount, prices, everywhere)
        now = self._best_now(amount, prices, everywhere, later[0])
        if now is not _NO_OPTION:
            # A timeline counts only the main device. The core also checks CPUs, memory, quotas and reservations.
            fits = self._view.fits(job)
            if not fits.item(self.sites[now[2]]):
                now = self._best_now(amount, prices, [at for at in everywhere if fits.item(self.sites[at])], later[0])
        _, wait, at = later if now is _NO_OPTION else now
        return wait, (at,) if at >= 0 else ()

    def _gang(self, job: Job, prices: PriceList) -> tuple[float, tuple[int, ...]]:
        """A gang starts with its last member and runs at the speed of its slowest, so its costliest member counts."""
        amount, count, fits = job.request.amount, job.request.nodes, self._view.fits(job)
        places = range(len(self.sites))
        now = [self._best_now(amount, prices, (at,), math.inf) for at in places if fits.item(self.sites[at])]
        spare = {at: (prices.fixed[at], 0.0, at) for at in places if self.timelines[at].unbooked >= amount}
        later = [spare.get(at) or self._best_later(amount, prices, (at,)) for at in places]
        now, later = self._on_distinct_nodes(now), self._on_distinct_nodes(later)[:count]
        wait = max((option[1] for option in later), default=0) if len(later) == count else 0
        if len(now) >= count and (not wait or now[count - 1][0] <= later[-1][0]):
            good = {self.sites[at]: at for cost, _, at in now if cost <= _AS_GOOD * now[count - 1][0]}
            return 0, tuple(good[site] for site in nearest(self._view.sites, list(good), count))
        return wait, tuple(option[2] for option in later) if wait else ()

    def _on_distinct_nodes(self, options: list[_Option]) -> list[_Option]:
        by_site = {self.sites[option[2]]: option for option in sorted(options) if option[0] < math.inf}
        return [by_site[site] for site in one_per_node(self._view.sites, by_site)]

    def _best_later(self, amount: int, prices: PriceList, places: Iterable[int]) -> _Option:
        _, lengths, fixed, _, per_wait, per_idle, per_drain, _, _, per_hold = prices[:10]
        timelines, sizes, speeds = self.timelines, self._sizes, self.typical_speeds
        best, least = _NO_OPTION, math.inf
        for at in places:
            cost = fixed[at]
            if cost < least:
                timeline = timelines[at]
                wait, idle = timeline.known_starts.get(amount) or timeline.later_start(amount)
                cost += per_wait * wait
                if cost < least:
                    seconds = lengths[at]
                    cost += per_hold * seconds + per_idle * idle * speeds[at]
                    if wait + seconds > timeline.until_empty:
                        cost += per_drain * (wait + seconds - timeline.until_empty) * (1 - amount / sizes[at])
                    if cost < least:
                        best, least = (cost, wait, at), cost
        return best

    def _best_now(self, amount: int, prices: PriceList, places: Iterable[int], least: float) -> _Option:
        """The cheapest start that costs less than `least`."""
        timelines, fixed, best = self.timelines, prices.fixed, _NO_OPTION
        for at in places:
            timeline = timelines[at]
            if timeline.free >= amount and fixed[at] < least:
                seconds, size, speed = prices.seconds[at], self._sizes[at], self.typical_speeds[at]
                left = max(self.free_capacity - amount * speed, 0) / self._usual_amount
                cost = fixed[at] + seconds * (
                    prices.last_free * speed / (1 + left) + prices.loose_fit * (timeline.free - amount) / size
                )
                if seconds > timeline.until_empty:
                    cost += prices.drain * (seconds - timeline.until_empty) * (1 - amount / size)
                if amount > timeline.unbooked:
                    delay = timeline.delay(amount, seconds * prices.likely_length, seconds * prices.ceiling)
                    cost += prices.overrun * delay
                if cost < least:
                    best, least = (cost, 0.0, at), cost
        return best
