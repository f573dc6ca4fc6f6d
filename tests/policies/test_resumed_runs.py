"""A baseline stops no job, but may take over from a policy that did."""

import pytest

from duetto.config import compose
from duetto.platform.core.core import Core
from duetto.platform.core.events import NodeJoined
from duetto.platform.core.jobs import Job, Outcome, Request, Run, Share
from duetto.platform.topology import Node
from duetto.policies.loading import build_policy


@pytest.mark.parametrize("name", ["planner", "saf", "priced"])
@pytest.mark.parametrize(
    ("outcome", "resumed", "learns"),
    [(Outcome.SUCCEEDED, False, True), (Outcome.SUCCEEDED, True, False), (Outcome.STOPPED, False, False)],
)
def test_only_a_whole_run_teaches_a_jobs_length(name, outcome, resumed, learns):
    policy = build_policy(compose("simulate", policy=name)["policy"])
    core = Core(policy)
    core.step([NodeJoined(1000, Node("box"))])
    job = Job(1, Request(), 0, user="ann", name="train", estimate=5000, resumable=True)
    run = Run(job, 1 + resumed, 900, (0,), (Share("box", "cpu"),), resumed=resumed, used=4000 * resumed)
    policy.started(run, core.view)
    before = repr(policy.memory())
    policy.ended(run, outcome, core.view)
    assert (repr(policy.memory()) != before) == learns
