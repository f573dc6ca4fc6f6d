"""Commands inside running jobs, and snapshots, against a real service with two emulated nodes."""

import hashlib
import http.server
import os
import random
import re
import signal
import subprocess
import sys
import threading
import urllib.request

import psutil
import pytest

from duetto import DuettoError, InputError, NotFoundError, PermissionDeniedError
from duetto.platform.launch.relay_frames import WINDOW_BYTES
from tests.support.service import eventually, is_running
from tests.support.terminal import Terminal

DUETTO = [sys.executable, "-m", "duetto"]


def running(client, command=("sleep", "600"), **options):
    job = client.submit(command, **options)
    eventually(lambda: client.status(job).state == "running")
    return job


def outputs(process):
    found = {"stdout": b"", "stderr": b""}
    for stream, data in process:
        found[stream] += data
    return found["stdout"], found["stderr"], process.wait()


def first_line(process):
    line = b""
    for _, data in process:
        line += data
        if b"\n" in line:
            return line.strip().decode()
    raise AssertionError(line)


def test_a_command_has_its_nodes_environment_and_its_own_streams_and_status(client, tmp_path):
    job = running(client, nodes=2, env={"KEPT": "1", "GONE": "1"})
    nodes = [share.node for share in client.status(job).allocation]
    script = 'echo $DUETTO_NODE $KEPT ${GONE-unset} "$NEW" $PWD; cat >/dev/stderr; exit 3'
    for where in ({"rank": 1}, {"node": nodes[1]}):
        process = client.exec(job, ["sh", "-c", script], env={"GONE": None, "NEW": "a  b"}, cwd=tmp_path, **where)
        process.write(b"\xff\0input")
        process.close_input()
        assert outputs(process) == (f"{nodes[1]} 1 unset a  b {tmp_path}\n".encode(), b"\xff\0input", 3)
        assert (process.node, process.rank, process.signal) == (nodes[1], 1, None)
    assert outputs(client.exec(job, ["no-such"])) == (b"", b"duetto: no-such: command not found\n", 127)
    assert outputs(client.exec(job, ["true"], cwd="/no/such"))[2] == 126
    assert client.status(job).state == "running"


def test_bad_calls_are_refused_by_name(client, service):
    job, held = running(client), client.submit(["true"], held=True)
    (ended,) = client.wait(client.submit(["true"]))
    for error, text, process in [
        (NotFoundError, "no rank 1", client.exec(job, ["true"], rank=1)),
        (NotFoundError, "does not run on 'c'", client.exec(job, ["true"], node="c")),
        (NotFoundError, "no job", client.exec(10**9, ["true"])),
        (DuettoError, "has not started", client.exec(held, ["true"])),
        (DuettoError, "has ended", client.exec(ended.id, ["true"])),
        (InputError, "NUL", client.exec(job, ["a\0"])),
        (InputError, "only an interactive job", client.exec(job, ["true"], main=True)),
    ]:
        with pytest.raises(error, match=text):
            process.wait()
    with service.client(client.create_token("eve")["secret"]) as eve:
        for process in (eve.exec(job, ["true"]), eve.connect(job, 1)):
            with pytest.raises(PermissionDeniedError):
                process.wait()
        own = running(eve)
        assert (eve.exec(own, ["true"]).wait(), client.exec(own, ["true"]).wait()) == (0, 0)


def test_many_commands_run_at_once_and_each_gets_its_own_signal(client):
    job = running(client)
    processes = [client.exec(job, ["sh", "-c", f"echo {number}; exec sleep 600"]) for number in range(12)]
    assert [first_line(process) for process in processes] == [str(number) for number in range(12)]
    for process, number in zip(processes, [signal.SIGUSR1, signal.SIGKILL] * 6, strict=True):
        process.send_signal(number)
        assert (process.wait(), process.signal) == (128 + number, number)


def test_a_slow_reader_holds_back_only_its_own_command(client):
    job, data = running(client), random.Random(0).randbytes(8 * WINDOW_BYTES)
    process = client.exec(job, ["cat"])
    writer = threading.Thread(target=lambda: (process.write(data), process.close_input()))
    writer.start()
    process.wait_started()
    command = psutil.Process(process.pid)
    eventually(lambda: command.io_counters().write_chars >= WINDOW_BYTES)
    process.send_signal(signal.SIGCONT)
    assert client.exec(job, ["true"]).wait() == 0
    assert client.wait(client.submit(["true"]))[0].state == "succeeded"
    assert writer.is_alive()
    assert command.io_counters().write_chars < 2 * WINDOW_BYTES
    assert hashlib.sha256(outputs(process)[0]).digest() == hashlib.sha256(data).digest()
    writer.join()


