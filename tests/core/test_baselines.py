"""The baselines follow their rules, and give the reference values."""

import json
import random

import numpy as np
import pytest

from benchmarks import baselines
from benchmarks.referee import refereed
from duetto.config import compose
from duetto.platform.core import events as ev
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Outcome, Request
from duetto.platform.core.policy import Site
from duetto.platform.errors import InputError
from duetto.policies.heuristics.backfilling import Easy, Saf
from duetto.policies.heuristics.correction import RidgeCorrection
from duetto.policies.heuristics.fragmentation import Fgd, Fragmentation
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.policies.heuristics.planner import Planner
from duetto.policies.loading import build_policy
from tests.core.rig import Rig, job, node


@pytest.mark.parametrize(("policy", "reference"), [("easy", 92.7), ("saf", 48.1)])
def test_slowdown_on_the_kth_log(scenarios, policy, reference):
    metrics = refereed("log-kth-0", baselines.POLICIES[policy](), scenarios)
    assert metrics["mean_bounded_slowdown"] == pytest.approx(reference, abs=0.05)


@pytest.mark.parametrize(("policy", "jct"), [("fifo", 1_609_168), ("sjf", 1_032_522), ("planner", 571_794)])
def test_completion_time_on_mixed_gpus(scenarios, policy, jct):
    """One member of a family whose mean equals its reference value; the benchmark runs them all."""
    metrics = refereed("known-0e4a51-0", baselines.POLICIES[policy](), scenarios)
    assert round(metrics["mean_jct"]) == jct


def test_the_planner_waits_for_a_fast_gpu_only_when_that_pays():
    rig = Rig(node("fast", gpus=1), node("slow", gpus=1, model="k80", speed=0.1), policy=Planner)
    first, long, short = (rig.submit(gpus=1, estimate=seconds) for seconds in (100, 50, 5))
    assert rig.running() == [first, short] and rig.where(short) == ["slow"]
    rig.finish(first)
    assert rig.where(long) == ["fast"]


def test_the_planner_learns_a_slow_node_and_remembers_it():
    nodes = node("slow", gpus=1), node("sound", gpus=1)
    rig = Rig(*nodes, policy=Planner)
    number = rig.submit(gpus=1, estimate=10)
    rig.wait(40)
    assert rig.where(number) == ["slow"]
    rig.finish(number)
    restarted = Rig(*nodes, policy=Planner)
    restarted.core.policy.recall(json.loads(json.dumps(rig.core.policy.memory())))
    for each in (rig, restarted):
        assert each.where(each.submit(gpus=1, estimate=10)) == ["sound"]


def test_the_planner_looks_past_a_node_whose_gpus_are_free_but_whose_cpus_are_not():
    rig = Rig(node("fast", gpus=2), node("slow", gpus=2, model="k80", speed=0.5), policy=Planner)
    rig.submit(cpus=4, hosts=("fast",))
    assert rig.where(rig.submit(gpus=1)) == ["slow"]


def test_the_correction_is_the_ridge_solution():
    rng, correction = random.Random(0), RidgeCorrection()
    sites = [Site(node(name), "cpu", "cpu", 1000, 1.0, 0.0) for name in "abc"]
    seen = [(rng.randrange(4), rng.randrange(3), rng.gauss(0.3, 1)) for _ in range(60)]
    design = np.zeros((len(seen), 7))
    for row, (name, site, error) in enumerate(seen):
        correction.observe(str(name), ["abc"[site]], np.exp(error))
        correction.site_factors(sites)
        design[row, [name, 4 + site]] = 1
    exact = np.linalg.solve(design.T @ design + 0.5 * np.eye(7), design.T @ [error for *_, error in seen])
    learnt = [*(correction.name_factor(str(name)) for name in range(4)), *correction.site_factors(sites)]
    assert learnt == pytest.approx(np.exp(exact), abs=1e-6)


