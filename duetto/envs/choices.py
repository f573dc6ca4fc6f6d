"""One discrete choice: which job to start on which speed of device, or to wait.

The environment and the policy that serves a trained agent both use this module, so the agent sees the same in both.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job
from duetto.platform.core.layout import Mask
from duetto.platform.core.placement import nearest, one_per_node
from duetto.platform.core.policy import Proposal, View
from duetto.platform.units import MILLI
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME, told_runtime
from duetto.policies.heuristics.site_rules import SiteRules

JOBS = 8
SPEEDS = 3
"""Each job has an action for its fastest sites, one for the next fastest, and one for all the slower ones."""

WAIT = JOBS * SPEEDS
ACTIONS = WAIT + 1

JOB_FEATURES = ("present", "length", "length_is_told", "width", "age", "needs_gpu", "needs_fpga")
SPEED_FEATURES = ("allowed", "relative_speed", "free_share", "next_end", "price")
QUEUE_FEATURES = ("waiting", "running")
_ROW = len(JOB_FEATURES) + SPEEDS * len(SPEED_FEATURES)
FEATURES = JOBS * _ROW + len(QUEUE_FEATURES)

_SHAPES = 64  # of those that have room, only so many are looked at
_LOG_SCALE = 3.0


class Choice(NamedTuple):
    observation: NDArray[np.float32]  # between -1 and 1
    mask: Mask  # the allowed actions
    proposals: dict[int, Proposal]  # by action; the core would accept each

    def proposal(self, action: int) -> Proposal | None:
        """None means to wait. An action that is not allowed counts as the first one that is."""
        return self.proposals.get(action if self.mask[action] else int(self.mask.argmax()))


class ChoiceEncoder:
    def __init__(self) -> None:
        self._rules = SiteRules()
        self._prices = self._sizes = np.zeros(0)

    def encode(self, view: View) -> Choice | None:
        """None if no waiting job can start."""
        if not (jobs := _startable_jobs(view)):
            return None
        self._rules.survey(view)
        if len(self._sizes) != len(view.sites):
            self._sizes, self._prices = np.array([(site.size, site.price) for site in view.sites], float).T
        next_end = _next_ends(view)
        rows, proposals = np.zeros((JOBS, _ROW), np.float32), {}
        for slot, job in enumerate(jobs):
            speeds = view.speeds(job)
            fastest, length = speeds.max(), told_runtime(job, DEFAULT_RUNTIME)
            features = _job_features(job, length / fastest, view.now)
            for number, among in enumerate(_by_speed(speeds)):
                if proposal := self._place(job, among, view):
                    proposals[slot * SPEEDS + number] = proposal
                features += (
                    proposal is not None,
                    speeds[among].max() / fastest,
                    view.free[among].sum() / self._sizes[among].sum(),
                    _squashed(1 + next_end[among].min() * fastest / max(length, 1)),
                    self._prices[among].mean() / (self._prices.max() or 1),
                )
            rows[slot, : len(features)] = features
        if not proposals:
            return None
        mask = np.zeros(ACTIONS, np.bool_)
        mask[list(proposals)] = True
        mask[WAIT] = bool(view.running)  # With nothing running, there might never be another event to wait for.
        queue = (_squashed(len(view.waiting)), _squashed(1 + len(view.running)))
        return Choice(np.concatenate((rows.ravel(), queue), dtype=np.float32), mask, proposals)

    def _place(self, job: Job, among: Mask, view: View) -> Proposal | None:
        """On the fastest and fullest of these sites. A gang that needs more nodes takes faster ones too."""
        speeds, fits, count = view.speeds(job), view.fits(job), job.request.nodes
        if not (fits & among).any():
            return None
        sites = (fits & (speeds >= speeds[among].min())).nonzero()[0]
        order = np.lexsort((view.free[sites], self._rules.accelerators_per_cpu[sites], -speeds[sites], ~among[sites]))
        if count == 1:
            chosen: tuple[int, ...] = (sites.item(order[0]),)
        else:
            preferred = one_per_node(view.sites, sites[order].tolist())
            if len(preferred) < count:
                return None
            chosen = nearest(view.sites, preferred[: max(count, int(among[preferred].sum()))], count)
        proposal = Proposal(job, chosen)
        return None if view.refusal(proposal) else proposal


def _startable_jobs(view: View) -> list[Job]:
    """Of the jobs that fit now, the oldest and the best by rank, in order of arrival."""
    shapes = view.waiting.shapes()
    with_room = [shapes[request] for request in view.with_room(shapes)[:_SHAPES]]

    def fitting(queues: Iterable[Iterator[Job]]) -> list[Job]:
        jobs = chain.from_iterable(islice(queue, JOBS) for queue in queues)
        return [job for job in jobs if np.count_nonzero(view.fits(job)) >= job.request.nodes]

    oldest = sorted(fitting(shape.by_arrival() for shape in with_room), key=lambda job: job.id)
    shortest = sorted(
        fitting(shape.by_rank() for shape in with_room), key=lambda job: (shortest_time(job, view), job.id)
    )
    chosen = {job.id: job for job in (*oldest[: JOBS // 2], *shortest)}
    return sorted(islice(chosen.values(), JOBS), key=lambda job: job.id)


def shortest_time(job: Job, view: View) -> float:
    """The job's told run time on its fastest site, which is its rank."""
    return told_runtime(job, DEFAULT_RUNTIME) / (float(view.speeds(job).max(initial=0.0)) or 1.0)


def _by_speed(speeds: NDArray[np.float64]) -> list[Mask]:
    distinct = np.unique(speeds[speeds > 0])[::-1]
    masks = [speeds == speed for speed in distinct[: SPEEDS - 1]]
    return masks if len(distinct) < SPEEDS else [*masks, (speeds > 0) & (speeds <= distinct[SPEEDS - 1])]


def _next_ends(view: View) -> NDArray[np.float64]:
    """For each site, the seconds until the core expects one of its jobs to end; infinite if it has none."""
    ends = np.full(len(view.sites), np.inf)
    for run in view.running.values():
        end = view.expected_end(run)
        for site in run.sites:
            ends[site] = min(ends.item(site), end)
    return np.asarray((ends - view.now).clip(min=0))


def _job_features(job: Job, seconds: float, now: float) -> tuple[float, ...]:
    request = job.request
    return (
        1.0,
        _squashed(seconds / DEFAULT_RUNTIME),
        job.told is not None,
        _squashed(request.amount * request.nodes / MILLI),
        _squashed(1 + max(now - job.submitted, 0) / DEFAULT_RUNTIME),
        request.kind == "gpu",
        request.kind == "fpga",
    )


def _squashed(ratio: float) -> float:
    """Maps 0 to -1, 1 to 0 and infinity to 1, on a logarithmic scale."""
    return math.tanh(math.log(ratio) / _LOG_SCALE) if ratio > 0 else -1.0
