"""What a job may ask for, and what it is given."""

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core.jobs import JobState, Outcome
from duetto.platform.core.policy import Proposal
from duetto.platform.core.reasons import Reason
from duetto.platform.errors import InputError
from duetto.policies.heuristics.backfilling import Easy
from duetto.policies.heuristics.greedy import Fifo
from duetto.policies.heuristics.planner import Planner
from tests.core.rig import GIB, Rig, job, node

FPGAS = [{"kind": "fpga", "model": "u280", "count": 2, "reconfiguration": 5}]


def test_models_labels_and_gpu_memory_choose_the_node():
    rig = Rig(
        node("fast", gpus=4, speed=2, gpu_memory=16 * GIB),
        node("old", gpus=4, model="k80", labels={"disk": "ssd"}, gpu_memory=12 * GIB),
        node("large", gpus=4, model="a40", gpu_memory=48 * GIB),
    )
    assert rig.where(rig.submit(gpus=1)) == ["fast"]
    assert rig.where(rig.submit(gpus=1, models=("k80",))) == ["old"]
    assert rig.where(rig.submit(gpus=1, labels=(("disk", "ssd"),))) == ["old"]
    assert rig.where(rig.submit(gpus=1, gpu_memory=20 * GIB)) == ["large"]
    assert rig.where(rig.submit(gpus=1, speeds=(("v100", 0.0), ("a40", 3.0)))) == ["large"]


def test_parts_go_to_the_tightest_gpu_and_leave_others_whole():
    rig = Rig(node(cpus=16, gpus=3))
    parts = [rig.share(rig.submit(gpus=part)).gpus for part in (0.5, 0.7, 0.3, 0.5)]
    assert parts == [(0,), (1,), (1,), (0,)]
    assert rig.share(rig.submit(gpus=1)).gpus == (2,)


def test_parts_of_a_gpu_never_add_up_to_more_than_its_memory():
    rig = Rig(node(gpus=1, gpu_memory=16 * GIB))
    first, _, third = (rig.submit(gpus=0.1, gpu_memory=size * GIB) for size in (10, 10, 6))
    assert rig.running() == [first, third]


def test_a_preferred_device_is_taken_if_it_is_free():
    rig = Rig(node(gpus=3))
    assert [rig.share(rig.submit(gpus=1, device=2)).gpus for _ in range(2)] == [(2,), (0,)]


@pytest.mark.parametrize("policy", [Fifo, Planner, Easy])
def test_a_loaded_bitstream_is_reused_and_costs_nothing(policy):
    rig = Rig(node("a", devices=FPGAS), node("b", devices=FPGAS), policy=policy)
    rig.send(ev.NodeJoined(0, rig.nodes["b"], bitstreams=("x", "y")))
    reused, fresh = rig.submit(fpgas=1, bitstream="y"), rig.submit(fpgas=1, bitstream="z", hosts=("a",))
    assert (rig.where(reused), rig.share(reused).fpgas, rig.records[reused].run.setup) == (["b"], (1,), 0)
    assert rig.records[fresh].run.setup == 5
    rig.finish(fresh)
    assert rig.share(rig.submit(fpgas=1, bitstream="w", hosts=("a",))).fpgas == (1,), (
        "an empty FPGA is overwritten first"
    )


@pytest.mark.parametrize("policy", [Fifo, Planner, Easy])
def test_a_gang_gets_all_its_nodes_or_none_and_stays_in_one_rack(policy):
    racks = ["r0", "r1", "r2", "r2", "r1", "r1"]
    rig = Rig(*(node(f"n{n}", gpus=2, rack=rack) for n, rack in enumerate(racks)), policy=policy)
    pair = rig.submit(gpus=2, nodes=2)
    assert rig.where(pair) == ["n2", "n3"]
    five = rig.submit(gpus=2, nodes=5)
    assert rig.running() == [pair]
    rig.finish(pair)
    assert len(rig.where(five)) == 5


