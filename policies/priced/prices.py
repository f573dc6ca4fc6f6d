"""The numbers that set the order of the jobs and the cost of each booking."""

import logging
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from duetto.platform.formats.documents import validate
from duetto.platform.topology import Document, NonNegative

log = logging.getLogger(__name__)

_Signed = Annotated[float, Meta(ge=-10, le=10)]
_RETIRED = ("memory", "width", "horizon", "busy")


class Prices(Document, frozen=True):
    """The defaults are the mean values that a search over these prices gave on generated GPU clusters.

    A network may put an array in place of any of them, with a value for each job or, for the last two, each column.
    """

    # Jobs are booked in rising order of their length times these factors.
    order_width: NonNegative = 0.91  # the exponent of a job's devices
    order_capacity: _Signed = 0.61  # the exponent of the least capacity that it could use on any model
    order_delay: _Signed = 1.0  # the exponent of the cost of delaying it, which divides
    order_age: _Signed = -0.16  # the exponent of its wait so far, which divides
    order_shift: _Signed = 0.0  # the logarithm of a further factor
    pause: NonNegative = 0.0013  # the share of its length for which it waits for the rest of a burst of submissions

    # A booking costs the job's own time, plus these prices.
    wait: NonNegative = 0.41  # a surcharge on its own wait
    behind: NonNegative = 0.77  # for the capacity that it holds, for each job behind it
    arrivals: NonNegative = 0.48  # the same, for each arrival that is expected in a mean run time
    idle_behind: NonNegative = 0.53  # for the capacity that stays idle until it starts, for each job behind it
    idle_arrivals: NonNegative = 0.265  # the same, for each expected arrival
    drain: NonNegative = 0.124  # for ending after the node's other jobs, where some jobs are wide
    last_free: NonNegative = 0.0114  # for taking the last free devices from smaller jobs to come
    loose_fit: NonNegative = 0.0063  # for not filling its node
    overrun: NonNegative = 6.6  # for delaying a job that is booked for later
    hold: NonNegative = 0.0071  # for being booked for later at all

    # These change the quantities that are priced.
    contention: _Signed = 1.2  # how far a model's price follows the jobs that the last round booked on it
    length_margin: _Signed = -0.07  # standard deviations added to its length, where it might delay a booking
    speed_margin: _Signed = -0.29  # standard deviations taken off hidden speeds; below 0, unknown nodes are tried
    markup: _Signed = 0.06  # the logarithm of a factor on the price of capacity
    worth: NonNegative = 1.6  # the exponent of a model's typical speed in that price


def configured_prices(changes: Mapping[str, float]) -> Prices:
    """The defaults with these changes. A price that only an earlier release had is ignored, with a warning."""
    for name in filter(changes.__contains__, _RETIRED):
        log.warning("policy.prices.%s is ignored, because `priced` no longer has such a term", name)
    return validate({name: value for name, value in changes.items() if name not in _RETIRED}, Prices, "policy.prices")
