"""When each site's devices are expected to come free, given running jobs and bookings. Gaps are not filled."""

from bisect import insort

import numpy as np
from numpy.typing import NDArray


class Timeline:
    """Made for one decision. Amounts are thousandths of a site's devices."""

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
        self._releases: dict[int, list[tuple[float, int]]] = {}  # of the sites that have been looked at singly
        self._ready: dict[int, NDArray[np.float64]] = {}
        self._outdated: dict[int, set[int]] = {}  # sites booked since each array of `_ready` was last given out

    def releases(self, site: int) -> list[tuple[float, int]]:
        """The times at which the site's devices come free, with the amounts, earliest first."""
        releases = self._releases.get(site)
        if releases is None:
            part = slice(self._bounds[site], self._bounds[site + 1])
            pairs = zip(self._times[part].tolist(), self._amounts[part].tolist(), strict=True)
            releases = self._releases[site] = list(pairs)
        return releases

    def ready(self, amount: int) -> NDArray[np.float64]:
        """When each site first has this much free; infinite where it never will. Do not change the array."""
        ready = self._ready.get(amount)
        if ready is None:
            found = self._totals.searchsorted(self._before + amount)
            ready = np.where(found < self._bounds[1:], self._times.take(found, mode="clip"), np.inf)
            self._ready[amount] = ready
            self._outdated[amount] = set(self._releases)
        outdated = self._outdated[amount]
        while outdated:
            site = outdated.pop()
            ready[site] = self.ready_on(site, amount)
        return ready

    def ready_on(self, site: int, amount: int) -> float:
        for time, released in self._releases.get(site) or self.releases(site):
            amount -= released
            if amount <= 0:
                return time
        return np.inf

    def idle(self, site: int, amount: int, start: float) -> float:
        """Thousandths of a device times seconds that a booking from `start` would leave unused until then."""
        idle = 0.0
        for time, released in self.releases(site):
            idle += min(released, amount) * max(start - time, 0.0)
            amount -= released
            if amount <= 0:
                break
        return idle

    def book(self, site: int, amount: int, end: float) -> None:
        """Take what comes free first, until `end`."""
        releases, missing = self.releases(site), amount
        while missing and releases:
            time, released = releases[0]
            taken = min(released, missing)
            missing -= taken
            if time <= self.now:
                self.unbooked[site] -= taken
            if taken == released:
                del releases[0]
            else:
                releases[0] = (time, released - taken)
        insort(releases, (end, amount - missing))
        for outdated in self._outdated.values():
            outdated.add(site)
