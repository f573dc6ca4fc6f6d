"""Fits a quote to particular sites: their fragmentation, their bitstreams and, in a large market, which to try."""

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
from duetto.policies.priced.market import Market
from duetto.policies.priced.outlook import NEARLY_BEST, Outlook
from duetto.policies.priced.pricing import Quote
from duetto.policies.priced.releases import Releases

Positions = NDArray[np.intp]  # among a market's sites

_FRAGMENTATION = 0.25  # putting one GPU out of others' reach raises a one-GPU job's price by this share
_CLAIMED = 1e3  # factor on the price of a site that is being held for another job


class Offer(NamedTuple):
    site: int
    model: int
    cost: float
    by_model: list[float]  # what the job would pay on each model, if it need not wait


class Siting:
    def __init__(self, beliefs: Beliefs, releases: Releases) -> None:
        self._beliefs, self._releases = beliefs, releases
        self.fragmentation = Fragmentation()
        self._outlooks: dict[str, Outlook] = {}
        self._means: tuple[object, object, Floats] = (None, None, np.zeros(0))

    def hidden_speeds(self, view: View) -> Floats:
        return self._beliefs.site_speeds(view.now)[0]

    def adjusted(self, quote: Quote, market: Market, view: View) -> Quote:
        """For a market that is priced site by site. The agents' own terms cover how whole GPUs are packed."""
        job = quote.candidate.job
        request = job.request
        if request.bitstream is not None:
            quote = _with_setup(quote, view.setup(job)[market.sites])
        if (request.milligpus or request.fpgas * MILLI) < MILLI and len(market.sites) > 1 and view.any_room(request):
            roomy = np.flatnonzero(view.has_room(request)[market.sites])
            fixed = np.array(quote.fixed)
            fixed[roomy] *= self._waste(request, market.sites[roomy], view)
            quote = quote._replace(fixed=fixed.tolist())
        return quote

    def outlook(self, market: Market) -> Outlook:
        if market.name not in self._outlooks or self._outlooks[market.name].market is not market:
            self._outlooks[market.name] = Outlook(market, self._releases)
        return self._outlooks[market.name]

    def best_free(self, quote: Quote, market: Market, view: View, claimed: list[int]) -> Offer | None:
        """For a market that is priced by model: the best site on which a one-node job could start now."""
        fixed = _levelled(quote, market)
        free = self._cheapest(quote.candidate.job, fixed, view.fits(quote.candidate.job), market, view, claimed)
        if not len(free):
            return None
        site, model, hidden = market.sites.item(free[0]), market.model.item(free[0]), self.hidden_speeds(view)
        pace = self._mean_hidden(market, hidden).item(model) / hidden.item(site)
        return Offer(site, model, fixed[model] * pace, fixed)

    def _cheapest(
        self, job: Job, fixed: list[float], fits: Mask, market: Market, view: View, claimed: list[int]
    ) -> Positions:
        free = fits[market.sites].nonzero()[0]
        if len(free) <= job.request.nodes:
            return free
        sites, models, hidden = market.sites[free], market.model[free], self.hidden_speeds(view)
        cost = (fixed * self._mean_hidden(market, hidden))[models] / hidden[sites]
        cost *= self._waste(job.request, sites, view) * (1 + 1e-12 * view.free[sites])  # ties go to the fullest
        return free[_least(cost, sites, claimed, job.request.nodes)]

    def shortlist(self, quote: Quote, market: Market, view: View, claimed: list[int], patient: bool) -> Positions:
        """For such a market: the best sites that are free now, and those worth waiting for."""
        job, count = quote.candidate.job, quote.candidate.job.request.nodes
        levelled, fits = _levelled(quote, market), view.fits(job)
        free = self._cheapest(job, levelled, fits, market, view, claimed)
        fixed, fits = np.array(levelled), fits[market.sites]

        better = fixed < (fixed[market.model[free]].max() / NEARLY_BEST if len(free) >= count else np.inf)
        may_wait = (patient or len(free) < count) and better.any()
        busy = (better[market.model] & ~fits).nonzero()[0] if may_wait else free[:0]
        if len(busy):
            busy = busy[view.speeds(job)[market.sites[busy]] > 0]
        if len(busy):
            cost = fixed[market.model[busy]] + quote.wait * self._waits(job.request, market, busy, view)
            busy = busy[_least(cost, market.sites[busy], claimed, count)]
        return np.concatenate((free, busy))

    def fitted(self, quote: Quote, market: Market, view: View, chosen: Positions) -> Quote:
        """A quote by model, made into one for these sites."""
        job, models, hidden = quote.candidate.job, market.model[chosen], self.hidden_speeds(view)
        pace = self._mean_hidden(market, hidden)[models] / hidden[market.sites[chosen]]
        seconds, fixed = (np.array(each)[models] * pace for each in (quote.seconds, _levelled(quote, market)))
        quote = quote._replace(seconds=seconds.tolist(), fixed=fixed.tolist())
        return quote if job.request.bitstream is None else _with_setup(quote, view.setup(job)[market.sites[chosen]])

    def part(self, request: Request, site: int, view: View) -> int | None:
        """The GPU that a part is best taken from."""
        if not 0 < request.milligpus < MILLI:
            return None
        if len({free for free in view.free_parts(site) if free >= request.milligpus}) == 1:
            return None
        return int(self.fragmentation.growth(request, view, np.array([site])).part[0])

    def _mean_hidden(self, market: Market, hidden: Floats) -> Floats:
        """By model; the quotes assume these."""
        if self._means[0] is not market or self._means[1] is not hidden:
            self._means = (market, hidden, market.by_column(hidden[market.sites]))
        return self._means[2]

    def _waste(self, request: Request, sites: NDArray[np.intp], view: View) -> Floats:
        growth = self.fragmentation.growth(request, view, sites).amount
        waste: Floats = np.exp(np.minimum(growth * (_FRAGMENTATION / max(request.milligpus, MILLI)), 5))
        return waste

    def _waits(self, request: Request, market: Market, positions: Positions, view: View) -> Floats:
        """A rough guess, between each site's first release and its last, of when the request will fit."""
        sites = market.sites[positions]
        first, last, free = self._releases.first[sites], self._releases.last[sites], view.free[sites]
        missing = np.maximum(request.amount - free, 0) / np.maximum(market.size[positions] - free, 1)
        waits: Floats = np.where(last > 0, first + (last - first) * missing - view.now, np.inf)
        return waits


def _levelled(quote: Quote, market: Market) -> list[float]:
    """Models that are as fast and as dear as each other get one price, so that packing chooses among them."""
    keys = list(zip(quote.candidate.profile.stretch.tolist(), market.model_price, strict=True))
    least: dict[tuple[float, float], float] = {}
    for key, fixed in zip(keys, quote.fixed, strict=True):
        least[key] = min(least.get(key, fixed), fixed)
    return [least[key] for key in keys]


def _least(costs: Floats, sites: NDArray[np.intp], claimed: list[int], nodes: int) -> Positions:
    """Positions in `sites`, which are sorted. A gang gets twice as many as it needs, to choose close ones from."""
    for site, at in zip(claimed, sites.searchsorted(claimed).tolist(), strict=True):
        if at < len(sites) and sites.item(at) == site:
            costs[at] *= _CLAIMED
    return np.array([costs.argmin()]) if nodes == 1 else costs.argsort(kind="stable")[: 2 * nodes]


def _with_setup(quote: Quote, setup: Floats) -> Quote:
    seconds = np.array(quote.seconds)
    return quote._replace(seconds=(seconds + setup).tolist(), fixed=(quote.fixed * (1 + setup / seconds)).tolist())
