"""The bounded set of waiting jobs that are priced."""

import math
from collections.abc import Container, Iterable
from itertools import chain, islice

import numpy as np

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.priced.site_groups import SiteGroup

_OLDEST = 6  # so many of the oldest jobs are always priced, whatever their rank
_BACKFILLED = 16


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


def leading_jobs(view: View, count: int) -> list[Job]:
    """The jobs that rank first, and the oldest ones."""
    waiting, oldest = view.waiting, min(_OLDEST, count // 2)
    if len(waiting) <= count:
        return list(waiting.by_rank())
    jobs = chain(islice(waiting.by_rank(), count - oldest), islice(waiting.by_arrival(), oldest))
    return list({job.id: job for job in jobs}.values())


def backfill_jobs(view: View, shapes: Iterable[Request], seen: Container[int]) -> list[Job]:
    """The best few jobs of these shapes, for the room that the leading jobs have left."""
    waiting, shapes = view.waiting.shapes(), list(islice(shapes, _BACKFILLED))
    unseen = ((job for job in waiting[request].by_rank() if job.id not in seen) for request in shapes)
    return [job for jobs in unseen for job in islice(jobs, _BACKFILLED // len(shapes))]
