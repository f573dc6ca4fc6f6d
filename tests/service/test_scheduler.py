"""The scheduler's own rules, with no processes and no waiting."""

import asyncio
import os
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duetto import ExhaustedError, InputError, NotFoundError
from duetto.actors.scheduler.job_calls import JobCalls
from duetto.actors.scheduler.loop import SchedulerLoop, steady_clock
from duetto.actors.scheduler.views import node_views
from duetto.client.job_options import job_spec
from duetto.platform.api import limits
from duetto.platform.api.access import Authenticator, Caller, token_hash
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.rules import Prefetch, Rules
from duetto.platform.topology import Node


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 3}, "GPU"),
        ({"cpus": 2.5}, "CPU"),
        ({"fpgas": 1}, "FPGA"),
        ({"gpus": "h100:1"}, "h100"),
        ({"nodes": 2}, "node"),
        ({"after": 77}, "job 77"),
        ({"gpus": 1.5}, "whole GPUs"),
        ({"gpus": "v100"}, "not an amount of GPUs"),
        ({"gpus": -1}, "gpus must be at least"),
        ({"cpus": 0}, "cpus must be at least"),
        ({"cpus": float("nan")}, "cpus must be at least"),
        ({"nodes": 0}, "nodes must be at least"),
        ({"nodes": 10**12}, "nodes cannot be"),
        ({"memory": "lots"}, "not a size"),
        ({"memory": "16000"}, "a bare number is bytes"),
        ({"resumable": True, "stop_signal": "KILL"}, "cannot ask a job to stop"),
        ({"resumable": True, "stop_signal": "PAUSE"}, "not a signal"),
        ({"stop_signal": "usr1"}, "neither resumable nor preemptible"),
        ({"command": ["x"] * 300_000}, "no process can start"),
        ({"command": ["x" * 100_000] * 11, "environment": [b"A=" + b"x" * 100_000] * 11}, "no process can start"),
        ({"time_limit": "90"}, "give it a unit"),
        ({"time_limit": 0}, "time limit"),
        ({"grace": float("inf")}, "grace"),
        ({"array": "9-1"}, "must rise"),
        ({"array": "0-9%0"}, "not an array"),
        ({"array": "0-9:0"}, "not an array"),
        ({"array": "0-99999999999"}, "limit is 1,000,000"),
        ({"name": "n" * 1025}, "limit of 1,024 bytes"),
        ({"metadata": {"k": "v" * 70_000}}, "metadata"),
        ({"command": []}, "no command"),
        ({"command": "ls -l"}, "list of words"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"command": ["x" * 200_000]}, "128 KiB"),
        ({"env": {"A=B": "c"}}, "not the name"),
        ({"environment": [b"nameless"]}, "NAME=value"),
        ({"gpu": 1}, "no option 'gpu'"),
    ],
)
def test_a_bad_job_is_refused_by_name_and_leaves_nothing(bench, options, cause):
    with pytest.raises(InputError, match=cause):
        bench.submit(**options)
    assert bench.rows("jobs") == 0
    assert bench.submit() == 1


def test_a_batch_is_all_or_none(bench):
    batch = [job_spec(["a"], {}), job_spec(["b"], {"gpus": 9})]
    with pytest.raises(InputError, match="job 2 of the batch"):
        bench.scheduler.submit("ann", batch, pb.Context())
    with pytest.raises(InputError, match="10,000"):
        bench.scheduler.submit("ann", batch[:1] * (limits.BATCH + 1), pb.Context())
    assert bench.rows("jobs") == 0


def test_a_key_makes_one_job_for_each_user_even_across_a_restart(bench):
    first = bench.submit(key="k", array=3)
    with bench.stopped():
        pass
    assert bench.submit(key="k", array=3) == first
    assert bench.submit("bob", key="k") == first + 4
    with pytest.raises(InputError, match="a different one"):
        bench.submit(key="k", array=4)


