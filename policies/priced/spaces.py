"""The inputs and outputs of a network that sets prices. No input depends on the scale of time or on a model's name.

Policy files of format 1 and the environments depend on these names and on their order.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

JOB_FEATURES = (
    "length", "width", "weight", "age", "cheapest", "mean_stretch", "overrun_risk", "sigma", "position", "fits",
)  # fmt: skip
SITE_FEATURES = ("worth", "hidden_speed", "next_release", "drained", "price", "model_share", "doubt", "free")
CONTEXT_FEATURES = (
    "load", "lasting_load", "backlog", "waiting", "slots", "sites", "quiet", "brevity",
    "free", "wide", "variety", "sigma", "in_burst",
)  # fmt: skip


class Term(NamedTuple):
    """An output of 0 gives the term its `base`, which is hand-written. Each unit adds `step`, or for a price multiplies
    it by exp(`step`)."""

    name: str
    base: float
    step: float


ORDERING_TERMS = (
    Term("place", 0, 0.3),  # added to the logarithm of the job's place in the order
    Term("width", 1, 0.2),  # exponent of its devices
    Term("cheapest", 1, 0.6),  # of the least capacity that it could use on any model
    Term("brevity", 1, 0.5),  # of its weight for slowdown
    Term("age", 0, 0.15),  # of its wait so far
    Term("pause", 0, 0.0015),  # share of its length to wait for the rest of a burst of submissions
)
PRICE_TERMS = (
    Term("wait", 1.25, 0.2),  # of its own wait
    Term("queue", 0.9, 0.3),  # of the capacity that it denies to the jobs behind it
    Term("arrivals", 0.6, 0.45),  # and to those expected meanwhile
    Term("idle", 0.6, 0.5),  # of devices left idle until a later start
    Term("drain", 0.12, 0.7),  # of keeping a node from becoming empty
    Term("last_free", 0.03, 1.0),  # of taking the last free devices from shorter jobs to come
    Term("loose_fit", 0.01, 0.9),  # of not filling its node
    Term("overrun", 3.0, 1.0),  # of delaying a job that is booked for later
    Term("hold", 0.01, 0.9),  # of being booked for later at all
)
PLACEMENT_TERMS = (
    *PRICE_TERMS,
    Term("rivals", 0, 0.5),  # how far a model's price follows the jobs that the last round booked on it
    Term("caution", 0, 0.4),  # standard deviations added to its length, where it might delay a booking
    Term("doubt", 0, 0.6),  # standard deviations by which hidden speeds are marked down; below 0, it tries nodes out
)
SITE_TERMS = (
    Term("markup", 0, 0.15),  # on the logarithm of the site's price
    Term("worth", 1.5, 0.25),  # exponent of its typical speed in that price
)
MAX_OUTPUT = 6.0


class Observation(NamedTuple):
    jobs: Array  # [candidates, JOB_FEATURES]
    sites: Array  # [sites, SITE_FEATURES]
    context: Array  # [CONTEXT_FEATURES]


class Actions(NamedTuple):
    """Outputs between -MAX_OUTPUT and MAX_OUTPUT. `sites` is the placement agent's too."""

    ordering: Array  # [candidates, ORDERING_TERMS]
    placement: Array  # [candidates, PLACEMENT_TERMS]
    sites: Array  # [sites, SITE_TERMS]


class Agents(Protocol):
    def act(self, observation: Observation) -> Actions: ...
