"""The bounded set of waiting jobs that are priced."""

import math

import numpy as np

from duetto.platform.core.jobs import Job
from duetto.platform.core.policy import View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.priced.site_groups import SiteGroup


class Candidate:
    """A waiting job and what is believed of it. It is kept from round to round."""

    __slots__ = ("booked_model", "forecast", "job", "reserved", "reserved_by", "row", "speeds", "version")

    def __init__(self, job: Job) -> None:
        self.job = job
        self.version = -1  # of the beliefs that the rest was derived from
        self.booked_model = -1  # where the last round booked it
        self.reserved = np.zeros(0, np.intp)  # positions in a large group that are kept for it while it has no room
        self.reserved_by: object = None  # the price list that chose them

    def refresh(self, group: SiteGroup, beliefs: Beliefs, view: View) -> None:
        job = self.job
        self.version = beliefs.run_times.version(job)
        self.speeds = group.speeds(job, view, beliefs.model_speeds(job))
        speed = self.speeds.best or 1
        forecast = self.forecast = beliefs.run_times.forecast(job, speed)
        self.row = (
            forecast.mean / speed,
            job.request.amount * job.request.nodes or 1,
            job.submitted,
            forecast.brevity * speed,
            forecast.sigma,
            math.inf if job.limit is None else job.limit,
            job.told is not None,
        )
