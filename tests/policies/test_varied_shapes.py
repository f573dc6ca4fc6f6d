"""Real logs give nearly every job its own amount of memory, so a long backlog has as many shapes as jobs."""

import pytest

from duetto.config import compose
from duetto.platform.core.core import Core
from duetto.platform.core.events import Finished, NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Outcome, Request
from duetto.platform.core.machines import Room
from duetto.platform.topology import Node
from duetto.policies.heuristics.timeline import Timeline
from duetto.policies.loading import build_policy

GIB = 2**30


@pytest.mark.parametrize("name", ["fifo", "sjf", "easy", "saf", "planner", "priced"])
def test_jobs_that_lack_memory_cost_a_decision_nothing_and_hide_no_job_that_fits(name, monkeypatch):
    calls = []
    for owner, method in ((Room, "holds"), (Timeline, "ready")):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments, call=original: calls.append(1) or call(*arguments))

    def work(backlog):
        core = Core(build_policy(compose("simulate", policy=name)["policy"]))
        large = (Job(n, Request(memory=40 * GIB + n), 0, limit=1000) for n in range(1, backlog))
        core.step([NodeJoined(0, Node("box", cpus=8, memory=64 * GIB)), *(Submitted(0, job) for job in large)])
        [running] = core.running
        core.step([Finished(1, running, 1, Outcome.SUCCEEDED)])
        calls.clear()
        core.step([Submitted(2, Job(backlog, Request(millicpus=4000, memory=GIB), 2, limit=900))])
        assert backlog in core.running
        return len(calls)

    assert work(200) == work(800)
