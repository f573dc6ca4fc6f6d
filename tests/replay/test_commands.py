import json
import subprocess
import sys

import pytest

from duetto.platform.formats.topologies import load_topology
from duetto.replay import Inputs, compare, simulate
from duetto.replay.ratios import paired_ratio

TRACE = """\
id,submit,runtime,gpus,estimate,user,wait
long,0,100,1,100,ann,0
=short,0,10,1,10,bo,200
huge,5,10,2,10,bo,900
"""
ONE_GPU = "nodes: [{name: n, cpus: 4, devices: [{kind: gpu, model: v100, price: 36}]}]"


@pytest.fixture
def trace(write):
    return write(TRACE, "trace.csv")


@pytest.fixture
def small(write):
    return write(ONE_GPU, "small.yaml")


def test_simulate_prints_one_json_document_and_writes_the_schedule(cli, trace, small, tmp_path):
    schedule = tmp_path / "schedule.csv"
    printed = cli("simulate", trace, "--topology", small, "--policy", "fifo", "--schedule", schedule, "--json")
    assert json.loads(printed.out) == {
        **{"jobs": 2, "skipped": 1, "mean_jct": 105, "p99_jct": 110, "max_wait": 100, "mean_bounded_slowdown": 6},
        **{"mean_fee": pytest.approx(0.55), "utilization": 1, "fallbacks": 0, "skipped_reasons": {"fits no node": 1}},
        **{"stops_per_job": 0, "failure": None},
        "recorded": {"jobs": 2, "mean_jct": 155, "p99_jct": 210, "max_wait": 200, "mean_bounded_slowdown": 11},
    }
    assert "1 skipped: fits no node (first: job huge:" in printed.err
    assert schedule.read_text() == "id,node,start,end\nlong,n,0,100\n'=short,n,100,110\n"


def test_the_referee_accepts_the_default_policys_schedule(duetto, shared, scenarios, tmp_path):
    scenario, schedule = scenarios / "uncertain-0e4a51-7", tmp_path / "schedule.csv"
    folder = tmp_path / "part"
    folder.mkdir()
    (folder / "topology.yaml").write_text((scenario / "topology.yaml").read_text())
    (folder / "trace.csv").write_text("".join((scenario / "trace.csv").read_text().splitlines(True)[:300]))
    ours = duetto("simulate", folder / "trace.csv", "-t", folder / "topology.yaml", "--schedule", schedule, "--json")
    theirs = subprocess.run(
        [sys.executable, shared / "tools/referee.py", folder, schedule], capture_output=True, check=True
    )
    scores = json.loads(theirs.stdout)
    assert {figure: json.loads(ours.stdout)[figure] for figure in scores} == pytest.approx(scores, abs=0.01)


def test_a_workload_depends_on_its_seed_alone():
    def run(seed):
        return simulate(Inputs(overrides=["workload.jobs=40", f"seed={seed}"]), policy="fifo").as_dict()

    assert run(1) == run(1) != run(2)


def test_the_cores_rules_are_off_unless_overridden(write, small):
    trace = write("id,submit,runtime,gpus,priority,preemptible\nlow,0,100,1,0,yes\nhigh,10,10,1,5,no\n")

    def runs(*overrides):
        return [(row.id, row.start) for row in simulate(Inputs(trace, overrides=overrides), small, "fifo").schedule()]

    assert runs() == runs("rules=live", "rules.preemption=false") == [("low", 0), ("high", 100)]
    assert runs("rules.preemption=true") == runs("rules=live") == [("low", 0), ("low", 20), ("high", 10)]


def test_a_users_policy_plugs_in_and_a_broken_one_is_counted(cli, trace, small, write, monkeypatch, tmp_path):
    write("from duetto.policies.heuristics.greedy import Sjf\nclass Broken(Sjf):\n propose = None\n", "my_own.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    results = [
        json.loads(cli("simulate", trace, "-t", small, f"policy._target_=my_own.{name}", "--json").out)
        for name in ("Sjf", "Broken")
    ]
    assert [(result["mean_jct"], result["fallbacks"] > 0) for result in results] == [(60, False), (60, True)]


def test_jobs_stay_in_their_partition_and_unused_ones_are_left_out(write):
    nodes = write("NODELIST|PARTITION|CPUS|MEMORY\na|x|1|99\nb|y|1|99\nc|z|1|99\n", "sinfo.txt")
    replay = simulate(write("id,submit,runtime,partition\n1,0,5,y\n2,0,5,y\n3,0,10,x\n"), nodes, "fifo")
    assert list(replay.schedule()) == [("1", "b", 0, 5), ("2", "b", 5, 10), ("3", "a", 0, 10)]
    assert replay.as_dict()["utilization"] == 1


