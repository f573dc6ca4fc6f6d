"""Real processes under real supervisors, without Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from duetto.platform.core.jobs import Outcome, Request, Share
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.gpus import Card, Gpu
from duetto.platform.devices.sysfs import find_processors
from duetto.platform.errors import DuettoError
from duetto.platform.launch.messages import Launch, Member, NodeSettings
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node
from tests.support.machine import Machine
from tests.support.service import eventually, is_running

# Leaves a child that has its own session, no environment and no parent, and that ignores SIGTERM.
ESCAPE = """(setsid env -i sh -c 'trap "" TERM; echo $$ >escaped.new; mv escaped.new escaped; exec sleep 600' &)
while [ ! -e escaped ]; do sleep 0.01; done
"""
UNTIL_TOLD = "echo ran >>runs; while [ ! -e go ]; do sleep 0.01; done; echo done; exit 7"


def is_gone(pid):
    return not is_running(int(pid))


def test_any_bytes_pass_through_and_files_are_private(machine):
    odd = b"\xff\xfe $(touch x) '\n"
    script = b'printf "%s|%s|" "$1" "$ODD"; printf "\\0" >&2; umask; touch made'
    result, log = machine.run((b"sh", b"-c", script, b"sh", odd), variables=((b"ODD", odd),), umask=0o027)
    assert (result.outcome, result.exit_code, log) == (Outcome.SUCCEEDED, 0, odd + b"|" + odd + b"|\x000027\n")
    state = [path for path in machine.state.rglob("*") if not path.is_socket()]
    assert {path.stat().st_mode & 0o077 for path in [machine.state, *state]} == {0}


def test_a_job_inherits_no_descriptors_or_signal_settings(machine):
    assert machine.run(("ls", "/proc/self/fd"))[1].split() == [b"0", b"1", b"2", b"3"]
    masks = machine.run(("grep", "-E", "SigBlk|SigIgn", "/proc/self/status"))[1].split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]


def test_a_job_without_a_directory_runs_at_home(machine):
    assert machine.run(("pwd", "-P"), directory=b"")[1].strip() == bytes(Path.home().resolve())


def test_a_signal_is_told_from_an_exit_status(machine):
    exited, killed = machine.run("exit 143")[0], machine.run("kill -TERM $$")[0]
    assert (exited.exit_code, exited.reason) == (143, "")
    assert (killed.exit_code, killed.reason) == (143, "killed by SIGTERM")


@pytest.mark.parametrize(
    ("content", "mode", "status", "cause"),
    [
        (None, 0, 127, "command not found"),
        (b"#!/bin/sh\n", 0o600, 126, "Permission denied"),
        (b"echo hello\n", 0o700, 126, "needs a #! line"),
        (b"#!/bin/sh\r\n", 0o700, 127, "line ending"),
    ],
)
def test_a_command_that_cannot_run_says_why(machine, content, mode, status, cause):
    if content:
        (machine.folder / "program").write_bytes(content)
        (machine.folder / "program").chmod(mode)
    result, log = machine.run(("./program",))
    assert (result.outcome, result.exit_code) == (Outcome.FAILED, status)
    assert result.reason.startswith("./program: ")
    assert cause in result.reason
    assert cause.encode() in log


def test_other_impossible_launches_fail_alone(machine):
    assert "working directory /no/such" in machine.run(("true",), directory=b"/no/such")[0].reason
    assert machine.run((b"no-such-\xff",))[0].reason == "no-such-\\xff: command not found"
    assert "null" in machine.run((b"echo", b"a\0b"))[0].reason
    assert "too long" in machine.run((b"echo", b"x" * 3_000_000))[0].reason
    assert machine.run(("true",))[0].outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("exit", "succeeded"), ("cancel", "cancelled"), ("limit", "timed_out"), ("supervisor", "lost")],
)
def test_the_whole_tree_has_ended_before_the_result(machine, ending, outcome):
    rest = "" if ending == "exit" else "trap '' TERM; echo $PPID >supervisor; sleep 600"
    machine.launch(1, ESCAPE + rest, grace=0.1, limit=2 if ending == "limit" else None)
    escaped = machine.text("escaped")
    if ending == "cancel":
        machine.stop(1, grace=0.1)
    elif ending == "supervisor":
        os.kill(int(machine.text("supervisor")), signal.SIGKILL)
    assert machine.result(1).outcome == outcome
    assert is_gone(escaped)


def test_a_job_is_found_even_if_both_halves_of_its_supervisor_are_killed(machine):
    machine.launch(1, "setsid sleep 600 & echo $! >child; echo $PPID >supervisor; wait")
    supervisor = psutil.Process(int(machine.text("supervisor")))
    supervisor.parent().kill()
    supervisor.kill()
    assert machine.result(1).outcome is Outcome.LOST
    assert is_gone(machine.text("child"))


def test_a_dead_idle_supervisor_costs_no_job(machine):
    os.kill(int(machine.run("echo $PPID")[1]), signal.SIGKILL)
    assert machine.run("true")[0].outcome is Outcome.SUCCEEDED


def test_a_stop_gives_its_signal_and_time_to_checkpoint(machine):
    machine.launch(1, "trap 'sleep 0.1; echo saved; exit 0' USR1; echo >ready; while :; do sleep 1; done 2>/dev/null")
    machine.text("ready")
    machine.stop(1, outcome=Outcome.PREEMPTED, signal=signal.SIGUSR1, grace=60)
    assert (machine.result(1).outcome, machine.log(1)) == (Outcome.PREEMPTED, b"saved\n")


def test_a_stop_in_the_same_batch_keeps_the_job_from_starting(machine):
    machine.launch(1, "touch started")
    machine.stop(1)
    assert (machine.result(1).outcome, machine.result(1).ran) == (Outcome.CANCELLED, False)
    machine.run("true")
    assert not (machine.folder / "started").exists()


def test_a_new_worker_adopts_collects_and_fences(machine):
    machine.launch(1, UNTIL_TOLD)
    machine.launch(2, "echo $$ >second; while [ ! -e early ]; do sleep 0.01; done; exit 3")
    machine.launch(3, "echo $$ >stale; exec sleep 600")
    machine.launch(4, "echo $$ >fourth; exec sleep 600")
    _, second, stale, _ = map(machine.text, ["runs", "second", "stale", "fourth"])
    machine.close()
    (machine.folder / "early").touch()
    eventually(lambda: is_gone(second))

    assert machine.start(expected=[1, 2, 4, 5]) == [(5, 1, 0)]
    assert is_gone(stale)
    machine.launch(1, UNTIL_TOLD)
    machine.stop(4)
    (machine.folder / "go").touch()
    assert [machine.result(job).exit_code for job in (1, 2, 4)] == [7, 3, 143]
    assert (machine.text("runs"), machine.log(1)) == ("ran", b"done\n")
    assert 3 not in machine.results


def test_a_result_is_kept_until_it_is_acknowledged(machine):
    machine.run("exit 5")
    machine.start(expected=[1])
    assert machine.result(1).exit_code == 5
    machine.executor.acknowledge((1, 1, 0))
    assert machine.spool.recorded() == []


def test_after_a_reboot_nothing_is_taken_for_never_started(machine):
    machine.close()
    (machine.state / "boot").write_text("1 an-earlier-boot\n")
    for _ in range(2):  # the scheduler may die before it has stored the first answer
        assert machine.start(expected=[1]) == []
        assert machine.result(1).outcome is Outcome.LOST


def test_a_spool_in_use_or_from_a_newer_release_is_refused(machine, tmp_path):
    with pytest.raises(DuettoError, match="in use"):
        Spool(machine.state)
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/boot").write_text("99 boot\n")
    with pytest.raises(DuettoError, match="format 99"):
        Spool(tmp_path / "newer")


def test_a_prefetch_queue_runs_in_order_across_a_restart_and_gives_jobs_back(machine):
    machine.launch(1, UNTIL_TOLD + "; true")
    machine.launch(2, "echo 2 >>runs", prefetch_queue=(1, 1))
    machine.text("runs")
    assert machine.start(expected=[1, 2]) == [(2, 1, 0)]
    for job in (2, 3, 4):
        machine.launch(job, f"test -e go && echo {job} >>runs", prefetch_queue=(1, 1))
    for job in (1, 3):
        machine.stop(job, outcome=Outcome.RETURNED, only_if_waiting=True)
    assert machine.result(3).outcome is Outcome.RETURNED
    assert machine.results.keys() == {3}
    (machine.folder / "go").touch()
    machine.result(4)
    assert (machine.result(1).exit_code, machine.text("runs").split()) == (7, ["ran", "2", "4"])


def test_a_flood_of_output_is_capped_but_its_end_is_kept(machine):
    machine.start(max_log_bytes=1000)
    result, log = machine.run("echo first; head -c 20000000 /dev/zero; echo last")
    assert result.outcome is Outcome.SUCCEEDED
    assert log.startswith(b"first\n")
    assert log.endswith(b"last\n")
    assert f"{20_000_011 - 2000} bytes of output were dropped".encode() in log
    assert len(log) < 2100


def test_a_full_disk_delays_new_jobs_and_harms_no_running_one(tmp_path):
    (tmp_path / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path / "state"]).returncode:
        pytest.skip("needs the right to mount a small file system")
    machine = Machine(tmp_path)
    try:
        machine.start()
        machine.launch(1, UNTIL_TOLD)
        machine.text("runs")
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "state/filler").write_bytes(bytes(1 << 20))
        machine.launch(2, "test ! -e state/filler")
        (tmp_path / "go").touch()
        assert machine.result(1).exit_code == 7
        if machine.start(expected=[1, 2]):  # Job 2 had not yet reached a supervisor, so a scheduler sends it again.
            machine.launch(2, "test ! -e state/filler")
        assert machine.result(1).exit_code == 7
        (tmp_path / "state/filler").unlink()
        assert machine.result(2).outcome is Outcome.SUCCEEDED
    finally:
        machine.close()
        subprocess.run(["umount", "--lazy", tmp_path / "state"], check=True)


def test_a_job_over_its_memory_is_killed_and_says_so(machine):
    request = Request(memory=100 * 2**20)
    hog = "import time; block = b'x' * (300 << 20); time.sleep(600)"
    result, _ = machine.run((sys.executable, "-S", "-c", hog), request=request)
    assert (result.outcome, result.reason) == (Outcome.OUT_OF_MEMORY, "used more than its 100 MiB of memory")

    sharing = "import os, time; block = b'x' * (50 << 20); os.fork(); os.fork(); time.sleep(0.5)"
    assert machine.run((sys.executable, "-S", "-c", sharing), request=request)[0].outcome is Outcome.SUCCEEDED


def test_jobs_are_pinned_to_different_cpus_even_across_a_restart(machine):
    found = find_processors()
    if not 2 <= len(found.cpus) == found.quota:
        pytest.skip("needs two CPUs and no quota")
    show = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"
    machine.launch(9, f"{show} >first; exec sleep 600")
    first = int(machine.text("first"))
    machine.start(expected=[9])
    assert int(machine.run(show)[1]) != first


def test_a_job_is_told_its_devices_and_no_others(machine):
    show = 'echo "${CUDA_VISIBLE_DEVICES-unset}|$XILINX_VISIBLE_DEVICES|$DUETTO_GPU_SHARE"'
    inherited = {**os.environb, b"CUDA_VISIBLE_DEVICES": b"7"}
    assert machine.run(show, environment=inherited)[1] == b"||0\n"
    share = Share("n", "v100", gpus=(1, 3), fpgas=(2,))
    assert machine.run(show, request=Request(milligpus=2000), share=share)[1] == b"1,3|2|1\n"


def test_a_job_does_not_inherit_its_submitters_place_in_a_gang(machine):
    own = {b"PET_NNODES": b"4", b"RANK": b"3"}
    member = {**own, b"DUETTO_JOB_ID": b"9", b"DUETTO_RANK": b"3", b"DUETTO_ARRAY_INDEX": b"5"}
    show = 'echo "$PET_NNODES$RANK$DUETTO_ARRAY_INDEX"'
    assert [machine.run(show, environment=environment)[1] for environment in (own, member)] == [b"43\n", b"\n"]


def test_a_bitstream_is_loaded_only_when_it_changes(machine):
    loader = ("sh", "-c", 'echo "$0 $1" >>loads; test "$1" != broken', "{device}", "{bitstream}")

    def use(bitstream, card=0):
        return machine.run("true", request=Request(fpgas=1, bitstream=bitstream), share=Share("n", "u", fpgas=(card,)))[
            0
        ]

    Path(machine.folder, "a").write_text("first build")
    machine.start(bitstream_command=loader)
    use("a"), use("a"), use("a", card=1)
    machine.start(expected=[1, 2, 3], bitstream_command=loader)
    machine.result(3)
    use("a"), use("b")
    assert use("broken").reason == "loading broken failed: exit status 1"
    use("b"), use("a")
    Path(machine.folder, "a").write_text("the second build")
    use("a")
    assert machine.text("loads").split("\n") == ["0 a", "1 a", "0 b", "0 broken", "0 b", "0 a", "0 a"]


def test_a_gangs_members_on_one_machine_run_together(machine):
    script = "touch here-$DUETTO_RANK; until [ -e here-0 -a -e here-1 ]; do sleep 0.01; done"
    command, shares = (b"sh", b"-c", script.encode()), (Share("n", "cpu"),) * 2
    launch = Launch(1, 1, Request(nodes=2), shares, command, bytes(machine.folder), dict(os.environb))
    for rank in (0, 1):
        machine.loop.call_soon(machine.executor.launch, Member(launch, rank))
    assert machine.result(1).outcome is Outcome.SUCCEEDED


def test_an_emulated_node_never_gets_the_machines_real_gpus(machine):
    found = Inventory(find_processors(), (Gpu(Card(0, "GPU-real", "v100"), "GPU-real", "v100"),), gpus_installed=1)
    machine.executor.configure(found, [Node("n"), Node("ghost", emulated=True)], NodeSettings(), {})
    real, emulated = (
        machine.run("echo $CUDA_VISIBLE_DEVICES", request=Request(milligpus=1000), share=Share(node, "v100", (0,)))[1]
        for node in ("n", "ghost")
    )
    assert real == b"GPU-real\n"
    assert emulated.strip() not in (b"0", b"GPU-real")


def test_gpus_that_stay_reserved_keep_their_numbers(machine):
    assert machine.spool.in_earlier_order(["b", "c"]) == ["b", "c"]
    assert machine.spool.in_earlier_order(["a", "b"]) == ["b", "a"]
    assert machine.spool.in_earlier_order(["a", "c", "d"]) == ["c", "a", "d"]


@pytest.mark.parametrize("ending", ["limit", "cancel"])
def test_a_suspended_supervisor_still_ends_its_job(machine, ending):
    script = "echo $PPID >supervisor; kill -STOP $PPID; exec sleep 600"
    machine.launch(1, script, limit=0.5 if ending == "limit" else None)
    supervisor = psutil.Process(int(machine.text("supervisor")))
    supervisor.parent().suspend()
    if ending == "cancel":
        machine.stop(1)
    assert machine.result(1).outcome == {"limit": "timed_out", "cancel": "cancelled"}[ending]


def test_a_job_that_ignores_its_stop_is_killed_and_the_result_says_so(machine):
    machine.launch(1, "trap '' TERM; echo >deaf; sleep 600")
    machine.launch(2, "trap 'exit 0' TERM; sh -c 'echo >willing; exec sleep 600' & wait")
    machine.text("deaf"), machine.text("willing")
    machine.stop(1, outcome=Outcome.STOPPED, grace=0.1)
    machine.stop(2, outcome=Outcome.STOPPED, grace=60)
    assert [(machine.result(job).outcome, machine.result(job).killed) for job in (1, 2)] == [
        (Outcome.STOPPED, True),
        (Outcome.STOPPED, False),
    ]


def test_a_command_that_ended_before_the_stop_keeps_its_outcome(machine):
    helper = "(trap 'echo >swept' TERM; echo >ready; while :; do sleep 0.05; done) &"
    machine.launch(1, helper + "until [ -s ready ]; do sleep 0.01; done")
    machine.text("swept")
    machine.stop(1, outcome=Outcome.STOPPED, grace=0)
    assert machine.result(1).outcome is Outcome.SUCCEEDED


def test_progress_is_reported_while_a_job_runs_again_after_adoption_and_at_its_end(machine):
    script = 'echo 1 4 >"$DUETTO_PROGRESS"; until [ -e go ]; do sleep 0.01; done; printf "3 3" >"$DUETTO_PROGRESS"'
    machine.launch(1, script)
    machine.until(lambda: machine.progress.get(1) == 0.25)
    machine.start(expected=[1])
    machine.until(lambda: machine.progress.get(1) == 0.25)
    (machine.folder / "go").touch()
    machine.result(1)
    assert machine.progress[1] == 1
    machine.executor.acknowledge((1, 1, 0))
    assert not list(machine.state.glob("jobs/*/*"))


@pytest.mark.parametrize("make", ["mkfifo", "mkdir", "ln -s /dev/zero", "truncate -s 1T"])
def test_anything_in_place_of_the_progress_file_is_harmless(machine, make):
    assert machine.run(f'{make} "$DUETTO_PROGRESS"')[0].outcome is Outcome.SUCCEEDED
    machine.executor.acknowledge((1, 1, 0))
    assert (machine.progress, list(machine.state.glob("jobs/*/*"))) == ({}, [])
