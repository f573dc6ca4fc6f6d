"""Rules, maintenance, checks of nodes and measured use, through the real client and scheduler."""

from datetime import UTC, datetime

import pytest
from msgspec import structs

from duetto import InputError, NotFoundError
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.rules import Quota
from duetto.platform.launch.messages import UsageReport
from duetto.platform.topology import Node


@pytest.fixture
def admin(bench):
    return bench.client("admin")


def test_changed_rules_outlive_a_restart_and_can_be_reset(bench, admin):
    with bench.stopped():
        bench.rules = structs.replace(bench.rules, quotas={"bob": Quota(cpus=1)})
    admin.set_rules({"quotas": {"ann": {"gpu_models": {"v100": "1"}}, "bob": None}})
    first, second = (bench.submit(gpus=1, cpus=0.25) for _ in range(2))
    with bench.stopped():
        pass
    assert (list(bench.launches), admin.why(second)["code"]) == ([first], "quota")
    assert list(bench.scheduler.core.rules.quotas) == ["ann"]
    admin.set_rules(reset=["quotas.ann.gpu_models.v100", "quotas.bob"])
    assert second in bench.launches
    assert (bench.scheduler.core.rules, bench.scheduler.rule_changes.changes) == (bench.rules, {})


@pytest.mark.parametrize(
    ("changes", "reset", "cause"),
    [
        ({"limits": {"max_time": "soon"}}, [], "not a duration"),
        ({"limits": {"most": 1}}, [], "most"),
        ({"limits": {"default_time": "2d", "max_time": "1d"}}, [], "default_time"),
        ({"quotas": {"ann": {"gpu_models": {"h100": 1}}}}, [], "h100"),
        ({"maintenance": {"old": {"start": 1, "end": 2}}}, [], "over already"),
        ({"maintenance": {"m": {"start": 2e9, "end": 3e9, "nodes": "two"}}}, [], "two"),
        ({"maintenance": "tomorrow"}, [], "maintenance"),
        ({"preemption": False}, ["limits.max_time"], "has not been changed"),
    ],
)
def test_a_bad_change_of_the_rules_changes_nothing(bench, admin, changes, reset, cause):
    with pytest.raises(InputError, match=cause):
        admin.set_rules(changes, reset=reset)
    assert (bench.scheduler.core.rules, bench.store.setting("rule_changes")) == (bench.rules, None)


def test_changes_that_no_longer_fit_the_configuration_do_not_stop_the_service(bench, admin):
    admin.set_rules({"quotas": {"ann": {"cpus": 1}}})
    with bench.stopped():
        bench.rules = structs.replace(bench.rules, quotas={"team": Quota(users=("ann",))})
    assert "two quotas" in bench.scheduler.rule_changes.problem
    admin.set_rules(reset="quotas")
    assert not bench.scheduler.rule_changes.problem


def test_jobs_are_planned_around_a_window_through_a_restart(bench, admin):
    admin.add_maintenance("fans", bench.now + 3600, duration="1h", nodes="one", reason="new fans")
    long, short = bench.submit(time_limit="2h"), bench.submit(time_limit="30m")
    with bench.stopped():
        pass
    assert (list(bench.launches), admin.why(long)["code"]) == ([short], "maintenance")
    with pytest.raises(InputError, match="maintenance"):
        admin.update(short, time_limit="90m")
    bench.now += 4000
    bench.finish(short)
    assert [node["state"] for node in admin.nodes()] == ["maintenance"]
    admin.set_rules({"maintenance": {"fans": None}})
    assert (list(bench.launches), bench.scheduler.rule_changes.changes) == ([long], {})


def test_ranges_of_nodes_are_drained_all_or_none(bench, admin):
    for number in range(8, 12):
        bench.scheduler.node_up(Node(f"n{number:02}", cpus=1))
    with pytest.raises(NotFoundError, match="n12"):
        admin.drain("n[08-12]")
    admin.drain(["n[08-09,11]", "one"])
    admin.resume("n[08-09]")
    assert [node["name"] for node in admin.nodes() if node["state"] == "drained"] == ["one", "n11"]
    job = bench.submit(hosts="n[10-11]")
    assert [[each.id for each in admin.jobs(node=nodes)] for nodes in ("n[09-10]", "n[08-09]")] == [[job], []]


