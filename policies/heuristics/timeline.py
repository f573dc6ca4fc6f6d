"""When each site's devices are expected to come free, given the running jobs and the bookings of one decision.

`planner`, `priced` and the list schedulers of workflows all book on these timelines. Amounts are thousandths of a
site's devices. A booking never goes into a gap before an earlier one.
"""

import math
from bisect import insort

import numpy as np
from numpy.typing import NDArray

Release = tuple[float, int]  # a time, and the amount that comes free then

_WORST_CASE = 0.05  # the assumed chance that a job runs for as long as it may


class SiteTimeline:
    """One site. A planner books it either with `book_earliest`, or with `start` and `book_latest`.

    `free` is what no job holds now, and `unbooked` is the part of that which no booking needs.
    """

    __slots__ = ("_held", "_now", "_releases", "free", "known_starts", "unbooked", "until_empty")

    def __init__(self, now: float, free: int, releases: list[Release]) -> None:
        self._now = now
        self.free = self.unbooked = free
        self._releases = releases  # earliest first; the caller may share the list, so it is never changed in place
        self._held: list[tuple[float, int, float]] = []  # seconds until needed, amount, the booked job's weight
        self.until_empty = releases[-1][0] - now if releases else 0.0  # seconds until the site is empty
        self.known_starts: dict[int, tuple[float, float]] = {}  # cached, by amount

    def ready(self, amount: int) -> float:
        """When so much is first unbooked; infinite if it never is."""
        amount -= max(self.unbooked, 0)
        if amount <= 0:
            return self._now
        for time, released in self._releases:
            amount -= released
            if amount <= 0:
                return time
        return math.inf

    def book_earliest(self, amount: int, end: float) -> None:
        """Take the devices that come free first, until `end`."""
        taken = min(amount, max(self.unbooked, 0))
        self.unbooked -= taken
        missing, releases = amount - taken, self._releases.copy()
        while missing and releases:
            time, released = releases[0]
            if released > missing:
                releases[0], missing = (time, released - missing), 0
            else:
                del releases[0]
                missing -= released
        self._release(releases, amount - missing, end, end - self._now)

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
        """A job starts now. If too few devices are unbooked, it takes those held for the latest bookings."""
        self.free -= amount
        unbooked = min(amount, self.unbooked)
        self.unbooked -= unbooked
        needed = amount - unbooked
        while needed > 0 and self._held:
            until, held, weight = self._held.pop()
            if held > needed:
                self._held.append((until, held - needed, weight))
            needed -= held
        self._release(self._releases.copy(), unbooked, self._now + seconds, seconds)

    def book_latest(self, amount: int, wait: float, seconds: float, weight: float) -> None:
        """Take the devices that come free last within `wait`, and hold any that are needed of those free now."""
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
        self._release(kept, amount, self._now + (wait + seconds), wait + seconds)

    def _release(self, releases: list[Release], amount: int, end: float, after: float) -> None:
        """The amount comes free again at `end`, which is `after` seconds from now."""
        if amount:
            insort(releases, (end, amount))
        self._releases = releases
        self.until_empty = max(self.until_empty, after)
        self.known_starts.clear()


class Timeline:
    """All sites, with arrays that answer for all of them at once."""

    def __init__(
        self,
        now: float,
        free: NDArray[np.int64],
        sites: NDArray[np.int64],
        ends: NDArray[np.float64],
        amounts: NDArray[np.int64],
    ) -> None:
        """`sites`, `ends` and `amounts` have an entry for each member of each running job."""
        self.now = now
        self.unbooked = free.copy()
        """What is free now, and is not booked."""
        count = len(free)
        sites = np.concatenate((np.arange(count), sites))
        ends = np.concatenate((np.full(count, now), ends))
        order = np.lexsort((ends, sites))
        self._times = ends[order]
        self._amounts = np.concatenate((np.maximum(free, 0), amounts))[order]
        self._totals = self._amounts.cumsum()
        self._bounds = sites[order].searchsorted(np.arange(count + 1))  # of each site's part in the arrays above
        self._before = (self._totals - self._amounts)[self._bounds[:-1]]
        self._sites: dict[int, SiteTimeline] = {}  # made when first needed
        self._ready: dict[int, NDArray[np.float64]] = {}
        self._outdated: dict[int, set[int]] = {}  # sites booked since each array of `_ready` was last given out

    def site(self, site: int) -> SiteTimeline:
        timeline = self._sites.get(site)
        if timeline is None:
            part = slice(self._bounds[site] + 1, self._bounds[site + 1])  # the first entry is what is free now
            releases = list(zip(self._times[part].tolist(), self._amounts[part].tolist(), strict=True))
            timeline = self._sites[site] = SiteTimeline(self.now, self.unbooked.item(site), releases)
        return timeline

    def ready(self, amount: int) -> NDArray[np.float64]:
        """When each site first has this much free; infinite where it never will. Do not change the array."""
        ready = self._ready.get(amount)
        if ready is None:
            found = self._totals.searchsorted(self._before + amount)
            ready = np.where(found < self._bounds[1:], self._times.take(found, mode="clip"), np.inf)
            self._ready[amount] = ready
            self._outdated[amount] = set(self._sites)
        outdated = self._outdated[amount]
        while outdated:
            site = outdated.pop()
            ready[site] = self._sites[site].ready(amount)
        return ready

    def book(self, site: int, amount: int, end: float) -> None:
        """Take what comes free first, until `end`."""
        timeline = self.site(site)
        timeline.book_earliest(amount, end)
        self.unbooked[site] = timeline.unbooked
        for outdated in self._outdated.values():
            outdated.add(site)