def test_the_correction_goes_on_learning_past_the_size_of_its_exact_form():
    correction, restored = RidgeCorrection(), RidgeCorrection()
    for number in range(600):
        correction.observe(f"once-{number}", ["n"], 1.0)
    for _ in range(20):
        correction.observe("slow", ["n"], 3.0)
    restored.load(correction.dump())
    assert restored.name_factor("slow") == pytest.approx(3, rel=0.1)


def test_easy_backfills_across_nodes_without_delaying_a_gang():
    rig = Rig(node("a"), node("b"), node("c", cpus=1), policy=Easy)
    first = rig.submit(cpus=4, limit=100)
    gang = rig.submit(cpus=3, nodes=2, limit=10)
    too_long, spare, elsewhere = rig.submit(cpus=2, limit=101), rig.submit(limit=900), rig.submit(limit=900)
    short = rig.submit(cpus=3, limit=100)
    assert rig.running() == [first, spare, elsewhere, short]
    rig.finish(first), rig.finish(short)
    assert rig.running() == [gang, spare, elsewhere] and too_long in rig.core


@pytest.mark.parametrize("policy", [Fifo, Sjf, Planner, Easy, Saf])
def test_work_does_not_grow_with_the_backlog_and_a_job_that_fits_is_found_behind_it(policy):
    def jobs_read(backlog):
        reads = 0

        class Counted(Request, frozen=True):
            def __hash__(self):
                nonlocal reads
                reads += 1
                return 0

        core, request = Core(policy(depth=50)), Counted(millicpus=2000)
        jobs = [job(number, limit=100) for number in range(1, backlog)]
        for each in jobs:
            each.request = request
        core.step([ev.NodeJoined(0, node(cpus=3)), *(ev.Submitted(0, each) for each in jobs)])
        reads = 0
        core.step([ev.Finished(1, 1, 1, Outcome.SUCCEEDED), ev.Submitted(1, job(backlog, 1, limit=100))])
        assert sorted(core.running) == [2, backlog]
        return reads

    assert jobs_read(300) == jobs_read(3000)


def test_fragmentation_worked_by_hand():
    rig = Rig(node("used", cpus=8, gpus=2), node("empty", cpus=8, gpus=2), node("starved", cpus=2, gpus=2))
    rig.submit(gpus=0.3, hosts=("used",))
    measure, view = Fragmentation(), rig.core.view
    for gpus in (1, 1, 1, 0.5):
        measure.observe(job(0, gpus=gpus, cpus=2).request)
    growth = measure.growth(job(0, gpus=0.3).request, view, np.array([1, 3, 5]))
    # Used: 700 was of no use to three jobs in four, and the 400 left is of none to any. Empty: 700 is newly of no use
    # to three in four. Starved: no typical job finds its CPUs any more, and they can feed 437.5 less, of
    # which the job itself takes 300.
    assert growth.amount.tolist() == pytest.approx([400 - 0.75 * 700, 0.75 * 700, 1700 + 0.3 * 137.5])
    assert growth.part[0] == 0


def test_fgd_keeps_a_gap_that_typical_jobs_can_use():
    rig = Rig(node(cpus=64, gpus=2), policy=Fgd)
    for _ in range(10):
        rig.finish(rig.submit(gpus=0.5))
    half = rig.submit(gpus=0.5)
    rig.submit(gpus=0.2)
    assert rig.share(half).gpus == (0,)
    assert rig.share(rig.submit(gpus=0.1)).gpus == (1,), "the tightest fit would have spoilt the other half"


@pytest.mark.parametrize(("name", "kind"), [*baselines.POLICIES.items(), ("fgd", Fgd)])
def test_each_baseline_is_built_from_its_config(name, kind):
    assert type(build_policy(compose("simulate", policy=name)["policy"])) is kind


def test_a_target_that_is_no_policy_is_refused():
    with pytest.raises(InputError, match=r"builtins\.dict is not a subclass"):
        build_policy({"_target_": "builtins.dict"})
