"""Updates, reruns, requeues and signals, through the real client and scheduler, with no processes."""

import random
import signal
from contextlib import suppress

import pytest

from duetto import InputError, NotFoundError, PermissionDeniedError
from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import LimitChange, SignalRequest

WORK = ["work"]


@pytest.fixture
def ann(bench):
    return bench.client("ann")


def restart(bench):
    with bench.stopped():
        pass


def states(client, **filters):
    return [job.state for job in client.jobs(**filters)]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_waiting_job_is_changed_in_place(bench, ann, restarts):
    first = bench.submit(cpus=1.5)
    job = bench.submit(cpus=2, gpus="v100:1", gpu_memory=0, env={"A": "old", "B": "kept"}, metadata={"a": "1"})
    ann.update(job, name="new", tag="t", time="2-00", priority=3, env={"A": "new"}, metadata={"b": "2"}, gpus=0)
    if restarts:
        restart(bench)
    status = ann.status(job)
    assert (status.state, status.name, status.tag, status.priority) == ("pending", "new", "t", 3)
    assert (status.time_limit, status.metadata, status.resources["models"]) == (172_800, {"a": "1", "b": "2"}, [])
    ann.update(job, cpus=0.5)
    launch = bench.launches[job]
    assert (launch.limit, launch.request.millicpus, launch.request.milligpus) == (172_800, 500, 0)
    assert {(b"A", b"new"), (b"B", b"kept")} <= set(launch.variables) and first in bench.launches


def test_dependencies_and_a_start_time_can_be_replaced_and_cleared(bench, ann):
    first, second = bench.submit(), bench.submit(held=True)
    job = bench.submit(after=second, not_before="1h")
    ann.update(job, after_any=first)
    assert ann.status(job).after == [{"job": first, "on": "any"}]
    ann.update(job, after=[])
    assert ann.why(job)["expected_start"] == bench.now + 3600
    ann.update(job, not_before="")
    assert job in bench.launches


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 9}, "GPU"),
        ({"time_limit": "30:00"}, "30m or 30h"),
        ({"after": 99}, "job 99"),
        ({"after": 2}, "job 2|itself|earlier"),
        ({"script": "#!/bin/sh"}, "cannot be changed"),
        ({"array": "0-3"}, "cannot be changed"),
        ({"throttle": 2}, "only an array"),
        ({"held": True}, "hold or release"),
        ({"hosts": "gpu-[1-"}, "not a list of hosts"),
        ({"colour": "red"}, "no option 'colour'"),
        ({"time_limit": "+1h"}, "no time limit to add to"),
        ({}, "nothing to change"),
    ],
)
def test_a_bad_update_changes_none_of_its_jobs(bench, ann, options, cause):
    jobs = [bench.submit(held=True), bench.submit(held=True)]
    before = [ann.status(job) for job in jobs]
    with pytest.raises(InputError, match=cause):
        ann.update(jobs, **options, **({"name": "new"} if options else {}))
    assert [ann.status(job) for job in jobs] == before


def test_a_running_jobs_limit_reaches_its_node_and_again_after_a_restart(bench, ann):
    job, other = bench.submit(time_limit="1h"), bench.submit(time_limit="1h")
    bench.now += 1800
    ann.update(job, time_limit="+1h")
    assert bench.limits == [LimitChange(job, 1, 7200)]
    with pytest.raises(InputError, match="has started, so its gpus cannot"):
        ann.update(job, gpus=1)
    with pytest.raises(InputError, match="has run for 30 min already"):
        ann.update(job, time_limit="20m")
    restart(bench)
    assert bench.limits == [LimitChange(job, 1, 7200)]
    bench.finish(other)
    with pytest.raises(InputError, match="has ended"):
        ann.update(other, time_limit="2h")


def test_only_an_administrator_goes_past_the_limits(bench, ann):
    admin = bench.client("admin")
    admin.set_rules({"limits": {"default_time": "1h", "max_time": "4h", "max_priority": 5}})
    job, waiting = bench.submit(), bench.submit(held=True)
    assert bench.launches[job].limit == 3600
    ann.update(job, time_limit="4h")
    for refused in (
        lambda: ann.update(job, time_limit="5h"),
        lambda: ann.update(waiting, priority=6),
        lambda: ann.set_priority(waiting, 6),
        lambda: ann.submit(WORK, priority=6),
        lambda: admin.submit(WORK, time_limit="5h"),
    ):
        with pytest.raises(InputError, match=r"4 h|\b5\b"):
            refused()
    with pytest.raises(PermissionDeniedError):
        bench.client("bob").update(job, time_limit="2h")
    admin.update([job, waiting], time_limit="9h", priority=9)
    ann.update(waiting, name="still-allowed")
    assert [(one.time_limit, one.priority) for one in ann.jobs()] == [(9 * 3600, 9)] * 2


