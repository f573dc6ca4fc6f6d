"""What every policy must get right on a lightly loaded cluster, under the rules that the service has by default."""

import random

import pytest
from msgspec.structs import replace

from duetto.config import compose
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.formats.topologies import load_topology
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.policies.loading import build_policy

POLICIES = ["fifo", "sjf", "easy", "saf", "fgd", "planner", "priced", "srpt", "las", "market", "dual"]
# By its published definition, `saf` orders jobs by a guess that is fixed on arrival, which can differ for equal jobs.
IN_ORDER = [name for name in POLICIES if name != "saf"]
HOUR = 3600.0
CPU, GPU = Request(), Request(milligpus=1000)


def job(submitted, runtime, request=CPU, **details):
    return submitted, runtime, request, details


def run(policy, nodes, jobs):
    """The records of the jobs, in the order given."""
    trace = [
        TraceJob(Job(number, request, submitted, **details), runtime, str(number))
        for number, (submitted, runtime, request, details) in enumerate(jobs, 1)
    ]
    built = build_policy(compose("simulate", policy=policy)["policy"])
    result = simulate(trace, Topology(tuple(nodes)), built, replace(LIVE_RULES, lanes=NO_RULES.lanes))
    assert len(result.records) == len(jobs)
    return result.records


def gpu_node(name, gpus=1, speed=1.0, model=None, **node):
    return Node(name, cpus=16, devices=(DeviceGroup("gpu", model or name, gpus, speed),), **node)


def nodes_of(record):
    return sorted(share.node for share in record.runs[0].run.shares)


@pytest.mark.parametrize("policy", IN_ORDER)
@pytest.mark.parametrize("told", [{}, {"limit": 600}, {"estimate": 7}])
def test_identical_jobs_behind_a_busy_node_start_in_order(policy, told):
    sweep = [job(1 + number, 6, user="ann", name="step", **told) for number in range(12)]
    records = run(policy, [Node("box")], [job(0, 40, user="ann", name="setup"), *sweep])
    starts = [record.start for record in records]
    assert starts == sorted(starts)


@pytest.mark.parametrize("policy", IN_ORDER)
@pytest.mark.parametrize("seed", range(2))
def test_identical_jobs_start_in_order_on_mixed_gpus_while_their_forecast_moves(policy, seed):
    """A planner may book the earlier job on a fast GPU for later, and the next on a slow one for now."""
    rng = random.Random(seed)
    kinds = [
        (GPU, {"user": "ann", "name": "sweep"}),
        (GPU, {"user": "bo", "name": "tune", "estimate": 900}),
        (Request(milligpus=2000), {"user": "bo", "name": "train", "limit": 9000}),
    ]
    chosen = [rng.choice(kinds) for _ in range(150)]
    jobs = [job(60.0 * n, rng.choice([20, 900, 2000]), request, **told) for n, (request, told) in enumerate(chosen)]
    records = run(policy, [gpu_node("fast", 2, 2.5), gpu_node("slow", 2)], jobs)
    for _, details in kinds:
        starts = [record.start for record in records if record.job.name == details["name"]]
        assert starts == sorted(starts), details["name"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("told", ["limit", "estimate"])
@pytest.mark.parametrize("width", [1, 2])
def test_no_job_waits_while_an_identical_node_is_idle(policy, told, width):
    """The first job ends at once and the second takes long, which makes their nodes look different."""
    gang = Request(nodes=width)
    lengths = [(0, 5), (0, 30 * HOUR), (31 * HOUR, 15 * HOUR), (31 * HOUR, 15 * HOUR)]
    jobs = [job(*each, gang, user=f"u{n}", name=f"p{n}", **{told: 36 * HOUR}) for n, each in enumerate(lengths)]
    records = run(policy, [Node("twin", count=2 * width)], jobs)
    assert [record.start for record in records] == [0, 0, 31 * HOUR, 31 * HOUR]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("count", [2, 70])
def test_a_node_that_is_known_to_be_slow_is_still_used_when_its_twins_are_busy(policy, count):
    """With 70 nodes of each kind, `priced` books by model."""
    sound, slow = (gpu_node(name, model="v100", count=count) for name in ("sound", "slow"))
    waves = [job(10 * HOUR * wave, HOUR, GPU, estimate=HOUR) for wave in range(3) for _ in range(2 * count)]
    records = run(policy, [sound, replace(slow, hidden_speed=0.2)], waves)
    assert max(record.start - record.job.submitted for record in records) < 10


@pytest.mark.parametrize("policy", POLICIES)
def test_cpu_jobs_take_the_nodes_with_the_fewest_accelerators_for_each_cpu(policy):
    cloud = load_topology("cloud").nodes
    records = run(policy, cloud, [job(number, HOUR, Request(millicpus=62_000)) for number in range(3)])
    assert [nodes_of(record)[0].split("-")[0] for record in records] == ["cpu", "cpu", "a100"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_cpu_gang_takes_the_nodes_without_accelerators(policy):
    [gang] = run(policy, load_topology("cloud").nodes, [job(0, HOUR, Request(nodes=2, millicpus=30_000))])
    assert nodes_of(gang) == ["cpu-0", "cpu-1"]


@pytest.mark.parametrize("policy", POLICIES)
def test_cpu_jobs_keep_off_a_gpu_node_that_is_fuller_or_has_seemed_faster(policy):
    nodes = [gpu_node("gpu", 4), Node("plain", cpus=16)]
    on_gpu_node = [job(0, 60, GPU, estimate=HOUR), job(0, 9 * HOUR, GPU, estimate=HOUR * 20)]
    later = [job(HOUR + number, HOUR, Request(millicpus=4000), estimate=HOUR) for number in range(4)]
    records = run(policy, nodes, [*on_gpu_node, *later])
    assert [nodes_of(record) for record in records[2:]] == [["plain"]] * 4


@pytest.mark.parametrize("policy", ["planner", "priced", "dual"])
@pytest.mark.parametrize("told", [{}, {"limit": 24 * HOUR}])
def test_jobs_far_shorter_than_assumed_do_not_make_the_first_node_used_look_fast(policy, told):
    rng = random.Random(0)
    jobs = [job(time, rng.uniform(20, 60), GPU, name="train", **told) for time in (0, *range(100, 340, 10))]
    nodes = [gpu_node("a", 2, 1.2), gpu_node("b", 2, 1.1), gpu_node("c", 2)]

    def total_jct(name):
        return sum(record.end - record.job.submitted for record in run(name, nodes, jobs))

    assert total_jct(policy) < 1.1 * total_jct("fifo")
