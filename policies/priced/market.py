"""The sites of one kind of device, and the recent demand for them. Jobs compete only within a market."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Site, View
from duetto.platform.hardware import CPU_MODEL
from duetto.policies.estimators.forecasts import Forecast
from duetto.policies.estimators.node_speeds import Floats

UNUSABLE = 1e7
"""A site where a job cannot run is this many times slower than its best, which keeps the arithmetic finite."""

BURST_GAP = 120.0
"""Submissions at most this many seconds apart may be one script's."""

MOST_COLUMNS = 128
"""A market with more sites than this is large."""

_MEMORY = 256  # arrivals that the averages reach back over
_CACHED_NUMBERS = 2_000_000


def market_of(request: Request) -> str:
    return "gpu" if request.milligpus else "fpga" if request.fpgas else "unit" if request.cpu_units else "cpu"


def _market_of_site(site: Site) -> str:
    return "unit" if site.kind == "cpu" and site.model != CPU_MODEL else site.kind


class Profile(NamedTuple):
    """How fast a job is known to be, across a market."""

    best: float  # its highest speed; 0 if no open site can run it
    stretch: Floats  # its time in each of the market's columns, over its shortest
    relative: Floats  # its speed on each model over its highest


class Demand(Struct):
    """Moving averages over recent arrivals. `seconds` is the unit that makes all other times free of scale."""

    arrivals: int = 0
    seconds: float = 1.0  # a job's shortest expected time
    work: float = 1.0  # that, times its thousandths of a device
    log_work: float = 0.0
    log_amount: float = 0.0
    brevity: float = 0.0
    sigma: float = 0.0
    wide: float = 0.0  # the share that needs several devices
    recent: float = 0.0  # arrivals within about one `seconds` of `last`
    lasting: float = 0.0  # and within ten
    last: float = 0.0
    in_burst: bool = False  # whether the last arrival came just after another
    backlog: float = 0.0  # seconds that an arrival would wait in a first-come, first-served queue
    peak_backlog: float = 0.0

    def note(self, now: float, job: Job, forecast: Forecast, speed: float, capacity: float) -> float:
        """Count an arrival; returns its weight in the averages."""
        seconds, amount = forecast.mean / speed, job.request.amount * job.request.nodes or 1
        self.arrivals += 1
        rate = 1 / min(self.arrivals, _MEMORY)
        self.seconds += rate * (seconds - self.seconds)
        self.work += rate * (seconds * amount - self.work)
        self.log_work += rate * (math.log(seconds * amount) - self.log_work)
        self.log_amount += rate * (math.log(amount) - self.log_amount)
        self.brevity += rate * (forecast.brevity - self.brevity)
        self.sigma += rate * (forecast.sigma - self.sigma)
        self.wide += rate * ((amount > 1000) - self.wide)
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
        """Arrivals per `seconds`: lately, and over a longer while."""
        quiet = max(now - self.last, 0) / self.seconds
        return self.recent * math.exp(-quiet), self.lasting * math.exp(-quiet / 10) / 10


class Market:
    """The agents price its columns: each site or, in a large market, each model."""

    def __init__(self, name: str, sites: Sequence[Site], demand: Demand, worth: dict[str, float]) -> None:
        """`worth` is what an earlier layout had learnt of each model."""
        self.name, self.demand = name, demand
        chosen = [index for index, site in enumerate(sites) if _market_of_site(site) == name]
        self.sites = np.array(chosen, np.intp)
        self.size = np.array([sites[index].size for index in chosen], float)
        self.price = np.array([sites[index].price for index in chosen])
        self.models = list(dict.fromkeys(sites[index].model for index in chosen))
        number = {model: position for position, model in enumerate(self.models)}
        self.model = np.array([number[sites[index].model] for index in chosen], np.intp)
        self.model_size = np.bincount(self.model, self.size, len(self.models))
        self.total_size = max(float(self.size.sum()), 1)
        self.mean_price = float(self.price @ self.size) / self.total_size
        self.worth = np.array([worth.get(model, 1.0) for model in self.models])  # arrivals' mean relative speed on it
        self.capacity = self._count_capacity()  # in thousandths of a device that is every job's best
        self.large = len(chosen) > MOST_COLUMNS
        self.model_price = (np.bincount(self.model, self.price) / np.bincount(self.model)).round(9).tolist()
        self._profiles: dict[tuple[Request, tuple[tuple[str, float], ...]], Profile] = {}

    def profile(self, job: Job, view: View, learnt: dict[str, float]) -> Profile:
        """`learnt` holds factors on the known speeds, by model."""
        if learnt:
            factors = np.array([learnt.get(model, 1.0) for model in self.models])
            return self._profile(view.speeds(job)[self.sites] * factors[self.model])
        profile = self._profiles.get((job.request, job.speeds))
        if profile is None:
            if len(self._profiles) * (len(self.sites) + 100) > _CACHED_NUMBERS:
                self._profiles.clear()
            profile = self._profiles[job.request, job.speeds] = self._profile(view.speeds(job)[self.sites])
        return profile

    def _profile(self, speeds: Floats) -> Profile:
        best = float(speeds.max(initial=0))
        speeds = np.maximum(speeds / (best or 1), 1 / UNUSABLE)
        relative = np.zeros(len(self.models))
        np.maximum.at(relative, self.model, speeds)
        return Profile(best, 1 / (relative if self.large else speeds), relative)

    def note(self, now: float, job: Job, forecast: Forecast, profile: Profile) -> None:
        """Count an arrival."""
        if len(self.models) <= 1:
            self.demand.note(now, job, forecast, profile.best or 1, self.total_size)
        else:
            rate = self.demand.note(now, job, forecast, profile.best or 1, self.capacity)
            # A floor, since a model that nobody has wanted yet is not free.
            self.worth += rate * (np.maximum(profile.relative, 0.05) - self.worth)
            self.capacity = self._count_capacity()

    def by_column(self, by_site: Floats) -> Floats:
        """Values for the market's sites or, in a large market, their mean for each model."""
        return np.bincount(self.model, by_site * self.size) / self.model_size if self.large else by_site

    def free_worth(self, view: View) -> float:
        return float(view.free[self.sites] @ self.worth[self.model])

    def slots(self) -> float:
        """The jobs that it can finish in one mean run time."""
        return self.capacity * self.demand.seconds / self.demand.work

    def _count_capacity(self) -> float:
        return float(self.model_size @ self.worth) or 1.0
