"""The reference baseline for mixed devices: it books every waiting job on the node where it would end first."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Outcome, Request, Run
from duetto.platform.core.placement import nearest, one_per_node
from duetto.platform.core.policy import Policy, Proposal, Site, View
from duetto.policies.estimators.ranking import Ranking
from duetto.policies.heuristics.candidates import DEPTH, by_rank, in_passes, still_with_room
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME, RidgeCorrection, name_of, told_runtime
from duetto.policies.heuristics.run_table import RunTable
from duetto.policies.heuristics.site_rules import SiteRules
from duetto.policies.heuristics.timeline import Timeline

Times = NDArray[np.float64]

_LEAST_SECONDS = 1e-3  # no job is expected to take less, or to have less left
_NOWHERE = ((), math.inf, math.inf)
_MOST_NEW_ENDS = 1024
# The timeline cannot tell when memory or CPUs come free, so a pass books no more jobs without room once it has
# met this many that lack only those.
_MOST_BLOCKED = 8
_CACHED_NUMBERS = 4_000_000


class Planner(Policy):
    """Takes jobs by expected shortest time × size, and books each on the node where it would end first."""

    def __init__(self, depth: int = DEPTH, default_runtime: float = DEFAULT_RUNTIME, penalty: float = 0.5) -> None:
        self.depth = depth
        self.default_runtime = default_runtime
        self.correction = RidgeCorrection(penalty)
        self._table = RunTable()
        self._ranking = Ranking(self._area, window=depth)
        self._rules = SiteRules()
        # Starts and ends are processed only when a decision needs them, so a planner that is a fall-back costs little.
        self._new_runs: dict[int, Run] = {}
        self._new_ends: deque[tuple[Run, float, Sequence[Site]]] = deque(maxlen=_MOST_NEW_ENDS)
        # Shapes that differ only in memory, say, have equal speeds, and so share the work of correcting them.
        self._speeds: dict[object, bytes] = {}  # by a job's request and own speeds, for one layout
        self._paces: dict[bytes, tuple[Times, float]] = {}  # by speeds, for one set of the sites' factors
        self._layout_version, self._site_factors = -1, b""

    def rank(self, job: Job, view: View) -> float:
        """Ranks only choose the candidates from a long backlog. Those are ordered by the latest correction."""
        return self._ranking.add(job, view)

    def revised_ranks(self, view: View) -> Iterable[tuple[int, float]]:
        return self._ranking.revised(view)

    def _area(self, job: Job, view: View) -> float:
        fastest = float(view.speeds(job).max(initial=0.0)) or 1.0
        return self.work(job) / fastest * job.request.amount * job.request.nodes

    def work(self, job: Job) -> float:
        """The job's corrected run time at speed 1."""
        if self._new_ends:
            self._learn()
        work = told_runtime(job, self.default_runtime) * self.correction.name_factor(name_of(job))
        return work if work > _LEAST_SECONDS else _LEAST_SECONDS

    def pace(self, job: Job, view: View) -> tuple[Times, float]:
        """Seconds for each second of `work` on each site, infinite where the job cannot run, and the least of them."""
        key = (job.request, job.speeds)
        known = self._speeds.get(key)
        if known is None:
            known = self._speeds[key] = view.speeds(job).tobytes()
        pace = self._paces.get(known)
        if pace is None:
            speeds = view.speeds(job)
            seconds = np.full(len(speeds), np.inf)
            np.divide(self.correction.site_factors(view.sites), speeds, out=seconds, where=speeds > 0)
            pace = self._paces[known] = (seconds, float(seconds.min()))
        return pace

    def durations(self, job: Job, view: View) -> Times:
        durations = self.pace(job, view)[0] * self.work(job)
        return durations if job.request.bitstream is None else durations + view.setup(job)

    def order(self, jobs: list[Job], view: View) -> list[Job]:
        def area(job: Job) -> tuple[float, int]:
            request = job.request
            return self.work(job) * self.pace(job, view)[1] * request.amount * request.nodes, job.id

        return sorted(jobs, key=area)

    def timeline(self, view: View) -> Timeline:
        """A timeline of the running jobs. One that has overrun is expected to go on for half as long as it has run."""
        table, now, factor = self._table, view.now, self.correction.name_factor
        for run in self._new_runs.values():
            table.add(run, max(self._told_length(run, view.sites) - run.used, 0) + run.restart)
        self._new_runs.clear()
        sites = table.sites
        factors = np.array([factor(run.job.name or run.job.program) for run in table.runs])
        ends = table.began + table.seconds * factors * self.correction.site_factors(view.sites)[sites]
        ends = np.where(ends > now, ends, now + np.maximum((now - table.began) / 2, _LEAST_SECONDS))
        return Timeline(now, view.free, sites, ends, table.amounts)

    def propose(self, view: View) -> Iterable[Proposal]:
        return in_passes(view, by_rank, self.depth, self._book_all)

    def _book_all(self, jobs: list[Job], with_room: list[Request], view: View) -> Iterator[Proposal]:
        self._learn()
        self._drop_outdated_paces(view)
        timeline = self.timeline(view)
        self._rules.survey(view)
        idle_types = self._rules.types_with_idle_sites(timeline.unbooked)
        # A site is open while its unbooked devices are enough for the smallest job that has room there.
        least = np.full(len(view.sites), np.inf)
        for request in {job.request for job in jobs}.intersection(with_room):
            np.minimum(least, request.amount, out=least, where=view.has_room(request))
        open_sites = set((timeline.unbooked >= least).nonzero()[0].tolist())
        ordered, may_fit, blocked = self.order(jobs, view), set(with_room), 0
        last = _last_with_room(ordered, len(ordered) - 1, may_fit)
        for position, job in enumerate(ordered):
            if not open_sites or position > last:
                return
            has_room = job.request in may_fit
            if not has_room and blocked >= _MOST_BLOCKED:
                continue
            sites, start, was_blocked = self._book(job, idle_types, timeline, view)
            blocked += was_blocked and not has_room
            for site in sites:
                if site in open_sites and timeline.unbooked[site] < least[site]:
                    open_sites.remove(site)
            if sites and start <= view.now:
                yield self._ranking.earliest_like(Proposal(job, sites), view)
                if open_sites:
                    may_fit = still_with_room(view, may_fit)
                    last = _last_with_room(ordered, last, may_fit)

    def _drop_outdated_paces(self, view: View) -> None:
        site_factors = self.correction.site_factors(view.sites).tobytes()
        is_full = len(self._speeds) * (len(view.sites) + 100) > _CACHED_NUMBERS
        if is_full or view.layout_version != self._layout_version:
            self._speeds.clear()
        if not self._speeds or site_factors != self._site_factors:
            self._paces.clear()
        self._layout_version, self._site_factors = view.layout_version, site_factors

    def _book(
        self, job: Job, idle_types: set[int], timeline: Timeline, view: View
    ) -> tuple[tuple[int, ...], float, bool]:
        """Returns the job's sites, if it can be booked, its start, and whether its best free sites refused it."""
        amount = job.request.amount
        starts, durations = timeline.ready(amount), self.durations(job, view)
        if (permitted := view.permitted(job)) is not None:
            starts = np.where(permitted, starts, np.inf)
        sites, start, duration = self._choose(job, starts, durations, timeline, view)
        blocked = start <= view.now and not view.fits(job)[list(sites)].all()
        if blocked:
            # The timeline counts only the main device. These sites lack something else, or are reserved.
            starts = np.where((starts <= view.now) & ~view.fits(job), np.inf, starts)
            sites, start, duration = self._choose(job, starts, durations, timeline, view)
        rules, chosen = self._rules, sites
        may_have_twins = start > view.now and not idle_types.isdisjoint(map(rules.type_of, sites))
        # With estimates, the correction finds real differences between racks, so their nodes are not identical.
        same_rack = job.estimate is not None
        if may_have_twins and (twins := rules.idle_twins(job, sites, timeline.unbooked, view, same_rack)):
            sites, start = twins, view.now
        if start <= view.now and rules.may_strand(sites):
            sites = rules.sparing_accelerators(job, sites, timeline.unbooked, view)
        if sites != chosen:
            duration = float(durations[list(sites)].max())
        for site in sites:
            timeline.book(site, amount, start + duration)
        return sites, start, blocked

    def _choose(
        self, job: Job, starts: Times, durations: Times, timeline: Timeline, view: View
    ) -> tuple[tuple[int, ...], float, float]:
        ends = starts + durations
        if job.request.nodes > 1:
            if sites := list(self._gang_sites(job.request.nodes, starts, durations, ends, timeline, view)):
                return tuple(sites), float(starts[sites].max()), float(durations[sites].max())
            return _NOWHERE
        site = int(ends.argmin())
        least = ends.item(site)
        if least == math.inf:
            return _NOWHERE
        ties = (ends == least).nonzero()[0]
        if len(ties) > 1:
            site = ties.item(timeline.unbooked[ties].argmin())
        return (site,), starts.item(site), durations.item(site)

    @staticmethod
    def _gang_sites(
        count: int, starts: Times, durations: Times, ends: Times, timeline: Timeline, view: View
    ) -> tuple[int, ...]:
        usable = np.isfinite(ends).nonzero()[0]
        preferred = one_per_node(view.sites, usable[np.lexsort((timeline.unbooked[usable], ends[usable]))].tolist())
        if len(preferred) < count:
            return ()
        # Any node that is ready by the gang's start, and no slower than its slowest, will do as well as the best.
        start, longest = starts[preferred[:count]].max(), durations[preferred[:count]].max()
        good = (starts <= start) & (durations <= longest)
        return nearest(view.sites, [site for site in preferred if good[site]], count)

    def _told_length(self, run: Run, sites: Sequence[Site]) -> float:
        speed = min(run.job.speed_on(sites[site].model, sites[site].speed) for site in run.sites)
        return told_runtime(run.job, self.default_runtime) / (speed or 1.0)

    def started(self, run: Run, view: View) -> None:
        self._new_runs[run.job.id] = run
        self._ranking.remove(run.job)

    def limit_changed(self, run: Run, view: View) -> None:
        self._table.remove(run.job.id)
        self._new_runs[run.job.id] = run

    def withdrawn(self, job: Job, view: View) -> None:
        self._ranking.remove(job)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        if not self._new_runs.pop(run.job.id, None):
            self._table.remove(run.job.id)
        if outcome is Outcome.SUCCEEDED and not run.resumed:
            self._new_ends.append((run, view.now, view.sites))
            self._ranking.learnt_from(run.job)

    def _learn(self) -> None:
        while self._new_ends:
            run, end, sites = self._new_ends.popleft()
            actual, told = end - run.started - run.setup, self._told_length(run, sites)
            if actual > 0 and told > 0:
                # A limit or the default is often far off on every node, so it says nothing about this node's speed.
                nodes = [] if run.job.estimate is None else [share.node for share in run.shares]
                self.correction.observe(name_of(run.job), nodes, actual / told)

    def memory(self) -> dict[str, Any]:
        self._learn()
        return {"ridge_correction": self.correction.dump()}

    def recall(self, memory: dict[str, Any]) -> None:
        if "ridge_correction" in memory:
            self.correction.load(memory["ridge_correction"])


def _last_with_room(jobs: list[Job], position: int, with_room: set[Request]) -> int:
    """Searches backwards from the position. The jobs after the one found cannot start, so they need no booking."""
    while position >= 0 and jobs[position].request not in with_room:
        position -= 1
    return position