def test_an_environment_is_stored_once_and_is_its_users_alone(bench):
    digest = bench.scheduler.submit(
        "ann", [job_spec(["a"], {})] * 50, pb.Context(environment=[b"S=1"])
    ).environment_digest
    again = pb.Context(environment_digest=digest)
    bench.scheduler.submit("ann", [job_spec(["b"], {})], again)
    assert bench.rows("environments") == 1
    with pytest.raises(NotFoundError):
        bench.scheduler.submit("bob", [job_spec(["env"], {})], again)


words = st.binary(min_size=1).filter(lambda word: b"\0" not in word)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(command=st.lists(words, min_size=1, max_size=3), value=words, name=st.binary(min_size=1))
def test_any_bytes_pass_through_unchanged(bench, command, value, name):
    job = bench.submit(command=command, environment=[b"V=" + value], name=name)
    launch = bench.launches[job]
    assert (launch.command, launch.environment) == (tuple(command), {b"V": value})
    bench.finish(job, Outcome.FAILED, 127, reason=os.fsdecode(command[0]))
    assert bench.call("list_jobs", pb.ListRequest(name=name)).jobs[-1].name == name


def test_a_restart_keeps_an_arrays_progress_holds_and_priorities(bench):
    array = bench.submit(array="10-20:2%1")
    bench.finish(array + 1)
    bench.call("hold", pb.JobIds(ids=[array + 3]))
    bench.call("cancel", pb.JobIds(ids=[array + 4]))
    bench.call("set_priority", pb.SetPriorityRequest(ids=[array + 5], priority=4))
    with bench.stopped():
        pass
    indices = []
    while bench.launches:
        (launch,) = bench.launches.values()
        indices.append(int(dict(launch.variables)[b"DUETTO_ARRAY_INDEX"]))
        bench.finish(launch.job)
    assert (indices[0], sorted(indices)) == (12, [12, 18, 20])
    assert bench.status(array + 5).priority == 4
    assert dict(bench.status(array).tasks) == {"succeeded": 4, "cancelled": 1, "pending": 1}
    bench.call("release", pb.JobIds(ids=[array]))
    bench.finish(array + 3)
    assert bench.status(array).state == pb.CANCELLED


def test_a_task_is_held_with_its_array(bench):
    array = bench.submit(array=2, held=True)
    assert bench.status(array + 1).held
    with pytest.raises(InputError, match=f"release {array}"):
        bench.call("release", pb.JobIds(ids=[array + 1]))


def test_a_dependant_outlives_the_deletion_of_what_it_waited_for(bench):
    first = bench.submit()
    second = bench.submit(after=first, held=True)
    bench.finish(first)
    bench.call("delete", pb.JobIds(ids=[first]))
    with bench.stopped():
        pass
    bench.call("release", pb.JobIds(ids=[second]))
    assert second in bench.launches


def test_a_result_that_comes_late_keeps_its_real_times_and_fee(bench):
    job, started = bench.submit(gpus=2), bench.now
    bench.now += 86400
    bench.finish(job, started=started + 1, seconds=1800.0)
    assert (bench.status(job).started, bench.status(job).ended) == (started + 1, started + 1801)
    assert [(row["user"], row["device_hours"], row["fee"]) for row in bench.client().usage()] == [
        ("ann", 1, pytest.approx(3))
    ]


def test_paging_with_filters_gives_each_match_once_in_either_order(bench):
    jobs = [bench.submit(f"user{n % 3}", tag=f"t{n % 2}", held=n % 5 > 0, cpus=0.01) for n in range(40)]

    def listed(**filters):
        request, ids = pb.ListRequest(page_size=3, **filters), []
        while True:
            page = bench.call("list_jobs", request)
            ids += [job.id for job in page.jobs]
            if not page.next_cursor:
                return ids
            request.cursor = page.next_cursor

    assert listed(states=[pb.PENDING, pb.RUNNING]) == listed(tag_prefix="t") == jobs
    assert listed(states=[pb.RUNNING], newest_first=True) == jobs[::5][::-1]
    assert listed(node="one") == jobs[::5]
    assert listed(user="user0", tag="t0") == jobs[::6]
    assert listed(tag="t' OR '1'='1") == []


