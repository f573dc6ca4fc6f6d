"""What a network sees of one round of pricing, and the prices that its outputs stand for."""

import math

import numpy as np
from numpy.typing import NDArray

from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.priced import spaces
from duetto.policies.priced.prices import Prices
from duetto.policies.priced.pricing_inputs import PricingInputs
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.spaces import MAX_OUTPUT, Actions, Observation, Term

# Each feature is (value - centre) / scale, so that typical values lie between -1 and 1.
_JOB_CENTRE = np.array([-0.5, 0, 0.3, 0.5, -0.3, 0.5, 0.8, 0.5, 0.5, 0.6])
_JOB_SCALE = np.array([2, 1.2, 0.8, 1, 0.4, 0.6, 1, 0.6, 0.4, 0.6])
_SITE_CENTRE = np.array([-0.5, 0, 0.3, 0.9, -0.1, -0.8, 0.08, 0.2])
_SITE_SCALE = np.array([0.6, 0.25, 0.5, 0.8, 0.7, 0.7, 0.08, 0.35])
_CONTEXT_CENTRE = np.array([0.7, 0.5, 0.8, 2.3, 3, 1.3, 0.1, 0.3, 0.2, 0.5, 0.3, 0.5, 0.3])
_CONTEXT_SCALE = np.array([0.6, 0.35, 0.9, 1.5, 1, 1.2, 0.3, 0.4, 0.3, 0.35, 0.3, 0.5, 0.6])


def observe(inputs: PricingInputs, releases: Releases) -> Observation:
    arrivals, group, count, now = inputs.arrivals, inputs.group, len(inputs.candidates), inputs.now
    unit = arrivals.seconds

    jobs = np.empty((len(_JOB_SCALE), count))
    jobs[0] = inputs.shortest / unit
    jobs[1] = inputs.amount / math.exp(arrivals.log_amount)
    jobs[2] = inputs.delay_cost + inputs.urgency
    jobs[3] = 1 + inputs.age / unit
    jobs[4] = inputs.least_capacity
    jobs[5] = 1 / inputs.mean_speed
    jobs[6] = inputs.ceiling
    np.log(jobs[:7], out=jobs[:7])
    jobs[7] = inputs.sigma
    jobs[8] = np.arange(0.5, count) / count
    jobs[9] = inputs.amount <= inputs.free.max()

    sites = np.empty((len(_SITE_SCALE), len(inputs.size)))
    sites[0] = inputs.typical_speed
    sites[1] = inputs.hidden
    sites[2] = 1 + group.by_column(np.maximum(releases.first[group.sites] - now, 0)) / unit
    sites[3] = 1 + group.by_column(np.maximum(releases.last[group.sites] - now, 0)) / unit
    sites[4] = inputs.price / group.mean_price + 0.05 if group.mean_price else 1
    sites[5] = group.model_size[inputs.model] / group.total_size
    np.log(sites[:6], out=sites[:6])
    sites[6] = inputs.hidden_sigma
    sites[7] = group.by_column(inputs.free / group.size)

    waiting = count + inputs.others_waiting
    context = [
        math.log1p(inputs.rates[0] / inputs.slots),
        math.log1p(inputs.rates[1] / inputs.slots),
        math.log1p(float(inputs.shortest @ inputs.amount) * waiting / count / inputs.capacity / unit),
        math.log(waiting),
        math.log(inputs.capacity) - arrivals.log_amount,
        math.log(len(group.sites)),
        math.log1p(max(now - arrivals.last, 0) / unit),
        math.log(inputs.usual_delay_cost),
        inputs.free_capacity / inputs.capacity,
        arrivals.wide,
        1 - inputs.capacity / group.total_size,
        arrivals.sigma,
        arrivals.in_burst,
    ]
    return Observation(
        _scaled(jobs.T, _JOB_CENTRE, _JOB_SCALE),
        _scaled(sites.T, _SITE_CENTRE, _SITE_SCALE),
        _scaled(np.array(context), _CONTEXT_CENTRE, _CONTEXT_SCALE),
    )


def _scaled(values: Floats, centre: Floats, scale: Floats) -> NDArray[np.float32]:
    """The features are clipped, so that a cluster unlike those in training looks like the nearest of them."""
    scaled: NDArray[np.float32] = 2 * np.tanh((values - centre) / (2 * scale), dtype=np.float32)
    return scaled


class _OutputScale:
    """The first `prices` of the terms are on a logarithmic scale."""

    def __init__(self, terms: tuple[Term, ...], prices: int = 0) -> None:
        self._prices = prices
        self._base = np.array([np.log(t.base) if n < prices else t.base for n, t in enumerate(terms)])[:, None]
        self._step = np.array([term.step for term in terms])[:, None]

    def values(self, outputs: spaces.Array) -> Floats:
        """One row per term."""
        values: Floats = self._base + self._step * np.minimum(np.maximum(outputs.T, -MAX_OUTPUT), MAX_OUTPUT)
        np.exp(values[: self._prices], out=values[: self._prices])
        return values


_ORDERING = _OutputScale(spaces.ORDERING_TERMS)
_PLACEMENT = _OutputScale(spaces.PLACEMENT_TERMS, len(spaces.PRICE_TERMS))
_SITES = _OutputScale(spaces.SITE_TERMS)


def prices_of(actions: Actions) -> Prices:
    shift, width, capacity, delay, age, pause = _ORDERING.values(actions.ordering)
    wait, behind, arrivals, idle, *others = _PLACEMENT.values(actions.placement)
    ordering = (width, capacity, delay, age, shift, pause)
    return Prices(*ordering, wait - 1, behind, arrivals, idle, idle / 2, *others, *_SITES.values(actions.sites))
