"""What training rests on: the served networks equal the trained ones, and the gradient points the right way."""

from collections import Counter

import numpy as np
import pytest
import torch

from duetto.platform.core.jobs import Job, Request
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Node, Topology
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.dual.inputs import JOB_INPUTS
from duetto.policies.dual.network import NetworkSize, random_weights
from duetto.policies.dual.policy import AgentsPolicy
from duetto.policies.dual.training import AgentsTask
from duetto.policies.objective import Objective
from duetto.policies.training.batches import Batch, join
from duetto.policies.training.learner import load_weights
from duetto.policies.training.returns import CostCurve, same_arrival_advantages, same_arrival_gae

MIXED = {
    "nodes": [
        {"name": model, "cpus": 8, "devices": [{"kind": "gpu", "model": model, "count": 2, "speed": speed}]}
        for model, speed in (("a", 1), ("b", 0.4))
    ]
}


def judged(task, weights, seeds):
    network = task.network()
    load_weights(network, weights)
    batch = Batch.of(join([task.collect(weights, seed) for seed in seeds], 10**9), torch.device("cpu"))
    return network, batch, network(batch.inputs)


@pytest.mark.parametrize("attention", [True, False])
def test_torch_gives_each_decision_the_probability_with_which_it_was_sampled(attention):
    task = AgentsTask(MIXED, Sessions(jobs=30, load=3, resumable=0.5), network={"attention": attention})
    weights = {name: 3 * array for name, array in random_weights(task.size.shapes(), 0).items()}
    _, batch, judgement = judged(task, weights, [5, 6])
    counted = batch.weight > 0
    assert counted[..., 0].sum() > 100 and counted[..., 1].sum() > 30
    assert judgement.log_prob[counted].detach().numpy() == pytest.approx(batch.log_prob[counted].numpy(), abs=2e-3)


def test_orders_are_sampled_as_often_as_their_recorded_probability_says():
    weights = {name: 0 * array for name, array in random_weights(NetworkSize().shapes(), 0).items()}
    weights["ordering_skip"][JOB_INPUTS.index("its time left")] = -20
    trace = [TraceJob(Job(n, Request(), 0, estimate=time), time, str(n)) for n, time in enumerate((10, 30), 1)]
    firsts, probabilities = Counter(), {}
    for seed in range(400):
        policy = AgentsPolicy(weights, Objective())
        recording = policy.agents.explore(seed, 1.0)
        first = min(simulate(trace, Topology((Node("n"),)), policy).schedule(), key=lambda row: row.start).id
        firsts[first] += 1
        probabilities[first] = np.exp(recording.decisions[0])
    assert probabilities == pytest.approx({"1": 0.75, "2": 0.25}, abs=1e-3)
    assert firsts["1"] / 400 == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("resumable", [0, 1])
def test_the_gradient_from_random_weights_favours_short_jobs(resumable):
    workload = Sessions(jobs=30, load=6, kinds={"gpu": 1}, told="exact", resumable=resumable, users=1)
    task = AgentsTask(MIXED, workload)
    network, batch, judgement = judged(task, random_weights(task.size.shapes(), 1), range(8))
    batch.mean(judgement.log_prob * batch.advantage).backward()
    length = JOB_INPUTS.index("the time that it has still to run" if resumable else "its time left")
    assert network.ordering_skip.grad[length] < 0


def test_agents_that_are_trained_separately_each_learn_only_from_their_own_episodes():
    task = AgentsTask(MIXED, Sessions(jobs=20, load=3), jointly=False)
    weights = random_weights(task.size.shapes(), 0)
    counted = [task.collect(weights, seed).weight.any(axis=(0, 1)).tolist() for seed in (2, 3)]
    assert counted == [[True, False], [False, True]]


def test_a_decision_is_judged_against_the_other_plays_at_the_same_time():
    slow, quick = CostCurve.of_spans([0, 0], [10, 20], [1, 1]), CostCurve.of_spans([0, 0], [10, 15], [1, 1])
    of_slow, of_quick = same_arrival_advantages([slow, quick], [np.array([0.0, 17.0]), np.array([12.0])])
    assert (of_slow.tolist(), of_quick.tolist()) == ([-5, -3], [5])


def test_a_surprise_that_all_plays_share_is_nobodys_doing():
    times, shared = np.arange(4.0), np.array([0, 100, 100, 100.0])
    plays = [CostCurve(times, shared + own * (times == 3)) for own in (2, 0)]
    costly, cheap = same_arrival_gae(plays, 0.5)
    assert costly == pytest.approx([-0.5, -1, -2], abs=0.1) and cheap == pytest.approx([0.5, 1, 2], abs=0.1)
