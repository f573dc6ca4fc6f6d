"""The client and the commands, against one real service."""

import csv
import json
import os
import subprocess
import sys

import pytest

from duetto import InputError, NotFoundError, WaitTimeoutError
from duetto.policies.dual import policy as dual
from tests.support.service import Service, eventually, is_running

TOPOLOGY = """
nodes:
  - {name: a, cpus: 2, devices: [{kind: gpu, model: v100, count: 2, price: 3600, speed: 2}]}
  - {name: b, cpus: 2, labels: {room: cold}, devices: [{kind: fpga, model: u280}]}
"""
SLEEP = ["sleep", "600"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queue")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    with Service(folder, "--topology", folder / "topology.yaml", "node.max_log_bytes=4MiB") as service:
        yield service


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client
        left = [job.id for job in client.jobs(states=["pending", "running"])]
        client.cancel(left)
        client.wait(left)


def running(client, *arguments, **options):
    job = client.submit(*arguments, **options)
    eventually(lambda: client.status(job).state == "running")
    return job


def test_info_names_the_addresses_the_token_and_what_is_emulated(service):
    info = json.loads(service.run("info", "--json").stdout)
    assert info["address"].startswith("127.0.0.1:") and info["http_address"].startswith("http://127.0.0.1:")
    assert (info["policy"], [node["emulated"] for node in info["nodes"]]) == ("dual", [True, True])
    with open(info["token_file"]) as file:  # noqa: PTH123
        assert file.read() == service.token


def test_a_job_runs_in_the_submitters_place_with_its_own_devices_and_any_bytes(service, tmp_path):
    script = b'printf "%s|" "$1" "$MINE" "$PWD" "$CUDA_VISIBLE_DEVICES" "$(umask)"; echo err >&2; exit 7'
    words = ["submit", "--wait", "--gpus", "v100:2", "--", "sh", "-c", script, "sh", b"\xff $(id); --json"]
    result = service.run(*words, status=7, env={"MINE": "é\n"}, cwd=tmp_path, text=False, umask=0o027)
    assert result.stdout == b"\xff $(id); --json|" + f"é\n|{tmp_path}|0,1|0027|err\n".encode()


def test_submit_prints_the_id_alone_and_status_and_list_agree(service, client):
    job = int(service.run("submit", "--name", "x\x1b[2J\ny", "--hold", "--mem", "1G", "true").stdout)
    status = json.loads(service.run("status", job, "--json").stdout)
    assert [status[key] for key in ("id", "state", "exit_code", "attempts")] == [job, "pending", None, 0]
    assert json.loads(service.run("list", "--json").stdout) == [status]
    for text in (service.run("list").stdout, service.run("status", job).stdout):
        assert r"x\x1b[2J\ny" in text and "pending (held)" in text
    service.run("priority", job, "-3")
    assert "held" in service.run("why", job).stdout
    service.run("release", job)
    assert json.loads(service.run("wait", job, "--json").stdout)[0]["priority"] == -3


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["submit", "--gpus", "3", "true"], "GPU"), (["status", "999999"], "no job 999999"), (["drain", "z"], "no node")],
)
def test_a_mistake_gives_one_line_and_status_2(service, words, cause):
    result = service.run(*words, status=2)
    assert cause in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


def test_a_missing_command_fails_alone_and_says_why(client):
    missing, fine = client.wait(client.submit_many([{"command": [b"no-such-\xff"]}, {"command": ["true"]}]))
    assert (missing.state, missing.exit_code, fine.state) == ("failed", 127, "succeeded")
    assert "no-such-" in missing.reason


def test_many_jobs_each_run_once_and_come_back_in_order(client, tmp_path):
    script = ["sh", "-c", "echo $N >> ran"]
    ids = client.submit_many({"command": script, "env": {"N": str(n)}, "cwd": tmp_path} for n in range(200))
    jobs = client.wait(ids[::-1])
    assert [(job.id, job.state, job.attempts) for job in jobs] == [(job, "succeeded", 1) for job in ids[::-1]]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(200))
    assert {job.allocation[0].node for job in jobs} == {"a", "b"}


def test_a_long_list_goes_in_batches_and_a_refusal_says_what_was_accepted(client):
    with pytest.raises(InputError, match="first 4,000 jobs were accepted") as refusal:
        client.submit_many([*[{"command": ["true"], "held": True}] * 4000, {"command": ["true"], "fpgas": 2}])
    assert [job.id for job in client.jobs(states="pending")] == refusal.value.submitted


