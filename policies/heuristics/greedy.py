"""Baselines that start every job that fits, on the free node where it is fastest."""

from collections.abc import Iterable, Iterator

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.policies.heuristics.candidates import DEPTH, by_rank, in_passes
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME, told_runtime


class Fifo(Policy):
    """Starts jobs in order of arrival."""

    def __init__(self, depth: int = DEPTH) -> None:
        self.depth = depth

    def propose(self, view: View) -> Iterable[Proposal]:
        return in_passes(view, by_rank, self.depth, self._start_all)

    def _start_all(self, jobs: list[Job], with_room: list[Request], view: View) -> Iterator[Proposal]:
        may_fit = set(with_room)
        for job in jobs:
            if job.request not in may_fit:
                continue
            if proposal := self._place(job, view):
                yield proposal
            elif not view.any_room(job.request):
                may_fit.remove(job.request)
                if not may_fit:
                    return

    def _place(self, job: Job, view: View) -> Proposal | None:
        sites = view.place(job)
        return Proposal(job, sites) if sites else None


class Sjf(Fifo):
    """Starts jobs in order of their shortest expected time on any node."""

    def __init__(self, depth: int = DEPTH, default_runtime: float = DEFAULT_RUNTIME) -> None:
        super().__init__(depth)
        self.default_runtime = default_runtime

    def rank(self, job: Job, view: View) -> float:
        fastest = float(view.speeds(job).max(initial=0.0))
        return told_runtime(job, self.default_runtime) / (fastest or 1.0)
