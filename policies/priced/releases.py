"""When running jobs are expected to give their devices back, revised as they run on."""

import heapq
import math

import numpy as np

from duetto.platform.core.jobs import Run
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.forecasts import Forecast
from duetto.policies.heuristics.timeline import Release

_SMALL_SIGMA = 0.05  # a forecast with a smaller sigma is not revised until it is overdue
_MANY_RUNS = 256  # with more runs than this, no forecast is revised until it is overdue, since each matters little
_LEAST_SECONDS = 1e-3  # no run is expected to end sooner than this


class Releases:
    def __init__(self, beliefs: Beliefs) -> None:
        self._beliefs = beliefs
        self._runs: dict[int, tuple[Run, Forecast | None]] = {}
        self._by_site: list[dict[int, Release]] = []
        self._sorted: list[list[Release]] = []
        self._changed: set[int] = set()
        self._revisions: list[tuple[float, int, int]] = []  # when, job, attempt
        self.first, self.last = np.zeros((2, 0))  # each site's earliest and latest release; 0 with none

    def grow(self, sites: int) -> None:
        added = sites - len(self._by_site)
        self._by_site += [{} for _ in range(added)]
        self._sorted += [[] for _ in range(added)]
        self.first, self.last = np.pad(self.first, (0, added)), np.pad(self.last, (0, added))

    def add(self, run: Run, forecast: Forecast | None, now: float) -> None:
        self._runs[run.job.id] = (run, forecast)
        self._revise(run, forecast, now)

    def remove(self, run: Run) -> None:
        if self._runs.pop(run.job.id, None):
            for site in run.sites:
                self._by_site[site].pop(run.job.id, None)
            self._changed.update(run.sites)
        if len(self._revisions) > 4 * len(self._runs) + 1000:  # jobs that end early leave their revisions behind
            self._revisions = sorted(each for each in self._revisions if each[1] in self._runs)

    def update(self, now: float) -> None:
        """Bring everything up to date; all releases are then in the future."""
        while self._revisions and self._revisions[0][0] <= now:
            _, job_id, attempt = heapq.heappop(self._revisions)
            if (held := self._runs.get(job_id)) and held[0].attempt == attempt:
                self._revise(*held, now)
        for site in self._changed:
            releases = self._sorted[site] = sorted(self._by_site[site].values())
            self.first[site], self.last[site] = (releases[0][0], releases[-1][0]) if releases else (0, 0)
        self._changed.clear()

    def on(self, site: int) -> list[Release]:
        """Earliest first. The list is shared, so copy it before changing it."""
        return self._sorted[site]

    def _revise(self, run: Run, forecast: Forecast | None, now: float) -> None:
        job, speed = run.job, self._beliefs.speed_of(run, now)
        elapsed = now - run.started
        if forecast is None or (elapsed > 0 and job.estimate is not None):  # its estimate's bias may be better known
            forecast = self._beliefs.run_times.forecast(job, speed)
            self._runs[job.id] = (run, forecast)
        setup = run.setup + run.restart
        left = max(setup - elapsed, 0) + forecast.remaining((run.used + elapsed - setup) * speed) / speed
        if (limit := run.limit) is not None:
            left = min(left, limit + run.setup - elapsed)
        left = max(left, _LEAST_SECONDS, 4 * math.ulp(now))
        for site in run.sites:
            self._by_site[site][job.id] = (now + left, job.request.amount)
        self._changed.update(run.sites)
        # A job that has not crashed early is likely to run for long, so the first revisions come soon.
        lazy = forecast.sigma < _SMALL_SIGMA or len(self._runs) > _MANY_RUNS
        until = left if lazy else min(left / 2, max(4 * elapsed, left / 50))
        heapq.heappush(self._revisions, (now + max(until, _LEAST_SECONDS, 2 * math.ulp(now)), job.id, run.attempt))