def test_a_command_ends_with_its_caller_its_job_and_takes_its_children_along(client):
    job, script = running(client), "setsid sleep 600 & echo $!; "
    closed, left, ended = (client.exec(job, ["sh", "-c", script + rest]) for rest in ("wait", "true", "wait"))
    children = [int(first_line(process)) for process in (closed, left, ended)]
    closed.close()
    assert left.wait() == 0
    eventually(lambda: [is_running(pid) for pid in children] == [False, False, True])
    client.cancel(job)
    assert ended.wait() == 143
    client.wait(job)
    assert not is_running(children[2])


@pytest.mark.parametrize(("status", "state"), [(0, "succeeded"), (5, "failed"), (143, "failed")])
def test_a_command_for_the_first_node_only_runs_once_while_the_others_are_held(client, tmp_path, status, state):
    script = f"echo $DUETTO_RANK >>ran; until [ -e go ]; do sleep 0.02; done; exit {status}"
    job = running(client, ["sh", "-c", script], nodes=2, first_node_only=True, cwd=tmp_path)
    other = client.exec(job, ["sh", "-c", "echo $DUETTO_RANK; exec sleep 600"], rank=1)
    assert first_line(other) == "1"
    (tmp_path / "go").touch()
    assert other.wait() == 143
    (ended,) = client.wait(job)
    assert (ended.state, ended.exit_code, ended.reason or "") == (state, status, "")
    assert (tmp_path / "ran").read_text() == "0\n"


def test_run_gives_a_real_terminal_and_puts_it_back(client, service):
    environment = {**service.env, "SHELL": "/bin/sh", "PS1": "ready> ", "TERM": "vt220"}
    with Terminal([*DUETTO, "run", "--gpus", "1"], size=(30, 100), env=environment) as terminal:
        job = int(terminal.expect(r"Job (\d+) is running on a")[1])
        terminal.expect("ready> ")
        terminal.type("stty size; tty; echo $TERM </dev/tty\r")
        terminal.expect(r"30 100\r\n/dev/pts/\d+\r\nvt220")
        terminal.resize(41, 132)
        terminal.type("until stty size | grep 41; do sleep 0.02; done; sh -c 'echo sleep$((1+1)); exec sleep 600'\r")
        terminal.expect("41 132\r\nsleep2")
        terminal.type("\x03")
        terminal.expect("ready> ")
        terminal.type("exit 9\r")
        assert terminal.wait() == 9
        assert terminal.modes() == terminal.first_modes
    assert (client.status(job).state, client.status(job).exit_code) == ("failed", 9)


def test_run_and_exec_take_piped_input_and_keep_the_streams_apart(client, service):
    script = "tr a-z A-Z; test -t 1 || echo piped >&2; exit 4"
    for words in (["run"], ["exec", running(client)]):
        result = service.run(*words, "--", "sh", "-c", script, input="one\ntwo", status=4)
        assert (result.stdout, result.stderr) == ("ONE\nTWO", "piped\n")


@pytest.mark.usefixtures("only_if_slow")
def test_an_interactive_job_ends_with_its_caller_however_that_ends(client, service):
    environment = {**service.env, "PS1": "ready> "}
    shell = [*DUETTO, "run", "--grace", "10m", "--", "bash", "--norc"]
    for end in ("kill", "terminate", "cancel"):
        with Terminal(shell, env=environment) as terminal:
            job = int(terminal.expect(r"Job (\d+) is running")[1])
            terminal.expect("ready> ")
            client.cancel(job) if end == "cancel" else getattr(terminal.process, end)()
            assert client.wait(job, timeout=120)[0].state in ("failed", "cancelled")
            assert terminal.wait() != 0
            assert end == "kill" or terminal.modes() == terminal.first_modes
            assert end != "cancel" or f"Job {job} cancelled" in terminal.text
    with Terminal([*DUETTO, "run", "--hold"], env=environment) as terminal:
        job = int(terminal.expect(r"Job (\d+) is waiting: .*held")[1])
        terminal.type("\x03")
        assert (terminal.wait(), client.status(job).state) == (130, "cancelled")
    result = service.run("run", "--time", "1s", "sleep", "600", status=143, stdin=subprocess.DEVNULL)
    assert "reached its time limit" in result.stderr