def test_one_members_failure_stops_the_rest_and_the_devices_wait_for_them():
    rig = Rig(node("a", cpus=1), node("b", cpus=1), node("c", cpus=1))
    gang, following = rig.submit(nodes=3), rig.submit()
    assert rig.finish(gang, node="c") == []
    assert rig.finish(gang, Outcome.FAILED, node="a", exit_code=3) == [ev.Stop(gang, 1, ("b",), Outcome.FAILED)]
    assert rig.finish(gang, Outcome.FAILED, node="a") == [], "a repeated report is ignored"
    commands = rig.finish(gang, Outcome.CANCELLED, node="b", exit_code=143)
    assert ev.Ended(gang, 0, JobState.FAILED, 3) in commands and rig.running() == [following]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cpus": 9}, "asks for 9 CPUs, but no node has more than 8 CPUs"),
        ({"memory": 64 * GIB}, "64 GiB of memory, but no node has more than 32 GiB"),
        ({"gpus": 3}, "asks for 3 GPUs, but no node has more than 2 of one model"),
        ({"gpus": 1, "cpus": 6}, "no node with such GPUs has more than 4 CPUs"),
        ({"fpgas": 1}, "asks for 1 FPGA, but no node has any"),
        ({"gpus": 1, "models": ("v100", "h100")}, "unknown GPU model 'h100'; the cluster has: v100"),
        ({"gpus": 1, "gpu_memory": 20 * GIB}, "20 GiB of GPU memory, but no GPU that it may use has more than 16 GiB"),
        ({"gpus": 1.5}, "whole GPUs or a part of one"),
        ({"labels": (("zone", "b"),)}, "no node has the label zone=b; the cluster has: zone=a"),
        ({"labels": (("zone", "a"),), "gpus": 1}, "no node that it may use has any"),
        ({"hosts": ("x",)}, "unknown node 'x'"),
        ({"nodes": 3}, "asks for 3 nodes, but only 2 could hold it"),
        ({"cpus": 8, "memory": 20 * GIB}, "no single node has 8 CPUs, 20 GiB of memory together"),
        ({"gpus": 1, "speeds": (("v100", 0.0),)}, r"speed is 0 on every model that could hold it \(v100\)"),
        ({"after": [77]}, "depends on job 77, which does not exist"),
        ({"user": "ann", "gpus": 2}, "asks for 2 GPUs, but the quota 'ann' allows at most 1 GPU"),
        ({"cpus": 0}, "must ask for some"),
        ({"memory": -1}, "negative"),
        ({"memory": 10**30}, "of memory, but no node"),
        ({"nodes": 0}, "at least one node"),
        ({"limit": float("nan")}, "time limit"),
        ({"bitstream": "x"}, "asks for no FPGA"),
    ],
)
def test_a_job_that_could_never_run_is_refused_by_name(fields, message):
    gpu = node("g", cpus=4, gpus=2, gpu_memory=16 * GIB, memory=32 * GIB)
    rig = Rig(gpu, node("c", cpus=8, memory=16 * GIB, labels={"zone": "a"}), quotas={"ann": {"gpus": 1}})
    with pytest.raises(InputError, match=message):
        rig.submit(**fields)


def test_a_refused_proposal_says_why_and_changes_nothing():
    rig = Rig(node(cpus=2, gpus=1))
    holder = rig.submit(gpus=1)
    blocked, low, small = (rig.submit(decide=False, **f) for f in ({"gpus": 1}, {"priority": -1}, {}))
    tiers = rig.core.tiers()
    view = next(tiers)
    cpu, gpu = 0, 1
    for proposed, sites, reason in [
        (job(holder), (cpu,), Reason.NOT_WAITING),
        (job(low), (cpu,), Reason.PRIORITY),
        (job(blocked, gpus=0), (gpu,), Reason.RESOURCES),  # the policy's own copy of a job does not count
        (job(small), (gpu,), Reason.BAD_SITES),
        (job(small), (cpu, cpu), Reason.BAD_SITES),
        (job(small), (-2,), Reason.BAD_SITES),
    ]:
        assert rig.core.start(Proposal(proposed, sites)) is reason
    assert rig.core.commands() == [] and view.free.tolist() == [1000, 0]
    assert rig.core.start(Proposal(job(small), (cpu,))) is None


def test_many_nodes_place_as_a_few_do():
    """Small clusters take a path without arrays."""

    def placements(extra):
        rig = Rig(*(node(f"n{n}", cpus=8, gpus=4, speed=2 + n % 2) for n in range(4)), *extra)
        return [rig.share(rig.submit(gpus=gpus)) for gpus in (2, 3, 1, 0.5, 2, 4, 0.25, 1)]

    assert placements([]) == placements([node(f"slow{n}", gpus=4, model="k80") for n in range(40)])
