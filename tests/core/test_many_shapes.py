"""No user's backlog, however varied, makes the work for one event grow or keeps others from free room."""

import random
from collections import Counter

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core.cluster import Cluster
from duetto.platform.core.policy import Policy, Proposal
from duetto.policies.heuristics.greedy import Fifo
from tests.core.rig import GIB, Rig, node
from tests.core.test_invariants import NODES, SHAPES, disturb, end_one


class FirstWithRoom(Policy):
    def propose(self, view):
        while (jobs := view.waiting_with_room(1)) and (sites := view.place(jobs[0])):
            yield Proposal(jobs[0], sites)


class Checking(Policy):
    """Compares the index with trying every job, and starts some jobs so that others keep their room."""

    def __init__(self):
        self.rng = random.Random(0)

    def rank(self, job, view):
        return self.rng.choice([0, 1, self.rng.random(), float("inf")])

    def propose(self, view):
        while True:
            nodes = {
                request: {view.sites[site].node.name for site in view.has_room(request).nonzero()[0]}
                for request in view.waiting.shapes()
            }
            expected = [job for job in view.waiting.by_rank() if len(nodes[job.request]) >= job.request.nodes]
            assert view.waiting_with_room(5) == expected[:5]
            assert list(view.shapes_with_room()) == list(dict.fromkeys(job.request for job in expected))
            if not expected or self.rng.random() < 0.2 or not (sites := view.place(job := self.rng.choice(expected))):
                return
            yield Proposal(job, sites)


@pytest.mark.parametrize(
    ("seed", "rules"),
    list(enumerate([{}, {"fair_share": {}}, {"quotas": {"ann": {"gpus": 3, "borrow": {"gpus": 2}}}}])),
)
def test_the_index_finds_exactly_the_jobs_that_have_room(seed, rules):
    rng = random.Random(seed)
    rig = Rig(*NODES, *(node(f"more-{n}", cpus=2, gpus=1, memory=GIB) for n in range(8)), policy=Checking, **rules)
    for _ in range(40):
        while rig.core.pending < 120:
            shape = {"memory": rng.randrange(30) * GIB // 30} | rng.choice(SHAPES)
            rig.submit(decide=False, user=rng.choice(["ann", "bo"]), priority=rng.randrange(2), **shape)
        rng.choice([end_one, end_one, end_one, disturb])(rig, rng)


@pytest.mark.parametrize("rules", [{}, {"fair_share": {}, "ageing": {}}, {"quotas": {"ann": {"memory": "10GiB"}}}])
@pytest.mark.parametrize("varied", ["memory", "gpu_memory", "hosts"])
def test_shapes_without_room_are_not_tried_again(monkeypatch, rules, varied):
    names = [f"n{number}" for number in range(12)]
    nodes = [node(name, gpus=1, gpu_memory=8 * GIB, memory=8 * GIB) for name in names]
    rig = Rig(*nodes, policy=FirstWithRoom, **rules)
    for number in range(1, 801):
        hosts = tuple(name for bit, name in enumerate(names) if number >> bit & 1 or bit == 11)
        rig.submit(decide=False, user="ann", gpus=1, **{varied: hosts if varied == "hosts" else number * 10**7})
    rig.submit(user="bo", gpus=1)
    calls, any_room = Counter(), Cluster.any_room
    monkeypatch.setattr(Cluster, "any_room", lambda *arguments: calls.update("x") or any_room(*arguments))
    for _ in range(10):
        rig.submit(user="ann", gpus=1, memory=GIB + rig.last_id)
        rig.finish(rig.running()[0])
    assert len(rig.running()) >= 10 and calls["x"] < 400


@pytest.mark.parametrize("blocked", [{"gpus": 1}, {"nodes": 2}, {"speeds": (("k80", 0.0),), "gpus": 0.5}])
def test_blocked_jobs_at_many_priorities_do_not_keep_a_job_off_an_empty_node(blocked):
    spare = {"gpus": 1, "model": "k80"} if "speeds" in blocked else {}
    rig = Rig(node("busy", gpus=1, memory=GIB), node("empty", memory=GIB, **spare), policy=Fifo)
    rig.submit(gpus=1, cpus=4, hosts=("busy",))
    for priority in range(1, 71):
        for shape in range(33):
            rig.submit(decide=False, priority=priority, memory=shape + 1, **blocked)
    assert rig.submit() in rig.running()


def test_room_on_a_node_that_joins_is_found():
    rig = Rig(node("a", cpus=1, memory=GIB), policy=FirstWithRoom)
    for memory in range(1, 100):
        rig.submit(memory=memory)
    rig.send(ev.NodeJoined(0, node("b", cpus=2)))
    assert rig.running() == [1, 2, 3]


def test_shapes_that_rank_in_falling_order_of_size_are_not_tried_one_by_one(monkeypatch):
    rig = Rig(node(memory=4 * GIB), policy=FirstWithRoom)
    rig.submit(memory=3 * GIB)
    for less in range(1500):
        rig.submit(decide=False, memory=2 * GIB - less)
    calls, any_room = Counter(), Cluster.any_room
    monkeypatch.setattr(Cluster, "any_room", lambda *arguments: calls.update("x") or any_room(*arguments))
    assert rig.submit(memory=GIB) in rig.running() and calls["x"] < 100
