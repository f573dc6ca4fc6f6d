"""Changing jobs and rules in place, putting jobs back in the queue, and the conditions on which a job may start."""

import pytest

from duetto.platform.core import events as ev
from duetto.platform.core.jobs import Dependency, JobState, Outcome
from duetto.platform.core.reasons import Reason
from duetto.platform.errors import InputError
from tests.core.rig import Rig, node


def test_a_changed_job_keeps_its_place_and_gets_its_new_request():
    rig = Rig(node(cpus=4))
    first, second, third = rig.submit(cpus=4), rig.submit(cpus=4), rig.submit(cpus=4)
    rig.change(second, millicpus=3000, limit=50, name="renamed")
    rig.finish(first)
    run = rig.core.running[second]
    assert (run.job.request.millicpus, run.limit, run.job.name, rig.running()) == (3000, 50, "renamed", [second])
    rig.change(third, millicpus=1000)
    assert rig.running() == [second, third]


def test_a_running_job_gets_a_new_limit_and_nothing_that_it_cannot_use():
    rig = Rig(node(), limits={"max_time": 100})
    running = rig.submit(limit=10)
    assert rig.change(running, limit=80) == [ev.NewLimit(running, 1, ("n",), 80)]
    assert rig.core.running[running].limit == 80
    for fields, message in [({"limit": 101}, "max_time"), ({"limit": None}, "no time"), ({"millicpus": 2000}, "runs")]:
        with pytest.raises(InputError, match=message):
            rig.change(running, **fields)
    rig.finish(running)
    with pytest.raises(InputError, match="has ended"):
        rig.change(running, limit=5)


def test_a_change_to_an_array_reaches_its_waiting_tasks_and_the_limits_of_its_running_ones():
    rig = Rig(node(cpus=4))
    array = rig.submit(tasks=100_000, throttle=1, limit=10)
    commands = rig.change(array, limit=20, millicpus=1500, throttle=3)
    assert commands[0] == ev.NewLimit(array + 1, 1, ("n",), 20)
    assert [(run.job.request.millicpus, run.limit) for run in rig.core.running.values()] == [
        (1000, 20),
        (1500, 20),
        (1500, 20),
    ]


def test_dependencies_can_be_replaced_but_not_made_circular():
    rig = Rig(node())
    first = rig.submit()
    second = rig.submit(after=[first])
    third = rig.submit(after=[second])
    with pytest.raises(InputError, match="earlier jobs"):
        rig.change(second, after=(Dependency(third),))
    rig.change(third, after=())
    assert rig.running() == [first, third]


@pytest.mark.parametrize("ending", [Outcome.REQUEUED, Outcome.SUCCEEDED, Outcome.FAILED, Outcome.TIMED_OUT])
def test_a_job_that_is_put_back_runs_again_however_it_exits(ending):
    rig = Rig(node())
    number = rig.submit(limit=10, resumable=True)
    rig.wait(8)
    rig.send(ev.PutBack(rig.now, number))
    rig.restart()
    rig.finish(number, ending)
    run = rig.core.running[number]
    assert (run.attempt, run.limit, rig.records[number].failures) == (2, 10, 0)


def test_a_cancel_overrides_being_put_back_in_either_order():
    for events in ((ev.PutBack, ev.Cancelled), (ev.Cancelled, ev.PutBack)):
        rig = Rig(node())
        number = rig.submit()
        rig.send(*(event(0, number) for event in events))
        rig.finish(number, Outcome.REQUEUED)
        assert rig.state(number) is JobState.CANCELLED


def test_a_reopened_task_can_make_its_array_succeed():
    rig = Rig(node())
    array = rig.submit(tasks=2)
    rig.finish(array + 1, Outcome.FAILED)
    rig.reopen(array + 1)
    assert rig.core.running[array + 1].attempt == 2
    rig.finish(array + 1)
    rig.finish(array + 2)
    assert rig.state(array) is JobState.SUCCEEDED