def test_an_array_has_one_id_for_waiting_depending_and_output(service, client):
    array = client.submit(["sh", "-c", "echo $DUETTO_ARRAY_INDEX; [ $DUETTO_ARRAY_INDEX != 5 ]"], array="1-5:2%2")
    after, rescue = client.submit(["true"], after=array), client.submit(["true"], after_failure=array)
    whole, doomed, rescued = client.wait([array, after, rescue])
    assert (whole.state, whole.exit_code, whole.tasks) == ("failed", 1, {"failed": 1, "succeeded": 2})
    assert (doomed.state, doomed.attempts, rescued.state) == ("cancelled", 0, "succeeded")
    assert str(array) in doomed.reason
    assert service.run("logs", array).stdout == "1\n3\n5\n"


def test_logs_are_followed_through_a_retry(client):
    job = client.submit(["sh", "-c", "echo try $DUETTO_ATTEMPT; [ $DUETTO_ATTEMPT = 2 ]"], retries=3, retry_delay=0)
    assert b"".join(client.stream_logs(job, attempt=1)) == b"try 1\ntry 2\n"
    assert (client.logs(job), client.logs(job, attempt=1)) == (b"try 2\n", b"try 1\n")
    assert [attempt.outcome for attempt in client.status(job).history] == ["failed", "succeeded"]


def test_a_flood_is_capped_and_a_reader_that_stops_holds_nobody_up(client):
    flood = client.submit(["head", "-c", "30000000", "/dev/zero"])
    stalled = client.stream_logs(flood)
    next(stalled)
    assert [job.state for job in client.wait([flood, client.submit(["true"])])] == ["succeeded"] * 2
    assert 2**22 <= len(client.logs(flood)) <= 2**22 + 2**17  # with its last 64 KiB
    stalled.close()


