"""What the operator wants. The weights set both what a job's time is worth in a decision and the training reward."""

import math
from collections.abc import Mapping

from duetto.platform.topology import Document, NonNegative, Positive


class Objective(Document, frozen=True):
    """Each weight is relative to that of job completion time (JCT), counted in mean run times."""

    slowdown: NonNegative = 0.03  # one unit of bounded slowdown costs this many mean run times
    fee: NonNegative = 0.1  # a fee 1% higher costs as much as a JCT this many percent longer
    long_waits: NonNegative = 0.01  # and so does a longest wait that is 1% longer
    patience: Positive = (
        18.0  # mean run times that a job may wait, beyond the backlog's length, before it gains urgency
    )

    def cost(self, metrics: Mapping[str, float], mean_runtime: float) -> float:
        """The logarithm of a whole schedule's cost; only differences on the same jobs mean anything."""
        delay = metrics["mean_jct"] / mean_runtime + self.slowdown * metrics["mean_bounded_slowdown"]
        fee = self.fee * math.log(metrics["mean_fee"]) if metrics["mean_fee"] else 0.0
        return math.log(delay) + fee + self.long_waits * math.log(metrics["max_wait"] + mean_runtime)
