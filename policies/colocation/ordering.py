"""The order in which a unit serves the networks that are waiting for it.

A unit never idles while a request waits for it, so rates matter only under contention. It serves first the networks
that are behind their guaranteed rates, then those within their planned rates, and then any other.
"""

import math
from typing import NamedTuple

BEHIND, WITHIN_PLAN, SPARE = range(3)
Urgency = tuple[int, float]
"""An urgency is one of those three classes, and a place within it. The least is served first."""

_LEAD_SECONDS = 0.25  # A network may get this far ahead of its guarantee, and so may wait this long without harm.
_DEBT_SECONDS = 1.0  # It catches up on at most this much.
_BURST_SECONDS = 0.5  # A burst of this much of its planned rate still counts as within the plan.
_MIN_LEAD, _MIN_BURST = 1.0, 4.0  # These are requests, for networks whose rates are low.


class Allowance(NamedTuple):
    """What one network may claim under contention. Rates are requests a second."""

    guaranteed: float = 0.0
    planned: float = 0.0
    limit: float = math.inf  # Requests never start faster than this.
    rank: int = 0  # Among networks within their plans, the lowest rank goes first.
    value: float = 0.0  # Spare time goes to the network with the greatest value for each second of the unit.


class RateAccount:
    """This tracks how far one network is behind its rates on one unit. Amounts are in requests, or parts of them."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self._owed = -self._lead
        self._credit = self._burst
        self._running = 0.0

    def advance(self, seconds: float, busy_seconds: float) -> None:
        """Let time pass. The guarantee applies only to `busy_seconds`, during which the network had requests."""
        guaranteed, planned = self.allowance[:2]
        self._owed = min(self._owed + guaranteed * busy_seconds, max(guaranteed * _DEBT_SECONDS, _MIN_BURST))
        self._credit = min(self._credit + planned * seconds, self._burst)

    @property
    def behind(self) -> float:
        """The network needs this much more work, beyond what is running, to have had its guaranteed rate."""
        return max(self._owed - self._running, 0.0) if self.allowance.guaranteed else 0.0

    def urgency(self, amount: float) -> Urgency:
        """Return the urgency of a task that would do this much of a request."""
        if self.behind:
            return BEHIND, -self.behind / self.allowance.guaranteed
        if self._credit - self._running >= amount:
            return WITHIN_PLAN, self.allowance.rank
        return SPARE, -self.allowance.value

    def start(self, amount: float) -> None:
        self._running += amount

    def finish(self, amount: float, done: float) -> None:
        """End a task of this amount. Less is `done` if it was interrupted."""
        self._running -= amount
        self._owed = max(self._owed - done, -self._lead)
        self._credit = max(self._credit - done, 0.0)

    @property
    def _lead(self) -> float:
        return max(self.allowance.guaranteed * _LEAD_SECONDS, _MIN_LEAD)

    @property
    def _burst(self) -> float:
        return max(self.allowance.planned * _BURST_SECONDS, _MIN_BURST)


def interrupts(waiting: Urgency, running: Urgency) -> bool:
    """Networks that are both behind do not interrupt each other, because they would keep changing places."""
    return running[0] != BEHIND and waiting < running
