"""Once jobs share GPUs, a start goes to the site and the GPU where it leaves the most capacity usable."""

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job
from duetto.platform.core.policy import Proposal, View
from duetto.platform.units import MILLI
from duetto.policies.heuristics.fragmentation import Fragmentation

_AS_FAST = 0.9  # of the chosen node's hidden speed


class Packing:
    def __init__(self) -> None:
        self.fragmentation = Fragmentation()
        self._prices = np.zeros(0)

    def proposal(self, job: Job, chosen: int, may_move: bool, hidden: NDArray[np.float64], view: View) -> Proposal:
        """If it `may_move`, the job can take any site that is as fast and as dear as the one chosen for it."""
        if len(self._prices) != len(view.sites):
            self._prices = np.array([site.price for site in view.sites])
        sites, is_part = np.array([chosen]), 0 < job.request.milligpus < MILLI
        if may_move:
            sites, speeds = view.fits(job).nonzero()[0], view.speeds(job)
            alike = (speeds[sites] == speeds[chosen]) & (self._prices[sites] == self._prices[chosen])
            sites = sites[alike & (hidden[sites] > _AS_FAST * hidden[chosen])]
        elif not view.room_on(job.request, (chosen,)):
            sites = sites[:0]
        if not len(sites):
            return Proposal(job, (chosen,))
        if len(sites) == 1 and not (is_part and len(set(view.free_parts(sites.item(0))) - {0}) > 1):
            return Proposal(job, (sites.item(0),))
        growth = self.fragmentation.growth(job.request, view, sites)
        best = np.lexsort((sites != chosen, growth.amount.round(6)))[0] if len(sites) > 1 else 0
        return Proposal(job, (sites.item(best),), growth.part.item(best) if is_part else None)
