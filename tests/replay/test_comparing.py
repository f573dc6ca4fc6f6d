"""What `compare` concludes, and that the terminal, the JSON and the report agree."""

import json
import os
import re
import sys

import pytest

from duetto.platform.errors import InputError
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.replay.ratios import paired_ratio
from duetto.simulation import DeviceGroup, Inputs, Node, Topology, compare, draft_topology, load_trace, simulate

ONE_GPU = Topology((Node("n", cpus=4, devices=(DeviceGroup("gpu", "v100"),)),))
TRACE = "id,submit,runtime,estimate,gpus,user\nlong,0,1000,1000,1,ann\na,0,100,100,1,bo\nb,400,10,10,1,bo\n"


@pytest.fixture
def folder(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(TRACE, "trace.csv")
    write("nodes: [{name: n, cpus: 4, devices: [{kind: gpu, model: v100}]}]", "one.yaml")
    return tmp_path


class Raises(Sjf):
    def propose(self, view):
        raise ZeroDivisionError("no luck")


class RanksBadly(Sjf):
    def rank(self, job, view):
        raise KeyError("no rank")


@pytest.mark.parametrize("broken", [Raises, RanksBadly])
def test_a_policy_that_fails_is_never_ranked_as_itself(folder, broken):
    comparison = compare("trace.csv", [ONE_GPU], [broken, "fifo"])
    document = comparison.as_dict()
    failed, fifo = document["results"]
    assert failed["mean_jct"] < fifo["mean_jct"], "planner did its work, and would win"
    assert (document["baseline"], document["ranking"]) == ("fifo", ["fifo"])
    assert (failed["over_baseline"]["mean_jct"], fifo["failure"]) == (None, None)
    assert "test_comparing.py" in failed["failure"]
    assert f"{broken.__name__} failed, and planner stood in" in document["summary"][1]
    assert "Traceback" in comparison.report()
    assert "Every policy failed" in compare("trace.csv", [ONE_GPU], [broken]).report()


@pytest.mark.parametrize("command", ["simulate", "compare"])
def test_the_terminal_shows_a_failed_policys_traceback(cli, folder, write, command):
    write("from duetto.policy import Policy\nclass Bad(Policy):\n def propose(self, view): 1 / 0\n", "bad_one.py")
    printed = cli(command, "trace.csv", "-p", "bad_one.Bad")
    assert re.search(r"Traceback(.|\n)*bad_one.py\", line 3", printed.err)
    assert "bad_one.Bad (failed; planner stood in)" in printed.out


def test_figures_and_changes_do_not_depend_on_the_number_of_replays(cli, folder):
    words = ("compare", "trace.csv", "-t", "one.yaml", "-p", "fifo", "-p", "sjf")
    once = json.loads(cli(*words, "--json").out)["results"]
    tables = [cli(*words, *more).out.splitlines()[3:5] for more in ((), ("--report", "r.html"))]
    assert [line.split() for line in tables[0]] == [line.partition("(")[0].split() for line in tables[1]]
    for result in once:
        assert f"{result['utilization']:.1%}" in (folder / "r.html").read_text()


def test_a_change_is_clear_only_if_the_log_and_its_replays_agree():
    assert paired_ratio([0.9] * 5 + [0.91], [1] * 6).direction == "better"
    disagreeing = paired_ratio([0.99] + [1.2] * 19, [1] * 20)
    assert (disagreeing.low > 1, disagreeing.change(), disagreeing.direction) == (True, "-1.0%", "")


def test_the_json_and_the_summary_say_who_loses(folder):
    document = compare("trace.csv", [ONE_GPU], ["fifo", "sjf"]).as_dict()
    users = document["results"][1]["groups"]["user"]
    assert [(user["label"], user["before"], user["after"], user["direction"]) for user in users] == [
        ("ann", 1000, 1100, "worse"),
        ("bo", 905, 405, "better"),
    ]
    assert "Mean JCT rises for 1 of 2 users, and most for ann: from 16.7 min to 18.3 min." in document["summary"]


@pytest.mark.parametrize("policies", [{"fifo": Fifo, "sjf": Sjf, "dual": Fifo}, {"sjf": Sjf, "dual": Fifo}])
def test_the_summary_names_the_default_policy_when_it_does_not_win(folder, policies):
    assert "dual" in " ".join(compare("trace.csv", [ONE_GPU], policies).as_dict()["summary"])


def test_added_nodes_without_labels_take_jobs_of_every_partition(write):
    log = load_trace(write("id,submit,runtime,partition\n1,0,60,x\n2,0,60,x\n"))
    labelled = Node("a", labels={"partition.x": "yes"})
    topologies = {"now": Topology((labelled,)), "more": Topology((labelled, Node("b")))}
    now, more = compare(log, topologies, ["fifo"]).as_dict()["results"]
    assert (now["mean_jct"], more["mean_jct"], more["topology"]) == (90, 60, "more")


def test_what_a_log_would_gain_if_its_jobs_were_resumable(cli, folder, write):
    write("id,submit,runtime,estimate,gpus\nlong,0,1000,1000,1\nshort,100,10,10,1\n", "trace.csv")
    words = ("trace.csv", "-t", "one.yaml", "-p", "srpt", "--resumable", "20s")
    results = json.loads(cli("compare", *words, "--json").out)["results"]
    assert [(each["resumable"], each["mean_jct"], each["stops_per_job"]) for each in results] == [
        (None, (1000 + 910) / 2, 0),
        (20, (1030 + 10) / 2, 0.5),
    ]
    printed = cli("compare", *words, "--report", "r.html", "--replays", 1).out
    assert (
        "If every job were resumable at 20 s a restart, mean JCT under srpt goes from 15.9 min to 8.67 min" in printed
    )
    assert printed.count("stops per job") == 2, "in the second table and the summary, but not where nothing stops"
    assert "stops per job" in (folder / "r.html").read_text()
    cli("simulate", *words, "--schedule", "s.csv")
    assert (folder / "s.csv").read_text().split()[1:] == ["long,n,0,100", "long,n,110,1030", "short,n,100,110"]


def test_objects_give_what_their_names_do(folder):
    log = load_trace("trace.csv", where={"user": ["ann", "bo"]})
    named = simulate("trace.csv", "one.yaml", "sjf").as_dict()
    assert simulate(log, ONE_GPU, Sjf()).as_dict() == simulate(log.jobs(), ONE_GPU, Sjf).as_dict() == named
    assert simulate(log, draft_topology(log), "sjf").as_dict() == simulate(log, policy="sjf").as_dict()
    assert simulate(Inputs(overrides=["workload.jobs=5"], workload="gpu"), ONE_GPU, Sjf).as_dict()["jobs"] == 5
    with pytest.raises(InputError, match="did you mean `format`"):
        load_trace("trace.csv", formt="csv")
    with pytest.raises(InputError, match="name them in a dict"):
        compare(log, [ONE_GPU], [Sjf(), Sjf()])


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("compare trace.csv -p fifo --report", "trace.csv"),
        ("compare trace.csv -p fifo --report", "hard-link"),
        ("compare trace.csv -p fifo --report", "soft-link"),
        ("compare -p fifo --report", "trace.csv"),
        ("compare trace.csv -p fifo -t cloud -t one.yaml --report", "one.yaml"),
        ("compare trace.csv --baseline mine.yaml --report", "mine.yaml"),
        ("compare trace.csv -p mine.yaml --report", "own_policy.py"),
        ("simulate trace.csv -p fifo topology=one.yaml --schedule", "./one.yaml"),
        ("simulate trace.csv -p fifo --format map.yaml --schedule", "map.yaml"),
        ("simulate trace.csv -p fifo trace.throughputs=map.yaml --schedule", "map.yaml"),
        ("simulate trace.csv -p own_policy.Fifo --schedule", "own_policy.py"),
    ],
)
def test_an_output_never_replaces_an_input(cli, folder, write, words, name):
    write("_target_: own_policy.Fifo\n", "mine.yaml")
    write("from duetto.policies.heuristics.greedy import Fifo\n", "own_policy.py")
    write("columns: {submit: submit, runtime: runtime}\n", "map.yaml")
    os.link("trace.csv", "hard-link")
    (folder / "soft-link").symlink_to("trace.csv")
    before = (folder / name).read_bytes()
    assert re.search("is an input of this command|is a job log", cli(*words.split(), name, status=2).err)
    assert (folder / name).read_bytes() == before


def test_an_earlier_output_is_replaced(cli, folder):
    for _ in range(2):
        cli("simulate", "-p", "fifo", "workload.jobs=3", "--schedule", "out.csv")
    assert (folder / "out.csv").read_text().count("id,node") == 1
