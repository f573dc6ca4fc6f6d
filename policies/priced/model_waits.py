"""Whether a job in a large group of sites should wait for a better model of device."""

import heapq
import math
from bisect import bisect_right

from duetto.platform.units import MILLI
from duetto.policies.priced.pricing import PriceList
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.site_groups import SiteGroup

NEARLY_BEST = 1.05
"""No job waits for a model unless starting now would cost at least this many times as much."""

_DEPTH = 96  # releases of each model that are considered
_LIFETIME = 0.02  # mean run times for which those are not looked up again


class ModelWaits:
    """In a large group, a job of one device waits for a model, and takes whichever of its devices comes free first."""

    def __init__(self, group: SiteGroup, releases: Releases) -> None:
        self._group, self._releases = group, releases
        self._expected: dict[int, tuple[float, list[float]]] = {}  # by model: an expiry, and the times of releases
        self._free_at: dict[int, list[float]] = {}  # by model: a heap of those times, with this pass's bookings

    def clear_bookings(self) -> None:
        self._free_at.clear()

    def book_if_cheaper(
        self, prices: PriceList, fixed: list[float], cost_now: float, now: float
    ) -> tuple[int, float] | None:
        """Books the job for later if that costs less than starting now, and gives the model and the seconds to wait."""
        best, least = None, cost_now
        for model, cost in enumerate(fixed):
            if cost * NEARLY_BEST < cost_now:
                if model not in self._free_at:
                    self._free_at[model] = self._release_times(model, now)
                if times := self._free_at[model]:
                    cost += prices.wait * (times[0] - now) + prices.hold * prices.seconds[model]
                    if cost < least:
                        best, least = model, cost
        if best is None:
            return None
        times = self._free_at[best]
        return best, heapq.heapreplace(times, times[0] + prices.seconds[best]) - now

    def _release_times(self, model: int, now: float) -> list[float]:
        """A new list, earliest first."""
        expiry, times = self._expected.get(model, (-math.inf, []))
        if now >= expiry:
            sites = self._group.sites[self._group.model == model]
            sites = sites[self._releases.last[sites] > 0]
            soonest = sites[self._releases.first[sites].argsort()[:_DEPTH]].tolist()
            releases = (release for site in soonest for release in self._releases.on(site))
            times = sorted(time for time, amount in releases for _ in range(max(amount // MILLI, 1)))[:_DEPTH]
            # With few devices, each start changes the times, and looking them up again is cheap.
            latest = now + _LIFETIME * self._group.arrivals.seconds
            self._expected[model] = (min(latest, times[_DEPTH // 4]) if len(times) == _DEPTH else now, times)
        return times[bisect_right(times, now) :]
