import csv
import json

import pytest

TRACE = "id,submit,runtime,estimate\nlong,0,100,100\nshort,0,10,10\n"


@pytest.fixture(autouse=True)
def _inputs(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(TRACE, "trace.csv")
    write("nodes: [{name: n, count: 1}]", "one.yaml")


def table(folder):
    (path,) = folder.rglob("results.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_sweep_ranks_its_runs_and_leaves_its_table(cli, tmp_path):
    words = ("trace.csv", "-t", "one.yaml", "-p", "fifo,sjf", "topology.nodes.0.count=1,2", "rules=live")
    printed = cli("simulate", "-m", *words, "--at-once", 1, "--schedule", "schedule.csv")
    rows = table(tmp_path / "multirun")
    assert [(row["policy"], row["topology.nodes.0.count"], row["mean_jct"]) for row in rows] == [
        ("fifo", "2", "55"),
        ("sjf", "2", "55"),
        ("sjf", "1", "60"),
        ("fifo", "1", "105"),
    ]
    assert printed.out.splitlines()[-1].split()[:3] == ["4", "policy=fifo", "topology.nodes.0.count=1"]
    last = tmp_path / rows[-1]["folder"]
    assert json.loads((last / "result.json").read_text())["mean_jct"] == 105
    assert (last / "schedule.csv").read_text().endswith("short,n-0,100,110\n")


def test_a_run_that_fails_stops_no_other_in_parallel(duetto, tmp_path):
    words = ("simulate", "-m", "trace.csv", "policy=fifo", "topology=one.yaml,log", "seed=0,-1", "hydra.sweep.dir=out")
    runs = json.loads(duetto(*words, "--at-once", 2, "--json", status=2).stdout)
    assert [run.get("mean_jct") or run["error"] for run in runs] == [55, 105, *["the seed must not be negative"] * 2]
    assert [bool(row["error"]) for row in table(tmp_path / "out")] == [False, False, True, True]


def test_a_packaged_sweep_runs_and_an_earlier_table_is_kept(cli, tmp_path):
    words = ("simulate", "-m", "-p", "fifo", "workload.jobs=3", "sweep=seeds", "hydra.sweep.dir=out", "--at-once", 1)
    cli(*words)
    assert sorted(row["seed"] for row in table(tmp_path)) == list("01234")
    assert "already holds a sweep" in cli(*words, status=2).err
