"""The supercomputer baselines: the first job that does not fit gets a reservation, and later ones fill around it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from msgspec import structs

from duetto.platform.core.jobs import Job, Outcome, Request, Run
from duetto.platform.core.policy import Policy, Proposal, Vacancy, View
from duetto.policies.heuristics.candidates import DEPTH, by_arrival, in_passes, still_with_room
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME

_MOST_USERS = 100_000


@lru_cache(maxsize=2 * DEPTH)
def _without_memory(request: Request) -> Request:
    return structs.replace(request, memory=0)


class Easy(Policy):
    """Starts jobs in order of arrival, and computes the reservation from time limits."""

    def __init__(self, depth: int = DEPTH, default_runtime: float = DEFAULT_RUNTIME) -> None:
        self.depth = depth
        self.default_runtime = default_runtime
        self._spans: dict[int, tuple[float, float]] = {}  # by running job: its guessed end, and its latest
        self._reserved: tuple[int, int, Vacancy] | None = None  # job, layout, vacancy; kept until a job starts or ends

    def propose(self, view: View) -> Iterable[Proposal]:
        if len(view.waiting) == 1:  # the commonest case, and there is nothing to backfill
            job = next(view.waiting.by_arrival())
            sites = view.place(job)
            return (Proposal(job, sites),) if sites else ()
        return in_passes(view, by_arrival, self.depth, self._schedule)

    def _longest(self, job: Job, speed: float) -> float:
        """The limit or, without one, the estimate or the default."""
        if job.limit is not None:
            return job.limit
        return (self.default_runtime if job.estimate is None else job.estimate) / (speed or 1.0)

    def _guess(self, job: Job, speed: float) -> float:
        return job.limit or self._longest(job, speed)

    def _queue_order(self, jobs: list[Job], now: float) -> list[Job]:
        return jobs

    def _backfill_order(self, jobs: list[Job]) -> list[Job]:
        return jobs

    def started(self, run: Run, view: View) -> None:
        job, begins = run.job, run.started + run.setup
        speed = 1.0 if job.limit is not None else float(view.speeds(job)[list(run.sites)].min())
        begins += run.restart - run.used  # as if its earlier runs had come just before this one
        self._spans[job.id] = (begins + self._guess(job, speed), begins + self._longest(job, speed))
        self._reserved = None

    def limit_changed(self, run: Run, view: View) -> None:
        self.started(run, view)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self._spans.pop(run.job.id, None)
        self._reserved = None

    def _vacancy(self, job: Job, view: View) -> Vacancy | None:
        now, spans, reserved = view.now, self._spans, self._reserved
        if reserved and reserved[:2] == (job.id, view.layout_version) and spans and min(spans.values())[0] > now:
            return reserved[2]

        def expected_end(run: Run) -> float:
            guessed, latest = spans[run.job.id]
            return guessed if guessed > now else latest if latest > now else now

        return view.vacancy(job, expected_end)

    def _schedule(self, jobs: list[Job], with_room: list[Request], view: View) -> Iterator[Proposal]:
        may_fit, has_started = set(with_room), False
        rest = iter(self._queue_order(jobs, view.now))
        for job in rest:
            if job.request in may_fit and (sites := view.place(job)):
                has_started = True
                yield Proposal(job, sites)
                continue
            if has_started and not (may_fit := still_with_room(view, may_fit)):
                return
            # A job whose nodes are all away gets no reservation, and so holds nobody up.
            if vacancy := self._vacancy(job, view):
                later = [each for each in rest if each.request in may_fit]
                yield from self._backfill(self._backfill_order(later), may_fit, vacancy, view)
                self._reserved = (job.id, view.layout_version, vacancy)

    def _backfill(self, jobs: list[Job], may_fit: set[Request], vacancy: Vacancy, view: View) -> Iterator[Proposal]:
        now, start = view.now, vacancy.start
        # For each request without its memory: the least memory with which a long job has failed to find a place.
        blocked: dict[Request, int] = {}

        def ends_in_time(site: int) -> bool:
            speed = 1.0 if job.limit is not None else view.speeds(job).item(site)
            setup = 0.0 if job.request.bitstream is None else view.setup(job).item(site)
            return now + setup + self._guess(job, speed) <= start

        def allowed(site: int) -> bool:
            return ends_in_time(site) or vacancy.spares(job.request, site)

        for job in jobs:
            request = job.request
            if request not in may_fit:
                continue
            too_long = job.limit is not None and now + self._guess(job, 1.0) > start
            rest = _without_memory(request)
            if too_long and rest in blocked and request.memory >= blocked[rest]:
                continue
            if sites := view.place(job, allowed):
                for site in sites:
                    if not ends_in_time(site):
                        vacancy.take(request, site)
                yield Proposal(job, sites)
                if not (may_fit := still_with_room(view, may_fit)):
                    return
            elif too_long and not job.speeds and not view.restricted:
                blocked[rest] = request.memory


class Saf(Easy):
    """Smallest area first, from a guess of each job's run time: the mean of its user's last two."""

    def __init__(
        self, depth: int = DEPTH, default_runtime: float = DEFAULT_RUNTIME, patience: float = 200_000.0
    ) -> None:
        super().__init__(depth, default_runtime)
        self.patience = patience  # jobs that have waited longer go first
        self._guesses: dict[int, float] = {}  # by waiting job
        self._areas: dict[int, float] = {}
        self._recent: dict[str, list[float]] = {}  # run times, by user

    def propose(self, view: View) -> Iterable[Proposal]:
        return in_passes(view, by_arrival, self.depth, self._schedule_with_smallest)

    def _schedule_with_smallest(self, jobs: list[Job], with_room: list[Request], view: View) -> Iterator[Proposal]:
        if len(jobs) < len(view.waiting):  # These are the oldest jobs of a long backlog, so add its smallest.
            smallest = zip(view.waiting.by_rank(), jobs, strict=False)
            jobs = [job for _, job in sorted({job.id: job for pair in smallest for job in pair}.items())]
        return self._schedule(jobs, with_room, view)

    def rank(self, job: Job, view: View) -> float:
        recent = self._recent.get(job.user, ())
        guess = sum(recent) / 2 if len(recent) == 2 else self._longest(job, 1.0)
        self._guesses[job.id] = guess if job.limit is None else min(guess, job.limit)
        self._areas[job.id] = self._guesses[job.id] * job.request.amount * job.request.nodes
        return self._areas[job.id]

    def _guess(self, job: Job, speed: float) -> float:
        return self._guesses[job.id] if job.id in self._guesses else self._longest(job, speed)

    def _queue_order(self, jobs: list[Job], now: float) -> list[Job]:
        areas, patience = self._areas, self.patience
        return sorted(jobs, key=lambda job: -1.0 if now - job.submitted > patience else areas[job.id])

    def _backfill_order(self, jobs: list[Job]) -> list[Job]:
        return sorted(jobs, key=lambda job: self._guesses[job.id])  # ties keep the order of the queue

    def started(self, run: Run, view: View) -> None:
        super().started(run, view)
        self.withdrawn(run.job, view)

    def withdrawn(self, job: Job, view: View) -> None:
        self._guesses.pop(job.id, None)
        self._areas.pop(job.id, None)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        super().ended(run, outcome, view)
        if outcome in (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.TIMED_OUT) and not run.resumed:
            user = run.job.user
            self._recent[user] = [*self._recent.pop(user, ())[-1:], view.now - run.started - run.setup]
            if len(self._recent) > _MOST_USERS:
                del self._recent[next(iter(self._recent))]

    def memory(self) -> dict[str, Any]:
        return {"recent_runtimes": dict(self._recent)}

    def recall(self, memory: dict[str, Any]) -> None:
        self._recent.update(memory.get("recent_runtimes", {}))
