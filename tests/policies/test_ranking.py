import random

import pytest

from duetto.platform.core.jobs import Job, Request
from duetto.policies.estimators.ranking import Ranking


class Queue:
    """Keeps the ranks that a `Ranking` gives, as the core does. A job's true rank is set by its name."""

    def __init__(self, window=0, **true):
        self.true, self.ranks, self.asked = true, {}, 0
        self.ranking = Ranking(self.rank_now, window)

    def rank_now(self, job, view):
        assert job.id in self.ranks
        self.asked += 1
        return self.true[job.name]

    def add(self, number, name, has_run=False, **details):
        job = Job(number, Request(), 0.0, name=name, **details)
        self.ranks[number] = None
        self.ranks[number] = self.ranking.add(job, None, has_run)
        return job

    def remove(self, job):
        self.ranking.remove(job)
        del self.ranks[job.id]

    def decide(self):
        revisions = self.ranking.revised(None)
        assert all(number in self.ranks for number, _ in revisions)
        self.ranks.update(revisions)
        return len(revisions)


@pytest.mark.parametrize("seed", range(5))
def test_like_jobs_never_pass_each_other_and_all_reach_their_new_rank(seed):
    rng, queue, jobs = random.Random(seed), Queue(a=1.0, b=1.0), []
    for number in range(900):
        jobs.append(queue.add(number, rng.choice("ab")))
        if rng.random() < 0.3:
            ended = jobs.pop(rng.randrange(len(jobs)))
            queue.remove(ended)
            queue.true[ended.name] = 2.0 ** rng.randrange(-3, 4)
            queue.ranking.learnt_from(ended)
            queue.decide()
            for name in "ab":
                ranks = [queue.ranks[job.id] for job in jobs if job.name == name]
                assert ranks == sorted(ranks)
    while queue.decide():
        pass
    assert queue.ranks == {job.id: queue.true[job.name] for job in jobs}


@pytest.mark.parametrize("alike", [True, False])
def test_the_work_of_one_decision_does_not_depend_on_the_backlog(alike):
    def work(waiting):
        queue = Queue(a=1.0)
        jobs = [queue.add(number, "a", estimate=1 if alike else number) for number in range(waiting)]
        queue.true["a"], queue.asked = 5.0, 0
        queue.ranking.learnt_from(jobs[0])
        return queue.decide(), queue.asked

    assert work(100) == work(5000) > (0, 0)


def test_nothing_is_revised_for_a_small_change_or_until_the_backlog_outgrows_the_window():
    queue = Queue(window=2, a=1.0)
    job, _ = queue.add(1, "a"), queue.add(2, "a")
    queue.true["a"] = 3.0
    queue.ranking.learnt_from(job)
    assert queue.decide() == 0
    queue.add(3, "a")
    assert queue.decide() == 3
    queue.true["a"] = 3.1
    queue.ranking.learnt_from(job)
    assert queue.decide() == 0


def test_a_job_that_has_run_gets_its_own_rank():
    queue = Queue(a=1.0)
    queue.add(1, "a")
    queue.true["a"] = 0.5
    queue.add(2, "a")
    queue.add(3, "a", has_run=True)
    assert queue.ranks == {1: 1.0, 2: 1.0, 3: 0.5}
