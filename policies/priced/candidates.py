"""The bounded set of waiting jobs that the agents look at."""

import math
from collections.abc import Container, Iterable
from itertools import chain, islice

import numpy as np

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.priced.cohorts import length_is_told
from duetto.policies.priced.market import Market

OLDEST = 6
"""So many of the oldest jobs are always looked at, whatever their rank."""

_FILLERS = 16
_NOWHERE = np.zeros(0, np.intp)


class Candidate:
    """A waiting job and what is believed of it. It is kept from round to round."""

    __slots__ = ("booked_model", "forecast", "job", "profile", "promised", "promised_for", "row", "version")

    def __init__(self, job: Job) -> None:
        self.job = job
        self.version = -1  # of the beliefs that the rest was derived from
        self.booked_model = -1  # where the last round booked it
        self.promised = _NOWHERE  # positions in a large market, kept for it while it has no room
        self.promised_for: object = None  # the quote that chose them

    def refresh(self, market: Market, beliefs: Beliefs, view: View) -> None:
        job = self.job
        self.version = beliefs.run_times.version(job)
        self.profile = market.profile(job, view, beliefs.model_speeds(job))
        speed = self.profile.best or 1
        forecast = self.forecast = beliefs.run_times.forecast(job, speed)
        self.row = (
            forecast.mean / speed,
            job.request.amount * job.request.nodes or 1,
            job.submitted,
            forecast.brevity * speed,
            forecast.sigma,
            math.inf if job.limit is None else job.limit,
            length_is_told(job),
        )


def leading_jobs(view: View, window: int) -> list[Job]:
    """The best by rank, and the oldest."""
    waiting = view.waiting
    if len(waiting) <= window:
        return list(waiting.by_rank())
    jobs = chain(islice(waiting.by_rank(), window - OLDEST), islice(waiting.by_arrival(), OLDEST))
    return list({job.id: job for job in jobs}.values())


def fillers(view: View, shapes: Iterable[Request], seen: Container[int]) -> list[Job]:
    """The best few jobs of these shapes, for room that the leading jobs have left."""
    waiting, shapes = view.waiting.shapes(), list(islice(shapes, _FILLERS))
    unseen = ((job for job in waiting[request].by_rank() if job.id not in seen) for request in shapes)
    return [job for jobs in unseen for job in islice(jobs, _FILLERS // len(shapes))]
