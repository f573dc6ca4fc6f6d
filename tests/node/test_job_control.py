"""What can be asked of a job on its node: files, signals, limits, further commands, measurements and checks."""

import os
import signal
import sys
from pathlib import Path

import pytest

from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.devices import gpus
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.sysfs import find_processors
from duetto.platform.errors import DuettoError
from duetto.platform.launch import executor
from duetto.platform.launch.messages import JOB_FOLDER, LimitChange, LimitWarning, NodeSettings, SignalRequest
from duetto.platform.topology import Node
from tests.support.service import eventually

KEY = (1, 1, 0)
WAIT = "until [ -e go ]; do sleep 0.01; done"
TWO_NODES = (Share("n", "cpu"),) * 2


def start_process(machine, script, key=KEY, **options):
    """The script's standard input holds one line."""
    read, write = os.pipe()
    os.write(write, b"passed\n")
    os.close(write)
    try:
        command = (b"sh", b"-c", script.encode())
        machine.loop.run_until_complete(machine.executor.start_process(key, command, read, **options))
    finally:
        os.close(read)


def test_output_and_errors_go_to_the_files_named(machine):
    both = "cat; echo out; echo err >&2"
    (machine.folder / "in").write_text("in\n")
    machine.run(both, outputs=(b"o",), input=b"in", umask=0o027)
    assert ((machine.folder / "o").read_text(), (machine.folder / "o").stat().st_mode & 0o777) == (
        "in\nout\nerr\n",
        0o640,
    )
    machine.run(both, outputs=(b"o",), errors=(b"e",))
    _, log = machine.run(both, errors=(b"e",), append=True)
    assert [(machine.folder / name).read_text() for name in "oe"] == ["out\n", "err\nerr\n"]
    assert log == b"duetto: the job's error output goes to e\nout\n"
    machine.run("echo more", outputs=(b"o", b"o"), shares=TWO_NODES, member={"rank": 1})
    assert (machine.folder / "o").read_text() == "out\nmore\n"


def test_a_forked_command_that_cannot_start_says_why(machine):
    result, _ = machine.run("touch ran", outputs=(b"missing/o",))
    assert (result.exit_code, result.reason) == (126, "cannot open missing/o: No such file or directory")
    assert not (machine.folder / "ran").exists()
    result, _ = machine.run(("no-such-program",), outputs=(b"o",))
    assert (result.exit_code, result.reason) == (127, "no-such-program: command not found")
    assert machine.run("exit 127", outputs=(b"o",))[0].reason == ""
    machine.run("grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd", outputs=(b"o",))
    _, blocked, _, ignored, *descriptors = (machine.folder / "o").read_text().split()
    assert (int(blocked, 16), int(ignored, 16) & 0x7FFFFFFF, descriptors) == (0, 0, ["0", "1", "2", "3"])


def test_stored_files_last_for_the_attempt_alone(machine):
    (machine.folder / "upload").write_text("copied\n")
    script = b'#!/bin/sh\ncat "$1" "$DATA"; cd "$DUETTO_JOB_DIR"; mkdir -p a/b; chmod 0 a; echo $PWD'
    _, log = machine.run(
        (JOB_FOLDER + b"script", JOB_FOLDER + b"copy"),
        files=((b"script", script), (b"data", b"stored\n")),
        variables=((b"DATA", JOB_FOLDER + b"data"),),
        member={"copies": ((b"copy", str(machine.folder / "upload")),)},
    )
    copied, stored, private = log.decode().split()
    assert (copied, stored, list(Path(private).iterdir())) == ("copied", "stored", [])
    assert "plain name" in machine.run("true", files=((b"../x", b""),))[0].reason
    machine.run('rmdir "$DUETTO_JOB_DIR"')
    assert machine.run('test -d "$DUETTO_JOB_DIR"')[0].outcome is Outcome.SUCCEEDED
    machine.close()
    eventually(lambda: not list((machine.state / "jobs").iterdir()))


