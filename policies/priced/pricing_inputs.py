"""One group's candidates and sites at one instant, as arrays."""

import math

import numpy as np

from duetto.platform.core.policy import View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.objective import Objective
from duetto.policies.priced.candidates import Candidate
from duetto.policies.priced.site_groups import UNUSABLE, SiteGroup

_AGEING_POWER, _MOST_PATIENCES = 20, 4.0  # a job that has waited for twice its patience goes before all others
_FEW_SLOTS = 6.0  # where fewer jobs run at once, the same queue takes longer, so patience grows in proportion
_MAX_LOAD = 4.0  # the rate of arrivals is capped at this many times the capacity, since a burst does not last
_PAST_LIMIT = 4.0  # a site where the job would probably hit its time limit counts as this much slower still


class PricingInputs:
    """The arrays about jobs are in the order of `candidates`. The others have an entry for each column of the group."""

    def __init__(
        self,
        view: View,
        group: SiteGroup,
        candidates: list[Candidate],
        others_waiting: float,
        beliefs: Beliefs,
        objective: Objective,
    ) -> None:
        self.now, self.group, self.candidates, self.others_waiting = view.now, group, candidates, others_waiting
        arrivals = self.arrivals = group.arrivals
        self.model = np.arange(len(group.models)) if group.large else group.model
        self.size = group.model_size if group.large else group.size
        hidden, sigma = beliefs.site_speeds(self.now)
        self.hidden, self.hidden_sigma = group.by_column(hidden[group.sites]), group.by_column(sigma[group.sites])
        self.price = group.by_column(group.price)
        self.free = view.free[group.sites]  # by site
        self.typical_speed = group.typical_speed[self.model] * self.hidden
        self.capacity, self.free_capacity = group.capacity, group.free_capacity(view)
        self.slots = group.slots()
        self.rates = [min(rate, _MAX_LOAD * self.slots) for rate in arrivals.rates(self.now)]

        rows = np.array([candidate.row for candidate in candidates]).T
        self.shortest, self.amount, submitted, per_length, self.sigma, limit, told = rows
        self.age = np.maximum(self.now - submitted, 0)
        # A second's delay costs the objective this much. It is more for short jobs, whose slowdown grows faster.
        self.delay_cost = 1 + objective.slowdown * arrivals.seconds * per_length
        self.usual_delay_cost = 1 + objective.slowdown * arrivals.seconds * arrivals.brevity
        patience = objective.patience * arrivals.seconds * max(_FEW_SLOTS / self.slots, 1) + arrivals.peak_backlog
        # Without estimates or limits the backlog is underrated, and every job would soon be urgent. Such jobs are
        # left to the core's ageing.
        self.urgency = told * np.minimum(self.age / (patience + self.shortest), _MOST_PATIENCES) ** _AGEING_POWER
        self.ceiling = np.array([each.forecast.ceiling / each.forecast.mean for each in candidates])
        self.fee_weight = objective.fee * arrivals.seconds / arrivals.work / group.mean_price if group.mean_price else 0

        factors = np.array([candidate.speeds.time_factors for candidate in candidates])
        self.usable = factors < UNUSABLE / 2
        self.seconds = factors * self.shortest[:, None] / self.hidden
        if len(self.size) > 1 and limit.min() < math.inf:
            self.seconds[(self.seconds > limit[:, None]) & (factors > 1)] *= _PAST_LIMIT
        self.least_capacity = np.minimum((factors * group.typical_speed[self.model]).min(1), 1)
        self.mean_speed = (1 / factors) @ self.size / group.total_size
