"""Puts the candidates in order, and gives each a list of what the sites would cost it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.priced.arrivals import BURST_GAP
from duetto.policies.priced.candidates import Candidate
from duetto.policies.priced.prices import Prices
from duetto.policies.priced.pricing_inputs import PricingInputs

_RECENT_SHARE = 0.35  # the weight of the recent rate of arrivals in the expected rate
_LONGEST_PAUSE = 0.01  # no job waits for a burst once it has waited for this share of its length


class PriceList(NamedTuple):
    """One job's prices, in weighted seconds. A booking costs `fixed`, plus each price times what the timeline gives."""

    candidate: Candidate
    seconds: list[float]  # by column
    fixed: list[float]  # by column; infinite where it cannot run
    weight: float  # the cost of delaying it by a second
    wait: float  # per second until it starts
    idle: float  # per second for which a unit of capacity is left idle
    drain: float  # per second by which it ends after the node's other jobs
    last_free: float  # this and the next two are per second that it runs
    loose_fit: float
    hold: float
    overrun: float  # per weighted second of delay to earlier bookings
    likely_length: float  # this and the next are factors on its length, from which that delay is computed
    ceiling: float
    not_before: float  # the end of its pause for a burst


def price_lists(inputs: PricingInputs, prices: Prices) -> list[PriceList]:
    """A price list for each candidate, in the order of booking."""
    arrivals, capacity = inputs.arrivals, inputs.capacity
    log_length, log_width = np.log(inputs.shortest), np.log(inputs.amount) - arrivals.log_amount
    delay_cost = inputs.delay_cost**prices.order_delay
    weight = delay_cost + inputs.urgency
    size = log_length + prices.order_width * log_width + prices.order_capacity * np.log(inputs.least_capacity)
    log_weight = np.log(weight) + prices.order_age * np.log1p(inputs.age / arrivals.seconds)
    order = np.argsort(prices.order_shift + size - log_weight, kind="stable")

    mean_speed = capacity / inputs.group.total_size
    relative_price = np.exp(prices.markup) * (inputs.typical_speed / mean_speed) ** prices.worth
    capacity_price = relative_price * (mean_speed**1.5 / capacity)
    seconds = inputs.seconds * np.exp(_by_job(prices.speed_margin) * inputs.hidden_sigma)

    behind = np.empty(len(order))
    behind[order] = delay_cost.sum() + inputs.others_waiting - delay_cost[order].cumsum()
    expected = _RECENT_SHARE * inputs.rates[0] + (1 - _RECENT_SHARE) * inputs.rates[1]
    competing = _by_job(prices.behind) * _behind_by_column(inputs, order, behind, prices.contention)
    competing = competing + _by_job(prices.arrivals * expected)
    per_device = competing * capacity_price + inputs.fee_weight * inputs.price
    fixed = np.where(inputs.usable, (weight[:, None] + inputs.amount[:, None] * per_device) * seconds, np.inf)

    # Only a job that is larger than most arrivals pays for the last free devices, so equal jobs never wait for them.
    larger = np.minimum(np.maximum(log_length + log_width + (arrivals.log_amount - arrivals.log_work), 0), 2)
    columns = (
        weight,
        (1 + prices.wait) * weight,
        (prices.idle_behind * behind + prices.idle_arrivals * expected) / capacity,
        prices.drain * arrivals.wide,
        prices.last_free * larger * inputs.amount * (expected * inputs.usual_delay_cost / capacity),
        prices.loose_fit * arrivals.wide,
        prices.hold * weight,
        prices.overrun,
        np.minimum(np.exp(prices.length_margin * inputs.sigma), inputs.ceiling),
        inputs.ceiling,
        _pauses(inputs, prices.pause),
    )
    table = np.empty((len(columns), len(order)))
    for row, column in enumerate(columns):
        table[row] = column
    rows = zip(order.tolist(), seconds[order].tolist(), fixed[order].tolist(), table.T[order].tolist(), strict=True)
    return [PriceList(inputs.candidates[position], seconds, fixed, *rest) for position, seconds, fixed, rest in rows]


def _by_job(price: float | Floats) -> Floats:
    """The values as a column, which broadcasts over the sites."""
    return np.asarray(price).reshape(-1, 1)


def _behind_by_column(inputs: PricingInputs, order: NDArray[np.intp], behind: Floats, contention: float) -> Floats:
    """The weight of the jobs behind each job. It is higher on the models where the last round booked them."""
    group = inputs.group
    if len(group.models) == 1 or len(order) == 1:
        return behind[:, None]
    booked = np.array([candidate.booked_model for candidate in inputs.candidates])[order, None]
    on_model = (booked == np.arange(len(group.models))) * inputs.delay_cost[order, None]
    later = np.empty_like(on_model)
    later[order] = on_model.sum(0) - on_model.cumsum(0)
    excess = later * (inputs.capacity / (group.model_size * group.typical_speed)) - later.sum(1, keepdims=True)
    weights: Floats = np.maximum(behind[:, None] + _by_job(contention) * excess[:, inputs.model], 0)
    return weights


def _pauses(inputs: PricingInputs, share: float) -> float | Floats:
    """While a script is still submitting, a long job may wait a moment, since a job that needs its site may follow."""
    arrivals = inputs.arrivals
    # No job pauses on a large cluster, where submissions never stop and one burst uses few of its devices.
    if inputs.group.large or not arrivals.in_burst or inputs.now >= arrivals.last + BURST_GAP:
        return 0.0
    contested = inputs.amount.sum() > inputs.free_capacity or inputs.mean_speed.min() < 0.9
    informed = np.array([candidate.forecast.informed for candidate in inputs.candidates])
    pause = np.minimum(share * inputs.shortest, BURST_GAP)
    ends: Floats = (arrivals.last + pause) * (informed & (inputs.age < _LONGEST_PAUSE * inputs.shortest) & contested)
    return ends
