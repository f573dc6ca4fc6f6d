"""Shares one core between the queue's policy and the policy that places workflows' tasks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View


class Router(Policy):
    """Jobs whose requests have alternatives go to `task_policy`, and all others to `job_policy`.

    Both hear of every attempt. The one that has started a job less recently is asked first.
    """

    def __init__(self, job_policy: Policy) -> None:
        self.job_policy = job_policy
        self.task_policy: Policy | None = None  # until it is set, tasks wait
        self._waiting_tasks: set[int] = set()
        self._tasks_first = False

    def propose(self, view: View) -> Iterable[Proposal | StopProposal]:
        return self._ask_both(view) if self._waiting_tasks else self.job_policy.propose(view)

    def _ask_both(self, view: View) -> Iterator[Proposal | StopProposal]:
        for for_tasks in (self._tasks_first, not self._tasks_first):
            if for_tasks and self.task_policy:
                yield from self.task_policy.propose(view)
            elif not for_tasks:
                jobs = view.only(lambda request: not request.alternatives)
                if jobs.waiting or jobs.movable():
                    yield from self.job_policy.propose(jobs)

    @property
    def stops_jobs(self) -> bool:  # type: ignore[override]
        return self.job_policy.stops_jobs

    def revised_ranks(self, view: View) -> Iterable[tuple[int, float]]:
        return self.job_policy.revised_ranks(view)

    def explain(self, job: Job, view: View) -> str:
        policy = self.task_policy if job.request.alternatives else self.job_policy
        return policy.explain(job, view) if policy else ""

    def rank(self, job: Job, view: View) -> float:
        if not job.request.alternatives:
            return self.job_policy.rank(job, view)
        self._waiting_tasks.add(job.id)
        return self.task_policy.rank(job, view) if self.task_policy else math.inf

    def started(self, run: Run, view: View) -> None:
        self._tasks_first = run.job.id not in self._waiting_tasks
        self._waiting_tasks.discard(run.job.id)
        self.job_policy.started(run, view)
        if self.task_policy:
            self.task_policy.started(run, view)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self.job_policy.ended(run, outcome, view)
        if self.task_policy:
            self.task_policy.ended(run, outcome, view)

    def limit_changed(self, run: Run, view: View) -> None:
        self.job_policy.limit_changed(run, view)

    def withdrawn(self, job: Job, view: View) -> None:
        self._waiting_tasks.discard(job.id)
        if policy := self.task_policy if job.request.alternatives else self.job_policy:
            policy.withdrawn(job, view)

    def wake_at(self, view: View) -> float | None:
        times = (self.job_policy.wake_at(view), self.task_policy.wake_at(view) if self.task_policy else None)
        return min((time for time in times if time is not None and time > view.now), default=None)

    def memory(self) -> dict[str, Any]:
        return self.job_policy.memory()

    def recall(self, memory: dict[str, Any]) -> None:
        self.job_policy.recall(memory)
