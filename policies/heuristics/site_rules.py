"""Two rules that correct a planner's choice of sites, whatever it has learnt or priced.

No job waits for a busy node while an identical one is idle. A job that needs only CPUs takes the nodes with the
fewest accelerators for each CPU, because accelerators are of no use once their node's CPUs are taken.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job
from duetto.platform.core.layout import Mask
from duetto.platform.core.placement import nearest
from duetto.platform.core.policy import Site, View
from duetto.platform.hardware import CPU_MODEL


class SiteRules:
    """Call `survey` before each use. In both rules, `unbooked` is what the planner may still give out on each site."""

    def __init__(self) -> None:
        self._layout_version: int | None = None
        self._sizes = np.zeros(0, np.int64)
        self.accelerators_per_cpu = np.zeros(0)  # 0 for the sites of devices
        self._types = np.zeros(0, np.int64)  # equal for the same site of identical nodes
        self._racks = np.zeros(0, object)
        self._least_per_cpu = 0.0

    def survey(self, view: View) -> None:
        if view.layout_version == self._layout_version and len(view.sites) == len(self._sizes):
            return
        self._layout_version, sites = view.layout_version, view.sites
        types: dict[Hashable, int] = {}
        self._types = np.array([types.setdefault(_type_of(site), len(types)) for site in sites], np.int64)
        self._racks = np.array([site.node.rack for site in sites], object)
        self._sizes = np.array([site.size for site in sites], np.int64)
        self.accelerators_per_cpu = np.array([site.accelerators_per_cpu for site in sites])
        cpu_sites = [index for index, site in enumerate(sites) if site.model == CPU_MODEL]
        self._least_per_cpu = min(self.accelerators_per_cpu[cpu_sites], default=0.0)

    def types_with_idle_sites(self, unbooked: NDArray[np.int64]) -> set[int]:
        """With `type_of`, this is a quick test of whether `idle_twins` could find anything."""
        return set(self._types[unbooked >= self._sizes].tolist())

    def type_of(self, site: int) -> int:
        return self._types.item(site)

    def idle_twins(
        self, job: Job, sites: Sequence[int], unbooked: NDArray[np.int64], view: View, same_rack: bool = False
    ) -> tuple[int, ...] | None:
        """Sites on which a job that would wait for these can start now: an idle twin replaces each that is busy."""
        usable = view.fits(job) & (unbooked >= job.request.amount)
        chosen = [site for site in sites if usable.item(site)]
        idle = usable & (unbooked >= self._sizes)
        idle[chosen] = False
        for site in sites:
            if not usable.item(site):
                twins = (idle & (self._types == self._types[site])).nonzero()[0]
                if same_rack:
                    twins = twins[self._racks[twins] == self._racks[site]]
                if not len(twins):
                    return None
                chosen.append(twins.item(0))
                idle[chosen[-1]] = False
        return tuple(chosen) if len({view.sites[site].node.name for site in chosen}) == len(sites) else None

    def may_strand(self, sites: Sequence[int]) -> bool:
        """A quick test of whether `sparing_accelerators` could find better sites."""
        return any(self.accelerators_per_cpu.item(site) > self._least_per_cpu for site in sites)

    def sparing_accelerators(
        self, job: Job, sites: tuple[int, ...], unbooked: NDArray[np.int64], view: View
    ) -> tuple[int, ...]:
        """For a job that is to start now on these sites: as fast ones with fewer accelerators, or else the same."""
        per_cpu, speeds, count = self.accelerators_per_cpu, view.speeds(job), len(sites)
        as_good: Mask = view.fits(job) & (unbooked >= job.request.amount) & (speeds >= speeds[list(sites)].min())
        better = (as_good & (per_cpu < per_cpu[list(sites)].max())).nonzero()[0]
        if len(better) < count:
            return sites
        better = better[np.lexsort((unbooked[better], per_cpu[better]))]
        better = better[per_cpu[better] <= per_cpu[better[count - 1]]]
        return (better.item(0),) if count == 1 else nearest(view.sites, better.tolist(), count)


def _type_of(site: Site) -> Hashable:
    node = site.node
    devices = tuple((group.kind, group.model, group.count) for group in node.devices)
    return site.kind, site.model, site.size, site.speed, site.price, site.memory, node.cpus, node.memory, devices
