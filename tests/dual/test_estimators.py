import json
import math

import numpy as np
import pytest

from duetto.platform.core.jobs import Job, Outcome, Request, Run
from duetto.platform.core.policy import Site
from duetto.platform.topology import DeviceGroup, Node
from duetto.policies.estimators import node_speeds
from duetto.policies.estimators.beliefs import Beliefs
from duetto.policies.estimators.forecasts import LogNormal, Precedents
from duetto.policies.estimators.node_speeds import NodeSpeeds
from duetto.policies.estimators.run_times import MAX_KEYS, RunTimes

GPU = Request(milligpus=1000)
NODES = [Node(f"n{i}", rack=f"r{i // 2}", devices=(DeviceGroup("gpu", "ab"[i % 2]),)) for i in range(6)]
SITES = [Site(node, "gpu", node.devices[0].model, 1000, 1.0, 0.0) for node in NODES]


def test_the_process_agrees_with_the_textbook_formula():
    rng = np.random.default_rng(0)
    where, seen, noise = rng.integers(5, size=20), rng.normal(0, 0.3, 20), rng.uniform(0.01, 0.3, 20)
    process = NodeSpeeds(NODES, {}, half_life=math.inf)
    for node, value, variance in zip(where, seen, noise, strict=True):
        process.observe(f"n{node}", value, variance, 0)
    walks = node_speeds._walks(NODES)
    kernel = walks @ walks.T + node_speeds.OWN_VARIANCE * np.eye(6)
    gain = kernel[:, where] @ np.linalg.inv(kernel[np.ix_(where, where)] + np.diag(noise))

    mean, deviation = process.posterior(0)

    assert mean == pytest.approx(gain @ seen - (gain @ seen).mean())
    assert deviation**2 == pytest.approx(np.diag(kernel - gain @ kernel[where]))


def test_a_slow_node_casts_most_doubt_on_its_rack_and_the_evidence_fades():
    process = NodeSpeeds(NODES, {}, half_life=100)
    process.observe("n0", -0.7, 0.01, 0)
    mean, deviation = process.posterior(0)
    assert mean[0] < mean[1] < mean[2] < mean[3]  # itself, its rack, its model, a stranger
    later_mean, later_deviation = process.posterior(1000)
    assert later_deviation[0] > 2 * deviation[0]
    assert abs(later_mean[0]) < abs(mean[0]) / 10


@pytest.mark.parametrize("elapsed", [10, 100, 250])
def test_the_time_left_is_the_conditional_median(elapsed):
    times = np.random.default_rng(0).lognormal(math.log(100), 0.5, 400_000)
    left = np.median(times[times > elapsed] - elapsed)
    assert LogNormal(math.log(100), 0.5).remaining(elapsed) == pytest.approx(left, rel=0.03)


def test_a_job_that_outlives_an_early_crash_is_expected_to_run_long():
    forecast = Precedents([(5, 9), (1000, 1)], None, informed=True)
    assert (forecast.remaining(0), forecast.remaining(10), forecast.remaining(2000)) == (104.5, 990, 1000)


def test_a_names_habit_of_underestimating_is_corrected():
    times = RunTimes()
    for _ in range(30):
        times.learn(Job(0, GPU, 0, name="hopeful", estimate=100), 300, complete=True)
        times.learn(Job(0, GPU, 0, name="exact", estimate=100), 100, complete=True)
    assert times.forecast(Job(0, GPU, 0, name="hopeful", estimate=10), 1).mean == pytest.approx(30, rel=0.05)
    assert times.forecast(Job(0, GPU, 0, name="exact", estimate=10), 1).mean == pytest.approx(10, rel=0.05)


def test_a_rerun_is_recognised_after_many_other_jobs():
    times = RunTimes()
    rerun = Job(0, GPU, 0, user="ada", program="short")
    assert not times.forecast(rerun, 1).informed
    for _ in range(3):
        times.learn(rerun, 20, complete=True)
    for _ in range(30):
        times.learn(Job(0, GPU, 0, user="ada", program="long"), 5000, complete=True)
    assert times.forecast(rerun, 1).informed
    assert times.forecast(rerun, 1).mean < 400


def test_history_is_bounded():
    times = RunTimes()
    for number in range(MAX_KEYS + 10):
        times.learn(Job(0, GPU, 0, user=str(number), name=str(number)), 1, complete=True)
    assert len(times.names) == len(times.users) == MAX_KEYS
    assert "0" not in times.names


def taught(true_speed, **job):
    beliefs, rng, now = Beliefs(3600), np.random.default_rng(0), 0.0
    beliefs.survey(SITES)
    for _ in range(300):
        site = int(rng.integers(6))
        run = Run(Job(0, GPU, now, name=str(rng.integers(4)), estimate=100, **job), 1, now, (site,), ())
        now += 100 / true_speed(run.job.name, SITES[site]) * rng.lognormal(0, 0.1)
        beliefs.learn(run, Outcome.SUCCEEDED, now)
    return beliefs, now


def test_a_slow_rack_is_found_and_survives_a_restart():
    beliefs, now = taught(lambda _, site: 0.5 if site.node.rack == "r1" else 1, speeds=(("a", 1), ("b", 1)))
    restarted = Beliefs(3600)
    restarted.load(json.loads(json.dumps(beliefs.dump())))
    restarted.survey(SITES)
    for each in (beliefs, restarted):
        speeds = each.site_speeds(now)[0]
        assert speeds / speeds[0] == pytest.approx([1, 1, 0.5, 0.5, 1, 1], rel=0.1)
    assert restarted.run_times == beliefs.run_times


def test_a_programs_speed_on_each_model_is_learnt():
    beliefs, now = taught(lambda name, site: 3 if (name, site.model) == ("0", "b") else 1)

    def gain(name):
        on_a, on_b = (beliefs.speed_of(Run(Job(0, GPU, 0, name=name), 1, 0, (site,), ()), now) for site in (0, 1))
        return on_b / on_a

    assert (gain("0"), gain("1")) == pytest.approx((3, 1), rel=0.2)


def test_a_cancelled_run_teaches_nothing():
    beliefs = Beliefs(3600)
    beliefs.survey(SITES)
    before = beliefs.dump()
    beliefs.learn(Run(Job(0, GPU, 0, estimate=100), 1, 0, (0,), ()), Outcome.CANCELLED, 1)
    assert beliefs.dump() == before


def test_extreme_estimates_are_drawn_towards_the_usual():
    times, rng = RunTimes(), np.random.default_rng(0)
    for actual in rng.lognormal(8, 1, 2000):
        times.learn(Job(0, GPU, 0, name="noisy", estimate=actual * rng.lognormal(0, 1)), actual, complete=True)
    long, short = (times.forecast(Job(0, GPU, 0, name="noisy", estimate=math.exp(8 + x)), 1) for x in (2, -2))
    assert long.log_mean - short.log_mean == pytest.approx(2, rel=0.1)  # half of the estimates' spread is error
