"""A policy that stops and moves jobs far more often than a real one would, so that faults happen during stops."""

from collections.abc import Iterator
from random import Random

from duetto.policies.heuristics.greedy import Fifo
from duetto.policy import Proposal, StopProposal, View


class RandomStops(Fifo):
    stops_jobs = True

    def __init__(self, chance: Random | None = None) -> None:
        super().__init__()
        self._chance = chance or Random(0)

    def propose(self, view: View) -> Iterator[Proposal | StopProposal]:
        yield from super().propose(view)
        for run in [view.running[job] for job in (*view.movable(), *view.displaceable())]:
            if self._chance.random() < 0.3:
                waiting = next(view.waiting.by_arrival(), None)
                elsewhere = view.place(run.job, lambda site, own=run.sites: site not in own)
                job, sites = (waiting, run.sites) if waiting else (run.job, elsewhere or run.sites)
                if not view.refusal(proposal := StopProposal(job, sites, (run.job.id,))):
                    yield proposal

    def wake_at(self, view: View) -> float | None:
        return view.now + 0.5 if view.running else None