def test_an_ended_array_can_be_reopened_for_some_of_its_tasks():
    rig = Rig(node())
    array = rig.submit(tasks=3)
    for task, outcome in enumerate((Outcome.SUCCEEDED, Outcome.FAILED, Outcome.SUCCEEDED), array + 1):
        rig.finish(task, outcome)
    job = rig.records[array].job
    events = [ev.Reopened(0, job, taken=range(2, 5)), ev.Reopened(0, job.task(3), attempts=1)]
    (start,) = rig.core.step(events)
    assert (start.run.job.id, start.run.attempt) == (3, 2)
    assert rig.core.step([ev.Finished(1, 3, 2, Outcome.SUCCEEDED)])[-1] == ev.Ended(array, 1, JobState.SUCCEEDED)


def test_a_renewable_job_goes_back_at_its_limit_a_bounded_number_of_times():
    rig = Rig(node(), resume={"most_renewals": 2})
    number = rig.submit(limit=10, resumable=True, renewable=True)
    for attempt in (1, 2, 3):
        assert (rig.core.running[number].attempt, rig.core.running[number].limit) == (attempt, 10)
        rig.wait(10)
        rig.restart()
        rig.finish(number, Outcome.TIMED_OUT)
    assert rig.state(number) is JobState.TIMED_OUT and "only 2 times" in rig.records[number].detail
    with pytest.raises(InputError, match="resumable"):
        rig.submit(renewable=True)


def test_a_renewable_job_that_gets_no_further_is_not_renewed():
    rig = Rig(node())
    number = rig.submit(limit=10, resumable=True, renewable=True)
    for _ in range(2):
        rig.wait(10)
        rig.report(number, 0.3)
        rig.finish(number, Outcome.TIMED_OUT)
    assert rig.state(number) is JobState.TIMED_OUT and "no further progress" in rig.records[number].detail


def test_retries_may_be_kept_for_lost_attempts():
    rig = Rig(node())
    number = rig.submit(retries=5, retry_lost_only=True)
    rig.finish(number, Outcome.LOST)
    rig.finish(number, Outcome.FAILED)
    assert (rig.state(number), rig.records[number].attempts) == (JobState.FAILED, 2)


def test_a_gang_that_is_returned_unbegun_loses_nothing():
    rig = Rig(node("a"), node("b"), node("c"))
    number = rig.submit(nodes=2, resumable=True)
    rig.send(ev.Drained(0, "a"))
    rig.finish(number, Outcome.RETURNED)
    run = rig.core.running[number]
    assert (run.attempt, run.resumed, rig.where(number)) == (1, False, ["b", "c"])


@pytest.mark.parametrize("tasks", [0, 2])
def test_a_job_waits_for_its_earliest_start(tasks):
    rig = Rig(node())
    number = rig.submit(earliest_start=60, tasks=tasks)
    rig.restart()
    why = rig.core.why(number)
    assert (why.reason, why.expected_start, rig.core.wake_at) == (Reason.EARLIEST_START, 60, 60)
    rig.wait(100)
    assert {run.started for run in rig.core.running.values()} == {60}


def test_a_job_starts_in_the_same_decision_as_the_one_whose_start_it_awaits():
    rig = Rig(node(cpus=4))
    blocker, first = rig.submit(cpus=4), rig.submit(tasks=2)
    second = rig.submit(after=[(first, "start")], priority=1)
    assert "not started" in rig.core.why(second).detail
    rig.finish(blocker)
    assert rig.running() == [first + 1, first + 2, second]


def test_each_task_waits_for_its_corresponding_task():
    rig = Rig(node(cpus=8))
    first = rig.submit(tasks=6, throttle=3)
    rig.finish(first + 2)
    rig.finish(first + 3, Outcome.FAILED)
    second = rig.submit(tasks=5, after=[(first, "task", 1)])
    assert [each - second for each in rig.running() if each > second] == [1]
    assert rig.state(second + 2) is JobState.CANCELLED
    rig.restart()
    rig.finish(first + 5)
    assert [each - second for each in rig.running() if each > second] == [1, 4]
    assert rig.core.why(second + 5).reason is Reason.DEPENDENCY
    with pytest.raises(InputError, match="no corresponding task"):
        rig.submit(tasks=7, after=[(first, "task")])


