"""What `dual` and `priced` have in common: they forecast, hold jobs for better devices, and never see the future."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from duetto.platform.core.core import Core
from duetto.platform.core.events import NodeJoined, Submitted, Tick
from duetto.platform.core.jobs import Job, Request
from duetto.platform.simulation.simulator import Simulation, simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.platform.workloads.varied import gpu_cluster
from duetto.policies.dual.policy import WINDOW, DualPolicy
from duetto.policies.priced.policy import Priced
from tests.support.traces import GPU, gpu_node, known, starts

pytestmark = pytest.mark.parametrize("policy", [DualPolicy, Priced])


def test_the_future_changes_no_earlier_decision(policy):
    topology, trace = gpu_cluster(3, 120)
    moment = trace[70].job.submitted
    records = simulate(trace, topology, policy()).records
    unfinished = {record.id for record in records if record.end >= moment}
    changed = [
        replace(each, runtime=3 * each.runtime) if each.id in unfinished else each
        for each in trace
        if each.job.submitted < moment or each.job.id % 2
    ]
    before, after = starts(trace, topology, policy()), starts(changed, topology, policy())
    early = {job: start for job, start in before.items() if start[1] < moment}
    assert len(early) > 20
    assert early == {job: start for job, start in after.items() if start[1] < moment}
    assert any(before[job] != start for job, start in after.items())


def test_a_hidden_speed_changes_nothing_until_a_job_there_should_have_ended(policy):
    nodes = (gpu_node("a", gpus=4), gpu_node("b", gpus=4))
    trace = known(*((200.0 * n, 3000 + 50 * n, GPU) for n in range(80)))
    before = starts(trace, Topology(nodes), policy())
    after = starts(trace, Topology((nodes[0], replace(nodes[1], hidden_speed=0.3))), policy())
    knowable = min(start + trace[int(job) - 1].runtime for job, (node, start) in before.items() if node == "b")
    early = {job: start for job, start in before.items() if start[1] < knowable}
    assert len(early) >= 8
    assert early == {job: start for job, start in after.items() if start[1] < knowable}
    assert before != after


def test_a_job_is_held_for_a_better_device_but_not_when_that_is_far_off(policy):
    topology = Topology((gpu_node("fast"), gpu_node("slow", 0.2)))
    assert starts(known((0, 1000, GPU), (900, 1000, GPU)), topology, policy())["2"] == ("fast", 1000)
    assert starts(known((0, 100_000, GPU), (900, 1000, GPU)), topology, policy())["2"] == ("slow", 900)


def test_a_held_job_gives_up_on_a_device_that_stays_busy(policy):
    trace = known((0, 1000, GPU), (900, 1000, GPU))
    trace[0].runtime = 1e7
    node, start = starts(trace, Topology((gpu_node("fast"), gpu_node("slow", 0.2))), policy())["2"]
    assert node == "slow"
    assert start < 30_000


@pytest.mark.parametrize("told", [{}, {"limit": 7200}, {"estimate": 7200}])
def test_jobs_typed_one_after_another_start_at_once_while_there_is_room(policy, told):
    core = Core(policy())
    core.step([NodeJoined(0, gpu_node("box", gpus=4))])
    for number in range(1, 5):
        core.step([Submitted(number, Job(number, GPU, number, **told))])
        assert number in core.running


def test_a_long_backlog_of_one_kind_hides_no_job_of_another(policy):
    core = Core(policy())
    core.step([NodeJoined(0, gpu_node("box"))])
    core.step([Submitted(0, Job(n, GPU, 0, estimate=10)) for n in range(1, 300)])
    core.step([Submitted(1, Job(300, Request(), 1, estimate=1e6))])
    core.step([Tick(2)])
    assert 300 in core.running


@pytest.mark.parametrize("name", ["", "train"])
def test_a_burst_that_follows_one_long_run_is_not_left_behind_its_later_like(policy, name):
    """The burst arrives when the only precedent is long, and the later jobs when the precedents are short."""
    burst, later = [(10_001, 10)] * 2 * WINDOW, [(10_300, 10)] * 2 * WINDOW
    trace = [
        TraceJob(Job(number, GPU, submit, name=name), runtime, str(number))
        for number, (submit, runtime) in enumerate([(0, 10_000), *burst, *later], 1)
    ]
    placed = starts(trace, Topology((gpu_node("a"),)), policy())
    began = [placed[each.id][1] for each in trace]
    assert np.mean(began[1 : 1 + len(burst)]) < np.mean(began[1 + len(burst) :])


def test_what_it_has_learnt_survives_a_restart(policy):
    topology, trace = gpu_cluster(2, 60)
    taught, restarted = policy(), policy()
    simulate(trace, topology, taught)
    memory = json.loads(json.dumps(taught.memory(), allow_nan=False))
    restarted.recall(memory)
    assert restarted.memory() == taught.memory() != policy().memory()
    assert Simulation(trace, topology, restarted).advance()
