"""One site's timeline within a round: what is free now, what comes free later, and what has been booked."""

import math
from bisect import insort

from duetto.policies.priced.releases import Release

_WORST_CASE = 0.05  # the chance, priced in, that a job runs as long as it may


class Lane:
    """A booking for later also claims what is free now, if it needs that. Others may use it meanwhile, at a price."""

    __slots__ = ("_claims", "_now", "_releases", "drained", "free", "openings", "unclaimed")

    def __init__(self, now: float, free: int, releases: list[Release]) -> None:
        self._now = now
        self.free = self.unclaimed = free
        self._releases = releases
        self._claims: list[tuple[float, int, float]] = []  # seconds until needed, amount, the booked job's weight
        self.drained = releases[-1][0] - now if releases else 0.0  # seconds until the site is empty
        self.openings: dict[int, tuple[float, float]] = {}  # cached, by amount

    def opening(self, amount: int) -> tuple[float, float]:
        """Seconds until the next release at which the amount is unbooked, and the device time left idle until then."""
        have = self.unclaimed
        opening = (math.inf, 0.0)
        for position, (time, released) in enumerate(self._releases):
            have += released
            if have >= amount:
                idle, needed = 0.0, amount - released
                while needed > 0 and position:  # the latest releases go first, which leaves the least idle
                    position -= 1
                    earlier, released = self._releases[position]
                    idle += min(released, needed) * (time - earlier)
                    needed -= released
                opening = (time - self._now, idle + max(needed, 0) * (time - self._now))
                break
        self.openings[amount] = opening
        return opening

    def overrun(self, amount: int, seconds: float, ceiling: float) -> float:
        """The weighted delay that starting a job now would cause to those booked, if it ran for so long."""
        needed, delay = amount - self.unclaimed, 0.0
        for until, claimed, weight in reversed(self._claims):
            if needed <= 0:
                break
            delay += weight * (max(seconds - until, 0) + _WORST_CASE * max(ceiling - until, 0))
            needed -= claimed
        return delay

    def start(self, amount: int, seconds: float) -> None:
        self.free -= amount
        unclaimed = min(amount, self.unclaimed)
        self.unclaimed -= unclaimed
        needed = amount - unclaimed
        while needed > 0 and self._claims:
            until, claimed, weight = self._claims.pop()
            if claimed > needed:
                self._claims.append((until, claimed - needed, weight))
            needed -= claimed
        self._release(self._releases.copy(), unclaimed, seconds)

    def book(self, amount: int, wait: float, seconds: float, weight: float) -> None:
        kept, needed = [], amount
        for time, released in reversed(self._releases):
            taken = min(released, needed) if time - self._now <= wait else 0
            needed -= taken
            if taken < released:
                kept.append((time, released - taken))
        kept.reverse()
        if claimed := min(needed, self.unclaimed):
            self.unclaimed -= claimed
            insort(self._claims, (wait, claimed, weight))
        self._release(kept, amount, wait + seconds)

    def _release(self, releases: list[Release], amount: int, after: float) -> None:
        if amount:
            insort(releases, (self._now + after, amount))
        self._releases = releases
        self.drained = max(self.drained, after)
        self.openings.clear()
