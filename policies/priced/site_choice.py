"""Adjusts a price list for fragmentation and bitstreams and, in a large group, chooses the sites to consider."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.layout import Mask
from duetto.platform.core.policy import View
from duetto.platform.units import MILLI
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.heuristics.fragmentation import Fragmentation
from duetto.policies.priced.model_waits import NEARLY_BEST
from duetto.policies.priced.pricing import PriceList
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.site_groups import SiteGroup

Positions = NDArray[np.intp]  # among a group's sites

_FRAGMENTATION = 0.25  # making one GPU unusable for other jobs raises a one-GPU job's price by this share
_RESERVED = 1e3  # factor on the price of a site that is being held for another job


class FreeSite(NamedTuple):
    site: int
    model: int
    cost: float
    by_model: list[float]  # what the job would pay on each model, if it need not wait


class SiteChooser:
    def __init__(self, beliefs: Beliefs, releases: Releases) -> None:
        self._beliefs, self._releases = beliefs, releases
        self.fragmentation = Fragmentation()
        self._means: tuple[object, object, Floats] = (None, None, np.zeros(0))

    def hidden_speeds(self, view: View) -> Floats:
        return self._beliefs.site_speeds(view.now)[0]

    def adjusted(self, prices: PriceList, group: SiteGroup, view: View) -> PriceList:
        """For a group that is priced site by site. Other prices already cover how whole GPUs are packed."""
        job = prices.candidate.job
        request = job.request
        if request.bitstream is not None:
            prices = _with_setup(prices, view.setup(job)[group.sites])
        if (request.milligpus or request.fpgas * MILLI) < MILLI and len(group.sites) > 1 and view.any_room(request):
            with_room = np.flatnonzero(view.has_room(request)[group.sites])
            fixed = np.array(prices.fixed)
            fixed[with_room] *= self._fragmentation_factors(request, group.sites[with_room], view)
            prices = prices._replace(fixed=fixed.tolist())
        if (permitted := view.permitted(job)) is not None:
            prices = prices._replace(fixed=np.where(permitted[group.sites], prices.fixed, np.inf).tolist())
        return prices

    def best_free(self, prices: PriceList, group: SiteGroup, view: View, reserved: list[int]) -> FreeSite | None:
        """For a group that is priced by model: the best site on which a one-node job could start now."""
        fixed = _equalised(prices, group)
        free = self._cheapest(prices.candidate.job, fixed, view.fits(prices.candidate.job), group, view, reserved)
        if not len(free):
            return None
        site, model, hidden = group.sites.item(free[0]), group.model.item(free[0]), self.hidden_speeds(view)
        factor = self._mean_hidden(group, hidden).item(model) / hidden.item(site)
        return FreeSite(site, model, fixed[model] * factor, fixed)

    def _cheapest(
        self, job: Job, fixed: list[float], fits: Mask, group: SiteGroup, view: View, reserved: list[int]
    ) -> Positions:
        free = fits[group.sites].nonzero()[0]
        if len(free) <= job.request.nodes:
            return free
        sites, models, hidden = group.sites[free], group.model[free], self.hidden_speeds(view)
        cost = (fixed * self._mean_hidden(group, hidden))[models] / hidden[sites]
        cost *= self._fragmentation_factors(job.request, sites, view) * (
            1 + 1e-12 * view.free[sites]
        )  # ties go to the fullest
        return free[_least(cost, sites, reserved, job.request.nodes)]

    def shortlist(
        self, prices: PriceList, group: SiteGroup, view: View, reserved: list[int], may_wait: bool
    ) -> Positions:
        """For a group that is priced by model: the best sites that are free now, and those worth waiting for."""
        job, count = prices.candidate.job, prices.candidate.job.request.nodes
        equalised, fits = _equalised(prices, group), view.fits(job)
        free = self._cheapest(job, equalised, fits, group, view, reserved)
        fixed, fits = np.array(equalised), fits[group.sites]

        better = fixed < (fixed[group.model[free]].max() / NEARLY_BEST if len(free) >= count else np.inf)
        worth_waiting = (may_wait or len(free) < count) and better.any()
        busy = (better[group.model] & ~fits).nonzero()[0] if worth_waiting else free[:0]
        if len(busy):
            permitted = view.permitted(job)
            usable = view.speeds(job) > 0 if permitted is None else permitted & (view.speeds(job) > 0)
            busy = busy[usable[group.sites[busy]]]
        if len(busy):
            cost = fixed[group.model[busy]] + prices.wait * self._waits(job.request, group, busy, view)
            busy = busy[_least(cost, group.sites[busy], reserved, count)]
        return np.concatenate((free, busy))

    def for_sites(self, prices: PriceList, group: SiteGroup, view: View, chosen: Positions) -> PriceList:
        """Turns a price list by model into one for these sites."""
        job, models, hidden = prices.candidate.job, group.model[chosen], self.hidden_speeds(view)
        factor = self._mean_hidden(group, hidden)[models] / hidden[group.sites[chosen]]
        seconds, fixed = (np.array(each)[models] * factor for each in (prices.seconds, _equalised(prices, group)))
        prices = prices._replace(seconds=seconds.tolist(), fixed=fixed.tolist())
        return prices if job.request.bitstream is None else _with_setup(prices, view.setup(job)[group.sites[chosen]])

    def part(self, request: Request, site: int, view: View) -> int | None:
        """The GPU that a part is best taken from."""
        if not 0 < request.milligpus < MILLI:
            return None
        if len({free for free in view.free_parts(site) if free >= request.milligpus}) == 1:
            return None
        return int(self.fragmentation.growth(request, view, np.array([site])).part[0])

    def _mean_hidden(self, group: SiteGroup, hidden: Floats) -> Floats:
        """The mean hidden speed of each model, which the price lists assume."""
        if self._means[0] is not group or self._means[1] is not hidden:
            self._means = (group, hidden, group.by_column(hidden[group.sites]))
        return self._means[2]

    def _fragmentation_factors(self, request: Request, sites: NDArray[np.intp], view: View) -> Floats:
        growth = self.fragmentation.growth(request, view, sites).amount
        factors: Floats = np.exp(np.minimum(growth * (_FRAGMENTATION / max(request.milligpus, MILLI)), 5))
        return factors

    def _waits(self, request: Request, group: SiteGroup, positions: Positions, view: View) -> Floats:
        """A rough guess, between each site's first release and its last, of when the request will fit."""
        sites = group.sites[positions]
        first, last, free = self._releases.first[sites], self._releases.last[sites], view.free[sites]
        missing = np.maximum(request.amount - free, 0) / np.maximum(group.size[positions] - free, 1)
        waits: Floats = np.where(last > 0, first + (last - first) * missing - view.now, np.inf)
        return waits


def _equalised(prices: PriceList, group: SiteGroup) -> list[float]:
    """Models that are equally fast and equally expensive get one price, so that packing chooses among them."""
    keys = list(zip(prices.candidate.speeds.time_factors.tolist(), group.model_price, strict=True))
    least: dict[tuple[float, float], float] = {}
    for key, fixed in zip(keys, prices.fixed, strict=True):
        least[key] = min(least.get(key, fixed), fixed)
    return [least[key] for key in keys]


def _least(costs: Floats, sites: NDArray[np.intp], reserved: list[int], nodes: int) -> Positions:
    """Positions in `sites`, which are sorted. A gang gets twice as many as it needs, to choose close ones from."""
    for site, at in zip(reserved, sites.searchsorted(reserved).tolist(), strict=True):
        if at < len(sites) and sites.item(at) == site:
            costs[at] *= _RESERVED
    return np.array([costs.argmin()]) if nodes == 1 else costs.argsort(kind="stable")[: 2 * nodes]


def _with_setup(prices: PriceList, setup: Floats) -> PriceList:
    seconds = np.array(prices.seconds)
    return prices._replace(seconds=(seconds + setup).tolist(), fixed=(prices.fixed * (1 + setup / seconds)).tolist())
