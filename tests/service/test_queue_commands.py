"""What the queue's commands parse and print. Their calls go straight to a scheduler in this process."""

import csv
import os
import time

import pytest

from duetto import InputError
from duetto.cli.main import build_app
from duetto.platform.api.access import Caller
from duetto.platform.api.connection import Connection
from duetto.platform.api.server import method_name
from duetto.platform.launch.messages import UsageReport


@pytest.fixture
def duetto(unstarted, monkeypatch, capsys):
    """Runs a command as the administrator ann, and returns what it printed."""
    unstarted.now = time.time() - 3600
    bench = unstarted.start()
    monkeypatch.setenv("DUETTO_HOME", str(bench.home.root))
    monkeypatch.setattr(
        Connection,
        "call",
        lambda _, name, request, *a, **k: bench.call(method_name(name), request, Caller("ann", True)),
    )
    monkeypatch.setattr("duetto.cli.commands.submit._is_redirected", lambda: False)

    def run(*words):
        build_app(words[0])([*map(str, words)], standalone_mode=False)
        bench.scheduler.flush()
        return capsys.readouterr()

    run.bench = bench
    yield run
    bench.store.close()


def test_an_update_turns_switches_off_and_clears_empty_options(duetto):
    duetto(
        "submit", "--hold", "--exclusive", "--time", "2-00", "--gpus", "V100:1", "--host", "one", "--array", "4-5", "x"
    )
    assert "gpus 1, models v100, hosts one, exclusive" in duetto("status", "1_5").out
    duetto("update", 1, "--no-exclusive", "--host", "", "--time", "", "--cpus", 2)
    shown = duetto("status", "1_5").out
    assert "cpus 2, gpus 1, models v100\n" in shown and "time limit" not in shown


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["cancel"], "either the ids"),
        (["cancel", "1", "--name", "x"], "either the ids"),
        (["cancel", "--name", ""], "--name is empty"),
        (["cancel", "--state", ""], "not a state"),
        (["update", "1"], "give an option"),
        (["submit", "--after", "", "x"], "not a job's id"),
        (["submit", "--script", os.devnull], "is empty"),
        (["usage", "--month", "2027-13"], "not a month"),
        (["rules", "set", "limits.max_time"], "not a change"),
        (["rules", "set", "limits..max_time=1h"], "not the key"),
        (["rules", "set", "limits.max_time=30:00"], "30m or 30h"),
        (["maintenance", "add", "m", "--start", "1h"], "either its end or its duration"),
        (["maintenance", "remove", "m"], "no maintenance window"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(duetto, words, cause):
    job = duetto.bench.submit(held=True)
    with pytest.raises(InputError, match=cause):
        duetto(*words)
    assert [(one.id, one.state) for one in duetto.bench.client().jobs()] == [(job, "pending")]


@pytest.mark.parametrize(
    ("words", "is_told"), [(["./job.sh"], True), (["bash", "-e", "job.sh"], True), (["cat", "job.sh"], False)]
)
def test_lines_for_slurm_are_said_to_be_ignored(duetto, tmp_path, words, is_told):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --nodes 4\n")
    assert ("duetto slurm path" in duetto("submit", "--cwd", tmp_path, "--", *words).err) == is_told


def test_rules_are_shown_as_they_are_typed(duetto):
    shown = duetto("rules", "set", "limits.max_time=2-00", 'quotas."a.b".users=[ann, no]', 'quotas."a.b".memory=2G').out
    assert [line.split(maxsplit=1)[0] for line in shown.splitlines() if "changed" in line] == [
        'quotas."a.b".memory',
        'quotas."a.b".users',
        "limits.max_time",
    ]
    assert all(value in shown for value in ("2 d", "[ann, no]", "2 GiB"))
    duetto("rules", "reset", 'quotas."a.b"', "limits")
    assert "changed" not in duetto("rules", "show").out


def test_idle_gpus_and_their_cost_are_reported_safely(duetto):
    bench = duetto.bench
    idle, busy = (bench.submit(user, gpus=1) for user in ("=1+1", "bob"))
    bench.now += 3600
    bench.scheduler.measured([UsageReport(idle, 1, 0, 0, 0.01), UsageReport(busy, 1, 0, 0, 0.9)])
    assert [line.split()[2] for line in duetto("idle").out.splitlines()] == ["USER", "=1+1"]
    rows = csv.DictReader(duetto("usage", "--csv").out.splitlines())
    assert [(row["user"], row["fee"], row["gpu_utilization"]) for row in rows] == [
        ("'=1+1", "3", "0.01"),
        ("bob", "3", "0.9"),
    ]
