"""Statistics of the recent arrivals for one kind of device."""

import math

from msgspec import Struct

from duetto.platform.core.jobs import Job
from duetto.platform.units import MILLI
from duetto.policies.estimators.forecasts import Forecast

BURST_GAP = 120.0
"""Submissions at most this many seconds apart may come from one script."""

_AVERAGED_ARRIVALS = 256


class ArrivalStatistics(Struct):
    """Moving averages. Other times are divided by `seconds`, so that prices do not depend on the length of jobs.

    The service stores these fields by name.
    """

    arrivals: int = 0
    seconds: float = 1.0  # a job's shortest expected run time
    work: float = 1.0  # that time, multiplied by its thousandths of a device
    log_work: float = 0.0
    log_amount: float = 0.0
    brevity: float = 0.0  # 1 / run time
    sigma: float = 0.0
    wide: float = 0.0  # the share of jobs that need several devices
    recent: float = 0.0  # the arrivals within about one `seconds` of `last`
    lasting: float = 0.0  # the arrivals within about ten
    last: float = 0.0  # the time of the latest arrival
    in_burst: bool = False  # whether the latest arrival came just after another
    backlog: float = 0.0  # seconds that an arrival would wait in a first-come, first-served queue
    peak_backlog: float = 0.0

    def add(self, now: float, job: Job, forecast: Forecast, speed: float, capacity: float) -> float:
        """Counts an arrival, and returns its weight in the averages."""
        seconds, amount = forecast.mean / speed, job.request.amount * job.request.nodes or 1
        self.arrivals += 1
        rate = 1 / min(self.arrivals, _AVERAGED_ARRIVALS)
        self.seconds += rate * (seconds - self.seconds)
        self.work += rate * (seconds * amount - self.work)
        self.log_work += rate * (math.log(seconds * amount) - self.log_work)
        self.log_amount += rate * (math.log(amount) - self.log_amount)
        self.brevity += rate * (forecast.brevity - self.brevity)
        self.sigma += rate * (forecast.sigma - self.sigma)
        self.wide += rate * ((amount > MILLI) - self.wide)
        gap = max(now - self.last, 0) if self.arrivals > 1 else 0
        if gap:
            self.in_burst = gap <= BURST_GAP
        self.recent = self.recent * math.exp(-gap / self.seconds) + 1
        self.lasting = self.lasting * math.exp(-gap / (10 * self.seconds)) + 1
        self.backlog = max(self.backlog - gap, 0) + seconds * amount / capacity
        self.peak_backlog = max(self.peak_backlog * math.exp(-gap / (100 * self.seconds)), self.backlog)
        self.last = now
        return rate

    def rates(self, now: float) -> tuple[float, float]:
        """Arrivals per `seconds`: lately, and over ten times as long."""
        quiet = max(now - self.last, 0) / self.seconds
        return self.recent * math.exp(-quiet), self.lasting * math.exp(-quiet / 10) / 10
