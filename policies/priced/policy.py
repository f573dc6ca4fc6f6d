"""The booking rule as a `Policy`."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.objective import Objective
from duetto.policies.priced.booking import Plan
from duetto.policies.priced.candidates import Candidate, fillers, leading_jobs
from duetto.policies.priced.cohorts import Cohorts
from duetto.policies.priced.market import MOST_COLUMNS, Demand, Market, market_of
from duetto.policies.priced.pricing import Quote, quotes
from duetto.policies.priced.releases import Releases
from duetto.policies.priced.room import RoomFinder
from duetto.policies.priced.rounds import Round
from duetto.policies.priced.siting import Siting
from duetto.policies.priced.spaces import Agents
from duetto.policies.priced.standing import StandingQuotes

WINDOW = 96
"""The most jobs that the agents see in one round: enough bookings to reach the sites that are least wanted."""

_FEW_SITES = 8  # half as many do for these, and for large markets, where few jobs are booked for later
_MARKETS = ("gpu", "fpga", "unit", "cpu")  # accelerators first, so that CPU jobs do not take the CPUs that they need
_KEPT_CANDIDATES = 1024


class BookingPolicy(Policy):
    """Lets any `Agents` order and place bookings on a timeline of what it believes."""

    def __init__(
        self,
        agents: Agents,
        objective: Objective,
        default_runtime: float = DEFAULT_RUNTIME,
        gaussian_process: bool = True,
    ) -> None:
        self.agents, self.objective = agents, objective
        self.beliefs = Beliefs(default_runtime, gaussian_process)
        self._releases = Releases(self.beliefs)
        self._demands = {name: Demand() for name in _MARKETS}
        self._worths: dict[str, dict[str, float]] = {name: {} for name in _MARKETS}
        self._markets: dict[str, Market] = {}
        self._candidates: dict[int, Candidate] = {}
        self._standing: dict[str, StandingQuotes] = defaultdict(StandingQuotes)
        self._room = RoomFinder()
        self._cohorts = Cohorts()
        self._siting = Siting(self.beliefs, self._releases)
        self._layout_version: int | None = None
        self._known_sites = 0
        self._window = WINDOW
        self._wake_at = math.inf

    def rank(self, job: Job, view: View) -> float:
        self._survey(view)
        market = self._markets[market_of(job.request)]
        profile = market.profile(job, view, self.beliefs.model_speeds(job))
        speed = profile.best or 1
        forecast = self.beliefs.run_times.forecast(job, speed)
        self._siting.fragmentation.observe(job.request)
        market.note(view.now, job, forecast, profile)
        forecast = self._cohorts.join(job, forecast)
        weight = 1 + self.objective.slowdown * market.demand.seconds * forecast.brevity * speed
        return forecast.mean / speed * job.request.amount * job.request.nodes / weight

    def propose(self, view: View) -> Iterator[Proposal]:
        self._survey(view)
        while view.waiting and (yield from self._pass(view)):
            pass
        self._room.settle(view)

    def _pass(self, view: View) -> Generator[Proposal, None, bool]:
        """Book the leading jobs, then others in the room that is left. Returns whether to go again."""
        waiting, jobs = len(view.waiting), leading_jobs(view, self._window)
        others = waiting - len(jobs)
        self._releases.update(view.now)
        plan = Plan(view, self._releases, self._room, self._siting)
        for market, own in self._by_market(jobs, view):
            standing = self._standing[market.name]
            prices = standing.leading(own, view.now) if others else None
            if prices is None:
                prices = self._price(own, others * len(own) / len(jobs), market, view)
                if others:
                    standing.keep_leading(prices, view.now, market.demand.seconds)
            yield from plan.book(market, prices)
        stale = others > 0 and 3 * (waiting - len(view.waiting)) > len(jobs)  # so many started that others lead now
        if others and not stale:
            waiting = len(view.waiting)
            yield from self._fill(plan, view)
            stale = len(view.waiting) < waiting and any(self._room.among(view.waiting.shapes(), view))
        self._wake_at = min(self._wake_at, plan.wake_at)
        return stale

    def _fill(self, plan: Plan, view: View) -> Iterator[Proposal]:
        """Offer the room that is left to jobs from deeper in the backlog."""
        with_room = self._room.among(view.waiting.shapes(), view)
        shapes = (each for each in with_room if plan.leaves_room(self._markets[market_of(each)], each))
        for market, own in self._by_market(fillers(view, shapes, plan.seen), view):
            standing, waiting = self._standing[market.name], len(view.waiting)
            yield from plan.book(market, standing.spare(own, view.now))
            if len(view.waiting) == waiting:
                # Priced as if last in the queue: nobody else wants this room, however many wait.
                prices = self._price([job for job in own if job.id not in plan.seen], 0, market, view)
                if market.large:
                    standing.keep_spare(prices, view.now, market.demand.seconds)
                yield from plan.book(market, prices)

    def _by_market(self, jobs: list[Job], view: View) -> Iterator[tuple[Market, list[Job]]]:
        """The markets in which any of the jobs has room."""
        by_name: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            by_name[market_of(job.request)].append(job)
        for name in filter(by_name.__contains__, _MARKETS):
            if any(self._room.exists(job.request, view) for job in by_name[name]):
                yield self._markets[name], by_name[name]

    def _price(self, jobs: list[Job], others_waiting: float, market: Market, view: View) -> list[Quote]:
        if not (candidates := self._refreshed(jobs, market, view)):
            return []
        round = Round(view, market, candidates, others_waiting, self.beliefs, self.objective)
        return quotes(round, self.agents.act(round.observe(self._releases)))

    def _refreshed(self, jobs: list[Job], market: Market, view: View) -> list[Candidate]:
        """Those of the jobs that some open site could run."""
        kept, version = self._candidates, self.beliefs.run_times.version
        if len(kept) > _KEPT_CANDIDATES:
            kept.clear()
        candidates = []
        for job in jobs:
            candidate = kept.get(job.id)
            if candidate is None:
                candidate = kept[job.id] = Candidate(job)
            if candidate.version != version(job):
                candidate.refresh(market, self.beliefs, view)
            if candidate.profile.best:
                candidates.append(candidate)
        return candidates

    def started(self, run: Run, view: View) -> None:
        self._survey(view)
        candidate = self._stop_waiting(run.job)
        self._releases.add(run, candidate.forecast if candidate else None, view.now)
        self._room.note_taken()

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self._survey(view)
        self._releases.remove(run)
        self._room.note_freed(run.sites, view)
        self.beliefs.learn(run, outcome, view.now)

    def withdrawn(self, job: Job, view: View) -> None:
        self._stop_waiting(job)

    def _stop_waiting(self, job: Job) -> Candidate | None:
        self._cohorts.leave(job)
        self._standing[market_of(job.request)].forget(job)
        return self._candidates.pop(job.id, None)

    def wake_at(self, view: View) -> float | None:
        wake_at, self._wake_at = self._wake_at, math.inf
        return wake_at if wake_at < math.inf else None

    def _survey(self, view: View) -> None:
        if view.layout_version == self._layout_version:
            return
        self._layout_version, sites = view.layout_version, view.sites
        if len(sites) != self._known_sites:
            self._known_sites = len(sites)
            self.beliefs.survey(sites)
            self._releases.grow(len(sites))
        self._keep_worths()
        self._markets = {name: Market(name, sites, self._demands[name], self._worths[name]) for name in _MARKETS}
        most_sites = max(len(market.sites) for market in self._markets.values())
        self._window = WINDOW if _FEW_SITES < most_sites <= MOST_COLUMNS else WINDOW // 2
        self._candidates.clear()
        self._standing.clear()
        self._room = RoomFinder()

    def _keep_worths(self) -> None:
        for name, market in self._markets.items():
            self._worths[name].update(zip(market.models, market.worth.tolist(), strict=True))

    def memory(self) -> dict[str, Any]:
        self._keep_worths()
        return {"beliefs": self.beliefs.dump(), "demand": msgspec.to_builtins(self._demands), "worth": self._worths}

    def recall(self, memory: dict[str, Any]) -> None:
        if "beliefs" in memory:
            self.beliefs.load(memory["beliefs"])
            self._demands = msgspec.convert(memory["demand"], dict[str, Demand])
            self._worths = msgspec.convert(memory["worth"], dict[str, dict[str, float]])
            self._markets, self._layout_version = {}, None
