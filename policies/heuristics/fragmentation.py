"""How much free GPU capacity a placement makes unusable for typical jobs.

After Weng et al., "Beware of Fragmentation" (FGD), USENIX ATC 2023. For each common shape of GPU job, weighted by its
frequency, a node's fragmentation is the free GPU capacity that a job of that shape could not use. That measure sees a
node's CPUs and memory only once they are nearly gone, so a share of the stranded GPU capacity is added to it: that for
which typical jobs would no longer find CPUs or memory.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Proposal, View
from duetto.policies.heuristics.greedy import Fifo
from duetto.policies.heuristics.shape_mix import ShapeMix
from duetto.policies.heuristics.site_rules import SiteRules

Integers = NDArray[np.int64]

_MOST_SHAPES = 4096  # the number of shapes that are counted
_HALVED_AFTER = 20_000  # jobs, after which the counts of shapes are halved
_CACHED_NUMBERS = 2_000_000


class Growth(NamedTuple):
    """One entry for each site that was asked about."""

    amount: NDArray[np.float64]  # thousandths of a GPU; below 0 where the job fills a gap that few others could use
    part: Integers  # for a part of a GPU, the best one to take it from, for `Proposal.part`


class Fragmentation:
    """Learns the mix of shapes from the jobs that it is shown."""

    def __init__(self, common: int = 64) -> None:
        self.common = common
        self._counts: Counter[Request] = Counter()
        self._seen = self._seen_by_mix = 0
        self._mix: ShapeMix | None = None
        self._layout_version = -1
        self._gpu_site: list[int] = []  # for each site: itself, or its node's first GPU site; -1 with no GPUs
        self._cache: dict[Request, tuple[Integers, Growth]] = {}

    def observe(self, request: Request) -> None:
        """Call once for each job that arrives."""
        if not request.milligpus:
            return
        self._counts[request] += request.nodes
        self._seen += 1
        if self._seen > _HALVED_AFTER or len(self._counts) > _MOST_SHAPES:
            self._counts = Counter({each: -(-n // 2) for each, n in self._counts.most_common(_MOST_SHAPES // 2)})
            self._seen //= 2
            self._mix = None
        elif self._seen > 1.25 * self._seen_by_mix:
            self._mix = None

    def growth(self, request: Request, view: View, sites: Integers) -> Growth:
        """By how much fragmentation would grow on each of these sites, which must have room for the request."""
        mix = self._refresh(view)
        if request not in self._cache:
            count = len(view.sites)
            if len(self._cache) * (count + 100) > _CACHED_NUMBERS:
                self._cache.clear()
            self._cache[request] = (np.full(count, -1), Growth(np.zeros(count), np.zeros(count, np.int64)))
        stamps, known = self._cache[request]
        current, cpus, memory = view.stamps, view.free_cpus, view.free_memory
        for site in sites[stamps[sites] != current[sites]].tolist():
            stamps[site] = current[site]
            if self._counts and (gpu_site := self._gpu_site[site]) >= 0:
                free = view.free_parts(gpu_site), cpus.item(site), memory.item(site)
                known.amount[site], known.part[site] = mix.growth(request, gpu_site, *free)
        return Growth(known.amount[sites], known.part[sites])

    def _refresh(self, view: View) -> ShapeMix:
        if self._layout_version != view.layout_version:
            self._layout_version, self._mix = view.layout_version, None
            own = {index: site for index, site in enumerate(view.sites) if site.kind == "gpu"}
            first = {id(site.node): index for index, site in reversed(own.items())}
            self._gpu_site = [at if at in own else first.get(id(site.node), -1) for at, site in enumerate(view.sites)]
        if self._mix is None:
            common = dict(self._counts.most_common(self.common))
            suits = np.array([view.speeds(Job(0, request, 0.0)) > 0 for request in common], np.bool_)
            self._mix = ShapeMix(list(common), list(common.values()), suits.reshape(len(common), len(view.sites)).T)
            self._seen_by_mix = self._seen
            self._cache.clear()
        return self._mix


class Fgd(Fifo):
    """In order of arrival, start every job that fits, where fragmentation grows least. Speeds only break ties."""

    def __init__(self, common: int = 64) -> None:
        super().__init__()
        self.fragmentation = Fragmentation(common)
        self._rules = SiteRules()

    def rank(self, job: Job, view: View) -> float:
        self.fragmentation.observe(job.request)
        return 0.0

    def _place(self, job: Job, view: View) -> Proposal | None:
        sites = view.fits(job).nonzero()[0]
        if job.request.nodes > 1 or not len(sites):
            return super()._place(job, view)
        growth = self.fragmentation.growth(job.request, view, sites)
        self._rules.survey(view)
        ties = (view.free[sites], self._rules.accelerators_per_cpu[sites], -view.speeds(job)[sites])
        best = np.lexsort((*ties, growth.amount.round(6)))[0]
        return Proposal(job, (sites.item(best),), growth.part.item(best))
