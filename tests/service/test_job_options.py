"""What a job's options become on their way to the core and to its nodes."""

import signal
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duetto import InputError, PermissionDeniedError, UnauthenticatedError
from duetto.actors.scheduler.job_tokens import JobTokens
from duetto.client import literal_path
from duetto.client.moments import parse_moment
from duetto.platform.api.access import Authenticator, Caller, token_hash
from duetto.platform.api.output_paths import expand_path
from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import JOB_FOLDER, LimitWarning
from duetto.platform.topology import Node
from duetto.platform.units import parse_duration


@pytest.fixture
def cluster(unstarted):
    unstarted.nodes = [Node(f"n-{number:02}", cpus=2) for number in range(1, 5)]
    yield unstarted.start()
    unstarted.store.close()


def nodes_of(launch):
    return sorted(share.node for share in launch.shares)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "out-{job}"}, "'{job}' in the path"),
        ({"error": "a{b"}, "double a brace"),
        ({"output": "{name:04}"}, "not a placeholder"),
        ({"script": "echo"}, "must begin with #!"),
        ({"script": "#!/bin/sh\r\necho\r\n"}, "Windows line endings"),
        ({"files": {"../up": "x"}}, "plain name"),
        ({"files": {"big": bytes(5 * 2**20)}}, "limit of 4 MiB"),
        ({"not_before": "soon"}, "is not a time"),
        ({"not_before": float("nan")}, "earliest start"),
        ({"hosts": [""]}, "empty name"),
        ({"excluded_hosts": "two-[1-2]"}, "two-1"),
        ({"hosts": "n[1-999999999]"}, "limit of 100,000"),
        ({"warn_before": "1m"}, "needs a signal"),
        ({"warn_signal": "USR1", "warn_to": "some"}, "main, commands and all"),
        ({"requeue_at_limit": True}, "only a resumable job"),
        ({"ray_max_jobs": -1}, "Ray cluster"),
        ({"after": ""}, "not a job's id"),
    ],
)
def test_a_bad_option_is_refused_by_name(bench, options, cause):
    with pytest.raises(InputError, match=cause):
        bench.client().submit(["work"], **options)
    assert bench.rows("jobs") == 0


def test_files_and_signals_reach_the_launch(cluster):
    array = cluster.submit(
        command=["train.sh", "--fast"],
        name="../{id}",
        cwd="/data",
        array="7",
        nodes=2,
        hosts="n-[01-03]",
        excluded_hosts="n-02",
        output="{name}/{array}_{index:03}.{attempt}.{rank}.{node}.{{x}}",
        script="#!/bin/sh\n",
        files={"notes": b"\xff"},
        warn_signal="USR2",
        resumable=True,
        stop_signal="USR1",
        requeue_at_limit=True,
    )
    launch = cluster.launches[array + 1]
    assert nodes_of(launch) == ["n-01", "n-03"]
    paths = [f".._{{id}}/1_007.1.{rank}.{share.node}.{{x}}" for rank, share in enumerate(launch.shares)]
    assert launch.outputs == tuple(path.encode() for path in paths)
    assert launch.command == (JOB_FOLDER + b"script", b"--fast")
    assert dict(launch.files) == {b"notes": b"\xff", b"script": b"#!/bin/sh\n"}
    assert (launch.warning, launch.limit_signal) == (LimitWarning(signal.SIGUSR2, 60), signal.SIGUSR1)
    assert [cluster.client(user).status("1_7").output for user in ("ann", "bob")] == [f"/data/{paths[0]}", ""]


@settings(max_examples=100, derandomize=True)
@given(st.text("{}:/.id04"), st.text("{}/.id\0"))
def test_users_text_stays_text_in_a_path(literal, name):
    assert expand_path(literal_path(literal).encode(), {"id": 1}) == literal.encode()
    expanded = expand_path(b"{name}", {"id": 1, "name": name.encode()})
    assert len(expanded) == len(name) and b"/" not in expanded and expanded not in (b".", b"..")


def test_start_times_singletons_and_corresponding_tasks_outlive_a_restart(cluster):
    later = cluster.submit(not_before="10m")
    first, second = (cluster.submit(name="one", singleton=True) for _ in range(2))
    array = cluster.submit(array="0-3", cpus=0.25)
    follower = cluster.submit(array="1-3", after_corresponding=array, cpus=0.25)
    with pytest.raises(InputError, match="same indices"):
        cluster.submit(array="0,2", after_corresponding=array)
    cluster.finish(array + 2, Outcome.FAILED)
    cluster.now += 300
    with cluster.stopped():
        pass
    cluster.finish(array + 4)
    assert set(cluster.launches) == {first, array + 1, array + 3, follower + 3}
    assert cluster.client().status(f"{follower}_1").state == "cancelled"
    cluster.now += 300
    cluster.finish(first)
    assert {later, second} <= cluster.launches.keys()


def test_a_model_may_be_spelt_in_either_case(bench):
    assert bench.launches[bench.submit(gpus="V100:1")].request.models == ("v100",)


@pytest.mark.parametrize(("text", "hours"), [("2-00", 48), ("1-12", 36), ("1-00:30", 24.5), ("0-01:30:00", 1.5)])
def test_durations_in_days_and_hours(text, hours):
    assert parse_duration(text) == hours * 3600


def test_minutes_or_hours_is_not_guessed():
    with pytest.raises(InputError, match="write 1m5s or 1h5m"):
        parse_duration("01:05")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("now", "01-05 12:00"), ("+90m", "01-05 13:30"), ("18:00", "01-05 18:00"), ("8:00", "01-06 08:00")],
)
def test_moments(text, expected):
    assert parse_moment(text, datetime(2027, 1, 5, 12).timestamp()) == parse_moment(f"2027-{expected}")


def test_a_jobs_token_acts_as_its_owner_while_its_attempt_lasts(bench):
    def authenticator():
        tokens = JobTokens("secret", bench.scheduler.open_run, administrator="boss")
        bench.scheduler.give_tokens(tokens)
        made = Authenticator({token_hash("anns"): Caller("ann", admin=True)}, 1000, lambda: 0)
        made.identify_job = tokens.identify
        return made

    authenticator()
    job, other = bench.submit(retries=1, retry_delay=0), bench.submit("boss")
    token, others = (dict(bench.launches[each].variables)[b"DUETTO_TOKEN"].decode() for each in (job, other))
    with bench.stopped():
        pass
    checker = authenticator()
    assert (checker.identify(token), checker.identify(others).admin) == (Caller("ann", job=job), True)
    child = bench.client().status(bench.client(checker.identify(token)).submit(["work"], held=True))
    assert (child.user, child.submitted_by) == ("ann", job)
    with pytest.raises(UnauthenticatedError):
        checker.identify(token.replace(f"_{job}_", f"_{other}_"))
    checker.callers.clear()
    with pytest.raises(PermissionDeniedError, match="no token any more"):
        bench.client(checker.identify(token)).submit(["work"])
    bench.finish(job, Outcome.FAILED)
    assert bench.launches[job].attempt == 2
    with pytest.raises(UnauthenticatedError, match="no longer running"):
        checker.identify(token)
