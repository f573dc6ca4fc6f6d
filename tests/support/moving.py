"""A policy for tests of stops, which moves jobs at moments that the jobs themselves decide."""

from duetto.policies.heuristics.greedy import Fifo
from duetto.policy import StopProposal


class Moving(Fifo):
    """Moves a job to another node once its present run has done `step` of its work."""

    stops_jobs = True

    def __init__(self, step=0.3):
        super().__init__()
        self._step, self._done_at_start = step, {}

    def started(self, run, view):
        super().started(run, view)
        self._done_at_start[run.job.id] = view.progress(run.job).done or 0

    def propose(self, view):
        yield from super().propose(view)
        for run in [view.running[job] for job in view.movable()]:
            if (view.progress(run.job).done or 0) >= self._done_at_start[run.job.id] + self._step:
                sites = view.place(run.job, lambda site, own=run.sites: site not in own)
                if sites:
                    yield StopProposal(run.job, sites, (run.job.id,))

    def wake_at(self, view):
        return view.now + 0.1 if view.running else None
