"""Maintenance windows and quotas by GPU model, which every policy must plan around."""

import pytest

from duetto.config import compose
from duetto.platform.core.jobs import JobState
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import Rules, Window
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.policies.loading import build_policy
from tests.core.rig import Rig, job, node

POLICIES = ["fifo", "sjf", "planner", "easy", "saf", "fgd", "priced", "srpt", "las", "market", "dual"]


def starts(policy, nodes, jobs, **rules):
    """`jobs` are pairs of a run time and the job's fields. Gives each job's start and first node."""
    trace = [TraceJob(job(number, **fields), seconds, str(number)) for number, (seconds, fields) in enumerate(jobs, 1)]
    built = build_policy(compose("simulate", policy=policy)["policy"])
    result = simulate(trace, Topology(nodes=tuple(nodes)), built, validate(rules, Rules, "test"))
    records = sorted(result.records, key=lambda record: record.job.id)
    assert [record.state for record in records] == [JobState.SUCCEEDED] * len(jobs)
    return [(record.runs[0].run.started, record.runs[0].run.shares[0].node) for record in records]


@pytest.mark.parametrize("policy", POLICIES)
def test_short_jobs_fill_the_time_before_maintenance(policy):
    long, short = (200, {"gpus": 1, "limit": 5000}), (200, {"gpus": 1, "limit": 300, "submitted": 1})
    window = {"all": {"start": 1000, "duration": 500}}
    times = [time for time, _ in starts(policy, [node(gpus=2)], [long] * 150 + [short] * 4, maintenance=window)]
    assert min(times[:150]) == 1500 and max(times[150:]) < 210


@pytest.mark.parametrize("policy", POLICIES)
def test_a_long_job_takes_a_slow_node_rather_than_wait_for_maintenance(policy):
    nodes = [node("fast", gpus=2, model="a100", speed=2), node("slow", gpus=1)]
    jobs = [(1000, {"gpus": 1, "limit": 900, "models": ("a100",)}), (9000, {"gpus": 1, "submitted": 5})]
    window = {"one": {"start": 1000, "duration": "9d", "nodes": "fast"}}
    assert starts(policy, nodes, jobs, maintenance=window) == [(0, "fast"), (5, "slow")]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_user_whose_quota_bars_the_best_model_takes_another_at_once(policy):
    nodes = [node("fast", gpus=1, model="a100", speed=9), node("slow", gpus=1)]
    jobs = [(90, {"gpus": 1, "estimate": 90}), (9000, {"gpus": 1, "estimate": 9000, "user": "ann", "submitted": 5})]
    _, (start, where) = starts(policy, nodes, jobs, quotas={"ann": {"gpu_models": {"a100": 0}}})
    assert start < 10 and where == "slow"  # `priced` pauses briefly, in case more jobs are about to come


@pytest.mark.parametrize("policy", POLICIES)
def test_an_exclusive_job_takes_the_empty_node(policy):
    nodes = [node("a", gpus=4, speed=2), node("b", gpus=4)]
    jobs = [(9000, {"gpus": 1, "hosts": ("a",)}), (90, {"gpus": 1, "exclusive": True, "submitted": 5})]
    assert starts(policy, nodes, jobs) == [(0, "a"), (5, "b")]


def test_a_window_added_over_a_long_backlog_is_taken_in_by_bounded_steps():
    rig = Rig(node(cpus=1))
    running = rig.submit(limit=10)
    for _ in range(2500):
        rig.submit(limit=5000, decide=False)
    short = rig.submit(limit=10)
    rig.change_rules(maintenance={"all": {"start": 1000, "duration": 10}})
    ranked = []
    rig.core.policy.rank = lambda job, view: ranked.append(job.id) or 0.0
    rig.finish(running)
    assert 0 < len(ranked) < 300
    rig.wait(1)
    assert rig.running() == [short]


def test_why_names_the_window_and_the_start_after_it():
    window = {"start": 600, "duration": "1h", "nodes": "gpu-[1-2]", "reason": "new drivers"}
    rig = Rig(node("gpu-1"), node("gpu-2"), maintenance={"firmware": window})
    short, endless, long = rig.submit(limit=600), rig.submit(), rig.submit(limit=7200)
    why = rig.core.why(long)
    assert (why.reason, why.expected_start, rig.running()) == (Reason.MAINTENANCE, 4200, [short])
    assert why.detail.startswith(
        "its time limit is 2 h, and maintenance 'firmware' (new drivers) on gpu-1, gpu-2 begins in 10 min"
    )
    assert rig.core.why(endless).detail.startswith("it has no time limit")
    with pytest.raises(InputError, match="could run into maintenance 'firmware'"):
        rig.change(short, limit=601)
    rig.change(long, limit=500)
    assert rig.running() == [short, long]
    rig.wait(1200)
    assert {status.state for status in rig.core.nodes()} == {"maintenance"}
    assert rig.core.why(endless).detail.endswith("ends in 50 min")
    rig.change_rules(maintenance={})
    assert endless in rig.running()


def test_an_overdue_job_keeps_no_room_that_maintenance_would_deny_it():
    rig = Rig(node(cpus=2), ageing={"least": 1, "most": 1}, maintenance={"all": {"start": 100, "duration": 50}})
    rig.submit(limit=60)
    wide = rig.submit(cpus=2, limit=60)
    rig.wait(5)
    assert rig.submit(limit=90) in rig.running() and wide not in rig.running()


def test_one_users_barred_jobs_do_not_hide_anothers():
    rig = Rig(node(cpus=8, gpus=4), quotas={"ann": {"gpu_models": {"v100": 1}, "borrow": {"gpu_models": {"v100": 1}}}})
    rig.core.policy.depth = 4
    for _ in range(20):
        rig.submit(user="ann", gpus=1, decide=False)
    other = rig.submit(user="bo", gpus=1)
    assert rig.running() == [1, 2, other]
    with pytest.raises(InputError, match="3 v100 GPUs, but the quota 'ann' allows at most 2"):
        rig.submit(user="ann", gpus=3)


def test_a_date_with_a_zone_is_read_in_that_zone():
    window = validate({"start": "2027-01-05 08:00+01:00", "end": "2027-01-05T08:00Z"}, Window, "test")
    assert (window.begins, window.ends) == (1799132400, 1799136000)


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"start": 5}, "either `end` or `duration`"),
        ({"start": 5, "end": 5}, "must end after it starts"),
        ({"start": float("nan"), "duration": 5}, "must end after it starts"),
        ({"start": "Tuesday", "duration": 5}, "'Tuesday' is not a time"),
        ({"start": 5, "duration": 5, "nodes": "n[1"}, "not a list of hosts"),
        ({"start": 5, "duration": 5, "nodes": ","}, "names no node"),
        ({"start": 5, "duration": 5, "nodes": ["n", "m"]}, "unknown node 'm'"),
    ],
)
def test_a_bad_window_is_refused(window, message):
    with pytest.raises(InputError, match=message):
        Rig(node()).change_rules(maintenance={"w": window})