def test_a_limit_can_change_and_the_warning_comes_before_it(machine):
    script = "trap 'echo >warned' USR1; trap 'exit 9' USR2; echo >ready; while :; do sleep 0.01; done"
    machine.launch(1, script, limit=1000, warning=LimitWarning(signal.SIGUSR1, 500), limit_signal=signal.SIGUSR2)
    machine.text("ready")
    machine.start(expected=[1])
    assert not (machine.folder / "warned").exists()
    machine.executor.change_limit(KEY, LimitChange(1, 1, 400))
    machine.text("warned")
    machine.executor.change_limit(KEY, LimitChange(1, 1, 0.01))
    assert (machine.result(1).outcome, machine.result(1).exit_code) == (Outcome.TIMED_OUT, 9)

    machine.launch(2, "sleep 0.2", limit=0.01)
    machine.loop.call_soon(machine.executor.change_limit, (2, 1, 0), LimitChange(2, 1, None))
    assert machine.result(2).outcome is Outcome.SUCCEEDED


def test_the_folder_for_the_output_may_be_made_just_after_the_job_starts(machine):
    machine.launch(1, "echo late", outputs=(b"made-later/out",))
    machine.loop.call_later(0.5, (machine.folder / "made-later").mkdir)
    assert machine.result(1).outcome is Outcome.SUCCEEDED
    assert machine.text("made-later/out") == "late"


@pytest.mark.parametrize(
    ("target", "reached"), [("main", {"main"}), ("commands", {"step"}), ("all", {"main", "child", "step"})]
)
def test_a_signal_reaches_its_target_alone(machine, target, reached):
    listen = "trap 'echo >got-$0' USR1; [ $0 = main ] && sh -c \"$(cat listen)\" child & echo >$0; " + WAIT
    (machine.folder / "listen").write_text(listen + "; echo >done-$0; wait")
    machine.launch(1, ("sh", "-c", listen + "; until [ -e done-child -a -e done-step ]; do sleep 0.01; done", "main"))
    start_process(machine, 'trap : USR1; sh -c "$(cat listen)" step; true')
    machine.text("main"), machine.text("child"), machine.text("step")
    machine.executor.send_signal(KEY, SignalRequest(1, 1, signal.SIGUSR1, target))
    for name in reached:
        machine.text(f"got-{name}")
    (machine.folder / "go").touch()
    assert machine.result(1).outcome is Outcome.SUCCEEDED
    assert {path.name[4:] for path in machine.folder.glob("got-*")} == reached


def test_a_further_command_runs_in_the_job_and_may_replace_its_command(machine):
    machine.launch(1, "echo $$ >first; exec sleep 600", variables=((b"WORD", b"inherited"),))
    start_process(machine, 'echo "$(cat) $WORD" >further; exec sleep 600')
    assert machine.text("further") == "passed inherited"
    machine.text("first")
    machine.start(expected=[1])
    start_process(machine, "exit 5", replaces_command=True)
    assert (machine.result(1).outcome, machine.result(1).exit_code) == (Outcome.FAILED, 5)
    with pytest.raises(DuettoError, match="not running"):
        start_process(machine, "true")


def test_the_other_nodes_of_a_job_that_runs_once_are_held_until_they_are_stopped(machine):
    machine.launch(1, "touch ran", shares=TWO_NODES, first_node_only=True, member={"rank": 1})
    start_process(machine, 'echo "$DUETTO_RANK ${WORLD_SIZE-unset}" >rank', key=(1, 1, 1))
    assert machine.text("rank") == "1 unset"
    start_process(machine, "echo >again", key=(1, 1, 1))
    machine.text("again")
    machine.stop(1, rank=1, outcome=Outcome.SUCCEEDED)
    assert (machine.result(1).outcome, machine.result(1).exit_code) == (Outcome.SUCCEEDED, None)
    assert not (machine.folder / "ran").exists()


