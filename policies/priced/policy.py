"""The booking rule as a `Policy`."""

import logging
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any

import msgspec

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.ranking import Ranking
from duetto.policies.heuristics.candidates import backfill_jobs, leading_jobs
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.objective import Objective
from duetto.policies.priced.arrivals import ArrivalStatistics
from duetto.policies.priced.booking import Booker
from duetto.policies.priced.candidates import Candidate
from duetto.policies.priced.price_cache import PriceCache
from duetto.policies.priced.prices import Prices, configured_prices
from duetto.policies.priced.pricing import PriceList, price_lists
from duetto.policies.priced.pricing_inputs import PricingInputs
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.site_choice import SiteChooser
from duetto.policies.priced.site_groups import GROUPS, MOST_COLUMNS, SiteGroup, group_of

log = logging.getLogger(__name__)

DEPTH = 96
"""The most jobs that are priced in one round. That is enough for bookings to reach the least wanted sites."""

_OLDEST = 6  # so many of the oldest jobs are always priced, whatever their rank
_FEW_SITES = 8  # half the depth is enough for so few, and also for a large group, where few jobs are booked for later
_SPARE_CANDIDATES = 1024
_MOST_SHAPES = 256  # the number of shapes that are considered for backfilling


class BookingPolicy(Policy):
    """Books the waiting jobs in order, each where and when it costs least. A subclass sets the prices."""

    def __init__(
        self, objective: Objective, default_runtime: float, gaussian_process: bool = True, depth: int = DEPTH
    ) -> None:
        if not 0 < default_runtime < math.inf:
            raise InputError("policy.default_runtime must be a positive number of seconds")
        self.objective = objective
        self.beliefs = Beliefs(default_runtime, gaussian_process)
        self.releases = Releases(self.beliefs)
        self._arrivals = {name: ArrivalStatistics() for name in GROUPS}
        self._typical_speeds: dict[str, dict[str, float]] = {name: {} for name in GROUPS}
        self._groups: dict[str, SiteGroup] = {}
        self._candidates: dict[int, Candidate] = {}
        self._caches: dict[str, PriceCache] = defaultdict(PriceCache)
        self._ranking = Ranking(self._weighted_area, window=depth // 2)
        self._chooser = SiteChooser(self.beliefs, self.releases)
        self._booker = Booker(self.releases, self._chooser, self._ranking)
        self._layout_version: int | None = None
        self._known_sites = 0
        self._full_depth = self._depth = depth

    @abstractmethod
    def prices(self, inputs: PricingInputs) -> Prices:
        """The prices for one round in one group."""

    def rank(self, job: Job, view: View) -> float:
        self._survey(view)
        group = self._groups[group_of(job.request)]
        speeds = group.speeds(job, view, self.beliefs.model_speeds(job))
        self._chooser.fragmentation.observe(job.request)
        group.count_arrival(view.now, job, self.beliefs.run_times.forecast(job, speeds.best or 1), speeds)
        return self._ranking.add(job, view)

    def revised_ranks(self, view: View) -> Iterable[tuple[int, float]]:
        self._survey(view)
        return self._ranking.revised(view)

    def _weighted_area(self, job: Job, view: View) -> float:
        group = self._groups[group_of(job.request)]
        speed = group.speeds(job, view, self.beliefs.model_speeds(job)).best or 1
        forecast = self.beliefs.run_times.forecast(job, speed)
        delay_cost = 1 + self.objective.slowdown * group.arrivals.seconds * forecast.brevity * speed
        return forecast.mean / speed * job.request.amount * job.request.nodes / delay_cost

    def propose(self, view: View) -> Iterator[Proposal]:
        self._survey(view)
        while view.waiting and (yield from self._pass(view)):
            pass

    def _pass(self, view: View) -> Generator[Proposal, None, bool]:
        """Books the leading jobs, then others in the room that is left. Returns whether another pass is needed."""
        waiting, jobs, booker = len(view.waiting), leading_jobs(view, self._depth, _OLDEST), self._booker
        others = waiting - len(jobs)
        booker.begin(view)
        for group, own in self._by_group(jobs, view):
            cache = self._caches[group.name]
            lists = cache.leading(own, view.now) if others else None
            if lists is None:
                lists = self._price(own, others * len(own) / len(jobs), group, view)
                if others:
                    cache.keep_leading(lists, view.now, group.arrivals.seconds)
            yield from booker.book(group, lists)
        if not others:
            return False
        if 3 * (waiting - len(view.waiting)) > len(jobs):  # So many have started that others now rank first.
            return True
        waiting = len(view.waiting)
        yield from self._backfill(view)
        return len(view.waiting) < waiting and any(view.shapes_with_room())

    def _backfill(self, view: View) -> Iterator[Proposal]:
        booker = self._booker
        with_room = islice(view.shapes_with_room(), _MOST_SHAPES)
        shapes = (each for each in with_room if booker.leaves_room(self._groups[group_of(each)], each))
        for group, own in self._by_group(backfill_jobs(view, shapes, booker.seen), view):
            cache, waiting = self._caches[group.name], len(view.waiting)
            yield from booker.book(group, cache.backfill(own, view.now))
            if len(view.waiting) == waiting:
                # They are priced as if no job were behind them, since no leading job wants this room.
                lists = self._price([job for job in own if job.id not in booker.seen], 0, group, view)
                if group.large:
                    cache.keep_backfill(lists, view.now, group.arrivals.seconds)
                yield from booker.book(group, lists)

    def _by_group(self, jobs: list[Job], view: View) -> Iterator[tuple[SiteGroup, list[Job]]]:
        """The groups in which any of the jobs has room, each with its jobs."""
        by_name: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            by_name[group_of(job.request)].append(job)
        for name in filter(by_name.__contains__, GROUPS):
            if any(self._booker.has_room(job.request) for job in by_name[name]):
                yield self._groups[name], by_name[name]

    def _price(self, jobs: list[Job], others_waiting: float, group: SiteGroup, view: View) -> list[PriceList]:
        if not (candidates := self._refreshed(jobs, group, view)):
            return []
        inputs = PricingInputs(view, group, candidates, others_waiting, self.beliefs, self.objective)
        return price_lists(inputs, self.prices(inputs))

    def _refreshed(self, jobs: list[Job], group: SiteGroup, view: View) -> list[Candidate]:
        """Up-to-date candidates for those of the jobs that some open site could run."""
        kept, version = self._candidates, self.beliefs.run_times.version
        if len(kept) > self._depth + _SPARE_CANDIDATES:
            kept.clear()
        candidates = []
        for job in jobs:
            candidate = kept.get(job.id)
            if candidate is None:
                candidate = kept[job.id] = Candidate(job)
            if candidate.version != version(job):
                candidate.refresh(group, self.beliefs, view)
            if candidate.speeds.best:
                candidates.append(candidate)
        return candidates

    def started(self, run: Run, view: View) -> None:
        self._survey(view)
        candidate = self._stop_waiting(run.job)
        self.releases.add(run, candidate.forecast if candidate else None, view.now)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self._survey(view)
        self.releases.remove(run)
        if not run.resumed:
            self.beliefs.learn(run, outcome, view.now)
            self._ranking.learnt_from(run.job)

    def limit_changed(self, run: Run, view: View) -> None:
        self._survey(view)
        self.releases.add(run, None, view.now)

    def withdrawn(self, job: Job, view: View) -> None:
        self._stop_waiting(job)

    def _stop_waiting(self, job: Job) -> Candidate | None:
        self._ranking.remove(job)
        self._caches[group_of(job.request)].forget(job)
        return self._candidates.pop(job.id, None)

    def wake_at(self, view: View) -> float | None:
        wake_at, self._booker.wake_at = self._booker.wake_at, math.inf
        return wake_at if wake_at < math.inf else None

    def _survey(self, view: View) -> None:
        if view.layout_version == self._layout_version:
            return
        self._layout_version, sites = view.layout_version, view.sites
        if len(sites) != self._known_sites:
            self._known_sites = len(sites)
            self.beliefs.survey(sites)
            self.releases.grow(len(sites))
        self._keep_typical_speeds()
        self._groups = {
            name: SiteGroup(name, sites, self._arrivals[name], self._typical_speeds[name]) for name in GROUPS
        }
        most_sites = max(len(group.sites) for group in self._groups.values())
        self._depth = self._full_depth if _FEW_SITES < most_sites <= MOST_COLUMNS else -(-self._full_depth // 2)
        self._candidates.clear()
        self._caches.clear()
        self._booker.forget_layout()

    def _keep_typical_speeds(self) -> None:
        for name, group in self._groups.items():
            self._typical_speeds[name].update(zip(group.models, group.typical_speed.tolist(), strict=True))

    def memory(self) -> dict[str, Any]:
        self._keep_typical_speeds()
        arrivals = msgspec.to_builtins(self._arrivals)
        return {"beliefs": self.beliefs.dump(), "demand": arrivals, "worth": self._typical_speeds}

    def recall(self, memory: dict[str, Any]) -> None:
        if "beliefs" in memory:
            self.beliefs.load(memory["beliefs"])
        if "demand" in memory:
            self._arrivals = msgspec.convert(memory["demand"], dict[str, ArrivalStatistics])
            self._typical_speeds = msgspec.convert(memory["worth"], dict[str, dict[str, float]])
            self._groups, self._layout_version = {}, None


class Priced(BookingPolicy):
    """The `priced` baseline, whose prices are constants. `prices` and `objective` hold changes to their defaults."""

    def __init__(
        self,
        prices: Mapping[str, float] | None = None,
        depth: int = DEPTH,
        default_runtime: float = DEFAULT_RUNTIME,
        penalty: float | None = None,
        objective: Mapping[str, float] | None = None,
    ) -> None:
        depth = validate(depth, Annotated[int, msgspec.Meta(ge=1)], "policy.depth")  # type: ignore[arg-type]
        super().__init__(validate(objective or {}, Objective, "policy.objective"), default_runtime, depth=depth)
        self._prices = configured_prices(prices or {})
        if penalty is not None:
            log.warning("policy.penalty is ignored, because `priced` no longer uses a ridge regression")

    def prices(self, inputs: PricingInputs) -> Prices:
        return self._prices