@pytest.mark.parametrize("restarts", [False, True])
def test_an_array_is_changed_for_the_tasks_that_have_not_started(bench, ann, restarts):
    array = bench.submit(array="10-15%2", time_limit="1h", cpus=0.25)
    bench.finish(array + 1)
    ann.update(f"{array}_15", time_limit="3h", env={"OWN": "1"})
    ann.update(array, cpus=0.5, retries=1)
    if restarts:
        restart(bench)
    shown = [(job.resources["cpus"], job.retries, job.time_limit / 3600) for job in ann.jobs(array=array)]
    assert shown == [(0.25, 0, 1), (0.25, 1, 1), (0.25, 1, 1), (0.5, 1, 1), (0.5, 1, 1), (0.5, 1, 3)]
    ann.update(array, throttle=0)
    launched = {job - array: (one.request.millicpus, one.limit / 3600) for job, one in bench.launches.items()}
    assert launched == {2: (250, 1), 3: (250, 1), 4: (500, 1), 5: (500, 1), 6: (500, 3)}
    assert (b"OWN", b"1") in bench.launches[array + 6].variables
    for task in list(bench.launches):
        bench.finish(task)
    ann.delete(array)
    assert bench.rows("task_specs") == 0


def test_a_rerun_has_only_the_failed_indices_and_the_owners_environment(bench, ann):
    first = bench.submit()
    array = bench.submit(array="0,2,3,4,8", after=first, cpus=0.25, environment=[b"MINE=1"])
    with pytest.raises(InputError, match="only a job that has ended"):
        ann.rerun(array)
    bench.finish(first)
    for position, outcome in enumerate(["succeeded", "failed", "timed_out", "succeeded", "failed"], 1):
        bench.finish(array + position, Outcome(outcome))
    ann.delete(first)
    again = bench.client("admin").rerun(array, failed=True, memory="1G")
    bench.scheduler.flush()
    assert [(job.array_index, job.user) for job in ann.jobs(array=again)] == [(2, "ann"), (3, "ann"), (8, "ann")]
    launch = bench.launches[again + 1]
    assert (launch.environment, launch.request.memory) == ({b"MINE": b"1"}, 2**30)
    assert [job.array_index for job in ann.jobs(array=ann.rerun(f"{array}_4"))] == [4]
    assert sum(ann.status(ann.rerun(array)).tasks.values()) == 5
    with pytest.raises(InputError, match="nothing has failed"):
        ann.rerun(f"{array}_0", failed=True)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_running_job_is_requeued_once_with_no_retry_used(bench, ann, restarts):
    job = bench.submit(resumable=True, stop_signal="USR1", time_limit="1h")
    bench.now += 600
    ann.requeue(job, hold=True)
    ann.requeue(job)
    if restarts:
        restart(bench)
    assert {(stop.outcome, stop.signal) for stop in bench.stops} == {(Outcome.REQUEUED, signal.SIGTERM)}
    bench.finish(job)
    assert (ann.status(job).state, ann.status(job).held) == ("pending", True)
    ann.release(job)
    assert (bench.launches[job].attempt, bench.launches[job].limit) == (2, 3600)


@pytest.mark.parametrize("restarts", [False, True])
def test_ended_jobs_and_tasks_come_back_under_their_ids(bench, ann, restarts):
    job = bench.submit()
    follower, array = bench.submit(after=job), bench.submit(array=2, cpus=0.25)
    for each, outcome in ((job, Outcome.FAILED), (array + 1, Outcome.SUCCEEDED), (array + 2, Outcome.FAILED)):
        bench.finish(each, outcome)
    assert states(ann) == ["failed", "cancelled", "succeeded", "failed"]
    ann.requeue([follower, job, f"{array}_1"])
    if restarts:
        restart(bench)
    assert {each: launch.attempt for each, launch in bench.launches.items()} == {job: 2, array + 2: 2}
    assert ann.status(array).state == "running"
    for each in (job, follower, array + 2):
        bench.finish(each)
    assert states(ann) == ["succeeded"] * 4 and ann.status(array).state == "succeeded"
    assert [attempt.outcome for attempt in ann.status(job).history] == ["failed", "succeeded"]