def test_use_is_measured_over_all_processes_while_a_job_runs_and_at_its_end(machine, monkeypatch):
    monkeypatch.setattr(executor, "_SAMPLE_SECONDS", 0.02)
    monkeypatch.setattr(gpus, "utilization", lambda uuids: {uuid: {"a": 0.25, "b": 0.75}[uuid] for uuid in uuids})
    machine.start()
    cards = tuple(gpus.Gpu(gpus.Card(0, uuid, "v100"), uuid, "v100") for uuid in "ab")
    machine.executor.configure(Inventory(find_processors(), cards), [Node("n")], NodeSettings(), {})
    work = (
        "import os, time\nos.fork()\nblock = b'x' * (40 << 20)\nwhile time.process_time() < 0.1: pass\ntime.sleep(600)"
    )
    machine.launch(1, (sys.executable, "-S", "-c", work), Request(milligpus=2000), Share("n", "v100", (0, 1)))

    def measured():
        usage = machine.executor.take_usage().get(KEY)
        return usage and usage.cpu_seconds >= 0.15 and usage.peak_memory > 80 << 20 and usage.gpu_utilization == 0.5

    machine.until(measured)
    machine.stop(1)
    result = machine.result(1)
    assert (result.cpu_seconds >= 0.15, result.peak_memory > 80 << 20, result.gpu_utilization) == (True, True, 0.5)
    assert machine.run("true")[0].gpu_utilization is None


def test_a_failed_check_names_the_node_and_keeps_later_jobs_off_it(machine):
    script = 'cd "$0"; echo $DUETTO_CHECK $DUETTO_JOB_ID $DUETTO_USER >>checks; ! cat broken-$DUETTO_CHECK'
    check = ("sh", "-c", script, str(machine.folder))
    machine.start(check_before=check, check_after=check)
    assert machine.run("true", user="ann")[0].failed_checks == ()
    machine.launch(2, "echo 'GPU 0 is gone' >broken-after")
    machine.launch(3, "touch ran", prefetch_queue=(2, 1))
    failure = (("n", "the check after job 2 failed: GPU 0 is gone"),)
    assert (machine.result(2).outcome, machine.result(2).failed_checks) == (Outcome.SUCCEEDED, failure)
    assert (machine.result(3).outcome, machine.result(3).failed_checks) == (Outcome.LOST, failure)
    machine.executor.acknowledge((2, 1, 0))
    (machine.folder / "broken-before").touch()
    result, _ = machine.run("touch ran")
    assert (result.ran, result.failed_checks) == (False, (("n", "the check before job 4 failed: exit status 1"),))
    assert not (machine.folder / "ran").exists()
    assert machine.text("checks").split("\n") == ["before 1 ann", "after 1 ann", "before 2", "after 2", "before 4"]


def test_a_check_that_hangs_or_is_missing_fails(machine):
    machine.start(check_before=("sleep", "600"), check_limit=0.05)
    assert "more than 0.05 s" in machine.run("true")[0].failed_checks[0][1]
    machine.start(check_before=("/no/such/check",))
    assert "/no/such/check: No such file" in machine.run("true")[0].failed_checks[0][1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_service_that_stays_root_runs_jobs_as_their_users_too(machine):
    """Here, unlike on the shared cluster, the user may be unable to read Python's own files."""
    machine.start(run_as="submitter")
    script = b'#!/bin/sh\nid -un; grep CapPrm /proc/self/status; kill -0 $PPID 2>&1; echo 1 2 >"$DUETTO_PROGRESS"'
    as_nobody = {"user": "nobody", "directory": b"/", "environment": {b"PATH": os.defpath.encode()}}
    result, log = machine.run((JOB_FOLDER + b"script",), files=((b"script", script),), **as_nobody)
    assert (result.outcome, machine.progress) == (Outcome.SUCCEEDED, {1: 0.5})
    assert log.split()[:3] == [b"nobody", b"CapPrm:", b"0" * 16]
    assert b"not permitted" in log
    assert machine.run((b"no-such-\xff",), **as_nobody)[0].reason == "no-such-\\xff: command not found"
    assert machine.run("kill -USR1 $$", **as_nobody)[0].reason == "killed by SIGUSR1"
    assert machine.run("sleep 600", limit=0.01, **as_nobody)[0].outcome is Outcome.TIMED_OUT
    assert "no owner" in machine.run("true")[0].reason


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_no_output_path_leads_to_a_supervisors_own_files(machine):
    """The path is opened just before the command starts, when the supervisor's descriptors are still open."""
    machine.start(run_as="submitter")
    as_nobody = {"user": "nobody", "directory": b"/", "environment": {b"PATH": os.defpath.encode()}}
    for number in range(3, 20):
        result, log = machine.run("echo opened", outputs=(b"/proc/self/fd/%d" % number,), **as_nobody)
        assert result.reason.startswith("cannot open") or log.endswith(b"opened\n"), number
