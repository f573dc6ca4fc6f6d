"""One market's candidates and sites at one instant, as arrays, and the observation made of them."""

import math

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.policy import View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.objective import Objective
from duetto.policies.priced.candidates import Candidate
from duetto.policies.priced.market import UNUSABLE, Market
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.spaces import Observation

_AGEING_POWER, _MAX_IMPATIENCE = 20, 4.0  # a job that has waited twice its patience goes before all others
_FEW_SLOTS = 6.0  # where fewer jobs run at once, the same queue takes longer, and patience grows in proportion
_MAX_LOAD = 4.0  # a burst is not taken for a lasting rate above this many times the capacity
_PAST_LIMIT = 4.0  # a site where the job would probably hit its time limit counts as this much slower still

# Each feature is (value - centre) / scale, so that typical values lie between -1 and 1.
_JOB_CENTRE = np.array([-0.5, 0, 0.3, 0.5, -0.3, 0.5, 0.8, 0.5, 0.5, 0.6])
_JOB_SCALE = np.array([2, 1.2, 0.8, 1, 0.4, 0.6, 1, 0.6, 0.4, 0.6])
_SITE_CENTRE = np.array([-0.5, 0, 0.3, 0.9, -0.1, -0.8, 0.08, 0.2])
_SITE_SCALE = np.array([0.6, 0.25, 0.5, 0.8, 0.7, 0.7, 0.08, 0.35])
_CONTEXT_CENTRE = np.array([0.7, 0.5, 0.8, 2.3, 3, 1.3, 0.1, 0.3, 0.2, 0.5, 0.3, 0.5, 0.3])
_CONTEXT_SCALE = np.array([0.6, 0.35, 0.9, 1.5, 1, 1.2, 0.3, 0.4, 0.3, 0.35, 0.3, 0.5, 0.6])


class Round:
    """Per-job arrays are in the order of `candidates`; the others have an entry for each of the market's columns."""

    def __init__(
        self,
        view: View,
        market: Market,
        candidates: list[Candidate],
        others_waiting: float,
        beliefs: Beliefs,
        objective: Objective,
    ) -> None:
        self.now, self.market, self.candidates, self.others_waiting = view.now, market, candidates, others_waiting
        demand = self.demand = market.demand
        self.model = np.arange(len(market.models)) if market.large else market.model
        self.size = market.model_size if market.large else market.size
        hidden, doubt = beliefs.site_speeds(self.now)
        self.hidden, self.doubt = market.by_column(hidden[market.sites]), market.by_column(doubt[market.sites])
        self.price = market.by_column(market.price)
        self.free = view.free[market.sites]  # by site
        self.worth = market.worth[self.model] * self.hidden
        self.capacity, self.free_worth = market.capacity, market.free_worth(view)
        self.slots = market.slots()
        self.rates = [min(rate, _MAX_LOAD * self.slots) for rate in demand.rates(self.now)]

        rows = np.array([candidate.row for candidate in candidates]).T
        self.shortest, self.amount, submitted, brevity, self.sigma, limit, told = rows
        self.age = np.maximum(self.now - submitted, 0)
        self.brevity = 1 + objective.slowdown * demand.seconds * brevity  # what a second of its time is worth
        self.usual_brevity = 1 + objective.slowdown * demand.seconds * demand.brevity
        patience = objective.patience * demand.seconds * max(_FEW_SLOTS / self.slots, 1) + demand.peak_backlog
        # With no estimates or limits, the backlog is underrated and all would soon be urgent. The core's ageing serves.
        self.urgency = told * np.minimum(self.age / (patience + self.shortest), _MAX_IMPATIENCE) ** _AGEING_POWER
        self.ceiling = np.array([each.forecast.ceiling / each.forecast.mean for each in candidates])
        self.fee_weight = objective.fee * demand.seconds / demand.work / market.mean_price if market.mean_price else 0

        stretch = np.array([candidate.profile.stretch for candidate in candidates])
        self.usable = stretch < UNUSABLE / 2
        self.seconds = stretch * self.shortest[:, None] / self.hidden
        if len(self.size) > 1 and limit.min() < math.inf:
            self.seconds[(self.seconds > limit[:, None]) & (stretch > 1)] *= _PAST_LIMIT
        self.cheapest = np.minimum((stretch * market.worth[self.model]).min(1), 1)
        self.mean_speed = (1 / stretch) @ self.size / market.total_size

    def observe(self, releases: Releases) -> Observation:
        demand, market, count = self.demand, self.market, len(self.candidates)
        unit = demand.seconds

        jobs = np.empty((len(_JOB_SCALE), count))
        jobs[0] = self.shortest / unit
        jobs[1] = self.amount / math.exp(demand.log_amount)
        jobs[2] = self.brevity + self.urgency
        jobs[3] = 1 + self.age / unit
        jobs[4] = self.cheapest
        jobs[5] = 1 / self.mean_speed
        jobs[6] = self.ceiling
        np.log(jobs[:7], out=jobs[:7])
        jobs[7] = self.sigma
        jobs[8] = np.arange(0.5, count) / count
        jobs[9] = self.amount <= self.free.max()

        sites = np.empty((len(_SITE_SCALE), len(self.size)))
        sites[0] = self.worth
        sites[1] = self.hidden
        sites[2] = 1 + market.by_column(np.maximum(releases.first[market.sites] - self.now, 0)) / unit
        sites[3] = 1 + market.by_column(np.maximum(releases.last[market.sites] - self.now, 0)) / unit
        sites[4] = self.price / market.mean_price + 0.05 if market.mean_price else 1
        sites[5] = market.model_size[self.model] / market.total_size
        np.log(sites[:6], out=sites[:6])
        sites[6] = self.doubt
        sites[7] = market.by_column(self.free / market.size)

        waiting = count + self.others_waiting
        context = [
            math.log1p(self.rates[0] / self.slots),
            math.log1p(self.rates[1] / self.slots),
            math.log1p(float(self.shortest @ self.amount) * waiting / count / self.capacity / unit),
            math.log(waiting),
            math.log(self.capacity) - demand.log_amount,
            math.log(len(market.sites)),
            math.log1p(max(self.now - demand.last, 0) / unit),
            math.log(self.usual_brevity),
            self.free_worth / self.capacity,
            demand.wide,
            1 - self.capacity / market.total_size,
            demand.sigma,
            demand.in_burst,
        ]
        return Observation(
            _scaled(jobs.T, _JOB_CENTRE, _JOB_SCALE),
            _scaled(sites.T, _SITE_CENTRE, _SITE_SCALE),
            _scaled(np.array(context), _CONTEXT_CENTRE, _CONTEXT_SCALE),
        )


def _scaled(
    values: NDArray[np.float64], centre: NDArray[np.float64], scale: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Squashed, so that a cluster far from all in training looks like the nearest that was there."""
    scaled: NDArray[np.float32] = 2 * np.tanh((values - centre) / (2 * scale), dtype=np.float32)
    return scaled