def test_corresponding_tasks_are_made_only_as_they_are_needed():
    rig = Rig(node(cpus=2))
    first = rig.submit(tasks=100_000)
    rig.submit(tasks=100_000, after=[(first, "task")])
    rig.finish(first + 1)
    assert len(rig.core._state.entries) < 16


def test_singletons_of_one_user_and_name_run_in_turn():
    rig = Rig(node(cpus=8))
    plain = rig.submit(name="train")
    first, second = (rig.submit(name="train", singleton=True) for _ in range(2))
    others = [rig.submit(name="train", singleton=True, user="bo"), rig.submit(name="test", singleton=True)]
    assert rig.running() == [plain, *others] and rig.core.why(second).reason is Reason.SINGLETON
    rig.finish(plain, Outcome.FAILED)
    rig.finish(first)
    rig.reopen(first)
    rig.restart()
    assert rig.running() == [second, *others]
    rig.finish(second)
    assert rig.running() == [first, *others]


def test_excluded_nodes_are_not_used():
    rig = Rig(node("a"), node("b"))
    assert rig.where(rig.submit(excluded_hosts=("a",))) == ["b"]
    for hosts, message in [(("a", "b"), "excludes every node"), (("c",), "unknown node 'c'")]:
        with pytest.raises(InputError, match=message):
            rig.submit(excluded_hosts=hosts)


def test_an_exclusive_job_waits_for_an_empty_node_and_is_then_alone():
    rig = Rig(node(cpus=8, gpus=2))
    small, alone = rig.submit(cpus=0, gpus=0.5), rig.submit(exclusive=True)
    assert (
        rig.core.why(alone).detail == "it needs 1 CPU on a node of its own, but every node that suits it has other jobs"
    )
    rig.finish(small)
    later = rig.submit(cpus=0, gpus=1)
    assert rig.running() == [alone]
    rig.finish(alone)
    assert rig.running() == [later]


def test_a_quota_counts_the_whole_node_of_an_exclusive_job():
    rig = Rig(node("large", gpus=8), node("small", gpus=2), quotas={"ann": {"gpus": 2}})
    assert rig.where(rig.submit(user="ann", exclusive=True)) == ["small"]
    assert rig.core.why(rig.submit(user="ann", gpus=1)).reason is Reason.QUOTA
    with pytest.raises(InputError, match="would hold 8 GPUs"):
        rig.submit(user="ann", exclusive=True, hosts=("large",))


def test_limits_fill_in_and_refuse():
    rig = Rig(node(), limits={"default_time": "1h", "max_time": "2h", "max_priority": 3})
    assert rig.core.running[rig.submit(priority=3)].limit == 3600
    for fields, message in [({"limit": 7201}, "max_time is 2 h"), ({"priority": 4}, "max_priority is 3")]:
        with pytest.raises(InputError, match=message):
            rig.submit(**fields)
    accepted = rig.submit(limit=7200, priority=3)
    rig.change_rules(limits={"max_time": 60, "max_priority": 0})
    rig.change(accepted, name="keeps what it had")
    rig.change(accepted, limit=7000)
    rig.core.check(rig.core.job(accepted), exempt=True)


def test_new_quotas_count_the_jobs_that_run_already():
    rig = Rig(node(gpus=4))
    running = [rig.submit(user="ann", gpus=1) for _ in range(3)]
    held = rig.submit(user="ann", gpus=1, held=True)
    rig.change_rules(quotas={"ann": {"gpu_models": {"v100": 2}}})
    rig.send(ev.Released(0, held))
    rig.finish(running[0])
    assert rig.core.why(held).detail == "the quota 'ann' allows 2 v100 GPUs, with 2 v100 GPUs in use"
    rig.change_rules(quotas={})
    assert held in rig.running()
    with pytest.raises(InputError, match="unknown GPU model 'v10'"):
        rig.change_rules(quotas={"ann": {"gpu_models": {"v10": 2}}})
