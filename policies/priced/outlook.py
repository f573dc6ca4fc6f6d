"""In a large market a one-device job waits for a model, not for a node: it takes whichever device comes free first."""

import heapq
import math
from bisect import bisect_right

from duetto.platform.units import MILLI
from duetto.policies.priced.market import Market
from duetto.policies.priced.pricing import Quote
from duetto.policies.priced.releases import Releases

_DEPTH = 96  # releases of each model that are looked ahead to
_KEPT = 0.02  # mean run times for which they are not looked up again
NEARLY_BEST = 1.05  # no job waits for a model that is less than this much cheaper


class Outlook:
    """When each model's next devices are expected to come free."""

    def __init__(self, market: Market, releases: Releases) -> None:
        self.market, self._releases = market, releases
        self._known: dict[int, tuple[float, list[float]]] = {}  # by model: good until when, and the times

    def times(self, model: int, now: float) -> list[float]:
        """Earliest first, in a list of the caller's own."""
        expiry, times = self._known.get(model, (-math.inf, []))
        if now >= expiry:
            sites = self.market.sites[self.market.model == model]
            sites = sites[self._releases.last[sites] > 0]
            soonest = sites[self._releases.first[sites].argsort()[:_DEPTH]].tolist()
            releases = (release for site in soonest for release in self._releases.on(site))
            times = sorted(time for time, amount in releases for _ in range(max(amount // MILLI, 1)))[:_DEPTH]
            # On few devices each start changes the outlook, and looking it up is cheap.
            until = min(now + _KEPT * self.market.demand.seconds, times[_DEPTH // 4]) if len(times) == _DEPTH else now
            self._known[model] = (until, times)
        return times[bisect_right(times, now) :]


class ModelQueues:
    """The bookings for later of one pass."""

    def __init__(self, outlook: Outlook, now: float) -> None:
        self._outlook, self._now = outlook, now
        self._free_at: dict[int, list[float]] = {}  # a heap for each model

    def book_if_cheaper(self, quote: Quote, fixed: list[float], cost_now: float) -> tuple[int, float] | None:
        """Book the job for later if that beats starting now, and give the model and the seconds to wait."""
        best, least = None, cost_now
        for model, cost in enumerate(fixed):
            if cost * NEARLY_BEST < cost_now:
                if model not in self._free_at:
                    self._free_at[model] = self._outlook.times(model, self._now)
                if times := self._free_at[model]:
                    cost += quote.wait * (times[0] - self._now) + quote.hold * quote.seconds[model]
                    if cost < least:
                        best, least = model, cost
        if best is None:
            return None
        times = self._free_at[best]
        return best, heapq.heapreplace(times, times[0] + quote.seconds[best]) - self._now
