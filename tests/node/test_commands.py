"""`demo`, `doctor` and `join`, as a newcomer meets them; and the judge of the chaos run."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import chaos
from duetto.cli import doctor_checks
from duetto.cli.commands import up
from duetto.platform.devices import fpgas, gpus
from duetto.platform.errors import DuettoError


def test_the_demo_moves_jobs_learns_their_speeds_compares_policies_and_cleans_up(
    only_if_slow, duetto, tmp_path_factory
):
    scratch = tmp_path_factory.mktemp("d")
    users_own = {"DUETTO_HOME": str(scratch / "untouched"), "DUETTO_ADDRESS": "not-the-demo's"}
    output = duetto("demo", env={"TMPDIR": str(scratch), **users_own}).stdout
    assert output.count("identical") == 7
    for shown in ("stops at", "to move it", "±", "emulated", "planner", "dual", "Simulated"):
        assert shown in output
    assert list(scratch.iterdir()) == []
    chaos.eventually(lambda: not chaos.processes_with("DUETTO_HOME", scratch))


@pytest.fixture
def doctor(duetto, tmp_path):
    def examine(status, **variables):
        home = {"DUETTO_HOME": str(tmp_path / "home"), "DUETTO_ADDRESS": ""}
        findings = json.loads(duetto("doctor", "--json", status=status, env=home | variables).stdout)
        return "\n".join(finding["message"] for finding in findings if finding["level"] != "ok")

    return examine


def test_doctor_passes_a_fresh_machine_and_changes_nothing(doctor, tmp_path):
    assert "overrides the --address" in doctor(0, RAY_ADDRESS="auto")
    assert list(tmp_path.iterdir()) == []


def test_doctor_finds_an_open_home_and_a_misspelt_setting(doctor, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home").chmod(0o755)
    (tmp_path / "home/config.yaml").write_text("keep_fro: 3d\n")
    problems = doctor(1)
    assert "other users have access" in problems
    assert "keep_fro" in problems


def test_doctor_finds_a_service_that_does_not_answer(doctor):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert address in doctor(1, DUETTO_ADDRESS=address, DUETTO_TOKEN="any")


def test_up_warns_of_a_home_on_nfs(tmp_path, monkeypatch, capsys):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("DUETTO_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "argv", ["duetto", "up", "--no-such-option"])  # so that no service starts
    with pytest.raises(DuettoError):
        up.command(user=None)
    assert "is on nfs4" in capsys.readouterr().err


@pytest.mark.parametrize("buffering", ["", "1"])
def test_a_reader_that_has_gone_gets_no_traceback(tmp_path, buffering):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "DUETTO_HOME": str(tmp_path), "PYTHONUNBUFFERED": buffering}
    command = [sys.executable, "-m", "duetto", "--version"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert result.returncode and result.stderr == b""


def test_doctor_finds_cards_without_drivers(tmp_path, monkeypatch):
    for slot, (vendor, kind) in enumerate([("0x10de", "0x030200"), ("0x10ee", "0x120000")]):
        (card := tmp_path / f"sys/bus/pci/devices/0000:0{slot}:00.0").mkdir(parents=True)
        (card / "vendor").write_text(vendor)
        (card / "class").write_text(kind)
    monkeypatch.setattr(gpus, "find_gpus", list)
    monkeypatch.setattr(fpgas, "xrt_tool", lambda: None)
    assert "nvidia-smi" in dict(doctor_checks.check_gpus(tmp_path))["warning"]
    assert "install XRT" in dict(doctor_checks.check_fpgas(tmp_path))["warning"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--token-file", "missing"], "missing: No such file"),
        (["--token-file", "token", "--label", "rack"], "KEY and VALUE"),
        (["--token-file", "token"], "no Ray head answers"),
    ],
)
def test_join_names_a_mistake(duetto, tmp_path, words, cause):
    (tmp_path / "token").write_text("secret")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address, home = f"127.0.0.1:{deaf.getsockname()[1]}", {"DUETTO_HOME": str(tmp_path)}
        assert cause in duetto("join", address, *words, status=2, cwd=tmp_path, env=home).stderr


def test_the_chaos_judge_catches_each_broken_promise(tmp_path):
    for name in ("records", "locks"):
        (tmp_path / name).mkdir()

    def run(job, attempt=1, kind="plain"):
        told = {"DUETTO_JOB_ID": job, "DUETTO_ATTEMPT": attempt, "DUETTO_NODE": "n", "CUDA_VISIBLE_DEVICES": 0}
        variables = [f"{name}={value}" for name, value in told.items()]
        subprocess.run(["env", f"CHAOS_RUN={tmp_path}", *variables, "sh", chaos.JOB, kind, "0"], cwd=tmp_path)

    run(1), run(2), run(2), run(3), run(3, attempt=2), run(7, kind="detaches"), run(4)
    left = chaos.processes_with("CHAOS_RUN", tmp_path)
    assert chaos.each(left, lambda process: process.kill())
    once = [SimpleNamespace(number=1, outcome="succeeded", allocation=["n"])]
    statuses = {job: SimpleNamespace(done=True, state="succeeded", history=once) for job in (1, 2, 3, 4, 6, 7)}
    verdict = chaos.judge([(job, "plain", 5) for job in range(1, 8)], statuses, tmp_path)
    assert verdict == {"lost": [5], "run twice": [2, 3], "devices shared": [4], "ended wrongly": [6]}
