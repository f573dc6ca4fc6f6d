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
from duetto.platform.units import MILLI
from duetto.policies.heuristics.greedy import Fifo
from duetto.policies.heuristics.site_rules import SiteRules

Integers = NDArray[np.int64]

_MOST_SHAPES = 4096  # the number of shapes that are counted
_HALVED_AFTER = 20_000  # jobs, after which the counts of shapes are halved
_CACHED_NUMBERS = 2_000_000
_TINY = 1e-9
_STRANDED_SHARE = 0.3


class Growth(NamedTuple):
    """One entry for each site that was asked about."""

    amount: NDArray[np.float64]  # thousandths of a GPU; below 0 where the job fills a gap that few others could use
    part: Integers  # for a part of a GPU, the best one to take it from, for `Proposal.part`


class _CommonShapes(NamedTuple):
    """Each array has one entry for each shape."""

    weight: NDArray[np.float64]
    part: Integers  # of each GPU
    gpus: Integers
    cpus: Integers
    memory: Integers
    suits: NDArray[np.bool_]  # [node's GPU site, shape]
    gpus_per_cpu: float
    gpus_per_byte: float

    def stranded(self, gpus: Integers, cpus: Integers, memory: Integers) -> NDArray[np.float64]:
        """Free GPU capacity for which typical jobs would find no CPUs or memory."""
        usable = np.minimum((cpus + _TINY) * self.gpus_per_cpu, (memory + _TINY) * self.gpus_per_byte)
        stranded: NDArray[np.float64] = np.maximum(gpus - usable, 0.0)
        return stranded


class Fragmentation:
    """Learns the mix of shapes from the jobs that it is shown."""

    def __init__(self, common: int = 64) -> None:
        self.common = common
        self._counts: Counter[Request] = Counter()
        self._seen = self._seen_by_mix = 0
        self._mix: _CommonShapes | None = None
        self._layout_version = -1
        self._gpu_site = np.zeros(0, np.int64)  # for each site: itself, or its node's first GPU site; -1 with no GPUs
        self._parts = np.zeros((0, 1), np.int64)
        self._parts_stamps = np.zeros(0, np.int64)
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
        stale = sites[(stamps[sites] != view.stamps[sites]) & (self._gpu_site[sites] >= 0)]
        if len(stale) and len(mix.weight):
            known.amount[stale], known.part[stale] = self._compute(request, mix, view, stale)
            stamps[stale] = view.stamps[stale]
        return Growth(known.amount[sites], known.part[sites])

    def _refresh(self, view: View) -> _CommonShapes:
        if self._layout_version != view.layout_version:
            self._layout_version, self._mix = view.layout_version, None
            own = {index: site for index, site in enumerate(view.sites) if site.kind == "gpu"}
            first = {id(site.node): index for index, site in reversed(own.items())}
            gpu_sites = [index if index in own else first.get(id(s.node), -1) for index, s in enumerate(view.sites)]
            self._gpu_site = np.array(gpu_sites, np.int64)
            widest = max((site.size // MILLI for site in own.values()), default=1)
            self._parts = np.zeros((len(view.sites), widest), np.int64)
            self._parts_stamps = np.full(len(view.sites), -1)
        if self._mix is None:
            common = self._counts.most_common(self.common)
            counts = np.array([count for _, count in common], np.float64)
            rows = [(min(r.milligpus, MILLI), -(-r.milligpus // MILLI), r.millicpus, r.memory) for r, _ in common]
            part, gpus, cpus, memory = np.array(rows, np.int64).reshape(-1, 4).T
            suits = np.array([view.speeds(Job(0, request, 0.0)) > 0 for request, _ in common], np.bool_).T
            ratios = (float(counts @ (part * gpus)) / (float(counts @ each) + _TINY**2) for each in (cpus, memory))
            self._mix = _CommonShapes(counts / counts.sum(), part, gpus, cpus, memory, suits, *ratios)
            self._seen_by_mix = self._seen
            self._cache.clear()
        return self._mix

    def _compute(self, request: Request, mix: _CommonShapes, view: View, sites: Integers) -> Growth:
        gpu_sites, stamps = self._gpu_site[sites], view.stamps
        for site in gpu_sites[self._parts_stamps[gpu_sites] != stamps[gpu_sites]].tolist():
            parts = view.free_parts(site)
            self._parts[site, : len(parts)] = parts
            self._parts_stamps[site] = stamps[site]
        # The axes are site, choice of GPU and shape.
        free = self._parts[gpu_sites][:, :, None]
        cpus, memory = view.free_cpus[sites][:, None, None], view.free_memory[sites][:, None, None]
        weight = (mix.weight * mix.suits[gpu_sites])[:, None, :]

        def usable(gpus: Integers, capacity: Integers, cpus: Integers, memory: Integers) -> NDArray[np.float64]:
            possible = (gpus >= mix.gpus) & (cpus >= mix.cpus) & (memory >= mix.memory)
            expected: NDArray[np.float64] = (possible * capacity * weight).sum(axis=2)
            return expected

        large = free >= mix.part
        gpus, capacity = large.sum(axis=1, keepdims=True), (large * free).sum(axis=1, keepdims=True)
        before = usable(gpus, capacity, cpus, memory)
        total, taken = free.sum(axis=1, keepdims=True), request.milligpus
        stranded = mix.stranded(total, cpus, memory)
        cpus, memory = cpus - request.millicpus, memory - request.memory
        before += _STRANDED_SHARE * (mix.stranded(total - taken, cpus, memory) - stranded)[:, 0]
        if not 0 < taken < MILLI:
            after = usable(gpus - taken // MILLI, capacity - taken, cpus, memory)
            return Growth((before - after)[:, 0] - taken, np.zeros(len(sites), np.int64))
        rest = free - taken
        still_large = rest >= mix.part
        after = usable(gpus - large + still_large, capacity - large * free + still_large * rest, cpus, memory)
        growth = np.where(rest[:, :, 0] >= 0, before - after - taken, np.inf)
        # Ties go to the GPU with the least left.
        return Growth(growth.min(axis=1), (growth.round(6) + rest[:, :, 0] * 1e-10).argmin(axis=1))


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
