"""The bookings of one pass: on each site or, in a large group, on each model."""

import heapq
import math
from bisect import bisect_right, insort

from duetto.platform.units import MILLI
from duetto.policies.priced.pricing import PriceList
from duetto.policies.priced.releases import Release, Releases
from duetto.policies.priced.site_groups import SiteGroup

NEARLY_BEST = 1.05
"""No job waits for a model unless starting now would cost at least this many times as much."""

_WORST_CASE = 0.05  # the assumed chance that a job runs for as long as it may
_DEPTH = 96  # releases of each model that are considered
_LIFETIME = 0.02  # mean run times for which those are not looked up again


class SiteTimeline:
    """A booking for later holds devices that are free now, if it needs them. Others may use them first, at a price."""

    __slots__ = ("_held", "_now", "_releases", "free", "known_starts", "unbooked", "until_empty")

    def __init__(self, now: float, free: int, releases: list[Release]) -> None:
        self._now = now
        self.free = self.unbooked = free
        self._releases = releases
        self._held: list[tuple[float, int, float]] = []  # seconds until needed, amount, the booked job's weight
        self.until_empty = releases[-1][0] - now if releases else 0.0  # seconds until the site is empty
        self.known_starts: dict[int, tuple[float, float]] = {}  # cached, by amount

    def later_start(self, amount: int) -> tuple[float, float]:
        """Seconds until the next release at which the amount is unbooked, and the device time left idle until then."""
        have = self.unbooked
        start = (math.inf, 0.0)
        for position, (time, released) in enumerate(self._releases):
            have += released
            if have >= amount:
                idle, needed = 0.0, amount - released
                while needed > 0 and position:  # Taking the latest releases first leaves the least idle.
                    position -= 1
                    earlier, released = self._releases[position]
                    idle += min(released, needed) * (time - earlier)
                    needed -= released
                start = (time - self._now, idle + max(needed, 0) * (time - self._now))
                break
        self.known_starts[amount] = start
        return start

    def delay(self, amount: int, seconds: float, ceiling: float) -> float:
        """The weighted delay that starting a job now would cause to those booked, if it ran for so long."""
        needed, delay = amount - self.unbooked, 0.0
        for until, held, weight in reversed(self._held):
            if needed <= 0:
                break
            delay += weight * (max(seconds - until, 0) + _WORST_CASE * max(ceiling - until, 0))
            needed -= held
        return delay

    def start(self, amount: int, seconds: float) -> None:
        self.free -= amount
        unbooked = min(amount, self.unbooked)
        self.unbooked -= unbooked
        needed = amount - unbooked
        while needed > 0 and self._held:
            until, held, weight = self._held.pop()
            if held > needed:
                self._held.append((until, held - needed, weight))
            needed -= held
        self._release(self._releases.copy(), unbooked, seconds)

    def book(self, amount: int, wait: float, seconds: float, weight: float) -> None:
        kept, needed = [], amount
        for time, released in reversed(self._releases):
            taken = min(released, needed) if time - self._now <= wait else 0
            needed -= taken
            if taken < released:
                kept.append((time, released - taken))
        kept.reverse()
        if held := min(needed, self.unbooked):
            self.unbooked -= held
            insort(self._held, (wait, held, weight))
        self._release(kept, amount, wait + seconds)

    def _release(self, releases: list[Release], amount: int, after: float) -> None:
        if amount:
            insort(releases, (self._now + after, amount))
        self._releases = releases
        self.until_empty = max(self.until_empty, after)
        self.known_starts.clear()


class ModelTimelines:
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