def test_a_failed_check_drains_the_node_and_costs_the_job_nothing(bench, admin):
    job = bench.submit()
    bench.finish(job, Outcome.LOST, None, ran=False, failed_checks=(("one", "GPU 1 is gone"),))
    with bench.stopped():
        pass
    assert [(node["state"], node["reason"]) for node in admin.nodes()] == [("drained", "GPU 1 is gone")]
    assert (admin.status(job).state, admin.status(job).attempts) == ("pending", 0)
    admin.resume("one")
    bench.finish(job, failed_checks=(("one", "the disk is full"),))
    assert (admin.status(job).state, admin.nodes()[0]["state"]) == ("succeeded", "drained")


def test_a_gang_that_one_node_turns_away_uses_no_retry(bench, admin):
    for name in ("two", "three"):
        bench.scheduler.node_up(Node(name, cpus=2))
    job = bench.submit(nodes=2)
    faulty = bench.launches[job].shares[1].node
    bench.finish(job, Outcome.LOST, None, failed_checks=((faulty, "no network"),))
    assert bench.launches[job].attempt == 2 and faulty not in [share.node for share in bench.launches[job].shares]


def test_measured_use_adds_up_over_attempts(bench, admin):
    job = bench.submit(gpus=1, retries=1, retry_delay=0)
    assert (admin.status(job).cpu_seconds, admin.status(job).gpu_utilization) == (None, None)
    bench.finish(job, Outcome.FAILED, cpu_seconds=10, peak_memory=900, gpu_utilization=0.9)
    bench.scheduler.measured([UsageReport(job, 2, 5, 400, 0.5), UsageReport(job, 1, 99, 99)])
    for _ in range(2):
        status = admin.status(job)
        assert (status.cpu_seconds, status.peak_memory, status.gpu_utilization) == (15, 900, 0.5)
        assert [attempt.cpu_seconds for attempt in status.history] == [10, 5]
        if not status.done:
            bench.finish(job, Outcome.LOST)


def test_gpus_are_idle_from_when_the_work_stopped(bench, admin):
    job, began = bench.submit(gpus=2), bench.now
    for elapsed in range(5, 7200, 5):
        bench.now = began + elapsed
        bench.scheduler.measured([UsageReport(job, 1, 0, 0, 0.8 * min(elapsed, 5400) / elapsed)])
        if elapsed == 5000:
            assert admin.status(job).gpu_idle_since is None
    status = admin.status(job)
    assert (status.gpu_idle_since - began, status.gpu_utilization) == (
        pytest.approx(5400, abs=30),
        pytest.approx(0.6, 0.01),
    )


def test_a_run_is_charged_to_the_months_in_which_it_ran(bench, admin):
    february = datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    bench.now = february - 3600
    job = bench.submit(gpus=2)
    bench.now = february + 3 * 3600
    bench.scheduler.measured([UsageReport(job, 1, 8 * 3600, 1, 0.25)])
    columns = ("month", "attempts", "device_hours", "fee", "cpu_hours", "gpu_utilization")
    expected = [("2027-01", 0, 2, 6, 2, 0.25), ("2027-02", 1, 6, 18, 6, 0.25)]
    for _ in range(2):
        assert [tuple(row[column] for column in columns) for row in admin.usage(by_month=True)] == expected
        assert [row["fee"] for row in admin.usage(until=february) + admin.usage(since=february)] == [6, 18]
        if job in bench.launches:
            bench.finish(job)


def test_an_exclusive_job_pays_for_its_whole_node(bench, admin):
    job = bench.submit(gpus=1, exclusive=True)
    bench.now += 3600
    bench.finish(job)
    assert [(row["device_hours"], row["fee"]) for row in admin.usage()] == [(2, 6)]