def test_a_drafted_topology_can_be_saved_and_holds_every_job(cli, trace, write):
    saved = write(cli("topology", "draft", trace).out, "drafted.yaml")
    replay = simulate(trace, policy="fifo")
    assert load_topology(saved) == replay.scenario.topology
    assert replay.as_dict()["jobs"] == 3
    assert cli("topology", "show", saved).out.startswith("# 1 node with 2 CPUs and 2 GPUs.")


def test_compare_sets_the_policies_beside_what_really_happened(cli, trace, small):
    lines = cli("compare", trace, "-t", small, "-p", "fifo", "-p", "sjf").out.splitlines()
    assert [line.split()[:3] for line in lines[3:6]] == [
        ["fifo", "105", "s"],
        ["sjf", "60", "s"],
        ["(recorded)", "2.58", "min"],
    ]
    assert "Mean job completion time (JCT) is 43% lower under sjf than under fifo." in lines


def test_compare_agrees_with_simulate_and_gives_each_policy_its_own_settings(trace, small):
    results = compare(Inputs(trace, overrides=["policy.penalty=9"]), [small], ["fifo", "planner"], replays=3).as_dict()
    fifo, planner = results["results"]
    alone = simulate(trace, small, "fifo").as_dict()
    assert {key: fifo[key] for key in alone if key != "recorded"} | {"recorded": results["recorded"]} == alone
    ratio = planner["over_baseline"]["mean_jct"]
    assert ratio["low"] < ratio["value"] < ratio["high"] < 1
    assert ratio["value"] == pytest.approx(planner["over_replays"]["mean_jct"] / fifo["over_replays"]["mean_jct"])


def test_two_topologies_are_compared_on_the_jobs_that_fit_both(cli, trace, small, write):
    large = write(ONE_GPU.replace("price", "count: 2, price"), "large.yaml")
    before, after = compare(trace, [small, large], ["fifo"]).as_dict()["results"]
    assert (before["jobs"], after["jobs"]) == (2, 3)
    assert after["over_first_topology"]["value"] == pytest.approx(55 / 105)
    assert [(each["common_jobs"], each["common_mean_jct"]) for each in (before, after)] == [(2, 105), (2, 55)]
    lines = cli("compare", trace, "-t", small, "-t", large, "-p", "fifo").out.splitlines()
    assert ["fifo", "105", "s", "55", "s,", "-48%"] in map(str.split, lines)
    assert any("goes from 105 s to 55 s: -48%, counting only the 2 jobs that fit" in line for line in lines)


def test_the_interval_is_students():
    assert paired_ratio([1, 2, 4], [1, 1, 1]) == pytest.approx((2, 0.35746, 11.19, 1), rel=1e-3)
    assert paired_ratio([1, 2], [0, 1]) is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("simulate nothing.csv -p fifo", "nothing.csv: No such file"),
        ("simulate trace.csv -p fifo -t nowhere", "neither a file nor one of"),
        ("simulate trace.csv -p no_such.Class", "cannot build the policy no_such.Class"),
        ("simulate trace.csv -p trace.csv", "trace.csv"),
        ("simulate trace.csv -p fifo --format lsf", "neither a mapping file nor one of csv, swf, sacct"),
        ("simulate trace.csv -p fifo --where team=a", "no column 'team'"),
        ("simulate trace.csv -p fifo rules.aging=true", "did you mean `ageing`?"),
        ("simulate trace.csv --workload gpu", "a log or a workload, not both"),
        ("simulate trace.csv -p fifo seed=1,2", "add -m to sweep"),
        ("simulate trace.csv -p fifo --resumable 5", "give it a unit"),
        ("simulate trace.csv -m --schedule a/b.csv", "a file in each run's folder"),
        ("compare trace.csv --report no/such.html", "cannot write"),
        ("compare trace.csv -p fifo policy.colour=red", "none of the policies has the setting 'colour'"),
        *((f"simulate trace.csv {option} {'x' * 300}", "is neither a") for option in ("-p", "-t", "--format")),
        ("compare -p fifo -t log", "drafted only from a log"),
    ],
)
def test_a_mistake_names_its_cause(cli, trace, monkeypatch, words, message):
    monkeypatch.chdir(trace.parent)
    printed = cli(*words.split(), status=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