def test_a_signal_goes_to_running_jobs_and_tasks(bench, ann):
    array, waiting = bench.submit(array=3), bench.submit()
    with pytest.raises(InputError, match="only a running job"):
        ann.signal([array, waiting], "USR1")
    with pytest.raises(InputError, match="no signal 99"):
        ann.signal(array, 99)
    ann.signal([array, f"{array}_0"], "usr1", to="all")
    assert bench.signals == [SignalRequest(array + task, 1, signal.SIGUSR1, "all") for task in (1, 2)]


def test_cancelling_by_filter_covers_only_ones_own_jobs(bench, ann):
    array = bench.submit(name="sweep", array=4)
    other, bobs = bench.submit(name="other"), bench.submit("bob", name="sweep")
    assert ann.cancel_matching(name="sweep", states=["pending"]) == [array + 3, array + 4]
    for user in ("bob", "*"):
        with pytest.raises(PermissionDeniedError):
            ann.cancel_matching(user=user)
    with pytest.raises(InputError, match="pending and running"):
        ann.cancel_matching(states=["failed"])
    assert bench.client("admin").cancel_matching(name="sweep") == []
    assert bench.client("admin").cancel_matching(user="*", name="sweep") == [array + 1, array + 2, bobs]
    assert (ann.status(other).state, len(bench.stops)) == ("pending", 2)


def test_tasks_are_named_by_index(bench, ann):
    plain, array = bench.submit(held=True), bench.submit(array="3,10-20:5,4", held=True)
    assert ann.resolve([f"{array}_10", f"{array}_[4,15-99],{plain}"]) == [
        array + 3,
        array + 2,
        array + 4,
        array + 5,
        plain,
    ]
    assert ann.status(ann.submit(WORK, after=f"{array}_15")).after == [{"job": array + 4, "on": "success"}]
    assert [job.id for job in ann.jobs(ids=[f"{array}_20", plain, 999], newest_first=True)] == [array + 5, plain]
    assert [job.waiting_for for job in ann.jobs(ids=[array, f"{array}_3"], reasons=True)] == ["held"] * 5
    for name, cause in ((f"{array}_5", "no task with index 5"), (f"{plain}_0", "not an array"), ("99_0", "no job 99")):
        with pytest.raises(NotFoundError, match=cause):
            ann.status(name)
    for name in ("2_", "_3", "2_3_4", "2_[", "1,", f"{array}_[3-4]"):
        with pytest.raises(InputError):
            ann.status(name)


@pytest.mark.parametrize("seed", range(4))
def test_the_store_and_the_core_agree_after_any_changes(bench, ann, seed):
    rng = random.Random(seed)
    ids = [bench.submit(cpus=0.5)]
    for _ in range(60):
        job, running = rng.randint(1, ids[-1]), sorted(bench.launches)
        steps = [
            lambda job=job: ids.append(
                ann.submit(WORK, cpus=0.5, array=rng.choice([None, "0-2", "0-2%1"]), after_any=rng.choice([None, job]))
            ),
            lambda job=job: ann.update(job, cpus=rng.choice([0.25, 1]), time_limit=rng.choice(["1h", None])),
            lambda job=job: ann.update(job, time_limit="2h", priority=rng.randint(0, 2)),
            lambda job=job: ann.requeue(job, hold=rng.random() < 0.3),
            lambda job=job: ann.cancel(job),
            lambda running=running: (
                running and bench.finish(running[0], rng.choice([Outcome.SUCCEEDED, Outcome.FAILED]))
            ),
            lambda: restart(bench),
        ]
        with suppress(InputError):
            rng.choices(steps, [3, 2, 2, 3, 1, 4, 1])[0]()
        bench.scheduler.flush()
        for shown in ann.jobs():
            known = bench.scheduler.core.job(shown.id)
            assert (known is None) == shown.done, shown
            if known:
                stored = (shown.resources["cpus"] * 1000, shown.time_limit, shown.priority)
                assert (known.request.millicpus, known.limit, known.priority) == stored, shown
    ann.release([*ids, *(job.id for job in ann.jobs())])
    while bench.launches:
        bench.finish(min(bench.launches))
    assert all(ann.status(job).done for job in ids)
    assert bench.scheduler.queries.counts()[1] == 0