def test_a_store_that_cannot_grow_refuses_jobs_loses_nothing_and_recovers(bench):
    running, flooding = bench.submit(), bench.submit()
    waiting = bench.submit()
    bench.store.read("PRAGMA max_page_count = 1")
    with pytest.raises(ExhaustedError, match="is full"):
        bench.submit(command=["x" * 100_000])
    bench.finish(running, Outcome.FAILED, 1, reason="r" * 100_000)
    assert not bench.acknowledged
    assert waiting not in bench.launches
    assert bench.call("why", pb.JobId(id=waiting)).code == "disk_full"
    with pytest.raises(ExhaustedError, match="in force"):
        bench.call("cancel", pb.JobIds(ids=[flooding]))
    assert [stop.job for stop in bench.stops] == [flooding]

    bench.store.read("PRAGMA max_page_count = 1000000")
    bench.scheduler.flush()
    assert (bench.status(running).state, bench.acknowledged) == (pb.FAILED, [running])
    assert waiting in bench.launches
    assert bench.submit() == waiting + 1


def test_a_node_that_keeps_failing_jobs_is_set_aside_until_resumed_even_after_a_restart(bench):
    bench.scheduler.node_up(Node("two"))
    for _ in range(5):
        bench.finish(bench.submit(hosts="one"), Outcome.LOST, None, reason="no fork", node_fault=True)
    with bench.stopped():
        pass
    node = node_views(bench.scheduler)[0]
    assert node.state == "set_aside" and "no fork" in node.reason
    job = bench.submit(hosts="one")
    assert job not in bench.launches
    bench.scheduler.resume("one")
    bench.scheduler.flush()
    assert job in bench.launches


def test_only_its_owner_sees_the_paths_in_a_failed_jobs_reason(bench):
    job = bench.submit(retries=1, retry_delay=0)
    bench.finish(job, Outcome.LOST, None, reason="could not start: /secret/folder")
    bench.finish(job, Outcome.FAILED, 127, reason="/secret/program: command not found")
    asked = {
        "status": pb.JobId(id=job),
        "why": pb.JobId(id=job),
        "wait": pb.WaitRequest(ids=[job]),
        "list_jobs": pb.ListRequest(with_commands=True, with_history=True),
    }
    for method, request in asked.items():
        assert "/secret" in str(bench.call(method, request, user="ann"))
        assert "/secret" not in str(bench.call(method, request, user="bob"))


def test_the_clock_ignores_a_jump(monkeypatch):
    clock = steady_clock()
    before = clock()
    assert before == pytest.approx(time.time(), abs=60)
    monkeypatch.setattr(time, "time", lambda: before + 10**7)
    assert 0 <= clock() - before < 600


def test_one_user_over_the_rate_is_refused_for_a_while_and_nobody_else():
    now = [0.0]
    authenticator = Authenticator({token_hash("a"): Caller("ann"), token_hash("b"): Caller("bob")}, 10, lambda: now[0])
    for _ in range(20):
        authenticator.admit("a")
    with pytest.raises(ExhaustedError, match="10 calls a second"):
        authenticator.admit("a")
    assert authenticator.admit("b").user == "bob"
    now[0] += 0.1
    assert authenticator.admit("a").user == "ann"


@pytest.mark.parametrize(("method", "outcome"), [("cancel", Outcome.CANCELLED), ("hold", Outcome.RETURNED)])
def test_a_reply_about_a_job_in_a_prefetch_queue_waits_for_its_worker(bench, method, outcome):
    with bench.stopped():
        bench.rules = Rules(lanes=Prefetch())
    bench.finish(bench.submit(cpus=2), seconds=0.01)  # so its like are known to be short
    _, ahead = bench.submit(cpus=2), bench.submit(cpus=2)
    assert bench.scheduler.prefetched() == {ahead}

    async def ask():
        loop = SchedulerLoop(pytest.fail)
        loop.attach(bench.scheduler)
        reply = asyncio.create_task(getattr(JobCalls(loop, None), method)(Caller("ann"), pb.JobIds(ids=[ahead])))
        await asyncio.sleep(0.05)
        assert not reply.done()
        assert [stop.job for stop in bench.stops] == [ahead]
        bench.finish(ahead, outcome, None, ran=False)
        await reply

    asyncio.run(ask())
    assert bench.status(ahead).attempts == 0