def test_cancel_ends_the_whole_tree_and_is_never_a_success(service, client, tmp_path):
    script = "trap 'exit 0' TERM; (trap '' TERM; setsid sleep 600 & echo $! > pid; wait) & wait"
    words = [sys.executable, "-m", "duetto", "submit", "--wait", "--grace", "200ms", "sh", "-c", script]
    with subprocess.Popen(words, env=service.env, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as submit:
        job = int(submit.stderr.readline().split()[-1].rstrip("."))
        child = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        service.run("cancel", job)
        assert submit.wait() == 143
    assert not is_running(child)
    assert (client.status(job).state, client.status(job).reason[:12]) == ("cancelled", "cancelled by")


def test_a_time_limit_and_a_wait_that_times_out(client):
    job = client.submit(SLEEP, time_limit="100ms")
    assert client.wait(job)[0].state == client.wait([str(job)], timeout=0)[0].state == "timed_out"
    with pytest.raises(WaitTimeoutError, match="still"):
        client.wait(client.submit(SLEEP), timeout=0.1)


def test_preemption_signals_a_job_and_runs_it_again(client, tmp_path):
    script = "[ -e saved ] && exit 0; trap 'touch saved; exit 1' TERM; touch ready; sleep 600 & wait"
    meek = client.submit(["sh", "-c", script], gpus=2, preemptible=True, cwd=tmp_path)
    eventually((tmp_path / "ready").exists)
    client.wait([client.submit(["true"], gpus=1, priority=1), meek])
    assert [attempt.outcome for attempt in client.status(meek).history] == ["preempted", "succeeded"]


def test_why_nodes_drain_and_usage(service, client):
    first = running(client, SLEEP, gpus=2, time_limit=500, estimate=1000)
    second = client.submit(["true"], gpus=1)
    why = client.why(second)
    assert why["code"] == "resources" and "GPU" in why["message"]
    assert why["expected_start"] == pytest.approx(client.status(first).started + 500, abs=5)
    service.run("drain", "a", "--reason", "new fans")
    assert all(part in service.run("nodes").stdout for part in ("drained", "new fans", "0 of 2 v100 (emulated)"))
    client.cancel(first)
    client.wait(first)
    assert client.why(second)["code"] == "no_node"
    client.resume("a")
    client.wait(second)
    (row,) = [row for row in json.loads(service.run("usage", "--json").stdout) if row["model"] == "v100"]
    assert row["fee"] == pytest.approx(row["device_hours"] * 3600) and row["fee"] > 0


def test_deleting_a_job_removes_its_output_from_the_node(service, client):
    job = client.submit(["echo", "delete-this-output"])
    client.wait(job)

    def copies():
        return subprocess.run(
            ["grep", "-rlsx", "delete-this-output", service.home / "nodes"], capture_output=True
        ).stdout

    assert copies()
    client.delete(job)
    with pytest.raises(NotFoundError):
        client.status(job)
    eventually(lambda: not copies())


def test_a_switch_of_policy_and_a_roll_back_disturb_no_job(service, client, tmp_path):
    job, waiting = running(client, SLEEP, fpgas=1), client.submit(["true"], fpgas=1)
    (tmp_path / "new.safetensors").write_bytes(dual.SHIPPED_WEIGHTS.read_bytes())
    service.run("policy", "set", "new.safetensors", cwd=tmp_path)
    (tmp_path / "new.safetensors").write_bytes(b"overwritten")
    with pytest.raises(InputError, match="new.safetensors"):  # noqa: RUF043
        client.set_policy(tmp_path / "new.safetensors")
    assert client.set_policy("fifo") == "fifo"
    assert client.roll_back_policy() == str(tmp_path / "new.safetensors")
    assert client.roll_back_policy() == "dual"
    with pytest.raises(InputError, match="nothing to roll back"):
        client.roll_back_policy()
    assert (client.status(job).state, client.status(job).attempts) == ("running", 1)
    client.cancel(job)
    assert client.wait(waiting)[0].state == "succeeded"
    assert not os.listdir(service.home / "policies")  # noqa: PTH208


def test_the_history_exports_as_a_trace_that_replays(service, client, tmp_path):
    (job,) = client.wait(client.submit(["sleep", "0.1"], gpus=1, name="=cmd(),\n", estimate=9))
    trace, nodes = tmp_path / "history.csv", tmp_path / "nodes.yaml"
    exported = json.loads(service.run("export", trace, "--topology", nodes, "--json").stdout)
    with trace.open(newline="") as file:
        (row,) = [row for row in csv.DictReader(file) if row["id"] == str(job.id)]
    assert float(row["runtime"]) == pytest.approx(2 * (job.ended - job.started), abs=0.002)
    assert (row["gpus"], row["estimate"]) == ("1", "9") and not row["name"].startswith("=")
    replayed = json.loads(service.run("simulate", trace, "-t", nodes, "-p", "fifo", "--json").stdout)
    assert (replayed["jobs"], replayed["skipped"]) == (exported["jobs"], 0)


def test_the_service_stays_clear_of_torch_and_clients_of_heavy_imports(service, client):
    (scheduler,) = service.processes("SchedulerActor")
    assert not any("libtorch" in mapping.path for mapping in scheduler.memory_maps())
    commands = "submit status list logs cancel wait why info nodes up down".split()  # noqa: SIM905
    code = f"import sys, {', '.join(f'duetto.cli.commands.{name}' for name in commands)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "hydra", "numpy", "torch"} & set(loaded)
    assert client.info()["fallbacks"] <= client.info()["totals"]["rounds"] // 10


def test_waiting_for_a_gang_shows_every_rank_in_whole_lines(service, tmp_path):
    script = "printf 'rank '; touch $DUETTO_RANK; until [ -e 0 -a -e 1 ]; do sleep 0.01; done; printf $DUETTO_RANK"
    result = service.run("submit", "--wait", "--nodes", "2", "sh", "-c", script, cwd=tmp_path)
    assert sorted(result.stdout.splitlines()) == ["rank 0", "rank 1"]


def test_input_that_a_job_would_never_see_is_refused_or_warned_of(service):
    assert "would run nothing" in service.run("submit", "--", "/bin/bash", "-e", input="echo hi", status=2).stderr
    assert "does not get this standard input" in service.run("submit", "wc", input="words").stderr
    assert not service.run("submit", "true", stdin=subprocess.DEVNULL).stderr


def test_the_longest_command_that_is_accepted_starts(client):
    def command(words):
        return ["true", *["x" * 1000] * words]

    with pytest.raises(InputError, match="no process can start"):
        client.submit(command(2085), inherit_env=False)
    assert client.wait(client.submit(command(2013), inherit_env=False))[0].state == "succeeded"


def test_extreme_arguments_of_the_client_work_or_are_named(client):
    job = client.submit(["true"])
    assert client.wait(job, timeout=float("inf")) == client.wait(job, timeout=1e300) == client.wait(job, timeout=-1)
    for name, call in {
        "timeout": lambda: client.wait(job, timeout=float("nan")),
        "attempt": lambda: client.logs(job, attempt=2**40),
        "rank": lambda: client.logs(job, rank="first"),
        "priority": lambda: client.set_priority(job, 2**31),
        "limit": lambda: list(client.jobs(limit=-1)),
        "user": lambda: list(client.jobs(user="\udcff")),
        "since": lambda: client.usage(since="yesterday"),
        "id": lambda: client.revoke_token(2**70),
    }.items():
        with pytest.raises(InputError, match=name):
            call()


def test_any_job_may_report_its_progress(service, client, tmp_path):
    script = 'echo 1 4 >"$DUETTO_PROGRESS"; until [ -e go ]; do sleep 0.02; done; echo 3 4 >"$DUETTO_PROGRESS"; exit 1'
    job, silent = client.submit(["sh", "-c", script], cwd=tmp_path), running(client, SLEEP)
    eventually(lambda: client.status(job).progress == 0.25)
    assert all("25%" in service.run(*words).stdout for words in (["status", job], ["list"], ["why", job]))
    (tmp_path / "go").touch()
    assert (client.wait(job)[0].progress, client.status(silent).progress) == (0.75, None)