def test_a_port_in_a_job_is_reached_from_here(client, service, tmp_path):
    (tmp_path / "page").write_bytes(page := random.Random(0).randbytes(3 * WINDOW_BYTES))
    job = running(client, [sys.executable, "-um", http.server.__name__, "0", "-b", "127.0.0.1"], cwd=tmp_path)
    port = int(eventually(lambda: re.search(rb"port (\d+) ", client.logs(job)))[1])
    refused = service.run("forward", job, port, status=2).stderr
    assert f"cannot listen on port {port} here" in refused
    with Terminal([*DUETTO, "forward", job, f"0:{port}"], env=service.env) as terminal:
        local = terminal.expect(r"localhost:(\d+) ")[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(2):
            with opener.open(f"http://127.0.0.1:{local}/page", timeout=120) as reply:
                assert reply.read() == page
        client.cancel(job)
        assert terminal.wait() == 0


@pytest.mark.usefixtures("only_if_slow")
@pytest.mark.parametrize("victim", ["stop", "kill", "ray::Worker", "ray::SchedulerActor"])
def test_nothing_is_lost_or_repeated_through_a_restart(client, service, victim):
    job, done, sent = running(client), threading.Event(), []
    process = client.exec(job, ["sh", "-c", "cat; exit 6"])

    def write():
        while not done.wait(0.002):
            sent.append(b"%d\n" % len(sent))
            process.write(sent[-1])
        process.close_input()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        first = next(iter(process))[1]
        process.on_connection = (changes := []).append
        if victim.startswith("ray::"):
            service.processes(victim)[0].kill()
        else:
            getattr(service, victim)()
            service.start()
        eventually(lambda: True in changes)
    finally:
        done.set()
    rest, _, status = outputs(process)
    writer.join()
    assert (first + rest, status) == (b"".join(sent), 6)


def test_a_snapshot_is_stored_once_ignores_later_edits_and_leaves_only_what_the_job_wrote(client, service, tmp_path):
    code, work = tmp_path / "code", tmp_path / "work"
    (code / "results").mkdir(parents=True)
    for name, text in {".gitignore": "*.big", "data.big": "", "kept": "1", "changed": "1"}.items():
        (code / name).write_text(text)
    (code / "link").symlink_to("kept")
    (code / "run").write_text("#!/bin/sh\nls; cat link; echo 2 >changed; echo $DUETTO_SUBMIT_DIR >results/made")
    (code / "run").chmod(0o700)
    options = {"snapshot": True, "cwd": code, "env": {"DUETTO_WORK_ROOT": str(work)}, "held": True}
    before = set(service.home.glob("uploads/*/*"))
    job = client.submit(["./run"], **options)
    os.utime(code / "kept", (0, 0))
    again = client.submit(["true"], **options)
    assert len(set(service.home.glob("uploads/*/*")) - before) == 1
    (code / "kept").write_text("edited")
    client.release([job, again])
    assert [ended.state for ended in client.wait([job, again])] == ["succeeded"] * 2
    assert client.logs(job) == b"changed\nkept\nlink\nresults\nrun\n1"
    (folder,) = work.glob("[!.]*")
    left = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if not path.is_dir()}
    assert (folder.name.partition("-")[0], left) == (str(job), {"changed": "2\n", "results/made": f"{code}\n"})
    assert (code / "changed").read_text() == "1"
    with pytest.raises(InputError, match="no upload named"):
        client.submit(["true"], snapshot="snapshot-0.zip")


def test_commands_and_later_attempts_share_a_snapshots_folder(client, tmp_path):
    (tmp_path / "code/inner").mkdir(parents=True)
    (tmp_path / "code/inner/file").write_text("code")
    options = {"snapshot": True, "cwd": tmp_path / "code", "env": {"DUETTO_WORK_ROOT": str(tmp_path / "work")}}
    script = "cat checkpoint inner/file && exit; until [ -e checkpoint ]; do sleep 0.02; done; exit 1"
    job = running(client, ["sh", "-c", script], retries=1, retry_delay=0, **options)
    assert outputs(client.exec(job, ["cat", "file"], cwd="inner"))[0] == b"code"
    client.exec(job, ["sh", "-c", "printf saved >draft; mv draft checkpoint"]).wait()
    assert client.wait(job)[0].state == "succeeded"
    assert client.logs(job) == b"savedcode"


def test_a_missing_image_is_a_clear_error(client):
    (job,) = client.wait(client.submit(["true"], image="/no/such.sif"))
    assert job.exit_code == 126
    assert re.fullmatch(rb"duetto: the image /no/such.sif is not on node \w, or cannot be read\n", client.logs(job.id))


@pytest.mark.usefixtures("only_if_slow")
def test_a_snapshot_is_removed_with_the_last_job_that_has_it(client, service, tmp_path):
    jobs = []
    for text in ("deleted", "stored"):
        (tmp_path / "file").write_text(text)
        jobs += client.wait(
            client.submit(["true"], snapshot=True, cwd=tmp_path, env={"HOME": str(service.home.parent)})
        )
    deleted, stored = (next(service.home.glob(f"uploads/*/{client.status(job.id).snapshot}")) for job in jobs)
    client.delete(jobs[0].id)
    service.stop()
    for path in (deleted, stored):
        os.utime(path, (0, 0))
    service.start()
    eventually(lambda: not deleted.exists())
    assert stored.exists()
