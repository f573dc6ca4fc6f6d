"""Turns the agents' outputs into an order of the jobs and, for each, a price list for the sites."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.priced import spaces
from duetto.policies.priced.candidates import Candidate
from duetto.policies.priced.market import BURST_GAP
from duetto.policies.priced.rounds import Round
from duetto.policies.priced.spaces import MAX_OUTPUT, Actions, Term

_RECENT_SHARE = 0.35  # of the recent rate of arrivals, in the rate expected
_LONGEST_PAUSE = 0.01  # no job waits for a burst once it has waited for this share of its length


class Quote(NamedTuple):
    """One job's prices, in weighted seconds. A booking costs `fixed`, plus each price times what the timeline gives."""

    candidate: Candidate
    seconds: list[float]  # by column
    fixed: list[float]  # by column; infinite where it cannot run
    weight: float
    wait: float  # per second until it starts
    idle: float  # per second and thousandth of a device, of worth 1
    drain: float  # per second that it outlasts the node's other jobs
    last_free: float  # the rest are per second that it runs
    loose_fit: float
    hold: float
    overrun: float  # per weighted second of delay to earlier bookings
    caution: float  # factors on its length, in that delay
    ceiling: float
    not_before: float  # the end of its pause for a burst


class _Scale:
    def __init__(self, terms: tuple[Term, ...], prices: int = 0) -> None:
        self._prices = prices
        self._base = np.array([np.log(t.base) if n < prices else t.base for n, t in enumerate(terms)])[:, None]
        self._step = np.array([term.step for term in terms])[:, None]

    def values(self, outputs: spaces.Array) -> Floats:
        """One row per term."""
        values: Floats = self._base + self._step * np.minimum(np.maximum(outputs.T, -MAX_OUTPUT), MAX_OUTPUT)
        if self._prices:
            np.exp(values[: self._prices], out=values[: self._prices])
        return values


_ORDERING = _Scale(spaces.ORDERING_TERMS)
_PLACEMENT = _Scale(spaces.PLACEMENT_TERMS, len(spaces.PRICE_TERMS))
_SITES = _Scale(spaces.SITE_TERMS)


def quotes(round: Round, actions: Actions) -> list[Quote]:
    """The jobs' prices, in the order that the ordering agent chose."""
    demand = round.demand
    place, width, cheapest, brevity, age, pause = _ORDERING.values(actions.ordering)
    length = np.log(round.shortest)
    breadth = np.log(round.amount) - demand.log_amount
    worth_of_time = round.brevity**brevity
    weight = worth_of_time + round.urgency
    key = place + length + width * breadth + cheapest * np.log(round.cheapest)
    order = np.argsort(key - np.log(weight) - age * np.log1p(round.age / demand.seconds), kind="stable")

    *prices, rivals, caution, doubt = _PLACEMENT.values(actions.placement)
    wait, queue, arrivals, idle, drain, last_free, loose_fit, overrun, hold = prices
    markup, exponent = _SITES.values(actions.sites)
    relative_worth = round.capacity / round.market.total_size
    site_price = np.exp(markup) * (round.worth / relative_worth) ** exponent * (relative_worth**1.5 / round.capacity)
    seconds = round.seconds * np.exp(doubt[:, None] * round.doubt)

    behind = np.empty(len(order))
    behind[order] = worth_of_time.sum() + round.others_waiting - worth_of_time[order].cumsum()
    expected = _RECENT_SHARE * round.rates[0] + (1 - _RECENT_SHARE) * round.rates[1]
    denied = queue[:, None] * _rivals(round, order, behind, rivals) + (arrivals * expected)[:, None]
    per_second = weight[:, None] + round.amount[:, None] * (denied * site_price + round.fee_weight * round.price)
    fixed = np.where(round.usable, per_second * seconds, np.inf)

    # Room is kept only from a job that is larger than most to come, so alike jobs never wait for each other.
    larger = np.minimum(np.maximum(length + breadth + (demand.log_amount - demand.log_work), 0), 2)
    columns = (
        weight,
        wait * weight,
        idle * (behind + expected / 2) / round.capacity,
        drain * demand.wide,
        last_free * larger * round.amount * (expected * round.usual_brevity / round.capacity),
        loose_fit * demand.wide,
        hold * weight,
        overrun,
        np.minimum(np.exp(caution * round.sigma), round.ceiling),
        round.ceiling,
        _pauses(round, pause),
    )
    rows = zip(
        order.tolist(), seconds[order].tolist(), fixed[order].tolist(), np.array(columns).T[order].tolist(), strict=True
    )
    return [Quote(round.candidates[position], seconds, fixed, *rest) for position, seconds, fixed, rest in rows]


def _rivals(round: Round, order: NDArray[np.intp], behind: Floats, trust: Floats) -> Floats:
    """The weight of the jobs behind each, as each site feels it: a model that they will mostly use is dearer."""
    market = round.market
    if len(market.models) == 1 or len(order) == 1:
        return behind[:, None]
    booked = np.array([candidate.booked_model for candidate in round.candidates])[order, None]
    on_model = (booked == np.arange(len(market.models))) * round.brevity[order, None]
    later = np.empty_like(on_model)
    later[order] = on_model.sum(0) - on_model.cumsum(0)
    crowding = later * (round.capacity / (market.model_size * market.worth)) - later.sum(1, keepdims=True)
    felt: Floats = np.maximum(behind[:, None] + trust[:, None] * crowding[:, round.model], 0)
    return felt


def _pauses(round: Round, share: Floats) -> Floats:
    """While a script is still submitting, a long job may wait a moment, since better uses of its place may follow."""
    demand = round.demand
    # On a large cluster submissions never stop, and one burst takes little of it.
    if round.market.large or not demand.in_burst or round.now >= demand.last + BURST_GAP:
        return np.zeros(len(share))
    contested = round.amount.sum() > round.free_worth or round.mean_speed.min() < 0.9
    informed = np.array([candidate.forecast.informed for candidate in round.candidates])
    pause = np.minimum(share * round.shortest, BURST_GAP)
    ends: Floats = (demand.last + pause) * (informed & (round.age < _LONGEST_PAUSE * round.shortest) & contested)
    return ends
